"""The norm counts each element once, and clipping equals torch's on the whole gradient."""

import math

import pytest
import torch
import torch.distributed as dist
from reference import Probe, assert_close, exact_gradient, masters, stock_step, twin, weights
from small import STAGES, TINY_BUCKETS, rank_and_world, sgd
from torch import nn

import halfstep

SHAPES = {"a": (7, 13), "b": (5,), "c": (), "unused": (40,)}


def backward_on_both(opt, model, plain, step):
    rank, world = rank_and_world()
    for source in range(world):
        given = {name: exact_gradient(SHAPES[name], step, source, ord(name)) for name in "abc"}
        (plain(**given) / world).backward()
        if source == rank:
            opt.backward(model(**given))


def counted_once():
    for stage in STAGES:
        model = Probe(split=(40,), norm=(4,))
        opt = sgd(model, zero_stage=stage)
        opt.backward(model(norm=1.5))
        assert opt.clip_grad_norm(1).item() == 3


def test_a_replicated_gradient_counts_once(ranks):
    ranks.run(2, counted_once)


def mass_in_one_shard():
    model = Probe(w=(64,))
    start, opt = weights(model), sgd(model, zero_stage=2)
    gradient = torch.cat([torch.full((32,), 10.0), torch.full((32,), 1e-3)])
    opt.backward(model(w=gradient))
    assert_close(opt.clip_grad_norm(1.0), gradient.norm())
    assert_close(opt.full_grad(model.w), gradient)
    opt.step()
    assert_close(weights(model), {"w": start["w"] - gradient / gradient.norm()})


def test_the_clip_sees_every_shard(ranks):
    ranks.run(2, mass_in_one_shard)


@pytest.mark.parametrize("scale", [1, 1024, halfstep.LossScale(512, growth_interval=2)], ids=str)
@pytest.mark.parametrize("explicit", [False, True])
def test_the_clip_applies_to_the_unscaled_gradient(scale, explicit):
    model = Probe(w=())
    opt = sgd(model, precision="fp16", loss_scale=scale, max_grad_norm=None if explicit else 1)
    for _ in range(3):
        before = opt.full_param(model.w).item()
        opt.backward(model(w=10.0))
        if explicit:
            assert opt.clip_grad_norm(1).item() == 10
        opt.step()
        assert before - opt.full_param(model.w).item() == pytest.approx(1, rel=1e-5)
    assert opt.loss_scale == (1 if scale == 1 else 1024)


def norm_types():
    for stage in STAGES:
        model = Probe(**SHAPES)
        plain = twin(model)
        stock = torch.optim.SGD(plain.parameters(), lr=1)
        opt = sgd(model, precision="bf16", zero_stage=stage, bucket_mb=TINY_BUCKETS, loss_scale=8, max_grad_norm=1e-3)
        calls = [[(0.1, order)] for order in (1, 2.0, 3.5, 0.5, math.inf, "inf")] + [[(1e9, 2)], [(math.inf, 2)]]
        for step, clips in enumerate([*calls, [(0.5, 2), (0.01, math.inf)]]):
            backward_on_both(opt, model, plain, step)
            whole = nn.utils.get_total_norm([plain.a.grad, plain.b.grad, plain.c.grad]).item()
            norms = [(opt.clip_grad_norm(*c), nn.utils.clip_grad_norm_(plain.parameters(), *c)) for c in clips]
            assert_close(*norms[0])
            opt.step()
            stock_step(stock)
            assert opt.last_step.grad_norm == pytest.approx(whole, rel=1e-5)
        assert_close(masters(opt, model), weights(plain))
        opt.backward(model(a=1.0, b=math.nan if rank_and_world()[0] == 0 else 1.0))
        assert opt.clip_grad_norm(1, math.inf).isnan()


@pytest.mark.parametrize("world", [1, 3])
def test_any_norm_type_equals_torchs_and_replaces_max_grad_norm(ranks, world):
    ranks.run(world, norm_types)


def own_clips():
    def stock_for(model):
        groups = [{"params": [model.a, model.unused]}, {"params": [model.b], "clip_grad_norm": 0.05}]
        return torch.optim.SGD([*groups, {"params": [model.c], "clip_grad_norm": math.inf}], lr=1)

    for stage in STAGES:
        model = Probe(**SHAPES)
        plain = twin(model)
        stock = stock_for(plain)
        opt = halfstep.Optimizer(model, stock_for(model), precision="fp32", zero_stage=stage, max_grad_norm=0.01)
        for step, explicit in enumerate([None, 0.5, None]):
            backward_on_both(opt, model, plain, step)
            if explicit:
                assert_close(opt.clip_grad_norm(explicit), plain.a.grad.norm())
            opt.step()
            assert opt.last_step.grad_norm == pytest.approx(stock_step(stock, explicit or 0.01), rel=1e-5)
            for holder in (opt, stock):
                holder.param_groups[1]["clip_grad_norm"] *= 2
        assert_close(weights(model), weights(plain))


def test_a_group_with_its_own_clip_takes_no_part_in_the_shared_one(ranks):
    ranks.run(2, own_clips)


@pytest.mark.parametrize("discards", [False, True])
def test_backward_after_the_clip_is_refused_and_the_step_survives(discards):
    model = Probe(w=(1,))
    start, opt = model.w.item(), sgd(model)
    opt.backward(model(w=10.0))
    opt.clip_grad_norm(1)
    for backward in (opt.backward, torch.Tensor.backward):
        with pytest.raises(RuntimeError, match="after clip_grad_norm"):
            backward(model(w=-50.0))
    if discards:
        opt.zero_grad()
        opt.backward(model(w=20.0))
        opt.clip_grad_norm(1)
    opt.step()
    assert model.w.item() == pytest.approx(start - 1, abs=1e-5)


def dropped_after_the_clip():
    """A loop that drops a batch on seeing its norm, while rank 1 has no data."""
    rank = dist.get_rank()
    for stage in (0, 1):
        model = Probe(w=(40,))
        start, opt = weights(model), sgd(model, zero_stage=stage)
        if rank == 0:
            opt.backward(model(w=1000.0))
        opt.clip_grad_norm(1)
        model.zero_grad()
        if rank == 0:
            opt.backward(model(w=2.0))
        opt.step()
        assert_close(weights(model), {"w": start["w"] - 1})


def test_clearing_forgets_the_clip_on_a_rank_without_gradients_too(ranks):
    ranks.run(2, dropped_after_the_clip)
