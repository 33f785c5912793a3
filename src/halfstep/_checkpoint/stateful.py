"""`state_dict` and `load_state_dict`: this rank's part, with no communication.

torch.distributed.checkpoint loads only the keys that a fresh optimizer's dict already has, but replaces a tuple
whole. So whatever may differ between a fresh and a trained optimizer is inside a tuple, and the element-wise state
that has to be resharded is there from the start, as zeros.
"""

from collections import OrderedDict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from .._kernels.rules import MOMENTUM
from .._optim.kept import EMA, MASTER, Extra, holds_ema
from .._optim.own_format import has_own_format, load_own_state_dicts
from .._optim.state import is_elementwise
from .._plan.flat_buffer import Param
from .._plan.model import clean_name
from .._store.buffer import Owned
from .._store.store import Store
from .._utils.private import is_dtensor, local_part
from .._utils.regions import Regions, ShardRegion
from .._utils.tensors import copied
from .contents import Held, held_parameter
from .format.index import FORMAT, Key, newer_format
from .groups import Group, describe_groups, match_groups
from .incoming import KEEPS_WEIGHTS, Incoming, another_layout
from .pieces import WEIGHTS, Piece, describe_run, pieces
from .sharded import Sharded

# Options that torch added to its optimizers over the years, so that an older state dict lacks them.
_LATER_OPTIONS = {"maximize", "foreach", "capturable", "differentiable", "fused", "decoupled_weight_decay"}
_SECTIONS = {WEIGHTS.section: "masters", EMA.section: "average", MASTER.section: "frozen_masters"}


@torch.no_grad()
def state_dict(store: Store) -> dict[str, Any]:
    """Copies, on the host."""
    plan, run = store.plan, describe_run(store) | {KEEPS_WEIGHTS: True}
    params = {param.role.name: param for param in plan.trained.values()}
    updated = {name: param for name, param in params.items() if param.segments}
    kept = store.kept_by_name()
    run["with_state"] = [*(params if store.counters.steps else ()), *(name for name in kept if kept[name].state)]
    result: Any = OrderedDict(frame(run, copied(describe_groups(plan), "cpu"), params, updated))
    result.handed_out = result["halfstep"]
    for piece in pieces(store):
        if not piece.param or isinstance(piece.key, Extra) or piece.name in updated:
            put(result, piece.address, *_offered(store, piece))
    _add_zeros(store, {param: result["state"][name] for name, param in updated.items()})
    return result


def put(state_dict: dict[str, Any], key: Key, value: Any, is_elementwise: bool) -> None:
    """What a checkpoint has under this key. Other values than element-wise ones go inside the tuple "rest"."""
    if key[0] != "optimizer":
        state_dict.setdefault(_SECTIONS[key[0]], {})[key[1]] = value
        return
    state = state_dict["state"].setdefault(key[2], {"rest": ((), {})})
    by_element, rest = state["rest"]
    if is_elementwise:
        state[key[3]], state["rest"] = value, ((*by_element, key[3]), rest)
    else:
        rest[key[3]] = value


def frame(run: dict[str, Any], groups: list[Group], trained: Iterable[str], updated: Iterable[str]) -> dict[str, Any]:
    """A state dict that still lacks the parameters' masters and state."""
    loose = copied(run.pop("loose_state"), "cpu")
    group_of = {name: (group | {"params": [name]},) for group in groups for name in group["params"]}
    return {
        "halfstep": (FORMAT, run, loose),
        "param_groups": tuple(
            group["options"] | {"params": group["params"], "_origin": (group["class"], group["position"])}
            for group in groups
        ),
        # A checkpoint keeps only one pipeline stage's "param_groups".
        "group_of": {name: group_of[name] for name in trained},
        "masters": {},
        "state": {name: {"rest": ((), {})} for name in updated},
    }


def _offered(store: Store, piece: Piece) -> tuple[Any, bool]:
    """A copy of its value, and whether that can be resharded."""
    value = piece.value
    if isinstance(value, Regions):
        if not value.covers((0,) * len(value.shape), value.shape):
            return Sharded(value.copied(), piece.gives), True
        value.read_into(whole := value.whole("cpu"))
        return whole.values, True
    if not isinstance(value, Owned):
        return copied(value, "cpu"), False
    if not (isinstance(piece.key, Extra) or store.state(value.param).by_element):
        return _local_copy(value).values, False
    return _offered_owned(value, store.view(value.param) if piece.key == WEIGHTS else None), True


def _offered_owned(owned: Owned, weights: Tensor | None = None) -> Tensor:
    param = owned.param
    if param.flat.family.sharded:
        others = None if weights is None else ShardRegion(param.role.offset, weights.to("cpu", copy=True))
        return Sharded(owned.in_regions(param.segments).copied(), param.role.sharing.counts, others)
    local = _local_copy(owned)
    if param.shape == param.role.shape:
        return local.values
    return Sharded(Regions(param.role.shape, owned.dtype, [local]), True)


def _add_zeros(store: Store, states: Mapping[Param, dict[str, Any]]) -> None:
    """For the element-wise state that parameters without any will get."""
    expected: dict[int, dict[str, torch.dtype]] = {}  # by id of a group
    for param, state in states.items():
        if store.state(param).by_element and not any(state["rest"]):
            if id(param.options) not in expected:
                expected[id(param.options)] = store.state(param).expected(param.options)
            for key, dtype in expected[id(param.options)].items():
                state[key] = _offered_owned(Owned.of(param, torch.zeros(param.owned_size, dtype=dtype, device="cpu")))


def _local_copy(owned: Owned) -> ShardRegion:
    """On a rank that updates all that it holds of the parameter."""
    local = ShardRegion(owned.param.role.offset, torch.empty(owned.param.shape, dtype=owned.dtype, device="cpu"))
    owned.in_regions(owned.param.segments).read_into(local)
    return local


@torch.inference_mode(False)
@torch.no_grad()
def load_state_dict(store: Store, given: Mapping[str, Any]) -> bool:
    """Returns whether it set the weights."""
    plan = store.plan
    if given["halfstep"][0] > FORMAT:
        raise newer_format("The state dict", given["halfstep"][0])
    _, run, loose = given["halfstep"]
    params = {param.role.name: param for param in plan.trained.values()}
    known = {*given["masters"], *(name for group in given["param_groups"] for name in group["params"])}
    if differing := sorted(params.keys() - known or given["masters"].keys() - plan.topology.tensors):
        raise ValueError(f"The state dict is of another model: only one of the two trains {differing[0]!r}.")
    if getattr(given, "handed_out", given["halfstep"]) is not given["halfstep"]:
        run = run | {KEEPS_WEIGHTS: False}  # torch.distributed.checkpoint has filled it, perhaps with no model beside
    incoming = Incoming(store, "The state dict", run, alone=True)
    groups = [
        {
            "class": group["_origin"][0],
            "position": group["_origin"][1],
            "params": group["params"],
            "options": {key: value for key, value in group.items() if key not in ("params", "_origin")},
        }
        for group in given["param_groups"]
    ]
    options = match_groups(plan, groups + [group for (group,) in given["group_of"].values()], {})
    for name in [*(param.name for param in params.values()), *plan.frozen]:
        held, saved_name = held_parameter(plan, name), plan.topology.roles[name].name
        master, param = given["masters"].get(saved_name), params.get(saved_name)
        if master is not None:
            others = master.weights if isinstance(master, Sharded) else None
            incoming.add_weights(held, _in_regions(master, torch.float32), others)
        if param and not param.segments:
            continue
        if saved_name not in given["state"]:
            if param and master is not None:
                raise another_layout(saved_name)
            if not param and master is None and saved_name in run.get("with_state", ()):
                raise ValueError(
                    f"{name!r} was saved with optimizer state, which torch.distributed.checkpoint does not read while "
                    "it is frozen. Wrap it unfrozen and freeze it after the load, or use opt.save and opt.load."
                )
        incoming.add_state(held, _saved_state(given, saved_name), was_trained=master is not None)
    incoming.write(options, loose)
    return not run.get(KEEPS_WEIGHTS)


def _saved_state(given: Mapping[str, Any], name: str) -> dict[Any, Any]:
    """With the average, and a master that was kept beside a frozen weight."""
    state = given["state"].get(name, {"rest": ((), {})})
    keys, rest = state["rest"]
    if missing := [key for key in keys if key not in state]:
        raise ValueError(
            f"{name!r} was saved with the state {missing[0]!r}, which this optimizer did not ask the checkpoint "
            "for. Build it with the same options, or use opt.save and opt.load."
        )
    tensors = {key: state[key] for key in keys}
    for extra in (MASTER, EMA) if holds_ema(given["halfstep"][1]) else (MASTER,):
        if name in (section := given.get(_SECTIONS[extra.section], ())):
            tensors[extra] = section[name]
    return rest | {key: _in_regions(value, value.dtype) for key, value in tensors.items()}


def _in_regions(value: Tensor, dtype: torch.dtype) -> Regions:
    regions = value.regions if isinstance(value, Sharded) else [ShardRegion((0,) * value.ndim, value)]
    return Regions(tuple(value.shape), dtype, regions)


@torch.inference_mode(False)
@torch.no_grad()
def load_stock_state_dict(store: Store, given: Any) -> None:
    """One stock optimizer's state dict, or one for each. Masters and the loss scale stay as they are."""
    plan, given = store.plan, list(given) if isinstance(given, list | tuple) else [given]
    if len(given) == len(plan.optimizers.stock) == 1 and has_own_format(plan, 0):
        store.counters.loaded_alone = True
        return load_own_state_dicts(plan, 0, given)
    if not all(isinstance(one, Mapping) and {"state", "param_groups"} <= one.keys() for one in given):
        raise ValueError("That is not an optimizer's state dict: it needs the keys 'state' and 'param_groups'.")
    saved = [(group, one["state"]) for one in given for group in one["param_groups"]]
    sizes = [[len(group["params"]) for group in groups] for groups in ([g for g, _ in saved], plan.optimizers.groups)]
    if sizes[0] != sizes[1]:
        raise ValueError(
            f"The state dict has groups of {sizes[0]} parameters, and this optimizer of {sizes[1]}. Build the same "
            "groups; for several optimizers, pass a list of their state dicts."
        )
    owners = [optimizer for optimizer in plan.optimizers.stock for _ in optimizer.param_groups]
    known = {name: id(named.tensor) for named in plan.tensors.values() for name in named.names}
    frozen = {id(tensor): name for name, tensor in plan.frozen.items()}
    incoming = Incoming(store, "The state dict", None, alone=True)
    for live, optimizer, (group, state) in zip(plan.optimizers.groups, owners, saved):
        foreign = sorted(optimizer.defaults.keys() - group.keys() - _LATER_OPTIONS)
        if isinstance(optimizer, torch.optim.AdamW) and not group.get("decoupled_weight_decay", True):
            foreign.append("decoupled_weight_decay")
        expected = None
        for tensor, key in zip(live["params"], _in_order(known, live, group)):
            if param := plan.trained.get(id(tensor)):
                own = {k: value for k, value in state.get(key, {}).items() if value is not None or k != MOMENTUM}
                by_element = store.state(param).by_element
                if own and by_element and expected is None:
                    expected = store.state(param).expected(live | group)
                wanted = expected if own and expected else {}
                foreign += sorted(wanted.keys() - own.keys())
                own = {k: _stock_value(param, k, value, k in wanted, by_element) for k, value in own.items()}
                incoming.add_state(held_parameter(plan, param.name), own)
            else:
                held = held_parameter(plan, frozen[id(tensor)])
                incoming.add_state(held, {k: _boxed_if_whole(held, k, v) for k, v in state.get(key, {}).items()})
        if foreign:
            name = type(optimizer).__name__
            raise ValueError(f"The state dict is of another optimizer class than {name}: it lacks {foreign[0]!r}.")

    loose = {}
    for optimizer, one in zip(plan.optimizers.stock, given):
        keys = {key for group in one["param_groups"] for key in group["params"]}
        loose[type(optimizer).__name__] = {key: value for key, value in one["state"].items() if key not in keys}
    incoming.write([group for group, _ in saved], loose)
    for position, one in enumerate(given) if len(given) == len(plan.optimizers.stock) else ():
        if has_own_format(plan, position):
            load_own_state_dicts(plan, position, [one])
    store.counters.loaded_alone = True


def _boxed_if_whole(held: Held, key: str, value: Any) -> Any:
    """A frozen parameter's state may come for the whole of a split tensor."""
    local = local_part(value)
    return _in_regions(local.to_dense(), local.dtype) if is_elementwise(key, local, held.shape) else value


def _in_order(known: Mapping[str, int], live: dict[str, Any], group: Mapping[str, Any]) -> list[Any]:
    """The saved group's keys for the live group's parameters: by name if it has the model's names."""
    names = [clean_name(str(name)) for name in group.get("param_names", group["params"])]
    if not all(name in known for name in names):
        return list(group["params"])
    keys = {known[name]: key for name, key in zip(names, group["params"])}
    if keys.keys() != set(map(id, live["params"])):
        raise ValueError(f"The state dict's group with {names[0]!r} has other parameters here. Build the same groups.")
    return [keys[id(tensor)] for tensor in live["params"]]


def _stock_value(param: Param, key: str, value: Any, elementwise: bool, by_element: bool) -> Any:
    """State comes for the whole tensor, or for this rank's part of a split one."""
    local = local_part(value)
    for shape, offset in ((param.shape, param.role.offset), (param.role.shape, (0,) * len(param.shape))):
        if is_elementwise(key, local, shape):
            return Regions(param.role.shape, local.dtype, [ShardRegion(offset, local.to_dense())])
    whole_only = by_element or key == MOMENTUM or is_dtensor(value)
    if isinstance(local, Tensor) and (elementwise or (whole_only and local.numel() > 1)):
        raise ValueError(
            f"The state dict is of another model: {key!r} has shape {tuple(local.shape)} for {param.name!r}, "
            f"not {param.shape}."
        )
    return local
