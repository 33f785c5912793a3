"""An arena's weights, and whatever makes fp32 masters of them."""

from functools import partial

import torch
from torch import Tensor

from .._kernels.interface import Action, Kernels, Operand, Segment, Segments, Weights
from .._plan.arena import Arena, Code, Form, Param, runs
from .._torch.boxes import Boxed
from .._torch.tensors import bytes_in
from .buffer import Buffer, Owned, fill


class Masters:
    def __init__(self, arena: Arena, kernels: Kernels) -> None:
        self._arena, self._kernels, self._device = arena, kernels, arena.forms.weights.place
        self.weights = Buffer.in_weight_space(arena, arena.forms.weights)
        self.weights.flat.zero_()
        self._extra = arena.forms.masters and Buffer.in_owned_space(arena, arena.forms.masters)
        self.views = [self._own_view(param) for param in arena.params]  # the memory that each Parameter must use
        # A split master cannot tell which of its elements were edited. After a parameter's first edit a copy
        # of its weights can, so that a clamp after every step does not keep rounding the whole master.
        self._before_edit: dict[Param, Tensor] = {}

    def footprint(self) -> dict[str, int]:
        extra = bytes_in([self._extra and self._extra.flat, list(self._before_edit.values())])
        return {"weights": self.weights.flat.nbytes, "masters": extra}

    def operands(self, draw: int | None = None) -> Weights:
        stochastic = self.weights.form.code is Code.STOCHASTIC
        return Weights(self.weights.operand, self._extra.operand if self._extra else None, draw if stochastic else None)

    def read(self, param: Param) -> Owned:
        return Owned(param, torch.float32, partial(self._convert, param))

    def write(self, param: Param, source: Boxed) -> None:
        """Set the masters and weights that this rank updates. Their owners must then send the others."""
        for run in runs(param.segments):
            self._convert(param, run, source)

    def assign(self, param: Param, values: Tensor) -> None:
        """Set the master and the weight from values for this rank's whole part."""
        if self._extra is None or values.dtype == self.weights.form.dtype:
            self.views[param.slot].copy_(values.detach())
            if self._extra is not None:
                is_split = self._extra.form.code is Code.LOW_BITS
                self._extra.parts[param.slot][:] = 0 if is_split else self._owned_weights(param)
        else:
            extra = self._extra.flat.new_empty(param.size)
            weights = Weights(_only(self.weights.parts[param.slot]), _only(extra))
            flat = param.flattened(values, torch.float32, self._device)
            self._kernels.update(Action.WRITE, Segments([Segment(0, 0, 0, param.size)]), weights, _only(flat))
            self._extra.parts[param.slot].copy_(param.owned_part(extra))
        if param in self._before_edit:
            self._before_edit[param] = self._owned_weights(param)

    def edit(self, param: Param, values: Tensor) -> None:
        """As `assign`, but an element that keeps its 16-bit weight keeps its master."""
        if values.dtype != self.weights.form.dtype:
            return self.assign(param, values)
        before = self._owned_weights(param)
        self.views[param.slot].copy_(values.detach())
        self.adopt(param, before)

    def adopt(self, param: Param, before: Tensor | None = None) -> None:
        """Replace the masters of the elements whose weight has changed."""
        if self._extra is None:
            return
        extra, weights = self._extra.parts[param.slot], self._owned_weights(param)
        if self._extra.form.code is Code.PLAIN:
            extra.copy_(torch.where(extra.to(weights.dtype) == weights, extra, weights))
            return
        if before is None or param in self._before_edit:
            before, self._before_edit[param] = self._before_edit.get(param), weights
        extra.zero_() if before is None else extra.masked_fill_(before != weights, 0)

    def note_written(self) -> None:
        for param in self._before_edit:
            self._before_edit[param] = self._owned_weights(param)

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
        if lent is not self.weights:
            self._kernels.update(Action.WRITE, segments, self.operands(draw), lent.operand)

    def _own_view(self, param: Param) -> Tensor:
        """A storage of its own on the same memory, so that saving one weight does not save them all."""
        flat = self.weights.flat
        memory = flat.untyped_storage()[flat.itemsize * param.offset : flat.itemsize * (param.offset + param.size)]
        return flat.new_empty(0).set_(memory, 0, param.shape, param.strides)

    def _owned_weights(self, param: Param) -> Tensor:
        return param.owned_part(self.weights.parts[param.slot])

    def _convert(self, param: Param, run: Segment, source: Boxed | None = None) -> Tensor:
        """One run's masters in fp32: read or, with a `source`, written, rounding to nearest."""
        alone, values = run._replace(slot=0, owned=0), torch.empty(run.length, dtype=torch.float32, device=self._device)
        if source is not None:
            fill(param, [alone], values, source)
        extra = _only(self._extra.parts[param.slot].narrow(0, run.owned, run.length)) if self._extra else None
        weights = Weights(_only(self.weights.parts[param.slot]), extra)
        self._kernels.update(Action.READ if source is None else Action.WRITE, Segments([alone]), weights, _only(values))
        return values


def _only(tensor: Tensor) -> Operand:
    return Operand(tensor.dtype, [tensor])
