"""Parameters, groups and ranks with nothing to do."""

import pytest
import torch
import torch.distributed as dist
from probes import quietly
from reference import Probe, assert_close, assert_equal, masters, stock_step, twin, weights
from small import STAGES, adamw, sgd, stock_adamw, summary_rows

import halfstep


def other_heads(sizes):
    rank = dist.get_rank()
    for stage in STAGES:
        model = Probe(a=(sizes[0],), b=(sizes[1],))
        start, opt = weights(model), sgd(model, zero_stage=stage, bucket_mb=max(sizes) * 4 / 2**20)
        for _ in range(2):
            opt.minimize(model(b=6.0) if rank else model(a=2.0))
        assert_close(weights(model), {"a": start["a"] - 2, "b": start["b"] - 6})


@pytest.mark.parametrize("sizes", [(32, 32), (20, 50)])
def test_ranks_may_use_different_heads(ranks, sizes):
    ranks.run(2, other_heads, sizes, strict=True)


def unused_for_a_step():
    for stage in STAGES:
        model = Probe(body=(9,), head=(30,))
        plain = twin(model)
        stock, opt = stock_adamw(plain), adamw(model, precision="bf16", zero_stage=stage)
        for given in ({"body": 1.0, "head": 2.0}, {"body": 0.5}, {"body": 1.0, "head": -0.25}):
            head = opt.full_param(model.head)
            opt.backward(model(**given))
            assert (opt.full_grad(model.head) is None) == ("head" not in given)
            opt.step()
            plain(**given).backward()
            assert opt.last_step.grad_norm == pytest.approx(stock_step(stock))
            assert torch.equal(opt.full_param(model.head), head) == ("head" not in given)
        assert_close(masters(opt, model), weights(plain))
        assert_close(opt.unwrap()[1].state_dict()["state"], stock.state_dict()["state"])


def test_a_parameter_that_no_rank_used_is_left_alone(ranks):
    ranks.run(2, unused_for_a_step)


def idle_rank():
    rank = dist.get_rank()
    for stage in STAGES:
        model = Probe(w=(40,))
        start, opt = weights(model), sgd(model, zero_stage=stage)
        opt.minimize(model(w=2.0).detach() if rank else model(w=2.0))
        for gradient, weight in ((4.0, None), (8.0, 3)):
            if rank == 0:
                opt.backward(model(w=gradient), weight=weight)
            elif stage == 2:
                opt.backward(torch.zeros(()), weight=weight and 0)
            opt.step()
        assert_close(weights(model), {"w": start["w"] - (1 + 2 + 8)})


def test_a_rank_with_nothing_to_learn_from_contributes_zeros(ranks):
    ranks.run(2, idle_rank, strict=True)


def no_gradient():
    model = Probe(w=(4,))
    opt = adamw(model, loss_scale=halfstep.LossScale(8, growth_interval=1))
    opt.minimize(model(w=1.0))
    before = weights(model)
    with pytest.warns(UserWarning, match="no gradient on any rank"):
        opt.step()
    assert (opt.last_step.skipped, opt.last_step.grad_norm, opt.loss_scale) == (True, 0, 16)
    assert_equal(weights(model), before)
    with quietly():
        assert not opt.minimize(model(w=1.0)).skipped


def test_a_step_without_any_gradient_warns_and_changes_nothing(ranks):
    ranks.run(2, no_gradient)


def test_empty_groups_keep_their_place():
    model = Probe(w=(1,))
    start = model.w.item()
    groups = [{"params": [], "lr": 0.1}, {"params": [model.w], "lr": 0.001}, {"params": []}]
    stock = torch.optim.SGD(groups, lr=7)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(stock, 0.5)
    opt = halfstep.Optimizer(model, stock, precision="bf16", storage="master")
    for _ in range(2):
        opt.minimize(model(w=128.0))
        scheduler.step()
    assert [group["lr"] for group in opt.param_groups] == [0.1 / 4, 0.001 / 4, 7 / 4]
    assert start - opt.full_param(model.w).item() == pytest.approx(128 * 0.0015, rel=1e-5)


def frozen_group(path):
    model = Probe(w=(64,), frozen=(1000,))
    model.frozen.requires_grad_(False)
    plain = twin(model)
    stock = torch.optim.AdamW([{"params": [model.frozen]}, {"params": [model.w]}], lr=0.05, weight_decay=0.1)
    opt = halfstep.Optimizer(model, stock, precision="bf16", storage="master")
    opt.minimize(model(w=1.0, frozen=1.0))
    opt.save(path)
    opt.minimize(model(w=1.0, frozen=1.0))
    model.frozen.zero_()
    opt.load(path)
    plain(w=1.0).backward()
    stock_step(stock_adamw(plain))
    assert_close(opt.full_param(model.w), plain.w.detach())
    assert_equal(model.frozen.detach(), plain.frozen.detach().bfloat16())
    assert_equal(opt.full_param(model.frozen), model.frozen.float())
    assert opt.full_grad(model.frozen) is None
    held, _ = summary_rows(opt)
    kinds = ("frozen weights", "masters", "gradients", "optimizer state")
    assert [held[kind] for kind in kinds] == [2 * 1000, 2 * 32, 4 * 32, 8 * 32]


def test_a_wholly_frozen_group_costs_only_its_weights(ranks, tmp_path):
    ranks.run(2, frozen_group, tmp_path)


def test_a_parameter_frozen_between_forward_and_backward_gets_no_gradient():
    model = Probe(a=(1,), b=(1,))
    plain, opt = twin(model), sgd(model)
    for each in (plain, model):
        loss = each(a=1.0, b=1.0)
        each.b.requires_grad_(False)
        loss.backward()
    assert plain.b.grad is None
    assert opt.grad_norms() == {"a": 1}


def one_element():
    rank = dist.get_rank()
    for stage in STAGES:
        model = Probe(w=(1,))
        plain = twin(model)
        stock = stock_adamw(plain)
        opt = adamw(model, precision="fp16", zero_stage=stage, loss_scale=halfstep.LossScale(64), max_grad_norm=1)
        for factor in (1.0, -0.25):
            plain(w=1.5 * factor).backward()
            assert opt.minimize(model(w=rank * factor)).grad_norm == pytest.approx(stock_step(stock, 1))
        assert_close(masters(opt, model), weights(plain))


def test_ranks_that_own_nothing(ranks):
    ranks.run(4, one_element, strict=True)
