"""The few operations that need one lowering a target: bit casts and the fused multiply-add."""

import struct
from collections.abc import Callable
from fractions import Fraction
from typing import Any, TypeVar, cast

from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba import types
from numba.extending import lower_builtin, overload, register_jitable, type_callable

from reprosum._core.numba_internals import cgutils
from reprosum._core.pipeline import CPU_OPTIONS

Function = TypeVar("Function", bound=Callable[..., Any])

PORTABLE_NAMES: set[str] = set()
_SINGLE = ir.FloatType()


def portable(function: Function) -> Function:
    """Let compiled code on any target call this function, under the caller's options."""
    PORTABLE_NAMES.add(function.__qualname__)
    overload(function, CPU_OPTIONS, strict=False, target="cpu")(lambda *_, **__: function)
    return cast(Function, register_jitable(function))


def float_bits(x: float) -> int:
    """Return a float64's bit pattern as a signed integer."""
    return int(struct.unpack("q", struct.pack("d", x))[0])


def bits_float(bits: int) -> float:
    """Return the float64 whose bit pattern is this signed integer."""
    return float(struct.unpack("d", struct.pack("q", bits))[0])


def set_last_bit(x: float) -> float:
    """Return x with the last bit of its significand set."""
    return bits_float(float_bits(x) | 1)


def single_bits(x: float) -> int:
    """Return the bit pattern of x rounded to float32."""
    try:
        return int(struct.unpack("I", struct.pack("f", x))[0])
    except OverflowError:
        return 0x7F800000 if x > 0 else 0xFF800000


def to_single(x: float) -> float:
    """Round to float32, and widen again."""
    return float(struct.unpack("f", struct.pack("I", single_bits(x)))[0])


def fma(x: float, y: float, z: float) -> float:
    """Return x * y + z, rounded once."""
    return float(Fraction(x) * Fraction(y) + Fraction(z))


def multiply_add(x: float, y: float, z: float) -> float:
    """Return x * y + z, fused or not: whichever the target does faster."""
    return x * y + z


def product(x: float, y: float) -> float:
    """Return x * y rounded, which no compiler may fuse into a later sum. An exact zero is +0."""
    return x * y + 0.0


def shaped(element: ir.Type, like: Value) -> ir.Type:
    """Return the LLVM type of one element, or of as many as the vector `like` has."""
    if isinstance(like.type, ir.VectorType):
        return ir.VectorType(element, like.type.count)
    return element


def emit_set_last_bit(builder: IRBuilder, x: Value) -> Value:
    word = shaped(ir.IntType(64), x)
    return builder.bitcast(builder.or_(builder.bitcast(x, word), word(1)), x.type)


def emit_llvm(name: str) -> Callable[..., Any]:
    """Return the emitter of an LLVM intrinsic on float64, or on vectors of them."""

    def emit(builder: IRBuilder, *values: Value) -> Value:
        kind = values[0].type
        count = f"v{kind.count}" if isinstance(kind, ir.VectorType) else ""
        signature = ir.FunctionType(kind, [kind] * len(values))
        callee = cgutils.get_or_insert_function(
            builder.module, signature, f"llvm.{name}.{count}f64"
        )
        return builder.call(callee, values)

    return emit


def emit_product(builder: IRBuilder, x: Value, y: Value) -> Value:
    return emit_llvm("fma")(builder, x, y, x.type(0.0))


def _emit_single_bits(builder: IRBuilder, x: Value) -> Value:
    single = builder.fptrunc(x, _SINGLE)
    return builder.zext(builder.bitcast(single, ir.IntType(32)), ir.IntType(64))


# Each function's signature and its LLVM instructions, which suit every target.
INSTRUCTIONS: dict[Callable[..., Any], tuple[Any, Callable[..., Any]]] = {
    float_bits: (types.int64(types.float64), lambda b, x: b.bitcast(x, ir.IntType(64))),
    bits_float: (types.float64(types.int64), lambda b, x: b.bitcast(x, ir.DoubleType())),
    set_last_bit: (types.float64(types.float64), emit_set_last_bit),
    single_bits: (types.int64(types.float64), _emit_single_bits),
    to_single: (types.float64(types.float64), lambda b, x: b.fpext(b.fptrunc(x, _SINGLE), x.type)),
    fma: (types.float64(*[types.float64] * 3), emit_llvm("fma")),
    multiply_add: (types.float64(*[types.float64] * 3), emit_llvm("fmuladd")),
    product: (types.float64(types.float64, types.float64), emit_product),
}


def define(function: Callable[..., Any], signature: Any, emit: Callable[..., Any]) -> None:
    """Compile calls of a function of one to three numbers into what emit(builder, ...) writes."""

    def infer(x: types.Type, y: types.Type = None, z: types.Type = None) -> Any:
        return signature if isinstance(x, types.Number) else None

    type_callable(function)(lambda context: infer)
    lower_builtin(function, *signature.args)(lambda context, builder, _, args: emit(builder, *args))


for _function, (_signature, _emit) in INSTRUCTIONS.items():
    define(_function, _signature, _emit)
