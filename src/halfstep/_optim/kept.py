"""State that no update is using: a frozen parameter's, or that which a wrapper has left behind.

It is held as regions of whole tensors, so that it can be saved, or taken up again, in any layout.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._distributed.collectives import ProcessGroup
from .._distributed.together import put_together
from .._plan.flat_buffer import Param
from .._plan.plan import Plan
from .._store.buffer import Owned
from .._utils.private import like_parameter, local_part
from .._utils.regions import Regions, Shape, ShardRegion, slabs
from .._utils.tensors import copied, is_dense
from .state import is_elementwise, step_device

Extent = tuple[Shape, Shape]  # the offset and the size of a region


class Extra(NamedTuple):
    """The key of what halfstep keeps beside the optimizer's own state."""

    section: str


MASTER, EMA = Extra("master"), Extra("average")


@dataclass(frozen=True)
class Kept:
    """One parameter's, on one rank. What has a value for each element is a `Regions`."""

    values: dict[Any, Any]
    gives: bool  # the regions of the ranks that do make up each tensor once
    tells: bool  # this is the one rank that gives the other values

    @classmethod
    def of_trained(cls, param: Param, rank: int, values: Mapping[Any, Any]) -> "Kept":
        """Copies on the host, of values that are `Owned` where they are element-wise."""
        sharing = param.role.sharing
        gives = sharing.counts if param.flat.family.sharded else rank == sharing.copies[0]
        is_first = bool(param.segments) and param.segments[0].first == 0 and not any(param.role.offset)
        held = {
            key: value.in_regions(param.segments).copied() if isinstance(value, Owned) else copied(value, "cpu")
            for key, value in values.items()
        }
        return cls(held, gives, gives and is_first)

    @classmethod
    def of_frozen(cls, plan: Plan, name: str, values: Mapping[Any, Any]) -> "Kept":
        """This rank's `share_of` it, on the host. Element-wise values are `Regions`, or like the local part."""
        role, shape = plan.topology.roles[name], tuple(local_part(plan.frozen[name]).shape)
        (offset, size), held = share_of(plan, name), {}
        for key, value in values.items():
            if is_elementwise(key, local := local_part(value), shape) and is_dense(local):
                value = Regions(role.shape, local.dtype, [ShardRegion(role.offset, local.detach())])
            if isinstance(value, Regions):
                value.read_into(region := ShardRegion(offset, torch.empty(size, dtype=value.dtype, device="cpu")))
                held[key] = Regions(role.shape, value.dtype, list(slabs(region)))
            else:
                held[key] = copied(local, "cpu")
        is_first = plan.rank == role.sharing.copies[0]
        return cls(held, is_first or size != shape, is_first and not any(role.offset))

    @property
    def state(self) -> dict[str, Any]:
        return {key: value for key, value in self.values.items() if not isinstance(key, Extra)}

    def without_state(self) -> "Kept":
        return replace(self, values={key: value for key, value in self.values.items() if isinstance(key, Extra)})

    def given(self) -> dict[Any, Any]:
        """This rank's part in a checkpoint."""
        return {key: v for key, v in self.values.items() if (self.gives if isinstance(v, Regions) else self.tells)}

    @property
    def nbytes(self) -> int:
        return sum(region.values.nbytes for value in self._in_regions() for region in value.regions)

    def fits(self, shape: Shape) -> bool:
        return all(value.shape == shape for value in self._in_regions())

    def covers(self, extents: Iterable[Extent]) -> bool:
        return all(value.covers(*extent) for extent in extents for value in self._in_regions())

    def _in_regions(self) -> list[Regions]:
        return [value for value in self.values.values() if isinstance(value, Regions)]

    def as_stock_state(
        self, tensor: Tensor, offset: Shape, options: Mapping[str, Any], place: torch.device
    ) -> dict[str, Any]:
        """It must cover this rank's part of `tensor`."""
        state = {}
        for key, value in self.state.items():
            if isinstance(value, Regions):
                value.read_into(
                    region := ShardRegion(offset, torch.empty_like(local_part(tensor), dtype=value.dtype, device=place))
                )
                state[key] = like_parameter(tensor, region.values)
            elif key == "step" and isinstance(value, Tensor):
                state[key] = value.to(step_device(options, place), torch.float32 if value.is_floating_point() else None)
            else:
                state[key] = copied(value, place)
        return state


NOTHING = Kept({}, False, False)


def regions_of(param: Param) -> list[Extent]:
    """What this rank updates."""
    return [(offset, size) for run in param.segments for _, offset, size in param.places(run)]


def share_of(plan: Plan, name: str) -> Extent:
    """The ranks that hold copies of a frozen parameter divide its rows, unless nothing is to be sharded."""
    role, shape = plan.topology.roles[name], tuple(local_part(plan.frozen[name]).shape)
    copies = role.sharing.copies
    if plan.optimizers.stage == 0 or not shape or shape[0] < len(copies):
        return role.offset, shape
    start, stop = (shape[0] * (copies.index(plan.rank) + end) // len(copies) for end in (0, 1))
    return (role.offset[0] + start, *role.offset[1:]), (stop - start, *shape[1:])


def completed(
    host: ProcessGroup, kept: Mapping[str, Kept], wanted: Mapping[str, list[Extent]]
) -> Iterator[tuple[str, Kept]]:
    """What is kept under each `wanted` name, with all that lies in those regions. Every rank goes through it.

    Only where some rank lacks a part do they put that parameter's tensors together.
    """
    keys = {name: set(one.values) for name, one in kept.items()}
    everyones = dict[str, set[Any]]()
    for theirs in host.gather_objects(keys):
        for name, some in theirs.items():
            everyones[name] = everyones.get(name, set()) | some
    lacking = {
        name
        for name, extents in wanted.items()
        if extents and name in everyones and not (keys.get(name) == everyones[name] and kept[name].covers(extents))
    }
    scattered = set().union(*host.gather_objects(lacking))
    for name in sorted(scattered):
        wholes = {
            key: Regions(tuple(value.shape), value.dtype, [ShardRegion((0,) * value.ndim, value)])
            if assembled
            else value
            for key, value, assembled in put_together(host, kept.get(name, NOTHING).given)
        }
        if name in wanted:
            yield name, Kept(wholes, False, False)
    yield from ((name, kept[name]) for name in wanted if name in kept and name not in scattered)


def holds_ema(run: Mapping[str, Any]) -> bool:
    """Whether a saved average is more than the masters that it has yet to start from."""
    return bool(run.get("averaged") or run.get("average_started"))
