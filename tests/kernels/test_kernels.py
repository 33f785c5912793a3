"""Each compiled back end against the specification, on seeded layouts and awkward values."""

import contextlib
import functools
import itertools
import os
import random

import pytest
import torch

from halfstep._kernels.interface import FLOATS, Adam, Numbering, Segment, Segments, Sgd, Weights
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
# Triton chooses its interpreter on import, so test_kernels_triton.py runs this file in another process.
INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"
ON_GPU = [pytest.param(name, marks=pytest.mark.gpu) for name in ("triton-cuda", "torch-cuda")]
BACK_ENDS = ["interpreter"] if INTERPRETING else ["numba", *ON_GPU]
# The interpreter is slow, so it gets less; each back end still gets a segment of several pieces.
LENGTHS = [0, 1, 7, 8, 33, 64, 255, 1000, 1024, 1032, 4099 if INTERPRETING else 70_001]
SEEDS = range(1 if INTERPRETING else 4)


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

    def __call__(self, method, *args):
        copies = {}

        def move(arg):
            if isinstance(arg, Weights):
                return Weights(*map(move, arg))
            if isinstance(arg, torch.Tensor):  # a tensor given twice stays one tensor
                return copies.setdefault(id(arg), (arg, arg.to(self.device, copy=True)))[1]
            return arg

        moved = list(map(move, args))
        with no_waiting() if self.device == "cuda" else contextlib.nullcontext():
            getattr(self.kernels, method)(*moved)
        getattr(SPEC, method)(*args)
        for expected, actual in copies.values():
            assert_same(actual.detach().cpu(), expected.detach())


@pytest.fixture(params=BACK_ENDS)
def check(request, monkeypatch):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)  # on tensors this small, more threads only spin
    # The CPU's vector library may miss the nearest square root by a bit; through float64 it cannot.
    monkeypatch.setattr(torch.Tensor, "sqrt", lambda x: torch.sqrt(x.double()).to(x.dtype))
    if request.param == "numba":
        from halfstep._kernels.numba_kernels import NumbaKernels

        return Checker(NumbaKernels(), "cpu")
    if request.param == "torch-cuda":
        return Checker(SPEC, "cuda")
    pytest.importorskip("triton")
    from halfstep._kernels.triton_kernels import TritonKernels

    return Checker(TritonKernels(), "cpu" if request.param == "interpreter" else "cuda")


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


def random_layout(seed, lengths=LENGTHS, start=0):
    """Segments with gaps between them, about half at multiples of 8; and a size that holds both spaces."""
    torch.manual_seed(seed)
    rng, rows, weight, owned = random.Random(seed), [], start, 0
    for slot, length in zip(rng.sample(range(len(lengths) + 2), len(lengths)), rng.sample(lengths, len(lengths))):
        step = rng.choice([1, 8])
        weight, owned = (-(-(at + rng.randrange(20)) // step) * step for at in (weight, owned))
        rows.append(Segment(slot, weight, owned, rng.choice([0, 5, 2**33]), length, random_numbering(rng)))
        weight, owned = weight + length, owned + length
    rng.shuffle(rows)
    return Segments(rows), max(weight, owned) // 8 * 8 + 16


def random_weights(storage, size):
    dtype, extra, draw = STORAGES[storage]
    if extra is not None:
        extra = any_bits(size, dtype=extra) if extra == torch.int16 else awkward(size)
    return Weights(awkward(size, dtype=dtype), extra, draw)


def random_coefficients(columns, switches, segments):
    """Every setting of the switches occurs among the segments, and two slots are inactive."""
    table = torch.rand(len(segments.rows) + 2, len(columns)) + 0.01
    rows = [row for row in segments.rows if row.length]
    for row, setting in zip(rows[2:], itertools.cycle(itertools.product([0, 1], repeat=len(switches)))):
        table[row.slot, list(switches)] *= torch.tensor(setting)
    table[[row.slot for row in rows[:2]], columns.ACTIVE] = 0
    return table


@pytest.mark.parametrize("out_type", FLOATS, ids=str)
def test_combine(check, out_type):
    torch.manual_seed(0)
    others = FLOATS[FLOATS.index(out_type) :] + FLOATS[: FLOATS.index(out_type)]
    for length in (0, 1, 13, 4104, 9001):
        out = awkward(length + 1, dtype=out_type)[1:]
        check("combine", out, awkward(length).requires_grad_())
        check("combine", out, awkward(length, dtype=others[1]), awkward(length, dtype=others[2]))
        check("combine", out, out, awkward(length, dtype=others[1]))


@pytest.mark.parametrize("dtype", FLOATS[1:], ids=str)
def test_every_16_bit_value_and_every_tie_converts_as_in_torch(check, dtype):
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    check("combine", torch.zeros(2**16), every)
    ties = ((every[1:].double() + every[:-1].double()) / 2).float()
    for values in (ties, ties.nextafter(torch.tensor(INF)), ties.nextafter(torch.tensor(-INF))):
        check("combine", torch.zeros_like(values, dtype=dtype), values)


@pytest.mark.parametrize(("dtype", "ranks"), [(FLOATS[1], 2), (FLOATS[2], 3), (FLOATS[0], 5), (FLOATS[1], 8)])
def test_reduce(check, dtype, ranks):
    for seed, add in enumerate([False, True]):
        start = 1000 + ranks % 2
        segments, size = random_layout(seed, start=start)
        squares = torch.rand(len(segments.rows) + 2, dtype=torch.float64)
        for make in (torch.randn, awkward):  # twice on one table; an inf would hide a wrong sum
            parts = make(ranks, size - start, dtype=dtype)
            check("reduce", segments, make(size), parts, start, squares, add)


def test_measure_neither_overflows_nor_underflows(check):
    segments, size = random_layout(0)
    for grad in (torch.randn(size) * 1e37, torch.randn(size) * 1e-41, awkward(size)):
        check("measure", segments, grad, torch.zeros(len(segments.rows) + 2, dtype=torch.float64))


@pytest.mark.parametrize(
    ("storage", "amsgrad"),
    [*((name, False) for name in STORAGES if "nearest" not in name), ("bf16-split", True)],
)
def test_adam(check, storage, amsgrad):
    for seed in SEEDS:
        segments, size = random_layout(seed)
        table = random_coefficients(Adam, (Adam.L2, Adam.EPS, Adam.AMSGRAD), segments)
        state = awkward(size), awkward(size).abs(), awkward(size).abs() if amsgrad else None
        check("adam", segments, random_weights(storage, size), awkward(size), table, *state)


@pytest.mark.parametrize(("storage", "momentum"), [("fp32", False), ("bf16-split", True), ("fp16-nearest", True)])
def test_sgd(check, storage, momentum):
    for seed in SEEDS:
        segments, size = random_layout(seed)
        table = random_coefficients(Sgd, (Sgd.MOMENTUM, Sgd.FIRST, Sgd.NESTEROV), segments)
        buffer = awkward(size) if momentum else None
        check("sgd", segments, random_weights(storage, size), awkward(size), table, buffer)


@pytest.mark.parametrize("storage", STORAGES)
def test_masters_are_read_and_written(check, storage):
    segments, size = random_layout(3)
    weights = random_weights(storage, size)
    check("read_masters", segments, weights, awkward(size))
    check("write_masters", segments, weights, awkward(size))
    if storage == "fp16-backed":
        check("write_masters", segments, weights, weights.extra.copy_(awkward(size)))


def test_a_segment_of_very_many_pieces_is_summed_whole(check):
    if INTERPRETING:
        pytest.skip("over a thousand programs take too long in the interpreter")
    length = 5_000_003
    torch.manual_seed(0)
    segments, grad = Segments([Segment(1, 0, 0, 0, length)]), torch.randint(-9, 9, (length,)).float()
    for _ in range(3):
        check("measure", segments, grad, torch.zeros(2, dtype=torch.float64))


def test_no_elements_mean_no_work(check):
    empty = torch.zeros(0)
    for segments in (Segments([]), Segments([Segment(0, 0, 0, 0, 0)])):
        check("measure", segments, empty, torch.ones(1, dtype=torch.float64))
        check("sgd", segments, Weights(empty), empty, torch.ones(1, len(Sgd)), None)
