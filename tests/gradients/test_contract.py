"""What ranks must do alike, what `skip()` gives a rank that cannot, and what breaking the contract costs."""

import contextlib
import time
from datetime import timedelta
from functools import partial
from unittest import mock

import harness
import pytest
import torch
import torch.distributed as dist
from harness import collective_log, delay_completion, no_device_waits, pretend_memory
from internals import RECEIVE_CHUNK, as_on_nccl, nccl_branches
from reference import Probe, assert_close, assert_equal, batch, masters, mlp, stock_step, weights
from sampling import cases
from small import STAGES, TINY_BUCKETS, sgd
from torch import nn
from torch.distributed import distributed_c10d


def out_of_memory(*_):
    raise torch.OutOfMemoryError("pretend")


def loss(model, *key, fails=None, rank=None):
    if fails == "forward":
        out_of_memory()
    device = next(model.parameters()).device
    x, y = (tensor.to(device) for tensor in batch(*key, dist.get_rank() if rank is None else rank))
    hidden = model[:3](x)
    value = (model[3:](hidden) - y).square().mean()
    if fails in ("backward", "start of backward"):
        (hidden if fails == "backward" else value).register_hook(out_of_memory)
    return value


def plain_weights(steps, micro_batches=2):
    """One process, with the batches of all ranks."""
    model, world = mlp(), dist.get_world_size()
    stock = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in steps:
        for micro in range(micro_batches):
            sum(loss(model, step, micro, rank=rank) / world for rank in range(world)).backward()
        stock_step(stock, None)
    return weights(model)


def wrapped(stage, bucket_mb=TINY_BUCKETS, **settings):
    model = mlp().to(harness.device)
    return model, sgd(model, lr=0.1, zero_stage=stage, bucket_mb=bucket_mb, **settings)


def on_cpu(tensors):
    return {name: tensor.cpu() for name, tensor in tensors.items()}


def messages_in_a_step():
    log = collective_log()
    for stage in (*STAGES, 3):
        with nccl_branches():
            model, opt = wrapped(stage, max_grad_norm=1.0)
        for step, micro_batches in enumerate((1, 1, 1, 4)):
            log.clear()
            for micro in range(micro_batches):
                opt.backward(model(batch(step, micro)[0].to(harness.device)).sum())
            opt.step()
            assert step < 2 or [call.op for call in log if call.host] == ["all_reduce"], stage


@pytest.mark.cuda
def test_a_steady_step_has_one_message_between_hosts(ranks):
    ranks.run(2, messages_in_a_step, device="cuda")


def one_rank_is_late(stage, seconds):
    def run(delay):
        with nccl_branches():
            model, opt = wrapped(stage, precision="bf16")
        losses = [model(batch(micro, dist.get_rank())[0].to(harness.device)).sum() for micro in range(4)]
        time.sleep(delay * (dist.get_rank() == 0))
        with no_device_waits():  # as a copy to the host's memory would be
            for one in losses:
                opt.backward(one)
        opt.step()
        return on_cpu(masters(opt, model))

    assert_equal(run(seconds), run(0))


@pytest.mark.cuda
@pytest.mark.parametrize("stage", [1, 2])
def test_a_late_rank_causes_no_copy_to_the_host_and_changes_no_bit(ranks, stage):
    ranks.run(2, one_rank_is_late, stage, 0.5, device="cuda")


def never_waiting(stage):
    """Rank 1 begins its backward only once rank 0 has ended all of its own."""
    model, opt = wrapped(stage)
    for turn in range(2):
        for micro in range(2 * (dist.get_rank() == turn)):
            opt.backward(loss(model, 0, micro))
        dist.barrier()
    opt.step()
    assert_close(masters(opt, model), plain_weights([0]))


@pytest.mark.parametrize("stage", [0, 1])
def test_below_stage_2_a_backward_never_waits_for_a_peer(ranks, stage):
    ranks.run(2, never_waiting, stage, timeout=20)


def skipping(sample):
    last = dist.get_world_size() - 1
    for case in sample:
        model, opt = wrapped(case["stage"], case["bucket_mb"])
        backward = torch.Tensor.backward if case["plain"] else opt.backward
        for step in range(3):
            for micro in range(2):
                hit = (step, micro, dist.get_rank()) == (case["step"], case["micro"], last)
                try:
                    with opt.no_sync() if micro == 0 and case["no_sync"] else contextlib.nullcontext():
                        backward(loss(model, step, micro, fails=case["where"] if hit else None))
                except torch.OutOfMemoryError:
                    with pretend_memory.exhausted():
                        opt.skip()
            opt.step()
            assert opt.last_step.reason == ("requested" if step == case["step"] else None), case
        assert_close(on_cpu(masters(opt, model)), plain_weights(sorted({0, 1, 2} - {case["step"]})))
        opt.check_replicas()


FAILURES = cases(
    stage=STAGES,
    where=["forward", "start of backward", "backward"],
    step=[0, 1],
    micro=[0, 1],
    plain=[False, True],
    no_sync=[False, True],
    bucket_mb=[TINY_BUCKETS, None],
)


@pytest.mark.parametrize(("world", "strict"), [(1, False), (2, False), (3, True)])
def test_one_rank_skips_the_step_after_running_out_of_memory(ranks, world, strict):
    ranks.run(world, skipping, FAILURES, strict=strict, timeout=180)


@pytest.mark.cuda
def test_skip_works_on_nccl_while_every_allocation_fails(ranks):
    ranks.run(2, as_on_nccl, skipping, FAILURES, device="cuda", timeout=180)


def skipping_then_clipping(stage):
    """The rank that skips leaves the rest of the loop's body out, or does not."""
    model, opt = wrapped(stage, precision="fp16", loss_scale="auto")
    scale = opt.loss_scale
    for goes_on in (False, True):
        opt.skip() if dist.get_rank() else opt.backward(model(batch(0)[0]).sum())
        if goes_on or not dist.get_rank():
            opt.clip_grad_norm(1.0)
        opt.step()
        assert opt.last_step.skipped and opt.last_step.reason == "requested" and opt.loss_scale == scale
    assert_equal(masters(opt, model), weights(mlp()))


@pytest.mark.parametrize("stage", STAGES)
def test_a_skipped_step_moves_no_loss_scale_and_needs_no_clip(ranks, stage):
    ranks.run(2, skipping_then_clipping, stage, timeout=20)


def clipping_then_communicating(stage):
    model, opt = wrapped(stage)
    for clip in (opt.clip_grad_norm, partial(nn.utils.clip_grad_norm_, list(model.parameters()))):
        for _ in range(2):
            opt.skip() if dist.get_rank() else opt.backward(loss(model, 0))
            assert clip(1.0) == 0
            dist.all_reduce(torch.ones(1))
        opt.step()
        assert opt.last_step.reason == "requested"
    for micro in range(2):
        opt.backward(loss(model, 0, micro))
    opt.step()
    assert_close(masters(opt, model), plain_weights([0]))


@pytest.mark.parametrize("stage", STAGES)
def test_a_rank_that_has_skipped_clips_with_the_others(ranks, stage):
    ranks.run(2, clipping_then_communicating, stage, timeout=20)


def no_room_for_a_sum():
    model, opt = wrapped(2)
    failure = mock.patch(RECEIVE_CHUNK, out_of_memory) if dist.get_rank() else contextlib.nullcontext()
    try:
        with failure:
            opt.backward(loss(model, 0))
    except torch.OutOfMemoryError:
        opt.skip()
    opt.step()
    for micro in range(2):
        opt.backward(loss(model, 1, micro))
    opt.step()
    assert_close(on_cpu(masters(opt, model)), plain_weights([1]))


@pytest.mark.cuda
def test_a_chunk_that_could_not_be_summed_is_not_sent_again(ranks):
    ranks.run(2, as_on_nccl, no_room_for_a_sum, device="cuda", timeout=20)


def old_recipe(sample):
    """The last rank runs out of memory, and the ranks tell each other and drop the batch, without `skip()`."""
    own_group = dist.new_group(timeout=timedelta(seconds=20), backend="gloo")
    for case in sample:
        model, opt = wrapped(case["stage"], bucket_mb=None if case["stage"] == 2 else case["bucket_mb"])
        backward, taken = torch.Tensor.backward if case["plain"] else opt.backward, []
        for step in range(4):
            failed = torch.zeros(1)
            try:
                for micro in range(2):
                    hit = (step, micro, dist.get_rank()) == (1, case["micro"], 1)
                    with opt.no_sync() if micro == 0 and case["no_sync"] else contextlib.nullcontext():
                        backward(loss(model, step, micro, fails=case["where"] if hit else None))
            except torch.OutOfMemoryError:
                failed += 1
            dist.all_reduce(failed, group=own_group)
            if failed:
                opt.zero_grad()
                continue
            try:
                opt.step()
                taken.append(step)
            except RuntimeError as error:
                assert step == 2 and "opt.skip()" in str(error), case
        assert_close(masters(opt, model), plain_weights(taken))


def test_dropping_a_batch_without_skip_is_right_or_refused(ranks):
    # At stage 2 a rank may instead wait for a peer that is in the script's own collective: see the next test.
    sample = [case for case in FAILURES if case["stage"] < 2 or (case["micro"] == 1 and case["where"] != "forward")]
    ranks.run(2, old_recipe, sample, timeout=180)


def waiting_in_vain(stage):
    model, opt = wrapped(stage)
    for group in distributed_c10d._world.pg_map.keys() - {dist.group.WORLD}:
        distributed_c10d._set_pg_timeout(timedelta(seconds=0.3), group)
    if dist.get_rank() == 0:
        awaited = "the other ranks' gradients" if stage == 2 else "the other ranks"
        with pytest.raises(RuntimeError, match=rf"was waiting for {awaited}.*died.*unequal numbers of steps.*skip\(\)"):
            opt.minimize(loss(model, 0))
    dist.barrier()
    assert_equal(weights(model), weights(mlp()))


@pytest.mark.parametrize("stage", [1, 2])
def test_a_rank_that_times_out_says_what_it_waited_for(ranks, stage):
    ranks.run(2, waiting_in_vain, stage)


def unequal_counts():
    model, opt = wrapped(2, bucket_mb=None)
    for counts in ((2, 1), (0, 2)):
        for micro in range(counts[dist.get_rank()]):
            opt.backward(loss(model, 9, micro))
        with pytest.raises(RuntimeError, match=r"different numbers of backward.*opt\.skip\(\)"):
            opt.step()
    for micro in range(2):
        opt.backward(loss(model, 0, micro))
    opt.step()
    assert_close(on_cpu(masters(opt, model)), plain_weights([0]))


def test_unequal_numbers_of_backward_calls_at_stage_2_never_update(ranks):
    """With more buckets than may be in flight, gloo holds the host in the extra backward until it times out."""
    ranks.run(2, unequal_counts, timeout=20)


class SummedInBackward(torch.autograd.Function):
    """As SyncBatchNorm's statistics are."""

    @staticmethod
    def forward(_, x):
        return x.clone()

    @staticmethod
    def backward(_, grad):
        dist.all_reduce(grad := grad.clone())
        return grad


class Branching(Probe):
    def forward(self, branch):
        early = SummedInBackward.apply(self.early.sum())
        return early + (self.left if branch else self.right).sum() + self.late.sum()


def branching():
    model = Branching(early=(30,), left=(90,), right=(90,), late=(90,))
    expected, opt = weights(model), sgd(model, zero_stage=1, bucket_mb=TINY_BUCKETS)
    for step in range(3):
        opt.minimize(model((dist.get_rank() + step) % 2))
    moved = {"early": 6, "left": 1.5, "right": 1.5, "late": 3}
    assert_close(weights(model), {name: value - moved[name] for name, value in expected.items()})


def test_a_collective_in_backward_trains_on_ranks_that_take_other_branches(ranks):
    ranks.run(2, branching, timeout=20)


def order_of_collectives(seed):
    delay_completion(seed, max_polls=seed)
    layers = nn.ModuleList(nn.Linear(6, 6) for _ in range(3)).to(harness.device)
    opt, log = sgd(layers, lr=0.01, zero_stage=1, bucket_mb=TINY_BUCKETS), collective_log()
    log.clear()
    for step in range(2):
        time.sleep(0.1 * (dist.get_rank() == step))
        x = batch(step)[0].to(harness.device)
        for layer in layers:
            x = SummedInBackward.apply(layer(x))
        opt.minimize(x.sum())
    return [call.op for call in log if not call.host]


@pytest.mark.cuda
def test_buckets_and_the_models_own_collectives_keep_one_order(ranks):
    orders = [order for seed in (0, 7) for order in ranks.run(2, as_on_nccl, order_of_collectives, seed, device="cuda")]
    assert all(order == orders[0] for order in orders)
    assert set(orders[0][:3]) == {"all_reduce", "reduce_scatter"}  # buckets leave between the layers' own sums
