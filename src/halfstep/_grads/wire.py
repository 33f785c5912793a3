"""Chunks in flight."""

import math
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._distributed.collectives import ProcessGroup
from .._store.pool import Loan, Pool
from .._utils.tape import Tape


class Transfer(NamedTuple):
    """One chunk, to be scattered among its owners."""

    pg: ProcessGroup
    bounds: tuple[int, ...]
    data: Tensor
    add_up: Callable[[Tensor], None]  # is given this rank's terms
    sums: tuple[Tensor, ...]  # the memory that it reads or writes
    sent: Callable[[], None]  # is called once `data` is free

    @property
    def terms_shape(self) -> tuple[int, int]:
        pg, bounds = self.pg, self.bounds
        return pg.scatter_rows(self.data.dtype), bounds[pg.position + 1] - bounds[pg.position]

    def start(self, terms: Tensor) -> Any:
        return self.pg.start_scatter(self.data, self.bounds, terms)


class PolledWire:
    """For back ends whose `wait` blocks the host, such as gloo. A chunk is summed once it is seen to be in."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self.capacity = pool.in_flight  # chunks in flight, beyond which the next must queue
        self.flying: deque[tuple[Any, Callable[[], None]]] = deque()

    def send(self, transfer: Transfer, room: Tensor | None = None) -> None:
        """`room` takes the terms that arrive."""
        rows, count = transfer.terms_shape
        memory, _, give_back = self._pool.take(rows * count, transfer.data.dtype) if room is None else Loan(room, {})
        terms = memory.view(rows, count)

        def land() -> None:
            transfer.add_up(terms)
            give_back()
            transfer.sent()

        self.flying.append((transfer.start(terms), land))

    def poll(self) -> None:
        while self.flying and self.flying[0][0].is_completed():
            self.wait_for_oldest()

    def wait_for_oldest(self) -> None:
        work, land = self.flying.popleft()
        work.wait()
        land()


class StreamWire:
    """For NCCL. A side stream waits for each chunk and sums it, so neither the host nor backward waits.

    The host runs far ahead of the GPU, so polling would hold every chunk back until the step.
    """

    def __init__(self, device: torch.device, in_flight: int) -> None:
        self._device, self._in_flight = device, in_flight
        self.capacity = math.inf
        self._stream = torch.cuda.Stream(device, priority=-1)
        self.flying: deque[tuple[Any, tuple[Tensor, ...], Callable[[], None]]] = deque()

    def __del__(self) -> None:
        """Dropped in mid-step: the allocator must not hand out memory that the side stream still uses."""
        for _, in_use, _ in self.flying:
            for tensor in in_use:
                tensor.record_stream(self._stream)

    def send(self, transfer: Transfer, room: Tensor | None = None) -> None:
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._stream):
            # Allocated on this stream, so the allocator reuses it only in this stream's order.
            terms = transfer.data.new_empty(transfer.terms_shape) if room is None else room
            transfer.start(terms).wait()
            try:
                transfer.add_up(terms)
            finally:  # it has been sent, even if there was no memory to sum it
                summed = torch.cuda.Event()
                summed.record(self._stream)
                # These belong to the main stream, so they must live until it has waited for the sum.
                in_use = (transfer.data, *transfer.sums, *([] if room is None else [room]))
                self.flying.append((summed, in_use, transfer.sent))

    def poll(self) -> None:
        """A graph cannot ask what has arrived. There, backward waits for old chunks, to have their buffers back."""
        while self.flying and (len(self.flying) >= self._in_flight if Tape.current() else self.flying[0][0].query()):
            self.wait_for_oldest()

    def wait_for_oldest(self) -> None:
        summed, _, sent = self.flying.popleft()
        torch.cuda.current_stream(self._device).wait_event(summed)
        sent()
