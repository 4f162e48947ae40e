"""How an array's elements are stored, and the instructions that widen them to float64."""

import enum
from typing import NamedTuple

from llvmlite import ir
from llvmlite.ir import IRBuilder, Value

from reprosum._core.formats import BFLOAT16, FLOAT16, Format
from reprosum._core.machine import shaped


class NanRule(enum.IntEnum):
    KEEP = 0
    SKIP = 1  # read NaN as 0
    COUNT = 2  # read NaN as 0, and all else as 1


class Encoding(NamedTuple):
    """An element type. Kernels are compiled for the encodings they meet."""

    kind: str  # "f" for floats, "i" and "u" for integers, "b" for bool
    bits: int
    precision: int  # significant bits, at most 53
    swapped: bool = False  # in the other byte order
    nan: NanRule = NanRule.KEEP
    partner: int = 0  # -1 or 1: that neighbour, a complex number's other part, counts for `nan`

    @property
    def format(self) -> Format:
        return Format(self.bits, self.precision)


def _emit_widen_half(builder: IRBuilder, raw: Value) -> Value:
    """Return the float32 of float16 bits. Uses no half instructions: not every CPU has them."""
    word, single = shaped(ir.IntType(32), raw), shaped(ir.FloatType(), raw)
    extended = builder.zext(raw, word)
    magnitude = builder.shl(builder.and_(extended, word(0x7FFF)), word(13))
    sign = builder.shl(builder.and_(extended, word(0x8000)), word(16))
    finite = builder.fmul(builder.bitcast(magnitude, single), single(2.0**112))
    is_special = builder.icmp_signed(">=", magnitude, word(0x7C00 << 13))
    high_bits = builder.or_(sign, builder.select(is_special, word(0x7F800000), word(0)))
    return builder.bitcast(builder.or_(builder.bitcast(finite, word), high_bits), single)


def emit_widen(builder: IRBuilder, raw: Value, encoding: Encoding) -> Value:
    """Return the float64 of an element's bits, or of a vector of them.

    A 64-bit integer that float64 may not hold becomes NaN, which no estimate settles.
    """
    double, single = shaped(ir.DoubleType(), raw), shaped(ir.FloatType(), raw)
    if encoding.kind == "b":
        return builder.uitofp(builder.icmp_unsigned("!=", raw, raw.type(0)), double)
    if encoding.kind != "f":
        value = (builder.sitofp if encoding.kind == "i" else builder.uitofp)(raw, double)
        if encoding.bits < 64:
            return value
        held = builder.and_(
            builder.fcmp_ordered("<", value, double(2.0**53)),
            builder.fcmp_ordered(">", value, double(-(2.0**53))),
        )
        return builder.select(held, value, double(float("nan")))
    if encoding.bits == 64:
        return builder.bitcast(raw, double)
    if encoding.format == FLOAT16:
        return builder.fpext(_emit_widen_half(builder, raw), double)
    if encoding.format == BFLOAT16:
        word = shaped(ir.IntType(32), raw)
        raw = builder.shl(builder.zext(raw, word), word(16))
    return builder.fpext(builder.bitcast(raw, single), double)
