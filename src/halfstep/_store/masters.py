"""An arena's weights, and whatever makes fp32 masters of them."""

from functools import partial

import torch
from torch import Tensor

from .._kernels.interface import Action, Kernels, Operand, Segment, Segments, Weights
from .._plan.arena import Arena, Code, Form, Param, runs
from .._torch.boxes import Boxed
from .buffer import Buffer, Owned, fill
from .unsettled import Unsettled


class Masters:
    def __init__(self, arena: Arena, kernels: Kernels) -> None:
        self._arena, self._kernels, self._device = arena, kernels, arena.forms.weights.place
        self.weights = Buffer.in_weight_space(arena, arena.forms.weights)
        self.weights.flat.zero_()
        self._extra = arena.forms.masters and Buffer.in_owned_space(arena, arena.forms.masters)
        self.views = [self._own_view(param) for param in arena.params]  # the memory that each Parameter must use
        self.unsettled = Unsettled(arena, self.weights, self._extra, kernels) if self._extra else None

    def footprint(self) -> dict[str, int]:
        extra = self._extra.flat.nbytes + self.unsettled.nbytes if self._extra and self.unsettled else 0
        return {"weights": self.weights.flat.nbytes, "masters": extra}

    def operands(self, draw: int | None = None) -> Weights:
        stochastic = self.weights.form.code is Code.STOCHASTIC
        return Weights(self.weights.operand, self._extra.operand if self._extra else None, draw if stochastic else None)

    def to_update(self, draw: int, active: Tensor) -> Weights:
        """`operands` for a kernel that writes the `active` slots, and takes their checksums as it does."""
        checksums = self.unsettled.checksums if self.unsettled else None
        return self.operands(draw)._replace(prints=None if checksums is None else checksums.masked_fill_(active, 0))

    def checksum(self, param: Param) -> int:
        """Of all the weights that this rank holds of a parameter."""
        checksum = torch.zeros(1, dtype=torch.int32, device=self._device)
        weights = _only(self.weights.parts[param.slot])
        self._kernels.update(Action.CHECKSUM, _all_of(param), Weights(weights, prints=checksum), weights)
        return int(checksum)

    def read(self, param: Param) -> Owned:
        return Owned(param, torch.float32, partial(self._convert, param))

    def write(self, param: Param, source: Boxed) -> None:
        """Set the masters and weights that this rank updates. Their owners must then send the others."""
        for run in runs(param.segments):
            self._convert(param, run, source)
        self._note_overwritten()

    def assign(self, param: Param, values: Tensor) -> None:
        """Set the master and the weight from values for this rank's whole part."""
        extra = self._split(param, values)
        if self._extra is not None:
            self._extra.parts[param.slot][:] = 0 if extra is None else extra
        self._note_overwritten()

    def load(self, param: Param, values: Tensor) -> None:
        """As `assign`, but not yet for good, and an element that keeps its 16-bit weight keeps its master."""
        if self.unsettled is None or values.dtype != self.weights.form.dtype:
            extra = self._split(param, values)
            return self.unsettled.load(param, extra) if self.unsettled else None
        unsettled, before = self.unsettled, param.owned_part(self.weights.parts[param.slot])
        unsettled.note(param, unsettled.compare(param), load_undone=False)
        kept = [unsettled.extra(param, run).to(self._device) for run in param.segments]
        fresh = self._split(param, values)
        if kept and unsettled.compare(param).from_update:
            same = before == param.owned_part(self.weights.parts[param.slot])
            return unsettled.load(param, torch.where(same, torch.cat(kept), 0 if fresh is None else fresh))
        unsettled.load(param, None)

    def lend(self) -> Buffer:
        """All masters as plain fp32: themselves if they are kept so, or else a copy. Follow with `take_back`."""
        plain = Form(torch.float32, self._device)
        if self._extra is not None and self._extra.form == plain:
            return self._extra
        if self.weights.form == plain and not self._arena.family.sharded:
            return self.weights
        lent = Buffer.in_owned_space(self._arena, plain)
        for bucket in self._arena.buckets:
            for parcel in bucket.parcels:
                self._kernels.update(Action.READ, parcel.updated, self.operands(), lent.operand)
        return lent

    def take_back(self, lent: Buffer, draw: int, segments: Segments) -> None:
        self._note_overwritten()
        if lent is not self.weights:
            self._kernels.update(Action.WRITE, segments, self.operands(draw), lent.operand)

    def renew_view(self, param: Param) -> Tensor:
        self.views[param.slot] = self._own_view(param)
        return self.views[param.slot]

    def _own_view(self, param: Param) -> Tensor:
        """A storage of its own on the same memory, so that saving one weight does not save them all."""
        flat = self.weights.flat
        memory = flat.untyped_storage()[flat.itemsize * param.offset : flat.itemsize * (param.offset + param.size)]
        return flat.new_empty(0).set_(memory, 0, param.shape, param.strides)

    def _split(self, param: Param, values: Tensor) -> Tensor | None:
        """Set the weights, and return the owned part of what makes masters of them. None stands for zeros."""
        if self._extra is None or values.dtype == self.weights.form.dtype:
            self.views[param.slot].copy_(values.detach())
            is_plain = self._extra is not None and self._extra.form.code is Code.PLAIN
            return param.owned_part(self.weights.parts[param.slot]).float() if is_plain else None
        extra = torch.empty(param.size, dtype=self._extra.form.dtype, device=self._device)
        weights = Weights(_only(self.weights.parts[param.slot]), _only(extra))
        flat = param.flattened(values, torch.float32, self._device)
        self._kernels.update(Action.WRITE, _all_of(param), weights, _only(flat))
        return param.owned_part(extra)

    def _note_overwritten(self) -> None:
        if self.unsettled:
            self.unsettled.note_overwritten()

    def _convert(self, param: Param, run: Segment, source: Boxed | None = None) -> Tensor:
        """One run's masters in fp32: read or, with a `source`, written, rounding to nearest."""
        alone, values = run._replace(slot=0, owned=0), torch.empty(run.length, dtype=torch.float32, device=self._device)
        if source is None:
            extra = _only(self.unsettled.extra(param, run)) if self.unsettled else None
        else:
            fill(param, [alone], values, source)
            extra = _only(self._extra.parts[param.slot].narrow(0, run.owned, run.length)) if self._extra else None
        weights = Weights(_only(self.weights.parts[param.slot]), extra)
        self._kernels.update(Action.READ if source is None else Action.WRITE, Segments([alone]), weights, _only(values))
        return values


def _only(tensor: Tensor) -> Operand:
    return Operand(tensor.dtype, [tensor])


def _all_of(param: Param) -> Segments:
    return Segments([Segment(0, 0, 0, param.size)])
