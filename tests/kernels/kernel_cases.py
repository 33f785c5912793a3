"""What the kernels' tests share: seeded layouts, awkward values, and the comparison of results."""

import contextlib
import functools
import os
import random

import pytest
import torch

from halfstep._kernels.decision import UNUSED, Given, Outcome, Slots, Tally, Totals
from halfstep._kernels.interface import Adam, Numbering, Operand, Segment, Segments, Sgd, Weights
from halfstep._kernels.reference import TorchKernels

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
# Triton chooses its interpreter on import, so test_kernels_triton.py runs its tests in another process.
INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"
# The interpreter is slow, so it gets less; each back end still gets a segment of several pieces.
LENGTHS = [0, 1, 7, 8, 33, 64, 255, 1000, 1024, 1032, 4099 if INTERPRETING else 70_001]
SLOTS = len(LENGTHS) + 2
ON_GPU = [pytest.param(name, marks=pytest.mark.gpu) for name in ("triton-cuda", "torch-cuda")]
BACK_ENDS = ["interpreter"] if INTERPRETING else ["numba", *ON_GPU]
ALL_BACK_ENDS = BACK_ENDS if INTERPRETING else [*BACK_ENDS, "torch-cpu"]  # with the specification itself


def assert_same(actual, expected):
    """Bit for bit, except for which NaN it is, and for the order of an fp64 sum."""
    if expected.dtype == torch.float64:  # n positive terms, in any order: within n * 2^-53, for n < 2^17
        torch.testing.assert_close(actual, expected, rtol=2**-36, atol=0, equal_nan=True)
        return
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(actual.signbit() | actual.isnan(), expected.signbit() | expected.isnan())


@contextlib.contextmanager
def no_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


class Checker:
    """Runs a call on a back end and on the specification, and compares every tensor, gaps included."""

    def __init__(self, kernels, device):
        self.kernels, self.device = kernels, device

    def __call__(self, method, *args, exactly=None):
        """In the 16-bit tensor `exactly`, even NaNs must have the same bits."""
        copies = {}

        def move(arg):
            if id(arg) not in copies:  # what is given twice stays one object
                copies[id(arg)] = (arg, copy(arg))
            return copies[id(arg)][1]

        def copy(arg):
            if isinstance(arg, Weights):
                return Weights(*map(move, arg))
            if isinstance(arg, Operand):
                return Operand(arg.dtype, list(map(move, arg.tensors)))
            if isinstance(arg, list):
                return list(map(move, arg))
            return arg.to(self.device, copy=True) if isinstance(arg, torch.Tensor) else arg

        moved = list(map(move, args))
        with no_waiting() if self.device == "cuda" else contextlib.nullcontext():
            getattr(self.kernels, method)(*moved)
        getattr(SPEC, method)(*args)
        for expected, actual in copies.values():
            if isinstance(expected, torch.Tensor):
                assert_same(actual.detach().cpu(), expected.detach())
        if exactly is not None:
            assert torch.equal(copies[id(exactly)][1].cpu().view(torch.int16), exactly.view(torch.int16))


def make_checker(request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)  # on tensors this small, more threads only spin
    if request.param == "numba":
        from halfstep._kernels.cpu.kernels import NumbaKernels

        return Checker(NumbaKernels(), "cpu")
    if request.param.startswith("torch"):
        return Checker(SPEC, request.param.removeprefix("torch-"))
    pytest.importorskip("triton")
    from halfstep._kernels.triton.kernels import TritonKernels

    return Checker(TritonKernels(), "cpu" if request.param == "interpreter" else "cuda")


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
    weight = awkward(size, dtype=dtype)
    if extra == torch.int16:
        extra = operand(any_bits(size, dtype=extra), slots)
    elif extra is not None:  # most masters must round to their weights, or they would not count
        masters = awkward(size)
        weight, extra = torch.where(torch.rand(size) < 0.25, weight, masters.to(dtype)), operand(masters, slots)
    return Weights(operand(weight, slots), extra, draw)


def random_decision(seed, options, device="cpu"):
    """The arguments of `take_decision`, for a rule with so many options."""
    rng, doubles = random.Random(seed), functools.partial(torch.tensor, dtype=torch.float64, device=device)
    count, clip_count, ranks = rng.choice([(3, 2, 1), (3, 2, 3), (300, 5, 260)])

    def some(size, *choices):
        return [rng.choice(choices) if choices else rng.lognormvariate(0, 2) for _ in range(size)]

    def rarely(values, *odd):
        return [rng.choice(odd), *values[1:]] if values and rng.random() < 0.2 else values

    flags = {key: rng.random() < 0.75 for key in Given}
    given = flags | {
        Given.WEIGHT: rng.choice([0, 1e-5, 3, 700]),
        Given.POSITION: rng.randrange(ranks),
        Given.CLIPPED: rng.random() < 0.3,
        Given.CLIP_FACTOR: 0.3,
        Given.SPIKE: rng.choice([INF, INF, 1e-3]),
        Given.GROWTH_FACTOR: 4,
        Given.BACKOFF_FACTOR: 0.5,
        Given.GROWTH_INTERVAL: 2,
        Given.BACKOFF_AFTER: rng.choice([1, 2]),
        Given.MIN_SCALE: 2,
        Given.LOWEST: 2,
        Given.HIGHEST: 16,
    }
    given = doubles([*(given[key] for key in list(Given)[:-1]), *some(clip_count, INF, 0.01, 5)])
    scaler = doubles([rng.choice([2, 8]), *some(2, 0, 1), rng.choice([1, 64])])
    integers = functools.partial(torch.tensor, dtype=torch.int64, device=device)
    clips = integers([*some(count, UNUSED, *range(clip_count)), UNUSED])
    squares = doubles(
        [*(rng.choice([INF, NAN]) if at == 1 and rng.random() < 0.5 else 1.5 * at for at in range(count)), 0]
    )
    indices = integers(rng.sample([*range(count), count, count], count + 2))
    losses, weights = doubles(some(rng.randrange(4))), doubles(rarely(some(rng.randrange(3)), -1, NAN, INF))
    mine = Tally(squares, doubles([*some(count, 1, 1, 0), 0]), clips, indices, losses, weights)
    sizes = len(Outcome), clip_count, 1, ranks, ranks, clip_count, count + 2
    totals = Totals(*(doubles([NAN] * size) for size in sizes))
    rows = [[*some(2, 0, 0.9, 0.999), *some(options - 4, 0, 0.01), *some(2, 0, 1)] for _ in range(3)]
    table = torch.zeros(count, len(Adam if options == 8 else Sgd), device=device)
    slots = Slots(table, doubles(some(count, 0, 1, 5000)), clips[:-1], integers(some(count, 0, 1, 2)), doubles(rows))
    return totals, given, mine, scaler, slots


def take_decision(kernels, totals, given, mine, scaler, slots):
    kernels.tally(totals, given, mine)
    kernels.decide(totals, given, scaler)
    kernels.coefficients(totals, slots)
    return totals, scaler, slots
