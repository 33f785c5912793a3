"""A small model on the GPU, and one script run on it with and without graphs."""

import contextlib
import random
import warnings
from unittest import mock

import harness
import torch
import torch.nn.functional as F
from harness import pretend_cuda, pretend_graphs
from internals import nccl_branches, torch_kernels, using_kernels
from reference import assert_equal, batch, masters, two_groups
from small import NARROW, rank_and_world, summary_entry
from torch import nn

import halfstep


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.drop, self.last = nn.Linear(6, 8), nn.Dropout(0.25), nn.Linear(8, 3)
        self.norm, self.side, self.uses_side = nn.BatchNorm1d(8), nn.Linear(6, 8, bias=False), False

    def forward(self, x):
        hidden = self.first(x) + self.side(x) if self.uses_side else self.first(x)
        return self.last(self.drop(self.norm(hidden).tanh()))


def build(rule=torch.optim.AdamW, precision="bf16", lr=0.01, **options):
    model = Net().to(harness.device)
    pretend_graphs.use_own_generator()
    stock = rule(two_groups(model, clip_grad_norm=0.5), lr=lr, **{"momentum": 0.5} if rule is torch.optim.SGD else {})
    with contextlib.ExitStack() as patches:
        if pretend_cuda.installed():
            patches.enter_context(nccl_branches())
            patches.enter_context(using_kernels(torch_kernels()))
        return model, halfstep.Optimizer(model, stock, precision=precision, max_grad_norm=1.0, **NARROW | options)


def data(step, rows=4):
    return [part.to(harness.device) for part in batch(step, rank_and_world()[0], rows=rows)]


@contextlib.contextmanager
def counting_replays():
    replay, replays = torch.cuda.CUDAGraph.replay, []
    with mock.patch.object(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(id(graph)) or replay(graph)):
        yield replays


def everything(model, opt):
    states = [opt.full_state(p) for p in model.parameters()]
    return masters(opt, model), states, {name: value.cpu() for name, value in model.state_dict().items()}


def compare(script, expect=None, replays=None, **options):
    """`script(model, opt, graphed)` must end the same with and without graphs, and warn only as expected."""
    results = []
    for graphs in (False, True):
        model, opt = build(**options)
        random.seed(0)
        with counting_replays() as made, warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            results.append((script(model, opt, opt.graphed if graphs else lambda fn: fn), everything(model, opt)))
    said = [str(warning.message) for warning in said if "graphed" in str(warning.message)]
    assert len(said) == bool(expect) and all(expect in message for message in said), said
    assert len(made) == (0 if expect and replays is None else replays)
    assert_equal(*results)
    return opt


def plain_step(model, opt):
    return lambda x, y: opt.minimize(F.mse_loss(model(x), y))


def doing(extra, calls=5):
    """A script whose function also runs `extra(model, opt, loss)`, and returns its result."""

    def script(model, opt, graphed):
        scheduler = torch.optim.lr_scheduler.StepLR(opt, 4)

        @graphed
        def step(x, y):
            opt.minimize(loss := F.mse_loss(model(x), y))
            return extra(model, opt, loss, scheduler)

        return [step(*data(number)) for number in range(calls)]

    return script


def captured(opt):
    return int(summary_entry(opt, "graphs").split()[0])
