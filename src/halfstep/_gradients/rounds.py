"""Rounds: each sends buckets to their owners, in an order that all ranks share.

A bucket is sealed at a point that depends only on this rank's own backward, never on timing, so results
repeat. It then waits in the queue until those before it have left and the wire has room.
"""

from collections import deque
from collections.abc import Container, Iterable
from functools import partial

import numpy as np
from torch import Tensor

from .._plan.arena import Param
from .._store.store import Store
from .._torch.collectives import Scatter, waiting_for
from .._torch.private import phase
from .ledger import Ledger
from .outbox import Outbox
from .wire import PolledWire, Shipment, StreamWire


class Rounds:
    def __init__(self, store: Store, ledger: Ledger) -> None:
        plan, self._teams, self._ledger = store.plan, store.teams, ledger
        streamed = plan.nccl and any(arena.travels for arena in plan.arenas)
        self._wire = StreamWire(plan.device, store.pool.in_flight) if streamed else PolledWire(store.pool)
        self._in_flight = store.pool.in_flight
        self.outboxes = [Outbox(bucket, store, ledger) for arena in plan.arenas for bucket in arena.buckets]
        self.outbox_of = [outbox for outbox in self.outboxes for _ in outbox.bucket.params]  # by a parameter's index
        self.outboxes.sort(key=lambda outbox: -outbox.job_indices.min())
        self.number = 0  # of rounds begun in this step
        self.begun = 0  # ... and ever
        self.running = False  # the last of them takes gradients
        self.on_hold = False  # ... and may not leave yet
        self._queue: deque[Outbox] = deque()
        self._parcels: deque[Shipment] = deque()  # of the bucket that is leaving
        self.backlog: deque[list[tuple[Outbox, Tensor]]] = deque()  # rounds that were sealed and set aside
        self._sets_aside = False  # the queue goes there

    def unposted(self) -> list[Scatter]:
        """What this rank would still have to send of the last round."""
        scatters = [Scatter(parcel.team, parcel.bounds, parcel.data.dtype) for parcel in self._parcels]
        for outbox in () if self._sets_aside or self.on_hold else self._queue:
            family = outbox.bucket.arena.family
            team = self._teams[family.exchange]
            scatters += [Scatter(team, parcel.bounds, family.wire_dtype) for parcel in outbox.bucket.parcels]
        return scatters

    def holding(self, flags: np.ndarray) -> list[Outbox]:
        """The buckets with a parameter whose flag is set."""
        return [outbox for outbox in self.outboxes if flags[outbox.job_indices].any()]

    def reorder(self, arrival: np.ndarray) -> None:
        """Send next time in the order in which buckets became ready, unused ones last."""
        self.outboxes.sort(key=lambda outbox: (arrival[outbox.job_indices].max(), -outbox.job_indices.min()))

    def begin(self, outboxes: Iterable[Outbox]) -> None:
        self.number, self.begun = self.number + 1, self.begun + 1
        self.running, self._sets_aside = True, False
        for outbox in outboxes:
            if outbox.bucket.arena.travels:
                outbox.expect()
                self._queue.append(outbox)

    def set_aside(self) -> None:
        """The round that has just begun goes to the backlog."""
        self._sets_aside = True
        self.backlog.append([])

    def send_set_aside(self) -> None:
        """The oldest round of the backlog."""
        self._sets_aside = False
        for outbox, aside in self.backlog.popleft():
            outbox.take_up(aside)
            self._queue.append(outbox)
            self.pump(may_wait=True)

    def withdraw(self, params: Container[Param], everything: bool) -> int:
        """Take these out of the rounds of which nothing has left. Returns the number of the last other round."""
        self.seal_all()
        if self._sets_aside:
            self.pump(may_wait=False)
        left = self.number - len(self.backlog)
        if everything:
            self.number, self.backlog, self._sets_aside = left, deque(), False
        for outbox, aside in (entry for entries in self.backlog for entry in entries):
            outbox.blank(params, aside)
        return left

    def arrive(self, indices: list[int]) -> bool:
        """Note that autograd has finished with some of a bucket's gradients. Returns whether that sealed it."""
        outbox = self.outbox_of[indices[0]]
        if not ((news := self._ledger.arrive(indices)) and outbox.open):
            return False
        outbox.awaited -= news
        if outbox.awaited > 0:
            return False
        self._seal(outbox)
        return True

    def seal_all(self) -> None:
        """Take no more gradients into this round, without waiting for a peer."""
        self.running = False
        for outbox in self._queue:
            if outbox.open:
                self._seal(outbox)

    def pump(self, may_wait: bool) -> None:
        """Sum what has come in, and send what is ready."""
        with waiting_for("the other ranks' gradients"):
            self._wire.poll()
        # Each item is removed once it is done, so that a call that runs out of memory can be repeated.
        while not self.on_hold and (self._parcels or (self._queue and not self._queue[0].open)):
            if self._sets_aside:
                self.backlog[-1].append((self._queue[0], self._queue[0].set_aside()))
                self._queue.popleft()
                continue
            while may_wait and len(self._wire.flying) >= self._in_flight:
                self._wait_for_oldest()
            if len(self._wire.flying) >= self._wire.capacity:
                return
            if not self._parcels:
                self._unpack(self._queue[0])
                self._queue.popleft()
            with phase("halfstep.send"):
                self._wire.send(self._parcels[0])
            self._parcels.popleft()

    def end(self) -> None:
        """Send the rest of the round. Buckets are sealed one by one, so that a few buffers serve them all."""
        self.running = False
        self.pump(may_wait=True)
        while self._queue:
            self._seal(self._queue[0])
            self.pump(may_wait=True)

    def drain(self) -> None:
        self.end()
        while self._wire.flying:
            self._wait_for_oldest()

    def reset(self) -> None:
        self.number = 0
        for outbox in self.outboxes:
            outbox.received = outbox.measured = False

    def forget(self, order: list[Outbox]) -> None:
        """After a capture, however it ended: nothing was really sent."""
        self.outboxes, self.running = order, False
        for waiting in (self._queue, self._parcels, self._wire.flying):
            waiting.clear()
        for outbox in self.outboxes:
            outbox.forget()

    def _seal(self, outbox: Outbox) -> None:
        with phase("halfstep.pack"):
            outbox.seal(self.number)

    def _wait_for_oldest(self) -> None:
        with phase("halfstep.wait_for_gradients"), waiting_for("the other ranks' gradients"):
            self._wire.wait_for_oldest()

    def _unpack(self, outbox: Outbox) -> None:
        bucket, team = outbox.bucket, self._teams[outbox.bucket.arena.family.exchange]
        buffer, _, give_back = outbox.hand_over()
        for parcel in bucket.parcels:
            data = buffer[parcel.bounds[0] - bucket.start : parcel.bounds[-1] - bucket.start]
            add_up = partial(outbox.shared.receive, bucket, parcel, self.number - len(self.backlog), outbox.received)
            sent = give_back if parcel is bucket.parcels[-1] else lambda: None
            self._parcels.append(Shipment(team, parcel.bounds, data, add_up, outbox.shared.memory, sent))
        outbox.received = outbox.measured = True
