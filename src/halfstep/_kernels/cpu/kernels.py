"""The CPU back end: compiles the loops that are used, and shares their work out among threads."""

import contextlib
import functools
import itertools
import os
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, NamedTuple, get_args

import numba
import numpy as np
import torch
from torch import Tensor

from .. import Unavailable, decision, packed
from ..compiled import FORMATS, Column, CompiledKernels, Format, Sum, Update, prepared, tabulate
from ..interface import PLACE_STEP, Action, Adam, Noise, Operand, Segments, Sgd
from . import formats, intrinsics, loops, vectors
from .loops import PIECE_SIZE, Loop

_ELEMENTS_PER_THREAD = 1 << 18  # below this, waking a thread costs more than it saves
# Compiled into the loops from other files, so a change must rename the cache.
_ENUMS = [list(kind) for kind in (Adam, Sgd, Column, Format, Action, Noise)]
_NUMBERS = [PLACE_STEP, packed.V_ZERO, packed.OFFSET_ZERO, packed.NON_FINITE]
_CODE = [Path(str(module.__file__)).read_bytes() for module in (formats, intrinsics, vectors)]
_CONSTANTS = zlib.crc32(repr([_ENUMS, _NUMBERS, _CODE]).encode())


@functools.cache
def _compile(factory: Callable[..., Loop], *variant: int) -> Loop:
    loop = factory(*map(int, variant))
    # A cache file for each variant: ranks that compile different ones at once would mix up a shared index.
    loop.__qualname__ = "_".join([factory.__name__, *(str(int(v) + 1) for v in variant), f"{_CONSTANTS:x}"])
    lengths = [len(get_args(kind)) for name, kind in loop.__annotations__.items() if name != "return"]
    signature = tuple(numba.types.UniTuple(numba.int64, length) if length else numba.int64 for length in lengths)

    def build(cache: bool) -> Loop:
        dispatcher: Any = numba.njit(cache=cache, nogil=True, error_model="numpy")(loop)
        dispatcher.compile(signature)
        dispatcher.disable_compile()
        return dispatcher

    with contextlib.suppress(Exception):  # the cache may be read-only, full or damaged
        return build(cache=True)
    try:
        return build(cache=False)
    except Exception as error:
        raise Unavailable from error


@functools.cache
def _pool() -> ThreadPoolExecutor:
    """Not Numba's own threads, whose OpenMP can clash with torch's and does not survive a fork."""
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="halfstep-kernel")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)


def _share_out(loop: Loop, elements: int, args: tuple[Any, ...], starts: np.ndarray | None = None) -> None:
    """Give each thread an equal range of the elements or, with `starts`, of the pieces that start at those."""
    threads = min(torch.get_num_threads(), elements // _ELEMENTS_PER_THREAD)
    if threads <= 1:
        loop(0, elements if starts is None else len(starts), *args)
    else:
        shares = [elements * share // threads for share in range(threads + 1)]
        _run_ranges(loop, shares if starts is None else np.searchsorted(starts, shares).tolist(), args)


def _run_ranges(loop: Loop, bounds: list[int], args: tuple[Any, ...]) -> None:
    """Each range is taken once, by whichever thread is free; this one takes what no other does."""
    ranges = iter(list(itertools.pairwise(bounds)))

    def work() -> None:
        for begin, end in ranges:
            loop(begin, end, *args)

    helpers = []
    try:
        with contextlib.suppress(RuntimeError):  # a pool refuses work while the interpreter exits
            for _ in bounds[2:]:
                helpers.append(_pool().submit(work))
        work()
    finally:
        wait(helpers)
    for helper in helpers:
        helper.result()


class _Plan(NamedTuple):
    table: Tensor
    piece_rows: Tensor
    starts: np.ndarray  # how many elements come before each piece
    elements: int

    def run(self, loop: Loop, *args: Any) -> None:
        _share_out(loop, self.elements, (self.table.data_ptr(), self.piece_rows.data_ptr(), *args), self.starts)


@prepared
def _plan(segments: Segments) -> _Plan:
    table, rows = tabulate(segments.rows, PIECE_SIZE)
    lengths = table[:, Column.LENGTH]
    within = (np.arange(len(rows)) - table[rows, Column.FIRST_PIECE]) * PIECE_SIZE
    starts = (lengths.cumsum() - lengths)[rows] + within
    return _Plan(torch.from_numpy(table), torch.from_numpy(rows), starts, int(lengths.sum()))


@prepared
def _table_address(operand: Operand) -> int:
    return operand.addresses.ctypes.data


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _in_numpy(specification: Callable[..., None], *args: Any) -> None:
    """On so few numbers, numpy takes a fraction of torch's time, and needs no compiling."""

    def convert(arg: Any) -> Any:
        return type(arg)(*map(convert, arg)) if isinstance(arg, tuple) else None if arg is None else arg.numpy()

    with np.errstate(all="ignore"):
        specification(np, *map(convert, args))


class NumbaKernels(CompiledKernels):
    description = f"Numba {numba.__version__}, the default on CPU"
    required_device = torch.device("cpu")

    def _run_combine(self, out: Tensor, a: Tensor, b: Tensor | None, length: int) -> None:
        args = (out.data_ptr(), a.data_ptr(), _address(b))
        b_format = Format.ABSENT if b is None else FORMATS[b.dtype]
        loop = _compile(loops.combine, FORMATS[out.dtype], FORMATS[a.dtype], b_format, args[0] == args[1])
        _share_out(loop, length, args)

    def _run_sum(self, segments: Segments, call: Sum) -> None:
        grad, parts, squares, add, draw = call
        terms: Any
        if parts is None:
            loop, terms = _compile(loops.measure_pieces), int(FORMATS[grad.dtype])
        else:
            ranks, stride = parts.shape
            group = next(size for size in (4, 3, 2, 1) if ranks % size == 0)
            loop = _compile(loops.sum_pieces, FORMATS[parts.dtype], group, grad.dtype == torch.bfloat16)
            terms = (parts.data_ptr(), ranks, stride, int(add), draw)
        finish = _compile(loops.add_partials)  # now, while a failure still leaves nothing half done
        plan = _plan(segments)
        partials = np.zeros(len(plan.starts))  # a slot that is left out adds nothing
        plan.run(loop, partials.ctypes.data, _table_address(grad), terms)
        tables = plan.table.data_ptr(), plan.piece_rows.data_ptr()
        finish(0, len(plan.starts), *tables, partials.ctypes.data, squares.data_ptr())

    def _run_update(self, segments: Segments, update: Update, device: torch.device) -> None:
        extra, lead, state = update.operands[1:4]
        narrow, averaging = update.states == 1 and state.dtype != torch.float32, update.rest is not None
        in_place = update.format == Format.FP16_BACKED and lead is extra
        variant = (update.action, update.format, FORMATS[lead.dtype], update.states, narrow, averaging, in_place)
        loop, draws = _compile(loops.update, *variant), (update.draw, update.state_draw)
        operands = tuple(map(_table_address, update.operands))
        _plan(segments).run(loop, draws, _address(update.coefficients), _address(update.rest), operands)

    def tally(self, totals: decision.Totals, given: Tensor, mine: decision.Tally) -> None:
        _in_numpy(decision.tally, totals, given, mine)

    def decide(self, totals: decision.Totals, given: Tensor, scaler: Tensor) -> None:
        _in_numpy(decision.decide, totals, given, scaler)

    def coefficients(self, totals: decision.Totals, slots: decision.Slots) -> None:
        _in_numpy(decision.coefficients, totals, slots)
