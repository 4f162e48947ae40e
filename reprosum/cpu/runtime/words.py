"""A kernel's arguments as a flat run of 64-bit words, so that a kernel can call any other."""

from collections.abc import Iterator
from typing import Any

from llvmlite import ir
from numba import types

from reprosum.cpu.runtime.primitives import INT32, INT64, Emit, primitive

# A kernel's second entry has its name with this ending. It is a C function of a pointer to words.
ENDING = "_from_words"
_ENTRY = ir.FunctionType(INT64, [INT64.as_pointer()])


def leaves(kind: Any, value: Any) -> Iterator[tuple[Any, Any]]:
    """Yield the Numba type and the value of each word, in order."""
    if isinstance(kind, types.BaseTuple):
        for pair in zip(kind, value, strict=True):
            yield from leaves(*pair)
    else:
        yield kind, value


def _emit_value(context: Any, builder: Any, kind: Any, words: Iterator[Any]) -> Any:
    if isinstance(kind, types.BaseTuple):
        fields = [_emit_value(context, builder, each, words) for each in kind]
        return context.make_tuple(builder, kind, fields)
    word, wanted = next(words), context.get_value_type(kind)
    if isinstance(kind, types.Integer | types.Boolean):
        return builder.trunc(word, wanted)
    return (builder.bitcast if kind == types.float64 else builder.inttoptr)(word, wanted)


@primitive
def export_second_entry(arguments: Any) -> tuple[Any, Emit]:
    def emit(context: Any, kernel: Any, _: Any) -> None:
        kernel.function.attributes.add("noinline")  # or each entry would hold a copy
        entry = ir.Function(kernel.module, _ENTRY, kernel.function.name + ENDING)
        builder = ir.IRBuilder(entry.append_basic_block())
        words = (builder.load(builder.gep(entry.args[0], [INT64(at)])) for at in range(1 << 10))
        given = [_emit_value(context, builder, arguments, words)]
        call = context.call_conv.call_function
        builder.ret(call(builder, kernel.function, types.int64, [arguments], given)[1])

    return types.none, emit


@primitive
def call_with_words(entry: Any, words: Any) -> tuple[Any, Emit]:
    return types.int64, lambda _, b, at, p: b.call(b.inttoptr(at, _ENTRY.as_pointer()), [p])


@primitive
def call_on_threads(parallel: Any, entry: Any, words: Any) -> tuple[Any, Emit]:
    """Call a second entry on each of OpenMP's threads. parallel is GOMP_parallel's address."""
    kind = ir.FunctionType(ir.VoidType(), [INT64, INT64.as_pointer(), INT32, INT32])

    def emit(context: Any, builder: Any, at: Any, function: Any, given: Any) -> None:
        builder.call(builder.inttoptr(at, kind.as_pointer()), [function, given, INT32(0), INT32(0)])

    return types.none, emit


@primitive
def fetch_add(words: Any, amount: Any) -> tuple[Any, Emit]:
    return types.int64, lambda _, builder, p, n: builder.atomic_rmw("add", p, n, "monotonic")


@primitive
def address_of(pointer: Any) -> tuple[Any, Emit]:
    return types.int64, lambda _, builder, p: builder.ptrtoint(p, INT64)
