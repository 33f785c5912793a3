"""`Reducer`: sends gradients to their owners in rounds, on a schedule that needs no word from the other ranks.

A round sends buckets in an order that all ranks share. At stages 0 and 1 a rank sends one in its first synced backward
or, if it has none, in the step, and a hook never waits for a peer. At stage 2 it sends one in every backward. What
comes too late for those goes in one more, which the step's message decides.
"""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import numpy as np
from torch import Tensor

from .._distributed.collectives import waiting_for
from .._distributed.message import NEVER, Column, Message, Row
from .._distributed.process_groups import Scatter
from .._plan.flat_buffer import Param
from .._store.store import Store
from .._utils.private import phase
from .grad_buffer import BucketState, GradBuffer
from .wire import PolledWire, StreamWire, Transfer
from .zeros import ZeroSender


class Reducer:
    def __init__(self, store: Store, buffer: GradBuffer) -> None:
        plan, self._store, self._buffer = store.plan, store, buffer
        streamed = plan.nccl and any(flat.travels for flat in plan.flats)
        self._wire = StreamWire(plan.device, store.pool.in_flight) if streamed else PolledWire(store.pool)
        # At stage 3, the little that FSDP2 does not hold waits for the step's message.
        self._is_scheduled = len(plan.hosts) > 1 and not plan.gathers
        self._every_backward = self._is_scheduled and plan.optimizers.stage == 2
        self._overlaps, self._independent = plan.topology.overlaps_backward, plan.topology.independent
        mesh = plan.settings.meshes[0]
        self._stages = np.array([mesh.position(rank, "pp") for rank in range(len(plan.hosts))])
        self.order = sorted(buffer.buckets, key=lambda state: -state.job_indices.min())
        self.synced = True  # False within no_sync
        self.rounds_ever = self._rounds_last_step = 0
        self._queue: deque[BucketState] = deque()
        self._chunks: deque[Transfer] = deque()  # of the bucket that is leaving
        self._zeros = ZeroSender(self._wire, store.pool)
        self._forget()

    def _forget(self) -> None:
        self.rounds = 0  # begun in this step
        self.running = False  # the last of them takes gradients
        self._in_backward = self._has_failed = False  # of a backward that has begun a round
        self._discards: dict[int | None, int] = {}  # by index in the job, or None for all: the last round discarded
        self._to_erase: set[Param] = set()
        self._emptied_after = 0  # the round after which everything was last discarded
        self._completed_after = 0  # the round after which `_complete` last ran
        self._copies_summed = self._edited = False

    # The schedule

    @property
    def sends(self) -> bool:
        return self.synced or self._every_backward

    def begin_backward(self, is_plain: bool) -> bool:
        """Returns whether that began a round. A plain one is seen only by ranks to which it gives gradients."""
        if self._every_backward and (self._has_failed or not is_plain):
            self.send_rest()
        self._has_failed = False
        due = (self._overlaps or not is_plain) if self._every_backward else self.synced and not self.rounds
        if begins := self._is_scheduled and due and not self.running:
            self._begin(self.order)
            self._in_backward = True
        return begins

    def arrive(self, indices: list[int]) -> None:
        """Autograd has finished with these of a bucket's gradients."""
        if self._is_scheduled and self.sends and self._buffer.arrive(indices):
            self._buffer.seal(self._buffer.bucket_of[indices[0]])
            if self._overlaps:
                self._pump(may_wait=self._every_backward)

    def end_backward(self) -> None:
        if self._every_backward:
            self.send_rest()
        self._in_backward = False

    def end_failed_backward(self, interrupted: bool) -> None:
        """At stage 2 the other ranks' backward cannot end without this one's round."""
        self._has_failed, self._in_backward = self._in_backward, False
        if self._every_backward and self._independent and not interrupted:
            self.send_rest()

    def skip(self, for_all_backwards: bool) -> None:
        """Send what this rank owes for one backward, or for as many as the last step had. This allocates nothing."""
        self.void()
        has_begun = self._has_failed or self._in_backward
        owed = int(not has_begun if self._every_backward else self._is_scheduled and not self.rounds)
        if for_all_backwards and self._every_backward:
            owed = max(owed, self._rounds_last_step - self.rounds)
        for _ in range(owed):
            self._begin(self.order)
        self.running = self._has_failed = self._in_backward = False
        self._pump(may_wait=self._every_backward and not for_all_backwards)

    def void(self) -> None:
        """The step will be skipped, so all that has yet to leave is zeros, and nothing more is summed."""
        self._buffer.is_void, self._zeros.owed = True, deque(self.unposted())
        while self._chunks:
            self._chunks.pop().sent()
        while self._queue:
            self._buffer.drop_send_buffer(self._queue.pop())

    def begin_owed_round(self) -> None:
        if self._is_scheduled and not (self._every_backward or self.rounds):
            self._begin(self.order)

    def count_round(self) -> None:
        """One that this rank's peers send at the same point, by other means."""
        self._begin(())
        self.running = False

    # With the message

    def counts(self) -> dict[Column, int]:
        discards = sorted((-1 if index is None else index, last) for index, last in self._discards.items())
        return {Column.ROUNDS: self.rounds, Column.DISCARDS: hash(tuple(discards)) | 1 if discards else 0}

    def catch_up(self, message: Message) -> bool:
        """Finish every round that a peer has begun. Returns whether the ranks' counts agree."""
        rounds, discards = message.columns[[Column.ROUNDS, Column.DISCARDS]]
        most = rounds[self._stages == self._stages[self._store.plan.rank]].max()
        while self._is_scheduled and self.rounds < most:
            self._begin(self.order)
            self.send_rest()
        self.drain()
        self._erase()
        self.rounds, self._discards, self._has_failed = int(rounds.max()), {}, False
        self._completed_after = -1 if discards.any() else self._completed_after
        # Pipeline stages reduce apart, and need not count alike.
        counted = zip(self._stages.tolist(), discards.tolist(), (rounds * self._every_backward).tolist())
        return len(set(counted)) == self._stages.max() + 1

    def finish(self, message: Message) -> np.ndarray | None:
        """Leave the whole gradient, and its squares, with its owners. Returns what is used, if that may be news."""
        arrival, late = message.rows[Row.ARRIVAL], message.rows[Row.LATE]
        self._rounds_last_step = self.rounds
        if (arrival < NEVER).any():  # next time in the order in which buckets became ready, unused ones last
            self.order.sort(key=lambda state: (arrival[state.job_indices].max(), -state.job_indices.min()))
        if late.any():
            self._begin(state for state in self.order if late[state.job_indices].any())
            self.drain()
        if message.used.any() and self._completed_after != self.rounds:
            self._complete(used := message.used[self._store.plan.job_indices])
            return used
        if self._edited:
            self._buffer.measure()
            self._edited = False
        return None

    def drain(self) -> None:
        self.send_rest()
        while self._wire.flying:
            self._wait_for_oldest()
        self._zeros.give_back()

    # Changes to what has been reduced

    def reopen(self) -> None:
        """Prepare for more gradient after copies were summed."""
        if self._copies_summed:
            self._copies_summed = False
            for sums in self._store.shared_grads.values():
                sums.keep_one_copy()

    def editable(self, param: Param) -> Tensor:
        self._edited = True
        return self._buffer.editable(param)

    def discard(self, params: Sequence[Param], everything: bool) -> None:
        """What has left is erased by its owners, which is right only if every rank discards it."""
        self._buffer.discard(params)
        if self.rounds > self._emptied_after:
            self.running, self._emptied_after = False, self.rounds if everything else self._emptied_after
            for state in (state for state in self._queue if state.open):
                self._buffer.seal(state)
            self._to_erase.update(params)
            earlier = {} if everything else self._discards
            self._discards = earlier | dict.fromkeys(
                [None] if everything else (p.role.index for p in params), self.rounds
            )

    def reset(self) -> None:
        """Once no round is in flight."""
        self._buffer.reset()
        self._forget()

    def forget_capture(self, order: list[BucketState]) -> None:
        """However it ended, nothing was really sent."""
        self.order = order
        for waiting in (self._queue, self._chunks, self._wire.flying):
            waiting.clear()
        for state in order:
            state.open, state.send_buffer = False, None

    def unposted(self) -> list[Scatter]:
        """What this rank would still have to send of the last round."""
        leaving = [Scatter(chunk.pg, chunk.bounds, chunk.data.dtype) for chunk in self._chunks]
        return [*self._zeros.owed, *leaving, *self._scatters(self._queue)]

    def _scatters(self, buckets: Iterable[BucketState]) -> list[Scatter]:
        scatters = []
        for bucket in (state.bucket for state in buckets):
            pg = self._store.process_groups[bucket.flat.family.exchange]
            scatters += [Scatter(pg, chunk.bounds, bucket.flat.family.wire_dtype) for chunk in bucket.chunks]
        return scatters

    # One round

    def _begin(self, buckets: Iterable[BucketState]) -> None:
        travelling = [state for state in buckets if state.bucket.flat.travels]
        if self._buffer.is_void:
            self._zeros.owed += self._scatters(travelling)
        else:
            self.reopen()
            self._erase()
            for state in travelling:
                self._buffer.open(state)
            self._queue += travelling
        self.rounds, self.rounds_ever, self.running = self.rounds + 1, self.rounds_ever + 1, True

    def send_rest(self) -> None:
        """Buckets are sealed one by one, so that a few buffers serve them all."""
        self.running = False
        self._pump(may_wait=True)
        while self._queue:
            self._buffer.seal(self._queue[0])
            self._pump(may_wait=True)

    def _pump(self, may_wait: bool) -> None:
        """Sum what has come in, and send what is ready."""
        with waiting_for("the other ranks' gradients"):
            self._wire.poll()
            self._zeros.send(may_wait)
        # Each item is removed once it is done, so that a call that runs out of memory can be repeated.
        while self._chunks or (self._queue and not self._queue[0].open):
            while may_wait and len(self._wire.flying) >= self._store.pool.in_flight:
                self._wait_for_oldest()
            if len(self._wire.flying) >= self._wire.capacity:
                return
            if not self._chunks:
                self._unpack(self._queue[0])
                self._queue.popleft()
            flying = len(self._wire.flying)
            try:
                with phase("halfstep.send"):
                    self._wire.send(self._chunks[0])
            finally:
                if len(self._wire.flying) > flying:
                    self._chunks.popleft()

    def _unpack(self, state: BucketState) -> None:
        bucket, flat = state.bucket, state.bucket.flat
        sums, pg = self._store.shared_grads[flat], self._store.process_groups[flat.family.exchange]
        buffer, _, give_back = self._buffer.hand_over(state)
        for chunk in bucket.chunks:
            data = buffer[chunk.bounds[0] - bucket.start : chunk.bounds[-1] - bucket.start]
            add_up = partial(self._unless_void, partial(sums.receive, bucket, chunk, self.rounds, state.received))
            sent = give_back if chunk is bucket.chunks[-1] else lambda: None
            self._chunks.append(Transfer(pg, chunk.bounds, data, add_up, sums.memory(bucket.params), sent))
        state.received = state.measured = True

    def _unless_void(self, add_up: Callable[[Tensor], None], terms: Tensor) -> None:
        if not self._buffer.is_void:
            add_up(terms)

    def _wait_for_oldest(self) -> None:
        with phase("halfstep.wait_for_gradients"), waiting_for("the other ranks' gradients"):
            self._wire.wait_for_oldest()

    def _erase(self) -> None:
        if self._to_erase and not self._buffer.is_void:
            self.drain()
            self._buffer.erase(self._to_erase)
        self._to_erase = set()

    def _complete(self, used: np.ndarray) -> None:
        """After the last round: share sums that every rank needs, add up copies, and take the squares."""
        self.reopen()
        self._buffer.complete(used)
        shared = self._store.shared_grads.values()
        with phase("halfstep.share_gradients"), waiting_for("the other ranks' gradients"):
            for work in [work for sums in shared for work in sums.start_sharing()]:
                work.wait()
            for sums in shared:
                sums.add_copies(self.rounds)
        self._buffer.measure()
        self._completed_after, self._copies_summed, self._edited = self.rounds, True, False
