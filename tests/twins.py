"""One script, run plain and with the line added. The plain run is under autocast, and in DDP if there are ranks."""

import io

import harness
import torch
import torch.distributed as dist
from reference import batch
from small import rank_and_world
from torch import nn

import halfstep


def net(norm=False):
    torch.manual_seed(0)
    middle = nn.BatchNorm1d(16) if norm else nn.Identity()
    return nn.Sequential(nn.Linear(6, 16), middle, nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 3))


def sgd_of(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def adamw_of(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01)


class Run:
    def __init__(self, wrapped, model=net, stock=sgd_of, precision="fp32", **options):
        self.wrapped, self.options = wrapped, {"precision": precision} | options
        self.call = self.model = model().to(harness.device)
        self.opt = self.stock = stock(self.model)
        if wrapped:
            self.wrap()
        elif rank_and_world()[1] > 1:
            self.call = nn.parallel.DistributedDataParallel(self.model, find_unused_parameters=True)

    def wrap(self, **options):
        self.opt = halfstep.Optimizer(self.model, self.stock, **self.options | options)

    def loss(self, *key):
        x, y = (tensor.to(harness.device) for tensor in batch(*key, rank_and_world()[0]))
        with torch.autocast(harness.device.type, torch.bfloat16, enabled=self.options["precision"] == "bf16"):
            return (self.call(x).float() - y).square().mean()

    def backward(self, *key):
        self.opt.backward(self.loss(*key)) if self.wrapped else self.loss(*key).backward()

    def train(self, steps, before_step=lambda run: None, first=0):
        for step in range(first, first + steps):
            self.opt.zero_grad()
            self.backward(step)
            before_step(self)
            self.opt.step()
        return self

    def weights(self):
        state = self.opt.export(rank0_only=False) if self.wrapped else self.model.state_dict()
        return {name: value.to("cpu", copy=True) for name, value in state.items()}


def assert_same_result(script, tolerance=1e-5, **settings):
    """`script` takes a `Run`, and may return what to compare in place of its weights."""
    results = []
    for wrapped in (True, False):
        result = script(run := Run(wrapped, **settings))
        results.append(run.weights() if result is None or result is run else result)
        if dist.is_initialized():
            dist.barrier()
    torch.testing.assert_close(*results, atol=tolerance, rtol=tolerance, check_device=False)


def through_a_file(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)
