"""Optimizer state of parameters that were frozen when wrapped. It stays in the stock optimizer, under the parameter."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .._plan.plan import Plan
from .._store.state import is_elementwise
from .._torch.boxes import Box, Boxed, slabs
from .._torch.private import like_parameter, local_part
from .._torch.tensors import copied, is_dense
from .contents import Held
from .format.index import Key


def may_have_state(plan: Plan, held: Held) -> bool:
    return held.kind == "frozen" and id(held.item) in plan.optimizers.places


def given_frozen_state(plan: Plan, contents: Mapping[str, Held]) -> dict[Key, Any]:
    """Under the same keys as a trained parameter's, so that it may be loaded unfrozen."""
    given: dict[Key, Any] = {}
    for name, held in contents.items():
        if not may_have_state(plan, held) or held.giver != plan.rank:
            continue
        for key, value in _states(plan, held).get(held.item, {}).items():
            local = local_part(value)
            if is_elementwise(key, local, tuple(local_part(held.item).shape)) and is_dense(local):
                boxes = slabs(Box(held.offset, local.detach()))
                given["optimizer", "state", name, key] = Boxed(held.shape, local.dtype, boxes)
            elif not any(held.offset):
                given["optimizer", "state", name, key] = local
    return given


def set_frozen_state(plan: Plan, held: Held, saved: Mapping[str, Any]) -> None:
    states, local = _states(plan, held), local_part(held.item)
    options = plan.optimizers.group_at(plan.optimizers.places[id(held.item)])
    counts_on_host = not (options.get("capturable") or options.get("fused"))
    if held.item in states:
        del states[held.item]
    for key, value in saved.items():
        if isinstance(value, Boxed):
            value.read_into(part := Box(held.offset, torch.empty_like(local, dtype=value.dtype)))
            own = like_parameter(held.item, part.values)
        else:
            own = copied(value, "cpu" if key == "step" and counts_on_host else local.device)
        states.setdefault(held.item, {})[key] = own


def _states(plan: Plan, held: Held) -> dict[Tensor, Any]:
    return plan.optimizers.stock[plan.optimizers.places[id(held.item)][0]].state
