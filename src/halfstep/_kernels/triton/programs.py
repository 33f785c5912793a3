"""The GPU programs: one instance for each piece of a segment.

Every program has two copies of its body. One runs where addresses are aligned and counts are multiples of 8, which
`tl.multiple_of` and `x // 8 * 8` tell the compiler, so that it moves 16 bytes at a time; elsewhere the plain copy runs.
bf16 is converted with integer arithmetic, which, unlike a cast, is exact in Triton's interpreter too.
"""
# mypy: allow-untyped-defs
# Triton reads annotations as its own types, so only constants and sizes can carry one.

import triton
import triton.language as tl

from .. import compiled, interface, packed
from ..compiled import Column, Format
from ..interface import Action, Adam, Noise, Sgd

PIECE_SIZE = 4096
UPDATE_PIECE_SIZE = 1024  # an update holds several values for each element, and would run out of registers


def constants(*values: int) -> list[tl.constexpr]:
    """A program can read no other kind of global."""
    return [tl.constexpr(int(value)) for value in values]


PIECE, PIECE_BITS, UPDATE_PIECE = constants(PIECE_SIZE, PIECE_SIZE.bit_length() - 1, UPDATE_PIECE_SIZE)
UNBOUNDED, ADAM_COLUMNS, SGD_COLUMNS = constants(compiled.UNBOUNDED, len(Adam), len(Sgd))
SLOT, FIRST, OWNED, LENGTH, PARTS_COLUMN, FIRST_PIECE, KEY, BASE, SIZES, STRIDES, COUNT = constants(*Column)
ACTIVE, FACTOR, L2, DECAY, REST1, BETA2, REST2, STEP_SIZE, ROOT_BIAS2, EPS, AMSGRAD = constants(*Adam)
LR, MOMENTUM, UNDAMPED, FIRST_STEP, NESTEROV = constants(*list(Sgd)[Sgd.LR :])  # the rest are as Adam's
READ, WRITE, ADAM, SGD, EMA = constants(*Action)
BF16_SPLIT, FP16_BACKED, BF16_STOCHASTIC, FP16_STOCHASTIC = constants(
    Format.BF16_SPLIT, Format.FP16_BACKED, Format.BF16_STOCHASTIC, Format.FP16_STOCHASTIC
)
FOR_WEIGHTS, FOR_STATE, FOR_SUMS = constants(*Noise)
V_ZERO, OFFSET_ZERO, NON_FINITE = constants(packed.V_ZERO, packed.OFFSET_ZERO, packed.NON_FINITE)
PLACE_STEP, INFINITY = tl.constexpr(interface.PLACE_STEP), tl.constexpr(float("inf"))


@triton.jit
def _load(pointers, mask):
    value = tl.load(pointers, mask=mask, other=0.0)
    if value.dtype == tl.bfloat16:
        value = (value.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return value.to(tl.float32)


@triton.jit
def _only_if(condition, mask):
    """`condition & mask`, which Triton's interpreter cannot broadcast."""
    return tl.where(condition, mask, False)


@triton.jit
def _bits(value):
    """With one NaN for all, since rounding another could carry into the sign or leave an infinity."""
    return tl.where(value != value, 0x7FC00000, value.to(tl.uint32, bitcast=True))


@triton.jit
def _store_bits(pointers, bits, mask):
    tl.store(pointers, bits.to(tl.uint16).to(pointers.dtype.element_ty, bitcast=True), mask=mask)


@triton.jit
def _store(pointers, value, mask):
    """Rounds to nearest even."""
    if pointers.dtype.element_ty == tl.bfloat16:
        bits = _bits(value)
        _store_bits(pointers, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, mask)
    else:
        tl.store(pointers, value.to(pointers.dtype.element_ty), mask=mask)


@triton.jit
def _scramble(x):
    x = (x ^ (x >> 16)) * 0x21F0AAAD
    x = (x ^ (x >> 15)) * 0x735A2D97
    return x ^ (x >> 15)


@triton.jit
def _logical_index(row, begin, SIZE: tl.constexpr):
    position = tl.load(row + FIRST) + begin + tl.arange(0, SIZE)
    index = tl.load(row + BASE) + tl.zeros_like(position)
    dimension = row
    while tl.load(dimension + SIZES) != UNBOUNDED:  # never, for a linear numbering
        size = tl.load(dimension + SIZES)
        index += position % size * tl.load(dimension + STRIDES)
        position = position // size
        dimension += 1
    return index + position * tl.load(dimension + STRIDES)


@triton.jit
def _random_bits(row, index, draw, NOISE: tl.constexpr):
    """A negative `draw` is minus the address of one, so that one program serves inside a graph and outside."""
    draw = tl.where(draw < 0, tl.load((-draw).to(tl.int64).to(tl.pointer_type(tl.int64)), mask=draw < 0, other=0), draw)
    stream = _scramble(_scramble(draw.to(tl.uint32) + NOISE) ^ tl.load(row + KEY).to(tl.uint32))
    if NOISE == FOR_WEIGHTS:
        bits = _scramble(_scramble(index.to(tl.uint32) ^ stream) + stream + (index >> 32).to(tl.uint32))
    else:
        counter = index.to(tl.uint32) * PLACE_STEP + stream
        bits = (counter ^ (counter >> 16)) * 0x735A2D97
    return bits


@triton.jit
def _stochastic_bf16(value, noise):
    return (_bits(value) + (noise & 0xFFFF)) >> 16


@triton.jit
def _stochastic_fp16(value, noise):
    bits = value.to(tl.uint32, bitcast=True)
    magnitude = bits & 0x7FFFFFFF
    tiny = magnitude < (113 << 23)
    fixed = (tl.where(tiny, tl.abs(value), 0.0) * 2.0**44).to(tl.int32).to(tl.uint32)
    normal = tl.minimum((magnitude - (112 << 23) + (noise & 0x1FFF)) >> 13, 0x7C00).to(tl.uint32)
    half = tl.where(tiny, (fixed + (noise & 0xFFFFF)) >> 20, normal)
    return tl.where(value != value, 0x7E00, half) | ((bits >> 16) & 0x8000)


@triton.jit
def _float(bits):
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _unpack(words):
    word = words.to(tl.int32)
    offset = ((word << 14) & -0x60800000) + OFFSET_ZERO
    return _float(offset + ((word & 63) << 20)) - _float(offset), _float(((word & 0x7FC0) << 15) + V_ZERO)


@triton.jit
def _pack(m, v, noise):
    code = (tl.maximum(v.to(tl.int32, bitcast=True), V_ZERO) - V_ZERO + (noise >> 11).to(tl.int32)) >> 21
    offset = (code >> 3 << 23) + OFFSET_ZERO
    size = ((tl.abs(m) + _float(offset)).to(tl.int32, bitcast=True) - offset + (noise & 0xFFFFF).to(tl.int32)) >> 20
    word = ((m.to(tl.int32, bitcast=True) >> 16) & 0x8000) | (tl.minimum(code, 511) << 6) | tl.minimum(size, 63)
    return tl.where((v < INFINITY) & (tl.abs(m) < INFINITY), word, NON_FINITE)


@triton.jit
def _locate(table, piece_rows, SIZE: tl.constexpr):
    """This piece's row of the table, where it begins in that segment, and its number of elements."""
    piece = tl.program_id(0)
    row = table + tl.load(piece_rows + piece).to(tl.int64) * COUNT
    begin = (piece - tl.load(row + FIRST_PIECE)) * SIZE
    return row, begin, tl.minimum(tl.load(row + LENGTH) - begin, SIZE).to(tl.int32)


@triton.jit
def _address(operand, slot, start):
    """Of element `start` of the slot's tensor, or 0 if it has none. An operand is typed as what it points to."""
    address = tl.load(operand.to(tl.pointer_type(tl.int64)) + slot)
    return tl.where(address == 0, 0, address + start * (operand.dtype.element_ty.primitive_bitwidth // 8))


@triton.jit
def _pointers(operand, address, SIZE: tl.constexpr, ALIGNED: tl.constexpr):
    start = address.to(operand.dtype)
    return (tl.multiple_of(start, 16) if ALIGNED else start) + tl.arange(0, SIZE)


@triton.jit(do_not_specialize=["length"])
def combine(out, a, b, length: tl.int64):
    begin = tl.program_id(0).to(tl.int64) * PIECE
    count = tl.minimum(length - begin, PIECE).to(tl.int32)
    for ALIGNED in tl.static_range(2):
        if (count % 8 == 0).to(tl.int32) == ALIGNED:
            lanes = tl.arange(0, PIECE)
            at, mask = begin + lanes, lanes < (count // 8 * 8 if ALIGNED else count)
            value = _load(a + at, mask)
            if b is not None:
                value += _load(b + at, mask)
            _store(out + at, value, mask)


@triton.jit
def _sum_in_pairs(values):
    """In one order for every type, where that of `tl.sum` follows how many neighbours a thread has loaded."""
    values = tl.sum(tl.reshape(values, [2, PIECE // 2]), 0)  # a thread holds both of these, so they come first
    for level in tl.static_range(2, PIECE_BITS + 1):
        values = tl.sum(tl.reshape(values, [PIECE >> level, 2]), 1)
    return tl.sum(values)


@triton.jit
def _sum_piece(grad, parts, ranks, add, column, stride, count, row, begin, draw):
    lanes = tl.arange(0, PIECE)
    mask = lanes < count
    total = _load(grad, _only_if(add != 0, mask))
    if parts is not None:
        rank = tl.zeros_like(ranks)
        while rank < ranks:
            for _ in tl.static_range(2):  # two rows in flight
                part = _load(parts + rank * stride + column + lanes, _only_if(rank < ranks, mask))
                total = tl.where(rank < ranks, tl.where((add | rank) != 0, total + part, part), total)
                rank += 1
        if grad.dtype.element_ty == tl.bfloat16:
            bits = _stochastic_bf16(total, _random_bits(row, _logical_index(row, begin, PIECE), draw, FOR_SUMS))
            _store_bits(grad, bits, mask)
            total = _float(bits << 16)
        else:
            tl.store(grad, total, mask=mask)
    wide = total.to(tl.float64)
    return _sum_in_pairs(wide * wide)


@triton.jit(do_not_specialize=["ranks", "stride", "add", "draw"])
def sum_pieces(
    table, piece_rows, partials, arrivals, squares, grad, parts,
    ranks: tl.int64, stride: tl.int64, add: tl.int64, draw: tl.int64,
):  # fmt: skip
    WIDTH: tl.constexpr = grad.dtype.element_ty.primitive_bitwidth // 8
    row, begin, count = _locate(table, piece_rows, PIECE)
    address = _address(grad, tl.load(row + SLOT), tl.load(row + OWNED) + begin)
    column = 0 if parts is None else tl.load(row + PARTS_COLUMN) + begin
    if address == 0:
        return
    if (address // WIDTH | column | stride | count) % 8 == 0:  # all counted in elements
        aligned = _pointers(grad, address, PIECE, True)
        partial = _sum_piece(
            aligned, parts, ranks, add, column // 8 * 8, stride // 8 * 8, count // 8 * 8, row, begin, draw
        )
    else:
        plain = _pointers(grad, address, PIECE, False)
        partial = _sum_piece(plain, parts, ranks, add, column, stride, count, row, begin, draw)

    # Whichever piece of a segment ends last adds up all their sums, always in the same order.
    tl.store(partials + tl.program_id(0), partial)
    tl.debug_barrier()
    first, pieces = tl.load(row + FIRST_PIECE), (tl.load(row + LENGTH) + (PIECE - 1)) // PIECE
    arrived = arrivals + tl.load(piece_rows + tl.program_id(0))
    if tl.atomic_add(arrived, 1, sem="acq_rel") == pieces - 1:
        sums, done = tl.zeros([1024], tl.float64), tl.zeros_like(pieces)
        while done < pieces:
            at = done + tl.arange(0, 1024)
            sums += tl.load(partials + first + at, mask=at < pieces, other=0.0, volatile=True)
            done += 1024
        square = squares + tl.load(row + SLOT)
        tl.store(square, tl.load(square) + tl.sum(sums))
        tl.store(arrived, 0)  # ready for the next launch


@triton.jit
def _gradient(c, w, grad, mask):
    """Where L2 is 0 only the sign of `w` is used, since 0 * inf is NaN."""
    l2 = tl.load(c + L2)
    penalised = _float(w.to(tl.int32, bitcast=True) & tl.where(l2 != 0, -1, -0x80000000))
    return _load(grad, mask) * tl.load(c + FACTOR) + l2 * penalised


@triton.jit
def _adam(c, w, grad, mean, square, peak, mask, noise, STATES: tl.constexpr):
    g = _gradient(c, w, grad, mask)
    decay, step_size = tl.load(c + DECAY), tl.load(c + STEP_SIZE)
    root_bias2, eps = tl.load(c + ROOT_BIAS2), tl.load(c + EPS)
    if STATES == 1:
        m, v = _unpack(tl.load(mean, mask=mask))
        step_size, eps = step_size * root_bias2, eps * root_bias2
    else:
        m, v = tl.load(mean, mask=mask), tl.load(square, mask=mask)
    m += (g - m) * tl.load(c + REST1)
    v = v * tl.load(c + BETA2) + g * g * tl.load(c + REST2)
    if STATES == 1:
        _store_bits(mean, _pack(m, v, noise), mask)
    else:
        tl.store(mean, m, mask=mask)
        tl.store(square, v, mask=mask)
    if STATES == 3:
        amsgrad = _only_if(tl.load(c + AMSGRAD) != 0, mask)
        highest = tl.load(peak, mask=amsgrad)
        v = tl.where(amsgrad & ((highest >= v) | (highest != highest)), highest, v)
        tl.store(peak, v, mask=amsgrad)
    root = tl.sqrt_rn(v) if STATES == 1 else tl.div_rn(tl.sqrt_rn(v), root_bias2)
    return w * decay - tl.div_rn(step_size * m, root + eps)


@triton.jit
def _sgd(c, w, grad, buffer, mask, noise, STATES: tl.constexpr):
    g = _gradient(c, w, grad, mask)
    if STATES == 1:
        momentum = tl.load(c + MOMENTUM)
        moving = _only_if(momentum != 0, mask)
        b = _load(buffer, moving) * momentum + g * tl.load(c + UNDAMPED)
        b = tl.where(tl.load(c + FIRST_STEP) != 0, g, b)
        if buffer.dtype.element_ty == tl.bfloat16:
            _store_bits(buffer, _stochastic_bf16(b, noise), moving)
        else:
            tl.store(buffer, b, mask=moving)
        g = tl.where(moving, tl.where(tl.load(c + NESTEROV) != 0, g + momentum * b, b), g)
    return w - tl.load(c + LR) * g


@triton.jit
def _off_zero(master):
    return tl.where((master != 0) & (tl.abs(master) < 2.0**-24), tl.where(master < 0, -(2.0**-24), 2.0**-24), master)


@triton.jit
def _load_master(weight, extra, mask, FORMAT: tl.constexpr):
    if FORMAT == FP16_BACKED:
        stored, widened = tl.load(extra, mask=mask), _load(weight, mask)
        master = tl.where(_off_zero(stored).to(tl.float16).to(tl.float32) == widened, stored, widened)
    elif FORMAT == BF16_SPLIT:
        high = tl.load(weight, mask=mask).to(tl.int16, bitcast=True).to(tl.int32)
        low = tl.load(extra, mask=mask).to(tl.int32)
        low = tl.where(((high & 0x7FFF) == 0) | ((high & 0x7FFF) >= 0x7F80), 0, low)
        master = ((high << 16) + low).to(tl.float32, bitcast=True)
    else:
        master = _load(weight, mask)
    return master


@triton.jit
def _store_master(weight, extra, mask, master, row, index, draw, FORMAT: tl.constexpr):
    if FORMAT == BF16_SPLIT:
        _store_bits(weight, (_bits(master) + 0x8000) >> 16, mask)
        _store_bits(extra, _bits(master), mask)
    elif FORMAT == BF16_STOCHASTIC:
        _store_bits(weight, _stochastic_bf16(master, _random_bits(row, index, draw, FOR_WEIGHTS)), mask)
    elif FORMAT == FP16_STOCHASTIC:
        _store_bits(weight, _stochastic_fp16(master, _random_bits(row, index, draw, FOR_WEIGHTS)), mask)
    elif FORMAT == FP16_BACKED:
        _store(weight, _off_zero(master), mask)
        tl.store(extra, master, mask=mask)
    else:
        _store(weight, master, mask)


@triton.jit(do_not_specialize=["draw", "state_draw"])
def update(
    table, piece_rows, draw: tl.int64, state_draw: tl.int64, coefficients, pull,
    weights, extra, lead, state0, state1, state2, emas,
    ACTION: tl.constexpr, FORMAT: tl.constexpr, STATES: tl.constexpr,
):  # fmt: skip
    STOCHASTIC: tl.constexpr = (FORMAT == BF16_STOCHASTIC) | (FORMAT == FP16_STOCHASTIC)
    NARROW_STATE: tl.constexpr = STATES == 1 and state0.dtype.element_ty != tl.float32
    row, begin, count = _locate(table, piece_rows, UPDATE_PIECE)
    slot, owned = tl.load(row + SLOT), tl.load(row + OWNED) + begin
    at_weights, at_extra = _address(weights, slot, tl.load(row + FIRST) + begin), _address(extra, slot, owned)
    at_lead, at_state0 = _address(lead, slot, owned), _address(state0, slot, owned)
    at_state1, at_state2 = _address(state1, slot, owned), _address(state2, slot, owned)
    active = at_lead != 0
    if coefficients is not None:
        coefficients += slot * (ADAM_COLUMNS if ACTION == ADAM else SGD_COLUMNS)
        active &= tl.load(coefficients + ACTIVE) != 0
    addresses = at_weights | at_extra | at_lead | at_state0 | at_state1 | at_state2
    if pull is not None:
        at_ema = _address(emas, slot, owned)
        addresses |= at_ema
    if ACTION == EMA:
        active &= tl.load(pull) != 0
    aligned = (addresses % 16 == 0) & (count % 8 == 0)
    for ALIGNED in tl.static_range(2):
        if active & (aligned.to(tl.int32) == ALIGNED):
            mask = tl.arange(0, UPDATE_PIECE) < (count // 8 * 8 if ALIGNED else count)
            weight = _pointers(weights, at_weights, UPDATE_PIECE, ALIGNED)
            rest = _pointers(extra, at_extra, UPDATE_PIECE, ALIGNED)
            values = _pointers(lead, at_lead, UPDATE_PIECE, ALIGNED)
            moment = _pointers(state0, at_state0, UPDATE_PIECE, ALIGNED)
            index, noise = 0, 0
            if NARROW_STATE or STOCHASTIC:
                index = _logical_index(row, begin, UPDATE_PIECE)
                noise = _random_bits(row, index, state_draw, FOR_STATE)
            master = _load(values, mask) if ACTION == WRITE else _load_master(weight, rest, mask, FORMAT)
            if ACTION == ADAM:
                square = _pointers(state1, at_state1, UPDATE_PIECE, ALIGNED)
                peak = _pointers(state2, at_state2, UPDATE_PIECE, ALIGNED)
                master = _adam(coefficients, master, values, moment, square, peak, mask, noise, STATES)
            if ACTION == SGD:
                master = _sgd(coefficients, master, values, moment, mask, noise, STATES)
            if pull is not None:
                average = _pointers(emas, at_ema, UPDATE_PIECE, ALIGNED)
                before, share = tl.load(average, mask=mask), tl.load(pull).to(tl.float32)
                gap = tl.where(master == before, 0.0, master - before)  # inf - inf is NaN, as is 0 * inf below
                tl.store(average, tl.where(share != 0, before + gap * share, before), mask=mask)
            if ACTION == READ:
                tl.store(values, master, mask=mask)
            elif ACTION != EMA:
                _store_master(weight, rest, mask, master, row, index, draw, FORMAT)
            return  # or the addresses would hold registers throughout, for the other copy
