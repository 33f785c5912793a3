"""What the CPU loops need of LLVM, and Numba has no syntax for."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, register_jitable

_intrinsic: Any = intrinsic  # callers leave out the first argument, which Numba's annotations do not say
inline = register_jitable(forceinline=True, error_model="numpy")


def _cast(instruction: str, source: Any, target: Any) -> Any:
    @_intrinsic
    def cast(_context: Any, value: Any) -> Any:
        def generate(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
            return getattr(builder, instruction)(args[0], context.get_value_type(target))

        return target(source), generate

    return cast


_ELEMENTS = (types.uint16, types.int32, types.int64, types.float32, types.float64)
u16, i32, i64, f32, f64 = (_cast("inttoptr", types.int64, types.CPointer(element)) for element in _ELEMENTS)
bits_of, from_bits = _cast("bitcast", types.float32, types.uint32), _cast("bitcast", types.uint32, types.float32)


@_intrinsic
def add_in_any_order(_context: Any, total: Any, term: Any) -> Any:
    """Lets a sum be vectorised, with none of fastmath's assumptions about inf and NaN."""

    def generate(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.fadd(*args, flags=("reassoc",))

    return types.float64(types.float64, types.float64), generate


@_intrinsic
def add32(_context: Any, a: Any, b: Any) -> Any:
    """Numba would widen the sum to 64 bits, which LLVM cannot undo for a value that a loop carries along."""

    def generate(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.add(*args)

    return types.uint32(types.uint32, types.uint32), generate


@_intrinsic
def widen_loops(_context: Any) -> Any:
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
