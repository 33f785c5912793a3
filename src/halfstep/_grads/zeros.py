"""What a rank still owes its peers in a step that is skipped. It may have no memory left, so this allocates none."""

from collections import deque

from torch import Tensor

from .._distributed.process_groups import Scatter
from .._store.pool import Loan, Pool
from .wire import PolledWire, StreamWire, Transfer


class ZeroSender:
    """All chunks share two of the pool's buffers: one of zeros, and one for what comes back."""

    def __init__(self, wire: PolledWire | StreamWire, pool: Pool) -> None:
        self._wire, self._pool = wire, pool
        self.owed: deque[Scatter] = deque()
        self._loans: list[Loan] = []

    def send(self, may_wait: bool) -> None:
        """A stream runs them in order. Otherwise each must wait for the one before."""
        wire, is_polled = self._wire, isinstance(self._wire, PolledWire)
        while self.owed:
            if wire.flying and (is_polled or not (self._loans or self._pool.has_reserve)):
                if is_polled and not may_wait:
                    return
                wire.wait_for_oldest()
                continue
            if not self._loans:
                self._loans = self._pool.take_reserve()
                self._loans[0].values.zero_()
            pg, bounds, _ = scatter = self.owed[0]
            data = self._part(0, scatter, bounds[-1] - bounds[0])
            transfer = Transfer(pg, tuple(bounds), data, lambda _: None, (), lambda: None)
            rows, count = transfer.terms_shape
            wire.send(transfer, self._part(1, scatter, rows * count).view(rows, count))
            self.owed.popleft()

    def give_back(self) -> None:
        """Once nothing is in flight."""
        while self._loans:
            self._loans.pop().give_back()

    def _part(self, which: int, scatter: Scatter, count: int) -> Tensor:
        memory, size = self._loans[which].values, count * scatter.dtype.itemsize
        # Only a whole parameter that is larger than two buckets does not fit.
        return (memory[:size] if size <= len(memory) else memory.new_zeros(size)).view(scatter.dtype)
