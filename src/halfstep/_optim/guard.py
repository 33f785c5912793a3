"""Stops direct use of the stock optimizers, which once wrapped see neither their gradients nor their whole state."""

import operator
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NoReturn

from .._pickled import pickled_as
from .._plan.moments import PackedGroups
from .._plan.plan import Plan
from .._plan.validate import CLAIMED, TAKEN
from .._utils.patches import Undo
from .._utils.private import note_step, step_hooks
from .unfreezing import FrozenMembers

STATE_IS_ELSEWHERE = (
    "halfstep spreads the optimizer's state over the ranks. Read it with the wrapper's full_state(p), "
    "state_dict() or unwrap(), and reset it by loading a fresh optimizer's state dict. Give "
    "torch.distributed.checkpoint the wrapper itself, without get_state_dict."
)


@pickled_as("NoState")
class NoState(dict[Any, Any]):
    """An optimizer's `state` when the state is elsewhere. Trainers may iterate over it, to move it to a device."""

    def __missing__(self, key: Any) -> NoReturn:
        raise KeyError(STATE_IS_ELSEWHERE)

    def pop(self, key: Any, *default: Any) -> Any:
        return super().pop(key) if key in self else self.__missing__(key)

    def clear(self) -> NoReturn:
        raise RuntimeError(STATE_IS_ELSEWHERE)

    def __bool__(self) -> NoReturn:
        """If this were false, torch's `get_state_dict` would take a step to create state."""
        raise RuntimeError(STATE_IS_ELSEWHERE)


class Guard:
    def __init__(self, plan: Plan, undo: Undo) -> None:
        self._plan, self._lifted = plan, False
        self._members = [list(group["params"]) for group in plan.optimizers.groups]
        self.frozen = FrozenMembers(plan)
        self._packed = PackedGroups(plan)
        self._no_states: list[tuple[Any, NoState]] = []
        self._step_hooks: list[tuple[Any, int]] = []
        CLAIMED.update(plan.trained)
        undo.push(partial(CLAIMED.difference_update, plan.trained))
        for position, optimizer in enumerate(plan.optimizers.stock):
            undo.set(optimizer, TAKEN, True)
            if plan.optimizers.is_fused(position):
                self._no_states.append((optimizer, no_state := NoState(optimizer.state)))
                undo.push(partial(_give_state_back, optimizer, no_state))
                vars(optimizer)["state"] = no_state
            hooks = [
                optimizer.register_step_pre_hook(self._before_step),
                optimizer.register_state_dict_pre_hook(partial(_refuse, "state_dict"), prepend=True),
                optimizer.register_load_state_dict_pre_hook(partial(_refuse, "load_state_dict"), prepend=True),
            ]
            self._step_hooks.append((optimizer, hooks[0].id))
            for hook in hooks:
                undo.push(hook.remove)

    def check(self, wrapper_groups: list[dict[str, Any]]) -> None:
        """Refuse changes to the optimizers that the plan cannot follow."""
        for optimizer, no_state in self._no_states:
            if optimizer.state is not no_state:
                vars(optimizer)["state"] = no_state
                raise RuntimeError(f"The stock optimizer's `state` was replaced, to no effect. {STATE_IS_ELSEWHERE}")
        self._packed.check()
        self.frozen.refuse_thawed()
        groups = self._plan.optimizers.groups
        if not (_same(self._plan.optimizers.groups_now(), groups) and _same(wrapper_groups, groups)) or not all(
            _same(group["params"], members) for group, members in zip(groups, self._members)
        ):
            raise RuntimeError(
                "Parameter groups were added, replaced or given other parameters after wrapping. Add a group with the "
                "wrapper's add_param_group. Otherwise call opt.unwrap(), make the change, and wrap again; the state "
                "carries over."
            )

    @contextmanager
    def users_hooks(self) -> Iterator[None]:
        """Around the whole step, where they meet the model's own parameters and their edits are followed."""
        with ExitStack() as stack:
            for optimizer, own_hook in self._step_hooks:
                note_step(optimizer)
                stack.enter_context(step_hooks(optimizer, but=own_hook))
            yield

    @contextmanager
    def lifted(self) -> Iterator[None]:
        self._lifted = True
        try:
            yield
        finally:
            self._lifted = False

    def _before_step(self, optimizer: Any, *_: Any) -> None:
        if not self._lifted:
            _refuse("step", optimizer)


def _same(one: list, other: list) -> bool:
    return len(one) == len(other) and all(map(operator.is_, one, other))


def _give_state_back(optimizer: Any, no_state: NoState) -> None:
    optimizer.state = defaultdict(dict, no_state)


def _refuse(method: str, optimizer: Any, *_: Any) -> None:
    if getattr(optimizer, TAKEN):
        raise RuntimeError(f"This optimizer is wrapped. Call {method}() on the halfstep.Optimizer instead.")
