"""Where each parameter's gradient is in this step. Arrays only: no tensors, and no ranks."""

from enum import IntEnum

import numpy as np

NEVER = 2**30  # as a round's number, or a place in the order of arrival


class Held(IntEnum):
    """Where this rank holds some of a gradient. What a round has carried off is no longer held."""

    NOWHERE = 0
    STAGED = 1  # in its bucket's send buffer
    ACCUMULATED = 2  # in the accumulator
    BOTH = 3
    SETTLED = 4  # in an accumulator that no round carries, and part of the agreed gradient


IN_SEND_BUFFER = frozenset({Held.STAGED, Held.BOTH})
IN_ACCUMULATOR = frozenset({Held.ACCUMULATED, Held.BOTH, Held.SETTLED})
# By where a gradient was held: where it is once more has come.
_STAGED = [Held.BOTH if held in IN_ACCUMULATOR else Held.STAGED for held in Held]
_ACCUMULATED = [Held.BOTH if held in IN_SEND_BUFFER else Held.ACCUMULATED for held in Held]


class Ledger:
    """Entries are by a parameter's index. Rounds are numbered from 1 in each step."""

    def __init__(self, travels: list[bool]) -> None:
        self._travels = np.array(travels, dtype=bool)  # rounds carry it to other ranks
        self.held = np.empty(len(travels), dtype=np.int8)
        self.arrived = np.empty(len(travels), dtype=bool)  # autograd has finished with it in the open round
        self.zeros = np.empty_like(self.arrived)  # it counts as a gradient, though nothing may be held
        self.arrival = np.empty(len(travels), dtype=np.int32)  # its place in the order of first arrivals
        self.first_sent_in = np.empty_like(self.arrival)  # the first round that carried some that still counts
        self.dropped_in = np.empty_like(self.arrival)  # the last round whose share of it was discarded
        # Backward touches a few entries at a time, for which memory views are several times as fast as numpy.
        self._held, self._arrived, self._arrival = self.held.data, self.arrived.data, self.arrival.data
        self.reset()

    def reset(self) -> None:
        self.held[:], self.arrived[:], self.zeros[:], self.dropped_in[:] = Held.NOWHERE, False, False, 0
        self.arrival[:] = self.first_sent_in[:] = NEVER
        self._arrivals = 0

    @property
    def unsent(self) -> np.ndarray:
        return ((self.held != Held.NOWHERE) & (self.held != Held.SETTLED)) | self.zeros

    @property
    def used(self) -> np.ndarray:
        return self.unsent | (self.first_sent_in != NEVER)

    def is_used(self, index: int) -> bool:
        return self._held[index] != Held.NOWHERE or self.first_sent_in.item(index) != NEVER

    def stage(self, indices: list[int]) -> list[bool]:
        """More goes into the send buffer. Returns whether each adds to what is there, rather than overwriting it."""
        return self._write(indices, IN_SEND_BUFFER, _STAGED)

    def accumulate(self, indices: list[int]) -> list[bool]:
        """The same for the accumulator."""
        return self._write(indices, IN_ACCUMULATOR, _ACCUMULATED)

    def unstaged(self, bucket: slice) -> list[int]:
        """Those that the open round awaits, and has nothing of in the send buffer."""
        indices = range(bucket.start, bucket.stop)
        return [index for index in indices if not (self._arrived[index] or self._held[index] in IN_SEND_BUFFER)]

    def receive(self, index: int, round_number: int, used_here: bool) -> bool:
        """At stage 3, a sum over ranks goes into the accumulator, even if it is of zeros. Returns whether it adds."""
        before, self.held[index] = self.held.item(index), Held.SETTLED
        if used_here and self.first_sent_in.item(index) == NEVER:
            self.first_sent_in[index] = round_number
        return before in IN_ACCUMULATOR

    def expect(self, bucket: slice) -> None:
        """A round begins to wait for these."""
        self.arrived[bucket] = False

    def arrive(self, indices: list[int]) -> int:
        """Autograd has finished with these. Returns how many of them are news to the open round."""
        self._arrivals, news = self._arrivals + 1, 0
        for index in indices:
            if self._arrival[index] == NEVER:
                self._arrival[index] = self._arrivals
            news += not self._arrived[index]
            self._arrived[index] = True
        return news

    def send(self, bucket: slice, round_number: int) -> None:
        """All that is held of these leaves in this round."""
        first = self.first_sent_in[bucket]
        first[self.held[bucket].astype(bool) & (first == NEVER)] = round_number
        self.held[bucket] = Held.NOWHERE

    def discard(self, indices: list[int], round_number: int) -> None:
        self.held[indices], self.first_sent_in[indices], self.dropped_in[indices] = Held.NOWHERE, NEVER, round_number
        self.zeros[indices] = False

    def forget_drops(self) -> None:
        """The owners have erased what was discarded."""
        self.dropped_in[:] = 0

    def settle(self, used: np.ndarray, round_number: int) -> list[int]:
        """Ranks agree that these are in the gradient. Returns those whose accumulator must now be zeroed."""
        stays = used & ~self._travels
        empty = np.flatnonzero(stays & (self.held == Held.NOWHERE))  # only other ranks used it
        self.held[stays], self.zeros[:] = Held.SETTLED, False
        self.first_sent_in[used & (self.first_sent_in == NEVER)] = round_number
        return empty.tolist()

    def _write(self, indices: list[int], place: frozenset[Held], after: list[Held]) -> list[bool]:
        adds = [self._held[index] in place for index in indices]
        for index in indices:
            self._held[index] = after[self._held[index]]
        return adds
