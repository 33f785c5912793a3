"""What the compiled back ends share: their tables, and the checks of their arguments.

A compiled kernel follows raw addresses, so what torch would refuse must be refused here. It finds its work in
integer tables, in which segments are cut into pieces: the work of one thread or GPU program. Where the cuts fall
depends only on the segments, so sums taken piece by piece always repeat.
"""

from abc import abstractmethod
from collections.abc import Callable, Collection, Sequence
from enum import IntEnum
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from .interface import (
    INDEX_DIMS,
    WITH_FP32_LEAD,
    Action,
    Adam,
    Draw,
    Kernels,
    Numbering,
    Operand,
    Segment,
    Segments,
    Sgd,
    State,
    Weights,
    checked_draw,
    low_bits,
)

UNBOUNDED = 1 << 62  # the size of a numbering's first dimension
_T = TypeVar("_T")


class Format(IntEnum):
    """How values lie in memory. The first three are plain tensors, rounded to nearest even."""

    ABSENT = -1
    FP32 = 0
    BF16 = 1
    FP16 = 2
    BF16_SPLIT = 3
    FP16_BACKED = 4
    BF16_STOCHASTIC = 5
    FP16_STOCHASTIC = 6


class Column(IntEnum):
    SLOT = 0
    FIRST = 1
    OWNED = 2
    LENGTH = 3
    PARTS_COLUMN = 4
    FIRST_PIECE = 5
    KEY = 6
    BASE = 7
    SIZES = 8  # INDEX_DIMS columns, the fastest dimension first
    STRIDES = SIZES + INDEX_DIMS
    COUNT = STRIDES + INDEX_DIMS


class Update(NamedTuple):
    """The arguments of the update kernel."""

    action: Action
    format: Format
    states: int
    draw: Draw  # 32 bits, for the weights
    state_draw: Draw
    coefficients: Tensor | None
    rest: Tensor | None  # None unless there is an average to move
    # Weights, extra, the lead (the gradient, or the masters to read or write), three states and the average.
    # The lead stands in for any that is absent, so that a kernel can look up all seven.
    operands: list[Operand]


class Sum(NamedTuple):
    """The arguments of the kernel that reduces or, without parts, measures."""

    grad: Operand
    parts: Tensor | None
    squares: Tensor
    add: bool
    draw: Draw  # 32 bits


FORMATS = {torch.float32: Format.FP32, torch.bfloat16: Format.BF16, torch.float16: Format.FP16}
_WITH_EXTRA = {(torch.bfloat16, torch.int16): Format.BF16_SPLIT, (torch.float16, torch.float32): Format.FP16_BACKED}
_STOCHASTIC = FORMATS | {torch.bfloat16: Format.BF16_STOCHASTIC, torch.float16: Format.FP16_STOCHASTIC}
_FP32, _FP64 = (torch.float32,), (torch.float64,)
_SUMS = (torch.float32, torch.bfloat16)
# For each action, the numbers of states that it takes, and their types.
_STATES: dict[Action, dict[int, Collection[torch.dtype]]] = {
    Action.READ: {0: ()},
    Action.WRITE: {0: ()},
    Action.EMA: {0: ()},
    Action.ADAM: {1: (torch.int16,), 2: _FP32, 3: _FP32},
    Action.SGD: {0: (), 1: _SUMS},
}


def prepared(build: Callable[..., _T]) -> Callable[..., _T]:
    """Caches a function's results in its first argument, so that they last as long as it does."""

    def cached(owner: Segments | Operand, *args: Any) -> _T:
        if (build, args) not in owner.prepared:
            owner.prepared[build, args] = build(owner, *args)
        return owner.prepared[build, args]

    return cached


def _dimensions(numbering: Numbering) -> list[int]:
    """Sizes, then strides, with the fastest dimension made as long as it can be: unbounded if linear."""
    sizes: list[int] = []
    strides: list[int] = []
    for size, stride in zip((*numbering.sizes[:0:-1], UNBOUNDED), numbering.strides[::-1]):
        if sizes and stride == sizes[-1] * strides[-1]:
            sizes[-1] = min(sizes[-1] * size, UNBOUNDED)
        elif size != 1:
            sizes.append(size)
            strides.append(stride)
    unused = INDEX_DIMS - len(sizes)
    return sizes + [1] * unused + strides + [0] * unused


def tabulate(rows: Sequence[Segment], piece_size: int) -> tuple[np.ndarray, np.ndarray]:
    """An int64 row of `Column`s for each segment that has elements, and each piece's int32 row number."""
    table, counts, pieces = [], [], 0
    for slot, first, owned, length, column, numbering in rows:
        if length:
            key, base = numbering.key & 0xFFFFFFFF, numbering.base
            table.append([slot, first, owned, length, column, pieces, key, base, *_dimensions(numbering)])
            counts.append(-(-length // piece_size))
            pieces += counts[-1]
    return np.array(table, np.int64), np.repeat(np.arange(len(table), dtype=np.int32), counts)


@prepared
def _sizes(operand: Operand) -> np.ndarray:
    """By slot. A tensor with no memory of its own, such as a DTensor, holds nothing that a kernel can reach."""
    sizes = [0 if tensor is None else tensor.numel() for tensor in operand.tensors]
    return np.where(operand.addresses != 0, sizes, 0)


class _Reach:
    """How far some segments reach into each slot's tensor, from the `start` (a field of theirs) that indexes it."""

    def __init__(self, segments: Segments, start: str) -> None:
        rows = [row for row in segments.rows if row.length]
        if any(min(row[:5]) < 0 for row in rows):
            raise ValueError("a segment has a negative slot, offset or length")
        self.slots = np.array([row.slot for row in rows])
        self.ends = np.array([getattr(row, start) + row.length for row in rows])
        self.slot_count, self.end = int(self.slots.max(initial=-1)) + 1, int(self.ends.max(initial=0))
        self._short_slots: WeakKeyDictionary[Operand, list[int]] = WeakKeyDictionary()

    def check(
        self,
        name: str,
        operand: Operand,
        dtypes: Collection,
        lead: Operand,
        device: torch.device,
        offloadable: bool = False,
    ) -> None:
        """`operand` must cover the segments, but for those that `lead`, which is checked first, leaves out."""
        operand.check_place(name, device, offloadable)
        if operand.dtype not in dtypes or len(operand.tensors) < self.slot_count:
            found = f"it is {operand.dtype} with {len(operand.tensors)}"
            raise ValueError(f"{name} must be of a type in {list(dtypes)}, with {self.slot_count} slots; {found}")
        if (short := self._short_slots.get(operand)) is None:
            short = self._short_slots[operand] = self.slots[_sizes(operand)[self.slots] < self.ends].tolist()
        for slot in short:
            if lead.tensors[slot] is not None:
                raise ValueError(f"{name} has {_sizes(operand)[slot]} elements in slot {slot}, too few for its segment")


_reach = prepared(_Reach)


def _check(name: str, tensor: Tensor, dtypes: Collection, size: int, device: torch.device) -> None:
    if tensor.device != device:
        raise ValueError(f"a kernel's tensors must share a device: {name} is on {tensor.device}, not {device}")
    if tensor.dtype not in dtypes or tensor.numel() < size or not tensor.is_contiguous():
        raise ValueError(
            f"{name} must be contiguous, of a type in {list(dtypes)}, with at least {size} elements; "
            f"it is {tensor.dtype} with shape {tuple(tensor.shape)} and strides {tensor.stride()}"
        )


def _format(weights: Weights) -> Format:
    values, extra, draw, *_ = weights
    if extra is None:
        return (FORMATS if draw is None else _STOCHASTIC)[values.dtype]
    if (values.dtype, extra.dtype) not in _WITH_EXTRA:
        raise ValueError(f"{values.dtype} weights cannot keep their masters in {extra.dtype}: see `Weights`")
    return _WITH_EXTRA[values.dtype, extra.dtype]


class CompiledKernels(Kernels):
    required_device: torch.device | None = None  # None: whichever the call's tensors are on

    @abstractmethod
    def _run_combine(self, out: Tensor, a: Tensor, b: Tensor | None, length: int) -> None: ...

    @abstractmethod
    def _run_sum(self, segments: Segments, call: Sum) -> None: ...

    @abstractmethod
    def _run_update(self, segments: Segments, update: Update, device: torch.device) -> None: ...

    def combine(self, out: Tensor, a: Tensor, b: Tensor | None = None) -> None:
        device, length = self.required_device or out.device, out.numel()
        _check("out", out, FORMATS, a.numel(), device)
        _check("a", a, FORMATS, length, device)
        if b is not None:
            _check("b", b, FORMATS, length, device)
        if length:
            self._run_combine(out, a, b, length)

    def reduce(
        self,
        segments: Segments,
        grad: Operand,
        parts: Tensor | None,
        squares: Tensor,
        add: bool,
        draw: Draw | None = None,
    ) -> None:
        device, owned = self.required_device or squares.device, _reach(segments, "owned")
        if not owned.slot_count:
            return
        owned.check("grad", grad, FORMATS if parts is None else _SUMS, grad, device, offloadable=True)
        _check("squares", squares, _FP64, owned.slot_count, device)
        if parts is not None:
            _check("parts", parts, FORMATS, 1, device)
            columns = _reach(segments, "column").end
            if parts.dim() != 2 or parts.shape[1] < columns:
                raise ValueError(f"parts of shape {tuple(parts.shape)} must cover the segments' {columns} columns")
        self._run_sum(segments, Sum(grad, parts, squares, add, 0 if parts is None else checked_draw(draw, grad)))

    def update(
        self, action: Action, segments: Segments, weights: Weights, lead: Operand,
        table: Any = None, state: State = (), draw: Draw | None = None,
    ) -> None:  # fmt: skip
        owned = _reach(segments, "owned")
        if not owned.slot_count or lead.device is None:
            return
        values, extra, moves_masters = weights.values, weights.extra, action in WITH_FP32_LEAD
        device = self.required_device or values.device or lead.device
        if len(state) not in _STATES[action]:
            raise ValueError(f"the number of {action.name}'s states must be in {[*_STATES[action]]}, not {len(state)}")
        owned.check("lead", lead, _FP32 if moves_masters else FORMATS, lead, device, offloadable=True)
        for operand in state:
            owned.check("a state", operand, _STATES[action][len(state)], lead, device, offloadable=True)
        _reach(segments, "first").check("weights.values", values, FORMATS, lead, device)
        if extra is not None:
            owned.check("weights.extra", extra, (torch.int16, torch.float32), lead, device, offloadable=True)
        if table is not None:
            columns = len(Adam if action == Action.ADAM else Sgd)
            _check("coefficients", table, _FP32, owned.slot_count * columns, device)
            if table.shape[-1] != columns:
                raise ValueError(f"coefficients must have {columns} columns, not {table.shape[-1]}")
        average = lead if action == Action.EMA else None if moves_masters else weights.average
        if average is not None:
            if weights.rest is None:
                raise ValueError("an average needs `weights.rest`")
            owned.check("weights.average", average, _FP32, lead, device, offloadable=True)
            _check("weights.rest", weights.rest, _FP64, 1, device)
        operands = [values, extra or lead, lead, *state, *[lead] * (3 - len(state)), average or lead]
        draws = low_bits(weights.draw), checked_draw(draw, state[0]) if state else 0
        update = Update(
            action, _format(weights), len(state), *draws, table, weights.rest if average else None, operands
        )
        self._run_update(segments, update, device)
