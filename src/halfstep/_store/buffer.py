"""A buffer, and the runs of values that are read from it."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from .._kernels.interface import Operand, Segment
from .._plan.arena import Arena, Form, Param, runs
from .._torch.boxes import Boxed


class Buffer:
    """One kind of value for the parameters of an arena, in a type, a place and a code."""

    def __init__(self, form: Form, size: int, spans: Iterable[slice]) -> None:
        self.form = form
        self.flat = torch.empty(size, dtype=form.dtype, device=form.place)
        self.parts = [self.flat[span] for span in spans]  # by slot
        self.operand = Operand(form.dtype, self.parts)

    @classmethod
    def in_owned_space(cls, arena: Arena, form: Form) -> "Buffer":
        return cls(form, arena.owned_size, (param.owned for param in arena.params))

    @classmethod
    def in_weight_space(cls, arena: Arena, form: Form) -> "Buffer":
        return cls(form, arena.size, (slice(param.offset, param.offset + param.size) for param in arena.params))


class Owned(NamedTuple):
    """A value for each element of a parameter, of which this rank has those that it updates."""

    param: Param
    dtype: torch.dtype
    read: Callable[[Segment], Tensor]  # one run, perhaps as a view

    @classmethod
    def of(cls, param: Param, values: Tensor) -> "Owned":
        return cls(param, values.dtype, lambda run: values.narrow(0, run.owned, run.length))

    def boxed(self, segments: Iterable[Segment]) -> Boxed:
        """To be gone through once. A run is read when it is reached."""
        boxes = (box for run in runs(segments) for box in self.param.boxes(run, self.read(run)))
        return Boxed(self.param.role.shape, self.dtype, boxes)


def fill(param: Param, run: Segment, values: Tensor, source: Boxed) -> Tensor:
    """Read a run from a whole tensor into `values`."""
    for box in param.boxes(run, values):
        source.read_into(box)
    return values
