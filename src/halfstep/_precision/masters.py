"""A flat buffer's weights, and whatever makes fp32 masters of them.

The weight is the truth: a master is made from the weight as it is now, by the rule in the kernels' `Weights`. So
nothing here follows edits.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from .._kernels.interface import Action, Draw, Kernels, Segment, Segments, Weights
from .._plan.flat_buffer import Bucket, BufferSpec, Encoding, FlatBuffer, Param, runs
from .._store.buffer import Buffer, Owned, fp32_run, only
from .._utils.private import local_part, point_at
from .._utils.regions import Regions
from .._utils.tensors import same_bits


class _Replaced(NamedTuple):
    """What a parameter held before a `load_state_dict`, on the host."""

    weights: Tensor
    extra: Tensor


class Masters:
    def __init__(self, flat: FlatBuffer, kernels: Kernels) -> None:
        self._flat, self._kernels, self._device = flat, kernels, flat.specs.weights.place
        self.weights = Buffer(flat, flat.specs.weights, owned=False)
        self._extra = flat.specs.masters and Buffer(flat, flat.specs.masters, owned=True)
        self.views: dict[Param, Tensor] = {}  # the memory that each Parameter must use
        self.replaced: dict[Param, _Replaced] = {}  # by the first load since the masters were last written

    def take_weights(self) -> None:
        """A bucket at a time, so that the model's own memory is freed as this grows."""
        for bucket in self._flat.buckets:
            self.weights.allocate([bucket]).zero_()
            if self._extra:
                self._extra.allocate([bucket])
            for param in bucket.params:
                view = self.renew_view(param)
                self.assign(param, local_part(param.tensor))
                point_at(param.tensor, view)

    def renew_view(self, param: Param) -> Tensor:
        """A storage of its own on the same memory, so that saving one weight does not save them all."""
        part = self.weights.part(param)
        start = part.storage_offset() * part.itemsize
        memory = part.untyped_storage()[start : start + param.padded_size * part.itemsize]
        self.views[param] = part.new_empty(0).set_(memory, 0, param.shape, param.strides)
        return self.views[param]

    def move(self, place: torch.device, weights_too: bool) -> None:
        """The caller points the parameters at the new `views`."""
        if self._extra:
            self._extra.move(place)
        if weights_too:
            self.weights.move(place)
            for param in self._flat.params:
                self.renew_view(param)

    def operands(self, draw: Draw | None = None) -> Weights:
        stochastic = self.weights.spec.code is Encoding.STOCHASTIC
        return Weights(self.weights.operand, self._extra.operand if self._extra else None, draw if stochastic else None)

    def read(self, param: Param) -> Owned:
        return Owned(param, torch.float32, partial(self._read_run, param))

    def write(self, param: Param, source: Regions) -> None:
        """Set the masters and weights that this rank updates. Their owners must then send the others."""
        for run in runs(param.segments):
            extra = self._extra.run(param, run) if self._extra else None
            self._convert(Action.WRITE, param, run, extra, fp32_run(param, run, source))

    def refine(self, param: Param, source: Regions) -> None:
        """Take those of these masters that round to the weights, which stay as they are."""
        for run in runs(param.segments) if self._extra else ():
            assert self._extra is not None
            weights = self.weights.get(param, run)
            rounded, extra = torch.empty_like(weights), torch.empty_like(weights, dtype=self._extra.spec.dtype)
            whole = Segments([Segment(0, 0, 0, run.length)])
            self._kernels.update(
                Action.WRITE, whole, Weights(only(rounded), only(extra)), only(fp32_run(param, run, source))
            )
            self._extra.put(param, run, extra.where(rounded == weights, self._extra.get(param, run)))

    def assign(self, param: Param, values: Tensor) -> None:
        """Set the master and the weight from values for this rank's whole part."""
        flat = self._flattened(param, values)
        if self._extra:
            for run in runs(param.segments):
                self._extra.put(param, run, self._split(param, run, flat))
        self._set_other_weights(param, flat)

    def load(self, param: Param, values: Tensor) -> None:
        """As `assign`. Loading the 16-bit weights that an earlier load replaced brings their masters back."""
        if self._extra is None:
            return self.assign(param, values)
        if param not in self.replaced:
            self.replaced[param] = self._copy_aside(param)
        self.assign(param, values)
        if values.dtype == self.weights.spec.dtype and self._has_weights_of(param, self.replaced[param]):
            self._bring_back(param, self.replaced[param])

    def offer(self, param: Param, values: Tensor) -> None:
        """Masters for the present weights, if they round to those, or else for weights that `load` may yet bring."""
        if self._extra:
            before = self._copy_aside(param)
            self.assign(param, values)
            if not self._has_weights_of(param, before):
                self.replaced[param] = self._copy_aside(param)
                self.weights.part(param).copy_(before.weights)
                self._bring_back(param, before)
            else:
                self.replaced.pop(param, None)

    @contextmanager
    def undoing_loads(self) -> Iterator[None]:
        """The caller puts the weights back."""
        outer, self.replaced = self.replaced, {}
        try:
            yield
        finally:
            for param, replaced in self.replaced.items():
                self._bring_back(param, replaced)
            self.replaced = outer

    def lend(self, buckets: Sequence[Bucket]) -> Buffer:
        """Masters as plain fp32: themselves if they are kept so, or else a copy. Follow with `take_back`."""
        plain = BufferSpec(torch.float32, self._device)
        if self.weights.spec == plain and not self._flat.family.sharded:
            return self.weights
        if (lent := self._extra) is None or lent.spec != plain:
            lent = Buffer(self._flat, plain, owned=True)
            lent.allocate(buckets)
        for chunk in (chunk for bucket in buckets for chunk in bucket.chunks):
            self._kernels.update(Action.READ, chunk.updated, self.operands(), lent.operand)
        return lent

    def take_back(self, lent: Buffer, draw: Draw, segments: Segments) -> None:
        if lent is not self.weights:
            self._kernels.update(Action.WRITE, segments, self.operands(draw), lent.operand)

    def _copy_aside(self, param: Param) -> _Replaced:
        assert self._extra is not None
        # By way of the device, whose kernels may still be writing to pinned memory.
        extra = [self._extra.get(param, run).to("cpu", copy=True) for run in runs(param.segments)]
        weights = self.weights.part(param).to("cpu", copy=True)
        return _Replaced(weights, torch.cat([self._extra.part(param).new_empty(0, device="cpu"), *extra]))

    def _has_weights_of(self, param: Param, aside: _Replaced) -> bool:
        return same_bits(self.weights.part(param).cpu(), aside.weights)

    def _bring_back(self, param: Param, aside: _Replaced) -> None:
        assert self._extra is not None
        for run in runs(param.segments):
            self._extra.put(param, run, aside.extra.narrow(0, run.owned, run.length))

    def _flattened(self, param: Param, values: Tensor) -> Tensor:
        dtype = values.dtype if values.dtype == self.weights.spec.dtype else torch.float32
        return param.flattened(values, dtype, self._device)

    def _split(self, param: Param, run: Segment, flat: Tensor) -> Tensor:
        """Set a run's weights from the parameter's `flat` values, and return what makes masters of them."""
        assert self._extra is not None
        extra = torch.empty(run.length, dtype=self._extra.spec.dtype, device=self._device)
        self._convert(Action.WRITE, param, run, extra, flat.narrow(0, run.first, run.length).float())
        return extra

    def _set_other_weights(self, param: Param, flat: Tensor) -> None:
        """Those without a master here, rounded as their owners round them."""
        if self._extra is None or flat.dtype == self.weights.spec.dtype:
            self.weights.part(param).copy_(flat)
        elif param.owned_size < param.size:
            for run in runs([param.all_of_it]):
                self._split(param, run, flat)

    def _read_run(self, param: Param, run: Segment) -> Tensor:
        values = torch.empty(run.length, dtype=torch.float32, device=self._device)
        self._convert(Action.READ, param, run, self._extra.get(param, run) if self._extra else None, values)
        return values

    def _convert(self, action: Action, param: Param, run: Segment, extra: Tensor | None, values: Tensor) -> None:
        """Between one run's weights and `extra`, and its fp32 `values`, rounding to nearest."""
        weights = Weights(only(self.weights.part(param)), None if extra is None else only(extra))
        self._kernels.update(action, Segments([run._replace(slot=0, owned=0)]), weights, only(values))
