"""The gradients of a flat buffer that has peers. They lie side by side, so that collectives can take them."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ..._distributed.process_groups import ProcessGroups
from ..._kernels.interface import Kernels, Operand, Segments
from ..._plan.flat_buffer import Bucket, Chunk, FlatBuffer, Param, runs
from ..._store.buffer import Buffer, only
from ..._store.counters import Counters
from ..._utils.private import phase
from .interface import GradStorage


class SharedGradStorage(GradStorage):
    def __init__(self, flat: FlatBuffer, kernels: Kernels, process_groups: ProcessGroups, counters: Counters) -> None:
        super().__init__(flat, kernels, process_groups, counters)
        self._reduced = Buffer.whole(flat, self._spec)
        # If only copies are added, what is accumulated is the reduced gradient itself.
        self._accumulated = None if flat.travels else self._reduced
        self._views: dict[Param, Tensor] = {}
        self.idle_views: dict[Any, Tensor] = {}  # for whoever borrows `idle_memory`

    def has_accumulator(self) -> bool:
        return self._flat.travels and self._accumulated is not None

    def memory(self, params: Iterable[Param]) -> tuple[Tensor, ...]:
        return self._reduced.flat, self.squares

    def operands(self) -> Sequence[Operand]:
        return [self._reduced.operand]

    def accumulate(self, params: list[Param], values: list[Tensor], adds: list[bool], may_keep: bool) -> None:
        outs = self._accumulators(params)
        if not (self._rounds or self._flat.offloads_gradients):
            return self.write(outs, values, adds)
        for write in zip(params, outs, values, adds):
            self._sum_into(*write)

    def destination(self, param: Param, add: bool, dtype: torch.dtype) -> Tensor | None:
        return None if self._rounds or self._flat.offloads_gradients else self._accumulators([param])[0]

    def clear(self, param: Param) -> None:
        with self._on_device(self.owned(param)) as owned:
            owned.zero_()

    def move(self, place: torch.device) -> None:
        self._views, self.idle_views = {}, {}
        for buffer in {self._reduced, self._accumulated or self._reduced}:
            buffer.move(place)

    def holds(self, param: Param, tensor: Tensor) -> bool:
        return 0 <= tensor.data_ptr() - self._reduced.flat.data_ptr() < self._reduced.nbytes

    def pack(self, out: Tensor, neighbours: Sequence[Param], add: bool) -> None:
        """Move what is accumulated into a send buffer."""
        assert self._accumulated is not None
        accumulated = self._fetch(self._accumulated.flat.narrow(0, neighbours[0].offset, len(out)))
        self._kernels.combine(out, *((out, accumulated) if add else (accumulated,)))

    def idle_memory(self, bucket: Bucket) -> Tensor | None:
        """Until its first sum arrives, the bucket's reduced gradient is idle, and may serve as its send buffer.

        On two ranks with a 16-bit wire an fp32 one is just large enough, so a queue of buckets costs no memory.
        """
        idle, wire = self._reduced.of(bucket), self._flat.family.wire_dtype
        needed = (bucket.stop - bucket.start) * wire.itemsize
        # A chunk's sum must not overwrite a later chunk that is still to be sent.
        fits = idle.nbytes == needed or (idle.nbytes > needed and len(bucket.chunks) == 1)
        return idle[: needed // idle.itemsize].view(wire) if fits and not self._flat.offloads_gradients else None

    def receive(self, bucket: Bucket, chunk: Chunk, round_number: int, add: bool, terms: Tensor) -> None:
        """Sum the ranks' terms for this rank's part of a chunk, and take the squares in the same pass."""
        with phase("halfstep.sum"):
            if chunk is bucket.chunks[0]:
                self.squares[bucket.slots].zero_()
            draw = self._draw(2, round_number, self._summed.position)
            self._kernels.reduce(chunk.reduced, self._reduced.operand, terms, self.squares, add, draw)

    def start_sharing(self) -> list[Any]:
        """Where every rank updates everything, send each the sums that the others own."""
        flat = self._flat
        chunks = [chunk for bucket in flat.buckets for chunk in bucket.chunks]
        shared = chunks if flat.travels and not flat.family.sharded else []
        if not flat.offloads_gradients:
            return [work for chunk in shared for work in self._exchange.start_gather(self._reduced.flat, chunk.bounds)]
        for bounds in (chunk.bounds for chunk in shared):
            with self._on_device(self._reduced.flat[bounds[0] : bounds[-1]]) as sums:
                for work in self._exchange.start_gather(sums, [bound - bounds[0] for bound in bounds]):
                    work.wait()
        return []

    def add_copies(self, round_number: int) -> None:
        if not (self._rounds or self._flat.offloads_gradients):
            return self._summed.sum(self._reduced.flat)
        for bucket in self._flat.buckets if self._summed.size > 1 else ():
            self._summed.sum(total := self._fetch(self._reduced.of(bucket)).float())
            for param in bucket.params:
                for run in runs(param.segments):
                    terms = total.narrow(0, param.owned.start - bucket.owned.start + run.owned, run.length)[None]
                    alone, out = Segments([run._replace(slot=0, column=0)]), only(self.owned(param))
                    self._kernels.reduce(alone, out, terms, self._spare_square, False, self._draw(3, round_number))

    def keep_one_copy(self) -> None:
        """After `add_copies`, so that it can be called again with more gradient."""
        for bucket in self._flat.buckets if self._summed.position else ():
            with self._on_device(self._reduced.of(bucket)) as sums:
                sums.zero_()

    def owned(self, param: Param) -> Tensor:
        return self._reduced.part(param)

    @contextmanager
    def _on_device(self, stored: Tensor) -> Iterator[Tensor]:
        yield (values := self._fetch(stored))
        if values is not stored:
            stored.copy_(values, non_blocking=True)

    def _accumulators(self, params: list[Param]) -> list[Tensor]:
        self._accumulated = self._accumulated or Buffer.whole(self._flat, self._spec, owned=False)
        for param in params:
            if param not in self._views:
                self._views[param] = param.shaped(self._accumulated.part(param))
        return [self._views[param] for param in params]
