"""A bucket's gradients on their way out: in its send buffer, or in the accumulator."""

from collections.abc import Container
from itertools import filterfalse, groupby
from operator import attrgetter, itemgetter

import torch
from torch import Tensor

from .._plan.arena import Bucket, Param
from .._store.pool import Loan
from .._store.shared_sums import SharedSums
from .._store.store import Store
from .ledger import IN_ACCUMULATOR, IN_SEND_BUFFER, Held, Ledger

_requires_grad = attrgetter("tensor.requires_grad")


class Outbox:
    def __init__(self, bucket: Bucket, store: Store, ledger: Ledger) -> None:
        self.bucket, self.sums, self._store, self._ledger = bucket, store.sums[bucket.arena], store, ledger
        self.job_indices = bucket.arena.job_indices[bucket.slots]
        self.open = False  # the running round will send it, and has not sealed it yet
        self.awaited = 0  # gradients still to arrive before it is sealed
        self.received = False  # the owners' sums hold something of this step
        self.measured = False  # ... and the squares are theirs
        self._buffer: Loan | None = None

    @property
    def shared(self) -> SharedSums:
        """The sums of a bucket that travels."""
        return self._store.shared_sums[self.bucket.arena]

    def expect(self) -> None:
        self.open, self.awaited = True, sum(map(_requires_grad, self.bucket.params))
        self._ledger.expect(self.bucket.indices)

    def take(self, values: dict[Param, Tensor], synced: bool, may_keep: bool) -> None:
        arrived, first = self._ledger.arrived[self.bucket.indices].tolist(), self.bucket.indices.start
        staged = [param for param in values if not arrived[param.index - first]] if self.open and synced else []
        if staged:
            outs, adds = self._staged(staged), self._ledger.stage([param.index for param in staged])
            self.sums.write(outs, [values.pop(param) for param in staged], adds)
        if values:
            adds = self._ledger.accumulate([param.index for param in values])
            self.sums.accumulate(list(values), list(values.values()), adds, may_keep)

    def free_places(self) -> dict[int, Tensor]:
        """By index, in the send buffer, for the gradients that the running round awaits and has nothing of yet."""
        params, first = self.bucket.params, self.bucket.indices.start
        free = self._ledger.unstaged(self.bucket.indices) if self.open else []
        return dict(zip(free, self._staged([params[index - first] for index in free]))) if free else {}

    def destination(self, param: Param, synced: bool, dtype: torch.dtype) -> tuple[Tensor, bool] | None:
        """Where a product can go in place of `take`, and whether it adds to what is there or overwrites it."""
        if self.open and synced and not self._ledger.arrived.item(param.index):
            return self._staged([param])[0], self._ledger.stage([param.index])[0]
        out = self.sums.destination(param, self._ledger.held.item(param.index) in IN_ACCUMULATOR, dtype)
        return None if out is None else (out, self._ledger.accumulate([param.index])[0])

    def seal(self, round_number: int) -> None:
        """Fix what this round sends: all that is here. What comes later waits for another round."""
        self.open = False
        states = self._ledger.held[self.bucket.indices].tolist()
        if not any(states) and self._buffer is None:
            return  # zeros, for which no buffer is needed until they leave
        buffer, start = self._send_buffer().values, self.bucket.start
        for held, run in groupby(zip(states, self.bucket.params), itemgetter(0)):
            if held == Held.STAGED:
                continue
            params = [param for _, param in run]
            out = buffer[params[0].offset - start : params[-1].offset + params[-1].size - start]
            if held in IN_ACCUMULATOR:
                self.shared.pack(out, params, add=held in IN_SEND_BUFFER)
            else:
                out.zero_()
        self._ledger.send(self.bucket.indices, round_number)

    def hand_over(self) -> Loan:
        """The sealed buffer, to give back once it has been sent."""
        if self._buffer is None:
            self._send_buffer().values.zero_()
        buffer, self._buffer = self._send_buffer(), None
        return buffer

    def forget(self) -> None:
        self.open, self._buffer = False, None

    def blank(self, params: Container[Param], aside: Tensor) -> None:
        """Take these out of a buffer that was set aside."""
        for param in self.bucket.params:
            if param in params:
                aside.narrow(0, param.offset - self.bucket.start, param.size).zero_()

    def set_aside(self) -> Tensor:
        """The sealed buffer, on the host, for a round that must wait."""
        values, _, give_back = self.hand_over()
        aside = values.to("cpu", copy=True)
        give_back()
        return aside

    def take_up(self, aside: Tensor) -> None:
        self._send_buffer().values.copy_(aside)

    def erase(self, params: list[Param]) -> None:
        """Forget what the owners have received of these."""
        if len(params) == len(self.bucket.params):
            self.received = False
        elif self.received:
            for param in params:
                self.sums.clear(param)
        self.measured = False

    def _staged(self, params: list[Param]) -> list[Tensor]:
        values, views, _ = self._send_buffer()
        for param in filterfalse(views.__contains__, params):
            views[param] = param.shaped(values, param.offset - self.bucket.start)
        return list(map(views.__getitem__, params))

    def _send_buffer(self) -> Loan:
        if self._buffer is None:
            bucket = self.bucket
            if not self.received and (idle := self.shared.idle_memory(bucket)) is not None:
                self._buffer = Loan(idle, self.shared.idle_views)
            else:
                self._buffer = self._store.pool.take(bucket.stop - bucket.start, bucket.arena.family.wire_dtype)
        return self._buffer
