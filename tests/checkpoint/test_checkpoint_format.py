"""Every release must load format 1. Never write tests/data/format1 again: a new format gets a new directory."""

from pathlib import Path

import torch
import torch.distributed as dist
from reference import assert_close, masters, stock_step, weights
from torch import nn

import halfstep

FORMAT_1 = Path(__file__).parents[1] / "data" / "format1"


def build():
    """No random numbers, which a later torch might draw otherwise."""
    model = nn.Module()
    model.matrix = nn.Parameter(torch.arange(15.0).view(3, 5) / 7)
    model.bias = nn.Parameter(torch.arange(3.0) / 3)
    model.frozen = nn.Parameter(torch.tensor([0.5, 1.5]), requires_grad=False)
    model.tied = model.matrix
    model.register_buffer("count", torch.tensor(0))
    return model, torch.optim.AdamW([{"params": [model.matrix]}, {"params": [model.bias], "lr": 0.2}], lr=0.1)


def loss_at(model, step):
    return sum((p.float() * (torch.arange(p.numel()).view(p.shape) - step) / 16).sum() for p in model.parameters())


def wrap(model, stock):
    return halfstep.Optimizer(
        model, stock, precision="fp16", storage="master", loss_scale=halfstep.LossScale(8, growth_interval=3)
    )


def write_sample(path):
    """The job that wrote the sample, on two ranks."""
    model, stock = build()
    opt = wrap(model, stock)
    for step in range(2):
        opt.minimize(loss_at(model, step))
        model.count += 1
    opt.save(path, extra={"rank": dist.get_rank(), "seen": {3, 5}, "bytes": b"\x00\xff"})


def test_format_1_resumes():
    plain, reference = build()
    for step in range(3):
        loss_at(plain, step).backward()
        stock_step(reference)
    model, stock = build()
    for p in model.parameters():
        nn.init.zeros_(p)
    stock.param_groups[1]["lr"] = 9.0
    opt = wrap(model, stock)
    assert opt.load(FORMAT_1) == {"rank": 0, "seen": {3, 5}, "bytes": b"\x00\xff"}
    opt.minimize(loss_at(model, 2))
    assert_close(masters(opt, model), weights(plain))
    assert (model.count.item(), opt.loss_scale) == (2, 16)
