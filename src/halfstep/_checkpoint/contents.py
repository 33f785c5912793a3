"""What a rank holds, under logical names, and which of the ranks that hold something gives it."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from .._optim.kept import EMA
from .._plan.model import clean_name
from .._plan.plan import Plan
from .._store.store import Store
from .._utils.private import local_part
from .._utils.regions import Regions, Shape, ShardRegion, slabs
from .._utils.tensors import is_dense
from .format.index import Key
from .pieces import WEIGHTS, first_holders, piece_of

EXTRA_STATE = "extra state"


class Held(NamedTuple):
    """One item of the model's state dict."""

    kind: str  # "trained", "frozen", "buffer" or EXTRA_STATE
    item: Any  # the tensor, or the module that has the extra state
    names: Sequence[str]
    shape: Shape = ()  # of the whole tensor
    offset: Shape = ()
    giver: int | None = None  # None: the first rank that holds it


def model_contents(plan: Plan) -> dict[str, Held]:
    """As the model is now: buffers come, go and are replaced after wrapping."""
    contents, topology = {}, plan.topology
    wrapped_as = {id(named.tensor): name for name, named in plan.tensors.items() if named.is_parameter}
    for name, named in plan.model.tensors(plan.trained).items():
        if (kind := named.kind) == "unsaved buffer":
            continue
        held = Held(kind, named.tensor, named.names, tuple(named.tensor.shape), (0,) * named.tensor.ndim)
        # A parameter's name changes when a module around it is taken away, as by merging an adapter.
        first_name = wrapped_as.get(id(named.tensor), name)
        if role := topology.roles.get(first_name):
            if topology.tensors[role.name][0] == "trained" and kind != "trained":
                raise RuntimeError(f"{name!r} was replaced after wrapping. Replace parameters after opt.unwrap().")
            copies = role.sharing.copies  # they take turns with frozen weights, which may be most of the bytes
            held = held._replace(giver=copies[role.index % len(copies) if kind == "frozen" else 0])
            if not set(role.sharing.stage) <= set(copies):
                held = held._replace(shape=role.shape, offset=role.offset)
        contents[role.name if role and first_name == name else name] = held
    for prefix, module in plan.model.modules():
        if type(module).get_extra_state is not nn.Module.get_extra_state:
            name = f"{prefix}._extra_state".lstrip(".")
            contents[name] = Held(EXTRA_STATE, module, [name])
    return contents


def held_parameter(plan: Plan, name: str) -> Held:
    """As it was wrapped."""
    named, role = plan.tensors[name], plan.topology.roles[name]
    return Held(named.kind, named.tensor, named.names, role.shape, role.offset)


def state_dict_items(plan: Plan, clean_names: bool = True) -> Iterator[tuple[str, Any]]:
    """Through `state_dict` itself, as its hooks may rename, add and drop entries."""
    for (prefix, root), given in zip(plan.model.roots, plan.model.listed):
        for key, value in (root if clean_names else given).state_dict(keep_vars=True).items():
            name = f"{prefix}.{key}".lstrip(".")
            yield clean_name(name) if clean_names else name, value


def hooked_items(plan: Plan, contents: dict[str, Held], trainable_only: bool) -> dict[str, Any]:
    """What hooks add to the model's state dict. Those of a frozen layer belong with its weights."""
    names, items = {name for held in contents.values() for name in held.names}, {id(h.item) for h in contents.values()}
    layers = {name.rpartition(".")[0] for held in contents.values() if held.kind == "frozen" for name in held.names}
    frozen = tuple(f"{layer}." for layer in layers if layer and trainable_only)
    found = state_dict_items(plan)
    return {k: v for k, v in found if k not in names and id(v) not in items and not k.startswith(frozen)}


def load_hooked_items(plan: Plan, items: dict[str, Any]) -> None:
    for prefix, root in plan.model.roots if items else ():
        keys = {key: clean_name(f"{prefix}.{key}") for key in root.state_dict(keep_vars=True)}
        root.load_state_dict({key: items[name] for key, name in keys.items() if name in items}, strict=False)


def given_model(
    store: Store, contents: dict[str, Held], names_by_rank: Sequence[Iterable[str]], averaged: bool = False
) -> dict[Key, Any]:
    holders = first_holders(names_by_rank)
    return {
        ("model", name): _given_part(store, held, averaged)
        for name, held in contents.items()
        if held.kind == "trained" or store.plan.rank == (holders[name] if held.giver is None else held.giver)
    }


def _given_part(store: Store, held: Held, averaged: bool) -> Any:
    """This rank's regions of a tensor, or the whole of an item that regions cannot describe."""
    if held.kind == EXTRA_STATE:
        return held.item.get_extra_state()
    if param := store.plan.trained.get(id(held.item)):
        return piece_of(store, param, EMA if averaged else WEIGHTS).given()
    local = local_part(held.item).detach()
    if type(local) is not Tensor:
        raise TypeError(
            f"{held.names[0]!r} is a {type(local).__name__}, which could not be loaded without running code. "
            "If it is a frozen parameter, pass trainable_only=True."
        )
    return Regions(held.shape, local.dtype, slabs(ShardRegion(held.offset, local))) if is_dense(local) else local
