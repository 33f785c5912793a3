"""Giving a model to FSDP2 at stage 3, and taking it back."""

import weakref
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from .._distributed.collectives import ProcessGroup
from .._optim.leftover import follow_parameters, held_state
from .._plan.layout import fill_buckets
from .._plan.model import Shard, dense_strides
from .._plan.optimizers import Optimizers
from .._plan.plan import Plan
from .._utils.private import hook_functions, like_parameter, local_part, point_at
from .._utils.regions import Regions, ShardRegion
from .._utils.tensors import bytes_in
from . import fsdp2
from .units import sharded_units, tops

# The modules that halfstep sharded, even for a wrapper that has been dropped, with the former strides by a shard's id.
_OURS: "weakref.WeakKeyDictionary[nn.Module, dict[int, tuple[int, ...]]]" = weakref.WeakKeyDictionary()


class Cuts(NamedTuple):
    """What a draft plan says to shard. It refers to no parameter, so that each is freed once it is cut."""

    members: dict[nn.Module, set[int]]  # by unit, inner ones first, the ids of its parameters
    dims: tuple[str, ...]
    optimizers: Optimizers
    device: torch.device

    @classmethod
    def of(cls, plan: Plan) -> "Cuts":
        planned = [(named.shard, id(named.tensor)) for named in plan.tensors.values() if named.shard]
        planned = [(shard, key) for shard, key in planned if shard.is_planned]
        units = {shard.unit for shard, _ in planned}
        roots = [top for _, root in plan.model.roots for top in tops(root) if units.intersection(top.modules())]
        ordered = dict.fromkeys(module for root in roots for module in _inner_first(root))
        members: dict[nn.Module, set[int]] = {module: set() for module in ordered if module in units or module in roots}
        for shard, key in planned:
            members[shard.unit].add(key)
        return cls(members, planned[0][0].dims if planned else (), plan.optimizers, plan.device)


def _inner_first(module: nn.Module) -> list[nn.Module]:
    return [*(inner for child in module.children() for inner in _inner_first(child)), module]


@torch.no_grad()
def shard(cuts: Cuts, given_mesh: Any) -> None:
    """A unit at a time, which first takes the first rank's values. Copies along dp_replicate are halfstep's to add."""
    from torch.distributed.fsdp import fully_shard

    if given_mesh is None:
        mesh = DeviceMesh.from_group(dist.group.WORLD, cuts.device.type, mesh_dim_names=cuts.dims)  # type: ignore[arg-type]
    else:
        mesh = fsdp2.flattened(given_mesh if isinstance(given_mesh, DeviceMesh) else given_mesh[0], cuts.dims)
    pg = ProcessGroup(tuple(dist.get_process_group_ranks(mesh.get_group())), dist.get_rank(), mesh.get_group())
    done: set[int] = set()
    for unit, members in cuts.members.items():
        old = {name: param for name, param in unit.named_parameters() if id(param) in members}
        strides = {name: dense_strides(local_part(param)) for name, param in old.items()}
        tensors = [local_part(t).detach() for p in old.values() for t in (p, *_state(cuts.optimizers, p).values())]
        tensors = [tensor for tensor in tensors if not tensor.is_meta]
        for batch in fill_buckets([bytes_in(tensor) for tensor in tensors], 2**24):
            pg.copy_from_first([tensors[member] for member in batch], cuts.device)
        for param in old.values():
            if not local_part(param).is_contiguous():  # as in channels_last
                point_at(param, local_part(param).detach().contiguous())
        ignored = {param for param in unit.parameters() if id(param) not in members and id(param) not in done}
        fully_shard(unit, mesh=mesh, ignored_params=ignored)
        new = {name: param for name, param in unit.named_parameters() if name in old}
        _OURS[unit] = {id(new[name]): strides[name] for name in old}
        _replace(cuts.optimizers, {old[name]: new[name] for name in old}, partial(_own_rows, pg, cuts.device))
        done.update(map(id, new.values()))


def _state(optimizers: Optimizers, param: Tensor) -> dict[str, Tensor]:
    """What has a value for each element."""
    states = (held_state(optimizer).get(param, {}) for optimizer in optimizers.stock)
    return {k: v for state in states for k, v in state.items() if isinstance(v, Tensor) and v.shape == param.shape}


def _own_rows(pg: ProcessGroup, device: torch.device, new: Tensor, value: Tensor) -> Tensor:
    whole, count = local_part(value).to_dense(), len(local_part(new))
    rows = whole[pg.position * -(-len(whole) // pg.size) :][:count]
    place = rows.device if rows.is_meta else device
    return like_parameter(new, rows.to(place, copy=True, memory_format=torch.contiguous_format))


def _replace(optimizers: Optimizers, new: Mapping[Tensor, Tensor], convert: Callable[[Tensor, Tensor], Tensor]) -> None:
    """In place, as schedulers hold the groups. Marks, hooks and state go with a parameter."""
    for group in optimizers.groups_now():
        group["params"][:] = [new.get(param, param) for param in group["params"]]
    for optimizer in optimizers.stock:
        follow_parameters(optimizer, new)
    for old, param in new.items():
        vars(param).update({key: value for key, value in vars(old).items() if not key.startswith("_fsdp")})
        for hook in hook_functions(old) if param.requires_grad else ():
            param.register_hook(hook)
        converted = {key: convert(param, value) for key, value in _state(optimizers, old).items()}
        for optimizer in optimizers.stock:
            if old in (state := held_state(optimizer)):
                state[param] = state.pop(old) | converted


def check_unsharding(plan: Plan, on_cpu: bool) -> None:
    if on_cpu and plan.device.type != "cpu" and any(unit.module not in _OURS for unit in sharded_units(plan.model)):
        raise ValueError(
            "unwrap leaves a model that you gave to fully_shard sharded, on its device. Leave on_cpu out, or take the "
            "whole weights with export()."
        )


@torch.no_grad()
def unshard(plan: Plan, on_cpu: bool) -> None:
    """Once the shards are plain fp32. Until all is gathered, they and their state stay as they are."""
    shards = {id(named.tensor): named.shard for named in plan.tensors.values() if named.shard}
    place = torch.device("cpu") if on_cpu else plan.device
    new: dict[Tensor, Tensor] = {}
    states: dict[int, Tensor] = {}
    for unit in sharded_units(plan.model):
        unit.forget_gathered()
        pg = ProcessGroup(unit.ranks, plan.rank, unit.process_group)
        for param in (weight.shard for weight in unit.weights):
            if id(param) in _OURS.get(unit.module, ()) and id(param) in shards:
                whole = partial(_whole, pg, shards[id(param)], _OURS[unit.module][id(param)], plan.device, place)
                new[param] = nn.Parameter(whole(param), param.requires_grad)
                states.update({id(value): whole(value) for _, value in sorted(_state(plan.optimizers, param).items())})
    for module in {module: None for _, root in plan.model.roots for module in root.modules()}:
        if _OURS.pop(module, None) is not None:
            fsdp2.remove(module)
        for name, param in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if param in new:
                setattr(module, name, new[param])
    _replace(plan.optimizers, new, lambda _, value: states[id(value)])


def _whole(
    pg: ProcessGroup, shard: Shard, strides: tuple[int, ...], device: torch.device, place: torch.device, part: Tensor
) -> Tensor:
    local, shape = local_part(part).detach(), tuple(local_part(shard.gathered).shape)
    given = Regions(shape, local.dtype, [ShardRegion((shard.position * shard.length, *[0] * (len(shape) - 1)), local)])
    zeros = torch.empty_strided(shape, strides, dtype=local.dtype, device=device).zero_()
    return like_parameter(shard.gathered, pg.assemble(given, ShardRegion((0,) * len(shape), zeros)).to(place))
