"""The gradients of a flat buffer without peers, under `offload_gradients`: each leaves for the host as it arrives."""

from collections import deque
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from ..._distributed.process_groups import ProcessGroups
from ..._kernels.interface import Kernels, Operand
from ..._plan.flat_buffer import FlatBuffer, Param
from ..._store.buffer import Buffer, only
from ..._store.counters import Counters
from .interface import GradStorage, operands_by_type


class HostGradStorage(GradStorage):
    """It holds the values that `LocalGradStorage` would, so a gradient that arrives once keeps its type.

    A side stream copies or adds each one and takes its squares, while backward goes on.
    """

    def __init__(self, flat: FlatBuffer, kernels: Kernels, process_groups: ProcessGroups, counters: Counters) -> None:
        super().__init__(flat, kernels, process_groups, counters)
        self._memory, self._stream = Buffer.whole(flat, self._spec), torch.cuda.Stream(self._device)
        self._held: list[Tensor | None] = [None] * len(flat.params)  # by slot, views of `_memory`
        self._leaving: deque[tuple[torch.cuda.Event, Tensor]] = deque()  # its memory is free once that was waited for
        # So many elements may be on their way beside the largest gradient, before backward waits for the oldest.
        self._most_leaving = min(2 * flat.family.capacity, flat.size // 64)

    def has_accumulator(self) -> bool:
        return True

    def memory(self, params: Iterable[Param]) -> tuple[Tensor, ...]:
        return (self._memory.flat,)

    def operands(self) -> Sequence[Operand]:
        self.wait()
        return operands_by_type(self._held)

    def accumulate(self, params: list[Param], values: list[Tensor], adds: list[bool], may_keep: bool) -> None:
        for param, value, add in zip(params, values, adds):
            self._stream.wait_stream(torch.cuda.current_stream(self._device))
            try:
                with torch.cuda.stream(self._stream):
                    self._add(param, value, add)
            finally:
                self._leaving.append((self._stream.record_event(), value))
            while sum(sizes := [value.numel() for _, value in self._leaving]) - max(sizes) > self._most_leaving:
                self._wait_for_oldest()
        if not may_keep:
            self.wait()

    def wait(self) -> None:
        while self._leaving:
            self._wait_for_oldest()

    def destination(self, param: Param, add: bool, dtype: torch.dtype) -> Tensor | None:
        return None

    def put_back(self, param: Param, values: Tensor) -> None:
        self.wait()
        self._put(param, values)

    def clear(self, param: Param) -> None:
        dtype = min(self._flat.specs.weights.dtype, self._spec.dtype, key=lambda dtype: dtype.itemsize)
        self.put_back(param, torch.zeros(param.size, dtype=dtype, device=self._device))
        self._writes[param] = 0

    def release(self, params: Iterable[Param]) -> None:
        for param in params:
            self._held[param.slot] = None

    def move(self, place: torch.device) -> None:
        self.wait()

    def holds(self, param: Param, tensor: Tensor) -> bool:
        return False

    def owned(self, param: Param) -> Tensor:
        self.wait()
        held = self._held[param.slot]
        assert held is not None
        return held

    def _wait_for_oldest(self) -> None:
        torch.cuda.current_stream(self._device).wait_event(self._leaving.popleft()[0])

    def _add(self, param: Param, value: Tensor, add: bool) -> None:
        if not add and value.itemsize <= self._spec.dtype.itemsize:
            self._writes[param] = 0
            return self._put(param, param.flattened(value, value.dtype, value.device))
        held, sums = self._held[param.slot], self._memory.part(param)
        if add and held is not None and held.dtype != sums.dtype:  # by way of the device, as the sums overwrite it
            self._sum_into(param, sums, param.shaped(self._fetch(held)), add=False)
        self._held[param.slot] = sums
        self._spare_square.zero_()
        self._sum_into(param, sums, value, add)
        self.squares[param.slot].copy_(self._spare_square[0])

    def _put(self, param: Param, values: Tensor) -> None:
        """A copy, unlike a kernel that writes to the host, leaves the card's cores to backward."""
        self._kernels.measure(param.as_segments, only(values), self._spare_square.zero_())
        self.squares[param.slot].copy_(self._spare_square[0])
        held = self._memory.part(param).view(values.dtype)[: param.size]
        self._held[param.slot] = held.copy_(values, non_blocking=True)
