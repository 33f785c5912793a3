"""Gradients that autograd has handed over, until their bucket's are all there and can be taken together."""

from collections import Counter

import torch
from torch import Tensor

from .._plan.arena import Arena
from .._torch.private import graphs_reuse_memory
from .losses import Losses
from .outbox import Outbox
from .reduction import Reduction
from .schedule import Schedule


class Inbox:
    """For one bucket of an arena at a time, so that little memory waits. The intake's hook fills it, by index."""

    def __init__(self, arena: Arena, reduction: Reduction, schedule: Schedule, losses: Losses) -> None:
        self._reduction, self._schedule, self._losses = reduction, schedule, losses
        self._on_cpu = arena.forms.weights.place.type == "cpu"
        self.outbox: Outbox | None = None
        self.due = 0  # so many complete the bucket
        self.arrived: dict[int, Tensor | None] = {}
        # A CPU has no launches to save, and copies faster while a gradient is in its cache: straight to these.
        self.places: dict[int, Tensor] = {}
        self.placed: list[int] = []
        self._visits: Counter[Outbox] = Counter()  # in this backward

    def turn_to(self, outbox: Outbox) -> None:
        self.deliver()
        self.outbox, self.due = outbox, outbox.awaited if outbox.open else len(outbox.bucket.params)
        unchanged = self._losses.gate is None and not torch.is_grad_enabled()
        self._visits[outbox] += 1
        # Backward turns back once where a layer lies in two buckets. Looking at every turn could take quadratic time.
        if self._on_cpu and unchanged and self._schedule.sends and self._visits[outbox] <= 2:
            self.places = outbox.free_places()

    def deliver(self) -> None:
        outbox, arrived, placed = self.outbox, self.arrived, self.placed
        self.outbox, self.arrived, self.places, self.placed = None, {}, {}, []
        if outbox is None or not arrived:
            return
        indices, params, first = list(arrived), outbox.bucket.params, outbox.bucket.indices.start
        values = {params[index - first]: grad for index, grad in arrived.items() if grad is not None}
        del arrived
        if values or placed:
            self._reduction.reopen()
        if placed:
            self._reduction.ledger.stage(placed)
        if values:
            outbox.take(self._losses.gated(values), self._schedule.sends, may_keep=not graphs_reuse_memory())
            values.clear()  # sending may wait
        self._schedule.arrive(indices)

    def empty(self) -> None:
        """At the end of a backward. What has not been delivered is dropped."""
        self.outbox, self.arrived, self.places, self.placed = None, {}, {}, []
        self._visits.clear()
