"""What a wrapper leaves with its stock optimizers, for them or for the next wrapper to go on with."""

import gc
from collections import UserDict, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._plan.flat_buffer import Param
from .._plan.validate import TAKEN
from .._store.counters import Counters
from .._utils.tensors import HALVES
from .kept import Kept

_IN_SHARDS = (
    "The halfstep.Optimizer around this optimizer is gone, and has left its state in shards on the ranks. Wrap it "
    "again to go on, or wrap it and call unwrap() for the whole state."
)


class Leftover:
    """It does not refer to the optimizer, so both are freed at once. Until then it keeps the wrapper's buffers."""

    def __init__(
        self,
        counters: Counters,
        rank: int,
        readers: Mapping[Param, Callable[[], dict[Any, Any]]],
        frozen: Mapping[Tensor, Kept],
    ) -> None:
        self.counters, self._rank, self._readers, self._frozen = counters, rank, readers, frozen
        self.state_in_groups = False  # it is yet to be given to the stock optimizer

    @cached_property
    def kept(self) -> dict[Tensor, Kept]:
        """Asking moves it to the host."""
        with torch.no_grad():
            kept = {p.tensor: Kept.of_trained(p, self._rank, read()) for p, read in self._readers.items()}
        kept, self._readers, self._frozen = kept | dict(self._frozen), {}, {}
        return kept


LEFTOVERS: "WeakKeyDictionary[Optimizer, Leftover]" = WeakKeyDictionary()


class LeftState(UserDict[Any, Any]):
    """A stock optimizer's `state`, which is filled when it is first used: most are dropped with their wrappers."""

    def __init__(self, optimizer: Optimizer, leftover: Leftover, in_shards: bool) -> None:
        self.rest, self._leftover, self._in_shards = optimizer.state, leftover, in_shards
        self._groups, leftover.state_in_groups = optimizer.param_groups, True
        self.hook = optimizer.register_step_pre_hook(_before_step)

    @property
    def data(self) -> dict[Any, Any]:  # type: ignore[override]
        leftover = self._leftover
        if leftover.state_in_groups:
            if self._in_shards and any(kept.state for kept in leftover.kept.values()):
                raise RuntimeError(_IN_SHARDS)
            leftover.counters.require_whole()
            for param, group in [(param, one) for one in self._groups for param in one["params"]]:
                if kept := leftover.kept.get(param):
                    if state := kept.as_stock_state(param, (0,) * param.ndim, group, param.device):
                        self.rest[param] = state
                    leftover.kept[param] = kept.without_state()
            leftover.state_in_groups = False
        return self.rest

    def __missing__(self, key: Any) -> Any:
        return self.data[key]

    def get(self, key: Any, default: Any = None) -> Any:
        return self.data.get(key, default)

    def __reduce__(self) -> tuple[Any, ...]:
        return defaultdict, (dict, dict(self.data))


def _before_step(optimizer: Optimizer, *_: Any) -> None:
    """On its own, an optimizer keeps a 16-bit parameter's state in that type."""
    if isinstance(optimizer.state, LeftState):
        optimizer.state = optimizer.state.data
        for param, state in optimizer.state.items():
            if isinstance(param, Tensor) and param.dtype in HALVES:
                wide = (k for k, v in state.items() if k != "step" and isinstance(v, Tensor) and v.is_floating_point())
                state.update({key: state[key].to(param.dtype) for key in wide})


def held_state(optimizer: Optimizer) -> dict[Any, Any]:
    """Its `state`, without what a wrapper has left for it."""
    return optimizer.state.rest if isinstance(optimizer.state, LeftState) else optimizer.state


def follow_parameters(optimizer: Optimizer, new: Mapping[Tensor, Tensor]) -> None:
    """Sharding, and undoing that, replace them."""
    if leftover := LEFTOVERS.get(optimizer):
        leftover.kept = {new.get(param, param): kept for param, kept in leftover.kept.items()}


@contextmanager
def claiming(given: Any) -> Iterator[list[Leftover]]:
    """Around a construction with these optimizers, whose `state` is meanwhile plain. A failure takes nothing."""
    stocks = [one for one in (given if isinstance(given, list | tuple) else [given]) if isinstance(one, Optimizer)]
    if any(getattr(optimizer, TAKEN, False) for optimizer in stocks):
        gc.collect()  # a wrapper that was dropped may linger in a cycle
    left = {one: LEFTOVERS[one] for one in stocks if one in LEFTOVERS}
    states: dict[Optimizer, Any] = {one: one.state for one in left if isinstance(one.state, LeftState)}
    for optimizer, leftover in left.items():
        kept = leftover.kept  # which frees the device's memory for the new wrapper
        if optimizer in states:
            optimizer.state = states[optimizer].rest
        elif leftover.state_in_groups:  # a load has replaced it
            grouped = (param for group in optimizer.param_groups for param in group["params"] if param in kept)
            kept.update({param: kept[param].without_state() for param in grouped})
    try:
        yield list(left.values())
    except BaseException:
        for optimizer, state in states.items():
            optimizer.state = state
        raise
    for optimizer in left:
        del LEFTOVERS[optimizer]
    for state in states.values():
        state.hook.remove()
