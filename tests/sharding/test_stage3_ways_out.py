"""The settings that stage 3's refusals name train as one process does. test_stage3_errors.py has the refusals."""

import pytest
import torch
from probes import says
from sharded_models import Block, Net, Twins, build
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import halfstep


def mesh_of(name="dp"):
    return init_device_mesh("cpu", (2,), mesh_dim_names=(name,))


def settings():
    adafactor = {"rule": torch.optim.Adafactor}
    for advice, wrong, ways in (
        ("lower stage", adafactor, [adafactor | {"zero_stage": 2}, {}]),
        ("Leave fuse_wgrad out", {"fuse_wgrad": True}, [{}]),
        ("leave it out", {"shard_units": [Block], "zero_stage": 2},
         [{"shard_units": [Block]}, {"zero_stage": 2}]),
        ("zero_stage=1 or 2", {"mesh": mesh_of("ep")}, [{"mesh": mesh_of("ep"), "zero_stage": 1}]),
        ("model lies on", {"mesh": [mesh_of(), mesh_of()]}, [{"mesh": mesh_of()}]),
    ):  # fmt: skip
        for way in ways:
            with says(advice):
                Twins(model := build(), **wrong)
            Twins(model, **way).step()


def given_to_fully_shard():
    """FSDP2 takes no scalar, so these models have no blocks."""
    for settings in ({"zero_stage": None}, {"offload": True}, {}):
        torch.manual_seed(0)
        twins = Twins(Net(depth=0), prepare=lambda model: fully_shard(model, mesh=mesh_of()), **settings).step()
    with torch.device("meta"):
        assert halfstep.estimate(Net(depth=0)) == halfstep.estimate(twins.plain)


class Penalised(Net):
    def forward(self, *args, **kwargs):
        return super().forward(*args, **kwargs) + self.row.square().sum()


def penalties():
    torch.manual_seed(0)
    Twins(Penalised()).step()

    def penalty(model):
        (gradient,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        return gradient.square().sum()

    x = torch.ones(7, requires_grad=True)
    twins = Twins(Block())
    with says("zero_stage=2"):
        penalty(twins.model)
    twins.opt.zero_grad()
    twins = Twins(twins.opt.unwrap()[0], zero_stage=2)
    twins.opt.backward(penalty(twins.model))
    penalty(twins.plain).backward()
    twins.finish()


@pytest.mark.parametrize("case", [settings, given_to_fully_shard, penalties])
def test_the_way_that_a_refusal_names_trains(ranks, case):
    ranks.run(2, case, timeout=90)
