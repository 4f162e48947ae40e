"""Rounds vectors to float32, where the scalar core's loops would take several times as long."""

from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba import types

from reprosum._core.formats import FLOAT32, NOT_A_NUMBER, special_bits
from reprosum._core.numba_internals import cgutils
from reprosum.cpu.runtime.primitives import (
    INT32,
    INT64,
    Context,
    Definition,
    NumbaType,
    byte_offset,
    primitive,
)
from reprosum.cpu.runtime.vectors import LANES, VECTOR, emit_broadcast, lanes_type

_SINGLES, _BITS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(INT32, LANES)
_HALVES = ir.VectorType(INT32, 2 * LANES)


@primitive
def write_and_compare(
    out: NumbaType, offset: NumbaType, bounds: NumbaType, differences: NumbaType
) -> Definition:
    """Store what the first bound rounds to, and collect the bits in which the second's differs."""

    def emit(
        context: Context, builder: IRBuilder, pointer: Value, at: Value, pair: Value, seen: Value
    ) -> Value:
        low, high = (
            builder.bitcast(builder.fptrunc(builder.extract_value(pair, i), _SINGLES), _BITS)
            for i in range(2)
        )
        builder.store(low, byte_offset(builder, pointer, at, _BITS), align=1)
        padded = builder.shuffle_vector(
            builder.xor(low, high), _BITS(0), _HALVES(list(range(2 * LANES)))
        )
        return builder.bitcast(builder.or_(builder.bitcast(seen, _HALVES), padded), VECTOR)

    return lanes_type, emit


@primitive
def differences(x: NumbaType, singles: NumbaType, offset: NumbaType) -> Definition:
    """Return x less each of LANES adjacent float32, computed in float32."""

    def emit(
        context: Context, builder: IRBuilder, value: Value, pointer: Value, at: Value
    ) -> Value:
        ours = emit_broadcast(builder, builder.fptrunc(value, ir.FloatType()))
        theirs = builder.load(byte_offset(builder, pointer, at, _SINGLES), align=1)
        return builder.fpext(builder.fsub(ours, theirs), VECTOR)

    return lanes_type, emit


@primitive
def any_bit_set(lanes: NumbaType) -> Definition:
    whole = ir.IntType(64 * LANES)
    return types.boolean, lambda _, b, x: b.icmp_unsigned("!=", b.bitcast(x, whole), whole(0))


@primitive
def write_sums(out: NumbaType, offset: NumbaType, sums: NumbaType, count: NumbaType) -> Definition:
    """Store up to that many exact sums of float32 terms. A zero is +0, and all NaNs are alike."""
    nan = _BITS(special_bits(NOT_A_NUMBER, FLOAT32))

    def emit(
        context: Context, builder: IRBuilder, pointer: Value, at: Value, x: Value, n: Value
    ) -> None:
        singles = builder.fadd(builder.fptrunc(x, _SINGLES), _SINGLES(0.0))
        is_nan = builder.fcmp_unordered("uno", singles, singles)
        bits = builder.select(is_nan, nan, builder.bitcast(singles, _BITS))
        with builder.if_else(builder.icmp_signed(">=", n, INT64(LANES))) as (whole, part):
            with whole:
                builder.store(bits, byte_offset(builder, pointer, at, _BITS), align=1)
            with part, cgutils.for_range(builder, n) as loop:
                place = builder.gep(byte_offset(builder, pointer, at, INT32), [loop.index])
                builder.store(builder.extract_element(bits, loop.index), place, align=1)

    return types.none, emit
