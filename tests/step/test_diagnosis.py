"""`skip_norm_above`, `last_step.reason` and `last_step.rank_losses`."""

import math

import harness
import pytest
import torch.distributed as dist
from harness import collective_log, no_device_waits
from internals import as_on_nccl
from reference import Probe, assert_equal, masters
from small import adamw
from torch.distributed.device_mesh import init_device_mesh

import halfstep


def reasons():
    model, rank = Probe(a=(4,)).to(harness.device), dist.get_rank()
    scale = halfstep.LossScale(8, growth_interval=2)
    opt = adamw(model, precision="fp16", loss_scale=scale, max_grad_norm=0.1, skip_norm_above=3.0)
    log, seen, traffic = collective_log(), [], set()
    # On two ranks, the second's gradient g gives a norm of g.
    for gradient, weight, limit in [(3, 1, 3.0), (4, 1, 3.0), (math.inf, 1, 3.0), (4, 0, 3.0), (4, 1, None)]:
        before, opt.skip_norm_above = (masters(opt, model), opt.full_state(model.a)), limit
        log.clear()
        with no_device_waits():
            report = opt.minimize(model(a=float(gradient) if rank else 0.0), weight=weight)
        traffic.add(tuple(call.op for call in log if not call.host))
        seen.append((report.reason, opt.loss_scale))
        assert report.skipped == (report.reason is not None)
        if report.skipped:
            assert_equal((masters(opt, model), opt.full_state(model.a)), before)
    assert seen == [(None, 8), ("spike", 8), ("nonfinite", 4), ("empty", 4), (None, 4)]
    assert [ops.count("all_reduce") for ops in traffic] == [1]
    opt.skip_norm_above = 1.0 + rank
    with pytest.raises(RuntimeError, match="skip_norm_above"):
        opt.minimize(model(a=0.0))


@pytest.mark.parametrize("on", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_each_skip_has_its_reason_and_a_spike_leaves_the_scale(ranks, on):
    ranks.run(2, as_on_nccl, reasons, device=on, strict=True)


def test_a_bad_limit_is_refused_and_a_low_one_is_named():
    opt = adamw(model := Probe(a=(4,)), skip_norm_above=0.5)
    with pytest.raises(ValueError, match="skip_norm_above must be a positive number"):
        opt.skip_norm_above = -1
    with pytest.warns(RuntimeWarning, match="over skip_norm_above"):
        for _ in range(20):
            opt.minimize(model(a=1.0))
    opt.skip_norm_above = 2.5
    assert not opt.minimize(model(a=1.0)).skipped


def losses_by_rank():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("tp", "dp"))
    opt, position = adamw(model := Probe(a=(4,)), mesh=mesh), mesh.get_local_rank("dp")

    def step(*micro_batches):
        for loss, weight in micro_batches:
            opt.backward(model(a=0.0) + loss, weight=weight)
        opt.step()
        return opt.last_step.rank_losses

    assert step((1.0 + position, None), (4.0, None)) == [5, 6]
    assert step((1.0, 1), (5.0, 3 if position else 1)) == [3, 4]
    assert step((2.0, position)) == [None, 2]
    first, second = step((math.nan if position else 1.0, None))
    assert first == 1 and math.isnan(second)
    model(a=1.0).backward()
    assert step() is None


def test_each_data_parallel_rank_has_its_own_loss(ranks):
    ranks.run(4, losses_by_rank)
