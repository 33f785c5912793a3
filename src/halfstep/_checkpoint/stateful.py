"""`state_dict` and `load_state_dict`: this rank's part, with no communication.

torch.distributed.checkpoint loads only the keys that a fresh optimizer's dict already has, but replaces a tuple
whole. So whatever may differ between a fresh and a trained optimizer is inside a tuple, and the element-wise state
that has to be resharded is there from the start, as zeros.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from .._plan.arena import Param
from .._plan.model import clean_name
from .._plan.plan import Plan
from .._store.buffer import Owned
from .._store.state import is_elementwise
from .._store.store import Store
from .._torch.boxes import Box, Boxed
from .._torch.private import is_dtensor, local_part
from .._torch.tensors import copied
from .format.index import FORMAT, newer_format
from .groups import Group, describe_groups, match_groups, set_options
from .sharded import Sharded

# Options that torch added to its optimizers over the years, so that an older state dict lacks them.
_LATER_OPTIONS = {"maximize", "foreach", "capturable", "differentiable", "fused", "decoupled_weight_decay"}


@torch.no_grad()
def state_dict(store: Store) -> dict[str, Any]:
    """Copies, on the host."""
    run, loose = store.counters.describe(), copied(store.loose_state(), "cpu")
    params = {param.role.name: param for param in store.plan.trained.values()}
    result = frame(run, loose, copied(describe_groups(store.plan), "cpu"), params)
    expected: dict[int, dict[str, torch.dtype]] = {}  # by id of a group
    for name, param in params.items():
        result["masters"][name] = _offered(store.master(param), store.view(param))
        if store.averages:
            result.setdefault("average", {})[name] = _offered(store.average(param))
        if param.segments:
            result["state"][name] = _state_of(store, param, expected)
    return result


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
    if param.arena.family.sharded:
        others = None if weights is None else Box(param.role.offset, weights.to("cpu", copy=True))
        return Sharded(owned.boxed(param.segments).copied(), param.role.sharing.counts, others)
    local = _local_copy(owned)
    return (
        local.values
        if param.shape == param.role.shape
        else Sharded(Boxed(param.role.shape, owned.dtype, [local]), True)
    )


def _local_copy(owned: Owned) -> Box:
    """On a rank that updates all that it holds of the parameter."""
    local = Box(owned.param.role.offset, torch.empty(owned.param.shape, dtype=owned.dtype, device="cpu"))
    owned.boxed(owned.param.segments).read_into(local)
    return local


@torch.inference_mode(False)
@torch.no_grad()
def load_state_dict(store: Store, given: Mapping[str, Any]) -> None:
    plan = store.plan
    if given["halfstep"][0] > FORMAT:
        raise newer_format("The state dict", given["halfstep"][0])
    _, run, loose = given["halfstep"]
    params = {param.role.name: param for param in plan.trained.values()}
    if differing := sorted(params.keys() - given["masters"].keys() or given["masters"].keys() - plan.topology.tensors):
        raise ValueError(f"The state dict is of another model: only one of the two trains {differing[0]!r}.")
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
    states, averages = {}, {}
    for name, param in params.items():
        _boxed(param, given["masters"][name], whole_part=True)
        if store.averages:
            averages[param] = _boxed(param, given.get("average", given["masters"])[name])
        if not param.segments:
            continue
        if name not in given["state"]:
            raise _another_layout(name)
        keys, rest = given["state"][name]["rest"]
        if missing := [key for key in keys if key not in given["state"][name]]:
            raise ValueError(
                f"{name!r} was saved with the state {missing[0]!r}, which this optimizer did not ask the checkpoint "
                "for. Build it with the same options, or use opt.save and opt.load."
            )
        states[param] = rest | {key: _boxed(param, given["state"][name][key]) for key in keys}
    frozen = {name: _frozen_part(plan, name, given["masters"][name]) for name in given["masters"].keys() & plan.frozen}

    set_options(plan, options)
    store.left_out = set(frozen)
    for name, values in frozen.items():
        local_part(plan.frozen[name]).copy_(values)
    store.counters.restore(run)
    store.set_loose_state(loose)
    for name, param in params.items():
        local = Box(param.role.offset, torch.empty_like(store.view(param), dtype=torch.float32))
        _boxed(param, given["masters"][name]).read_into(local)
        store.masters[param.arena].assign(param, local.values)
        store.state(param).write(param, states.get(param, {}))
        if param in averages:
            store.averages[param.arena].write(param, averages[param])


def _frozen_part(plan: Plan, name: str, master: Tensor) -> Tensor:
    """Of a weight that was trained when the state dict was made. Its state is left out, as `load` leaves it."""
    role, shape = plan.topology.roles[name], tuple(local_part(plan.frozen[name]).shape)
    whole = tuple(master.shape)
    boxed = (
        master.boxed() if isinstance(master, Sharded) else Boxed(whole, master.dtype, [Box((0,) * len(whole), master)])
    )
    if whole != role.shape:
        raise ValueError(f"The state dict is of another model: it has shape {whole} for {name!r}, not {role.shape}.")
    if not boxed.covers(role.offset, shape):
        raise _another_layout(name)
    boxed.read_into(part := Box(role.offset, torch.empty(shape, dtype=master.dtype, device="cpu")))
    return part.values


def _boxed(param: Param, value: Tensor, whole_part: bool = False) -> Boxed:
    """Check that `value` holds what this rank needs: the elements that it updates, or all that it has."""
    if tuple(value.shape) != param.role.shape:
        raise ValueError(
            f"The state dict is of another model: it has shape {tuple(value.shape)} for {param.name!r}, not "
            f"{param.role.shape}."
        )
    if not isinstance(value, Sharded):
        return Boxed(param.role.shape, value.dtype, [Box((0,) * value.ndim, value)])
    needed = [place[1:] for run in param.segments for place in param.places(run)]
    exact, boxed = Boxed(param.role.shape, value.dtype, value.boxes), value.boxed()
    if not all(exact.covers(*place) for place in needed) or (
        whole_part and not boxed.covers(param.role.offset, param.shape)
    ):
        raise _another_layout(param.name)
    return boxed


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
    states = {}
    for live, optimizer, (group, state) in zip(plan.optimizers.groups, owners, saved):
        foreign = sorted(optimizer.defaults.keys() - group.keys() - _LATER_OPTIONS)
        if isinstance(optimizer, torch.optim.AdamW) and not group.get("decoupled_weight_decay", True):
            foreign.append("decoupled_weight_decay")
        expected = None
        for tensor, key in zip(live["params"], _in_order(known, live, group)):
            if param := plan.trained.get(id(tensor)):
                own = {
                    k: value for k, value in state.get(key, {}).items() if value is not None or k != "momentum_buffer"
                }
                by_element = store.state(param).by_element
                if own and by_element and expected is None:
                    expected = store.state(param).expected(live | group)
                wanted = expected if own and expected else {}
                foreign += sorted(wanted.keys() - own.keys())
                states[param] = {k: _stock_value(param, k, value, k in wanted, by_element) for k, value in own.items()}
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
    store.counters.loaded_alone = True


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
            return Boxed(param.role.shape, local.dtype, [Box(offset, local.to_dense())])
    whole_only = by_element or key == "momentum_buffer" or is_dtensor(value)
    if isinstance(local, Tensor) and (elementwise or (whole_only and local.numel() > 1)):
        raise ValueError(
            f"The state dict is of another model: {key!r} has shape {tuple(local.shape)} for {param.name!r}, "
            f"not {param.shape}."
        )
    return local
