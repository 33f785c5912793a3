"""What halfstep assumes of FSDP2's private API. After an upgrade of torch, read these failures first."""

import copy
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from reference import assert_equal
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from halfstep._fsdp import fsdp2
from halfstep._utils import private
from halfstep._utils.patches import Undo
from halfstep._utils.private import written_by

X = torch.ones(2, 3)


def sharded():
    """A model, its inner unit and a plain copy. Three rows leave the second rank a shard that needs padding."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    plain, mesh = copy.deepcopy(model), init_device_mesh("cpu", (2,))
    for module in (model[1], model):
        fully_shard(module, mesh=mesh)
    (unit,) = fsdp2.units_of(model[1])
    return model, unit, plain


def described():
    model, unit, plain = sharded()
    assert (fsdp2.is_sharded(model), fsdp2.is_sharded(model[0]), fsdp2.is_sharded(plain)) == (True, False, False)
    assert (unit.module, unit.ranks, unit.param_dtype, unit.unusual()) == (model[1], (0, 1), None, None)
    weight = unit.weights[0]
    assert (weight.shard is model[1].weight, weight.gathered, weight.axis) == (True, None, 0)
    assert weight.as_gathered().shape == (3, 3)
    with fsdp2.in_own_classes(model):
        assert type(model) is nn.Sequential
    assert fsdp2.is_sharded(model)
    mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp", "cp"))
    assert fsdp2.flattened(mesh, ("dp", "cp")).shape == (2,)


def repointed():
    model, unit, plain = sharded()
    model(X)
    for root_or_block in (*fsdp2.units_of(model), unit):
        root_or_block.reshard()
        for weight in root_or_block.weights:
            private.point_at(weight.shard, weight.shard.to_local().detach().double())
        root_or_block.forget_gathered()
    private.local_part(model[1].weight).zero_()
    plain[1].weight.data.zero_()
    assert_equal(model(X.double()), plain.double()(X.double()))


def watched():
    model, unit, _ = sharded()
    events = []

    def leave():
        events.append((unit.is_in_backward, unit.weights[1].gathered.grad.tolist()))
        for weight in unit.weights:
            weight.gathered.grad = None

    unit.watch(
        Undo().patch, nullcontext, lambda: events.append(unit.is_gathered), lambda: events.append(unit.is_idle), leave
    )
    model(X).sum().backward()
    assert events == [False, True, (True, [2.0, 2.0, 2.0])]
    assert (model[1].bias.grad, model[0].bias.grad is not None) == (None, True)


def gathered_and_freed():
    model, unit, plain = sharded()
    fsdp2.start(model)
    events, weight = [], unit.weights[0]
    unit.watch_memory(
        Undo().patch, lambda: events.append(weight.memory), lambda: events.append(weight.own_part().clone())
    )
    unit.gather()
    alias = weight.gathered.detach()
    weight.renew_memory()
    model[1].bias = other = nn.Parameter(torch.ones(3))
    unit.reshard()
    assert events[0] == alias.data_ptr() and alias.equal(plain[1].weight) and events[1].equal(weight.shard.to_local())
    assert model[1].bias is other and [key for *_, key in unit.replaced()] == ["bias"]

    first, view = fsdp2.next_node(), (alias * other)[0]
    assert (len(fsdp2.nodes_of(view, first)), fsdp2.nodes_of(view, fsdp2.next_node())) == (2, [])
    first, second, out = torch.arange(1, 4)
    assert written_by(torch.ops.aten.add.out, (first, second), {"out": out}) == [3]
    assert (fsdp2.has_forward_hooks(model), fsdp2.has_forward_hooks(plain)) == (True, False)


def started_and_recovered():
    model, unit, plain = sharded()
    fsdp2.start(model)
    model[1](X)  # this would have made it the root
    with pytest.raises(RuntimeError, match="shapes"):
        model[1](torch.ones(2, 4))
    assert unit.is_gathered and not unit.is_idle
    fsdp2.recover(model)
    assert unit.is_idle and not unit.is_gathered
    assert_equal(model(X), plain(X))


def removed():
    model, _, plain = sharded()
    model(X).sum().backward()
    for module in (model, model[1]):
        fsdp2.remove(module)
    for ours, theirs in zip(model.modules(), plain.modules()):
        assert (type(ours), vars(ours).keys()) == (type(theirs), vars(theirs).keys())
        assert not any(hooks for name, hooks in vars(ours).items() if name.endswith(("_hooks", "_hooks_with_kwargs")))
    dist.barrier()


@pytest.mark.parametrize(
    "job", [described, repointed, watched, gathered_and_freed, started_and_recovered, removed], ids=lambda f: f.__name__
)
def test_fsdp2s_units(ranks, job):
    ranks.run(2, job)
