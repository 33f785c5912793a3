"""Operands and segments as integer tables. Segments are cut into pieces: the work of one thread or GPU program.

Where the cuts fall depends only on the segments, so sums taken piece by piece always repeat.
"""

from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any, TypeVar

import numpy as np

from .interface import INDEX_DIMS, Numbering, Operand, Segment, Segments

UNBOUNDED = 1 << 62  # the size of a numbering's first dimension
_T = TypeVar("_T")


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


def prepared(build: Callable[..., _T]) -> Callable[..., _T]:
    """Caches a function's results in its first argument, so that they last as long as it does."""

    def cached(owner: Segments | Operand, *args: Any) -> _T:
        if (build, args) not in owner.prepared:
            owner.prepared[build, args] = build(owner, *args)
        return owner.prepared[build, args]

    return cached


@prepared
def addresses(operand: Operand) -> np.ndarray:
    """By slot. A kernel leaves out a slot whose address is 0."""
    return np.array([0 if tensor is None else tensor.data_ptr() for tensor in operand.tensors], np.int64)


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
