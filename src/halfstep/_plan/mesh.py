"""Reads the user's `mesh`, `placements` and DTensors into the plain records that planning takes."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from .._utils.private import is_dtensor
from .topology import DIMS, Mesh


class Placed(NamedTuple):
    mesh: int | None = None
    split: tuple[tuple[str, int], ...] = ()
    partial: bool = False


def read_meshes(given: Any, world: int) -> tuple[Mesh, ...]:
    if given is None:
        return (Mesh(("dp",), (world,), tuple(range(world))),)
    if isinstance(given, Mesh):  # read from a sharded model
        return (given,)
    meshes = list(given) if isinstance(given, list | tuple) else [given]
    if not meshes or not all(isinstance(mesh, DeviceMesh) for mesh in meshes):
        raise TypeError(f"mesh must be a DeviceMesh or a list of them, not {given!r}.")
    read = []
    for mesh in meshes:
        names = tuple(mesh.mesh_dim_names or ())
        if not names or not set(names) <= set(DIMS):
            raise ValueError(f"The mesh's dimensions are named {names or None}. Pass mesh_dim_names from {DIMS}.")
        ranks = tuple(mesh.mesh.flatten().tolist())
        if sorted(ranks) != list(range(world)):
            raise ValueError(
                f"The mesh {names} covers {len(ranks)} of the world's {world} ranks. "
                "Pass the whole mesh, not a slice of it."
            )
        read.append(Mesh(names, tuple(mesh.mesh.shape), ranks))
    if len({mesh.size("pp") for mesh in read}) > 1:
        raise ValueError("The meshes differ in 'pp'. Give every mesh in the list the same pipeline dimension.")
    return tuple(read)


def read_placements(given: Any, meshes: Sequence[Mesh]) -> dict[str, Placed]:
    if given is None:
        return {}
    if not isinstance(given, Mapping) or not all(
        isinstance(pattern, str) and isinstance(dims, Mapping) for pattern, dims in given.items()
    ):
        raise TypeError(f"placements must look like {{'*experts.*': {{'ep': Shard(0)}}}}, not {given!r}.")
    read = {}
    for pattern, dims in given.items():
        mesh = next((i for i, mesh in enumerate(meshes) if set(dims) <= set(mesh.names)), None)
        if mesh is None:
            raise ValueError(
                f"placements[{pattern!r}] names the dimensions {tuple(dims)}, which no given mesh has. "
                "Pass `mesh`, and use its dimensions' names."
            )
        ordered = {dim: dims[dim] for dim in meshes[mesh].names if dim in dims}
        read[pattern] = _placed(f"placements[{pattern!r}]", mesh, ordered)
    return read


def place(
    names: Sequence[str], tensor: Tensor, meshes: Sequence[Mesh], patterns: Mapping[str, Placed], rank: int
) -> tuple[Placed, list[str]]:
    """How a tensor lies, and the patterns that match it."""
    matched = [pattern for pattern in patterns if any(fnmatchcase(name, pattern) for name in names)]
    found = {patterns[pattern] for pattern in matched}
    if len(found) > 1:
        raise ValueError(f"The placements {matched} contradict each other for {names[0]!r}. Narrow them.")
    if is_dtensor(tensor):
        placed = _place_dtensor(names[0], tensor, meshes, rank)
        if found and next(iter(found)).split != placed.split:
            raise ValueError(
                f"{names[0]!r} is a DTensor, and placements[{matched[0]!r}] contradicts its own placements. "
                "Narrow the pattern to plain tensors."
            )
        return placed, matched
    placed = found.pop() if found else Placed()
    for _, axis in placed.split:
        if not -tensor.ndim <= axis < tensor.ndim:
            raise ValueError(
                f"placements[{matched[0]!r}] splits dimension {axis} of {names[0]!r}, which has "
                f"{tensor.ndim}. Narrow the pattern, or name another dimension."
            )
    return placed._replace(split=tuple((dim, axis % tensor.ndim) for dim, axis in placed.split)), matched


def tensor_parallel_dim(param: Any, meshes: Sequence[Mesh], rank: int) -> int | None:
    """Which dimension of a DTensor's own mesh is tp."""
    _, dims = _match_mesh("", param, meshes, rank)
    return dims.index("tp") if "tp" in dims else None


def is_partial_sum(placement: Any) -> bool:
    return type(placement).__name__ == "Partial" and placement.reduce_op == "sum"


def _placed(subject: str, mesh: int, dims: Mapping[str, Any]) -> Placed:
    from torch.distributed.tensor import Replicate, Shard

    split, partial = [], False
    for dim, placement in dims.items():
        if type(placement) is Shard and dim in ("tp", "ep"):
            split.append((dim, placement.dim))
        elif is_partial_sum(placement) and dim in ("tp", "ep"):
            partial |= dim == "tp"  # copies along ep are summed anyway
        elif type(placement) is not Replicate or dim == "pp":
            raise ValueError(
                f"{subject} has the unsupported placement {placement!r} along {dim!r}. Use Shard(d), "
                "Replicate() or Partial() along 'tp' or 'ep'; halfstep shards along data dimensions itself."
            )
    return Placed(mesh, tuple(split), partial)


def _place_dtensor(name: str, tensor: Any, meshes: Sequence[Mesh], rank: int) -> Placed:
    if any(placement.is_partial() for placement in tensor.placements):
        raise ValueError(f"{name!r} has the unsupported placement Partial. Redistribute it to Replicate().")
    mesh, dims = _match_mesh(name, tensor, meshes, rank)
    placed = _placed(repr(name), mesh, {dim: p for dim, p in zip(dims, tensor.placements) if dim})
    return placed._replace(partial="tp" in dims and "tp" not in dict(placed.split))


def _match_mesh(name: str, tensor: Any, meshes: Sequence[Mesh], rank: int) -> tuple[int, list[str | None]]:
    """The given mesh that a DTensor's own is a slice of, and its dimensions' names there."""
    own = tensor.device_mesh
    own_lines = _lines(own.mesh.numpy(), rank)
    own_names = own.mesh_dim_names or (None,) * own.ndim
    for index, mesh in enumerate(meshes):
        lines = dict(zip(mesh.names, _lines(np.reshape(mesh.ranks, mesh.shape), rank)))
        dims = [
            next((dim for dim in lines if lines[dim] == line and (called == dim or called not in DIMS)), None)
            for called, line in zip(own_names, own_lines)
        ]
        if all(dim or len(line) == 1 for dim, line in zip(dims, own_lines)):
            return index, [dim if len(line) > 1 else None for dim, line in zip(dims, own_lines)]
    raise ValueError(
        f"{name!r} is a DTensor on {own}, which is not a slice of a given mesh. Pass the whole mesh as `mesh`."
    )


def _lines(ranks: np.ndarray, rank: int) -> list[list[int]]:
    """The ranks along each dimension through `rank`."""
    found = np.argwhere(ranks == rank)
    if not len(found):
        return [[] for _ in ranks.shape]
    at = found[0].tolist()
    return [ranks[(*at[:dim], slice(None), *at[dim + 1 :])].tolist() for dim in range(ranks.ndim)]
