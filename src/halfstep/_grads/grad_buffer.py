"""`GradBuffer`: where this rank's gradients are, from `add` until a round carries them off or the step uses them.

A gradient goes into its bucket's send buffer if the running round is waiting for it, and otherwise into the
accumulator. Nothing is zeroed in advance: a first write overwrites.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import compress, filterfalse, groupby
from operator import attrgetter, itemgetter

import numpy as np
import torch
from torch import Tensor

from .._distributed.message import NEVER
from .._plan.flat_buffer import Bucket, FlatBuffer, Param
from .._store.pool import Loan
from .._store.store import Store
from .._utils.private import phase

# Bits that say where this rank holds some of a gradient. Backward sets them for each parameter, so they are plain.
_STAGED = 1  # in its bucket's send buffer
_ACCUMULATED = 2  # in the accumulator
_UNREDUCED = 4  # ... and not yet part of the gradient that all ranks agree on
_requires_grad = attrgetter("tensor.requires_grad")


@dataclass(eq=False, slots=True)
class BucketState:
    bucket: Bucket
    job_indices: np.ndarray
    open: bool = False  # the running round will send it, and has not sealed it yet
    awaited: int = 0  # gradients still to arrive before it is sealed
    received: bool = False  # the owners' sums hold something of this step
    measured: bool = False  # ... and the squares are theirs
    send_buffer: Loan | None = None


class GradBuffer:
    """Arrays are by a parameter's index."""

    def __init__(self, store: Store) -> None:
        plan, self._store, self._sums, self._shared = store.plan, store, store.grad_storage, store.shared_grads
        self._params, count = plan.params, len(plan.params)
        self.buckets = [BucketState(b, a.job_indices[b.slots]) for a in plan.flats for b in a.buckets]
        self.bucket_of = [state for state in self.buckets for _ in state.bucket.params]
        self._stays = np.array([not param.flat.travels for param in plan.params], dtype=bool)  # no round carries it
        self._places = np.zeros(count, dtype=np.int8)
        self.used = np.zeros(count, dtype=bool)  # by this rank or, once they have agreed, by any
        self._arrived = np.zeros(count, dtype=bool)  # autograd has finished with it in the open round
        self.arrival = np.full(count, NEVER, dtype=np.int32)  # its place in the order of first arrivals
        self._arrivals = 0
        self.is_void = False  # the step will be skipped, so gradients are dropped as they come
        # Backward touches a few entries at a time, for which memory views are several times as fast as numpy.
        self._place, self._is_used = self._places.data, self.used.data
        self._has_arrived, self._arrival = self._arrived.data, self.arrival.data

    # Adding

    def add(self, gradients: dict[Param, Tensor], sends: bool, may_keep: bool) -> None:
        """Those of one bucket. With `may_keep`, nothing else refers to them."""
        if self.is_void:
            return
        state = self.bucket_of[next(iter(gradients)).index]
        sums = self._sums[state.bucket.flat]
        if staged := [p for p in gradients if not self._has_arrived[p.index]] if state.open and sends else []:
            outs, adds = self._staged(state, staged), self.note_staged([param.index for param in staged])
            sums.write(outs, [gradients.pop(param) for param in staged], adds)
        if gradients:
            adds = self._note([param.index for param in gradients], _ACCUMULATED, _UNREDUCED)
            sums.accumulate(list(gradients), list(gradients.values()), adds, may_keep)

    def add_zeros(self, params: Iterable[Param]) -> None:
        """They count as used, and what has nothing else is sent or cleared as zeros."""
        self._note([param.index for param in params if not self._is_used[param.index]], _UNREDUCED)

    def destination(self, param: Param, sends: bool, dtype: torch.dtype) -> tuple[Tensor, bool] | None:
        """Where a product can be written in place of `add`, and whether it must add to what is there."""
        index, state = param.index, self.bucket_of[param.index]
        if self.is_void:
            return None
        if state.open and sends and not self._has_arrived[index]:
            return self._staged(state, [param])[0], self.note_staged([index])[0]
        out = self._sums[param.flat].destination(param, bool(self._place[index] & _ACCUMULATED), dtype)
        return None if out is None else (out, self._note([index], _ACCUMULATED, _UNREDUCED)[0])

    def free_destinations(self, state: BucketState) -> dict[int, Tensor]:
        """By index, for gradients that the running round awaits and has nothing of. Follow with `note_staged`."""
        params = state.bucket.params if state.open else ()
        free = [p for p in params if not (self._has_arrived[p.index] or self._place[p.index] & _STAGED)]
        return dict(zip([param.index for param in free], self._staged(state, free))) if free else {}

    def note_staged(self, indices: list[int]) -> list[bool]:
        """Returns whether each adds to what is in the send buffer, rather than overwriting it."""
        return self._note(indices, _STAGED)

    def note_reduced(self, index: int, used_here: bool) -> bool:
        """At stage 3, a sum over ranks goes into the accumulator, even if it is of zeros. Returns whether it adds."""
        before, self._place[index] = self._place[index], _ACCUMULATED
        self._is_used[index] |= used_here
        return bool(before & _ACCUMULATED)

    def wait(self, flat: FlatBuffer) -> None:
        """Gradients on their way to the host hold memory until the current stream has waited for them."""
        self._sums[flat].wait()

    # Rounds

    def open(self, state: BucketState) -> None:
        state.open, state.awaited = True, sum(map(_requires_grad, state.bucket.params))
        self._arrived[state.bucket.indices] = False

    def arrive(self, indices: list[int]) -> bool:
        """Autograd has finished with these of a bucket's gradients. Returns whether that completes an open one."""
        self._arrivals, state = self._arrivals + 1, self.bucket_of[indices[0]]
        for index in indices:
            if self._arrival[index] == NEVER:
                self._arrival[index] = self._arrivals
            state.awaited -= not self._has_arrived[index]
            self._has_arrived[index] = True
        return state.open and state.awaited <= 0

    def seal(self, state: BucketState) -> None:
        """Fix what this round sends: all that is here. What comes later waits for another round.

        That happens at a point that depends only on this rank's backward, never on timing, so results repeat.
        """
        bucket = state.bucket
        places = (self._places[bucket.indices] & (_STAGED | _ACCUMULATED)).tolist()
        if any(places) or state.send_buffer:  # zeros need no buffer until they leave
            with phase("halfstep.pack"):
                self._pack(state, places)
        state.open, self._places[bucket.indices] = False, 0

    def hand_over(self, state: BucketState) -> Loan:
        """The sealed buffer, to give back once it has been sent."""
        if state.send_buffer is None:
            self._send_buffer(state).values.zero_()
        loan, state.send_buffer = self._send_buffer(state), None
        return loan

    def late(self) -> np.ndarray:
        """What no round that has begun will carry."""
        late = (self._places & (_STAGED | _UNREDUCED)).astype(bool)
        for state in self.buckets:
            if state.open:
                late[state.bucket.indices] = False
        return late

    # Once the rounds have ended

    def holds(self, param: Param) -> bool:
        """Whether its sums have values. Those of zeros that nothing was added to have none before `complete`."""
        place = self._place[param.index]
        return bool(place & _ACCUMULATED if self._stays[param.index] else self._is_used[param.index])

    def complete(self, used: np.ndarray) -> None:
        """Ranks agree that these are in the gradient. One that only the others used is zeros here."""
        stays = used & self._stays
        for param in compress(self._params, (stays & (self._places & _ACCUMULATED == 0)).tolist()):
            self._sums[param.flat].clear(param)
        self._places[stays] = _ACCUMULATED
        self.used |= used

    def measure(self) -> None:
        """Take the squares that summing has not. A flat buffer without peers has them taken with the step's upload."""
        with phase("halfstep.norm"):
            for flat, sums in self._shared.items():
                if not flat.travels:
                    sums.measure()
            for state in self.buckets:
                if (flat := state.bucket.flat).travels and (not state.measured or len(flat.family.summed) > 1):
                    self._sums[flat].measure(state.bucket)

    def editable(self, param: Param) -> Tensor:
        """What this rank owns of a gradient that is reduced."""
        self.bucket_of[param.index].measured = False
        return self._sums[param.flat].editable(param)

    # Forgetting

    def discard(self, params: Sequence[Param]) -> None:
        """What this rank holds of them."""
        indices = [param.index for param in params]
        self._places[indices], self.used[indices] = 0, False
        for param in params:
            self._sums[param.flat].release([param])

    def erase(self, params: set[Param]) -> None:
        """What the rounds have brought of them."""
        for state in (state for state in self.buckets if state.received):
            if here := [param for param in state.bucket.params if param in params]:
                state.received, state.measured = len(here) < len(state.bucket.params), False
                for param in here if state.received else ():
                    self._sums[param.flat].clear(param)

    def drop_send_buffer(self, state: BucketState) -> None:
        loan, state.send_buffer, state.open = state.send_buffer, None, False
        if loan:
            loan.give_back()

    def reset(self, is_void: bool = False) -> None:
        self.is_void = is_void
        self._places[:], self.used[:], self._arrived[:], self.arrival[:], self._arrivals = 0, False, False, NEVER, 0
        for state in self.buckets:
            state.received = state.measured = False
        for flat, sums in self._sums.items():
            sums.release(flat.params)

    def _note(self, indices: list[int], place: int, also: int = 0) -> list[bool]:
        adds = [bool(self._place[index] & place) for index in indices]
        for index in indices:
            self._place[index] |= place | also
            self._is_used[index] = True
        return adds

    def _pack(self, state: BucketState, places: list[int]) -> None:
        buffer, bucket = self._send_buffer(state).values, state.bucket
        for place, run in groupby(zip(places, bucket.params), itemgetter(0)):
            if place == _STAGED:
                continue
            params = [param for _, param in run]
            out = buffer[params[0].offset - bucket.start : params[-1].offset + params[-1].size - bucket.start]
            if place & _ACCUMULATED:
                self._shared[bucket.flat].pack(out, params, add=bool(place & _STAGED))
            else:
                out.zero_()

    def _staged(self, state: BucketState, params: list[Param]) -> list[Tensor]:
        values, views, _ = self._send_buffer(state)
        for param in filterfalse(views.__contains__, params):
            views[param] = param.shaped(values, param.offset - state.bucket.start)
        return list(map(views.__getitem__, params))

    def _send_buffer(self, state: BucketState) -> Loan:
        if state.send_buffer is None:
            bucket, sums = state.bucket, self._shared[state.bucket.flat]
            if not state.received and (idle := sums.idle_memory(bucket)) is not None:
                state.send_buffer = Loan(idle, sums.idle_views)
            else:
                state.send_buffer = self._store.pool.take(bucket.stop - bucket.start, bucket.flat.family.wire_dtype)
        return state.send_buffer
