"""A SIMD vector of float64 for kernels. LLVM maps it onto whatever registers the CPU has.

Floating-point sums do not auto-vectorise without fastmath, which would undo pre-rounding.
"""

import operator
from typing import Any

from llvmlite import ir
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
from reprosum.cpu.runtime.primitives import INT32, INT64, Emit, byte_offset, call_llvm, primitive

LANES = 8
VECTOR = ir.VectorType(ir.DoubleType(), LANES)
BIT_PATTERNS = ir.VectorType(INT64, LANES)


class LanesType(types.Type):
    def __init__(self) -> None:
        super().__init__("lanes")


lanes_type = LanesType()
register_model(LanesType)(lambda manager, typ: models.PrimitiveModel(manager, typ, VECTOR))


def _define(function: Any, arity: int, emit: Any) -> None:
    """Extend a function of float64 to lanes."""

    def infer(a: Any, b: Any = None, c: Any = None) -> Any:
        return lanes_type if [a, b, c].count(lanes_type) == arity else None

    type_callable(function)(lambda context: infer)
    lower_builtin(function, *[LanesType] * arity)(
        lambda _, builder, __, values: emit(builder, *values)
    )


def _emit_underflow_loss(builder: Any, x: Any, y: Any, rounded: Any) -> Any:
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


def emit_broadcast(builder: Any, value: Any, lanes: int = LANES) -> Any:
    vector = ir.VectorType(value.type, lanes)
    first = builder.insert_element(vector(ir.Undefined), value, INT32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(INT32, lanes)(0))


@primitive
def broadcast(value: Any) -> tuple[Any, Emit]:
    return lanes_type, lambda context, builder, x: emit_broadcast(builder, x)


@primitive
def load(floats: Any, index: Any) -> tuple[Any, Emit]:
    def emit(context: Any, builder: Any, p: Any, i: Any) -> Any:
        return builder.load(byte_offset(builder, p, builder.mul(i, INT64(8)), VECTOR), align=8)

    return lanes_type, emit


@primitive
def store(floats: Any, index: Any, lanes: Any) -> tuple[Any, Emit]:
    def emit(context: Any, builder: Any, p: Any, i: Any, x: Any) -> None:
        builder.store(x, byte_offset(builder, p, builder.mul(i, INT64(8)), VECTOR), align=8)

    return types.none, emit


@primitive
def subtract_bits(lanes: Any, others: Any) -> tuple[Any, Emit]:
    """Return lanes whose bit patterns are the differences of these lanes' bit patterns."""

    def emit(context: Any, builder: Any, *values: Any) -> Any:
        return builder.bitcast(
            builder.sub(*(builder.bitcast(x, BIT_PATTERNS) for x in values)), VECTOR
        )

    return lanes_type, emit


@primitive
def add_words(words: Any, triple: Any, number: Any) -> tuple[Any, Emit]:
    """Add one lane's bit pattern from each of three vectors to words 1 to 3, in one instruction."""
    four = ir.VectorType(INT64, 4)

    def emit(context: Any, builder: Any, p: Any, vectors: Any, j: Any) -> None:
        added, place = four(0), byte_offset(builder, p, INT64(0), four)
        for k in range(3):
            bits = builder.bitcast(builder.extract_value(vectors, k), BIT_PATTERNS)
            added = builder.insert_element(added, builder.extract_element(bits, j), INT32(k + 1))
        builder.store(builder.add(builder.load(place, align=8), added), place, align=8)

    return types.none, emit


@primitive
def lane_of(lanes: Any, number: Any) -> tuple[Any, Emit]:
    return types.float64, lambda context, builder, x, j: builder.extract_element(x, j)


@primitive
def with_lane(lanes: Any, number: Any, value: Any) -> tuple[Any, Emit]:
    return lanes_type, lambda context, builder, x, j, new: builder.insert_element(x, new, j)


def _emit_any(builder: Any, truths: Any) -> Any:
    return call_llvm(builder, f"llvm.vector.reduce.or.v{LANES}i1", ir.IntType(1), truths)


@primitive
def any_nonzero(lanes: Any) -> tuple[Any, Emit]:
    """NaN counts as non-zero."""
    return types.boolean, lambda _, b, x: _emit_any(b, b.fcmp_unordered("!=", x, VECTOR(0.0)))


@primitive
def all_below(lanes: Any, limits: Any) -> tuple[Any, Emit]:
    """NaN is not below."""
    return types.boolean, lambda _, b, x, y: b.not_(_emit_any(b, b.fcmp_unordered(">=", x, y)))


@primitive
def bits_below(lanes: Any, limits: Any) -> tuple[Any, Emit]:
    """Return a bit for each lane, set if it is below its limit. NaN is not."""

    def emit(context: Any, builder: Any, x: Any, y: Any) -> Any:
        truths = builder.fcmp_ordered("<", x, y)
        return builder.zext(builder.bitcast(truths, ir.IntType(LANES)), INT64)

    return types.int64, emit


@primitive
def where_below(lanes: Any, limits: Any, values: Any) -> tuple[Any, Emit]:
    """Return the values in the lanes that are below their limits, and zero elsewhere."""
    return lanes_type, lambda _, b, x, y, z: b.select(b.fcmp_ordered("<", x, y), z, VECTOR(0.0))


@primitive
def greater(lanes: Any, others: Any) -> tuple[Any, Emit]:
    """Return the greater in each lane, or the second if either is NaN."""
    return lanes_type, lambda _, b, x, y: b.select(b.fcmp_ordered(">", x, y), x, y)


def _emit_rotate(builder: Any, x: Any, steps: int) -> Any:
    rotation = ir.VectorType(INT32, LANES)([(i + steps) % LANES for i in range(LANES)])
    return builder.shuffle_vector(x, x, rotation)


@primitive
def unzip(lanes: Any) -> tuple[Any, Emit]:
    """Return the even lanes and the odd ones, each in the first half of a vector."""

    def emit(context: Any, builder: Any, x: Any) -> Any:
        orders = ([(2 * i + odd) % LANES for i in range(LANES)] for odd in (0, 1))
        halves = [builder.shuffle_vector(x, x, ir.VectorType(INT32, LANES)(o)) for o in orders]
        return context.make_tuple(builder, types.UniTuple(lanes_type, 2), halves)

    return types.UniTuple(lanes_type, 2), emit


@primitive
def add_lanes(lanes: Any) -> tuple[Any, Emit]:
    """Return the floating-point sum of the lanes, in no promised order."""

    def emit(context: Any, builder: Any, x: Any) -> Any:
        width = LANES
        while width > 1:
            width //= 2
            x = builder.fadd(x, _emit_rotate(builder, x, width))
        return builder.extract_element(x, INT32(0))

    return types.float64, emit


@primitive
def lowest_bits(magnitudes: Any) -> tuple[Any, Emit]:
    """Return the value of each lane's lowest set bit; at least half of it for a power of two."""

    def emit(context: Any, builder: Any, x: Any) -> Any:
        bits = builder.bitcast(x, BIT_PATTERNS)
        cleared = builder.and_(bits, builder.sub(bits, BIT_PATTERNS(1)))
        return builder.fsub(x, builder.bitcast(cleared, VECTOR))

    return lanes_type, emit
