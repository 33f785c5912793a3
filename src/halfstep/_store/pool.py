"""Memory that is borrowed for a moment: the buffers that buckets travel in, and scratch space."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._plan.flat_buffer import FlatBuffer
from .._plan.plan import Plan


class Loan(NamedTuple):
    values: Tensor
    views: dict[Any, Tensor]  # of the same memory, kept for as long as it is: making one costs as much as a small copy
    give_back: Callable[[], None] = lambda: None


class Pool:
    """Reuses memory: a fresh allocation of a bucket's size costs a page fault every 4 KiB."""

    def __init__(self, plan: Plan) -> None:
        self._size = max((_largest_chunk(flat) for flat in plan.flats if flat.travels), default=0)
        self._device = plan.device
        self.in_flight = plan.chunks_in_flight
        self.empty()
        self.reserve()

    def empty(self) -> None:
        self._free: list[tuple[Tensor, dict[Any, Tensor]]] = []
        self._scratch = torch.empty(0, dtype=torch.uint8)

    def reserve(self) -> None:
        """Own two buffers, with which a rank that has run out of memory can still do its part in a round."""
        for loan in self.take_reserve() if self._size else ():
            loan.give_back()

    @property
    def has_reserve(self) -> bool:
        return len(self._free) >= 2

    def take_reserve(self) -> list[Loan]:
        return [self.take(self._size, torch.uint8) for _ in range(2)]

    @property
    def nbytes(self) -> int:
        return len(self._free) * self._size

    def take(self, count: int, dtype: torch.dtype) -> Loan:
        if count * dtype.itemsize > self._size:
            return Loan(torch.empty(count, dtype=dtype, device=self._device), {})
        if not self._free:
            self._free.append((torch.empty(self._size, dtype=torch.uint8, device=self._device), {}))
        memory, views = self._free.pop()
        return Loan(memory[: count * dtype.itemsize].view(dtype), views, lambda: self._keep(memory, views))

    def scratch(self, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        """Valid until the next call."""
        size = shape.numel() * dtype.itemsize
        if len(self._scratch) < size:
            self._scratch = torch.empty(size, dtype=torch.uint8, device=self._device)
        return self._scratch[:size].view(dtype).view(shape)

    def _keep(self, memory: Tensor, views: dict[Any, Tensor]) -> None:
        if len(self._free) < 2 * self.in_flight:
            self._free.append((memory, views))


def _largest_chunk(flat: FlatBuffer) -> int:
    """In bytes. A whole parameter above the capacity gets a buffer of its own instead."""
    sizes = [chunk.bounds[-1] - chunk.bounds[0] for bucket in flat.buckets for chunk in bucket.chunks]
    limit = 2 * flat.family.capacity if flat.family.whole else max(sizes)
    return min(max(sizes), limit) * flat.family.wire_dtype.itemsize
