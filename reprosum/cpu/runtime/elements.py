"""Reading and writing the elements of an array in any encoding, at any alignment."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba import types
from numba.extending import models, register_model

from reprosum._core.encoding import Encoding, NanRule, emit_widen
from reprosum._core.formats import FLOAT64, NOT_A_NUMBER, Format, round_float, special_bits
from reprosum._core.machine import portable, shaped
from reprosum.cpu.runtime.primitives import (
    BYTE,
    INT32,
    INT64,
    Context,
    Definition,
    Emit,
    NumbaType,
    byte_offset,
    call_llvm,
    primitive,
    rarely,
)
from reprosum.cpu.runtime.vectors import (
    BIT_PATTERNS,
    LANES,
    VECTOR,
    Vector,
    emit_broadcast,
    lanes_type,
)

NATIVE_FLOAT64 = Encoding("f", *FLOAT64)
ACROSS, MASK_BITS = 4, 32


class Encoded(types.Type):
    """A pointer to an array's first element. Offsets from it are in bytes."""

    def __init__(self, encoding: Encoding) -> None:
        self.encoding = encoding
        super().__init__("encoded_" + "_".join(map(str, encoding)))


register_model(Encoded)(lambda manager, typ: models.PrimitiveModel(manager, typ, BYTE.as_pointer()))


def _emit_load(
    builder: IRBuilder, pointer: Value, offset: Value, kind: ir.Type, encoding: Encoding
) -> Value:
    raw = builder.load(byte_offset(builder, pointer, offset, kind), align=1)
    if not encoding.swapped:
        return raw
    count = f"v{kind.count}" if isinstance(kind, ir.VectorType) else ""
    return call_llvm(builder, f"llvm.bswap.{count}i{encoding.bits}", kind, raw)


def _emit_term(
    builder: IRBuilder, offset: Value, fetch: Callable[[Value], Value], encoding: Encoding
) -> Value:
    """Widen what fetch(offset) loads, and apply the encoding's rule for NaN."""
    value = emit_widen(builder, fetch(offset), encoding)
    if encoding.nan == NanRule.KEEP:
        return value
    partner = value
    if encoding.partner:
        beside = builder.add(offset, INT64(encoding.partner * encoding.bits // 8))
        partner = emit_widen(builder, fetch(beside), encoding)
    double = shaped(ir.DoubleType(), value)
    kept = value if encoding.nan == NanRule.SKIP else double(1.0)
    return builder.select(builder.fcmp_unordered("uno", value, partner), double(0.0), kept)


def _reader(array: Encoded, kind: ir.Type) -> Emit:
    def emit(context: Context, builder: IRBuilder, pointer: Value, offset: Value) -> Value:
        def fetch(at: Value) -> Value:
            return _emit_load(builder, pointer, at, kind, array.encoding)

        return _emit_term(builder, offset, fetch, array.encoding)

    return emit


@primitive
def read(array: Encoded, offset: NumbaType) -> Definition:
    """Return one element as a float64."""
    return types.float64, _reader(array, ir.IntType(array.encoding.bits))


@primitive
def read_lanes(array: Encoded, offset: NumbaType) -> Definition:
    """Return LANES adjacent elements."""
    return lanes_type, _reader(array, ir.VectorType(ir.IntType(array.encoding.bits), LANES))


@primitive
def gather_lanes(
    array: Encoded, offset: NumbaType, stride: NumbaType, count: NumbaType
) -> Definition:
    """Return count >= 1 strided elements, then zeros. Reads nothing beyond them."""
    element = ir.IntType(array.encoding.bits)

    def emit(
        context: Context, builder: IRBuilder, pointer: Value, start: Value, step: Value, n: Value
    ) -> Value:
        def fetch(first: Value) -> Value:
            raw = ir.VectorType(element, LANES)(ir.Undefined)
            for lane in range(LANES):
                wanted = builder.icmp_signed(">", n, INT64(lane))
                along = builder.select(wanted, builder.mul(step, INT64(lane)), INT64(0))
                at = builder.add(first, along) if lane else first
                value = _emit_load(builder, pointer, at, element, array.encoding)
                raw = builder.insert_element(raw, value, INT32(lane))
            return raw

        numbers = BIT_PATTERNS(list(range(LANES)))
        wanted = builder.icmp_signed(">", emit_broadcast(builder, n), numbers)
        return builder.select(
            wanted, _emit_term(builder, start, fetch, array.encoding), VECTOR(0.0)
        )

    return lanes_type, emit


def _emit_transposed(builder: IRBuilder, rows: list[Value]) -> list[Value]:
    """Transpose four vectors of four."""

    def mix(x: Value, y: Value, *lanes: int) -> Value:
        return builder.shuffle_vector(x, y, ir.VectorType(INT32, 4)(lanes))

    pairs = [[mix(*rows[at : at + 2], i, i + 4, i + 2, i + 6) for at in (0, 2)] for i in (0, 1)]
    return [mix(*pair, i, i + 1, i + 4, i + 5) for i in (0, 2) for pair in pairs]


@primitive
def read_across(array: Encoded, offset: NumbaType, stride: NumbaType) -> Definition:
    """Return what gather_lanes would, from each of ACROSS adjacent elements on."""
    vectors = types.UniTuple(lanes_type, ACROSS)
    read_row = _reader(array, ir.VectorType(ir.IntType(array.encoding.bits), ACROSS))

    def emit(
        context: Context, builder: IRBuilder, pointer: Value, start: Value, step: Value
    ) -> Value:
        offsets = [builder.add(start, builder.mul(step, INT64(i))) for i in range(LANES)]
        rows = [read_row(context, builder, pointer, at) for at in offsets]
        halves = zip(*(_emit_transposed(builder, rows[at : at + 4]) for at in (0, 4)), strict=True)
        whole = ir.VectorType(INT32, LANES)(list(range(LANES)))
        joined = [builder.shuffle_vector(*pair, whole) for pair in halves]
        return context.make_tuple(builder, vectors, joined)

    return vectors, emit


@primitive
def nonzero_mask(array: Encoded, offset: NumbaType) -> Definition:
    """Return a bit for each of MASK_BITS adjacent elements, set unless all of its own are clear."""
    kind = ir.VectorType(ir.IntType(array.encoding.bits), MASK_BITS)

    def emit(context: Context, builder: IRBuilder, pointer: Value, at: Value) -> Value:
        raw = builder.load(byte_offset(builder, pointer, at, kind), align=1)
        truths = builder.icmp_unsigned("!=", raw, kind(0))
        return builder.zext(builder.bitcast(truths, ir.IntType(MASK_BITS)), INT64)

    return types.int64, emit


@primitive
def read_integer(array: Encoded, offset: NumbaType) -> Definition:
    """Return an integer element, or a float's bits. A uint64 of 2**63 or more is negative."""
    encoding = array.encoding

    def emit(context: Context, builder: IRBuilder, pointer: Value, at: Value) -> Value:
        raw = _emit_load(builder, pointer, at, ir.IntType(encoding.bits), encoding)
        return (builder.sext if encoding.kind == "i" else builder.zext)(raw, INT64)

    return types.int64, emit


@primitive
def write_bits(array: Encoded, offset: NumbaType, bits: NumbaType) -> Definition:
    """Store an element in native byte order."""
    element = ir.IntType(array.encoding.bits)

    def emit(context: Context, builder: IRBuilder, pointer: Value, at: Value, value: Value) -> None:
        where = byte_offset(builder, pointer, at, element)
        builder.store(builder.trunc(value, element), where, align=1)

    return types.none, emit


@primitive
def as_encoded(floats: NumbaType) -> Definition:
    return Encoded(NATIVE_FLOAT64), lambda _, builder, p: builder.bitcast(p, BYTE.as_pointer())


@primitive
def encoded_at(address: NumbaType) -> Definition:
    """Return a pointer that is only passed on."""
    return Encoded(NATIVE_FLOAT64), lambda _, builder, at: builder.inttoptr(at, BYTE.as_pointer())


# What follows are constants of the compilation, so branches on them cost nothing.


@primitive
def item_size(array: Encoded) -> Definition:
    return types.int64, lambda *_: INT64(array.encoding.bits // 8)


@primitive
def format_of(array: Encoded) -> Definition:
    kind = types.NamedUniTuple(types.int64, 2, Format)
    fields = [INT64(field) for field in array.encoding.format]
    return kind, lambda context, builder, _: context.make_tuple(builder, kind, fields)


@primitive
def is_long_integer(array: Encoded) -> Definition:
    """Say whether the elements can have more bits than a float64."""
    answer = array.encoding.kind != "f" and array.encoding.bits == 64
    return types.boolean, lambda *_: ir.IntType(1)(answer)


@primitive
def is_signed(array: Encoded) -> Definition:
    return types.boolean, lambda *_: ir.IntType(1)(array.encoding.kind == "i")


@portable
def read_some(array: Any, first: int, count: int) -> Vector:
    """Return up to LANES of count >= 1 adjacent elements from the first-th on, then zeros."""
    size = item_size(array)
    if rarely(count < LANES):
        return gather_lanes(array, first * size, size, count)
    return read_lanes(array, first * size)


@portable
def write_rounded(array: Any, offset: int, x: float) -> None:
    """Round once and store. All NaNs come out alike."""
    fmt = format_of(array)
    write_bits(array, offset, round_float(x, fmt) if x == x else special_bits(NOT_A_NUMBER, fmt))
