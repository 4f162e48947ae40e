"""A SIMD vector of float64 for kernels. LLVM maps it onto whatever registers the CPU has.

Floating-point sums do not auto-vectorise without fastmath, which would undo pre-rounding.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba import types
from numba.extending import lower_builtin, models, register_model, type_callable

from reprosum._core.machine import (
    emit_llvm,
    emit_product,
    emit_set_last_bit,
    fma,
    multiply_add,
    product,
    set_last_bit,
)
from reprosum._core.summation.estimate import NO_UNDERFLOW, UNDERFLOW_LOSS, underflow_loss
from reprosum.cpu.runtime.primitives import (
    INT32,
    INT64,
    Context,
    Definition,
    NumbaType,
    byte_offset,
    call_llvm,
    primitive,
)

LANES = 8
Vector = Any  # LANES float64, which exist only in compiled code
VectorSums = tuple[Vector, Vector, Vector]  # a high, a low and a slack or drift in each lane
VECTOR = ir.VectorType(ir.DoubleType(), LANES)
BIT_PATTERNS = ir.VectorType(INT64, LANES)


class LanesType(types.Type):
    def __init__(self) -> None:
        super().__init__("lanes")


lanes_type = LanesType()
register_model(LanesType)(lambda manager, typ: models.PrimitiveModel(manager, typ, VECTOR))


def _define(function: Callable[..., Any], arity: int, emit: Callable[..., Value]) -> None:
    """Extend a function of float64 to lanes."""

    def infer(a: NumbaType, b: NumbaType = None, c: NumbaType = None) -> Any:
        return lanes_type if [a, b, c].count(lanes_type) == arity else None

    type_callable(function)(lambda context: infer)
    lower_builtin(function, *[LanesType] * arity)(
        lambda _, builder, __, values: emit(builder, *values)
    )


def _emit_underflow_loss(builder: IRBuilder, x: Value, y: Value, rounded: Value) -> Value:
    at_risk = builder.fcmp_ordered("<", emit_llvm("fabs")(builder, rounded), VECTOR(NO_UNDERFLOW))
    for factor in x, y:
        at_risk = builder.and_(at_risk, builder.fcmp_unordered("!=", factor, VECTOR(0.0)))
    return builder.select(at_risk, VECTOR(UNDERFLOW_LOSS), VECTOR(0.0))


_define(operator.add, 2, ir.IRBuilder.fadd)
_define(operator.iadd, 2, ir.IRBuilder.fadd)
_define(operator.sub, 2, ir.IRBuilder.fsub)
_define(operator.mul, 2, ir.IRBuilder.fmul)
_define(operator.neg, 1, ir.IRBuilder.fneg)
_define(abs, 1, emit_llvm("fabs"))
_define(fma, 3, emit_llvm("fma"))
_define(multiply_add, 3, emit_llvm("fmuladd"))
_define(product, 2, emit_product)
_define(set_last_bit, 1, emit_set_last_bit)
_define(underflow_loss, 3, _emit_underflow_loss)


def emit_broadcast(builder: IRBuilder, value: Value, lanes: int = LANES) -> Value:
    vector = ir.VectorType(value.type, lanes)
    first = builder.insert_element(vector(ir.Undefined), value, INT32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(INT32, lanes)(0))


@primitive
def broadcast(value: NumbaType) -> Definition:
    return lanes_type, lambda context, builder, x: emit_broadcast(builder, x)


@primitive
def load(floats: NumbaType, index: NumbaType) -> Definition:
    def emit(context: Context, builder: IRBuilder, p: Value, i: Value) -> Value:
        return builder.load(byte_offset(builder, p, builder.mul(i, INT64(8)), VECTOR), align=8)

    return lanes_type, emit


@primitive
def store(floats: NumbaType, index: NumbaType, lanes: NumbaType) -> Definition:
    def emit(context: Context, builder: IRBuilder, p: Value, i: Value, x: Value) -> None:
        builder.store(x, byte_offset(builder, p, builder.mul(i, INT64(8)), VECTOR), align=8)

    return types.none, emit


@primitive
def subtract_bits(lanes: NumbaType, others: NumbaType) -> Definition:
    """Return lanes whose bit patterns are the differences of these lanes' bit patterns."""

    def emit(context: Context, builder: IRBuilder, *values: Value) -> Value:
        return builder.bitcast(
            builder.sub(*(builder.bitcast(x, BIT_PATTERNS) for x in values)), VECTOR
        )

    return lanes_type, emit


@primitive
def add_words(words: NumbaType, triple: NumbaType, number: NumbaType) -> Definition:
    """Add one lane's bit pattern from each of three vectors to words 1 to 3, in one instruction."""
    four = ir.VectorType(INT64, 4)

    def emit(context: Context, builder: IRBuilder, p: Value, vectors: Value, j: Value) -> None:
        added, place = four(0), byte_offset(builder, p, INT64(0), four)
        for k in range(3):
            bits = builder.bitcast(builder.extract_value(vectors, k), BIT_PATTERNS)
            added = builder.insert_element(added, builder.extract_element(bits, j), INT32(k + 1))
        builder.store(builder.add(builder.load(place, align=8), added), place, align=8)

    return types.none, emit


@primitive
def lane_of(lanes: NumbaType, number: NumbaType) -> Definition:
    return types.float64, lambda context, builder, x, j: builder.extract_element(x, j)


@primitive
def with_lane(lanes: NumbaType, number: NumbaType, value: NumbaType) -> Definition:
    return lanes_type, lambda context, builder, x, j, new: builder.insert_element(x, new, j)


def _emit_any(builder: IRBuilder, truths: Value) -> Value:
    return call_llvm(builder, f"llvm.vector.reduce.or.v{LANES}i1", ir.IntType(1), truths)


@primitive
def any_nonzero(lanes: NumbaType) -> Definition:
    """Say whether any lane is non-zero. NaN counts as non-zero."""
    return types.boolean, lambda _, b, x: _emit_any(b, b.fcmp_unordered("!=", x, VECTOR(0.0)))


@primitive
def all_below(lanes: NumbaType, limits: NumbaType) -> Definition:
    """Say whether every lane is below its limit. NaN is not below."""
    return types.boolean, lambda _, b, x, y: b.not_(_emit_any(b, b.fcmp_unordered(">=", x, y)))


@primitive
def bits_below(lanes: NumbaType, limits: NumbaType) -> Definition:
    """Return a bit for each lane, set if it is below its limit. NaN is not."""

    def emit(context: Context, builder: IRBuilder, x: Value, y: Value) -> Value:
        truths = builder.fcmp_ordered("<", x, y)
        return builder.zext(builder.bitcast(truths, ir.IntType(LANES)), INT64)

    return types.int64, emit


@primitive
def where_below(lanes: NumbaType, limits: NumbaType, values: NumbaType) -> Definition:
    """Return the values in the lanes that are below their limits, and zero elsewhere."""
    return lanes_type, lambda _, b, x, y, z: b.select(b.fcmp_ordered("<", x, y), z, VECTOR(0.0))


@primitive
def greater(lanes: NumbaType, others: NumbaType) -> Definition:
    """Return the greater in each lane, or the second if either is NaN."""
    return lanes_type, lambda _, b, x, y: b.select(b.fcmp_ordered(">", x, y), x, y)


def _emit_rotate(builder: IRBuilder, x: Value, steps: int) -> Value:
    rotation = ir.VectorType(INT32, LANES)([(i + steps) % LANES for i in range(LANES)])
    return builder.shuffle_vector(x, x, rotation)


@primitive
def unzip(lanes: NumbaType) -> Definition:
    """Return the even lanes and the odd ones, each in the first half of a vector."""

    def emit(context: Context, builder: IRBuilder, x: Value) -> Value:
        orders = ([(2 * i + odd) % LANES for i in range(LANES)] for odd in (0, 1))
        halves = [builder.shuffle_vector(x, x, ir.VectorType(INT32, LANES)(o)) for o in orders]
        return context.make_tuple(builder, types.UniTuple(lanes_type, 2), halves)

    return types.UniTuple(lanes_type, 2), emit


@primitive
def add_lanes(lanes: NumbaType) -> Definition:
    """Return the floating-point sum of the lanes, in no promised order."""

    def emit(context: Context, builder: IRBuilder, x: Value) -> Value:
        width = LANES
        while width > 1:
            width //= 2
            x = builder.fadd(x, _emit_rotate(builder, x, width))
        return builder.extract_element(x, INT32(0))

    return types.float64, emit


@primitive
def lowest_bits(magnitudes: NumbaType) -> Definition:
    """Return the value of each lane's lowest set bit; at least half of it for a power of two."""

    def emit(context: Context, builder: IRBuilder, x: Value) -> Value:
        bits = builder.bitcast(x, BIT_PATTERNS)
        cleared = builder.and_(bits, builder.sub(bits, BIT_PATTERNS(1)))
        return builder.fsub(x, builder.bitcast(cleared, VECTOR))

    return lanes_type, emit
