"""The CPU loops. Each factory returns one variant, in which its arguments are compile-time constants.

Every loop takes only int64s, some in tuples: the range of work, then addresses and sizes. An operand is the address
of its table of addresses. Numba's disk cache notices a change to no other file: see `_CONSTANTS` in numba_kernels.py.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, register_jitable
from numpy import float32, float64, int16, int32, int64, uint32

from .compiled import Column, Format
from .interface import INDEX_DIMS, PLACE_STEP, Action, Adam, Noise, Sgd
from .numba_vectors import packed_adam
from .packed import NON_FINITE, OFFSET_ZERO, V_ZERO

PIECE_SIZE = 1 << 15  # its fp32 gradient stays in cache while `reduce` makes several passes

Loop = Callable[..., None]
_Terms = tuple[int, int, int, int, int]
_Draws = tuple[int, int]
_Tables = tuple[int, int, int, int, int, int, int]  # of `Update.operands`
_intrinsic: Any = intrinsic  # callers leave out the first argument, which Numba's annotations do not say
_inline = register_jitable(forceinline=True, error_model="numpy")


def _cast(instruction: str, source: Any, target: Any) -> Any:
    @_intrinsic
    def cast(_context: Any, value: Any) -> Any:
        def generate(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
            return getattr(builder, instruction)(args[0], context.get_value_type(target))

        return target(source), generate

    return cast


_ELEMENTS = (types.uint16, types.int32, types.int64, types.float32, types.float64)
_u16, _i32, _i64, _f32, _f64 = (_cast("inttoptr", types.int64, types.CPointer(element)) for element in _ELEMENTS)
_bits, _from_bits = _cast("bitcast", types.float32, types.uint32), _cast("bitcast", types.uint32, types.float32)


@_intrinsic
def _add_in_any_order(_context: Any, total: Any, term: Any) -> Any:
    """Lets a sum be vectorised, with none of fastmath's assumptions about inf and NaN."""

    def generate(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.fadd(*args, flags=("reassoc",))

    return types.float64(types.float64, types.float64), generate


@_intrinsic
def _add_atomically(_context: Any, address: Any, term: Any) -> Any:
    """Threads share a slot's checksum. Integers add up alike in any order."""

    def generate(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        builder.atomic_rmw("add", builder.inttoptr(args[0], ir.IntType(32).as_pointer()), args[1], "monotonic")
        return context.get_dummy_value()

    return types.none(types.int64, types.uint32), generate


@_intrinsic
def _add32(_context: Any, a: Any, b: Any) -> Any:
    """Numba would widen the sum to 64 bits, which LLVM cannot undo for a value that a loop carries along."""

    def generate(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.add(*args)

    return types.uint32(types.uint32, types.uint32), generate


@_intrinsic
def _widen_loops(_context: Any) -> Any:
    """Ask LLVM for 32 lanes in the loops that follow. With 8, an AVX2 core waits for each square root in turn."""

    def generate(context: Any, builder: Any, _signature: Any, _args: Any) -> Any:
        module, branch = builder.module, builder.branch
        width = module.add_metadata(["llvm.loop.vectorize.width", ir.IntType(32)(32)])

        # Numba has no syntax for the hint. LLVM reads it on a jump that closes a loop, and ignores it on others.
        def hinted_branch(target: Any) -> Any:
            jump, hint = branch(target), ir.MDValue(module, [], name=str(len(module.metadata)))
            hint.operands = (hint, width)
            jump.set_metadata("llvm.loop", hint)
            return jump

        builder.branch = hinted_branch
        return context.get_dummy_value()

    return types.none(), generate


# Numba widens integer arithmetic to 64 bits; the casts to uint32 below keep vector lanes narrow.
# fp16 is converted by hand, since LLVM would call a missing library function on CPUs without F16C.


@_inline
def _decode_fp16(half: Any) -> Any:
    magnitude = uint32(half & 0x7FFF)
    bits = uint32((magnitude << 13) + (112 << 23))
    if magnitude >= uint32(0x7C00):
        bits = uint32(bits | 0x7F800000)
    if magnitude < uint32(0x400):
        bits = _bits(float32(int32(magnitude)) * float32(2.0**-24))
    return _from_bits(bits | ((half & 0x8000) << 16))


@_inline
def _encode_fp16(value: Any, stochastic: bool, noise: Any) -> Any:
    magnitude = uint32(_bits(value) & 0x7FFFFFFF)
    small = _from_bits(min(magnitude, uint32(113 << 23)))
    if stochastic:
        nudge = uint32(noise & 0x1FFF)
        subnormal = uint32(uint32(int32(small * float32(2.0**44)) + (noise & 0xFFFFF)) >> 20)
    else:
        nudge = uint32(0xFFF + ((magnitude >> 13) & 1))
        subnormal = uint32(_bits(small + float32(0.5)) - 0x3F000000)  # floats near 0.5 are 2^-24 apart
    half = min(uint32(uint32(magnitude - (112 << 23) + nudge) >> 13), uint32(0x7C00))
    if magnitude < uint32(113 << 23):
        half = subnormal
    if value != value:
        half = uint32(0x7E00)
    return uint32(half | ((_bits(value) >> 16) & 0x8000))


@_inline
def _load(format: int, flat: int, extra: int, i: int) -> Any:
    if format == Format.FP32:
        return _f32(flat)[i]
    if format == Format.FP16_BACKED:
        return _f32(extra)[i]
    weight = _u16(flat)[i]
    if format == Format.FP16 or format == Format.FP16_STOCHASTIC:
        return _decode_fp16(weight)
    low = int32(0)
    if format == Format.BF16_SPLIT:
        low = int32(int16(_u16(extra)[i]))
        if weight & 0x7FFF == 0:
            low = max(low, int32(0))
    return _from_bits((int64(weight) << 16) + low)


@_inline
def _store(format: int, flat: int, extra: int, i: int, value: Any, noise: Any) -> None:
    if format == Format.FP32:
        _f32(flat)[i] = value
    elif format == Format.FP16 or format == Format.FP16_BACKED or format == Format.FP16_STOCHASTIC:
        _u16(flat)[i] = _encode_fp16(value, format == Format.FP16_STOCHASTIC, noise)
        if format == Format.FP16_BACKED:
            _f32(extra)[i] = value
    else:
        bits = _bits(value) if value == value else uint32(0x7FC00000)
        if format == Format.BF16_SPLIT:
            nudge = uint32(0x8000)
            _u16(extra)[i] = bits
        elif format == Format.BF16_STOCHASTIC:
            nudge = uint32(noise & 0xFFFF)
        else:
            nudge = uint32(0x7FFF + ((bits >> 16) & 1))
        _u16(flat)[i] = uint32(bits + nudge) >> 16


@_inline
def _unpack(word: Any) -> tuple[Any, Any]:
    offset = uint32(((word << 14) & 0x9F800000) + OFFSET_ZERO)
    return _from_bits(offset + ((word & 63) << 20)) - _from_bits(offset), _from_bits(((word & 0x7FC0) << 15) + V_ZERO)


@_inline
def _pack(m: Any, v: Any, noise: Any) -> Any:
    code = uint32(uint32(max(int32(_bits(v)), int32(V_ZERO)) - V_ZERO + (noise >> 11)) >> 21)
    offset = uint32((code >> 3 << 23) + OFFSET_ZERO)
    size = uint32(uint32(_bits(abs(m) + _from_bits(offset)) - offset + uint32(noise & 0xFFFFF)) >> 20)
    word = uint32(((_bits(m) >> 16) & 0x8000) | (min(code, uint32(511)) << 6) | min(size, uint32(63)))
    return word if (v < float32(np.inf)) & (abs(m) < float32(np.inf)) else uint32(NON_FINITE)


@_inline
def _add_square(total: Any, value: Any) -> Any:
    return _add_in_any_order(total, float64(value) * float64(value))


@_inline
def _scramble(x: Any) -> Any:
    x = uint32(uint32(x ^ (x >> 16)) * 0x21F0AAAD)
    x = uint32(uint32(x ^ (x >> 15)) * 0x735A2D97)
    return uint32(x ^ (x >> 15))


@_inline
def _stream(row: Any, salted_draw: int) -> Any:
    return _scramble(uint32(_scramble(uint32(salted_draw)) ^ row[Column.KEY.value]))


@_inline
def _stir(counter: Any) -> Any:
    """The noise for sums and state."""
    return uint32(uint32(counter ^ (counter >> 16)) * 0x735A2D97)


@_inline
def _print_of_half(bits: Any, place: Any) -> Any:
    """A 16-bit weight's term in a checksum."""
    x = uint32(uint32(bits ^ place) * 0x21F0AAAD)
    return uint32(x ^ (uint32(x << 15) | uint32(x >> 17)))


@_inline
def _locate(table: int, piece_rows: int, piece: int) -> tuple[Any, int, int]:
    """The piece's row of the table, and its range within that segment."""
    row = _i64(table + 8 * Column.COUNT.value * _i32(piece_rows)[piece])
    begin = (piece - row[Column.FIRST_PIECE.value]) * PIECE_SIZE
    return row, begin, min(begin + PIECE_SIZE, row[Column.LENGTH.value])


@_inline
def _address(operand: int, slot: int, offset: int) -> int:
    """`offset` bytes into the slot's tensor, or 0 if it has none."""
    address = _i64(operand)[slot]
    return address + offset if address else 0


@_inline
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
            value = _load(a_format, a, 0, i)
            if b_format != Format.ABSENT:
                value += _load(b_format, b, 0, i)
            _store(out_format, out, 0, i, value, uint32(0))

    return loop


@_inline
def _start(array: Any) -> Any:
    return int64(array.ctypes.data)


@_inline
def _widen(format: int, source: int, count: int, scratch: Any) -> None:
    for i in range(count):
        scratch[i] = _load(format, source, 0, i)


def sum_pieces(format: int, group: int, narrow: bool) -> Loop:
    """Adds `group` rows of parts in each pass, and leaves each piece's sum of squares in `partials`.

    A `narrow` gradient is bf16: each piece is summed in an fp32 scratch space, and then rounded.
    """
    width = 4 if format == Format.FP32 else 2

    def loop(first: int, last: int, table: int, piece_rows: int, partials: int, grad: int, terms: _Terms) -> None:
        parts, ranks, stride, add, draw = terms
        scratch = np.empty(PIECE_SIZE if narrow else 0, float32)
        _widen_loops()
        for piece in range(first, last):
            row, begin, end = _locate(table, piece_rows, piece)
            start = _address(grad, row[Column.SLOT.value], (2 if narrow else 4) * row[Column.OWNED.value])
            if start == 0:
                continue
            target, squares = _f32(_start(scratch) - 4 * begin if narrow else start), 0.0
            if narrow and add:
                _widen(Format.BF16.value, start + 2 * begin, end - begin, scratch)
            for rank in range(0, ranks, group):
                source = parts + width * (rank * stride + row[Column.PARTS_COLUMN.value])
                on_top = add != 0 or rank > 0
                squares = 0.0
                for i in range(begin, end):
                    total = target[i] if on_top else float32(-0.0)
                    for part in range(group):
                        total += _load(format, source + width * part * stride, 0, i)
                    target[i] = total
                    squares = _add_square(squares, total)
            if narrow:
                stream, squares = _stream(row, draw + Noise.SUMS.value), 0.0
                while begin < end:
                    index, run = _linear_run(row, row[Column.FIRST.value] + begin)
                    stop, counter = min(end, begin + run), uint32(index * PLACE_STEP + stream)
                    step = uint32(row[Column.STRIDES.value] * PLACE_STEP)
                    for i in range(begin, stop):
                        _store(Format.BF16_STOCHASTIC.value, start, 0, i, target[i], _stir(counter))
                        counter = _add32(counter, step)
                        squares = _add_square(squares, _load(Format.BF16.value, start, 0, i))
                    begin = stop
            _f64(partials)[piece] = squares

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
            values, quarter, squares = _f32(start), (end - begin) // 4, 0.0
            for i in range(begin, begin + quarter):  # one stream of reads would leave the memory half idle
                for stream in range(4):
                    squares = _add_square(squares, values[i + stream * quarter])
            for i in range(begin + 4 * quarter, end):
                squares = _add_square(squares, values[i])
            _f64(partials)[piece] = squares

    return loop


def add_partials() -> Loop:
    def loop(first: int, last: int, table: int, piece_rows: int, partials: int, squares: int) -> None:
        for piece in range(first, last):
            slot = _i64(table)[Column.COUNT.value * _i32(piece_rows)[piece] + Column.SLOT.value]
            _f64(squares)[slot] += _f64(partials)[piece]

    return loop


def checksum(width: int) -> Loop:
    def loop(first: int, last: int, table: int, piece_rows: int, weights: int, prints: int) -> None:
        _widen_loops()
        for piece in range(first, last):
            row, begin, end = _locate(table, piece_rows, piece)
            slot, position = row[Column.SLOT.value], row[Column.FIRST.value]
            start = _address(weights, slot, width * position)
            if start == 0:
                continue
            total, place = uint32(0), uint32((position + begin) * PLACE_STEP)
            for i in range(begin, end):
                term = (
                    _scramble(uint32(_i32(start)[i] ^ place)) if width == 4 else _print_of_half(_u16(start)[i], place)
                )
                total, place = _add32(total, term), _add32(place, PLACE_STEP)
            _add_atomically(prints + 4 * slot, total)

    return loop


def update(
    action: int, format: int, lead_format: int, states: int, narrow: bool, printing: bool, averaging: bool
) -> Loop:
    """A `narrow` state has 16 bits: Adam's packed moments, or SGD's momentum in bf16."""
    is_adam, is_sgd, is_read = action == Action.ADAM, action == Action.SGD, action == Action.READ
    only_averages = action == Action.AVERAGE
    columns = len(Adam if is_adam else Sgd)
    stochastic = format in (Format.BF16_STOCHASTIC, Format.FP16_STOCHASTIC)
    weight_width = 4 if format == Format.FP32 else 2
    extra_width = 4 if format == Format.FP16_BACKED else 2
    lead_width = 4 if lead_format == Format.FP32 else 2
    state_width, buffer_format = (2, Format.BF16_STOCHASTIC.value) if narrow else (4, Format.FP32.value)
    in_vectors = is_adam and narrow and format == Format.BF16_SPLIT and lead_format == Format.BF16 and not averaging

    def loop(
        first: int, last: int, table: int, piece_rows: int,
        draws: _Draws, coefficients: int, prints: int, share: int, tables: _Tables,
    ) -> None:  # fmt: skip
        weights, extra, lead, state0, state1, state2, averages = tables
        pull = float32(_f64(share)[0]) if averaging else float32(0)
        if only_averages and pull == 0:
            return
        _widen_loops()
        for piece in range(first, last):
            row, begin, end = _locate(table, piece_rows, piece)
            slot, owned = row[Column.SLOT.value], row[Column.OWNED.value]
            start = _address(lead, slot, lead_width * owned)
            if start == 0:
                continue
            weight = _address(weights, slot, weight_width * row[Column.FIRST.value])
            rest, moment = _address(extra, slot, extra_width * owned), _address(state0, slot, state_width * owned)
            average = _f32(_address(averages, slot, 4 * owned))

            # Coefficients are read up front: inside the loop, any store might seem to change them.
            if is_adam or is_sgd:  # SGD's first three columns are Adam's
                c = _f32(coefficients + 4 * columns * slot)
                if c[Adam.ACTIVE.value] == 0:
                    continue
                factor, l2 = c[Adam.FACTOR.value], c[Adam.L2.value]
            if is_adam:
                rest1, beta2, rest2 = c[Adam.REST1.value], c[Adam.BETA2.value], c[Adam.REST2.value]
                decay, step_size, root_bias2 = c[Adam.DECAY.value], c[Adam.STEP_SIZE.value], c[Adam.ROOT_BIAS2.value]
                eps, amsgrad = c[Adam.EPS.value], states == 3 and c[Adam.AMSGRAD.value] != 0
                if narrow:
                    step_size, eps, root_bias2 = step_size * root_bias2, eps * root_bias2, float32(1)
                mean, square = _f32(moment), _f32(_address(state1, slot, 4 * owned))
                peak = _f32(_address(state2, slot, 4 * owned))
            if is_sgd:
                lr, momentum, undamped = c[Sgd.LR.value], c[Sgd.MOMENTUM.value], c[Sgd.UNDAMPED.value]
                fresh, nesterov = c[Sgd.FIRST.value] != 0, c[Sgd.NESTEROV.value] != 0
                moving = states == 1 and momentum != 0

            stream = _stream(row, draws[0] + Noise.WEIGHTS.value)
            state_stream = _stream(row, draws[1] + Noise.STATE.value)
            total, position = uint32(0), row[Column.FIRST.value]
            while begin < end:
                stop, noise, state_noise = end, uint32(0), uint32(0)
                if stochastic or narrow:
                    index, run = _linear_run(row, position + begin)
                    stop, stride = min(end, begin + run), row[Column.STRIDES.value]
                    counter, step = uint32(index * PLACE_STEP + state_stream), uint32(stride * PLACE_STEP)
                if in_vectors:
                    addresses, place = (weight, rest, start, moment), uint32((position + begin) * PLACE_STEP)
                    done, part = packed_adam(printing, begin, stop, addresses, c, counter, step, place)
                    begin, counter, total = done, uint32(counter + (done - begin) * step), _add32(total, part)
                place = uint32((position + begin) * PLACE_STEP)
                for i in range(begin, stop):
                    w = _load(format, weight, rest, i)
                    if is_read:
                        _f32(start)[i] = w
                        continue
                    if only_averages:
                        average[i] += (w - average[i]) * pull
                        continue
                    value = _load(lead_format, start, 0, i)
                    if narrow:
                        state_noise, counter = _stir(counter), _add32(counter, step)
                    if is_adam:
                        g = value * factor + l2 * w
                        m, v = _unpack(int32(int16(_u16(moment)[i]))) if narrow else (mean[i], square[i])
                        m += (g - m) * rest1
                        v = v * beta2 + g * g * rest2
                        if narrow:
                            _u16(moment)[i] = _pack(m, v, state_noise)
                        else:
                            mean[i], square[i] = m, v
                        if amsgrad:
                            v = v if (v > peak[i]) | (v != v) else peak[i]
                            peak[i] = v
                        w = w * decay - step_size * m / (np.sqrt(v) / root_bias2 + eps)
                    elif is_sgd:
                        g = value * factor + l2 * w
                        if moving:
                            b = _load(buffer_format, moment, 0, i) * momentum + g * undamped
                            b = g if fresh else b
                            _store(buffer_format, moment, 0, i, b, state_noise)
                            g = g + momentum * b if nesterov else b
                        w -= lr * g
                    else:
                        w = value
                    if averaging:
                        average[i] += (w - average[i]) * pull
                    if stochastic:
                        noise = _scramble(uint32(_scramble(uint32(index ^ stream)) + stream + (index >> 32)))
                        index += stride
                    _store(format, weight, rest, i, w, noise)
                    if printing:
                        total, place = _add32(total, _print_of_half(_u16(weight)[i], place)), _add32(place, PLACE_STEP)
                begin = stop
            if printing:
                _add_atomically(prints + 4 * slot, total)

    return loop
