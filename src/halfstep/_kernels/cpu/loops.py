"""The CPU loops. Each factory returns one variant, in which its arguments are compile-time constants.

Every loop takes only int64s, some in tuples: the range of work, then addresses and sizes. An operand is the address
of its table of addresses. Numba's disk cache notices a change to no other file: see `_CONSTANTS` in kernels.py.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy import float32, int16, int32, int64, uint32

from ..compiled import Column, Format
from ..interface import INDEX_DIMS, PLACE_STEP, Action, Adam, Noise, Sgd
from .formats import add_square, l2_term, load, moved, pack, scramble, stir, store, stream_of, unpack
from .intrinsics import add32, f32, f64, i32, i64, inline, u16, widen_loops
from .vectors import packed_adam

PIECE_SIZE = 1 << 15  # its fp32 gradient stays in cache while `reduce` makes several passes

Loop = Callable[..., None]
_Terms = tuple[int, int, int, int, int]
_Draws = tuple[int, int]
_Tables = tuple[int, int, int, int, int, int, int]  # of `Update.operands`


@inline
def _locate(table: int, piece_rows: int, piece: int) -> tuple[Any, int, int]:
    """The piece's row of the table, and its range within that segment."""
    row = i64(table + 8 * Column.COUNT.value * i32(piece_rows)[piece])
    begin = (piece - row[Column.FIRST_PIECE.value]) * PIECE_SIZE
    return row, begin, min(begin + PIECE_SIZE, row[Column.LENGTH.value])


@inline
def _address(operand: int, slot: int, offset: int) -> int:
    """`offset` bytes into the slot's tensor, or 0 if it has none."""
    address = i64(operand)[slot]
    return address + offset if address else 0


@inline
def _linear_run(row: Any, position: int) -> tuple[int, int]:
    """The logical index at `position`, and for how many elements it goes on rising by one stride."""
    index, run = row[Column.BASE.value], row[Column.SIZES.value] - position % row[Column.SIZES.value]
    for dim in range(INDEX_DIMS):
        size = row[Column.SIZES.value + dim]
        index += position % size * row[Column.STRIDES.value + dim]
        position //= size
    return index, run


def combine(out_format: int, a_format: int, b_format: int, in_place: bool) -> Loop:
    def loop(begin: int, end: int, out: int, a: int, b: int) -> None:
        if in_place:  # two equal addresses would fail LLVM's overlap test, and run the scalar loop
            a = out
        for i in range(begin, end):
            value = load(a_format, a, 0, i)
            if b_format != Format.ABSENT:
                value += load(b_format, b, 0, i)
            store(out_format, out, 0, i, value, uint32(0))

    return loop


@inline
def _start(array: Any) -> Any:
    return int64(array.ctypes.data)


@inline
def _widen(format: int, source: int, count: int, scratch: Any) -> None:
    for i in range(count):
        scratch[i] = load(format, source, 0, i)


def sum_pieces(format: int, group: int, narrow: bool) -> Loop:
    """Adds `group` rows of parts in each pass, and leaves each piece's sum of squares in `partials`.

    A `narrow` gradient is bf16: each piece is summed in an fp32 scratch space, and then rounded.
    """
    width = 4 if format == Format.FP32 else 2

    def loop(first: int, last: int, table: int, piece_rows: int, partials: int, grad: int, terms: _Terms) -> None:
        parts, ranks, stride, add, draw = terms
        scratch = np.empty(PIECE_SIZE if narrow else 0, float32)
        widen_loops()
        for piece in range(first, last):
            row, begin, end = _locate(table, piece_rows, piece)
            start = _address(grad, row[Column.SLOT.value], (2 if narrow else 4) * row[Column.OWNED.value])
            if start == 0:
                continue
            target, squares = f32(_start(scratch) - 4 * begin if narrow else start), 0.0
            if narrow and add:
                _widen(Format.BF16.value, start + 2 * begin, end - begin, scratch)
            for rank in range(0, ranks, group):
                source = parts + width * (rank * stride + row[Column.PARTS_COLUMN.value])
                on_top = add != 0 or rank > 0
                squares = 0.0
                for i in range(begin, end):
                    total = target[i] if on_top else float32(-0.0)
                    for part in range(group):
                        total += load(format, source + width * part * stride, 0, i)
                    target[i] = total
                    squares = add_square(squares, total)
            if narrow:
                stream, squares = stream_of(row, draw + Noise.SUMS.value), 0.0
                while begin < end:
                    index, run = _linear_run(row, row[Column.FIRST.value] + begin)
                    stop, counter = min(end, begin + run), uint32(index * PLACE_STEP + stream)
                    step = uint32(row[Column.STRIDES.value] * PLACE_STEP)
                    for i in range(begin, stop):
                        store(Format.BF16_STOCHASTIC.value, start, 0, i, target[i], stir(counter))
                        counter = add32(counter, step)
                        squares = add_square(squares, load(Format.BF16.value, start, 0, i))
                    begin = stop
            f64(partials)[piece] = squares

    return loop


def measure_pieces() -> Loop:
    """16-bit pieces are widened first. The very same instructions then sum every type, so in the same order."""

    def loop(first: int, last: int, table: int, piece_rows: int, partials: int, grad: int, format: int) -> None:
        narrow = format != Format.FP32.value
        scratch = np.empty(PIECE_SIZE if narrow else 0, float32)
        for piece in range(first, last):
            row, begin, end = _locate(table, piece_rows, piece)
            start = _address(grad, row[Column.SLOT.value], (2 if narrow else 4) * row[Column.OWNED.value])
            if start == 0:
                continue
            if format == Format.BF16.value:
                _widen(Format.BF16.value, start + 2 * begin, end - begin, scratch)
            elif format == Format.FP16.value:
                _widen(Format.FP16.value, start + 2 * begin, end - begin, scratch)
            if narrow:
                start = _start(scratch) - 4 * begin
            values, quarter, squares = f32(start), (end - begin) // 4, 0.0
            for i in range(begin, begin + quarter):  # one stream of reads would leave the memory half idle
                for stream in range(4):
                    squares = add_square(squares, values[i + stream * quarter])
            for i in range(begin + 4 * quarter, end):
                squares = add_square(squares, values[i])
            f64(partials)[piece] = squares

    return loop


def add_partials() -> Loop:
    def loop(first: int, last: int, table: int, piece_rows: int, partials: int, squares: int) -> None:
        for piece in range(first, last):
            slot = i64(table)[Column.COUNT.value * i32(piece_rows)[piece] + Column.SLOT.value]
            f64(squares)[slot] += f64(partials)[piece]

    return loop


def update(
    action: int, format: int, lead_format: int, states: int, narrow: bool, averaging: bool, in_place: bool
) -> Loop:
    """A `narrow` state has 16 bits: packed moments, or bf16 momentum. `in_place`: the lead is the extra."""
    is_adam, is_sgd, is_read = action == Action.ADAM, action == Action.SGD, action == Action.READ
    only_ema = action == Action.EMA
    columns = len(Adam if is_adam else Sgd)
    stochastic = format in (Format.BF16_STOCHASTIC, Format.FP16_STOCHASTIC)
    weight_width = 4 if format == Format.FP32 else 2
    extra_width = 4 if format == Format.FP16_BACKED else 2
    lead_width = 4 if lead_format == Format.FP32 else 2
    state_width, buffer_format = (2, Format.BF16_STOCHASTIC.value) if narrow else (4, Format.FP32.value)
    in_vectors = is_adam and narrow and format == Format.BF16_SPLIT and lead_format == Format.BF16 and not averaging

    def loop(
        first: int, last: int, table: int, piece_rows: int,
        draws: _Draws, coefficients: int, share: int, tables: _Tables,
    ) -> None:  # fmt: skip
        weights, extra, lead, state0, state1, state2, emas = tables
        pull = float32(f64(share)[0]) if averaging else float32(0)
        if only_ema and pull == 0:
            return
        widen_loops()
        for piece in range(first, last):
            row, begin, end = _locate(table, piece_rows, piece)
            slot, owned = row[Column.SLOT.value], row[Column.OWNED.value]
            start = _address(lead, slot, lead_width * owned)
            if start == 0:
                continue
            weight = _address(weights, slot, weight_width * row[Column.FIRST.value])
            rest, moment = _address(extra, slot, extra_width * owned), _address(state0, slot, state_width * owned)
            average = f32(_address(emas, slot, 4 * owned))
            if in_place:  # as in `combine`
                rest = start

            # Coefficients are read up front: inside the loop, any store might seem to change them.
            if is_adam or is_sgd:  # SGD's first three columns are Adam's
                c = f32(coefficients + 4 * columns * slot)
                if c[Adam.ACTIVE.value] == 0:
                    continue
                factor, l2 = c[Adam.FACTOR.value], c[Adam.L2.value]
            if is_adam:
                rest1, beta2, rest2 = c[Adam.REST1.value], c[Adam.BETA2.value], c[Adam.REST2.value]
                decay, step_size, root_bias2 = c[Adam.DECAY.value], c[Adam.STEP_SIZE.value], c[Adam.ROOT_BIAS2.value]
                eps, amsgrad = c[Adam.EPS.value], states == 3 and c[Adam.AMSGRAD.value] != 0
                if narrow:
                    step_size, eps, root_bias2 = step_size * root_bias2, eps * root_bias2, float32(1)
                mean, square = f32(moment), f32(_address(state1, slot, 4 * owned))
                peak = f32(_address(state2, slot, 4 * owned))
            if is_sgd:
                lr, momentum, undamped = c[Sgd.LR.value], c[Sgd.MOMENTUM.value], c[Sgd.UNDAMPED.value]
                fresh, nesterov = c[Sgd.FIRST.value] != 0, c[Sgd.NESTEROV.value] != 0
                moving = states == 1 and momentum != 0

            stream = stream_of(row, draws[0] + Noise.WEIGHTS.value)
            state_stream = stream_of(row, draws[1] + Noise.STATE.value)
            while begin < end:
                stop, noise, state_noise = end, uint32(0), uint32(0)
                if stochastic or narrow:
                    index, run = _linear_run(row, row[Column.FIRST.value] + begin)
                    stop, stride = min(end, begin + run), row[Column.STRIDES.value]
                    counter, step = uint32(index * PLACE_STEP + state_stream), uint32(stride * PLACE_STEP)
                if in_vectors:
                    done = packed_adam(begin, stop, (weight, rest, start, moment), c, counter, step)
                    begin, counter = done, uint32(counter + (done - begin) * step)
                for i in range(begin, stop):
                    w = load(format, weight, rest, i)
                    if is_read:
                        f32(start)[i] = w
                        continue
                    if only_ema:
                        average[i] = moved(average[i], w, pull)
                        continue
                    value = load(lead_format, start, 0, i)
                    if narrow:
                        state_noise, counter = stir(counter), add32(counter, step)
                    if is_adam:
                        g = value * factor + l2_term(l2, w)
                        m, v = unpack(int32(int16(u16(moment)[i]))) if narrow else (mean[i], square[i])
                        m += (g - m) * rest1
                        v = v * beta2 + g * g * rest2
                        if narrow:
                            u16(moment)[i] = pack(m, v, state_noise)
                        else:
                            mean[i], square[i] = m, v
                        if amsgrad:
                            v = v if (v > peak[i]) | (v != v) else peak[i]
                            peak[i] = v
                        w = w * decay - step_size * m / (np.sqrt(v) / root_bias2 + eps)
                    elif is_sgd:
                        g = value * factor + l2_term(l2, w)
                        if moving:
                            b = load(buffer_format, moment, 0, i) * momentum + g * undamped
                            b = g if fresh else b
                            store(buffer_format, moment, 0, i, b, state_noise)
                            g = g + momentum * b if nesterov else b
                        w -= lr * g
                    else:
                        w = value
                    if averaging:
                        average[i] = moved(average[i], w, pull)
                    if stochastic:
                        noise = scramble(uint32(scramble(uint32(index ^ stream)) + stream + (index >> 32)))
                        index += stride
                    store(format, weight, rest, i, w, noise)
                begin = stop

    return loop
