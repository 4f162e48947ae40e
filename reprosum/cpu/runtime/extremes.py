"""Trackers of the greatest and least exponents that pass through a loop.

They work on the upper 32 bits of each lane, which hold the exponent: unlike the floating-point
instructions that keeps NaN, and unlike the 64-bit ones every CPU has it. The lower halves are
tracked on their own, so a tracker is a bound and not a value that it met.
"""

from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba import types

from reprosum.cpu.runtime.primitives import (
    INT32,
    INT64,
    Context,
    Definition,
    NumbaType,
    call_llvm,
    primitive,
)
from reprosum.cpu.runtime.vectors import BIT_PATTERNS, LANES, VECTOR, lanes_type

_HALVES = ir.VectorType(INT32, 2 * LANES)
_SINGLES = ir.VectorType(ir.FloatType(), LANES)


def _emit_extreme(builder: IRBuilder, name: str, a: Value, b: Value) -> Value:
    halves = [builder.bitcast(x, _HALVES) for x in (a, b)]
    extreme = call_llvm(builder, f"llvm.{name}.v{2 * LANES}i32", _HALVES, *halves)
    return builder.bitcast(extreme, VECTOR)


def _emit_field(builder: IRBuilder, name: str, x: Value) -> Value:
    fields = builder.lshr(builder.bitcast(x, BIT_PATTERNS), BIT_PATTERNS(52))
    fields = builder.trunc(fields, ir.VectorType(INT32, LANES))
    field = call_llvm(builder, f"llvm.vector.reduce.{name}.v{LANES}i32", INT32, fields)
    return builder.zext(field, INT64)


@primitive
def track_largest(largest: NumbaType, magnitudes: NumbaType) -> Definition:
    """Update a tracker that started as zeros."""
    return lanes_type, lambda context, builder, a, b: _emit_extreme(builder, "umax", a, b)


@primitive
def track_smallest(smallest: NumbaType, magnitudes: NumbaType) -> Definition:
    """Update a tracker that started as infinities. Zeros wrap round, and so are left out."""

    def emit(context: Context, builder: IRBuilder, a: Value, b: Value) -> Value:
        below = builder.sub(builder.bitcast(b, BIT_PATTERNS), BIT_PATTERNS(1))
        return _emit_extreme(builder, "umin", a, below)

    return lanes_type, emit


@primitive
def top_field(largest: NumbaType) -> Definition:
    """Return the greatest exponent field tracked."""
    return types.int64, lambda context, builder, x: _emit_field(builder, "umax", x)


@primitive
def bottom_field(smallest: NumbaType) -> Definition:
    """Return the least exponent field of the non-zero values tracked, or one less."""
    return types.int64, lambda context, builder, x: _emit_field(builder, "umin", x)


@primitive
def track_singles(
    largest: NumbaType, smallest: NumbaType, lanes: NumbaType, others: NumbaType
) -> Definition:
    """Track two vectors of values that a float32 holds, in half the instructions.

    The trackers start with no bits set and with all, and are read by fields_of_singles.
    """
    pair = types.UniTuple(lanes_type, 2)

    def emit(
        context: Context, builder: IRBuilder, top: Value, bottom: Value, *vectors: Value
    ) -> Value:
        singles = [builder.fptrunc(x, _SINGLES) for x in vectors]
        both = builder.shuffle_vector(*singles, _HALVES(list(range(2 * LANES))))
        sizes = builder.and_(builder.bitcast(both, _HALVES), _HALVES(0x7FFFFFFF))
        top = _emit_extreme(builder, "umax", top, sizes)
        bottom = _emit_extreme(builder, "umin", bottom, builder.sub(sizes, _HALVES(1)))
        return context.make_tuple(builder, pair, [top, bottom])

    return pair, emit


@primitive
def fields_of_singles(largest: NumbaType, smallest: NumbaType) -> Definition:
    """Do as top_field and bottom_field. A subnormal counts as half the least normal float32."""
    pair = types.UniTuple(types.int64, 2)

    def emit(context: Context, builder: IRBuilder, *trackers: Value) -> Value:
        fields = []
        for name, tracker in zip(("umax", "umin"), trackers, strict=True):
            halves = builder.bitcast(tracker, _HALVES)
            bits = call_llvm(builder, f"llvm.vector.reduce.{name}.v{2 * LANES}i32", INT32, halves)
            field = builder.zext(builder.lshr(bits, INT32(23)), INT64)
            is_finite = builder.icmp_unsigned("<", field, INT64(255))
            rebiased = builder.add(field, INT64(1023 - 127))
            fields.append(builder.select(is_finite, rebiased, INT64(2047)))
        return context.make_tuple(builder, pair, fields)

    return pair, emit
