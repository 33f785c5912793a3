"""The torch kernels against stock optimizers, float64 and the laws of rounding."""

import math

import pytest
import torch
from kernel_cases import INF, NAN, SPEC, any_bits, assert_same, awkward, one_row, operand, whole

from halfstep._kernels.interface import Action, Adam, Numbering, Segment, Segments, Sgd, Weights
from halfstep._kernels.reference import random_bits

HALVES = [torch.bfloat16, torch.float16]
CPU = torch.device("cpu")


def split_weights(length):
    return Weights(*(operand(torch.empty(length, dtype=dtype)) for dtype in (torch.bfloat16, torch.int16)))


def rounded(values, dtype, draw=0, segments=None):
    flat = torch.zeros_like(values, dtype=dtype)
    SPEC.update(Action.WRITE, segments or whole(len(values)), Weights(operand(flat), draw=draw), operand(values))
    return flat


def follow_stock(make_optimizer, our_step):
    """Eight steps beside a stock optimizer in float64, with gradients that shrink so that amsgrad matters."""
    torch.manual_seed(0)
    start, masters = torch.randn(500), torch.empty(500)
    weights = split_weights(500)
    SPEC.update(Action.WRITE, whole(500), weights, operand(start))
    reference = start.double().requires_grad_()
    stock = make_optimizer([reference])
    for step in range(1, 9):
        grad = torch.randn(500) / step**2
        reference.grad = grad.double() * 0.25
        stock.step()
        our_step(weights, operand(grad), step)
    SPEC.update(Action.READ, whole(500), weights, operand(masters))
    # Weights are below 4: two roundings a step add at most 2 * 2^-23, and the update gets as much again.
    torch.testing.assert_close(masters.double(), reference.detach(), rtol=0, atol=8 * 4 * 2**-23)


@pytest.mark.parametrize("amsgrad", [False, True])
@pytest.mark.parametrize("stock", [torch.optim.Adam, torch.optim.AdamW])
def test_adam_is_the_stock_rule(stock, amsgrad):
    state = [operand(torch.zeros(500)) for _ in range(3)]
    decay = {"L2": 0.1, "DECAY": 1} if stock is torch.optim.Adam else {"DECAY": 1 - 0.01 * 0.1}

    def step(weights, grad, t):
        bias = {"STEP_SIZE": 0.01 / (1 - 0.8**t), "ROOT_BIAS2": math.sqrt(1 - 0.9**t)}
        rest = {"FACTOR": 0.25, "REST1": 0.2, "BETA2": 0.9, "REST2": 0.1, "EPS": 1e-3, "AMSGRAD": amsgrad}
        SPEC.update(Action.ADAM, whole(500), weights, grad, one_row(Adam, **decay, **bias, **rest), state)

    follow_stock(lambda params: stock(params, 0.01, (0.8, 0.9), 1e-3, 0.1, amsgrad), step)


@pytest.mark.parametrize(("momentum", "dampening", "nesterov"), [(0, 0.5, 0), (0.9, 0.3, 0), (0.9, 0, 1)])
def test_sgd_is_the_stock_rule(momentum, dampening, nesterov):
    buffer = torch.full((500,), NAN)  # the first step must not read it

    def step(weights, grad, t):
        options = {"MOMENTUM": momentum, "UNDAMPED": 1 - dampening, "FIRST": t == 1, "NESTEROV": nesterov}
        SPEC.update(
            Action.SGD,
            whole(500),
            weights,
            grad,
            one_row(Sgd, FACTOR=0.25, L2=0.1, LR=0.05, **options),
            [operand(buffer)],
        )

    follow_stock(lambda params: torch.optim.SGD(params, 0.05, momentum, dampening, 0.1, bool(nesterov)), step)


def test_an_inactive_slot_keeps_every_bit():
    torch.manual_seed(0)
    tensors = [any_bits(999, dtype=dtype) for dtype in (torch.bfloat16, torch.int16, *[torch.float32] * 3)]
    before = [tensor.view(torch.uint8).clone() for tensor in tensors]
    weights, state = Weights(*map(operand, tensors[:2])), list(map(operand, tensors[2:]))
    SPEC.update(Action.ADAM, whole(999), weights, operand(awkward(999)), one_row(Adam, ACTIVE=0, AMSGRAD=1), state)
    SPEC.update(Action.SGD, whole(999), weights, operand(awkward(999)), one_row(Sgd, ACTIVE=0, MOMENTUM=1), state[:1])
    assert all(torch.equal(tensor.view(torch.uint8), old) for tensor, old in zip(tensors, before))


@pytest.mark.parametrize("add", [False, True])
def test_reduce_sums_in_fp32_and_squares_in_fp64(add):
    torch.manual_seed(0)
    parts = torch.randint(-256, 256, (3, 40)).bfloat16() * 2.0**100  # exact in fp32, and squares overflow it
    grad, squares = torch.full((30,), 2.0**100), torch.full((2,), 2.0**200, dtype=torch.float64)
    expected = grad.double()
    expected[5:25] = parts.double().sum(0)[10:30] + add * 2.0**100
    SPEC.reduce(Segments([Segment(1, 110, 5, 20, column=10)]), operand(grad), parts, squares, add)
    assert torch.equal(grad.double(), expected)
    assert squares.tolist() == [2.0**200, 2.0**200 + expected[5:25].square().sum().item()]


def test_split_masters_round_trip_beside_the_nearest_weight():
    torch.manual_seed(0)
    lows = torch.tensor([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    edges = ((torch.arange(-(2**15), 2**15)[:, None] << 16) + lows).int().view(torch.float32).flatten()
    values = torch.cat([edges, any_bits(100_000)])
    weights = split_weights(len(values))
    masters = torch.empty_like(values)
    SPEC.update(Action.WRITE, whole(len(values)), weights, operand(values))
    SPEC.update(Action.READ, whole(len(values)), weights, operand(masters))
    weight = weights.values.tensors[0].float()
    assert_same(masters, torch.where((weight == 0) | weight.isinf(), weight, values))
    tie = (values.view(torch.int32) & 0xFFFF) == 0x8000
    assert_same(weights.values.tensors[0], torch.where(tie, values.nextafter(values * INF), values).bfloat16())


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_stochastic_rounding_keeps_what_is_representable(dtype):
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    assert_same(rounded(every.float(), dtype), every)
    nans = torch.tensor([0x7F800001, 0x7FFFFFFF, -1], dtype=torch.int32).view(torch.float32)
    assert rounded(nans.repeat(100), dtype).isnan().all()


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("below", [0x0000, 0x0005, 0x03FF, 0x0400, 0x3BFF, 0x7BFE], ids=hex)
@pytest.mark.parametrize("fraction", [1 / 128, -0.75])
def test_stochastic_rounding_picks_a_neighbour_without_bias(dtype, below, fraction):
    count, chance = 50_000, abs(fraction)
    near, far = torch.tensor([below, below + 1], dtype=torch.int16).view(dtype).float() * (fraction / chance)
    results = rounded((near + (far - near) * chance).repeat(count), dtype, draw=below).float()
    assert ((results == near) | (results == far)).all()
    assert abs((results == far).sum() - count * chance) < 5 * math.sqrt(count * chance * (1 - chance))


def test_random_bits_are_fair_and_unrelated_across_keys_draws_and_indices():
    count = 20_000

    def signs(key=0, draw=0, base=0):
        bits = random_bits(Segment(0, 0, 0, count, numbering=Numbering(key, base)), draw, CPU)
        return ((bits[:, None] >> torch.arange(20)) & 1) * 2.0 - 1  # rounding uses up to 20 bits

    first = signs()
    limit = 5.5 * math.sqrt(count)  # a sum of fair signs has deviation sqrt(count); 2,020 sums are tried
    assert first.sum(0).abs().max() < limit
    for other in (signs(key=1), signs(draw=1), signs(key=1, draw=1), signs(base=1), signs(base=2**32)):
        assert (first.T @ other).abs().max() < limit


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_stochastic_rounding_ignores_the_layout(dtype):
    torch.manual_seed(0)
    tensor = torch.randn(6, 5, 4, 3)
    expected = rounded(tensor.flatten(), dtype, 7, whole(360, key=9)).view_as(tensor)

    # A rank holds channels 2 to 4, channels last, as two segments.
    memory = tensor[:, 2:].permute(0, 2, 3, 1).flatten()
    numbering = Numbering(9, base=2 * 12, sizes=(6, 4, 3, 3), strides=(60, 3, 1, 12))
    segments = Segments([Segment(0, 0, 0, 101, 0, numbering), Segment(1, 101, 101, 115, 0, numbering)])
    assert torch.equal(rounded(memory, dtype, 7, segments), expected[:, 2:].permute(0, 2, 3, 1).flatten())


@pytest.mark.parametrize(("dtype", "spacing"), [(torch.bfloat16, 2**-7), (torch.float16, 2**-10)], ids=str)
def test_updates_too_small_for_the_weights_add_up(dtype, spacing):
    count, steps, chance = 4000, 400, 1 / 16
    segments, table = whole(count), one_row(Sgd, FACTOR=1, LR=1)
    grad = operand(torch.full((count,), -spacing * chance))
    stochastic, nearest = torch.ones(count, dtype=dtype), torch.ones(count, dtype=dtype)
    for step in range(steps):
        SPEC.update(Action.SGD, segments, Weights(operand(stochastic), draw=step), grad, table, [])
        SPEC.update(Action.SGD, segments, Weights(operand(nearest)), grad, table, [])
    assert (nearest == 1).all()

    # Within [1, 2) each step moves a weight one spacing with probability `chance`, so its number of moves is
    # Binomial(steps, chance). Over `count` weights, the sample mean has deviation sqrt(variance / count), and
    # the sample variance close to variance * sqrt(2 / count). Draws that repeat would inflate the latter.
    moves, variance = (stochastic.double() - 1) / spacing, steps * chance * (1 - chance)
    assert abs(moves.mean() - steps * chance) < 5 * math.sqrt(variance / count)
    assert abs(moves.var() - variance) < 5 * variance * math.sqrt(2 / count)
