"""Who holds a copy, who holds a part, who must sum and who counts in the norm. Pure planning.

Every rank plans from the same descriptions and checks every name, so all raise the same error.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Literal, NamedTuple

import numpy as np

from .._distributed.collectives import Ranks

DATA_DIMS = ("dp", "dp_replicate", "dp_shard", "cp", "ep")
DIMS = (*DATA_DIMS, "tp", "pp")

Kind = Literal["trained", "frozen", "buffer", "unsaved buffer"]


class Mesh(NamedTuple):
    names: tuple[str, ...]
    shape: tuple[int, ...]
    ranks: Ranks  # row-major

    def size(self, *dims: str) -> int:
        return math.prod(size for name, size in zip(self.names, self.shape) if name in dims)

    def position(self, rank: int, *dims: str) -> int:
        """Among the ranks that differ from it only along these dimensions."""
        position = 0
        for name, size, at in zip(self.names, self.shape, np.unravel_index(self.ranks.index(rank), self.shape)):
            position = position * size + int(at) if name in dims else position
        return position


class Held(NamedTuple):
    """What one rank says about one of its tensors."""

    name: str
    kind: Kind
    shape: tuple[int, ...]  # of the local part
    order: tuple[int, ...] = ()  # the dimensions longer than 1, outermost in memory first
    dtype: str = ""
    aliases: tuple[str, ...] = ()
    mesh: int | None = None  # None unless its placement names one
    split: tuple[tuple[str, int], ...] = ()  # (mesh dimension, tensor dimension), outermost first
    partial: bool = False  # its gradient is summed along tp
    rule: str = ""  # its optimizer and options
    group: tuple[int, int] = (0, 0)  # its optimizer's position, and its group's
    gathered: bool = False  # FSDP2 holds it, and `split` ends with the dimensions that it is sharded along


class Sharing(NamedTuple):
    """The ranks that this one deals with for a tensor. Each tuple is sorted and includes this rank."""

    exchange: Ranks  # reduce the gradient, each owning a part of the sum
    sharded: bool  # owners update only their part, then send the new weights
    summed: Ranks  # own the same part in other exchanges, and add their sums once a step
    copies: Ranks  # hold the same elements
    seeded: Ranks  # take the first one's values at construction
    stage: Ranks  # hold some of it in this pipeline stage
    counts: bool  # this exchange stands for all copies in the norm
    leads: bool  # ... and for the copies within `stage`
    expert: bool  # its gradient comes from other ranks' losses too, as every weight's does along cp


class Role(NamedTuple):
    name: str  # tied copies share the first name
    index: int  # type: ignore[assignment]  # among all tensors of its kind in the job
    shape: tuple[int, ...]  # of the whole tensor
    offset: tuple[int, ...]  # of the local part
    group: int  # among all parameter groups in the job
    sharing: Sharing


class Topology(NamedTuple):
    roles: dict[str, Role]  # for this rank's tensors, in an order that all ranks share
    trained: list[str]  # the job's trained parameters, by index
    tensors: dict[str, tuple[Kind, tuple[int, ...]]]  # kind and whole shape of each tensor in the job
    group_count: int
    data_ranks: int
    replicas: Ranks  # `seeded`, for a tensor that is not split
    counts_loss: bool
    overlaps_backward: bool  # False where backward has collectives among the ranks that reduce
    independent: bool  # there are several ranks, and only data parallelism among them
    same_names: bool  # every rank holds some of every trained parameter


class _Variant(NamedTuple):
    held: Held
    ranks: Ranks


def plan_topology(
    meshes: Sequence[Mesh],
    held_by_rank: Sequence[tuple[Held, ...]],
    tied: Sequence[Sequence[str]],
    rank: int,
    sharded: bool,
) -> Topology:
    variants, aliases = _by_name(held_by_rank, tied)
    declared = {aliases.get(names[0], names[0]) for names in tied}
    geometry = _Geometry(meshes, rank, sharded)
    groups = sorted({v.held.group for found in variants.values() for v in found if v.held.kind == "trained"})
    roles, tensors = {}, {}
    by_kind: dict[str, list[str]] = defaultdict(list)
    same_names = True
    for name, found in variants.items():
        first = found[0].held
        if first.kind == "unsaved buffer" and len({v.held for v in found}) > 1:
            continue  # a cache that each rank sizes for itself
        _check_agreement(name, found)
        holders = geometry.union(tuple(v.ranks for v in found))
        mesh = geometry.mesh_of(holders, first.mesh)
        if mesh is None:
            raise ValueError(
                f"{name!r} exists on {list_ranks(holders)} but not on all ranks that should hold a copy. "
                "Build the same model on every rank; only the mesh dimensions 'pp' and 'ep' may differ."
            )
        if first.kind == "trained" and name not in declared and geometry.spans_stages(mesh, holders):
            raise ValueError(
                f"{name!r} names a parameter on several pipeline stages. Keep the whole model's names in "
                f"each stage or, if they are copies of one weight, pass tied=[({name!r}, {name!r})]."
            )
        shape, offset = _whole_shape(name, found, geometry, mesh)
        tensors[name] = (first.kind, shape)
        same_names &= first.kind != "trained" or len(geometry.stage_of(mesh, holders)) == len(held_by_rank)
        for variant in found:
            if rank in variant.ranks:
                split = tuple(dim for dim, _ in first.split)
                sharing = geometry.sharing(mesh, holders, split, first.partial, name in declared, first.gathered)
                group = groups.index(variant.held.group) if first.kind == "trained" else -1
                roles[variant.held.name] = Role(name, len(by_kind[first.kind]), shape, offset, group, sharing)
        by_kind[first.kind].append(name)
    return Topology(
        roles,
        by_kind["trained"],
        tensors,
        group_count=len(groups),
        data_ranks=meshes[0].size(*DATA_DIMS),
        replicas=geometry.along(0, tuple(range(len(held_by_rank))), set(DATA_DIMS) - {"ep"}),
        counts_loss=not any(geometry.position(0, rank, ("tp",))),
        overlaps_backward=all(mesh.size("ep", "cp") == 1 for mesh in meshes),
        independent=len(held_by_rank) > 1 and all(mesh.size("ep", "cp", "tp", "pp") == 1 for mesh in meshes),
        same_names=same_names,
    )


def numbered_after(earlier: Topology, topology: Topology) -> Topology:
    """What was trained before keeps its index."""
    order = {name: index for index, name in enumerate(dict.fromkeys([*earlier.trained, *topology.trained]))}
    roles = {name: role._replace(index=order.get(role.name, role.index)) for name, role in topology.roles.items()}
    return topology._replace(roles=roles, trained=list(order))


def list_ranks(ranks: Iterable[int]) -> str:
    ranks = list(ranks)
    shown = ", ".join(map(str, ranks[:8])) + (", ..." if len(ranks) > 8 else "")
    return f"rank {shown}" if len(ranks) == 1 else f"ranks {shown}"


def _by_name(
    held_by_rank: Sequence[tuple[Held, ...]], tied: Sequence[Sequence[str]]
) -> tuple[dict[str, list[_Variant]], dict[str, str]]:
    alike: dict[tuple[Held, ...], list[int]] = defaultdict(list)
    for rank, held in enumerate(held_by_rank):
        alike[held].append(rank)
    variants: dict[str, list[_Variant]] = defaultdict(list)
    aliases: dict[str, str] = {}
    for held, ranks in alike.items():
        shared = tuple(ranks)
        for one in held:
            variants[one.name].append(_Variant(one, shared))
            aliases.update(dict.fromkeys(one.aliases, one.name))
    for names in tied:
        for name in names:
            if name not in variants and name not in aliases:
                raise ValueError(f"tied names {name!r}, which no rank has. Use the whole model's names.")
        first, *others = dict.fromkeys(name if name in variants else aliases[name] for name in names)
        for other in others:
            variants[first] += variants.pop(other)
            aliases = {alias: first if to == other else to for alias, to in aliases.items()} | {other: first}
        holders = [rank for variant in variants[first] for rank in variant.ranks]
        if len(set(holders)) < len(holders):
            raise ValueError(
                f"tied names {tuple(names)}, separate parameters on one rank. `tied` joins pipeline stages "
                "on different ranks; within a rank, assign one parameter to both modules."
            )
    for alias in aliases.keys() & variants.keys():
        raise ValueError(
            f"{alias!r} is {aliases[alias]!r} on some ranks and a separate tensor on others. Tie them alike "
            f"on every rank or, across pipeline stages, pass tied=[({aliases[alias]!r}, {alias!r})]."
        )
    return dict(variants), aliases


_MUST_AGREE = {
    "kind": "whether it is trained",
    "dtype": "its dtype",
    "mesh": "its mesh",
    "gathered": "whether it is sharded",
    "split": "its placement",
    "partial": "its placement",
    "rule": "its optimizer's settings",
}


def _disagreement(name: str, what: str, field: str, one: _Variant, other: _Variant) -> ValueError:
    return ValueError(
        f"Ranks disagree about {name!r}, in {what}: {getattr(one.held, field)} on {list_ranks(one.ranks)}, "
        f"{getattr(other.held, field)} on {list_ranks(other.ranks)}. Build the same model and optimizer on "
        "every rank, and describe tensors that you split by hand with `placements`."
    )


def _check_agreement(name: str, found: Sequence[_Variant]) -> None:
    for other in found[1:]:
        for field, what in _MUST_AGREE.items():
            if getattr(found[0].held, field) != getattr(other.held, field):
                raise _disagreement(name, what, field, found[0], other)
        # Copies in two groups that clip themselves would be clipped by two norms.
        if found[0].held.group != other.held.group and "'clip_grad_norm'" in other.held.rule:
            raise _disagreement(name, "the position of its group", "group", found[0], other)


def _whole_shape(
    name: str, found: Sequence[_Variant], geometry: "_Geometry", mesh: int
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The whole tensor's shape, and where this rank's part starts in it."""
    first = found[0].held
    cut_by = tuple(dim for dim, _ in first.split)
    parts: dict[tuple[int, ...], _Variant] = {}
    for variant in found:
        if len(variant.held.shape) != len(first.shape):
            raise _disagreement(name, "its shape", "shape", found[0], variant)
        for position in geometry.positions(mesh, variant.ranks, cut_by):
            twin = parts.setdefault(position, variant)
            if twin.held.shape == variant.held.shape and twin.held.order != variant.held.order:
                raise _disagreement(name, "its memory format", "order", twin, variant)
    shape, offset = [], []
    for axis in range(len(first.shape)):
        dims = tuple(dim for dim, cut in first.split if cut == axis)
        lengths: dict[tuple[int, ...], _Variant] = {}
        for variant in found:
            for position in geometry.positions(mesh, variant.ranks, dims):
                twin = lengths.setdefault(position, variant)
                if twin.held.shape[axis] != variant.held.shape[axis]:
                    raise _disagreement(name, "its shape", "shape", twin, variant)
        mine = geometry.position(mesh, geometry.rank, dims)
        shape.append(sum(v.held.shape[axis] for v in lengths.values()))
        offset.append(sum(v.held.shape[axis] for position, v in lengths.items() if position < mine))
    return tuple(shape), tuple(offset)


class _Geometry:
    """Questions about sets of ranks. Thousands of tensors ask the same few, so answers are kept."""

    def __init__(self, meshes: Sequence[Mesh], rank: int, sharded: bool) -> None:
        self.meshes, self.rank, self.sharded = meshes, rank, sharded
        self._coordinates = [np.stack(np.unravel_index(np.argsort(mesh.ranks), mesh.shape), axis=1) for mesh in meshes]
        for method in ("union", "positions", "mesh_of", "stage_of", "sharing"):
            setattr(self, method, cache(getattr(self, method)))

    def _table(self, mesh: int, ranks: Ranks, dims: Sequence[str]) -> np.ndarray:
        names = self.meshes[mesh].names
        return self._coordinates[mesh][list(ranks)][:, [names.index(dim) for dim in dims if dim in names]]

    def union(self, sets: tuple[Ranks, ...]) -> Ranks:
        return tuple(sorted({rank for ranks in sets for rank in ranks}))

    def position(self, mesh: int, rank: int, dims: tuple[str, ...]) -> tuple[int, ...]:
        return self.positions(mesh, (rank,), dims)[0]

    def positions(self, mesh: int, ranks: Ranks, dims: tuple[str, ...]) -> list[tuple[int, ...]]:
        return sorted(set(map(tuple, self._table(mesh, ranks, dims).tolist())))

    def along(self, mesh: int, ranks: Ranks, dims: Iterable[str], origin: int | None = None) -> Ranks:
        """Those of `ranks` that differ from `origin` (this rank by default) only along `dims`."""
        fixed = sorted(set(self.meshes[mesh].names) - set(dims))
        here = self._table(mesh, (self.rank if origin is None else origin,), fixed)
        return tuple(np.array(ranks)[(self._table(mesh, ranks, fixed) == here).all(axis=1)].tolist())

    def mesh_of(self, holders: Ranks, named: int | None) -> int | None:
        """The first mesh in which the holders differ from the world only along pp and ep."""
        for index, mesh in enumerate(self.meshes):
            complete = len(self.positions(index, holders, ("pp", "ep"))) * len(mesh.ranks)
            if named in (None, index) and complete == len(holders) * mesh.size("pp", "ep"):
                return index
        return None

    def spans_stages(self, mesh: int, holders: Ranks) -> bool:
        return len(self.positions(mesh, holders, ("pp",))) > 1

    def stage_of(self, mesh: int, holders: Ranks) -> Ranks:
        return self.along(mesh, holders, set(DIMS) - {"pp"})

    def sharing(
        self, mesh: int, holders: Ranks, split: tuple[str, ...], partial: bool, tied: bool, gathered: bool
    ) -> Sharing:
        data = set(DATA_DIMS) - set(split)
        across_stages = {"pp"} if tied else set()
        exchange_dims = data - {"dp_replicate"}
        sharded = self.sharded and not gathered and len(self.along(mesh, holders, exchange_dims)) > 1
        if not sharded:
            exchange_dims = set() if gathered else data  # a shard's gradient comes summed over its unit's ranks
        exchange = self.along(mesh, holders, exchange_dims)
        contributors = self.along(mesh, holders, data | across_stages | ({"tp"} if partial else set()))
        exchanges = {self.along(mesh, contributors, exchange_dims, origin) for origin in contributors}
        copies = self.along(mesh, holders, set(DIMS) - set(split))
        stage = self.stage_of(mesh, holders)
        is_expert = "ep" in split or len(self.positions(mesh, holders, ("ep",))) < self.meshes[mesh].size("ep")
        return Sharing(
            exchange=exchange,
            sharded=sharded,
            summed=tuple(sorted(ranks[exchange.index(self.rank)] for ranks in exchanges)),
            copies=copies,
            seeded=self.along(mesh, holders, data - {"ep"} | across_stages),
            stage=stage,
            counts=copies[0] in exchange,
            leads=min(set(copies) & set(stage)) in exchange,
            expert=is_expert or self.meshes[0].size("cp") > 1,
        )
