"""The laws of 16-bit sums and state, on the specification: packed moments, bf16 momentum and bf16 gradients."""

import itertools
import math

import pytest
import torch
from kernel_cases import INF, NAN, SPEC, assert_same, one_row, operand, whole

from halfstep._kernels.interface import Action, Adam, Noise, Numbering, Segment, Segments, Sgd, Weights
from halfstep._kernels.packed import MAX_RATIO, holds_ratio, pack_moments, pack_stochastically, unpack_moments
from halfstep._kernels.reference import random_bits

EVERY_WORD = torch.arange(-(2**15), 2**15).to(torch.int16)
TOP = 1.75 * 2**31


def noise(count, draw=0, kind=Noise.STATE, key=0, base=0):
    return random_bits(Segment(0, 0, 0, count, numbering=Numbering(key, base)), draw, torch.device("cpu"), kind)


def adam(beta1=0.9, beta2=0.999, **others):
    plain = {"FACTOR": 1, "DECAY": 1, "STEP_SIZE": 1, "ROOT_BIAS2": 1, "EPS": 1e-8}
    return one_row(Adam, REST1=1 - beta1, BETA2=beta2, REST2=1 - beta2, **plain | others)


def step(grad, state, table, draw=0, segments=None):
    """The change of weights that were zero."""
    weight, segments = torch.zeros_like(grad), segments or whole(len(grad))
    action = Action.ADAM if table.shape[1] == len(Adam) else Action.SGD
    SPEC.update(action, segments, Weights(operand(weight)), operand(grad), table, list(map(operand, state)), draw)
    return weight


def assert_mean(samples, expected):
    samples = samples.double()
    assert abs(samples.mean() - expected) <= 5 * samples.std() / math.sqrt(len(samples))


def test_every_word_comes_back_and_is_safe_to_step_from():
    m, v = unpack_moments(EVERY_WORD)
    assert torch.equal(pack_moments(m, v), EVERY_WORD)
    assert torch.equal(pack_stochastically(m, v, noise(2**16)), EVERY_WORD)
    assert (m.abs() <= 2 * MAX_RATIO * v.sqrt()).all() and v.max() == TOP
    assert [x.item() for x in unpack_moments(torch.zeros(1, dtype=torch.int16))] == [0, 0]
    assert step(torch.zeros(2**16), [EVERY_WORD.clone()], adam(EPS=0)).abs().max() < 2 * MAX_RATIO


def test_packing_takes_the_nearest_and_keeps_small_beside_large():
    torch.manual_seed(0)
    v = 2 ** torch.empty(1000).uniform_(-95, 31)
    m = v.sqrt() * torch.randn(1000).clamp(-7, 7)
    words = pack_moments(m, v)
    stored = unpack_moments(words)
    for which, exact, unit, mask in ((0, m, 1, 63), (1, v, 64, 0x7FC0)):
        for other in (words - unit, words + unit):
            nearer = (unpack_moments(other)[which] - exact).abs() < (stored[which] - exact).abs()
            assert not (nearer & ((other ^ words) & ~mask == 0)).any()
    assert ((stored[1] - v).abs() <= v / 8).all()
    assert ((stored[0] - m).abs() <= m.abs() / 16 + stored[1].sqrt() / 256).all()


@pytest.mark.parametrize(("ratio", "v"), [(0.23, 1.3e-9), (-1e-3, 3.9), (7.2, 1.01), (-0.6, 2e-29), (1, 3e9)])
def test_both_moments_are_rounded_without_bias(ratio, v):
    m, v = torch.full((200_000,), ratio * v**0.5), torch.full((200_000,), v)
    for samples, exact in zip(unpack_moments(pack_stochastically(m, v, noise(200_000))), (m, v)):
        assert_mean(samples, exact[0].item())


def test_outside_the_range():
    cases = [(1e-20, 1e-40), (-100.0, 1.0), (17 * 2.0**36, 2.0**80), (1, INF), (NAN, 1), (1, -NAN), (-INF, 1)]
    m, v = unpack_moments(pack_moments(*torch.tensor(cases).T))
    assert v.tolist()[1:] == [1] + [TOP] * 5 and v[0] <= 2**-96
    assert m.tolist() == [0, -2 * MAX_RATIO, 17 * 2**11, 0, 0, 0, 0]
    assert step(torch.tensor([INF, NAN]), [torch.zeros(2, dtype=torch.int16)], adam()).isnan().all()


def test_the_weight_is_updated_from_unrounded_moments():
    torch.manual_seed(0)
    grad, words = torch.randn(999), pack_moments(torch.randn(999), torch.rand(999) + 0.5)
    table = adam(ROOT_BIAS2=0.25, EPS=0.1)  # a power of two, so it does not matter where it is applied
    expected = step(grad, unpack_moments(words), table)
    assert torch.equal(step(grad, [words], table), expected)
    buffer, table = torch.randn(999).bfloat16(), one_row(Sgd, FACTOR=1, LR=1, MOMENTUM=0.9, UNDAMPED=1)
    expected = step(grad, [buffer.float()], table)
    assert torch.equal(step(grad, [buffer], table), expected)


@pytest.mark.parametrize("grad", [0.0, 1.5])
def test_changes_too_small_for_the_state_add_up(grad):
    grad, steps = torch.full((2000,), grad), 300
    words, buffer = pack_moments(torch.ones(2000), torch.ones(2000)), torch.ones(2000).bfloat16()
    first_m = unpack_moments(words)[0][0].item()
    for draw in range(steps):
        step(grad, [words], adam(0.999, 0.999), draw)
        step(grad, [buffer], one_row(Sgd, FACTOR=1, MOMENTUM=0.999, UNDAMPED=0.001), draw)
    (m, v), kept, g = unpack_moments(words), 0.999**steps, grad[0].item()
    assert_mean(v, kept + (1 - kept) * g * g)
    assert_mean(m, kept * first_m + (1 - kept) * g)
    assert_mean(buffer, kept + (1 - kept) * g)
    assert v.std() < 0.5 and buffer.float().std() < 0.1  # draws that repeat would spread them far


@pytest.mark.parametrize("betas", [(0.9, 0.999), (0.9, 0.95), (0.9, 0.98), (0.95, 0.999), (0.89, 0.999), (0.9, 0.9995)])
def test_holds_ratio_agrees_with_the_worst_gradients(betas):
    (beta1, beta2), m, v = betas, 0.0, 0.0
    for age in reversed(range(2000)):
        g = (beta1 / beta2) ** age
        m, v = m + (g - m) * (1 - beta1), v * beta2 + g * g * (1 - beta2)
    assert holds_ratio(*betas) == (m / math.sqrt(v) <= MAX_RATIO) == (betas not in [(0.89, 0.999), (0.9, 0.9995)])


def test_holds_ratio_at_the_ends():
    assert holds_ratio(0.0, 0.99) and holds_ratio(0.0, 0.0)
    assert not holds_ratio(0.9, 0.8) and not holds_ratio(0.5, 0.25) and not holds_ratio(0.9, 0.0)


def test_noise_is_unrelated_across_uses_keys_draws_and_indices():
    count = 20_000

    def signs(**options):  # the bits that decide most: the first four for v, for m and for bf16
        places = torch.tensor([top - i for top in (31, 19, 15) for i in range(4)])
        return ((noise(count, **options)[:, None] >> places) & 1) * 2.0 - 1

    first, limit = signs(), 5.5 * math.sqrt(count)
    assert first.sum(0).abs().max() < limit and (first.T @ first).triu(1).abs().max() < limit
    for other in ({"kind": Noise.WEIGHTS}, {"kind": Noise.SUMS}, {"key": 1}, {"draw": 1}, {"base": 1}, {"base": 768}):
        assert (first.T @ signs(**other)).abs().max() < limit


def reduced(old, parts, draw=0, segments=None):
    grad, squares = old.bfloat16(), torch.zeros(2, dtype=torch.float64)
    SPEC.reduce(segments or whole(len(old)), operand(grad), parts, squares, True, draw)
    assert_same(squares.sum(), grad.double().square().sum())
    return grad


def test_a_bf16_sum_is_rounded_once_and_without_bias():
    old, small = torch.ones(50_000), torch.full((50_000,), 2.0**-11)
    sums = reduced(old, torch.stack([old * 256, small, old * -256]).bfloat16())
    assert set(sums.tolist()) == {1, 1 + 2**-7}
    assert_mean(sums, 1 + 2**-11)
    every = EVERY_WORD.view(torch.bfloat16)  # inf and NaN among them
    assert_same(reduced(torch.full((2**16,), -0.0), every[None]), every)


def test_sums_and_state_ignore_the_layout():
    torch.manual_seed(0)
    tensor, transposed = torch.randn(20, 30), Numbering(9, sizes=(30, 20, 1, 1), strides=(1, 30, 0, 0))
    cut = Segments(
        [Segment(slot, a, a, b - a, a, transposed) for slot, (a, b) in enumerate(itertools.pairwise([0, 101, 600]))]
    )

    def results(grad, segments):
        words, buffer = torch.zeros(600, dtype=torch.int16), torch.zeros(600).bfloat16()
        step(grad, [words], adam().repeat(2, 1), 7, segments)
        step(grad, [buffer], one_row(Sgd, FACTOR=1, MOMENTUM=1, UNDAMPED=1).repeat(2, 1), 7, segments)
        return words, buffer, reduced(torch.zeros(600), grad[None], 7, segments)

    for plain, other in zip(results(tensor.flatten(), whole(600, key=9)), results(tensor.T.flatten(), cut)):
        assert torch.equal(plain.view(20, 30).T.flatten(), other)
