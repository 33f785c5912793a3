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
from .._store.buffer import Owned
from .._store.store import Store
from .._torch.boxes import Box, Boxed
from .._torch.tensors import copied
from .format.index import FORMAT, newer_format
from .groups import Group, describe_groups, match_groups, set_options
from .sharded import Sharded


@torch.no_grad()
def state_dict(store: Store) -> dict[str, Any]:
    """Copies, on the host."""
    run, loose = store.counters.describe(), copied(store.loose_state(), "cpu")
    params = {param.role.name: param for param in store.plan.trained.values()}
    result = frame(run, loose, copied(describe_groups(store.plan), "cpu"), params)
    expected: dict[int, dict[str, torch.dtype]] = {}  # by id of a group
    for name, param in params.items():
        result["masters"][name] = _offered(store.master(param), store.view(param))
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


@torch.no_grad()
def load_state_dict(store: Store, given: Mapping[str, Any]) -> None:
    plan = store.plan
    if given["halfstep"][0] > FORMAT:
        raise newer_format("The state dict", given["halfstep"][0])
    _, run, loose = given["halfstep"]
    params = {param.role.name: param for param in plan.trained.values()}
    if differing := sorted(params.keys() - given["masters"].keys() or given["masters"].keys() - plan.topology.trained):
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
    states = {}
    for name, param in params.items():
        _boxed(param, given["masters"][name], whole_part=True)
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

    set_options(plan, options)
    store.counters.restore(run)
    store.set_loose_state(loose)
    for name, param in params.items():
        local = Box(param.role.offset, torch.empty_like(store.view(param), dtype=torch.float32))
        _boxed(param, given["masters"][name]).read_into(local)
        store.masters[param.arena].assign(param, local.values)
        store.state(param).write(param, states.get(param, {}))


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
