"""`add_param_group` and unfreezing between steps, against one process with the stock optimizer."""

import harness
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from internals import as_on_nccl, counting_launches
from probes import ProbePair, momentum, probe, says
from reference import assert_close, assert_equal, batch, masters, stock_step, weights
from small import NARROW, TINY_BUCKETS, adamw, rank_and_world, summary_rows
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import halfstep


def blocks(count=4, width=6):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(count)))
    model[:-1].requires_grad_(False)
    return model


def stock(model, rule):
    """The first block is in no group. The two after it are, but frozen."""
    return rule(model[1:].parameters(), lr=0.05, weight_decay=0.1)


def grow(model, opt, step):
    if step in (1, 2):
        model[3 - step].requires_grad_(True)
    if step == 3:
        model[0].requires_grad_(True)
        opt.add_param_group({"params": model[0].parameters(), "lr": 0.02, "clip_grad_norm": 0.01})
        model[3].requires_grad_(False)


def loss_of(model, step, rank):
    x, y = (part.to(harness.device) for part in batch(step, rank, sizes=(6, 6)))
    return F.mse_loss(model(x), y)


def one_process(world, rule):
    optimizer, norms = stock(model := blocks(), rule), []
    for step in range(6):
        grow(model, optimizer, step)
        (sum(loss_of(model, step, rank) for rank in range(world)) / world).backward()
        norms.append(stock_step(optimizer, 0.1))
    return norms, weights(model)


def growing_run(rule, folder, plain=False, **options):
    def wrap():
        model = blocks().to(harness.device)
        settings = {"precision": "fp32", "max_grad_norm": 0.1, "bucket_mb": TINY_BUCKETS} | options
        return model, halfstep.Optimizer(model, stock(model, rule), **NARROW | settings)

    (model, opt), norms = wrap(), []
    for step in range(6):
        grow(model, opt, step)
        if step == 4:  # a resume makes the same changes first
            opt.save(folder)
            model, opt = wrap()
            for earlier in range(step):
                grow(model, opt, earlier)
            opt.load(folder)
        loss = loss_of(model, step, rank_and_world()[0])
        loss.backward() if plain else opt.backward(loss)
        opt.step()
        norms.append(opt.last_step.grad_norm)
    opt.check_replicas()
    result = norms, masters(opt, model)
    assert_equal(weights(opt.unwrap()[0]), result[1])
    return result


@pytest.mark.parametrize(
    ("world", "on", "rule", "options"),
    [
        (0, "cpu", torch.optim.AdamW, {"fuse_wgrad": True, "ema_decay": 0.5}),
        (2, "cpu", torch.optim.RMSprop, {"zero_stage": 0}),
        (3, "cpu", torch.optim.AdamW, {"plain": True, "overlap_gather": True}),
        (2, "cpu", torch.optim.Adafactor, {"zero_stage": 2, "fuse_wgrad": True}),
        (2, "cpu", torch.optim.AdamW, {"zero_stage": 3}),
        pytest.param(2, "cuda", torch.optim.AdamW, {"offload": True}, marks=pytest.mark.cuda),
    ],
    ids=str,
)
def test_a_block_at_a_time_equals_one_process(ranks, tmp_path, world, on, rule, options):
    for result in ranks.run(world, as_on_nccl, growing_run, rule, tmp_path, device=on, **options):
        assert_close(result, one_process(max(world, 1), rule))


def as_if_trained_from_the_start(stage):
    """A weight that gets no gradient stays as it is, so in bf16 too the two runs are one."""
    results = []
    for frozen in (True, False):
        model = blocks().bfloat16().requires_grad_(True)
        model[:-1].requires_grad_(not frozen)
        opt = adamw(model, precision="bf16", zero_stage=stage, moments="packed", ema_decay=0.5)
        for step in range(4):
            model[:-1].requires_grad_(step >= 2)
            opt.minimize(loss_of(model, step, dist.get_rank()))
        results.append((masters(opt, model), opt.export(ema=True, rank0_only=False)))
    assert_equal(*results)


@pytest.mark.parametrize("stage", [1, 3])
def test_old_masters_state_and_averages_go_on(ranks, stage):
    ranks.run(2, as_if_trained_from_the_start, stage)


@counting_launches()  # the plain torch kernels have temporaries that Triton's have not
def memory_of_a_new_group(stage):
    model = blocks(count=9, width=160).to(harness.device)
    model[1:].requires_grad_(True)
    opt = halfstep.Optimizer(
        model, torch.optim.AdamW(model[1:].parameters()), precision="bf16", storage="master", zero_stage=stage
    )
    opt.minimize(model(torch.ones(2, 160, device=harness.device)).sum())

    def state():
        return sum(summary_rows(opt)[0][kind] for kind in ("masters", "optimizer state", "gradients"))

    old, before = state(), torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    opt.add_param_group({"params": model[0].requires_grad_().parameters()})
    assert old < state() and torch.cuda.max_memory_allocated() - before <= state() - old + old / 4


@pytest.mark.cuda
@pytest.mark.parametrize("stage", [1, 3])
def test_a_group_costs_its_own_state_and_under_a_quarter_of_the_old(ranks, stage):
    ranks.run(2, memory_of_a_new_group, stage, device="cuda")


def a_new_layer():
    model = blocks().requires_grad_(True)
    optimizers = [torch.optim.AdamW(model[:2].parameters()), torch.optim.SGD(model[2:].parameters(), lr=1.0)]
    opt = halfstep.Optimizer(model, optimizers, precision="bf16", storage="master")
    torch.manual_seed(dist.get_rank())
    model.append(head := nn.Linear(6, 6))
    opt.add_param_group({"params": head.parameters(), "lr": 0.5})
    assert opt.param_groups[-1] is optimizers[-1].param_groups[-1] and head.weight.dtype == torch.bfloat16
    opt.backward(loss_of(model, 0, dist.get_rank()))
    expected = opt.full_param(head.weight) - 0.5 * opt.full_grad(head.weight)
    opt.step()
    assert_equal(opt.full_param(head.weight), expected)
    opt.check_replicas()


def test_a_layer_that_was_added_after_wrapping_takes_the_first_ranks_values(ranks):
    ranks.run(2, a_new_layer)


def refusals(folder):
    model, rank = blocks(), dist.get_rank()
    opt = halfstep.Optimizer(model, stock(model, torch.optim.AdamW), precision="bf16", storage="master")
    for group, error in [
        ({"params": model[3 * rank].parameters()}, "more than one parameter group"),
        ({"params": [nn.Parameter(torch.ones(2))]}, "not the model's"),
        ({"params": model[0].requires_grad_().parameters(), "lr": 1.0 + rank}, "differ"),
    ]:
        with pytest.raises(ValueError, match=error):
            opt.add_param_group(group)
        assert len(opt.param_groups) == 1
    opt.backward(loss_of(model, 0, rank))
    with pytest.raises(RuntimeError, match="between a backward and its step"):
        opt.add_param_group({"params": model[0].parameters()})
    model[1].requires_grad_(True)
    with pytest.raises(RuntimeError, match=r"call zero_grad\(\) and repeat"):
        opt.step()
    opt.zero_grad()
    before = opt.full_param(model[1][0].weight)
    opt.minimize(loss_of(model, 0, rank))
    assert not opt.full_param(model[1][0].weight).equal(before)

    opt.save(folder)
    opt.minimize(loss_of(model, 0, rank))
    expected = opt.full_param(model[1][0].weight)
    opt = halfstep.Optimizer(model := blocks(), stock(model, torch.optim.AdamW), precision="bf16", storage="master")
    opt.load(folder)
    model[1].requires_grad_(True)
    opt.minimize(loss_of(model, 0, rank))
    assert_equal(opt.full_param(model[1][0].weight), expected)
    model[2].requires_grad_(bool(rank))
    with pytest.raises(RuntimeError, match="after unfreezing"):
        opt.minimize(loss_of(model, 0, rank))


def test_what_cannot_be_followed_is_refused_on_every_rank_and_the_run_goes_on(ranks, tmp_path):
    ranks.run(2, refusals, tmp_path)


def on_a_pipeline_mesh():
    model = nn.ModuleDict({str(dist.get_rank()): blocks()})
    mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("pp",))
    opt, own = adamw(model, mesh=mesh), model[str(dist.get_rank())]
    own[0].requires_grad_(dist.get_rank() == 0)
    with pytest.raises(RuntimeError, match=r"'pp' or 'ep', call opt.unwrap\(\)"):
        opt.minimize(loss_of(own, 0, 0))
    opt.zero_grad()
    opt = halfstep.Optimizer(*opt.unwrap(), precision="fp32", mesh=mesh)
    own.append(head := nn.Linear(6, 6))
    opt.add_param_group({"params": head.parameters() if dist.get_rank() else []})
    opt.minimize(loss_of(own, 0, 0))
    assert {"0.0.0.weight", "1.4.weight"} <= opt.grad_norms().keys()


def test_pipeline_stages_add_groups_together_and_unfreeze_unwrapped(ranks):
    ranks.run(2, on_a_pipeline_mesh)


def test_a_state_dict_follows_unfreezing_in_either_order():
    def wrap():
        return (model := blocks()), halfstep.Optimizer(model, stock(model, torch.optim.AdamW), precision="fp32")

    model, opt = wrap()
    model[2].requires_grad_(True)
    assert "2.0.bias" in opt.export(optimizer_state=True)["masters"]
    opt.minimize(loss_of(model, 0, 0))
    state, saved = opt.export(optimizer_state=True), weights(model)
    opt.minimize(loss_of(model, 1, 0))

    resumed, first = wrap()
    resumed[2].requires_grad_(True)
    first.load_state_dict(state)
    first.minimize(loss_of(resumed, 1, 0))
    assert_equal(weights(resumed), weights(model))
    late, second = wrap()
    second.load_state_dict(state)
    assert_equal(weights(late), saved)
    late[2].requires_grad_(True)
    second.minimize(loss_of(late, 1, 0))
    assert_equal(weights(late), weights(model))


@pytest.mark.parametrize("part", [lambda net: net.forward, lambda net: net[2]], ids=["forward", "child"])
@pytest.mark.parametrize("plain_backward", [True, False])
def test_unfreezing_is_followed_where_the_model_itself_is_not_called(part, plain_backward):
    model, plain = blocks(), blocks()
    opt = halfstep.Optimizer(model, stock(model, torch.optim.AdamW), precision="fp32")
    reference = stock(plain, torch.optim.AdamW)
    for net in (model, plain):
        net[2].requires_grad_(True)
    for step in range(2):
        (torch.Tensor.backward if plain_backward else opt.backward)(loss_of(part(model), step, 0))
        opt.step()
        loss_of(part(plain), step, 0).backward()
        stock_step(reference)
    assert_close(masters(opt, model), weights(plain))


def test_a_group_is_added_between_steps():
    (model := probe()).b.requires_grad_(False)
    pair = ProbePair(model, lambda model: momentum([model.a]), precision="fp32").train(1)
    with says("between steps"):
        pair.opt.step(lambda: pair.opt.add_param_group({"params": [model.b]}))
    for net, optimizer in ((model, pair.opt), (pair.plain, pair.plain_stock)):
        optimizer.add_param_group({"params": [net.b.requires_grad_()]})
    pair.train()
