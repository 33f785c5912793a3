"""`unwrap`: weights and state as plain PyTorch has them."""

from typing import Any

import torch
from torch import Tensor

from .._plan.arena import Param
from .._store.buffer import Owned
from .._store.state import step_device
from .._store.store import Store
from .._torch.boxes import Boxed
from .._torch.collectives import together
from .._torch.private import like_parameter, local_part, point_at
from .._torch.tensors import HALVES, copied
from . import background

# The numbers that a later wrapper of the same optimizer continues from: the loss scale and the seed.
_RUN = "_halfstep_run"


class Plain:
    """Constructing it is collective, and changes nothing."""

    @torch.no_grad()
    def __init__(self, store: Store, keep_state: bool) -> None:
        self._store, params = store, store.plan.trained.values()
        own = {param: store.state(param).read(param) if keep_state else {} for param in params}

        def tell() -> dict[tuple[str, int], Any]:
            """The owner of a parameter's first element tells the others what state it has."""
            background.finish()
            return {
                _key(param): {
                    key: Boxed(param.role.shape, value.dtype, []) if isinstance(value, Owned) else copied(value, "cpu")
                    for key, value in own[param].items()
                }
                for param in params
                if param.arena.family.sharded and param.segments and param.segments[0].first == 0
            }

        told = {key: state for reply in together(store.teams.host, tell) for key, state in reply.items()}
        self._weights = {param: store.local(store.master(param)) for param in params}
        self._states = {param: self._state(param, own[param], told.get(_key(param), own[param])) for param in params}
        self._run = store.counters.describe()

    @torch.no_grad()
    def hand_over(self, widen_frozen: bool) -> None:
        """Once the wrapper's hooks are gone."""
        store, plan = self._store, self._store.plan
        for param in plan.params:
            store.state(param).write(param, {})
            point_at(param.tensor, self._weights[param])
            if self._states[param]:
                plan.optimizers.optimizer_of(param.tensor).state[param.tensor] = self._states[param]
        for tensor in plan.frozen.values():
            given = plan.precision.given_dtypes[id(tensor)]
            if tensor.dtype in HALVES or given in HALVES:
                dtype = given if given in HALVES and not widen_frozen else torch.float32
                point_at(tensor, local_part(tensor).detach().to(dtype))
        for optimizer in plan.optimizers.stock:
            vars(optimizer)[_RUN] = self._run

    def _state(self, param: Param, own: dict[str, Any], told: dict[str, Any]) -> dict[str, Any]:
        store, state = self._store, {}
        for key, value in told.items():
            if isinstance(value, Owned | Boxed):
                owned = own.get(key) or Owned.of(param, torch.empty(0, dtype=value.dtype))
                state[key] = like_parameter(param.tensor, store.local(owned))
            elif key == "step" and isinstance(value, Tensor):
                state[key] = value.to(step_device(param), store.state(param).step_dtype or value.dtype)
            else:
                state[key] = own[key] if key in own else copied(value, store.plan.device)
        return state


def _key(param: Param) -> tuple[str, int]:
    return param.role.name, param.arena.family.exchange[0]


def carry_on(store: Store) -> None:
    for optimizer in store.plan.optimizers.stock:
        if run := vars(optimizer).pop(_RUN, None):
            store.counters.restore(run)
