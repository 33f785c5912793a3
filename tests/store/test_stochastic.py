"""`storage="stochastic"`: 16-bit weights without masters, rounded without bias and alike in every layout."""

import math

import pytest
import torch
from probes import ProbePair, says
from reference import DTYPES, Probe, assert_equal, exact_gradient, weights

import halfstep

SHAPES = {"filters": (4, 3, 2, 5), "matrix": (7, 13), "vector": (300,), "number": ()}


def wrap(model, optimizer, precision, seed=0, **options):
    torch.manual_seed(seed)
    return halfstep.Optimizer(model, optimizer, precision=precision, storage="stochastic", loss_scale=None, **options)


def tiny_updates(precision, steps, spacing):
    model = Probe(up=(8192,), down=(8192,))
    for p in model.parameters():
        p.data.fill_(1.5)
    opt = wrap(model, torch.optim.SGD(model.parameters(), lr=spacing / 16), precision)
    for _ in range(steps):
        opt.minimize(model(up=-1.0, down=1.0))
    return weights(model)


@pytest.mark.parametrize(("world", "precision"), [(1, "fp16"), (2, "bf16")])
def test_updates_too_small_for_16_bits_add_up(ranks, world, precision):
    """Each step is 1/16 of the spacing, which rounding to nearest would lose.

    Unbiased and independent rounding moves a weight by Binomial(steps, 1/16) spacings. The bounds are five
    standard errors of that distribution's mean, variance and correlation over `count` weights.
    """
    steps, p, spacing = 48, 1 / 16, torch.finfo(DTYPES[precision]).eps
    first, *others = ranks.run(world, tiny_updates, precision, steps, spacing)
    assert_equal(others, [first] * len(others))
    moves = torch.stack([first["up"].double() - 1.5, 1.5 - first["down"].double()]) / spacing
    count, variance = moves.shape[1], steps * p * (1 - p)
    kurtosis = (1 - 6 * p * (1 - p)) / variance
    assert moves.min() >= 0
    assert (moves.mean(1) - steps * p).abs().max() <= 5 * math.sqrt(variance / count)
    assert (moves.var(1) - variance).abs().max() <= 5 * variance * math.sqrt((2 + kurtosis) / count)
    pairs = torch.stack([moves[0], moves[0].roll(1), moves[1]])  # neighbours, and two parameters
    assert (pairs.corrcoef() - torch.eye(3)).abs().max() <= 5 / math.sqrt(count)


def trained(rule, precision, permuted=False, seed=0, **options):
    model = Probe(**SHAPES)
    if permuted:
        model.filters.data = model.filters.data.contiguous(memory_format=torch.channels_last)
        model.matrix.data = model.matrix.data.t().contiguous().t()
    opt = wrap(model, rule(model.parameters(), lr=1e-3), precision, seed, **options)
    for step in range(3):
        opt.minimize(model(**{name: exact_gradient(shape, step) for name, shape in SHAPES.items()}))
    opt.check_replicas()
    return weights(model)


def in_several_layouts(rule, precision):
    seed = 7 * torch.distributed.get_rank()  # rank 0's counts
    return [
        trained(rule, precision, False, seed, zero_stage=0),
        trained(rule, precision, True, seed, zero_stage=1, bucket_mb=1e-4),
        trained(rule, precision, True, seed, zero_stage=2, bucket_mb=3e-4, overlap_gather=True),
    ]


@pytest.mark.parametrize(("rule", "precision"), [(torch.optim.AdamW, "bf16"), (torch.optim.Rprop, "fp16")])
@pytest.mark.parametrize("world", [1, 2, 3])
def test_weights_do_not_depend_on_ranks_stage_buckets_or_memory_format(ranks, world, rule, precision):
    expected = trained(rule, precision)
    assert_equal(ranks.run(world, in_several_layouts, rule, precision), [[expected] * 3] * world)


def test_the_seed_changes_the_rounding_and_the_users_generator_is_not_drawn_from():
    one, other = (trained(torch.optim.AdamW, "bf16", seed=seed)["vector"] for seed in (0, 1))
    assert not torch.equal(one, other)
    assert_equal(torch.rand(3), torch.rand(3, generator=torch.Generator().manual_seed(1)))


def test_a_contiguous_weight_takes_stochastic_storage():
    model = Probe(w=(2,) * 5)
    model.w.data = torch.ones((2,) * 5).permute(4, 3, 2, 1, 0)
    with says("'w' has strides", "contiguous"):
        ProbePair(model, storage="stochastic")
    model.w.data = model.w.data.contiguous()
    ProbePair(model, storage="stochastic").train(1)
