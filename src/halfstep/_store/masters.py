"""An arena's weights, and whatever makes fp32 masters of them."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from .._kernels.interface import Action, Draw, Kernels, Segment, Segments, Weights
from .._plan.arena import Arena, Bucket, Code, Form, Param, runs
from .._torch.boxes import Boxed
from .._torch.private import local_part, point_at
from .buffer import Buffer, Owned, fp32_run, only
from .unsettled import Unsettled


class Masters:
    def __init__(self, arena: Arena, kernels: Kernels) -> None:
        self._arena, self._kernels, self._device = arena, kernels, arena.forms.weights.place
        self.weights = Buffer(arena, arena.forms.weights, owned=False)
        self._extra = arena.forms.masters and Buffer(arena, arena.forms.masters, owned=True)
        self.views: dict[Param, Tensor] = {}  # the memory that each Parameter must use
        self.unsettled = Unsettled(arena, self.weights, self._extra, kernels) if self._extra else None

    def take_weights(self) -> None:
        """A bucket at a time, so that the model's own memory is freed as this grows."""
        for bucket in self._arena.buckets:
            self.weights.allocate([bucket]).zero_()
            if self._extra:
                self._extra.allocate([bucket])
            for param in bucket.params:
                view = self.renew_view(param)
                self.assign(param, local_part(param.tensor))
                point_at(param.tensor, view)
        if self.unsettled:
            self.unsettled.note_written()

    def renew_view(self, param: Param) -> Tensor:
        """A storage of its own on the same memory, so that saving one weight does not save them all."""
        part = self.weights.part(param)
        start = part.storage_offset() * part.itemsize
        memory = part.untyped_storage()[start : start + param.padded_size * part.itemsize]
        self.views[param] = part.new_empty(0).set_(memory, 0, param.shape, param.strides)
        return self.views[param]

    def move(self, place: torch.device, weights_too: bool) -> None:
        """The caller points the parameters at the new `views`."""
        if self._extra and self.unsettled:
            self._extra.move(place)
            self.unsettled.move(place)
        if weights_too:
            self.weights.move(place)
            for param in self._arena.params:
                self.renew_view(param)

    def operands(self, draw: Draw | None = None) -> Weights:
        stochastic = self.weights.form.code is Code.STOCHASTIC
        return Weights(self.weights.operand, self._extra.operand if self._extra else None, draw if stochastic else None)

    def to_update(self, draw: Draw) -> Weights:
        """`operands` for a kernel that takes the checksums of what it writes. The caller clears those."""
        return self.operands(draw)._replace(prints=self.unsettled.checksums if self.unsettled else None)

    def checksum(self, param: Param) -> int:
        """Of all the weights that this rank holds of a parameter."""
        checksum, weights = torch.zeros(1, dtype=torch.int32, device=self._device), only(self.weights.part(param))
        self._kernels.update(Action.CHECKSUM, Segments([param.all_of_it]), Weights(weights, prints=checksum), weights)
        return int(checksum)

    def read(self, param: Param) -> Owned:
        return Owned(param, torch.float32, partial(self._read_run, param))

    def write(self, param: Param, source: Boxed) -> None:
        """Set the masters and weights that this rank updates. Their owners must then send the others."""
        for run in runs(param.segments):
            extra = self._extra.run(param, run) if self._extra else None
            self._convert(Action.WRITE, param, run, extra, fp32_run(param, run, source))
        self._note_overwritten()

    def assign(self, param: Param, values: Tensor) -> None:
        """Set the master and the weight from values for this rank's whole part."""
        flat = self._flattened(param, values)
        if self._extra:
            for run in runs(param.segments):
                self._extra.put(param, run, self._split(param, run, flat))
        self._set_other_weights(param, flat)
        self._note_overwritten()

    def load(self, param: Param, values: Tensor) -> None:
        """As `assign`, but not yet for good, and an element that keeps its 16-bit weight keeps its master."""
        flat, unsettled, extras = self._flattened(param, values), self.unsettled, []
        is_narrow = flat.dtype == self.weights.form.dtype
        if unsettled and is_narrow:
            unsettled.note(param, unsettled.compare(param), load_undone=False)
        for run in runs(param.segments) if unsettled else ():
            before, kept = self.weights.get(param, run).clone(), unsettled.extra(param, run)  # type: ignore[union-attr]
            extra = self._split(param, run, flat)
            extras.append(
                (torch.where(before == self.weights.get(param, run), kept, extra) if is_narrow else extra).cpu()
            )
        self._set_other_weights(param, flat)
        if unsettled:
            is_back = not extras or (is_narrow and not unsettled.compare(param).from_update)
            unsettled.load(param, None if is_back else torch.cat(extras))

    def lend(self, buckets: Sequence[Bucket]) -> Buffer:
        """Masters as plain fp32: themselves if they are kept so, or else a copy. Follow with `take_back`."""
        plain = Form(torch.float32, self._device)
        if self._extra is not None and self._extra.form == plain:
            return self._extra
        if self.weights.form == plain and not self._arena.family.sharded:
            return self.weights
        lent = Buffer(self._arena, plain, owned=True)
        lent.allocate(buckets)
        for parcel in (parcel for bucket in buckets for parcel in bucket.parcels):
            self._kernels.update(Action.READ, parcel.updated, self.operands(), lent.operand)
        return lent

    def take_back(self, lent: Buffer, draw: Draw, segments: Segments) -> None:
        self._note_overwritten()
        if lent is not self.weights:
            self._kernels.update(Action.WRITE, segments, self.operands(draw), lent.operand)

    def _flattened(self, param: Param, values: Tensor) -> Tensor:
        dtype = values.dtype if values.dtype == self.weights.form.dtype else torch.float32
        return param.flattened(values, dtype, self._device)

    def _split(self, param: Param, run: Segment, flat: Tensor) -> Tensor:
        """Set a run's weights from the parameter's `flat` values, and return what makes masters of them."""
        assert self._extra is not None
        extra = torch.empty(run.length, dtype=self._extra.form.dtype, device=self._device)
        self._convert(Action.WRITE, param, run, extra, flat.narrow(0, run.first, run.length).float())
        return extra

    def _set_other_weights(self, param: Param, flat: Tensor) -> None:
        """Those without a master here, rounded as their owners round them."""
        if self._extra is None or flat.dtype == self.weights.form.dtype:
            self.weights.part(param).copy_(flat)
        elif param.owned_size < param.size:
            for run in runs([param.all_of_it]):
                self._split(param, run, flat)

    def _read_run(self, param: Param, run: Segment) -> Tensor:
        values = torch.empty(run.length, dtype=torch.float32, device=self._device)
        self._convert(Action.READ, param, run, self.unsettled.extra(param, run) if self.unsettled else None, values)
        return values

    def _convert(self, action: Action, param: Param, run: Segment, extra: Tensor | None, values: Tensor) -> None:
        """Between one run's weights and `extra`, and its fp32 `values`, rounding to nearest."""
        weights = Weights(only(self.weights.part(param)), None if extra is None else only(extra))
        self._kernels.update(action, Segments([run._replace(slot=0, owned=0)]), weights, only(values))

    def _note_overwritten(self) -> None:
        if self.unsettled:
            self.unsettled.note_overwritten()
