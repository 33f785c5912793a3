"""What the kernels' tests share: seeded layouts, awkward values, and the comparison of results."""

import os
import random

import torch

from halfstep._kernels.interface import Numbering, Operand, Segment, Segments, Weights
from halfstep._kernels.torch_kernels import TorchKernels

SPEC = TorchKernels()
INF, NAN = float("inf"), float("nan")
SPECIAL = [0.0, -0.0, INF, -INF, NAN, 1e-45, -1e-39, 3.4028e38, -3.39e38, 65504, 65520, 2**-24, 2**-25, -6e-5]
STORAGES = {  # the weights' type, the extra's, and the draw
    "fp32": (torch.float32, None, 5),
    "bf16-split": (torch.bfloat16, torch.int16, None),
    "fp16-backed": (torch.float16, torch.float32, None),
    "bf16-nearest": (torch.bfloat16, None, None),
    "fp16-nearest": (torch.float16, None, None),
    "bf16-stochastic": (torch.bfloat16, None, 2**32 - 1),
    "fp16-stochastic": (torch.float16, None, 0),
}
# Triton chooses its interpreter on import, so test_kernels_triton.py runs test_kernels.py in another process.
INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"
# The interpreter is slow, so it gets less; each back end still gets a segment of several pieces.
LENGTHS = [0, 1, 7, 8, 33, 64, 255, 1000, 1024, 1032, 4099 if INTERPRETING else 70_001]
SLOTS = len(LENGTHS) + 2


def assert_same(actual, expected):
    """Bit for bit, except for which NaN it is, and for the order of an fp64 sum."""
    if expected.dtype == torch.float64:  # n positive terms, in any order: within n * 2^-53, for n < 2^17
        torch.testing.assert_close(actual, expected, rtol=2**-36, atol=0, equal_nan=True)
        return
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(actual.signbit() | actual.isnan(), expected.signbit() | expected.isnan())


def any_bits(*shape, dtype=torch.float32):
    return torch.randint(256, (*shape[:-1], shape[-1] * dtype.itemsize), dtype=torch.uint8).view(dtype)


def awkward(*shape, dtype=torch.float32):
    """Mostly ordinary values over twelve decades, with arbitrary bit patterns and edge cases among them."""
    values, kind = torch.randn(shape) * 10 ** torch.empty(shape).uniform_(-9, 3), torch.rand(shape)
    values = torch.where(kind < 0.1, torch.tensor(SPECIAL)[torch.randint(len(SPECIAL), shape)], values)
    return torch.where(kind > 0.9, any_bits(*shape, dtype=dtype), values.to(dtype))


def random_numbering(rng):
    key, base = rng.getrandbits(32), rng.choice([0, 77, 2**32 - 100, 2**40])
    sizes = (1, *(rng.choice([1, 3, 50]) for _ in range(3)))
    row_major = (sizes[1] * sizes[2] * sizes[3], sizes[2] * sizes[3], sizes[3], 1)
    scattered = tuple(rng.randrange(5000) for _ in range(4))
    return Numbering(key, base, *rng.choice([(), (sizes, row_major), (sizes, scattered), (sizes, scattered)]))


def random_layout(seed, lengths=LENGTHS):
    """Segments with gaps between them, about half at multiples of 8; and a size that holds them all without overlap."""
    torch.manual_seed(seed)
    rng, rows, starts = random.Random(seed), [], (0, 0, 0)
    for slot, length in zip(rng.sample(range(len(lengths) + 2), len(lengths)), rng.sample(lengths, len(lengths))):
        step = rng.choice([1, 8])
        first, owned, column = (-(-(at + rng.randrange(20)) // step) * step for at in starts)
        rows.append(Segment(slot, first, owned, length, column, random_numbering(rng)))
        starts = (first + length, owned + length, column + length)
    rng.shuffle(rows)
    return Segments(rows), max(starts) // 8 * 8 + 16


def operand(tensor, slots=SLOTS):
    """One tensor under every slot, whose segments must then keep apart."""
    return Operand(tensor.dtype, [tensor] * slots)


def whole(length, key=0):
    return Segments([Segment(0, 0, 0, length, numbering=Numbering(key))])


def one_row(columns, **values):
    return torch.tensor([[float(({"ACTIVE": 1} | values).get(column.name, 0)) for column in columns]])


def random_weights(storage, size, slots=SLOTS):
    dtype, extra, draw = STORAGES[storage]
    if extra is not None:
        extra = operand(any_bits(size, dtype=extra) if extra == torch.int16 else awkward(size), slots)
    return Weights(operand(awkward(size, dtype=dtype), slots), extra, draw)
