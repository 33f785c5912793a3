"""Which gradient a step uses: sums, weights, clearing, and what `last_step` says of it."""

import itertools
import math

import numpy as np
import pytest
import torch
import torch.distributed as dist
from reference import DTYPES, ROUNDOFF, Probe, assert_close, assert_equal, batch, masters, mlp, two_groups, weights
from small import STAGES, TINY_BUCKETS, gradients, rank_and_world, sgd
from torch.nn.functional import mse_loss

import halfstep


def reference_on(x, y):
    """The loss, gradients and norm of one big batch."""
    plain = mlp()
    loss = mse_loss(plain(x), y)
    loss.backward()
    grads = {name: p.grad for name, p in plain.named_parameters()}
    return loss.item(), grads, torch.nn.utils.get_total_norm(grads.values()).item()


def uneven_tokens():
    x, y = batch(0, rows=12)
    loss, grads, norm = reference_on(x, y)
    parts = list(zip(x.split([1, 7, 0, 4]), y.split([1, 7, 0, 4])))[2 * dist.get_rank() :][:2]
    for stage, form in zip(STAGES, (int, torch.tensor, lambda n: torch.tensor([n / 1.0]))):
        model = mlp()
        start, opt = weights(model), sgd(model, zero_stage=stage)
        for micro, (x, y) in enumerate(parts):
            opt.backward(mse_loss(model(x), y), weight=form(len(x)), sync=micro == 1)
        opt.step()
        assert_close([opt.last_step.loss, opt.last_step.grad_norm], [loss, norm])
        assert_close(weights(model), {name: start[name] - grads[name] for name in start})


def test_weighted_micro_batches_equal_one_big_batch(ranks):
    ranks.run(2, uneven_tokens)


def test_a_nan_gradient_of_weight_0_counts_for_nothing():
    model = Probe(w=(3,))
    opt = sgd(model)
    opt.backward(model(w=math.nan), weight=0)
    opt.backward(model(w=2.0), weight=5)
    assert opt.full_grad(model.w).tolist() == pytest.approx([2] * 3)


def test_weight_and_sync_may_come_from_numpy():
    model = Probe(w=(1,))
    opt = sgd(model)
    for tokens in np.array([1, 3]):
        opt.backward(model(w=4.0 * tokens), weight=tokens, sync=tokens == 3)
    assert opt.full_grad(model.w).item() == 10


def test_a_short_last_window_has_a_full_gradient():
    model = Probe(w=(4,))
    opt = sgd(model, lr=0)
    norms = []
    for _epoch, index in itertools.product(range(2), range(5)):
        opt.backward(model(w=1.5), weight=1)
        if index >= 3:
            opt.step()
            norms.append(opt.last_step.grad_norm)
    assert norms == pytest.approx([3] * 4)


def scaled_weights():
    rank = dist.get_rank()
    model = Probe(w=(4,))
    opt = sgd(model, lr=0, precision="fp16", loss_scale=halfstep.LossScale(1024))
    for size in (1, 1e6, 1, 1e-6, 1):
        skips = []
        for _ in range(3):
            report = opt.minimize(model(w=[0.01, 0.05][rank]), weight=size * [1, 3][rank])
            skips.append(report.skipped)
            assert report.skipped or report.grad_norm == pytest.approx(0.08, rel=ROUNDOFF["fp16"])
        assert skips[1:] == [False, False]


def test_weights_a_million_times_larger_or_smaller_cost_fp16_one_step(ranks):
    ranks.run(2, scaled_weights)


def no_weight_at_all():
    model = Probe(w=(4,))
    opt = sgd(model, momentum=0.9, precision="fp16", loss_scale=halfstep.LossScale(8, growth_interval=1))
    opt.minimize(model(w=1.0), weight=1)
    before, scale = masters(opt, model), opt.loss_scale
    for gradient in (1.0, math.nan):
        assert opt.minimize(model(w=gradient), weight=0).skipped
    assert opt.loss_scale == scale
    assert_equal(masters(opt, model), before)
    assert opt.minimize(model(w=1.0), weight=1).grad_norm == 2


def test_a_total_weight_of_0_skips_and_leaves_the_scale(ranks):
    ranks.run(2, no_weight_at_all)


def mixed_forms():
    rank = dist.get_rank()
    model = Probe(w=(4,))
    start, opt = weights(model), sgd(model)
    opt.backward(model(w=1.0), weight=2 if rank else None)
    with pytest.raises(RuntimeError, match="Pass weight= to all or to none"):
        opt.step()
    opt.backward(model(w=1.0), weight=2)
    model(w=1.0).backward()
    with pytest.raises(RuntimeError, match="Pass weight= to all or to none"):
        opt.step()
    opt.backward(model(w=1.0), weight=2)
    with pytest.raises(ValueError, match="Pass weight= to all or to none"):
        opt.backward(model(w=5.0))
    opt.step()
    assert_close(weights(model), {"w": start["w"] - 1})


def test_weighted_and_unweighted_calls_do_not_mix(ranks):
    ranks.run(2, mixed_forms)


def sums():
    for stage in STAGES:
        model = Probe(w=(5,))
        opt = sgd(model, precision="bf16", zero_stage=stage)
        for sync in (True, False):
            for gradient in (1.0, 10.0, 100.0):
                opt.backward(model(w=gradient), sync=sync)
            assert opt.full_grad(model.w).tolist() == [111] * 5
            opt.step()


def test_every_backward_reaches_the_step(ranks):
    ranks.run(2, sums)


def small_contributions():
    for stage in STAGES:
        model = Probe(w=(5,))
        opt = sgd(model, precision="bf16", zero_stage=stage)
        for gradient in [256.0] + [0.5] * 100:
            opt.backward(model(w=gradient), sync=False)
        assert opt.full_grad(model.w).tolist() == [306] * 5


@pytest.mark.parametrize("world", [1, 2])
def test_bf16_gradients_accumulate_in_fp32(ranks, world):
    ranks.run(world, small_contributions)


def fixed_global_batch(count):
    rank, world = rank_and_world()
    x, y = batch(0, rows=8)
    _, grads, norm = reference_on(x, y)
    model = mlp()
    start, opt = weights(model), sgd(model)
    for inputs, targets in zip(x[rank::world].chunk(count), y[rank::world].chunk(count)):
        opt.backward(mse_loss(model(inputs), targets) / count)
    opt.step()
    assert opt.last_step.grad_norm == pytest.approx(norm, rel=1e-5)
    assert_close(weights(model), {name: start[name] - grads[name] for name in start})


@pytest.mark.parametrize(("world", "count"), [(0, 1), (0, 4), (2, 1), (2, 2)])
def test_the_split_of_a_global_batch_does_not_matter(ranks, world, count):
    ranks.run(world, fixed_global_batch, count)


def clearing():
    for stage in STAGES:
        model = Probe(a=(40,), b=(3,))
        opt = sgd(model, zero_stage=stage, bucket_mb=TINY_BUCKETS)
        for holder, to_none, sync in itertools.product((opt, model), (True, False), (True, False)):
            before = weights(model)
            opt.backward(model(a=math.nan, b=100.0), weight=50, sync=sync)
            holder.zero_grad(set_to_none=to_none)
            loss = model(a=1.0)
            assert opt.minimize(loss, weight=2).loss == pytest.approx(loss.item())
            assert_close(weights(model), {"a": before["a"] - 1, "b": before["b"]})
            holder.zero_grad(set_to_none=to_none)


@pytest.mark.parametrize("world", [1, 2])
def test_every_form_of_zero_grad_discards_the_window(ranks, world):
    ranks.run(world, clearing)


def test_a_plain_backward_of_other_parameters_starts_afresh_after_model_zero_grad():
    model = Probe(a=(1,), b=(1,))
    opt = sgd(model)
    opt.backward(model(a=100.0), weight=5)
    opt.clip_grad_norm(1)
    model.zero_grad()
    model(b=2.0).backward()
    assert opt.grad_norms() == {"b": 2}


def test_model_zero_grad_drops_the_weight_of_a_loss_that_had_no_gradient():
    model = Probe(a=(1,), b=(1,))
    opt = sgd(model)
    opt.backward(model(a=1.0).detach(), weight=9)
    model.zero_grad()
    opt.backward(model(a=1.0).detach(), weight=3)
    opt.backward(model(b=8.0), weight=1)
    assert opt.grad_norms() == {"b": 2}


def constant_norm(precision):
    x, y = batch(0, rows=8)
    _, _, norm = reference_on(x, y)
    rank = dist.get_rank()
    for stage in STAGES:
        model = mlp()
        opt = sgd(model, lr=0, precision=precision, zero_stage=stage, loss_scale=256)
        norms = {opt.minimize(mse_loss(model(x[rank::2]), y[rank::2])).grad_norm for _ in range(3)}
        # At most 36 roundings lie between this model's weights and its gradient, and they add in squares.
        assert list(norms) == [pytest.approx(norm, rel=max(1e-5, 6 * ROUNDOFF[precision]))]


@pytest.mark.parametrize("precision", DTYPES)
def test_a_step_consumes_its_gradients(ranks, precision):
    ranks.run(2, constant_norm, precision)


def both_spellings(precision, own_clip):
    def run(take_step):
        model = mlp()
        stock = torch.optim.AdamW(two_groups(model, lr=0.1, **own_clip), lr=0.02)
        scale = halfstep.LossScale(64, growth_interval=2)
        opt = halfstep.Optimizer(
            model, stock, precision=precision, storage="master", max_grad_norm=0.3, loss_scale=scale
        )
        reports = []
        for step in range(5):
            x, y = batch(step, rank)
            take_step(opt, mse_loss(model(x), y) * (math.inf if step == 2 else 1), 1 + rank if step % 2 else None)
            reports.append(repr(opt.last_step))
        return reports, masters(opt, model)

    def spelled_out(opt, loss, weight):
        opt.backward(loss, weight=weight)
        opt.step()

    def in_one(opt, loss, weight):
        assert opt.minimize(loss, weight=weight) is opt.last_step

    rank = dist.get_rank()
    (reports, final), (same_reports, same_final) = run(in_one), run(spelled_out)
    assert reports == same_reports
    assert ["skipped=True" in report for report in reports] == [step == 2 for step in range(5)]
    assert_equal(final, same_final)


@pytest.mark.parametrize("own_clip", [{}, {"clip_grad_norm": 0.05}], ids=["shared", "per_group"])
@pytest.mark.parametrize("precision", DTYPES)
def test_minimize_is_backward_then_step_bit_for_bit(ranks, precision, own_clip):
    ranks.run(2, both_spellings, precision, own_clip)


def reports():
    rank = dist.get_rank()
    model = Probe(a=(4,), b=(1,), unused=(2,))
    opt = sgd(model, lr=0)
    assert opt.last_step is None
    total = (model.a.sum() * 2 + model.b.sum() * 3).item()
    loss = model(a=4.0 * rank, b=3.0)
    opt.backward(loss)
    dist.all_reduce(loss.detach())  # for a log: it must not reach the report
    assert opt.grad_norms() == {"a": 4, "b": 3}
    opt.step()
    first = opt.last_step
    assert opt.grad_norms() == {"a": 4, "b": 3}
    model(a=1.0).backward()
    opt.step()
    assert (opt.last_step.loss, opt.last_step.grad_norm) == (None, 2)
    if rank == 0:  # alone, and after a later step
        values = (first.skipped, first.grad_norm, first.loss, first.loss_scale, first.nonfinite)
        assert values == (False, 5, pytest.approx(total), 1, [])
        assert list(map(type, values)) == [bool, float, float, float, list]


def test_last_step_holds_python_values_of_its_own_step(ranks):
    ranks.run(2, reports)


def test_backward_takes_torchs_keywords_and_works_under_no_grad():
    model = Probe(a=(1,), b=(1,))
    opt = sgd(model, loss_scale=8)
    loss = model(a=1.0, b=2.0)
    opt.backward(loss, retain_graph=True, inputs=[model.a])
    with torch.no_grad():
        opt.backward(loss)
    assert_equal(gradients(opt, model), {"a": torch.tensor([2.0]), "b": torch.tensor([2.0])})


def test_step_runs_a_closure_and_returns_its_loss():
    model = Probe(w=(1,))
    start, opt = model.w.item(), sgd(model)

    def closure():
        opt.backward(loss := model(w=2.0))
        return loss

    with torch.no_grad():
        assert opt.step(closure).item() == pytest.approx(2 * start)
    assert model.w.item() == pytest.approx(start - 2)
