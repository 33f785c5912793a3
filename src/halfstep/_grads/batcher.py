"""Gradients that autograd has handed over, until their bucket's are all there and can be taken together."""

from collections import Counter

import torch
from torch import Tensor

from .._plan.flat_buffer import FlatBuffer
from .._utils.private import graphs_reuse_memory
from .grad_buffer import BucketState, GradBuffer
from .losses import Losses
from .reducer import Reducer


class Batcher:
    """For one bucket of a flat buffer at a time, so that little memory waits. `GradHooks` fills it, by index."""

    def __init__(self, flat: FlatBuffer, buffer: GradBuffer, reducer: Reducer, losses: Losses) -> None:
        self._buffer, self._reducer, self._losses = buffer, reducer, losses
        self._flat = flat
        self._on_cpu = flat.specs.weights.place.type == "cpu"
        self.bucket: BucketState | None = None
        self.due = 0  # so many complete the bucket
        self.arrived: dict[int, Tensor | None] = {}
        # A CPU has no launches to save, and copies faster while a gradient is in its cache: straight to these.
        self.places: dict[int, Tensor] = {}
        self.placed: list[int] = []
        self._visits: Counter[BucketState] = Counter()  # in this backward

    def turn_to(self, state: BucketState) -> None:
        self.deliver()
        self.bucket, self.due = state, state.awaited if state.open else len(state.bucket.params)
        if self._flat.offloads_gradients and self._flat.is_alone:  # each leaves on its own, so none need wait
            self.due = 1
        unchanged = self._losses.gate is None and not torch.is_grad_enabled()
        self._visits[state] += 1
        # Backward turns back once where a layer lies in two buckets. Looking at every turn could take quadratic time.
        if self._on_cpu and unchanged and self._reducer.sends and self._visits[state] <= 2:
            self.places = self._buffer.free_destinations(state)

    def deliver(self) -> None:
        state, arrived, placed = self.bucket, self.arrived, self.placed
        self.bucket, self.arrived, self.places, self.placed = None, {}, {}, []
        if state is None or not arrived:
            return
        indices, params, first = list(arrived), state.bucket.params, state.bucket.indices.start
        values = {params[index - first]: grad for index, grad in arrived.items() if grad is not None}
        del arrived
        if values or placed:
            self._reducer.reopen()
        if placed:
            self._buffer.note_staged(placed)
        if values:
            self._buffer.add(self._losses.gated(values), self._reducer.sends, may_keep=not graphs_reuse_memory())
            values.clear()  # sending may wait
        self._reducer.arrive(indices)

    def empty(self) -> None:
        """At the end of a backward. What has not been delivered is dropped."""
        self.bucket, self.arrived, self.places, self.placed = None, {}, {}, []
        self._visits.clear()
        if self._flat.offloads_gradients:
            self._buffer.wait(self._flat)
