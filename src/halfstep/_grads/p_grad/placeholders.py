"""What each trained parameter shows in `p.grad`, and what the user has done to that."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from functools import cache
from itertools import compress
from operator import attrgetter, is_
from sys import getrefcount
from typing import Any

import torch
from torch import Tensor

from ..._plan.flat_buffer import Param
from ..._utils.private import is_dtensor, local_part
from .placeholder import CALLED_FROM_PYTHON, Detached, Placeholder, Source

# What `p.grad` stands for. Backward's hook sets one for each parameter, so these are plain numbers.
NONE, HELD, ZEROS, CONSUMED = range(4)
# What the user has done to it, short of assigning.
ZEROED, VIEWED = 1, 2

GONE = (
    "This gradient is gone: step() consumes gradients. Read opt.last_step.grad_norm or opt.grad_norms() after the "
    "step, or clone p.grad before it. To begin a new one by hand, call zero_grad() first."
)
_CONSUMING = bytes([NONE, CONSUMED, ZEROS, CONSUMED]).ljust(256)
_grad_of, _cell_of = attrgetter("grad"), attrgetter("cell")


class _Live(Source):
    """Passes uses on to the wrapper's `Access`, which a placeholder must not keep alive."""

    def __init__(self, placeholders: "Placeholders", param: Param) -> None:
        super().__init__(GONE)
        self._placeholders, self._index = weakref.ref(placeholders), param.index
        self._states, self._touched = placeholders.states, placeholders.touched

    def _call(self, method: str, *args: Any) -> Any:
        placeholders = self._placeholders()
        access = placeholders and placeholders.access
        return getattr(access, method)(placeholders.params[self._index], *args) if placeholders and access else None

    def is_readable(self) -> bool:
        return bool(self._call("is_readable"))

    def is_held(self) -> bool:
        return self._states[self._index] == HELD and self._touched[self._index] != ZEROED

    def values(self, writes: bool, outlives: bool) -> AbstractContextManager[Tensor]:
        return self._call("values", writes, outlives) or self.refuse()

    def zero(self) -> None:
        self._call("zero")
        self._touched[self._index] = ZEROED

    def accumulate(self, gradient: Tensor) -> bool:
        """A cast that was undone unseen leaves an accumulator without a hook. Its gradient counts as assigned."""
        if CALLED_FROM_PYTHON.get() or not (placeholders := self._placeholders()):
            return False
        param = placeholders.params[self._index]
        if self.is_held():
            raise RuntimeError(
                f"{param.name!r} was given another type through .data while it had a gradient, and halfstep cannot "
                "add to that one. Call zero_grad(), and do that between steps or cast with model.to()."
            )
        if self._states[self._index] != HELD:
            placeholders.hide([param])
        param.tensor.grad = gradient.clone()
        return True

    def norm(self, order: float) -> Tensor | None:
        return self._call("norm", order)

    def scale(self, factor: Tensor) -> bool:
        return bool(self._call("scale", factor))

    def clamp(self, low: float | None, high: float | None) -> bool:
        return bool(self._call("clamp", low, high))


class Placeholders:
    """All lists are by a parameter's index."""

    def __init__(self, params: Sequence[Param]) -> None:
        self.params, self._tensors = params, [param.tensor for param in params]
        self.access: Any = None
        self.states, self.touched = bytearray(len(params)), bytearray(len(params))
        self.own = [Placeholder(param.tensor, _Live(self, param)) for param in params]
        self.shown: list[Placeholder | None] = [None] * len(params)  # what p.grad is unless the user changed it
        self.has_seen_zeros = False
        self._usual = _usual_references()

    def having(self, state: int) -> list[Param]:
        return list(compress(self.params, map(state.__eq__, self.states))) if state in self.states else []

    def show(self, params: Iterable[Param], state: int = HELD) -> None:
        for param in params:
            self.states[param.index] = state
            if self.shown[param.index] is None:
                param.tensor.grad = self.shown[param.index] = self.own[param.index]

    def hide(self, params: Iterable[Param]) -> None:
        for param in params:
            param.tensor.grad = self.shown[param.index] = None
            self.states[param.index] = self.touched[param.index] = NONE

    def consume(self) -> None:
        self.states[:], self.touched[:] = self.states.translate(_CONSUMING), bytes(len(self.touched))

    def zero_all(self) -> None:
        """As `zero_grad(set_to_none=False)`."""
        for param in self.params:
            if param.tensor.grad is not None:
                param.tensor.grad = self.shown[param.index] = self.own[param.index]
                self.own[param.index].source.zero()

    def let_go(self, params: Iterable[Param], copy_of: Callable[[Param], Tensor | None]) -> None:
        """Their gradients are to be discarded. One that the user has kept gets its values, if it can."""
        for param in (param for param in params if self.states[param.index] == HELD):
            index = param.index
            if self.touched[index] == ZEROED and param.tensor.grad is self.shown[index]:
                self.states[index], self.touched[index], self.has_seen_zeros = ZEROS, 0, True
                continue
            param.tensor.grad = self.shown[index] = None
            if _references([self.own[index]]) > self._usual[0]:
                self._retire(param, Detached(GONE, local_part(param.tensor), copy_of(param)))
            self.hide([param])

    def retire_kept(self) -> None:
        """Before a step's first gradient, which a `p.grad` that the user has kept must not come to show."""
        hidden, shown = self._usual
        usual = (shown - 1) * len(self.own) - (shown - hidden) * self.states.count(NONE)  # less the list of one
        if _references(self.own) != usual:
            for param in (*self.having(NONE), *self.having(CONSUMED)):
                if _references([self.own[param.index]]) > (hidden if self.states[param.index] == NONE else shown):
                    self.hide([param])
                    self._retire(param, Source(GONE))

    def release(self, leaves_them: bool) -> None:
        """Those that are left in `p.grad` raise, where None would read as a gradient of nothing."""
        self.access = None
        for param, state in zip(self.params, self.states):
            if not isinstance(param.tensor.grad, Placeholder):
                continue
            if not leaves_them or is_dtensor(param.tensor):
                param.tensor.grad = None
                continue
            self.own[param.index].cell[0] = Detached(GONE, param.tensor)
            if state == ZEROS or self.touched[param.index] == ZEROED:
                param.tensor.grad = torch.zeros_like(param.tensor)

    def restore(self, states: bytes) -> None:
        for param, now, wanted in zip(self.params, self.states, states) if states != self.states else ():
            if now != wanted:
                self.hide([param]) if wanted == NONE else self.show([param], wanted)

    def renew(self) -> None:
        """After the parameters were cast or moved and came back, perhaps with their placeholders."""
        for param, old in zip(self.params, self.own):
            grad = param.tensor.grad
            self.own[param.index] = new = Placeholder(param.tensor, old.source)
            new.cell = old.cell
            if self.shown[param.index] is not None:
                self.shown[param.index] = new
                if isinstance(grad, Placeholder) and grad.source is new.source:
                    param.tensor.grad = new

    def has_changed(self, param: Param) -> bool:
        return param.tensor.grad is not self.shown[param.index] or bool(self.touched[param.index])

    def changes(self) -> tuple[list[Param], list[tuple[Param, Tensor]]]:
        """The held gradients that were cleared or replaced, and the tensors that were assigned to `p.grad`.

        Where no gradient is held, this follows the change itself.
        """
        if all(map(is_, map(_grad_of, self._tensors), self.shown)) and ZEROED not in self.touched:
            return [], []  # as it often is, and found without running Python for each parameter
        cleared, assigned = [], []
        for index, (grad, shown) in enumerate(zip(map(_grad_of, self._tensors), self.shown)):
            if grad is shown and self.touched[index] != ZEROED:
                continue
            if grad is not None and grad is not shown:
                assigned.append((self.params[index], grad))
            if self.states[index] == HELD:
                cleared.append(self.params[index])
            elif grad is shown is not None:
                self.states[index], self.touched[index], self.has_seen_zeros = ZEROS, 0, True
            else:
                self.shown[index], self.states[index], self.touched[index] = None, NONE, 0
        return cleared, assigned

    def _retire(self, param: Param, source: Source) -> None:
        old = self.own[param.index]
        self.own[param.index], old.cell[0] = Placeholder(old, old.source), source


def _references(placeholders: list[Placeholder]) -> int:
    """Their aliases' too."""
    return sum(map(getrefcount, placeholders)) + sum(map(getrefcount, map(_cell_of, placeholders)))


@cache
def _usual_references() -> tuple[int, int]:
    """To one that is hidden, and to one that is shown, if the user has none. That differs between versions of torch."""
    with torch.inference_mode(False):
        leaf = torch.ones((), device="cpu")
        own = [Placeholder(leaf, Source())]
        hidden, shown = _references([own[0]]), [own[0]]
        leaf.grad = shown[0]
        return hidden, _references([own[0]])
