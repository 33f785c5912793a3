"""A buffer, and the runs of values that are read from it."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from .._kernels.interface import Operand, Segment
from .._plan.flat_buffer import Bucket, BufferSpec, FlatBuffer, Param, runs
from .._utils.pinned import pinned_zeros
from .._utils.regions import Regions


class Buffer:
    """One kind of value for the parameters of a flat buffer, in a type, a place and a code.

    It is allocated a few whole buckets at a time, so that a model can move in or out by parts. In host memory
    it is only ever reached by the device's kernels and copies, which keeps every access in the stream's order.
    """

    def __init__(self, flat: FlatBuffer, spec: BufferSpec, owned: bool) -> None:
        self.spec, self._owned, self._device = spec, owned, flat.specs.weights.place
        self._parts: list[Tensor | None] = [None] * len(flat.params)
        self._allocations: list[tuple[Sequence[Bucket], Tensor]] = []
        self._memory: dict[Bucket, Tensor] = {}

    @classmethod
    def whole(cls, flat: FlatBuffer, spec: BufferSpec, owned: bool = True) -> "Buffer":
        buffer = cls(flat, spec, owned)
        buffer.allocate(flat.buckets)
        return buffer

    def allocate(self, buckets: Sequence[Bucket]) -> Tensor:
        """One allocation, for neighbouring buckets."""
        size, (dtype, place, _) = self._span(buckets[-1]).stop - self._span(buckets[0]).start, self.spec
        on_device = place == self._device
        allocation = (
            torch.empty(size, dtype=dtype, device=place) if on_device else pinned_zeros(size, dtype, self._device)
        )
        self._allocations.append((buckets, allocation))
        self._cut(buckets, allocation)
        return allocation

    def move(self, place: torch.device) -> None:
        """Go to the host and back, unless it is there anyway. Views that were taken earlier stay behind."""
        for at, (buckets, allocation) in enumerate(self._allocations) if self.spec.place == self._device else ():
            self._allocations[at] = buckets, allocation.to(place)
            self._cut(*self._allocations[at])

    @property
    def flat(self) -> Tensor:
        """Of a buffer that is one allocation."""
        ((_, allocation),) = self._allocations
        return allocation

    @property
    def nbytes(self) -> int:
        return sum(allocation.nbytes for _, allocation in self._allocations)

    @cached_property
    def operand(self) -> Operand:
        return Operand(self.spec.dtype, self._parts)

    def of(self, bucket: Bucket) -> Tensor:
        return self._memory[bucket]

    def part(self, param: Param) -> Tensor:
        part = self._parts[param.slot]
        assert part is not None
        return part

    def run(self, param: Param, run: Segment) -> Tensor:
        """A view, for a kernel."""
        return self.part(param).narrow(0, run.owned if self._owned else run.first, run.length)

    def get(self, param: Param, run: Segment) -> Tensor:
        """On the device, perhaps as a view."""
        return self.run(param, run).to(self._device)

    def put(self, param: Param, run: Segment, values: Tensor) -> None:
        self.run(param, run).copy_(values.to(self._device).to(self.spec.dtype))

    def _span(self, bucket: Bucket) -> slice:
        return bucket.owned if self._owned else slice(bucket.start, bucket.stop)

    def _cut(self, buckets: Sequence[Bucket], allocation: Tensor) -> None:
        vars(self).pop("operand", None)
        start = self._span(buckets[0]).start
        for bucket in buckets:
            span = self._span(bucket)
            self._memory[bucket] = allocation[span.start - start : span.stop - start]
            for param in bucket.params:
                first, size = (param.owned.start, param.owned_size) if self._owned else (param.offset, param.size)
                self._parts[param.slot] = allocation.narrow(0, first - start if size else 0, size)


class Owned(NamedTuple):
    """A value for each element of a parameter, of which this rank has those that it updates."""

    param: Param
    dtype: torch.dtype
    read: Callable[[Segment], Tensor]  # one run, perhaps as a view

    @classmethod
    def of(cls, param: Param, values: Tensor) -> "Owned":
        return cls(param, values.dtype, lambda run: values.narrow(0, run.owned, run.length))

    def in_regions(self, segments: Iterable[Segment]) -> Regions:
        """To be gone through once. A run is read when it is reached."""
        regions = (region for run in runs(segments) for region in self.param.regions(run, self.read(run)))
        return Regions(self.param.role.shape, self.dtype, regions)


def fill(param: Param, segments: Iterable[Segment], owned: Tensor, source: Regions) -> Tensor:
    """Read these segments of a whole tensor into their places in `owned`."""
    for region in Owned.of(param, owned).in_regions(segments).regions:
        source.read_into(region)
    return owned


def fp32_run(param: Param, run: Segment, source: Regions | None) -> Tensor:
    """One run of a whole tensor, on the device. Zeros stand for none."""
    values = torch.zeros(run.length, dtype=torch.float32, device=param.flat.specs.weights.place)
    return values if source is None else fill(param, [run._replace(owned=0)], values, source)


def only(tensor: Tensor) -> Operand:
    return Operand(tensor.dtype, [tensor])
