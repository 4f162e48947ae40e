"""The processor's inexact flag, which tells for nothing whether any operation has rounded.

The compiler does not know that arithmetic sets it. So the work between `watch` and `was_exact` must
load its operands from memory that the kernel was given, and store its results there.
"""

from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba import types

from reprosum._core.numba_internals import cgutils
from reprosum.cpu.runtime.primitives import (
    IEEE_MODE,
    INT32,
    IS_X86,
    Context,
    Definition,
    NumbaType,
    call_llvm,
    emit_get_mxcsr,
    emit_set_mxcsr,
    primitive,
)

_PRECISION_FLAG = 1 << 5  # of MXCSR
_EVERY_FLAG = INT32(-1)  # elsewhere the C library is asked, and any of its flags counts


def _emit_barrier(builder: IRBuilder) -> None:
    builder.fence("seq_cst", "singlethread")


def _emit_is_set(builder: IRBuilder) -> Value:
    _emit_barrier(builder)
    if IS_X86:
        flags = builder.and_(emit_get_mxcsr(builder), INT32(_PRECISION_FLAG))
    else:
        flags = call_llvm(builder, "fetestexcept", INT32, _EVERY_FLAG)
    _emit_barrier(builder)
    return builder.icmp_unsigned("!=", flags, INT32(0))


@primitive
def watch() -> Definition:
    def emit(context: Context, builder: IRBuilder) -> None:
        _emit_barrier(builder)
        if IS_X86:
            emit_set_mxcsr(builder, INT32(IEEE_MODE))
        else:
            call_llvm(builder, "feclearexcept", INT32, _EVERY_FLAG)
        _emit_barrier(builder)

    return types.none, emit


@primitive
def was_exact(floats: NumbaType) -> Definition:
    """Say whether nothing has rounded since `watch`. It borrows the first of the results.

    Some emulators keep no flags, so a clear one counts only if a rounding of ours then sets it.
    """

    def emit(context: Context, builder: IRBuilder, place: Value) -> Value:
        answer = cgutils.alloca_once(builder, ir.IntType(1))
        builder.store(ir.IntType(1)(0), answer)
        with builder.if_then(builder.not_(_emit_is_set(builder))):
            kept, double = builder.load(place), ir.DoubleType()
            builder.store_atomic(double(1 + 2.0**-52), place, "monotonic", 8)
            _emit_barrier(builder)
            x = builder.load_atomic(place, "monotonic", 8)
            builder.store_atomic(builder.fmul(x, x), place, "monotonic", 8)
            builder.store(_emit_is_set(builder), answer)
            builder.store(kept, place)
        return builder.load(answer)

    return types.boolean, emit
