"""One element at a time, for the CPU loops: reading and writing each format, and the hashes."""

from typing import Any

import numpy as np
from numpy import float32, float64, int16, int32, int64, uint32

from ..compiled import Column, Format
from ..packed import NON_FINITE, OFFSET_ZERO, V_ZERO
from .intrinsics import add_in_any_order, bits_of, f32, from_bits, inline, u16

# Numba widens integer arithmetic to 64 bits; the casts to uint32 below keep vector lanes narrow.
# fp16 is converted by hand, since LLVM would call a missing library function on CPUs without F16C.


@inline
def _decode_fp16(half: Any) -> Any:
    magnitude = uint32(half & 0x7FFF)
    bits = uint32((magnitude << 13) + (112 << 23))
    if magnitude >= uint32(0x7C00):
        bits = uint32(bits | 0x7F800000)
    if magnitude < uint32(0x400):
        bits = bits_of(float32(int32(magnitude)) * float32(2.0**-24))
    return from_bits(bits | ((half & 0x8000) << 16))


@inline
def _encode_fp16(value: Any, stochastic: bool, noise: Any) -> Any:
    magnitude = uint32(bits_of(value) & 0x7FFFFFFF)
    small = from_bits(min(magnitude, uint32(113 << 23)))
    if stochastic:
        nudge = uint32(noise & 0x1FFF)
        subnormal = uint32(uint32(int32(small * float32(2.0**44)) + (noise & 0xFFFFF)) >> 20)
    else:
        nudge = uint32(0xFFF + ((magnitude >> 13) & 1))
        subnormal = uint32(bits_of(small + float32(0.5)) - 0x3F000000)  # floats near 0.5 are 2^-24 apart
    half = min(uint32(uint32(magnitude - (112 << 23) + nudge) >> 13), uint32(0x7C00))
    if magnitude < uint32(113 << 23):
        half = subnormal
    if value != value:
        half = uint32(0x7E00)
    return uint32(half | ((bits_of(value) >> 16) & 0x8000))


@inline
def _weight_of(master: Any) -> Any:
    half = _encode_fp16(master, False, uint32(0))
    return uint32(half | uint32((uint32(half & 0x7FFF) == 0) & (master != 0)))


@inline
def load(format: int, flat: int, extra: int, i: int) -> Any:
    if format == Format.FP32:
        return f32(flat)[i]
    weight = u16(flat)[i]
    if format == Format.FP16_BACKED:
        master, widened = f32(extra)[i], _decode_fp16(weight)
        rounded = _weight_of(master)
        return master if (rounded == weight) | (uint32((rounded | weight) & 0x7FFF) == 0) else widened  # 0 equals -0
    if format == Format.FP16 or format == Format.FP16_STOCHASTIC:
        return _decode_fp16(weight)
    low = int32(0)
    if format == Format.BF16_SPLIT:
        low = int32(int16(u16(extra)[i]))
        if uint32((weight & 0x7FFF) - 1) >= uint32(0x7F7F):  # zero, which wraps, or not finite
            low = int32(0)
    return from_bits((int64(weight) << 16) + low)


@inline
def store(format: int, flat: int, extra: int, i: int, value: Any, noise: Any) -> None:
    if format == Format.FP32:
        f32(flat)[i] = value
    elif format == Format.FP16_BACKED:
        u16(flat)[i], f32(extra)[i] = _weight_of(value), value
    elif format == Format.FP16 or format == Format.FP16_STOCHASTIC:
        u16(flat)[i] = _encode_fp16(value, format == Format.FP16_STOCHASTIC, noise)
    else:
        bits = bits_of(value) if value == value else uint32(0x7FC00000)
        if format == Format.BF16_SPLIT:
            nudge = uint32(0x8000)
            u16(extra)[i] = bits
        elif format == Format.BF16_STOCHASTIC:
            nudge = uint32(noise & 0xFFFF)
        else:
            nudge = uint32(0x7FFF + ((bits >> 16) & 1))
        u16(flat)[i] = uint32(bits + nudge) >> 16


@inline
def unpack(word: Any) -> tuple[Any, Any]:
    offset = uint32(((word << 14) & 0x9F800000) + OFFSET_ZERO)
    return from_bits(offset + ((word & 63) << 20)) - from_bits(offset), from_bits(((word & 0x7FC0) << 15) + V_ZERO)


@inline
def pack(m: Any, v: Any, noise: Any) -> Any:
    code = uint32(uint32(max(int32(bits_of(v)), int32(V_ZERO)) - V_ZERO + (noise >> 11)) >> 21)
    offset = uint32((code >> 3 << 23) + OFFSET_ZERO)
    size = uint32(uint32(bits_of(abs(m) + from_bits(offset)) - offset + uint32(noise & 0xFFFFF)) >> 20)
    word = uint32(((bits_of(m) >> 16) & 0x8000) | (min(code, uint32(511)) << 6) | min(size, uint32(63)))
    return word if (v < float32(np.inf)) & (abs(m) < float32(np.inf)) else uint32(NON_FINITE)


@inline
def l2_term(l2: Any, w: Any) -> Any:
    """Where `l2` is 0 only the sign of `w` is used, since 0 * inf is NaN."""
    return l2 * from_bits(bits_of(w) & (uint32(0xFFFFFFFF) if l2 != 0 else uint32(0x80000000)))


@inline
def moved(average: Any, master: Any, pull: Any) -> Any:
    """The selects keep inf - inf and 0 * inf from making a NaN."""
    gap = master - average if master != average else float32(0)
    return average + gap * pull if pull != 0 else average


@inline
def add_square(total: Any, value: Any) -> Any:
    return add_in_any_order(total, float64(value) * float64(value))


@inline
def scramble(x: Any) -> Any:
    x = uint32(uint32(x ^ (x >> 16)) * 0x21F0AAAD)
    x = uint32(uint32(x ^ (x >> 15)) * 0x735A2D97)
    return uint32(x ^ (x >> 15))


@inline
def stream_of(row: Any, salted_draw: int) -> Any:
    return scramble(uint32(scramble(uint32(salted_draw)) ^ row[Column.KEY.value]))


@inline
def stir(counter: Any) -> Any:
    """The noise for sums and state."""
    return uint32(uint32(counter ^ (counter >> 16)) * 0x735A2D97)
