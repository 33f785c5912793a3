"""The harness itself: the pool reports what goes wrong, and the doubles catch planted faults."""

import copy
import os
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from harness import (
    CollectiveFault,
    DeviceFault,
    RanksFailed,
    collective_log,
    delay_completion,
    device,
    no_device_waits,
    stands_for_nccl,
)
from torch import nn
from torch.utils.checkpoint import checkpoint


def summed(scale=1):
    total = torch.full((2,), (dist.get_rank() + 1.0) * scale, device=device)
    dist.all_reduce(total)
    return total


@pytest.mark.parametrize("world", [1, 3, 8])
def test_ranks_share_a_group(ranks, world):
    totals = ranks.run(world, summed, scale=2)
    assert [total.tolist() for total in totals] == [[world * (world + 1)] * 2] * world
    assert not totals[0].is_shared()


def test_workers_are_reused_and_groups_are_not(ranks):
    assert ranks.run(2, os.getpid) == ranks.run(2, os.getpid)
    assert ranks.run(0, dist.is_initialized) == [False]


def rank_one_breaks(how):
    if dist.get_rank() == 1:
        if how == "assert":
            assert dist.get_rank() + 40 == 42
        elif how == "raises":
            with pytest.raises(KeyError):
                pass
        elif how == "exit":
            os._exit(7)
        else:
            threading.Event().wait()
    dist.barrier()


@pytest.mark.parametrize(
    ("how", "report"),
    [
        ("assert", r"assert \(1 \+ 40\) == 42"),
        ("raises", "DID NOT RAISE"),
        ("exit", "rank 1 died with code 7"),
        ("hang", "(?s)rank 1 hung.*in rank_one_breaks"),
    ],
)
def test_a_broken_rank_is_reported_and_the_pool_recovers(ranks, how, report):
    ranks.run(2, summed)  # so that importing this module is not what takes the second
    with pytest.raises(RanksFailed, match=report):
        ranks.run(2, rank_one_breaks, how, timeout=3 if how == "hang" else 60)
    assert ranks.run(2, summed)[1].tolist() == [3, 3]


def connect_to_nobody():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=2, timeout=timedelta(seconds=0.01))


def test_a_failed_connection_does_not_spoil_the_next_job(ranks):
    with pytest.raises(RanksFailed, match="init_process_group"):
        ranks.run(0, connect_to_nobody)
    assert ranks.run(2, summed, timeout=15)[0].tolist() == [3, 3]


pretend_only = pytest.mark.skipif(torch.backends.cuda.is_built(), reason="tests the pretend device")
both_devices = pytest.mark.parametrize("kind", ["cpu", pytest.param("cuda", marks=pretend_only)])


def every_collective():
    rank = dist.get_rank()
    gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
    mine = torch.arange(3.0, device=device) + 10 * rank
    total, largest, shared, part = mine.clone(), mine.long(), mine.bfloat16(), mine.new_empty(1)
    whole, exchanged = mine.repeat(3), mine.new_empty(3 * rank)
    works = [
        dist.all_reduce(total, async_op=True),
        dist.all_reduce(largest, dist.ReduceOp.MAX, async_op=True),
        dist.broadcast(shared, 1, async_op=True),
        scatter(part, mine, async_op=True),
        gather(whole, whole[3 * rank : 3 * rank + 3], async_op=True),
        dist.all_to_all_single(exchanged, mine, [rank] * 3, [0, 1, 2], async_op=True),
    ]
    for work in works:
        work.wait()
    objects = [None] * 3
    dist.all_gather_object(objects, f"rank {rank}")
    dist.barrier()
    return [t.tolist() for t in (total, largest, shared, part, whole, exchanged)], objects


@both_devices
def test_strict_collectives_equal_gloo(ranks, kind):
    assert ranks.run(3, every_collective, device=kind, strict=True) == ranks.run(3, every_collective)


def read_early():
    delay_completion(seed=0, max_polls=1000)
    total = torch.ones(2, device=device)
    work = dist.all_reduce(total, async_op=True)
    dist.barrier()
    assert not work.is_completed()
    while not work.is_completed():
        time.sleep(0)
    assert total.isnan().all()
    work.wait()
    assert total.tolist() == [2, 2]


@both_devices
def test_an_early_read_sees_nan(ranks, kind):
    ranks.run(2, read_early, device=kind, strict=True)


def misuse(fault):
    rank = dist.get_rank()
    source, target = torch.full((2,), torch.nan, device=device), torch.empty(2, device=device)
    if fault == "order":
        for op in [dist.ReduceOp.SUM, dist.ReduceOp.MAX][:: 1 if rank else -1]:
            dist.all_reduce(source, op)
    elif fault == "splits":
        dist.all_to_all_single(target, source, [1, 1], [1, 1] if rank else [2, 0])
    else:
        work = dist.all_to_all_single(target, source, async_op=True)
        (source if fault == "input" else target).zero_()
        work.wait()


@pytest.mark.parametrize(
    ("fault", "report"),
    [
        ("order", "differ at call 1 .*MAX"),
        ("splits", "differ at call 1: all_to_all"),
        ("input", "an input of all_to_all was written to"),
        ("output", "an output of all_to_all was written to"),
    ],
)
def test_a_misused_collective_fails(ranks, fault, report):
    with pytest.raises(RanksFailed, match=report):
        ranks.run(2, misuse, fault, strict=True)


def two_kinds_of_group():
    host, pair = dist.new_group(backend="gloo"), dist.new_group([0, 2])
    assert stands_for_nccl(dist.group.WORLD) and not stands_for_nccl(host)
    with pytest.raises(CollectiveFault, match="cpu tensor on a group for cuda"):
        dist.all_reduce(torch.ones(1))
    with pytest.raises(CollectiveFault, match="cuda:0 tensor on a group for cpu"):
        dist.all_reduce(torch.ones(1, device=device), group=host)
    with no_device_waits():
        dist.all_reduce(torch.ones(3), group=host)
        if dist.get_rank() != 1:
            dist.broadcast(torch.ones(5, dtype=torch.bfloat16, device=device), 2, group=pair)
    return [call[:5] for call in collective_log()]


@pretend_only
def test_groups_check_devices_and_log_calls(ranks):
    first = ("all_reduce", (0, 1, 2), torch.float32, 12, True)
    second = ("broadcast", (0, 2), torch.bfloat16, 10, False)
    assert ranks.run(3, two_kinds_of_group, device="cuda") == [[first, second], [first], [first, second]]


def mesh_and_pipeline():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
    from torch.distributed.tensor import Shard, distribute_tensor

    rank, mesh = dist.get_rank(), init_device_mesh(device.type, (2,))
    matrix = torch.arange(16.0, device=device).view(4, 4)
    product = distribute_tensor(matrix, mesh, [Shard(1)]) @ distribute_tensor(matrix, mesh, [Shard(0)])
    assert torch.equal(product.full_tensor(), matrix @ matrix)
    assert torch.equal(product.redistribute(mesh, [Shard(0)]).full_tensor(), matrix @ matrix)

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).to(device)
    (expected,) = torch.autograd.grad(nn.functional.mse_loss(model(matrix), matrix), model[rank].weight)
    schedule = ScheduleGPipe(PipelineStage(model[rank], rank, 2, device), 2, nn.functional.mse_loss)
    schedule.step(target=matrix) if rank else schedule.step(matrix)
    torch.testing.assert_close(model[rank].weight.grad, expected)


@both_devices
def test_dtensor_and_pipelining_run_on_the_strict_group(ranks, kind):
    ranks.run(2, mesh_and_pipeline, device=kind, strict=True)


def train(optimizer_name, options):
    model = nn.Sequential(nn.Embedding(9, 4), nn.LayerNorm(4), nn.GELU(), nn.Linear(4, 9)).to(device)
    model = copy.deepcopy(model)
    optimizer = getattr(torch.optim, optimizer_name)(model.parameters(), lr=0.01, **options)
    tokens = torch.arange(6, device=device)
    with no_device_waits():
        for _ in range(2):
            logits = checkpoint(model, tokens, use_reentrant=False)
            nn.functional.cross_entropy(logits, tokens + 1).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()
    assert all(parameter.device == device for parameter in model.parameters())
    return list(model.parameters())


@pretend_only
@pytest.mark.parametrize(
    "optimizer", [("AdamW", {}), ("AdamW", {"fused": True}), ("SGD", {"momentum": 0.9}), ("RMSprop", {})]
)
def test_the_pretend_device_trains_as_the_cpu_does(ranks, optimizer):
    torch.testing.assert_close(ranks.run(0, train, *optimizer, device="cuda"), ranks.run(0, train, *optimizer))


def mixed_devices():
    card, host, scalar = torch.ones(2, 2, device=device), torch.ones(2, 2), torch.tensor(2.0)
    for fault in [
        lambda: card + host,
        lambda: card @ host,
        lambda: torch.cat([card, host]),
        lambda: torch.stack([card.sum(), scalar]),
        lambda: scalar.add_(card.sum()),
        lambda: host[card.long()],
        lambda: torch._foreach_add_([card], [host]),
    ]:
        with pytest.raises(RuntimeError, match="device"):
            fault()
    assert (card * scalar).tolist() == [[2, 2], [2, 2]]


def hidden_waits():
    x = torch.ones(2, device=device)
    earlier = torch.cuda.current_stream().record_event()
    for fault in [
        lambda: x[0].item(),
        lambda: bool(x[0]),
        x.tolist,
        x.cpu,
        x.nonzero,
        lambda: x[x > 0],
        lambda: x[[0]],
        lambda: torch.equal(x, x),
        lambda: torch.ones(2).to(device),
        lambda: torch.tensor([1.0], device=device),
        lambda: torch.empty(2).copy_(x, non_blocking=True),
        lambda: torch.cuda.current_stream().record_event().synchronize(),
        torch.cuda.synchronize,
        dist.barrier,
    ]:
        with no_device_waits(), pytest.raises(DeviceFault, match="waits for the device"):
            fault()
        fault()
    with no_device_waits():
        earlier.synchronize()
        x[x > 0] = 3
        torch.where(x > 0, x, 0.0)[(x.long() & 1) << 0].masked_fill_(x > 0, 1).fill_(x[0])


def copies_in_flight():
    pinned = torch.ones(2).pin_memory()
    with no_device_waits():
        before = torch.cuda.current_stream().record_event()
        doubled = (pinned.to(device, non_blocking=True) * 2).to("cpu", non_blocking=True)
        after = torch.cuda.current_stream().record_event()
    before.synchronize()
    assert doubled.isnan().all() and not after.query()
    after.synchronize()
    assert doubled.tolist() == [2, 2] and after.query()

    pinned.to(device, non_blocking=True)
    pinned.zero_()
    with pytest.raises(DeviceFault, match="pinned memory was overwritten"):
        torch.cuda.synchronize()


def stream_races():
    side, main = torch.cuda.Stream(), torch.cuda.current_stream()
    x = torch.ones(4, device=device)
    with torch.cuda.stream(side), pytest.raises(DeviceFault, match="reads bytes that another stream wrote"):
        x.sum()
    side.wait_stream(main)
    with torch.cuda.stream(side):
        total = x[:2].sum()
        work = dist.all_reduce(total, async_op=True)
    x[2:].zero_()
    with pytest.raises(DeviceFault, match="writes bytes that another stream read"):
        x[:2].zero_()
    work.wait()
    assert (total + x.zero_()).tolist() == [2] * 4


class Placeholder(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise LookupError("no values")


def flat_buffers_and_autocast():
    flat = torch.arange(8.0, device=device)
    weight = nn.Parameter(torch.empty(2, 2, device=device))
    weight.data = flat.new_empty(0).set_(flat.untyped_storage()[16:32], 0, (2, 2), (2, 1))
    flat.neg_()
    assert weight.tolist() == [[-4, -5], [-6, -7]]

    seen = []
    node = torch.autograd.graph.get_gradient_edge(weight).node
    node.register_prehook(lambda grads: seen.append(grads[0].device))
    for dtype in (torch.bfloat16, torch.float16):
        with torch.autocast("cuda", dtype):
            product = weight @ weight
            loss = product.softmax(0) + product.log_softmax(0)
        assert (product.dtype, loss.dtype) == (dtype, torch.float32)
        loss.sum().backward()
    assert seen == [device] * 2
    weight.grad = torch.Tensor._make_wrapper_subclass(Placeholder, (2, 2), device=device)
    with pytest.raises(LookupError):
        weight.grad.sum()

    odd = torch.full((1, 1), 255, dtype=torch.bfloat16, device=device)  # its square needs more than 8 bits
    total = torch.mm(odd, odd, out_dtype=torch.float32)
    torch.addmm(total, odd, odd, out_dtype=torch.float32, out=total)
    assert total.item() == 2 * 255**2


@pretend_only
@pytest.mark.parametrize(
    "job", [mixed_devices, hidden_waits, copies_in_flight, stream_races, flat_buffers_and_autocast]
)
def test_the_pretend_device_acts_like_cuda(ranks, job):
    ranks.run(1, job, device="cuda")
