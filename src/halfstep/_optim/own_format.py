"""State that only an optimizer's own `state_dict` knows of, as Lookahead's slow weights and inner optimizer are."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.optim import Optimizer

from .._plan.optimizers import held_by, keeps_more_than_state
from .._plan.plan import Plan
from .._plan.validate import TAKEN
from .._utils.tensors import HALVES, copied


def has_own_format(plan: Plan, position: int) -> bool:
    if not plan.optimizers.sees_own_parameters(position):
        return False
    with _unguarded(optimizer := plan.optimizers.stock[position]):
        return keeps_more_than_state(optimizer)


def own_state_dicts(plan: Plan) -> dict[int, dict[str, Any]]:
    """By the optimizer's position: its state dict and its inner optimizers', on the host, and whose state they hold."""
    found = {}
    for position, optimizer in enumerate(plan.optimizers.stock):
        if has_own_format(plan, position):
            with _unguarded(optimizer):
                dicts = [one.state_dict() for one in (optimizer, *held_by(optimizer))]
            found[position] = {"names": _names(plan, optimizer), "dicts": copied(dicts, "cpu")}
    return found


def check_own_state_dicts(plan: Plan, saved: Mapping[int, dict[str, Any]]) -> None:
    for position, optimizer in enumerate(plan.optimizers.stock):
        if position in saved and saved[position]["names"] != _names(plan, optimizer):
            raise ValueError(
                f"{type(optimizer).__name__} has a state dict of its own, which knows parameters by their order. Give "
                "it the same parameters and groups, in the same order, as when it was saved."
            )


def load_own_state_dicts(plan: Plan, position: int, dicts: Sequence[Any]) -> None:
    """The caller hooks the parameters again. The groups stay the same objects, as schedulers and the plan hold them."""
    optimizer = plan.optimizers.stock[position]
    everyone, groups = [optimizer, *held_by(optimizer)], optimizer.param_groups
    with _unguarded(optimizer), ExitStack() as stack:
        for one in everyone:
            stack.callback(setattr, one, "param_groups", one.param_groups)
        for param in (param for group in groups for param in group["params"] if param.dtype in HALVES):
            stack.callback(setattr, param, "data", param.data)
            param.data = param.data.float()  # torch casts state to its parameter's type
        for one, state_dict in zip(everyone, dicts):
            one.load_state_dict(copied(state_dict))
        for group, loaded in zip(groups, optimizer.param_groups):
            group.update(loaded)


def widen_inner_state(optimizer: Optimizer) -> None:
    """Its step is given fp32 masters."""
    for state in (state for inner in held_by(optimizer) for state in inner.state.values() if isinstance(state, dict)):
        state.update({key: v.float() for key, v in state.items() if isinstance(v, torch.Tensor) and v.dtype in HALVES})


def _names(plan: Plan, optimizer: Optimizer) -> list[list[str]]:
    names = {id(named.tensor): name for name, named in plan.tensors.items()}
    return [[names[id(param)] for param in group["params"]] for group in optimizer.param_groups]


@contextmanager
def _unguarded(optimizer: Optimizer) -> Iterator[None]:
    setattr(optimizer, TAKEN, False)
    try:
        yield
    finally:
        setattr(optimizer, TAKEN, True)
