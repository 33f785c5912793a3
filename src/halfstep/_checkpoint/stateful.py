"""`state_dict` and `load_state_dict`: this rank's part, with no communication.

torch.distributed.checkpoint loads only the keys that a fresh optimizer's dict already has, but replaces a tuple
whole. So whatever may differ between a fresh and a trained optimizer is inside a tuple, and the element-wise state
that has to be resharded is there from the start, as zeros.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from .._kernels.reference import weight_of
from .._kernels.rules import MOMENTUM
from .._optim.kept import EMA, MASTER, NOTHING, Extent, Kept, share_of
from .._optim.own_format import check_own_state_dicts, has_own_format, load_own_state_dicts
from .._optim.state import is_elementwise
from .._plan.flat_buffer import Param
from .._plan.model import clean_name
from .._plan.plan import Plan
from .._store.buffer import Owned
from .._store.store import Store
from .._utils.private import is_dtensor, local_part
from .._utils.regions import Regions, Shape, ShardRegion
from .._utils.tensors import HALVES, copied
from .contents import state_key
from .format.index import FORMAT, Key, newer_format
from .groups import Group, describe_groups, match_groups, set_options
from .sharded import Sharded

# Options that torch added to its optimizers over the years, so that an older state dict lacks them.
_LATER_OPTIONS = {"maximize", "foreach", "capturable", "differentiable", "fused", "decoupled_weight_decay"}
_SECTIONS = {"model": "masters", EMA.section: "average", MASTER.section: "frozen_masters"}


@torch.no_grad()
def state_dict(store: Store) -> dict[str, Any]:
    """Copies, on the host."""
    run, loose = store.describe_run(), copied(store.loose_state(), "cpu")
    params = {param.role.name: param for param in store.plan.trained.values()}
    kept = store.kept_by_name()
    run["with_state"] = [*(params if store.counters.steps else ()), *(name for name in kept if kept[name].state)]
    result = frame(run, loose, copied(describe_groups(store.plan), "cpu"), params)
    expected: dict[int, dict[str, torch.dtype]] = {}  # by id of a group
    for name, param in params.items():
        result["masters"][name] = _offered(store.master(param), store.view(param))
        if store.emas:
            result.setdefault("average", {})[name] = _offered(store.average(param))
        if param.segments:
            result["state"][name] = _state_of(store, param, expected)
    for name, one in kept.items():
        for key, value in one.values.items():
            has_regions = isinstance(value, Regions)
            put(
                result,
                state_key(name, key),
                _offered_regions(value, one.gives) if has_regions else copied(value),
                has_regions,
            )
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


def frame(run: dict[str, Any], loose: dict[str, Any], groups: list[Group], trained: Iterable[str]) -> dict[str, Any]:
    """A state dict that still lacks the parameters' masters and state."""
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
        "state": {},
    }


def _state_of(store: Store, param: Param, expected: dict[int, dict[str, torch.dtype]]) -> dict[str, Any]:
    """Element-wise tensors, and under "rest" the keys of those that are in use and all other values."""
    holder = store.state(param)
    state = holder.read(param)
    owned = {key: value for key, value in state.items() if isinstance(value, Owned)}
    rest = copied({key: value for key, value in state.items() if key not in owned}, "cpu")
    if not holder.by_element:
        return {"rest": ((), rest | {key: _local_copy(value).values for key, value in owned.items()})}
    offered: dict[str, Any] = {"rest": (tuple(owned), rest)}
    if not state:
        if id(param.options) not in expected:
            expected[id(param.options)] = holder.expected(param.options)
        for key, dtype in expected[id(param.options)].items():
            owned[key] = Owned.of(param, torch.zeros(param.owned_size, dtype=dtype, device="cpu"))
    return offered | {key: _offered(value) for key, value in owned.items()}


def _offered(owned: Owned, weights: Tensor | None = None) -> Tensor:
    param = owned.param
    if param.flat.family.sharded:
        others = None if weights is None else ShardRegion(param.role.offset, weights.to("cpu", copy=True))
        return Sharded(owned.in_regions(param.segments).copied(), param.role.sharing.counts, others)
    local = _local_copy(owned)
    return (
        local.values
        if param.shape == param.role.shape
        else Sharded(Regions(param.role.shape, owned.dtype, [local]), True)
    )


def _offered_regions(in_regions: Regions, gives: bool) -> Tensor:
    if not in_regions.covers((0,) * len(in_regions.shape), in_regions.shape):
        return Sharded(in_regions.copied(), gives)
    in_regions.read_into(whole := in_regions.whole("cpu"))
    return whole.values


def _local_copy(owned: Owned) -> ShardRegion:
    """On a rank that updates all that it holds of the parameter."""
    local = ShardRegion(owned.param.role.offset, torch.empty(owned.param.shape, dtype=owned.dtype, device="cpu"))
    owned.in_regions(owned.param.segments).read_into(local)
    return local


@torch.inference_mode(False)
@torch.no_grad()
def load_state_dict(store: Store, given: Mapping[str, Any]) -> None:
    plan = store.plan
    if given["halfstep"][0] > FORMAT:
        raise newer_format("The state dict", given["halfstep"][0])
    _, run, loose = given["halfstep"]
    params = {param.role.name: param for param in plan.trained.values()}
    known = {*given["masters"], *(name for group in given["param_groups"] for name in group["params"])}
    if differing := sorted(params.keys() - known or given["masters"].keys() - plan.topology.tensors):
        raise ValueError(f"The state dict is of another model: only one of the two trains {differing[0]!r}.")
    check_own_state_dicts(plan, run.get("own_state", {}))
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
    masters = {param: given["masters"][name] for name, param in params.items() if name in given["masters"]}
    states, kept = {}, {}
    for name, param in params.items():
        if param in masters:
            _in_regions(name, param.role.shape, masters[param], _extents(param), (param.role.offset, param.shape))
        if param.segments:
            if param in masters and name not in given["state"]:
                raise _another_layout(name)
            states[param] = _saved_state(given, name, param.role.shape, _extents(param))
    frozen = {name: _frozen_part(plan, name, given["masters"][name]) for name in given["masters"].keys() & plan.frozen}
    for name, tensor in plan.frozen.items():
        role, share = plan.topology.roles[name], [share_of(plan, name)]
        if role.name in run.get("with_state", ()) and not (role.name in given["state"] or name in frozen):
            raise ValueError(
                f"{name!r} was saved with optimizer state, which torch.distributed.checkpoint does not read while it "
                "is frozen. Wrap it unfrozen and freeze it after the load, or use opt.save and opt.load."
            )
        if (state := _saved_state(given, role.name, role.shape, share)) or name in frozen:
            if name in frozen and tensor.dtype in HALVES:
                state[MASTER] = Regions(role.shape, torch.float32, [ShardRegion(role.offset, frozen[name])])
            kept[tensor] = Kept.of_frozen(plan, name, state)

    set_options(plan, options)
    for name, values in frozen.items():
        weight = local_part(plan.frozen[name])
        weight.copy_(weight_of(values.float(), weight.dtype) if weight.dtype in HALVES else values)
    store.kept = kept
    store.counters.restore(run)
    store.set_loose_state(loose)
    for param, master in masters.items():
        local = ShardRegion(param.role.offset, torch.empty_like(store.view(param), dtype=torch.float32))
        _in_regions(param.name, param.role.shape, master, []).read_into(local)
        store.masters[param.flat].assign(param, local.values)
    store.set_states(states)
    store.load_own_state(run)


def _saved_state(given: Mapping[str, Any], name: str, shape: Shape, extents: list[Extent]) -> dict[Any, Any]:
    """With the average, and a master that was kept beside a frozen weight."""
    state = given["state"].get(name, {"rest": ((), {})})
    keys, rest = state["rest"]
    if missing := [key for key in keys if key not in state]:
        raise ValueError(
            f"{name!r} was saved with the state {missing[0]!r}, which this optimizer did not ask the checkpoint "
            "for. Build it with the same options, or use opt.save and opt.load."
        )
    tensors = {key: state[key] for key in keys}
    for extra in (MASTER, EMA) if given["halfstep"][1].get("averaged") else (MASTER,):
        if name in (section := given.get(_SECTIONS[extra.section], ())):
            tensors[extra] = section[name]
    return rest | {key: _in_regions(name, shape, value, extents) for key, value in tensors.items()}


def _extents(param: Param) -> list[Extent]:
    return [place[1:] for run in param.segments for place in param.places(run)]


def _frozen_part(plan: Plan, name: str, master: Tensor) -> Tensor:
    """Of a weight that was trained when the state dict was made."""
    role, shape = plan.topology.roles[name], tuple(local_part(plan.frozen[name]).shape)
    part = ShardRegion(role.offset, torch.empty(shape, dtype=master.dtype, device="cpu"))
    _in_regions(name, role.shape, master, [], (role.offset, shape)).read_into(part)
    return part.values


def _in_regions(name: str, shape: Shape, value: Tensor, exact: list[Extent], *as_weights: Extent) -> Regions:
    """Check that `value` holds what this rank needs. Of masters, the weights will do in some regions."""
    if tuple(value.shape) != shape:
        raise ValueError(
            f"The state dict is of another model: it has shape {tuple(value.shape)} for {name!r}, not {shape}."
        )
    if not isinstance(value, Sharded):
        return Regions(shape, value.dtype, [ShardRegion((0,) * value.ndim, value)])
    own, in_regions = Regions(shape, value.dtype, value.regions), value.in_regions()
    if not (all(own.covers(*extent) for extent in exact) and all(in_regions.covers(*extent) for extent in as_weights)):
        raise _another_layout(name)
    return in_regions


def _another_layout(name: str) -> ValueError:
    return ValueError(
        f"The state dict lacks this rank's part of {name!r}: it comes from another rank or layout. Move state with "
        "opt.save and opt.load, or through torch.distributed.checkpoint."
    )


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
    states, frozen, names = {}, {}, {id(tensor): name for name, tensor in plan.frozen.items()}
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
                states[param] = {k: _stock_value(param, k, value, k in wanted, by_element) for k, value in own.items()}
            else:
                frozen[tensor] = _frozen_stock_state(plan, names[id(tensor)], state.get(key, {}))
        if foreign:
            name = type(optimizer).__name__
            raise ValueError(f"The state dict is of another optimizer class than {name}: it lacks {foreign[0]!r}.")

    set_options(plan, [group for group, _ in saved])
    loose = {}
    for optimizer, one in zip(plan.optimizers.stock, given):
        keys = {key for group in one["param_groups"] for key in group["params"]}
        loose[type(optimizer).__name__] = {key: value for key, value in one["state"].items() if key not in keys}
    store.set_loose_state(loose)
    for param, state in states.items():
        store.state(param).write(param, state if param.segments else {})
    for tensor, state in frozen.items():
        beside = store.kept.pop(tensor, NOTHING).without_state().values
        store.kept |= {tensor: Kept.of_frozen(plan, names[id(tensor)], state | beside)} if state or beside else {}
    for position, one in enumerate(given) if len(given) == len(plan.optimizers.stock) else ():
        if has_own_format(plan, position):
            load_own_state_dicts(plan, position, [one])
    store.counters.loaded_alone = True


def _frozen_stock_state(plan: Plan, name: str, state: Mapping[str, Any]) -> dict[str, Any]:
    """What comes for the whole of a split tensor is boxed."""
    shape = plan.topology.roles[name].shape
    is_whole = {key: is_elementwise(key, local_part(value), shape) for key, value in state.items()}
    return {
        key: _in_regions(name, shape, local_part(value).to_dense(), []) if is_whole[key] else value
        for key, value in state.items()
    }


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
