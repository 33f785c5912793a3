"""`p.grad` gives what it gives in plain PyTorch, or raises."""

import copy
import gc
import math

import harness
import pytest
import torch
import torch.distributed as dist
from graphing import captured
from internals import as_on_nccl
from probes import ProbePair, momentum, one_group, optimizer_each, probe
from reference import Probe, assert_close, assert_equal, batch, weights
from small import TINY_BUCKETS, sgd
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from twins import Run, assert_same_result, net

import halfstep

CLIPS = {
    "norm": lambda run: clip_grad_norm_(run.model.parameters(), 0.1),
    "largest element": lambda run: clip_grad_norm_(run.model.parameters(), 0.05, math.inf),
    "sum, foreach": lambda run: clip_grad_norm_(run.model.parameters(), 1.0, 1, foreach=True),
    "each alone": lambda run: torch.stack([clip_grad_norm_(p, 0.05) for p in run.model.parameters()]),
    "a part, then all": lambda run: clip_grad_norm_(run.model[3].parameters(), 0.01) + CLIPS["norm"](run),
    "value": lambda run: clip_grad_value_(run.model.parameters(), 0.02),
    "value, foreach": lambda run: clip_grad_value_(run.model.parameters(), 0.02, foreach=True),
    "value, then norm": lambda run: CLIPS["value"](run) or CLIPS["norm"](run),
    "norm, then value": lambda run: (CLIPS["norm"](run), clip_grad_value_(run.model.parameters(), 0.005))[0],
    "between backwards": lambda run: (CLIPS["norm"](run), run.backward(99), CLIPS["norm"](run))[2],
}


def clipping(stages, names, **options):
    for stage in stages:
        for clip in map(CLIPS.get, names):

            def script(run, clip=clip):
                norms = []
                return run.train(3, lambda run: norms.append(clip(run))).weights(), norms

            assert_same_result(script, zero_stage=stage, bucket_mb=4 * TINY_BUCKETS, loss_scale=64, **options)


@pytest.mark.parametrize(("world", "stages"), [(0, [1]), (2, [0, 1, 2, 3]), (3, [1])])
@pytest.mark.sampled(2)
def test_torchs_clips_see_the_unscaled_average(ranks, world, stages):
    ranks.run(world, clipping, stages, list(CLIPS), timeout=120)


def rmsprop_of(model):
    return torch.optim.RMSprop(model.parameters(), eps=0.1)


def test_torchs_clip_reaches_an_optimizer_that_runs_its_own_step(ranks):
    ranks.run(2, clipping, [1], ["each alone"], stock=rmsprop_of)


@pytest.mark.cuda
def test_torchs_clips_never_wait_for_the_gpu(ranks):
    ranks.run(2, as_on_nccl, clipping_without_waits, device="cuda")


def clipping_without_waits():
    run = Run(True, precision="bf16")
    with harness.no_device_waits():
        run.opt.backward(run.model(torch.ones(2, 6, device=harness.device)).sum())
        CLIPS["value, then norm"](run)
        run.opt.step()
    assert not run.opt.last_step.skipped


@pytest.mark.parametrize("storage", ["auto", "master"])
def test_in_fp16_clips_and_reads_are_unscaled_and_an_overflow_still_skips(storage):
    model = Probe(w=(2,))
    opt = sgd(model, precision="fp16", storage=storage, loss_scale=halfstep.LossScale(2.0**12))
    before = opt.full_param(model.w)
    opt.backward(model(w=torch.tensor([3.0, 4.0]) * 2**-26))  # which fp16 cannot hold
    assert model.w.grad.tolist() == [3 * 2**-26, 4 * 2**-26]
    model.w.grad = model.w.grad * 2**26
    assert clip_grad_norm_(model.w, 2.5).item() == 5
    opt.step()
    assert_close(opt.full_param(model.w), before - torch.tensor([1.5, 2.0]))
    for hide in (lambda: clip_grad_value_(model.w, 1), lambda: model.w.grad.nan_to_num_(0, 0, 0)):
        opt.backward(model(w=torch.tensor([math.inf, 1.0])))
        hide()
        opt.step()
        assert opt.last_step.reason == "nonfinite"


def test_max_grad_norm_applies_to_what_torchs_clip_leaves():
    for limit, moved in ((1.0, 1.0), (3.0, 2.0)):
        model = Probe(w=(1,))
        opt, before = sgd(model, max_grad_norm=limit), model.w.item()
        opt.backward(model(w=8.0))
        clip_grad_norm_(model.w, 2)
        opt.step()
        assert (before - model.w.item(), opt.last_step.grad_norm) == pytest.approx((moved, 8), rel=1e-5)


def clipping_apart(how):
    model, rank = Probe(a=(3,), b=(3,)), dist.get_rank()
    opt = sgd(model)
    opt.minimize(model(a=0.0, b=0.0))
    if how != "no batch, not cleared":
        opt.zero_grad()
    before = weights(model)
    if how == "other branches" or rank == 0:
        opt.backward(model(**{"ab"[rank]: 2.0}))
    with pytest.raises(RuntimeError, match="max_grad_norm"):
        clip_grad_norm_(model.parameters(), 1.0)
        opt.step()
    assert_equal(weights(model), before)
    opt.clip_grad_norm(1.0)
    opt.step()
    moved = sum((value - before[name]).square().sum() for name, value in weights(model).items())
    assert moved.item() == pytest.approx(1, rel=1e-5)


@pytest.mark.parametrize("how", ["other branches", "no batch", "no batch, not cleared"])
def test_ranks_whose_lists_differ_all_raise_and_the_advice_works(ranks, how):
    ranks.run(2, clipping_apart, how)


def hidden_collectives():
    run = Run(True)
    run.backward(0)
    grad = run.model[0].bias.grad
    for use in (grad.norm, lambda: torch.norm(grad), lambda: grad.data.mul_(2), grad.tolist, lambda: grad[0]):
        if dist.get_rank() == 0:
            with pytest.raises(RuntimeError, match=r"full_grad.*register_hook"):
                use()
    clip_grad_norm_(run.model[3 * dist.get_rank()].parameters(), 0.1)
    with pytest.raises(RuntimeError, match="clipped other gradients"):
        run.opt.step()
    run.opt.zero_grad()
    run.opt.backward(run.loss(0), sync=False)
    CLIPS["norm"](run)
    with pytest.raises(RuntimeError, match="Clip after the last backward"):
        run.backward(1)


def test_on_several_ranks_other_uses_raise(ranks):
    ranks.run(2, hidden_collectives)


def each(edit):
    return lambda run: [edit(p) for p in run.model.parameters()]


def project(run):
    """As PCGrad does, with gradients that it has not cloned."""
    first = [p.grad for p in run.model.parameters()]
    run.opt.zero_grad()
    run.backward(7)
    for p, grad in zip(run.model.parameters(), first):
        p.grad = p.grad - 0.5 * grad


def flatten_and_edit(run):
    flat = torch.cat([p.grad.view(-1) for p in run.model.parameters()]).tanh()
    for p, part in zip(run.model.parameters(), flat.split([p.numel() for p in run.model.parameters()])):
        p.grad.copy_(part.view_as(p))


def edit_through_numpy(p):
    p.grad.numpy()[..., 0] = 0.25


def augmented(p):
    p.grad /= 3
    p.grad[0] += 1


def cast_and_back(run):
    run.model.double().float()


def top_two(p):
    flat = p.grad.view(-1)
    kept = flat[indices := flat.abs().topk(2).indices]
    p.grad.zero_()
    flat[indices] = kept


def stash(run):
    old = [p.grad for p in run.model.parameters()]
    for p in run.model.parameters():
        p.grad = torch.zeros_like(p)
    run.backward(7)
    for p, grad in zip(run.model.parameters(), old):
        p.grad += 0.1 * grad


def views_across_reads(run):
    CLIPS["norm"](run)
    views = [p.grad.view(-1) for p in run.model.parameters()]
    run.model[0].bias.grad.zero_().sum()
    for p, view in zip(run.model.parameters(), views):
        view.div_(torch.linalg.vector_norm(p.grad) + 1)


def one_factor_for_all(run):
    factor = torch.empty(())
    for p in run.model.parameters():
        norm = torch.linalg.vector_norm(p.grad)
        norm += 1
        p.grad.mul_(torch.reciprocal(norm, out=factor))
    CLIPS["norm"](run)


USES = {
    "zeroed beneath a view": each(top_two),
    "stashed": stash,
    "views across reads": views_across_reads,
    "one factor for all": one_factor_for_all,
    "clipped to nothing": lambda run: (clip_grad_norm_(run.model.parameters(), 0.0), USES["through data"](run)),
    "mask": each(lambda p: p.grad.mul_(torch.arange(p.shape[-1]) % 2)),
    "through data": each(lambda p: p.grad.data.add_(p.data, alpha=0.1)),
    "assigned data": each(lambda p: setattr(p.grad, "data", p.grad.data.sign())),
    "assigned": each(lambda p: setattr(p, "grad", p.grad / p.grad.norm())),
    "view": each(lambda p: p.grad.view(-1)[::2].zero_()),
    "numpy": each(edit_through_numpy),
    "augmented": each(augmented),
    "zeroed": lambda run: run.model[3].weight.grad.zero_(),
    "zeroed, then added to": lambda run: run.model[3].weight.grad.zero_().add_(0.5),
    "into the weights": each(lambda p: p.data.sub_(p.grad, alpha=0.01)),
    "foreach": lambda run: torch._foreach_div_([p.grad for p in run.model.parameters()], 4.0),
    "edit, then more": lambda run: (USES["view"](run), run.backward(5), USES["mask"](run)),
    "clip, then edit": lambda run: (CLIPS["norm"](run), USES["through data"](run)),
    "copied": each(lambda p: p.grad.add_(copy.deepcopy(p.grad))),
    "projected": project,
    "flattened": flatten_and_edit,
    "cast": cast_and_back,
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("options", [{}, {"loss_scale": 1024}, {"precision": "bf16"}], ids=str)
def test_on_one_rank_any_use_works(use, options):
    assert_same_result(lambda run: run.train(1 if "precision" in options else 3, USES[use]), **options)


def test_a_read_shows_the_weighted_mean_and_costs_a_16_bit_model_no_precision():
    model = Probe(w=(2,)).bfloat16()
    opt, before = sgd(model, precision="bf16"), model.w.float()
    opt.backward(model(w=1.0), weight=3)
    opt.backward(model(w=2.0**-9), weight=1)
    assert model.w.grad.tolist() == [0.75, 0.75]
    model.w.grad[0] = 2
    opt.step()
    assert_equal(opt.full_param(model.w), (before - torch.tensor([2, 0.75 + 2.0**-11])).detach())


def test_hooks_after_accumulation_read_and_edit_it():
    def script(run):
        seen = []
        for p in run.model.parameters():
            p.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.mul_(2).sum()))
        return run.train(2, lambda run: run.backward(9)).weights(), seen

    assert_same_result(script, loss_scale=8)


def test_a_gradient_scaler_works_on_one_rank():
    def script(run):
        scaler = torch.amp.GradScaler("cpu")
        for step in range(2):
            run.opt.zero_grad()
            scaler.scale(run.loss(step)).backward()
            scaler.unscale_(run.opt)
            CLIPS["norm"](run)
            scaler.step(run.opt)
            scaler.update()

    assert_same_result(script)


class Heads(nn.ModuleList):
    def __init__(self):
        super().__init__([net(), net()])
        self.used = 0

    def forward(self, x):
        return self[self.used](x)


def zeros_move_by_momentum(stages):
    clears = (
        lambda run: run.opt.zero_grad(set_to_none=False),
        lambda run: run.model.zero_grad(set_to_none=False),
        each(lambda p: p.grad is None or p.grad.data.zero_()),
    )
    for stage in stages:
        for clear in clears:

            def script(run, clear=clear):
                for step in range(4):
                    run.model.used = step % 2
                    clear(run)
                    run.backward(step)
                    run.opt.step()
                clear(run)
                if run.wrapped:
                    run.opt.state_dict(), run.opt.add_param_group({"params": []})  # which zeros do not hold up

            assert_same_result(script, model=Heads, zero_stage=stage, bucket_mb=4 * TINY_BUCKETS)


@pytest.mark.parametrize(("world", "stages"), [(0, [1]), (2, [0, 1, 2])])
def test_a_gradient_of_zeros_is_a_gradient(ranks, world, stages):
    ranks.run(world, zeros_move_by_momentum, stages)


def graphed_zeros():
    def script(run):
        def step(x):
            run.opt.zero_grad(set_to_none=False)
            run.model(x).square().mean().backward()
            CLIPS["norm"](run)
            run.opt.step()

        step = run.opt.graphed(step) if run.wrapped else step
        for number in range(12):
            run.model.used = int(number == 5)
            step(batch(number)[0].to(harness.device))
        if run.wrapped:
            assert captured(run.opt) == 2
            with pytest.raises(RuntimeError, match="last_step"):
                run.model[0][0].bias.grad.sum()

    assert_same_result(script, model=Heads)


@pytest.mark.cuda
def test_a_graph_follows_zeros_and_holds_torchs_clip(ranks):
    ranks.run(0, graphed_zeros, device="cuda")


def test_after_the_step_it_raises_until_it_is_cleared_or_a_backward_has_run():
    run = Run(True, model=Heads).train(1)
    first, second = (head[0].bias for head in run.model)
    kept = first.grad, run.model[0][0].weight.grad.data
    for use in (first.grad.norm, lambda: first.grad.cpu().sum(), lambda: clip_grad_norm_(first, 1)):
        with pytest.raises(RuntimeError, match="last_step"):
            use()
    run.backward(1)
    for stale in kept:
        with pytest.raises(RuntimeError, match="clone"):
            stale.sum()
    run.opt.step()
    run.model.used = 1
    run.backward(2)
    assert first.grad is None and second.grad.any()
    run.opt.step()
    run.opt = None
    gc.collect()
    with pytest.raises(RuntimeError, match="last_step"):
        second.grad.norm()


def a_second_optimizer(stage):
    def stock(model):
        return torch.optim.SGD(model[:4].parameters(), lr=0.1)

    run = Run(True, stock=stock, zero_stage=stage)
    head = torch.optim.SGD(run.model[5].parameters(), lr=0.1)
    run.train(2)  # to leave it untrained is no error
    with pytest.raises(RuntimeError, match=r"'5.weight' is in no parameter group.*as a list"):
        head.step()
    run.opt.unwrap()
    assert run.model[5].weight.grad is None


@pytest.mark.parametrize("stage", [1, 3])
def test_a_gradient_that_nobody_averaged_cannot_be_used(ranks, stage):
    ranks.run(2, a_second_optimizer, stage)


def test_alone_a_second_optimizer_works_unless_the_loss_is_scaled():
    def script(run):
        head = torch.optim.SGD(run.model[5].parameters(), lr=0.1)
        return run.train(3, lambda _: (head.step(), head.zero_grad()))

    settings = {"stock": lambda model: torch.optim.SGD(model[:4].parameters(), lr=0.1)}
    assert_same_result(script, **settings)
    with pytest.raises(RuntimeError, match=r"'5.weight' is in no parameter group"):
        script(Run(True, loss_scale=8, **settings))
    scaled = {"precision": "fp16", "loss_scale": 8}
    ProbePair(rule=optimizer_each, plain_rule=one_group, **scaled).train()
    (model := probe()).b.requires_grad_(False)
    ProbePair(model, lambda model: momentum([model.a]), **scaled).train()


def test_a_view_follows_later_backwards_and_torchs_clip():
    def script(run):
        run.backward(0)
        view = run.model[0].weight.grad.view(-1)
        run.backward(1)
        CLIPS["norm"](run)
        return view.clone(), CLIPS["norm"](run)

    assert_same_result(script)


def test_a_gradient_that_lacks_the_loss_scale_cannot_be_read():
    run = Run(True, loss_scale=8)
    run.loss(0).backward()
    with pytest.raises(RuntimeError, match=r"opt.backward\(loss\)"):
        run.model[0].bias.grad.sum()


@pytest.mark.parametrize("plain", [False, True])
def test_gradients_that_point_into_one_tensor_are_refused(plain):
    opt, flat = sgd(model := Probe(a=(2,), b=(2,))), torch.zeros(4)
    model.a.grad, model.b.grad = flat[:2], flat[2:]
    backward = torch.Tensor.backward if plain else opt.backward
    with pytest.raises(RuntimeError, match=r"'a' was pointed at a larger tensor.*zero_grad"):
        backward(model(a=1.0, b=2.0))
    opt.zero_grad()
    backward(model(a=1.0, b=2.0))
    assert torch.cat([opt.full_grad(p) for p in model.parameters()]).tolist() == [1, 1, 2, 2]


@pytest.mark.parametrize("set_to_none", [True, False])
def test_the_model_discards_a_loss_that_reached_no_parameter_beside_zeroed_gradients(set_to_none):
    model = torch.nn.Linear(1, 1, bias=False)
    opt = halfstep.Optimizer(model, torch.optim.SGD(model.parameters()), precision="fp32")
    opt.minimize(model.weight.sum())
    opt.zero_grad(set_to_none=False)
    opt.backward(torch.ones(()), weight=3)
    model.zero_grad(set_to_none)
    assert opt.minimize(model.weight.sum(), weight=1).grad_norm == 1
