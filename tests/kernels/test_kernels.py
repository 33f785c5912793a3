"""Each compiled back end against the specification, on seeded layouts and awkward values."""

import functools
import itertools
import random

import pytest
import torch
from kernel_cases import (
    ALL_BACK_ENDS,
    BACK_ENDS,
    INF,
    INTERPRETING,
    LENGTHS,
    NAN,
    SPEC,
    STORAGES,
    any_bits,
    assert_same,
    awkward,
    make_checker,
    operand,
    random_layout,
    random_weights,
)

from halfstep._kernels.interface import Action, Adam, Numbering, Operand, Segment, Segments, Sgd, Weights
from halfstep._kernels.reference import random_bits, round_stochastically

FEW_LENGTHS = [0, 7, 33, 64, 1032, 4099] if INTERPRETING else LENGTHS  # where no switches need covering
SEEDS = range(1 if INTERPRETING else 4)

FLOATS = (torch.float32, torch.bfloat16, torch.float16)


@pytest.fixture(params=BACK_ENDS)
def check(request):
    return make_checker(request)


@pytest.fixture(params=ALL_BACK_ENDS)
def back_end(request):
    """As `check`, with the specification itself among the back ends."""
    return make_checker(request)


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


@pytest.mark.parametrize(("dtype", "ranks"), [(FLOATS[1], 2), (FLOATS[2], 3), (FLOATS[0], 5), (FLOATS[1], 8)], ids=str)
def test_reduce(check, dtype, ranks):
    for seed, add in enumerate([False, True]):
        segments, size = random_layout(seed, FEW_LENGTHS)
        squares = torch.rand(len(segments.rows) + 2, dtype=torch.float64)
        for make in (torch.randn, awkward):  # twice on one table; an inf would hide a wrong sum
            parts = make(ranks, size - ranks % 2, dtype=dtype)
            check("reduce", segments, operand(make(size)), parts, squares, add)


def test_measure_neither_overflows_nor_underflows(check):
    segments, size = random_layout(0, FEW_LENGTHS)
    for grad in (torch.randn(size) * 1e37, torch.randn(size) * 1e-41, awkward(size)):
        check("measure", segments, operand(grad), torch.zeros(len(segments.rows) + 2, dtype=torch.float64))


@pytest.mark.parametrize(
    ("storage", "amsgrad"),
    [*((name, False) for name in STORAGES if "nearest" not in name), ("bf16-split", True)],
)
def test_adam(check, storage, amsgrad):
    for seed in SEEDS:
        segments, size = random_layout(seed)
        table = random_coefficients(Adam, (Adam.L2, Adam.EPS, Adam.AMSGRAD), segments)
        state = [operand(awkward(size)), *(operand(awkward(size).abs()) for _ in range(1 + amsgrad))]
        check("update", Action.ADAM, segments, random_weights(storage, size), operand(awkward(size)), table, state)


@pytest.mark.parametrize(("storage", "momentum"), [("fp32", False), ("bf16-split", True), ("fp16-nearest", True)])
def test_sgd(check, storage, momentum):
    for seed in SEEDS:
        segments, size = random_layout(seed)
        table = random_coefficients(Sgd, (Sgd.MOMENTUM, Sgd.FIRST, Sgd.NESTEROV), segments)
        state = [operand(awkward(size))] if momentum else []
        check("update", Action.SGD, segments, random_weights(storage, size), operand(awkward(size)), table, state)


@pytest.mark.parametrize(("storage", "rest"), [("bf16-split", 1e-4), ("fp16-backed", 0.5), ("fp32", 0.0)])
def test_the_average_moves_in_the_update_or_alone(check, storage, rest):
    segments, size = random_layout(2, FEW_LENGTHS)
    average, rest = operand(awkward(size)), torch.tensor(rest, dtype=torch.float64)
    weights = random_weights(storage, size)._replace(average=average, rest=rest)
    check("update", Action.EMA, segments, weights, average)
    table = random_coefficients(Sgd, (Sgd.MOMENTUM, Sgd.FIRST, Sgd.NESTEROV), segments)
    check("update", Action.SGD, segments, weights._replace(rest=rest + 0.25), operand(awkward(size)), table, [])


@pytest.mark.parametrize("storage", STORAGES)
def test_masters_are_read_and_written(check, storage):
    segments, size = random_layout(3, FEW_LENGTHS)
    weights = random_weights(storage, size)
    check("update", Action.READ, segments, weights, operand(awkward(size)))
    check("update", Action.WRITE, segments, weights, operand(awkward(size)))
    if storage == "fp16-backed":
        weights.extra.tensors[0][::3] = awkward(size)[::3]
        check("update", Action.READ, segments, weights, weights.extra)
        weights.extra.tensors[0].copy_(awkward(size))
        check("update", Action.WRITE, segments, weights, weights.extra)


@pytest.mark.parametrize("dtype", FLOATS[1:], ids=str)
def test_a_16_bit_gradient_gives_the_bits_of_its_values_in_fp32(back_end, dtype):
    def run(grad):
        segments, size = random_layout(0, FEW_LENGTHS)
        slots, on = len(segments.rows) + 2, functools.partial(torch.Tensor.to, device=back_end.device)
        weight, extra, m, v = map(on, (torch.randn(size).bfloat16(), torch.zeros(size).short(), *torch.rand(2, size)))
        weights, squares = Weights(operand(weight), operand(extra)), on(torch.zeros(slots).double())
        grad, adam, sgd = operand(on(grad)), on(torch.rand(slots, len(Adam))), on(torch.rand(slots, len(Sgd)))
        back_end.kernels.measure(segments, grad, squares)
        back_end.kernels.update(Action.ADAM, segments, weights, grad, adam, [operand(m), operand(v)])
        back_end.kernels.update(Action.SGD, segments, weights, grad, sgd, [operand(m)])
        return squares, weight, extra, m, v

    size = random_layout(0, FEW_LENGTHS)[1]
    grad = (torch.randn(size) * 10 ** torch.empty(size).uniform_(-9, 3)).to(dtype)  # so that the order of a sum shows
    assert all(map(torch.equal, run(grad), run(grad.float())))


@pytest.mark.parametrize(("dtype", "ranks"), [(FLOATS[1], 2), (FLOATS[0], 5)], ids=str)
def test_reduce_into_bf16(check, dtype, ranks):
    for seed, add in enumerate([False, True]):
        segments, size = random_layout(seed, FEW_LENGTHS)
        for make in (torch.randn, awkward):
            grad, squares = operand(make(size, dtype=torch.bfloat16)), torch.rand(len(segments.rows) + 2).double()
            check("reduce", segments, grad, make(ranks, size, dtype=dtype), squares, add, 2**32 - 1 + seed)


@pytest.mark.parametrize(("storage", "dtype"), [("bf16-split", FLOATS[1]), ("bf16-stochastic", FLOATS[0])], ids=str)
def test_packed_adam(check, storage, dtype):
    for seed in SEEDS:
        segments, size = random_layout(seed)
        table, weights = random_coefficients(Adam, (Adam.L2, Adam.EPS), segments), random_weights(storage, size)
        words, grad = any_bits(size, dtype=torch.int16), awkward(size, dtype=dtype)
        check("update", Action.ADAM, segments, weights, operand(grad), table, [operand(words)], seed)


@pytest.mark.parametrize("rare", [None, INF, NAN, 1e7, "weight"])
def test_packed_adam_on_long_runs_of_ordinary_values(check, rare):
    """Numba takes those in explicit vectors, and must leave them at the first rare value."""
    if INTERPRETING and rare:
        pytest.skip("Triton treats all values alike")
    torch.manual_seed(0)
    size, strided = 4200 if INTERPRETING else 70_001, Numbering(3, 2**32 - 99, (1, 1, 9, 333), (3000, 0, 1, 9))
    segments = Segments([Segment(0, 3, 3, 2000, numbering=strided), Segment(1, 2003, 2003, size - 2003)])
    weight, grad = (torch.randn(size) * 10 ** torch.empty(size).uniform_(-20, 2) for _ in range(2))
    weight[::7], grad[::5], grad[::10] = 0, 0, -0.0
    if rare is not None:
        (weight if rare == "weight" else grad)[[500, 4000]] = NAN if rare == "weight" else rare
    weights = Weights(operand(weight.bfloat16()), operand(any_bits(size, dtype=torch.int16)))
    words, table = any_bits(size, dtype=torch.int16), torch.rand(2, len(Adam)) * 0.9 + 0.01
    table[1, Adam.REST2] *= 1e-4  # so that the ratio can overflow
    check("update", Action.ADAM, segments, weights, operand(grad.bfloat16()), table, [operand(words)], 9)


def test_sgd_with_bf16_momentum(check):
    for seed in SEEDS:
        segments, size = random_layout(seed)
        table = random_coefficients(Sgd, (Sgd.MOMENTUM, Sgd.FIRST, Sgd.NESTEROV), segments)
        grad, buffer = (awkward(size, dtype=torch.bfloat16) for _ in range(2))
        weights = random_weights("bf16-stochastic", size)
        check("update", Action.SGD, segments, weights, operand(grad), table, [operand(buffer)], seed, exactly=buffer)


def test_rounding_a_sum_or_state_needs_a_draw(back_end):
    ones, segments = torch.ones(len(Sgd), device=back_end.device), Segments([Segment(0, 0, 0, 4)])
    half, whole = operand(ones.bfloat16()), operand(ones.clone())
    with pytest.raises(ValueError, match="needs a `draw`"):
        back_end.kernels.reduce(segments, half, ones[None], ones.double(), True)
    with pytest.raises(ValueError, match="needs a `draw`"):
        back_end.kernels.update(Action.SGD, segments, Weights(whole), whole, ones[None], [half])
    assert (half.tensors[0] == 1).all() and (whole.tensors[0] == 1).all()


def test_a_segment_of_very_many_pieces_is_summed_whole(check):
    if INTERPRETING:
        pytest.skip("over a thousand programs take too long in the interpreter")
    length = 5_000_003
    torch.manual_seed(0)
    segments, grad = Segments([Segment(1, 0, 0, length)]), torch.randint(-9, 9, (length,)).float()
    for _ in range(3):
        check("measure", segments, operand(grad), torch.zeros(2, dtype=torch.float64))


def test_no_elements_mean_no_work(check):
    empty = operand(torch.zeros(0))
    for segments in (Segments([]), Segments([Segment(0, 0, 0, 0)])):
        check("measure", segments, empty, torch.ones(1, dtype=torch.float64))
        check("update", Action.SGD, segments, Weights(empty), empty, torch.ones(1, len(Sgd)), [])


class Scattered:
    """Copies of flat tensors in which each slot has an allocation of its own, at any alignment and between guards."""

    def __init__(self, rows, left_out, device):
        self.rows, self.left_out, self.device = rows, left_out, device
        self.rng, self.pairs = random.Random(0), []

    def __call__(self, flat, start="owned", holes=True):
        tensors = [None] * len(flat.tensors)
        for row in self.rows:
            if holes and row.slot in self.left_out:
                continue
            source, guard = flat.tensors[0].narrow(0, getattr(row, start), row.length), self.rng.choice([1, 3, 8, 8])
            memory = torch.cat([source.new_ones(guard), source, source.new_ones(8)]).to(self.device)
            tensors[row.slot] = memory[guard:-8]
            if row.length % 8 == 0:  # the order in memory counts, not the shape
                tensors[row.slot] = tensors[row.slot].view(row.length // 8, 2, 2, 2).permute(0, 3, 1, 2)
            self.pairs.append((memory, guard, source))
        return Operand(flat.dtype, tensors)

    def assert_same_as_flat(self):
        for memory, guard, source in self.pairs:
            assert_same(memory.cpu(), torch.cat([source.new_ones(guard), source, source.new_ones(8)]))


@pytest.mark.parametrize(("storage", "holes"), [("bf16-split", True), ("fp16-backed", False)])
def test_operands_may_lie_anywhere_and_leave_slots_out(back_end, storage, holes):
    layout, size = random_layout(1, FEW_LENGTHS)
    left_out = {row.slot for row in layout.rows if row.length in (7, 64)}
    kept = Segments([row for row in layout.rows if row.slot not in left_out])
    apart = Segments([row._replace(first=0, owned=0) for row in layout.rows])
    kernels, device = back_end.kernels, back_end.device
    scatter, slots = Scattered(layout.rows, left_out, device), len(layout.rows) + 2

    weights, grad, out = random_weights(storage, size), operand(torch.randn(size)), operand(torch.zeros(size))
    state = [operand(torch.rand(size)) for _ in range(3)]
    parts, squares = torch.randn(2, size).bfloat16(), torch.ones(slots, dtype=torch.float64)
    adam, sgd = torch.rand(slots, len(Adam)) + 0.01, torch.rand(slots, len(Sgd)) + 0.01
    far_weights = Weights(scatter(weights.values, "first", holes), scatter(weights.extra, holes=holes))
    far_grad, far_out, far_state = scatter(grad), scatter(out), [scatter(moment, holes=holes) for moment in state]
    far_squares = squares.to(device, copy=True)

    def call_all(kernels, segments, weights, grad, out, state, squares):
        kernels.reduce(segments, grad, parts.to(squares.device), squares, True)
        kernels.measure(segments, grad, squares)
        yield
        kernels.update(Action.ADAM, segments, weights, grad, adam.to(squares.device), state)
        if storage == "bf16-split":
            kernels.update(Action.SGD, segments, weights, grad, sgd.to(squares.device), state[:1])
        yield
        kernels.update(Action.WRITE, segments, weights, grad)
        yield
        kernels.update(Action.READ, segments, weights, out)
        yield

    flat = call_all(SPEC, kept, weights, grad, out, state, squares)
    for _ in zip(flat, call_all(kernels, apart, far_weights, far_grad, far_out, far_state, far_squares)):
        scatter.assert_same_as_flat()
        assert_same(far_squares.cpu(), squares)


def test_an_operand_of_nothing_but_none_means_no_work(check):
    segments, nothing = Segments([Segment(0, 0, 0, 4)]), Operand(torch.float32, [None])
    check("measure", segments, nothing, torch.ones(1, dtype=torch.float64))
    check("update", Action.SGD, segments, Weights(operand(torch.ones(4))), nothing, torch.ones(1, len(Sgd)), [])


def test_a_run_may_start_beyond_32_bits(back_end, tmp_path):
    first, numbering = 2**32 + 5, Numbering(7, 0, (1, 3, 50, 3), (450, 1, 9, 3))
    if back_end.device == "cpu":  # a sparse file takes no room
        weight = torch.from_file(str(tmp_path / "weight"), shared=True, size=first + 999, dtype=torch.bfloat16)
    else:
        weight = torch.empty(first + 999, dtype=torch.bfloat16, device="cuda")
    row, values = Segment(0, first, 0, 999, numbering=numbering), awkward(999)
    masters = operand(values.to(back_end.device))
    back_end.kernels.update(Action.WRITE, Segments([row]), Weights(operand(weight), draw=3), masters)
    assert_same(weight[first:].cpu(), round_stochastically(values, weight.dtype, random_bits(row, 3, values.device)))
