"""The gradients that this rank holds in a window, kept in line with what the user does to `p.grad`."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from .._plan.arena import Param
from .._store.store import Store
from .capture import Placeholders, plain_gradient
from .inbox import Inbox
from .losses import Losses
from .outbox import Outbox
from .reduction import Reduction
from .schedule import Schedule
from .shards import USED_AS_A_SHARD


class Holdings:
    def __init__(self, store: Store, reduction: Reduction, schedule: Schedule, losses: Losses) -> None:
        self._params, self._require_unparked = store.plan.params, store.require_unparked
        self._reduction, self._rounds, self._schedule, self._losses = reduction, reduction.rounds, schedule, losses
        self.placeholders = Placeholders(self._params)
        self.inboxes = {arena: Inbox(arena, reduction, schedule, losses) for arena in store.plan.arenas}
        self.inside = False  # within the wrapper's own `backward`
        self.writes = 0  # of gradients, ever
        self._open()

    def _open(self) -> None:
        self.settled = False  # ranks have agreed on the gradient, and nothing has come since
        self.clip_factor: Tensor | None = None
        self.scale_called = False
        self.inside_scaled = False  # within a plain backward of a loss from `scale`
        self.admitted: int | None = None  # the plain backward whose gradients need no further check
        self.unfinished: set[int] = set()  # plain backwards that have given gradients

    def close(self) -> None:
        self.empty_inboxes()
        self._reduction.reset()
        self.placeholders.hide_all()
        self._losses.forget()
        self._schedule.begun = False
        self._open()

    # Adding

    def expect_more(self) -> None:
        """Before a backward's first gradient."""
        self._require_unparked()
        self.review()
        if self.clip_factor is not None:
            raise RuntimeError(
                "backward was called after clip_grad_norm in the same step. Clip after the last backward, "
                "or call step() or zero_grad() first."
            )

    def claim(self, param: Param) -> Outbox:
        """Before a write to the parameter's gradient, which the result takes."""
        if param.index in (inbox := self.inboxes[param.arena]).arrived:
            inbox.deliver()
        inbox.places.pop(param.index, None)
        self._reduction.reopen()
        self.settled, self.writes = False, self.writes + 1
        self.placeholders.show([param])
        return self._rounds.outbox_of[param.index]

    def add(self, param: Param, grad: Tensor, synced: bool, may_keep: bool = False) -> None:
        if param.shard:
            raise RuntimeError(USED_AS_A_SHARD.format(param.name))
        values = self._losses.gated({param: plain_gradient(grad, param)})
        self.claim(param).take(values, synced, may_keep)

    def deliver_all(self) -> None:
        for inbox in self.inboxes.values():
            inbox.deliver()
            inbox.empty()

    def empty_inboxes(self) -> None:
        for inbox in self.inboxes.values():
            inbox.empty()

    # Clearing and replacing

    def review(self) -> None:
        """Follow what the user did to `p.grad`: clearing discards, and an assigned tensor replaces."""
        self.deliver_all()
        cleared, assigned = self.placeholders.changes()
        if any(self.placeholders.shown[param.index] is not None for param, _ in assigned):
            self._losses.note_replaced_gradient()
        if cleared and len(cleared) == len(self.placeholders.visible()) and not (assigned or self.inside):
            self.discard()
        elif cleared:
            self._drop(cleared)
        for param, grad in assigned:
            if not self.inside:
                self._losses.note_plain_backward(scaled=self.scale_called)
            self.add(param, grad, synced=False)

    def discard(self) -> None:
        """Forget the whole window."""
        self.empty_inboxes()
        self._losses.forget()
        self.clip_factor, self.unfinished = None, set()
        self._reduction.agreement.clearings += 1
        shown = self.placeholders.shown
        self._drop([p for p in self._params if self._rounds.number or not (shown[p.index] is p.tensor.grad is None)])

    def clear_by(self, zero_grad: Callable[[], Any]) -> None:
        """Run the model's or a stock optimizer's `zero_grad`, which counts even if there is nothing to clear."""
        clearings = self._reduction.agreement.clearings
        # Other ranks may have sent gradients that this one never had. It must drop those too.
        with self.placeholders.probing(self._params if self._rounds.number else ()) as cleared:
            zero_grad()
        if cleared:
            self._drop(cleared)
        self.review()
        self._reduction.agreement.clearings = clearings + 1

    def _drop(self, params: list[Param]) -> None:
        self.settled, self.admitted = False, None
        self._reduction.discard(params)
        self.placeholders.hide(params)
        self._schedule.begun &= self._rounds.number > 0  # a round that was set aside may have gone too
