"""Whether a checkpoint could resume the state of an optimizer that halfstep does not know."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from .._distributed.together import together
from .._optim.own_format import own_state_dicts
from .._optim.state import is_elementwise
from .._plan.flat_buffer import Param
from .._plan.quantised import not_by_element, refuse_subclasses
from .._store.store import Store
from .._utils.tensors import checksum, leaves
from .format import values

Prints = dict[str, dict[str, Any]]  # by parameter and key, what must be equal on all owners


class StateCheck:
    """Looks after each step that is some parameter's first, so that a run does not find out at its end."""

    def __init__(self, store: Store) -> None:
        self._store, needed = store, bool(_with_unknown_state(store))
        if not store.plan.topology.same_names:  # another pipeline stage may have another optimizer
            needed = any(store.process_groups.host.gather_objects(needed))
        self._unseen = np.ones(len(store.plan.topology.trained), dtype=bool) if needed else None
        self._warned = False

    def after_step(self, used: np.ndarray, skipped: Callable[[], bool]) -> None:
        if self._unseen is None or not (self._unseen & used).any() or skipped():
            return
        prints = together(self._store.process_groups.host, lambda: state_prints(self._store))
        together(self._store.process_groups.host, lambda: refuse_differing(self._store, prints))
        self._unseen &= ~used
        self._warned = self._warned or _warn_about_objects(self._store)


def state_prints(store: Store) -> Prints:
    """Of the parameters whose update this rank shares with others, or repeats. Refuses tensor subclasses."""
    prints: Prints = {}
    besides = _tensors_besides(store)
    for param in _with_unknown_state(store):
        optimizer, state = _kept(store, param)
        refuse_subclasses(optimizer, param.name, state)
        if 0 < param.owned_size < math.prod(param.role.shape):
            prints[param.role.name] = {
                key: value.dtype if is_elementwise(key, value, (param.owned_size,)) else [*map(_print, leaves(value))]
                for key, value in state.items()
            }
        elif _is_repeated(param):
            state = state | besides.pop(param.flat.family.optimizer, {})
            prints[param.role.name] = {key: [*map(_print, leaves(value))] for key, value in state.items()}
    return prints


def refuse_differing(store: Store, prints_by_rank: list[Prints]) -> None:
    own = prints_by_rank[store.plan.rank]
    for param in (param for param in store.plan.params if param.role.name in own):
        mine = own[param.role.name]
        for prints in prints_by_rank:
            if (theirs := prints.get(param.role.name, mine)) != mine:
                key = next(key for key in mine | theirs if mine.get(key) != theirs.get(key))
                error = _shards_itself if _is_repeated(param) else not_by_element
                raise error(_kept(store, param)[0], param.name, key)


def _is_repeated(param: Param) -> bool:
    """Several ranks run its whole update, and a checkpoint takes the state for one and the same."""
    sharing = param.role.sharing
    return not sharing.sharded and len(sharing.copies) > 1 and param.owned_size == math.prod(param.role.shape)


def _shards_itself(optimizer: Any, name: str, key: str) -> ValueError:
    return ValueError(
        f"{type(optimizer).__name__}'s state {key!r} for {name!r} differs between ranks that all run its whole update, "
        "so a checkpoint could not resume it. If it shards or communicates by itself, pass its single-device form: "
        "halfstep averages the gradients. If it draws random numbers, give it the same seed on every rank."
    )


def _with_unknown_state(store: Store) -> list[Param]:
    """Torch's classes that are not element-wise are never given part of a parameter."""
    known = [type(optimizer).__module__.startswith("torch.optim.") for optimizer in store.plan.optimizers.stock]
    return [p for p in store.plan.params if p.flat in store.stock_states and not known[p.flat.family.optimizer]]


def _tensors_besides(store: Store) -> dict[int, dict[str, list[Tensor]]]:
    """By an optimizer's position, those that it keeps under no parameter. They are compared with its first one's."""
    if not store.plan.topology.independent:
        return {}
    own, found = own_state_dicts(store.plan), {}
    for position, optimizer in enumerate(store.plan.optimizers.stock):
        loose: dict[Any, Any] = {key: value for key, value in optimizer.state.items() if not isinstance(key, Tensor)}
        loose["state_dict()"] = own.get(position)
        found[position] = {key: [x for x in leaves(value) if isinstance(x, Tensor)] for key, value in loose.items()}
    return found


def _kept(store: Store, param: Param) -> tuple[Any, dict[str, Any]]:
    return store.plan.optimizers.stock[param.flat.family.optimizer], store.stock_states[param.flat].kept(param)


def _print(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return tuple(leaf.shape), leaf.dtype, checksum(leaf.detach())
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.tobytes()
    return repr(leaf) if isinstance(leaf, int | float | complex | str) else type(leaf).__name__


def _warn_about_objects(store: Store) -> bool:
    """Such state trains and unwraps, so a run that never saves may go on."""
    for param in _with_unknown_state(store):
        optimizer, state = _kept(store, param)
        for key, value in state.items():
            if not all(isinstance(leaf, Tensor) or values.is_storable(leaf) for leaf in leaves(value)):
                warnings.warn(
                    f"save() will refuse {type(optimizer).__name__}'s state {key!r} for {param.name!r}, which could "
                    "not be loaded without running code. To keep this run, save the weights that export() gives.",
                    stacklevel=1,
                )
                return True
    return False
