"""`attach`: schedules, weights, what the schedule hands back, and how often gradients travel."""

import copy

import pytest
import torch
import torch.distributed as dist
from harness import collective_log
from meshes import IGNORED, MICRO, SCHEDULES, Language, Run, Stage, check_training, count, make_mesh, mean_loss, tokens
from probes import one_group, says, wrap
from reference import assert_close, assert_equal, batch, masters, mlp, stock_step, twin, two_groups, weights
from torch import nn
from torch.distributed import pipelining

import halfstep


def every_schedule(precision, **options):
    reports = []
    for schedule in SCHEDULES:
        reports += Run({"pp": 2}, precision, schedule=schedule, tied=True, **options).train()
    return reports


@pytest.mark.parametrize(
    ("precision", "options"),
    [("fp32", {"weighted": True, "fuse_wgrad": True}), ("fp16", {}), ("bf16", {"weighted": True})],
    ids=str,
)
def test_every_schedule_equals_one_process(ranks, precision, options):
    first, last = ranks.run(2, every_schedule, precision, **options)
    assert first == last


@pytest.mark.parametrize("stage", [1, 2])
def test_zero_bubble_with_data_parallelism(ranks, stage):
    options = {"schedule": "zero-bubble", "tied": True, "weighted": True, "zero_stage": stage}
    check_training(ranks, {"pp": 2, "dp": 2}, "fp32", strict=True, **options)


def test_stages_on_one_rank(ranks):
    check_training(ranks, {"dp": 2, "pp": 1}, "fp32", schedule="interleaved", tied=True, weighted=True)


def odd_stages():
    def one_group_then_two(model):
        has_head = any("head" in name for name, _ in model.named_parameters())
        return two_groups(model) if has_head else [{"params": list(model.parameters())}]

    first, last = ("embed", "layers.0"), ("layers.1", "layers.2", "layers.3", "norm", "head")
    cases = [{"groups": one_group_then_two}, {"frozen": first}, {"frozen": last, "zero_stage": 2}]
    return [Run({"dp": 2, "pp": 2}, "fp16", max_grad_norm=0.01, **case).train() for case in cases]


def test_stages_may_differ_in_groups_or_be_wholly_frozen(ranks):
    first, *others = ranks.run(4, odd_stages)
    assert all(other == first for other in others)


def what_is_handed_back():
    for schedule in ("gpipe", "zero-bubble"):
        run = Run({"pp": 2}, "fp16", schedule=schedule)
        x, y = tokens(0, 0, padded=False)
        logits = run.plain(x).detach()
        wanted = torch.stack([mean_loss(*pair) for pair in zip(logits.chunk(MICRO), y.chunk(MICRO))])
        methods = [run.schedule.eval, run.schedule.step, run.schedule.eval]
        for method in methods[torch.__version__ < "2.13" :]:  # there, a schedule that began with eval cannot train
            losses = []
            output = run.pipe(method, 0, losses=losses)
            if run.last:
                assert_close(output, logits, run.tolerance)
                assert_close(torch.stack(losses), wanted, run.tolerance)
        run.step(run.plain_backward(0))  # neither shape inference nor eval has added anything
        run.compare_weights()


def test_outputs_are_fp32_losses_are_unscaled_and_eval_adds_nothing(ranks):
    ranks.run(2, what_is_handed_back)


def accumulation():
    run = Run({"pp": 2}, schedule="zero-bubble")
    run.backward(7)
    run.parts.zero_grad()
    run.backward(0)
    run.backward(1)
    run.step(run.plain_backward(0) + run.plain_backward(1))

    run.schedule = run.new_schedule(scale_grads=False)
    run.opt.attach(run.schedule, weight_fn=count)
    run.opt.attach(run.schedule)  # replaces the first
    run.backward(2)
    run.step(sum(run.plain_backward(2) for _ in range(MICRO)))
    run.compare_weights()

    run.backward(3)
    run.opt.clip_grad_norm(1.0)
    with pytest.raises(RuntimeError, match="after clip_grad_norm"):
        run.backward(4)


def test_schedule_steps_accumulate_and_scale_grads_is_honoured(ranks):
    ranks.run(2, accumulation)


def reductions(schedule):
    run = Run({"dp": 2, "pp": 2}, schedule=schedule, zero_stage=1, bucket_mb=1e-3)
    run.train(steps=1)
    log, size = collective_log(), sum(4 * p.numel() for p in run.params.values())

    def sent():
        return sum(call.bytes for call in log if call.op == "all_to_all")

    log.clear()
    with run.opt.no_sync():
        run.backward(1)
    assert sent() == 0
    run.backward(2)
    assert sent() > 0, "the reduction starts within the schedule"
    run.step(run.plain_backward(1) + run.plain_backward(2))
    assert size <= sent() < 1.25 * size  # once, with some padding
    once = sent()
    log.clear()
    run.backward(3)
    run.step(run.plain_backward(3))
    assert sent() == once


@pytest.mark.parametrize("schedule", ["1f1b", "interleaved", "zero-bubble"])
def test_gradients_travel_once_a_step_starting_in_the_last_backward(ranks, schedule):
    ranks.run(4, reductions, schedule, strict=True)


def small_pipeline(precision="fp32", loss_fn=mean_loss, **kwargs):
    part = Language().stage(dist.get_rank(), 2)
    stock = torch.optim.SGD(part.parameters(), lr=0.5)
    opt = halfstep.Optimizer(part, stock, precision=precision, storage="master", mesh=make_mesh(pp=2))
    stage = pipelining.PipelineStage(part, dist.get_rank(), 2, torch.device("cpu"))
    return part, opt, pipelining.ScheduleGPipe(stage, MICRO, loss_fn, **kwargs)


def run_once(schedule, x, y):
    return schedule.step(x) if dist.get_rank() == 0 else schedule.step(target=y)


def never_attached():
    x, y = tokens(0, 0, padded=False)
    _, opt, schedule = small_pipeline()
    with pytest.raises(RuntimeError, match=r"opt\.attach\(schedule\)"):
        run_once(schedule, x, y)

    _, opt, schedule = small_pipeline("fp16", loss_fn=lambda out, y: mean_loss(out.float(), y), scale_grads=False)
    run_once(schedule, x, y)
    with pytest.raises(RuntimeError, match=r"opt\.attach\(schedule\)"):
        opt.step()

    plain = Language()
    (MICRO * mean_loss(plain(x), y)).backward()
    _, opt, schedule = small_pipeline(scale_grads=False)  # nothing to scale, so plain backward calls serve
    run_once(schedule, x, y)
    opt.step()
    assert opt.last_step.grad_norm == pytest.approx(stock_step(torch.optim.SGD(plain.parameters())), rel=1e-5)


def test_a_schedule_that_was_never_attached_raises_or_is_right(ranks):
    ranks.run(2, never_attached)


def refusals():
    rank = dist.get_rank()
    torch.manual_seed(0)
    whole, mesh, (x, y) = nn.Sequential(nn.Linear(6, 4), nn.Linear(4, 3)), make_mesh(pp=2), batch(0)
    part, loss_fn = twin(whole)[rank : rank + 1], nn.functional.mse_loss
    stock = one_group(whole)

    def schedule(module=part, loss_fn=loss_fn, **options):
        stage = Stage(module, rank, 2, torch.device("cpu"), group=mesh.get_group("pp"))
        return pipelining.ScheduleGPipe(stage, 2, loss_fn, **options)

    def step(schedule):
        schedule.step(target=y) if rank else schedule.step(x)
        opt.step()

    # Stages that look alike pass for data-parallel copies when the mesh is forgotten.
    with says("'pp' dimension", error=ValueError):
        wrap(alike := nn.Linear(2, 2)).attach(schedule(alike))
    opt = wrap(part, precision="fp32", mesh=mesh, loss_scale=8)
    with says("opt.attach(schedule)"):
        step(schedule(scale_grads=False))
    with says("takes a schedule", error=TypeError):
        opt.attach(schedule() if rank else part)
    with says("weight_fn must", error=TypeError):
        opt.attach(schedule(), weight_fn=3)
    with says("disagree", "scale_grads", error=ValueError):
        opt.attach(schedule(scale_grads=bool(rank)))
    with says("no loss_fn", error=ValueError):
        opt.attach(schedule(loss_fn=None), weight_fn=len)
    with says("not the wrapped", error=ValueError):
        opt.attach(schedule(twin(whole)[rank : rank + 1]))
    for options in ({}, {"weight_fn": len}):
        opt.attach(right := schedule(), **options)
        step(right)
        loss_fn(whole(x), y).backward()
        stock_step(stock)
        assert_close(masters(opt, part), weights(whole[rank : rank + 1]))


def test_attach_refuses_on_every_rank_and_then_takes_the_right_schedule(ranks):
    ranks.run(2, refusals)


def nothing_to_learn():
    part, opt, schedule = small_pipeline("bf16")
    opt.attach(schedule, weight_fn=count)
    before = [p.detach().clone() for p in part.parameters()]
    x, y = tokens(0, 0, padded=False)
    run_once(schedule, x, torch.full_like(y, IGNORED))
    opt.step()
    assert opt.last_step.skipped and opt.last_step.nonfinite == []
    assert_equal(list(part.parameters()), before)


def test_a_step_of_empty_micro_batches_is_skipped_on_every_stage(ranks):
    ranks.run(2, nothing_to_learn)


def after_unwrapping():
    part, opt, schedule = small_pipeline("fp16")
    opt.attach(schedule)
    opt.unwrap()
    x, y = tokens(0, 0, padded=False)
    run_once(schedule, x, y)
    plain = Language()
    mean_loss(plain(x), y).backward()
    for name, p in part.named_parameters():
        assert_close(p.grad, plain.get_parameter(name).grad)


def test_after_unwrapping_the_schedule_is_the_stock_one(ranks):
    ranks.run(2, after_unwrapping)


def linear_stages(fuse):
    torch.manual_seed(0)
    plain = nn.ModuleDict({str(i): nn.Sequential(nn.Tanh(), nn.Linear(4, 4, bias=False)) for i in range(4)})
    x, y = torch.randn(2, 2 * MICRO, 3, 4)
    mine = {i: nn.ModuleDict({str(i): copy.deepcopy(plain[str(i)])}) for i in (dist.get_rank(), dist.get_rank() + 2)}
    stock = torch.optim.SGD([p for part in mine.values() for p in part.parameters()])
    opt = halfstep.Optimizer(list(mine.values()), stock, precision="fp32", mesh=make_mesh(pp=2), fuse_wgrad=fuse)
    stages = [pipelining.PipelineStage(part[str(i)], i, 4, torch.device("cpu")) for i, part in mine.items()]
    schedule = pipelining.ScheduleInterleavedZeroBubble(stages, MICRO, nn.MSELoss())
    opt.attach(schedule)
    run_once(schedule, x, y)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        run_once(schedule, x, y)
    (2 * nn.MSELoss()(nn.Sequential(*plain.values())(x), y)).backward()
    for part in mine.values():
        for name, p in part.named_parameters():
            assert_close(opt.full_grad(p), plain.get_parameter(name).grad)
    return sum(event.name in ("aten::mm", "aten::addmm") for event in profile.events())


def test_zero_bubble_takes_stages_that_end_in_a_fused_layer_and_repeats_no_product(ranks):
    assert ranks.run(2, linear_stages, True) == ranks.run(2, linear_stages, False)


def no_parameters_at_the_end():
    plain, (x, y) = mlp(), batch(0, rows=MICRO)
    part = nn.Tanh() if dist.get_rank() else mlp()
    stock = torch.optim.SGD([{"params": list(part.parameters())}])
    opt = halfstep.Optimizer(part, stock, precision="fp32", loss_scale=64, mesh=make_mesh(pp=2))
    stage = pipelining.PipelineStage(part, dist.get_rank(), 2, torch.device("cpu"))
    schedule = pipelining.Schedule1F1B(stage, MICRO, nn.MSELoss())
    opt.attach(schedule)
    run_once(schedule, x, y)
    opt.step()
    loss = nn.MSELoss()(plain(x).tanh(), y)
    loss.backward()
    wanted = loss.item(), stock_step(torch.optim.SGD(plain.parameters()))
    assert (opt.last_step.loss, opt.last_step.grad_norm) == pytest.approx(wanted, rel=1e-5)


def test_a_stage_may_have_no_parameters(ranks):
    ranks.run(2, no_parameters_at_the_end)


def weighs_micro_batches():
    torch.manual_seed(0)
    whole, mesh, (x, y) = nn.Sequential(nn.Linear(6, 3)), make_mesh(pp=1), batch(0)
    part, loss_fn = twin(whole), nn.functional.mse_loss
    opt = wrap(part, precision="fp32", mesh=mesh)
    stage = Stage(part, dist.get_rank(), 1, torch.device("cpu"), group=mesh.get_group("pp"))
    schedule = pipelining.ScheduleGPipe(stage, 2, loss_fn)
    opt.attach(schedule, weight_fn=lambda target: None)
    with says("weight_fn returned None"):
        schedule.step(-x, target=y)
    opt.attach(schedule, weight_fn=len)
    schedule.step(x, target=y)
    opt.step()
    loss_fn(whole(x), y).backward()
    stock_step(one_group(whole))
    assert_close(masters(opt, part), weights(whole))


def test_a_weight_fn_that_returns_the_weight_trains(ranks):
    ranks.run(1, weighs_micro_batches)
