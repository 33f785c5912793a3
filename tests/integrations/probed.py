"""A probe with constant gradients, whose weights under any trainer are known from plain PyTorch."""

import os
from unittest import mock

import torch.distributed as dist
from probes import one_group, probe
from reference import stock_step, weights

GRADIENTS = {"a": 0.5, "b": -0.25}


WRAPPING = "halfstep.integrations._wrapping"


def plainly(limit=None, rule=one_group, steps=2):
    stock = rule(model := probe())
    for _ in range(steps):
        model(**GRADIENTS).backward()
        stock_step(stock, limit)
    return weights(model)


def room_for(size):
    return mock.patch(f"{WRAPPING}._free_bytes", return_value=size)


def as_launched(case, folder):
    """With the variables of torchrun, so that no trainer launches ranks itself."""
    variables = {}
    if dist.is_initialized():
        rank, world = str(dist.get_rank()), str(dist.get_world_size())
        variables = {"LOCAL_RANK": rank}
        if world != "1":
            variables |= {"RANK": rank, "WORLD_SIZE": world, "LOCAL_WORLD_SIZE": world, "MASTER_ADDR": "127.0.0.1"}
    with mock.patch.dict(os.environ, variables):
        case(folder)
