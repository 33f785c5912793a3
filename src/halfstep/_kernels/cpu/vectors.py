"""Packed Adam on bf16 gradients and split bf16 weights, in explicit vectors.

That update is bound by arithmetic, not memory. Written so, its integer work stays in 16-bit lanes, which LLVM would
widen, and it needs no code for rare values: it stops before them, and the plain loop in loops.py goes on.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ..interface import Adam
from ..packed import OFFSET_ZERO, V_ZERO

LANES = 32
_AHEAD = 1024  # bytes to prefetch: the processor sees too few of these long iterations to keep the memory busy
_I16, _I32, _I64 = map(ir.IntType, (16, 32, 64))
_HALVES, _WORDS, _FLOATS = ir.VectorType(_I16, LANES), *(ir.VectorType(t, LANES // 2) for t in (_I32, ir.FloatType()))
# Which elements go to each of two vectors of 32 bits. In this order, one instruction widens them on x86 and Arm.
_SIDES = [[i for i in range(LANES) if i // 4 % 2 == side] for side in range(2)]
_HIGH, _LOW = 1, 0
_intrinsic: Any = intrinsic


def _operator(on_integers: str, on_floats: str = "") -> Callable[["_Vector", Any], "_Vector"]:
    def apply(self: "_Vector", other: Any) -> "_Vector":
        instruction = getattr(self.builder, on_floats if self.value.type == _FLOATS else on_integers)
        return self.holding(instruction(self.value, self.matching(other)))

    return apply


class _Vector:
    """An LLVM value with Python's operators. Integers wrap, and are unsigned unless a method says otherwise."""

    __add__, __sub__, __mul__ = _operator("add", "fadd"), _operator("sub", "fsub"), _operator("mul", "fmul")
    __and__, __or__, __xor__, __truediv__ = _operator("and_"), _operator("or_"), _operator("xor"), _operator("", "fdiv")
    __lshift__, __rshift__, signed_shift = _operator("shl"), _operator("lshr"), _operator("ashr")

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder, self.value = builder, value

    def holding(self, value: Any) -> "_Vector":
        return _Vector(self.builder, value)

    def matching(self, other: Any) -> Any:
        """The LLVM value of a vector, or of a Python or LLVM scalar in every lane."""
        kind = self.value.type
        if isinstance(other, _Vector):
            return other.value
        if isinstance(other, int):
            return kind([other] * kind.count)
        first = self.builder.insert_element(kind(None), other, _I32(0))
        return self.builder.shuffle_vector(first, first, ir.VectorType(_I32, kind.count)(None))

    def view(self, kind: Any) -> "_Vector":
        return self.holding(self.builder.bitcast(self.value, kind))

    def call(self, name: str, *others: Any) -> "_Vector":
        kind, args = self.value.type, [self.value, *map(self.matching, others)]
        signature = ir.FunctionType(kind, [kind] * len(args))
        full_name = f"llvm.{name}.v{kind.count}{kind.element.intrinsic_name}"
        return self.holding(
            self.builder.call(cgutils.get_or_insert_function(self.builder.module, signature, full_name), args)
        )

    def compare(self, relation: str, other: Any) -> "_Vector":
        return self.holding(self.builder.icmp_unsigned(relation, self.value, self.matching(other)))

    def where(self, condition: "_Vector", other: Any) -> "_Vector":
        return self.holding(self.builder.select(condition.value, self.value, self.matching(other)))

    def shuffle(self, other: Any, order: list[int]) -> "_Vector":
        return self.holding(
            self.builder.shuffle_vector(self.value, self.matching(other), ir.VectorType(_I32, LANES)(order))
        )


def _join(high: _Vector, side: int, low: _Vector | int = 0) -> _Vector:
    """The floats with these halves, for one side's elements."""
    return high.shuffle(low, [at for i in _SIDES[side] for at in (LANES + i, i)]).view(_FLOATS)


def _halves(sides: list[_Vector], half: int) -> _Vector:
    order = [2 * (_SIDES[0] + _SIDES[1]).index(i) + half for i in range(LANES)]
    return sides[0].view(_HALVES).shuffle(sides[1].view(_HALVES), order)


def _update(c: Any, high: _Vector, low: _Vector, grad: _Vector, word: _Vector, counters: list[_Vector]) -> Any:
    """The new weights, extras and words, and which lanes hold a value that this code gets wrong."""
    low = low.where(((high & 0x7FFF) - 1).compare("<", 0x7F7F), 0)  # neither zero, which wraps, nor inf or NaN
    high += low.signed_shift(15)
    offset = (word.signed_shift(2) & 0x9F80) + (OFFSET_ZERO >> 16)  # with m's sign
    shifted_m, old_v = offset + ((word & 63) << 4), ((word & 0x7FC0) >> 1) + (V_ZERO >> 16)
    masters, means, nudged, noises = [], [], [], []
    for side, counter in enumerate(counters):
        w, m = _join(high, side, low), _join(shifted_m, side) - _join(offset, side)
        g = _join(grad, side) * c[Adam.FACTOR] + w * c[Adam.L2]
        m += (g - m) * c[Adam.REST1]
        v = _join(old_v, side) * c[Adam.BETA2] + g * g * c[Adam.REST2]
        masters.append(w * c[Adam.DECAY] - m * c[Adam.STEP_SIZE] / (v.call("sqrt") + c[Adam.EPS]))
        noises.append((counter ^ (counter >> 16)) * 0x735A2D97)
        means.append(m)
        nudged.append(v.view(_WORDS) + (noises[side] >> 11))

    code = _halves(nudged, _HIGH).call("usub.sat", V_ZERO >> 16)
    offset = ((code >> 1) & 0x7F80) + (OFFSET_ZERO >> 16)
    sizes = [(means[s].call("fabs") + _join(offset, s)).view(_WORDS) + (noises[s] & 0xFFFFF) for s in range(2)]
    size = ((_halves(sizes, _HIGH) - offset) >> 4).call("umin", 63)
    word = (_halves(means, _HIGH) & 0x8000) | ((code << 1) & 0x7FC0) | size
    high, low = _halves(masters, _HIGH), _halves(masters, _LOW)
    # An m or an old w that is not finite makes the new w so.
    rare = code.compare(">", 0x3FFF) | (high & 0x7F80).compare("==", 0x7F80)
    return high - low.signed_shift(15), low, word, rare


def _prefetch(builder: Any, address: Any) -> None:
    pointer = builder.inttoptr(address, cgutils.voidptr_t)
    signature = ir.FunctionType(ir.VoidType(), [pointer.type, _I32, _I32, _I32])
    function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
    builder.call(function, [pointer, _I32(0), _I32(3), _I32(1)])  # to read, into every cache, data


def _generate(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
    begin, stop, addresses, coefficients, counter, step = args
    c = [builder.load(builder.gep(coefficients, [_I32(int(column))])) for column in Adam]
    for column in (Adam.STEP_SIZE, Adam.EPS):
        c[column] = builder.fmul(c[column], c[Adam.ROOT_BIAS2])
    first_counters = [(_Vector(builder, _WORDS(side)) * step + counter).value for side in _SIDES]
    at, *carried = (cgutils.alloca_once_value(builder, value) for value in (begin, *first_counters))
    test, compute, store, end = (builder.append_basic_block() for _ in range(4))
    builder.branch(test)

    builder.position_at_end(test)
    i = builder.load(at)
    builder.cbranch(builder.icmp_signed("<=", builder.add(i, _I64(LANES)), stop), compute, end)

    builder.position_at_end(compute)
    pointers = []
    for address in cgutils.unpack_tuple(builder, addresses):
        address = builder.add(address, builder.add(i, i))
        _prefetch(builder, builder.add(address, _I64(_AHEAD)))
        pointers.append(builder.inttoptr(address, _HALVES.as_pointer()))
    high, low, grad, word = (_Vector(builder, builder.load(pointer, align=2)) for pointer in pointers)
    counts = [_Vector(builder, builder.load(variable)) for variable in carried]
    high, low, word, rare = _update(c, high, low, grad, word, counts)
    builder.cbranch(cgutils.is_not_null(builder, rare.view(_I32).value), end, store)

    builder.position_at_end(store)
    for vector, pointer in ((high, pointers[0]), (low, pointers[1]), (word, pointers[3])):
        builder.store(vector.value, pointer, align=2)
    for variable, count in zip(carried, counts):
        builder.store((count + builder.mul(step, _I32(LANES))).value, variable)
    builder.store(builder.add(i, _I64(LANES)), at)
    ir.IRBuilder.branch(builder, test)  # without the hint of `_widen_loops`, which LLVM would complain of

    builder.position_at_end(end)
    return builder.load(at)


@_intrinsic
def packed_adam(_context: Any, begin: Any, stop: Any, addresses: Any, c: Any, counter: Any, step: Any) -> Any:
    """Returns the first element that it did not update.

    `addresses` are of the weights, extras, gradients and words. `counter` is the noise's at `begin`, and rises by
    `step` an element.
    """
    return types.int64(types.int64, types.int64, addresses, c, types.uint32, types.uint32), _generate
