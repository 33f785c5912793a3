"""A flat buffer's gradients: what this rank has accumulated, and the sums that it owns.

Nothing here is zeroed in advance: `GradBuffer` knows whether a write adds or overwrites.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property

import torch
from torch import Tensor

from ..._distributed.process_groups import ProcessGroups
from ..._kernels.interface import Draw, Kernels, Operand
from ..._plan.flat_buffer import Bucket, Encoding, FlatBuffer, Param
from ..._store.buffer import Owned, only
from ..._store.counters import Counters
from ..._utils.private import add_all, copy_all


class GradStorage(ABC):
    def __init__(self, flat: FlatBuffer, kernels: Kernels, process_groups: ProcessGroups, counters: Counters) -> None:
        self._flat, self._kernels, self._counters, self._spec = flat, kernels, counters, flat.specs.gradients
        self._exchange, self._summed = process_groups[flat.family.exchange], process_groups[flat.family.summed]
        self._device = flat.specs.weights.place
        self._rounds = self._spec.code is Encoding.STOCHASTIC
        self._writes: Counter[Param] = Counter()  # since each gradient was last overwritten
        self.squares = torch.zeros(len(flat.params), dtype=torch.float64, device=self._device)

    @abstractmethod
    def has_accumulator(self) -> bool:
        """Whether a step has needed memory in which to add one gradient to another."""

    @abstractmethod
    def memory(self, params: Iterable[Param]) -> tuple[Tensor, ...]:
        """All that adding to these gradients may read or write, which must outlive another stream's work on it."""

    @abstractmethod
    def operands(self) -> Sequence[Operand]:
        """The reduced gradient. Each used slot is in one of them."""

    @abstractmethod
    def accumulate(self, params: list[Param], values: list[Tensor], adds: list[bool], may_keep: bool) -> None:
        """More of this rank's own gradients. With `may_keep`, nothing else refers to the `values`."""

    @abstractmethod
    def destination(self, param: Param, add: bool, dtype: torch.dtype) -> Tensor | None:
        """Where a product of this type can be written or added in place of `accumulate`, if anywhere."""

    @abstractmethod
    def clear(self, param: Param) -> None: ...

    @abstractmethod
    def move(self, place: torch.device) -> None:
        """To the host and back. A rank that ran no backward may still hold its peers' sums."""

    @abstractmethod
    def holds(self, param: Param, tensor: Tensor) -> bool:
        """Whether a later gradient will overwrite this tensor."""

    @abstractmethod
    def owned(self, param: Param) -> Tensor:
        """Where it lies, which may be on the host. Only the device's kernels and copies may reach it there."""

    def fetched(self, param: Param) -> Tensor:
        return self._fetch(self.owned(param))

    def editable(self, param: Param) -> Tensor:
        """On the device. Follow an edit with `put_back`."""
        return self.fetched(param)

    def put_back(self, param: Param, values: Tensor) -> None:
        if self._flat.offloads_gradients:
            self.owned(param).copy_(values, non_blocking=True)

    def lend(self, param: Param, factor: float) -> Tensor:
        """The owned gradient in fp32, times `factor`. This consumes it."""
        return self.fetched(param).float().mul_(factor)

    def read(self, param: Param) -> Owned:
        return Owned(
            param, torch.float32, lambda run: self._fetch(self.owned(param).narrow(0, run.owned, run.length)).float()
        )

    def measure(self, bucket: Bucket | None = None) -> None:
        """Take the squares of a bucket or, where nothing travels, of the whole flat buffer in one launch."""
        self.squares[slice(None) if bucket is None else bucket.slots].zero_()
        for operand in self.operands():
            for segments in self._flat.updated if bucket is None else [chunk.reduced for chunk in bucket.chunks]:
                self._kernels.measure(segments, operand, self.squares)

    def release(self, params: Iterable[Param]) -> None:  # noqa: B027
        """These gradients have been consumed or discarded."""

    def wait(self) -> None:  # noqa: B027
        """Let the current stream wait for gradients that are on their way to the host."""

    def write(self, outs: list[Tensor], values: list[Tensor], adds: list[bool]) -> None:
        """Rounding to nearest, as for a send buffer."""
        copies, sums = [], []
        for out, value, add in zip(outs, values, adds):
            if not add:
                copies.append((out, value))
            elif out.dtype != value.dtype and out.numel() > 4096 and out.is_contiguous() and value.is_contiguous():
                flat = out.view(-1)
                self._kernels.combine(flat, flat, value.view(-1))  # on the CPU, torch would first copy `value` to fp32
            else:
                sums.append((out, value))
        for write_all, pairs in ((copy_all, copies), (add_all, sums)):
            if pairs:
                write_all([out for out, _ in pairs], [value for _, value in pairs])

    def _sum_into(self, param: Param, out: Tensor, value: Tensor, add: bool) -> None:
        """In fp32. A bf16 `out` is rounded stochastically, with draws that no other write or data-parallel rank has."""
        self._writes[param] = self._writes[param] + 1 if add else 0
        draw = self._draw(1, self._writes[param], self._exchange.position, self._summed.position)
        terms = param.flattened(value, value.dtype, value.device)[None]
        self._kernels.reduce(param.as_segments, only(out), terms, self._spare_square, add, draw)

    def _fetch(self, stored: Tensor) -> Tensor:
        return stored.to(self._device, non_blocking=True)

    def _draw(self, *occasion: int) -> Draw | None:
        return self._counters.draw(*occasion) if self._rounds else None

    @cached_property
    def _spare_square(self) -> Tensor:
        return self.squares.new_zeros(1)


def operands_by_type(held: Sequence[Tensor | None]) -> list[Operand]:
    return [
        Operand(dtype, [one if one is not None and one.dtype == dtype else None for one in held])
        for dtype in {one.dtype: None for one in held if one is not None}
    ]
