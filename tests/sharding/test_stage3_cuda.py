"""Stage 3's branches for CUDA and NCCL, and the bytes that it holds there."""

import gc
from functools import partial

import harness
import pytest
import torch
from harness import collective_log, no_device_waits
from internals import nccl_branches, torch_kernels, using_kernels
from reference import assert_close, assert_equal, masters, weights
from sharded_models import Block, Net, Twins, adamw, build, is_shard, loss_of
from small import NARROW, summary_rows
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import halfstep

pytestmark = pytest.mark.cuda


def as_on_a_card(job, *args):
    with nccl_branches(), using_kernels(torch_kernels()):
        return job(*args)


def wrap(model, rule=adamw, **settings):
    return halfstep.Optimizer(
        model, rule(model.parameters()), **NARROW | {"precision": "bf16", "zero_stage": 3} | settings
    )


def training(path):
    mesh = init_device_mesh("cuda", (2, 2), mesh_dim_names=("dp_replicate", "dp_shard"))
    twins = Twins(rule=adamw, offload=True, bucket_mb=3e-4, mesh=mesh).validate().step(micro_batches=2)
    twins.opt.save(path)
    twins.opt.load(path)
    with twins.opt.parked(weights=True):
        assert all(p.to_local().is_cpu for p in twins.model.parameters() if is_shard(p))
        with pytest.raises(RuntimeError, match="parked"):
            loss_of(twins.model, 0)
    twins.step()
    model, _ = twins.opt.unwrap(on_cpu=True)
    assert {p.device.type for p in model.parameters()} == {"cpu"}
    assert_close(weights(model), weights(twins.plain))


def test_hybrid_sharding_on_the_device_equals_one_process(ranks, tmp_path):
    ranks.run(4, as_on_a_card, training, tmp_path, device="cuda")


def without_waiting():
    model = build()  # in the host's memory, from where it goes to the device a unit at a time
    opt = wrap(model, max_grad_norm=1.0)
    assert_equal(masters(opt, model), weights(build()))
    ids = torch.tensor([[1, 2, 3]], device=harness.device)
    for _ in range(3):
        opt.minimize(model(ids))
    (log := collective_log()).clear()
    with no_device_waits():
        opt.minimize(model(ids))
    assert sum(call.host for call in log) == 1
    sent = sum(call.bytes for call in log if call.op == "all_gather")
    assert sent <= summary_rows(opt)[1]["weights"] <= sent + 64  # the scalars' padded bucket


def test_a_step_waits_for_nothing_and_has_one_message(ranks):
    ranks.run(2, as_on_a_card, without_waiting, device="cuda")


def fill(model):
    for p in model.parameters():
        nn.init.normal_(p, std=0.1)


def peak_and_estimate(depth, path):
    with torch.device("meta"):
        model = Net(partial(Block, hidden=128), depth, width=64)
    expected = halfstep.estimate(model, ranks=2, zero_stage=3, **NARROW).total
    gc.collect()
    gc.collect()  # what an earlier wrapper left with its stock optimizer is garbage only once that is gone
    torch.cuda.reset_peak_memory_stats()
    start = torch.cuda.memory_allocated()
    opt = wrap(model, init_weights=fill)
    opt.minimize(loss_of(model, 0))
    opt.save(path)
    opt.load(path)
    return torch.cuda.max_memory_allocated() - start, expected


def growth(path):
    small, large = (peak_and_estimate(depth, path) for depth in (3, 5))
    added = 2 * sum(p.numel() for p in Block(64, 128).parameters())
    return [(more - less) / added for less, more in zip(small, large)]


def test_the_peak_grows_as_estimated_from_the_meta_device_to_a_load(ranks, tmp_path):
    for measured, estimated in ranks.run(2, as_on_a_card, growth, tmp_path, device="cuda"):
        assert (measured, estimated) == (pytest.approx(7, rel=0.1), pytest.approx(7, rel=0.01))
