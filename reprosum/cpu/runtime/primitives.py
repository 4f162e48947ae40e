"""Pointers, stack memory and other single instructions for kernels.

Kernels take arrays as bare pointers: a call then costs well under a microsecond, and one
compilation serves every shape, stride and alignment.
"""

from collections.abc import Callable, Sequence
from typing import Annotated, Any, TypeAlias

from llvmlite import binding, ir
from llvmlite.ir import IRBuilder, Value
from numba import types
from numba.extending import lower_builtin, models, register_model, type_callable

from reprosum._core.numba_internals import cgutils

BYTE, INT32, INT64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)
NumbaType: TypeAlias = types.Type
Context = Any  # Numba's target context, whose class is not public
# emit(context, builder, *values) writes an operation's instructions, and returns its result.
Emit = Callable[..., Any]
# The type of a primitive's result, and its emitter.
Definition = tuple[NumbaType, Emit]
# Bytes between what a loop reads from a stream and what it prefetches.
STREAM_AHEAD = 4096


class Pointer(types.CPointer):
    """The data of a contiguous, aligned NumPy array, or null for None."""

    def __init__(self, dtype: NumbaType) -> None:
        super().__init__(dtype)
        self.name = f"pointer_{dtype}"


Floats = Annotated[Any, Pointer(types.float64)]
Words = Annotated[Any, Pointer(types.int64)]
Flags = Annotated[Any, Pointer(types.uint8)]


register_model(Pointer)(models.PointerModel)


def primitive(
    define: Callable[..., Definition], function: Callable[..., Any] | None = None
) -> Callable[..., Any]:
    """Declare an operation that kernels can call, by its own name or by that of a function.

    `define` maps the arguments' Numba types to the result's type and to a function
    emit(context, builder, *values). Unlike an overload, it costs no compilation of its own.
    """

    def lower(
        context: Context, builder: IRBuilder, signature: Any, values: Sequence[Value]
    ) -> Value:
        value = define(*signature.args)[1](context, builder, *values)
        return context.get_dummy_value() if value is None else value

    def infer(
        a: NumbaType = None, b: NumbaType = None, c: NumbaType = None, d: NumbaType = None
    ) -> Any:
        given = [types.unliteral(t) for t in (a, b, c, d) if t is not None]
        return define(*given)[0](*given)

    function = function or define
    type_callable(function)(lambda context: infer)
    lower_builtin(function, types.VarArg(types.Any))(lower)
    return function


def byte_offset(builder: IRBuilder, pointer: Value, offset: Value, element: ir.Type) -> Value:
    """Return a pointer to the element that lies offset bytes on."""
    moved = builder.gep(builder.bitcast(pointer, BYTE.as_pointer()), [offset])
    return builder.bitcast(moved, element.as_pointer())


def call_llvm(builder: IRBuilder, name: str, result: ir.Type, *values: Value) -> Value:
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values)


@primitive
def is_given(pointer: NumbaType) -> Definition:
    return types.boolean, lambda context, builder, p: cgutils.is_not_null(builder, p)


@primitive
def no_floats() -> Definition:
    return Pointer(types.float64), lambda *_: ir.DoubleType().as_pointer()(None)


@primitive
def skip(pointer: NumbaType, count: NumbaType) -> Definition:
    """Return the pointer moved on by count elements (bytes, for an encoded array)."""
    return pointer, lambda context, builder, p, n: builder.gep(p, [n])


@primitive
def as_floats(pointer: NumbaType) -> Definition:
    return Pointer(types.float64), lambda _, b, p: b.bitcast(p, ir.DoubleType().as_pointer())


@primitive
def as_shorts(pointer: NumbaType) -> Definition:
    return Pointer(types.uint16), lambda _, b, p: b.bitcast(p, ir.IntType(16).as_pointer())


@primitive
def as_halves(pointer: NumbaType) -> Definition:
    return Pointer(types.int32), lambda _, b, p: b.bitcast(p, INT32.as_pointer())


@primitive
def pointer_like(pointer: NumbaType, model: NumbaType) -> Definition:
    return model, lambda context, builder, p, like: builder.bitcast(p, like.type)


@primitive
def stack_words(count: NumbaType) -> Definition:
    """Return uninitialised words on the stack. count is a constant.

    They last until the calling function returns, so call it outside that function's loops.
    """

    def emit(context: Context, builder: IRBuilder, n: Value) -> Value:
        words = builder.alloca(INT64, n)
        words.align = 64
        return words

    return Pointer(types.int64), emit


@primitive
def prefetch(pointer: NumbaType, offset: NumbaType) -> Definition:
    """Start to load the cache line offset bytes on. Any address is safe."""

    def emit(context: Context, builder: IRBuilder, p: Value, n: Value) -> None:
        line = byte_offset(builder, p, n, BYTE)
        call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), line, INT32(0), INT32(3), INT32(1))

    return types.none, emit


@primitive
def in_range(index: NumbaType, size: NumbaType) -> Definition:
    """Return 0 <= index < size, with one comparison."""
    return types.boolean, lambda context, builder, i, n: builder.icmp_unsigned("<", i, n)


@primitive
def count_ones(word: NumbaType) -> Definition:
    return types.int64, lambda _, builder, x: builder.ctpop(x)


@primitive
def trailing_zeros(word: NumbaType) -> Definition:
    return types.int64, lambda _, builder, x: builder.cttz(x, ir.IntType(1)(0))


@primitive
def rarely(condition: NumbaType) -> Definition:
    """Return the condition, and keep the code that it guards out of the hot path."""
    bit = ir.IntType(1)
    return types.boolean, lambda _, b, c: call_llvm(b, "llvm.expect.i1", bit, c, bit(0))


@primitive
def fetch_add(words: NumbaType, amount: NumbaType) -> Definition:
    return types.int64, lambda _, builder, p, n: builder.atomic_rmw("add", p, n, "seq_cst")


@primitive
def swap_if(word: NumbaType, old: NumbaType, new: NumbaType) -> Definition:
    """Store the new value if the word holds the old one, atomically. Return what it held."""
    return types.int64, lambda _, b, at, x, y: b.extract_value(b.cmpxchg(at, x, y, "seq_cst"), 0)


@primitive
def copy_bytes(target: NumbaType, source: NumbaType, count: NumbaType) -> Definition:
    return types.none, lambda _, builder, *given: cgutils.raw_memcpy(builder, *given, 1)


@primitive
def address_of(pointer: NumbaType) -> Definition:
    return types.int64, lambda _, builder, p: builder.ptrtoint(p, INT64)


@primitive
def words_at(address: NumbaType) -> Definition:
    return Pointer(types.int64), lambda _, builder, at: builder.inttoptr(at, INT64.as_pointer())


# The target that Numba compiles for. Under emulation the operating system may name another.
_TARGET = binding.get_process_triple().partition("-")[0]
IS_X86, _IS_ARM = _TARGET == "x86_64", _TARGET in ("aarch64", "arm64")
# Round to nearest, keep subnormals, trap nothing: MXCSR on x86, FPCR on Arm.
IEEE_MODE = 0x1F80 if IS_X86 else 0


def emit_get_mxcsr(builder: IRBuilder) -> Value:
    slot = cgutils.alloca_once(builder, INT32)
    call_llvm(builder, "llvm.x86.sse.stmxcsr", ir.VoidType(), slot)
    return builder.load(slot)


def emit_set_mxcsr(builder: IRBuilder, value: Value) -> None:
    slot = cgutils.alloca_once(builder, INT32)
    builder.store(value, slot)
    call_llvm(builder, "llvm.x86.sse.ldmxcsr", ir.VoidType(), slot)


@primitive
def swap_float_mode(mode: NumbaType) -> Definition:
    """Set this thread's floating-point control register, and return what it held."""

    def emit(context: Context, builder: IRBuilder, new: Value) -> Value:
        if _IS_ARM:
            held = call_llvm(builder, "llvm.aarch64.get.fpcr", INT64)
            call_llvm(builder, "llvm.aarch64.set.fpcr", ir.VoidType(), new)
            return held
        if not IS_X86:
            return new
        held = builder.zext(emit_get_mxcsr(builder), INT64)
        emit_set_mxcsr(builder, builder.trunc(new, INT32))
        return held

    return types.int64, emit
