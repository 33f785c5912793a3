"""Stage 3: which modules FSDP2 gathers as one, and how their parameters are cut. Reads, and changes nothing."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from itertools import combinations
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._distributed.collectives import Ranks
from .._plan.model import Model, Named, Shard, clean_name
from .._plan.settings import DTYPE_NAMES, Settings
from .._plan.topology import DATA_DIMS, DIMS, Mesh
from .._plan.weight_types import Precision
from .._utils.private import is_dtensor, local_part, uncompiled, unwrapped
from . import fsdp2

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
_INSTEAD = {
    "CPUOffloadPolicy": "pass offload=True to halfstep",
    "dp_mesh_dims": "give fully_shard the data-parallel slice of the mesh",
    "replicate": "pass the plain model",
    "set_gradient_divide_factor": "pass weight= to opt.backward",
}


def sharded_units(model: Model) -> list[fsdp2.Unit]:
    """Those that `fully_shard` has been given, outermost first."""
    modules = (module for _, root in model.roots for module in root.modules() if fsdp2.is_sharded(module))
    units = (unit for module in modules for unit in fsdp2.units_of(module))
    return list({id(unit.weights[0].shard): unit for unit in units}.values())


def implied_arguments(arguments: dict[str, Any], world: int) -> dict[str, Any]:
    """A model that was given to `fully_shard` brings its stage and, if need be, its mesh."""
    if not (units := sharded_units(Model(arguments["model"], pipelined=False))):
        return arguments
    for unit in units:
        if option := unit.unusual():
            raise ValueError(
                f"The model was sharded with {option}, but halfstep keeps its shards and reduces its gradients itself. "
                f"Leave that out{f', and {_INSTEAD[option]}' if option in _INSTEAD else ''}."
            )
        unit.reshard()  # or the model would show other parameters than the optimizer has
    if arguments["zero_stage"] not in (None, 3) or arguments["shard_units"] is not None:
        name = "zero_stage" if arguments["shard_units"] is None else "shard_units"
        raise ValueError(f"The model was given to fully_shard, which is zero_stage=3 with its units. Leave {name} out.")
    return arguments | {"zero_stage": 3, "mesh": arguments["mesh"] or _mesh_of(units, world)}


def _mesh_of(units: Sequence[fsdp2.Unit], world: int) -> Mesh | None:
    meshes = ((unit, weight.shard.device_mesh) for unit in units for weight in unit.weights)
    unit, mesh = max(meshes, key=lambda pair: pair[1].ndim)
    names = (*("dp_replicate", "dp_shard")[-unit.mesh.ndim :], *(mesh.mesh_dim_names or ())[unit.mesh.ndim :])
    if mesh.ndim == 1 or mesh.size() != world or not set(names) <= set(DIMS):
        return None
    return Mesh(names, tuple(mesh.shape), tuple(mesh.mesh.flatten().tolist()))


def find_shards(model: Model, tensors: dict[str, Named], precision: Precision, settings: Settings, rank: int) -> None:
    """Note in `tensors` how each parameter is sharded, or is to be."""
    if settings.zero_stage != 3:
        return
    mesh = settings.meshes[0]
    if units := sharded_units(model):
        return _read_units(units, tensors, precision, settings, rank)
    chosen = _choose_units(model, settings.shard_units)
    dims = tuple(dim for dim in mesh.names if dim in DATA_DIMS and dim != "dp_replicate" and mesh.size(dim) > 1)
    if len(ranks := _along(mesh, rank, dims)) == 1:
        return
    if list(ranks) != sorted(ranks):
        raise ValueError(f"zero_stage=3 needs a mesh whose ranks ascend along {dims}, as init_device_mesh gives.")
    held: dict[nn.Module, list[Named]] = defaultdict(list)
    holders = _holders(model, chosen)
    for named in tensors.values():
        if id(named.tensor) in holders and _can_be_sharded(named.tensor):
            held[holders[id(named.tensor)]].append(named)
    for module, members in held.items():
        sizes = Counter[torch.dtype]()
        for named in members:
            sizes[precision.dtype_of(named.tensor)] += named.tensor.numel() * named.tensor.requires_grad
        dtype = max(sizes, key=sizes.__getitem__)  # FSDP2 trains one type in a unit
        for named in members:
            if precision.dtype_of(named.tensor) == dtype or not named.tensor.requires_grad:
                named.shard = Shard(module, dims, ranks, ranks.index(rank), 0, named.tensor, None, is_planned=True)


def _read_units(
    units: Sequence[fsdp2.Unit], tensors: dict[str, Named], precision: Precision, settings: Settings, rank: int
) -> None:
    mesh, by_id = settings.meshes[0], {id(named.tensor): named for named in tensors.values()}
    data = [dim for dim in mesh.names if dim in DATA_DIMS]
    lines = {_along(mesh, rank, dims): dims for count in range(len(data), -1, -1) for dims in combinations(data, count)}
    for unit in units:
        ranks = unit.ranks
        for weight in unit.weights:
            if (named := by_id.get(id(weight.shard))) is None:
                raise ValueError(
                    f"A parameter that fully_shard holds in {type(unwrapped(unit.module)).__name__} has been replaced "
                    "since, or is tied to one in another unit. Tie weights first, and keep their users in one unit."
                )
            if ranks not in lines:
                raise ValueError(
                    f"{named.names[0]!r} is sharded over ranks {ranks}, which are not data-parallel dimensions of the "
                    f"mesh {mesh.names}. Pass the whole mesh as `mesh`, with names from {DIMS}."
                )
            gathered = weight.as_gathered()
            named.shard = Shard(
                unit.module, lines[ranks], ranks, ranks.index(rank), weight.axis, gathered, unit.reduce_dtype, False
            )
        _check_policy(unit, precision, settings)
    # fully_shard gives each unit its own copy of a weight that they share, and the copies then drift apart.
    firsts: dict[Any, str] = {}
    for weight in (weight for unit in units for weight in unit.weights if weight.origin is not None):
        name = by_id[id(weight.shard)].names[0]
        if firsts.setdefault(weight.origin, name) != name:
            raise ValueError(
                f"{' and '.join(map(repr, sorted([firsts[weight.origin], name])))} were one parameter, which "
                "fully_shard has cut in two. Keep the users of a tied weight in one unit, such as the root."
            )


def _check_policy(unit: fsdp2.Unit, precision: Precision, settings: Settings) -> None:
    if unit.param_dtype not in (None, settings.precision):
        raise ValueError(
            f"fully_shard's policy computes in {unit.param_dtype}, and halfstep's precision is {settings.precision}. "
            "Give both the same type, or leave param_dtype out."
        )
    shards = {id(weight.shard) for weight in unit.weights}
    for module in precision.fp32_modules.values() if unit.param_dtype not in (None, torch.float32) else ():
        if any(id(param) in shards for param in module.parameters()):
            raise ValueError(
                f"A {type(module).__name__} is kept in fp32, but fully_shard's policy casts it to {unit.param_dtype}. "
                "Leave param_dtype out: halfstep keeps the other weights in that type itself."
            )


def _along(mesh: Mesh, rank: int, dims: Sequence[str]) -> Ranks:
    here = np.unravel_index(mesh.ranks.index(rank), mesh.shape)
    index = tuple(slice(None) if name in dims else at for name, at in zip(mesh.names, here))
    return tuple(np.reshape(mesh.ranks, mesh.shape)[index].flatten().tolist())


def _can_be_sharded(param: Tensor) -> bool:
    local = local_part(param)
    is_ordinary = type(param) is nn.Parameter or (is_dtensor(param) and type(local) is Tensor)
    return is_ordinary and param.layout == torch.strided and param.dtype in DTYPE_NAMES and min(param.shape or [0]) > 0


def _has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward or "forward" in vars(module)


def tops(module: nn.Module) -> Iterator[nn.Module]:
    """The module or, for a container without a forward, those within it."""
    if _has_forward(module) or not isinstance(module, _CONTAINERS):
        yield module
    else:
        yield from (top for child in module.children() for top in tops(child))


def _choose_units(model: Model, asked: Sequence[Any] | None) -> set[nn.Module]:
    """A block that is compiled or checkpointed is taken with its wrapper, so that FSDP2's hooks stay outside."""
    named = [
        (clean_name(name), module)
        for prefix, root in model.roots
        for name, module in root.named_modules(prefix=prefix, remove_duplicate=False)
    ]
    wrapped = {inner for _, module in named if unwrapped(module) is not module for inner in module.children()}
    named = [(name, module) for name, module in named if module not in wrapped]
    chosen = {top for _, root in model.roots for top in tops(root)}
    for wanted in asked or ():
        found = [
            module
            for name, module in named
            if (fnmatchcase(name, wanted) if isinstance(wanted, str) else isinstance(unwrapped(module), wanted))
        ]
        if not found:
            example = next((name for name, _ in named if name[-1:].isdigit()), named[-1][0])
            raise ValueError(
                f"shard_units has {wanted!r}, which matches no module. It takes classes, and fnmatch patterns that "
                f"match whole names such as {example!r}."
            )
        # A pattern such as "layers.*" also matches all that is within a layer.
        within = {inner for module in found for inner in module.modules() if inner is not module}
        chosen.update(top for module in found if module not in within for top in tops(module))
    if asked is not None:
        return chosen
    classes = {name for _, module in named for name in getattr(module, "_no_split_modules", None) or ()}
    blocks = [module for _, module in named if type(unwrapped(module)).__name__ in classes]
    return chosen.union(blocks or (block for _, root in model.roots for block in _repeated_blocks(root)))


def _repeated_blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost numbered modules of one class. Not experts, nor a list's plain layers: they may not be called."""
    named = uncompiled(module).named_children()
    children = {name: child for name, child in named if next(child.parameters(), None) is not None}
    counts = Counter(type(unwrapped(child)) for child in children.values())
    for name, child in children.items():
        inner = unwrapped(child)
        repeats = name.isdigit() and (counts[type(inner)] > 1 or len(children) == 1)
        is_called = _has_forward(inner) and (isinstance(module, nn.Sequential) or _has_children(inner))
        if repeats and is_called and not _holds_blocks(inner):
            yield child
        elif "expert" not in name:
            yield from _repeated_blocks(inner)


def _holds_blocks(module: nn.Module) -> bool:
    """As a ResNet's stage does."""
    return isinstance(module, nn.Sequential) and all(map(_has_children, module.children()))


def _has_children(module: nn.Module) -> bool:
    return next(module.children(), None) is not None


def _holders(model: Model, units: set[nn.Module]) -> dict[int, nn.Module]:
    """By a parameter's id, the innermost unit around all its users. FSDP2 must find it there, outside other units."""
    paths: dict[int, set[tuple[nn.Module, ...]]] = defaultdict(set)

    def visit(module: nn.Module, around: tuple[nn.Module, ...]) -> None:
        around += (module,) * (module in units)
        # No call would gather the own parameters of a root without a forward, such as a LightningModule may be.
        is_reached = any(map(_has_forward, (module, *around)))
        for param in module.parameters(recurse=False):
            paths[id(param)].add(around if is_reached else ())
        for child in module.children():
            visit(child, around)

    for _, root in model.roots:
        visit(root, ())
    shortest = {key: min(found, key=len) for key, found in paths.items()}
    holders = {
        key: path[-1]
        for key, path in shortest.items()
        if path and all(other[: len(path)] == path for other in paths[key])
    }
    # Units that hold nothing but a tied weight, such as an embedding and a head, give way to the one around them.
    tied = {path[-1] for key in paths.keys() - holders.keys() for path in paths[key] if len(path) > 1}
    empty = tied.difference(holders.values())
    return _holders(model, units - empty) if empty else holders
