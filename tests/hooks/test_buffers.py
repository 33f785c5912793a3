"""Persistent buffers follow the first rank, as under DDP."""

from functools import partial

import harness
import pytest
import torch
import torch.distributed as dist
from graphing import captured
from harness import collective_log
from internals import as_on_nccl
from reference import batch
from small import sgd, summary_rows
from torch import nn
from twins import Run, assert_same_result, net


class Centred(nn.Module):
    """Training uses its statistic, which it replaces, and adds only in its first forward."""

    def __init__(self):
        super().__init__()
        self.net = net(norm=True)
        self.register_buffer("centre", torch.zeros(6, dtype=torch.float64))
        self.register_buffer("seen", torch.zeros(3, 2, dtype=torch.bool).t())
        self.register_buffer("own", torch.zeros(()), persistent=False)

    def forward(self, x):
        self.centre = 0.5 * self.centre + 0.5 * x.mean(0)
        self.seen[0] = x[0, :3] > 0
        return self.net(x - self.centre.float())


def following(stage):
    def script(run):
        run.train(4).call.eval()
        with torch.no_grad():
            output = run.call(batch(9)[0])
        return output, dict(run.model.named_buffers())

    assert_same_result(script, model=Centred, zero_stage=stage)


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_training_and_evaluation_equal_ddps(ranks, stage):
    ranks.run(2, following, stage)


def broadcasts(model, **options):
    run = Run(True, model=model, zero_stage=0, **options)
    with harness.no_device_waits():
        run.opt.backward(run.model(torch.ones(2, 6, device=harness.device)).sum())
        collective_log().clear()
        run.opt.step()
    sent = [call.bytes for call in collective_log() if call.op == "broadcast"]
    assert sum(sent) == summary_rows(run.opt)[1].get("buffers", 0)
    return sent


def counting():
    assert broadcasts(Centred) == [2 * 16 * 4 + 8 + 6 * 8 + 6]
    assert broadcasts(Centred, broadcast_buffers=False) == broadcasts(net) == []


@pytest.mark.cuda
def test_they_take_one_broadcast_and_no_wait_and_nothing_is_sent_without_them(ranks):
    ranks.run(2, as_on_nccl, counting, device="cuda")


def in_a_graph():
    run = Run(True, model=partial(net, norm=True))
    step = run.opt.graphed(lambda x: run.opt.minimize(run.model(x).square().mean()))
    for number in range(5):
        step(batch(number, dist.get_rank())[0].to(harness.device))
    assert captured(run.opt) == 1
    return run.model[1].running_var


@pytest.mark.cuda
def test_a_graph_holds_the_broadcast(ranks):
    first, second = ranks.run(2, as_on_nccl, in_a_graph, device="cuda")
    assert first.equal(second)


def resizing():
    for follows in (True, False):
        model, rank = nn.Linear(1, 1), dist.get_rank()
        opt = sgd(model, broadcast_buffers=follows)
        model.register_buffer("queue", torch.full((2,), rank))
        opt.minimize(model(torch.ones(1)).sum())
        assert model.queue.tolist() == [0 if follows else rank] * 2
        model.queue = torch.zeros(2 + rank)
        opt.backward(model(torch.ones(1)).sum())
        if follows:
            with pytest.raises(RuntimeError, match=r"'queue' is.*persistent=False.*broadcast_buffers=False"):
                opt.step()
            model.register_buffer("queue", model.queue, persistent=False)
        opt.step()
        assert len(model.queue) == 2 + rank and not opt.last_step.skipped


def test_a_new_buffer_follows_too_and_sizes_that_differ_raise_on_all_ranks(ranks):
    ranks.run(2, resizing)
