"""How kernels are called. Each takes its arguments as a flat run of 64-bit words.

So any kernel can call any other by its address, and none needs a wrapper for Python.
"""

import ctypes
import functools
from collections.abc import Callable
from typing import Annotated, Any

from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba import types
from numba.extending import models, register_model

from reprosum._core.numba_internals import cgutils, excinfo_ptr_t
from reprosum.cpu.runtime.primitives import (
    INT32,
    INT64,
    Context,
    Definition,
    NumbaType,
    Pointer,
    primitive,
)

# No kernel's arguments take more.
MAX_WORDS = 96
# What attempt() returns for a kernel that failed.
FAILED = -(1 << 62)

_WORDS = Pointer(types.int64)
# To Numba this status is a user's exception, so its frames pass on the pointer that comes with it.
_RAISED = INT32(2)


class _Following(Pointer):
    def __init__(self) -> None:
        super().__init__(types.int64)
        self.name = "following_words"


register_model(_Following)(models.PointerModel)
# As a last parameter, it points to all the words that the caller gave from there on.
Following = Annotated[Any, _Following()]


def count_words(kind: NumbaType) -> int:
    return sum(map(count_words, kind)) if isinstance(kind, types.BaseTuple) else 1


def _is_all_words(kind: NumbaType) -> bool:
    if isinstance(kind, types.BaseTuple):
        return all(map(_is_all_words, kind))
    is_special = kind == types.boolean or isinstance(kind, _Following)
    return not is_special and getattr(kind, "bitwidth", 64) == 64


def _emit_pack(
    builder: IRBuilder, kind: NumbaType, value: Value, words: Value, at: int = 0
) -> None:
    if isinstance(kind, types.BaseTuple) and not _is_all_words(kind):
        for number, each in enumerate(kind):
            _emit_pack(builder, each, builder.extract_value(value, number), words, at)
            at += count_words(each)
        return
    if isinstance(value.type, ir.IntType):
        value = (builder.sext if getattr(kind, "signed", False) else builder.zext)(value, INT64)
    place = builder.bitcast(builder.gep(words, [INT64(at)]), value.type.as_pointer())
    builder.store(value, place, align=8)


def emit_unpack(
    context: Context, builder: IRBuilder, kind: NumbaType, words: Value, at: int = 0
) -> Value:
    place, wanted = builder.gep(words, [INT64(at)]), context.get_value_type(kind)
    if isinstance(kind, _Following):
        return place
    if _is_all_words(kind):
        return builder.load(builder.bitcast(place, wanted.as_pointer()), align=8)
    if not isinstance(kind, types.BaseTuple):
        return builder.trunc(builder.load(place), wanted)
    fields = []
    for each in kind:
        fields.append(emit_unpack(context, builder, each, words, at))
        at += count_words(each)
    return context.make_tuple(builder, kind, fields)


@primitive
def pack(words: NumbaType, values: NumbaType) -> Definition:
    """Store a tuple as words, and return their number."""

    def emit(context: Context, builder: IRBuilder, where: Value, given: Value) -> Value:
        _emit_pack(builder, values, given, where)
        return INT64(count_words(values))

    return types.int64, emit


@primitive
def unpack(words: NumbaType, model: NumbaType) -> Definition:
    """Load a value of the model's type."""
    return model, lambda context, builder, where, _: emit_unpack(context, builder, model, where)


def emit_call(
    context: Context, builder: IRBuilder, address: Value, kind: NumbaType, arguments: Value
) -> Any:
    """Emit a call on a tuple, or on words that are packed already. Return the status and result."""
    words = arguments
    if not isinstance(kind, Pointer):
        words = cgutils.alloca_once(builder, INT64, count_words(kind))
        _emit_pack(builder, kind, arguments, words)
    convention = context.call_conv
    callee = builder.inttoptr(
        address, convention.get_function_type(types.int64, [_WORDS]).as_pointer()
    )
    return convention.call_function(builder, callee, types.int64, [_WORDS], [words])


def _invoke(address: NumbaType, arguments: NumbaType) -> Definition:
    """Call a kernel, and fail if it does. An integer may stand for a pointer, but for no float."""

    def emit(context: Context, builder: IRBuilder, where: Value, values: Value) -> Value:
        status, result = emit_call(context, builder, where, arguments, values)
        with cgutils.if_unlikely(builder, status.is_error):
            context.call_conv.return_status_propagate(builder, status)
        return result

    return types.int64, emit


invoke: Callable[[int, Any], int] = primitive(_invoke)


@primitive
def attempt(address: NumbaType, arguments: NumbaType, error: NumbaType) -> Definition:
    """Do as invoke, but return FAILED, and store what fail() was given, or else 0."""

    def emit(
        context: Context, builder: IRBuilder, where: Value, values: Value, place: Value
    ) -> Value:
        status, result = emit_call(context, builder, where, arguments, values)
        with cgutils.if_unlikely(builder, status.is_error):
            is_ours = builder.icmp_signed("==", status.code, _RAISED)
            given = builder.ptrtoint(status.excinfoptr, INT64)
            builder.store(builder.select(is_ours, given, INT64(0)), place)
        return builder.select(status.is_error, INT64(FAILED), result)

    return types.int64, emit


@primitive
def fail(error: NumbaType) -> Definition:
    """Leave every kernel up to the nearest attempt(). error is what entry.py raises."""

    def emit(context: Context, builder: IRBuilder, value: Value) -> None:
        builder.store(builder.inttoptr(value, excinfo_ptr_t), builder.function.args[1])
        builder.ret(_RAISED)
        builder.position_at_end(builder.append_basic_block())

    return types.none, emit


@primitive
def invoke_on_threads(parallel: NumbaType, address: NumbaType, arguments: NumbaType) -> Definition:
    """Call a kernel on each of OpenMP's threads. parallel is GOMP_parallel's address."""
    callee = ir.FunctionType(ir.VoidType(), [INT64.as_pointer()])
    starter = ir.FunctionType(ir.VoidType(), [callee.as_pointer(), *callee.args, INT32, INT32])

    def emit(context: Context, builder: IRBuilder, at: Value, kernel: Value, values: Value) -> None:
        function = ir.Function(builder.module, callee, "on_one_thread")
        function.linkage, (given,) = "internal", function.args
        inner = ir.IRBuilder(function.append_basic_block())
        emit_call(context, inner, inner.load(given), _WORDS, inner.gep(given, [INT64(1)]))
        inner.ret_void()
        words = cgutils.alloca_once(builder, INT64, 1 + count_words(arguments))
        builder.store(kernel, words)
        _emit_pack(builder, arguments, values, words, 1)
        start = builder.inttoptr(at, starter.as_pointer())
        builder.call(start, [function, words, INT32(0), INT32(0)])

    return types.none, emit


def _define_c_call(result: NumbaType) -> Any:
    def define(address: NumbaType, arguments: NumbaType) -> Definition:
        def emit(context: Context, builder: IRBuilder, at: Value, given: Value) -> Value:
            values = cgutils.unpack_tuple(builder, given, len(arguments))
            kind = ir.FunctionType(context.get_value_type(result), [x.type for x in values])
            return builder.call(builder.inttoptr(at, kind.as_pointer()), values)

        return result, emit

    return define


_c_function = functools.cache(ctypes.CFUNCTYPE(ctypes.c_int64))


def call_c(address: int, arguments: tuple[Any, ...]) -> int:
    """Call a C function of words. Of an `int` that it returns, only the low half counts."""
    return int(_c_function(address)(*arguments))


primitive(_define_c_call(types.int64), call_c)
call_c_for_float = primitive(_define_c_call(types.float64))
