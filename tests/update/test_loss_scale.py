"""A non-finite gradient anywhere skips the step everywhere, and the scale follows its rules."""

import math
import warnings

import pytest
import torch
import torch.distributed as dist
from reference import DTYPES, Probe, assert_equal, exact_gradient, masters, weights
from small import STAGES, TINY_BUCKETS, adamw, sgd

import halfstep
from halfstep import LossScale


def one_bad_element(precision):
    rank = dist.get_rank()

    def run(stage, faults):
        model = Probe(a=(70,), b=(3,))
        scale = LossScale(64) if precision == "fp16" else None
        opt = adamw(model, precision=precision, zero_stage=stage, bucket_mb=TINY_BUCKETS, loss_scale=scale)
        for step in range(3):
            if faults:
                before, gradient = masters(opt, model), torch.ones(70)
                gradient[faults[step][0]] = faults[step][1] if rank == 1 else 1
                report = opt.minimize(model(a=gradient, b=1.0))
                assert (report.skipped, report.nonfinite, math.isfinite(report.grad_norm)) == (True, ["a"], False)
                assert opt.loss_scale == (32 / 2**step if scale else 1)
                assert_equal(masters(opt, model), before)
            report = opt.minimize(model(a=exact_gradient((70,), step, rank), b=0.5))
            assert (report.skipped, report.nonfinite) == (False, [])
        _, stock = opt.unwrap()
        assert stock.state[model.a]["step"] == 3
        return weights(model), stock.state_dict()["state"]

    clean = run(1, None)
    for stage in STAGES:
        assert_equal(run(stage, [(0, math.inf), (69, math.nan), (30, -math.inf)]), clean)


@pytest.mark.parametrize("precision", DTYPES)
def test_one_bad_element_on_one_rank_skips_everywhere_and_leaves_no_trace(ranks, precision):
    ranks.run(2, one_bad_element, precision)


def test_a_long_run_of_skips_warns_and_names_the_parameters():
    model = Probe(sound=(2,), broken=(2,))
    opt = adamw(model, precision="bf16")
    with pytest.warns(RuntimeWarning, match=r"skipped \d+ steps in a row.*not finite in broken\.") as caught:
        assert all([opt.minimize(model(sound=1.0, broken=math.nan)).skipped for _ in range(50)])
    assert len(caught) == 1


def test_training_starts_once_a_high_scale_has_fallen():
    model, calm_model = Probe(w=(3,)), Probe(w=(3,))
    opt = sgd(model, momentum=0.9, precision="fp16", loss_scale=LossScale(2**20))
    calm = sgd(calm_model, momentum=0.9, precision="fp16", loss_scale=1)
    reports = [opt.minimize(model(w=1.0)) for _ in range(8)]
    assert [(r.skipped, r.loss_scale) for r in reports] == [(n > 15, 2**n) for n in (20, 19, 18, 17, 16, 15, 15, 15)]
    for _ in range(3):
        calm.minimize(calm_model(w=1.0))
    assert_equal(masters(opt, model), masters(calm, calm_model))

    opt = sgd(model := Probe(w=(2,)), precision="fp16", loss_scale=LossScale(1, min_scale=1))
    with pytest.raises(RuntimeError, match="precision='bf16'"):
        for _ in range(5):
            opt.minimize(model(w=2.0**20))
    opt = halfstep.Optimizer(*opt.unwrap(), precision="bf16", storage="master")
    assert not opt.minimize(model(w=2.0**20)).skipped
    assert_equal(opt.full_param(model.w), Probe(w=(2,)).w.detach() - 2.0**20)


def at_the_floor():
    model, calm_model = Probe(w=(9,)), Probe(w=(9,))
    opt = adamw(model, precision="fp16", loss_scale=LossScale(4, min_scale=1))
    calm = adamw(calm_model, precision="fp16", loss_scale=1)
    bad = math.nan if dist.get_rank() else 1.0
    opt.minimize(model(w=0.5))
    assert [opt.minimize(model(w=bad)).loss_scale for _ in range(2)] == [4, 2]
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"min_scale=1\b.*not finite in w"):
            opt.minimize(model(w=bad))
    assert opt.loss_scale == 1
    opt.minimize(model(w=-2.0))
    for gradient in (0.5, -2.0):
        calm.minimize(calm_model(w=gradient))
    assert_equal(masters(opt, model), masters(calm, calm_model))


def test_at_min_scale_every_rank_raises_with_its_state_intact(ranks):
    ranks.run(2, at_the_floor)


@pytest.mark.filterwarnings("ignore:halfstep has skipped")
def test_endless_nan_raises_by_default_and_never_brings_the_scale_to_0():
    model = Probe(w=(1,))
    opt = sgd(model, precision="fp16")
    assert opt.loss_scale == 2**16
    with pytest.raises(RuntimeError, match="min_scale"):
        for _ in range(2000):
            opt.minimize(model(w=math.nan))
    assert opt.loss_scale == 2**-14

    model = Probe(w=(1,))
    opt = sgd(model, loss_scale=LossScale(backoff_factor=2**-40, min_scale=None))
    for _ in range(50):  # as far down as 2000 halvings
        opt.minimize(model(w=math.nan))
    assert opt.loss_scale > 0
    assert opt.minimize(model(w=3.0)).grad_norm == 3


@pytest.mark.parametrize(("bound", "last"), [(2**24, 2**24), (None, 2**26)])
def test_growth_stops_at_max_scale(bound, last):
    model = Probe(w=(1,))
    opt = sgd(model, loss_scale=LossScale(2**23, growth_interval=1, max_scale=bound))
    assert [opt.minimize(model(w=1.0)).grad_norm for _ in range(3)] == [1, 1, 1]
    assert opt.loss_scale == last


def test_a_static_scale_skips_and_stays():
    model = Probe(w=(1,))
    opt = sgd(model, precision="fp16", loss_scale=1000)
    assert [opt.minimize(model(w=gradient)).skipped for gradient in (100.0, 1.0)] == [True, False]
    assert (opt.loss_scale, opt.last_step.grad_norm) == (1000, pytest.approx(1))


def scheduled():
    rank = dist.get_rank()
    warnings.simplefilter("error")
    for stage in STAGES:
        model = Probe(w=(9,))
        stock = torch.optim.SGD(model.parameters(), lr=1)
        opt = halfstep.Optimizer(
            model, stock, precision="fp16", storage="master", zero_stage=stage, loss_scale=LossScale(16)
        )
        scheduler = torch.optim.lr_scheduler.ExponentialLR(opt if stage else stock, 0.5)
        start = opt.full_param(model.w)
        for window in range(6):
            opt.backward(model(w=math.inf if window in (0, 3) and rank else 0.5), sync=False)
            opt.backward(model(w=0.5))
            opt.step()
            if not opt.last_step.skipped:
                scheduler.step()
        assert scheduler.last_epoch == 4
        torch.testing.assert_close(start - opt.full_param(model.w), torch.full((9,), 1 + 1 / 2 + 1 / 4 + 1 / 8))


def test_a_bad_micro_batch_costs_its_window_only_and_the_schedule_waits(ranks):
    ranks.run(2, scheduled)


def forgot_the_scale():
    model = Probe(w=(4,))
    opt = sgd(model, precision="fp16", loss_scale=128)
    start = opt.full_param(model.w)
    (opt.scale(model(w=1.0)) if dist.get_rank() else model(w=1.0)).backward()
    with pytest.raises(RuntimeError, match=r"without the loss scale.*opt\.scale\(loss\)"):
        opt.step()
    assert torch.autograd.grad(opt.scale(model(w=1.0)), model.w)[0].tolist() == [128] * 4
    opt.scale(model(w=2.0)).backward()
    opt.step()
    assert_equal(opt.full_param(model.w), start - 2)


def test_a_plain_backward_needs_the_scale_on_every_rank(ranks):
    ranks.run(2, forgot_the_scale)


def test_a_step_without_gradients_leaves_a_scale_that_a_load_made_due_to_grow(tmp_path):
    def wrapped(growth_interval):
        model = torch.nn.Linear(2, 2)
        rule = halfstep.LossScale(init_scale=8.0, growth_interval=growth_interval)
        return model, halfstep.Optimizer(
            model, torch.optim.SGD(model.parameters()), precision="fp16", storage="master", loss_scale=rule
        )

    model, opt = wrapped(3)
    for _ in range(2):
        opt.minimize(model(torch.ones(2)).sum())
    opt.save(tmp_path / "run")
    _, opt = wrapped(2)
    opt.load(tmp_path / "run")
    with pytest.warns(UserWarning, match="no gradient"):
        opt.step()
    assert opt.loss_scale == 8
