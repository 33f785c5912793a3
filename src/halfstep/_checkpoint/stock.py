"""Loading a stock optimizer's state dict, with no communication."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .._plan.arena import Param
from .._plan.model import clean_name
from .._plan.plan import Plan
from .._store.state import is_elementwise
from .._store.store import Store
from .._torch.boxes import Box, Boxed
from .._torch.private import is_dtensor, local_part
from .groups import set_options

# Options that torch added to its optimizers over the years, so that an older state dict lacks them.
_LATER_OPTIONS = {"maximize", "foreach", "capturable", "differentiable", "fused", "decoupled_weight_decay"}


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
    states = {}
    for live, optimizer, (group, state) in zip(plan.optimizers.groups, owners, saved):
        foreign = sorted(optimizer.defaults.keys() - group.keys() - _LATER_OPTIONS)
        if isinstance(optimizer, torch.optim.AdamW) and not group.get("decoupled_weight_decay", True):
            foreign.append("decoupled_weight_decay")
        expected = None
        for tensor, key in zip(live["params"], _in_order(plan, live, group)):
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


def _in_order(plan: Plan, live: dict[str, Any], group: Mapping[str, Any]) -> list[Any]:
    """The saved group's keys for the live group's parameters: by name if it has the model's names."""
    names = [clean_name(str(name)) for name in group.get("param_names", group["params"])]
    known = {name: id(named.tensor) for named in plan.tensors.values() for name in named.names}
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
