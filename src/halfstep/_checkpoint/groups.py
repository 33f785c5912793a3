"""Parameter groups, matched by their parameters' names."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._plan.plan import Plan
from .._utils.tensors import copied
from .format import values

# These say who is in a group and how this machine runs it, not what it computes.
_NOT_LOADED = ("params", "param_names", "foreach", "fused", "capturable", "differentiable", "moments")

Group = dict[str, Any]  # "class", "position" (of its optimizer, and in it), "params" (names) and "options"


def describe_groups(plan: Plan) -> list[Group]:
    """Options that are code, such as a function, are left to the script that builds the optimizer."""
    roles = plan.topology.roles
    names = {id(named.tensor): roles[name].name for name, named in plan.tensors.items() if name in roles}
    return [
        {
            "class": type(optimizer).__name__,
            "position": (position, number),
            "params": [names[id(param)] for param in group["params"] if id(param) in names],
            "options": {k: v for k, v in group.items() if k not in ("params", "param_names") and values.is_storable(v)},
        }
        for position, optimizer in enumerate(plan.optimizers.stock)
        for number, group in enumerate(optimizer.param_groups)
    ]


def match_groups(plan: Plan, saved: Sequence[Group], aliases: Mapping[str, str]) -> list[dict[str, Any]]:
    """The saved options for each of the live groups. Each pipeline stage saved its own part of a group."""
    by_name = {name: group for group in reversed(saved) for name in group["params"]}
    live = describe_groups(plan)
    matched: dict[int, Group] = {}
    taken = set()
    takers: dict[tuple[int, int], int] = {}
    for number, group in enumerate(live):
        names = [name for name in (aliases.get(name, name) for name in group["params"]) if name in by_name]
        if not names:
            continue
        found = matched[number] = by_name[names[0]]
        for other, name in {id(by_name[name]): (by_name[name], name) for name in names}.values():
            taken.add(tuple(other["position"]))
            if other["class"] != group["class"]:
                raise ValueError(
                    f"{name!r} was saved with {other['class']}, and is now given to {group['class']}. Build the same "
                    "optimizer class or, to take only the weights, load an export into the model."
                )
            if not _equal(other["options"], found["options"]):
                raise _regrouped(f"{names[0]!r} and {name!r} are in one parameter group, but were saved in two")
        # By identity: groups of different stages may share a position and options, and still be two.
        if (earlier := takers.setdefault((group["position"][0], id(found)), number)) != number:
            raise _regrouped(f"Parameter groups {earlier} and {number} were saved as one")

    # Groups that are empty on this rank have no names to go by: they take what is left, in order.
    left = {tuple(group["position"]): group for group in reversed(saved) if tuple(group["position"]) not in taken}
    unmatched = [number for number in range(len(live)) if number not in matched]
    positions = sorted(left) if len(left) == len(unmatched) else [live[number]["position"] for number in unmatched]
    for number, position in zip(unmatched, positions):
        if position in left and left[position]["class"] == live[number]["class"]:
            matched[number] = left[position]
    return [matched[number]["options"] if number in matched else {} for number in range(len(live))]


def set_options(plan: Plan, options: Sequence[Mapping[str, Any]]) -> None:
    """In place, as schedulers hold the groups and a tensor `lr` may be held by compiled code."""
    for group, saved in zip(plan.optimizers.groups, options):
        for key, value in saved.items():
            if key in _NOT_LOADED:
                continue
            own = group.get(key)
            if (
                isinstance(own, Tensor)
                and isinstance(value, Tensor | float)
                and own.shape == getattr(value, "shape", ())
            ):
                own.copy_(torch.as_tensor(value, dtype=own.dtype))
            else:
                group[key] = copied(value)


def _equal(one: Any, other: Any) -> bool:
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() ^ other.keys() <= {"moments"} and all(
            key in ("name", "moments") or _equal(one[key], other[key]) for key in one
        )
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(_equal, one, other))
    one, other = (value.tolist() if isinstance(value, Tensor) else value for value in (one, other))
    return one is other or bool(np.array_equal(one, other))


def _regrouped(what: str) -> ValueError:
    return ValueError(f"{what}. Build the groups as they were saved; to regroup, load, unwrap() and wrap again.")
