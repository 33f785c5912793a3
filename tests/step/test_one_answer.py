"""Every stage, precision and storage gives the norms and weights of one process with the stock optimizer."""

import itertools

import pytest
import torch
import torch.distributed as dist
from reference import (
    DTYPES,
    ROUNDOFF,
    Probe,
    assert_close,
    assert_equal,
    batch,
    exact_gradient,
    masters,
    mlp,
    stock_step,
    twin,
    two_groups,
    weights,
)
from sampling import covering
from torch.nn.functional import mse_loss

import halfstep

SHAPES = {"a": (7, 13), "b": (5,), "c": (), "d": (300,), "e": (2, 3, 4)}
STEPS = 4


def dictated_gradients(precision, storage):
    """With gradients that 16 bits hold exactly, the step itself adds only fp32 rounding, in every precision."""
    rank, world = dist.get_rank(), dist.get_world_size()
    finals = []
    for stage, bucket_mb, overlap in [(0, 2e-4, False), (1, 2e-4, False), (1, None, True), (2, 2e-4, True)]:
        model = Probe(seed=rank, **SHAPES)
        plain = Probe(seed=0, **SHAPES)
        stock = torch.optim.AdamW(two_groups(plain, weight_decay=0.0), lr=0.05)
        opt = halfstep.Optimizer(
            model,
            torch.optim.AdamW(two_groups(model, weight_decay=0.0), lr=0.05),
            precision=precision,
            storage=storage,
            zero_stage=stage,
            bucket_mb=bucket_mb,
            overlap_gather=overlap,
            max_grad_norm=1.0,
        )
        for step in range(STEPS):
            for source, micro in itertools.product(range(world), range(2)):
                given = {n: exact_gradient(s, step, source, micro, i) for i, (n, s) in enumerate(SHAPES.items())}
                plain(**given).backward()
                if source == rank:
                    opt.backward(model(**given), sync=micro == 1)
            for p in plain.parameters():
                p.grad /= world
            opt.step()
            assert opt.last_step.grad_norm == pytest.approx(stock_step(stock, 1.0), rel=1e-5)
        if storage == "stochastic" and precision != "fp32":
            # The first cast and each step move a weight by under one spacing, which is 2 roundoffs of it.
            assert_close(masters(opt, model), weights(plain), (STEPS + 1) * 2 * ROUNDOFF[precision])
        else:
            assert_close(masters(opt, model), weights(plain))
        assert {p.dtype for p in model.parameters()} == {torch.float32 if storage == "fp32" else DTYPES[precision]}
        opt.check_replicas()
        finals.append(weights(model))
    return finals


def real_gradients(precision, storage):
    rank, world = dist.get_rank(), dist.get_world_size()
    finals = []
    for stage, fuse in itertools.product((0, 1, 2), (False, True)):
        model = mlp()
        plain, start = twin(model), weights(model)
        stock = torch.optim.SGD(plain.parameters(), lr=0.1, momentum=0.5)
        opt = halfstep.Optimizer(
            model,
            torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5),
            precision=precision,
            storage=storage,
            zero_stage=stage,
            bucket_mb=3e-4,
            fuse_wgrad=fuse,
            loss_scale=256 if precision == "fp16" else None,
        )
        # On its way from the weights to the sum, a gradient is rounded to 16 bits at most 36 times: in 7 layers'
        # outputs and gradients, in 11 inputs and parameters, and in casts. Independent errors add in squares.
        tolerance = 1e-5 if precision == "fp32" else 6 * ROUNDOFF[precision]
        for step in range(STEPS):
            total = 0.0
            for source, micro in itertools.product(range(world), range(2)):
                x, y = batch(step, source, micro)
                loss = mse_loss(plain(x), y) / world
                loss.backward()
                total += loss.item()
                if source == rank:
                    opt.backward(mse_loss(model(x), y), sync=micro == 1)
            opt.step()
            assert opt.last_step.loss == pytest.approx(total, rel=tolerance)
            assert opt.last_step.grad_norm == pytest.approx(stock_step(stock), rel=tolerance)
        got, want, start = (
            torch.cat([t.flatten() for t in d.values()]) for d in (masters(opt, model), weights(plain), start)
        )
        stored = (STEPS + 1) ** 0.5 * ROUNDOFF[precision] * want.norm() if storage == "stochastic" else 0
        assert (got - want).norm() <= tolerance * (want - start).norm() + stored
        finals.append(weights(model))
    return finals


# A storage means something else in each precision, so the two count as one setting.
FORMATS = list(itertools.product(DTYPES, ["master", "fp32", "stochastic"]))
CASES = covering(world=[1, 2, 3], formats=FORMATS, job=[dictated_gradients, real_gradients])


@pytest.mark.parametrize(("world", "precision", "storage", "job"), [(world, *pair, job) for world, pair, job in CASES])
@pytest.mark.sampled(3)
def test_equals_one_process_and_replicas_are_equal(ranks, world, precision, storage, job):
    first, *others = ranks.run(world, job, precision, storage)
    for other in others:
        assert_equal(other, first)
