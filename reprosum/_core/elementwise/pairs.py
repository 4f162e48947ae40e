"""Numbers held as the unevaluated sum of two float64, and polynomials of them.

Nothing here branches, so all of it vectorises.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite.ir import IRBuilder, Value
from numba import types

from reprosum._core.machine import bits_float, define, emit_llvm, float_bits, fma, portable
from reprosum._core.summation.estimate import two_sum

Pair = tuple[float, float]

# Adding this rounds a number below 2**51 to an integer, which the sum's last bits then hold.
_SHIFTER = 1.5 * 2.0**52
_SHIFTER_BITS = float_bits(_SHIFTER)


@portable
def nearest_integer(x: float) -> int:
    return float_bits(x + _SHIFTER) - _SHIFTER_BITS


@portable
def as_float(n: int) -> float:
    """Convert an integer below 2**51, for which AVX2 has no instruction."""
    return bits_float(n + _SHIFTER_BITS) - _SHIFTER


@portable
def whole_part(x: float) -> float:
    """Round towards zero."""
    near = (abs(x) + 2.0**52) - 2.0**52
    size = abs(x) if abs(x) >= 2.0**52 else near - 1 if near > abs(x) else near
    return -size if x < 0 else size


@portable
def normalised(x: Pair) -> Pair:
    """Return the sum rounded, and its error. The first part is the larger, or zero."""
    total = x[0] + x[1]
    return total, x[1] - (total - x[0])


@portable
def add(x: Pair, y: Pair) -> Pair:
    total, error = two_sum(x[0], y[0])
    return total, error + (x[1] + y[1])


@portable
def multiply(x: Pair, y: Pair) -> Pair:
    product = x[0] * y[0]
    return product, fma(x[1], y[0], fma(x[0], y[1], fma(x[0], y[0], -product)))


@portable
def divide(x: Pair, y: Pair) -> Pair:
    quotient = x[0] / y[0]
    return quotient, fma(-quotient, y[1], fma(-quotient, y[0], x[0]) + x[1]) / y[0]


@portable
def root(x: Pair) -> Pair:
    """Return the square root of a normalised pair."""
    high = math.sqrt(x[0])
    return high, (fma(-high, high, x[0]) + x[1]) / (2 * high) if high > 0 else 0.0


@portable
def signed(x: Pair, is_negative: bool) -> Pair:
    return (-x[0], -x[1]) if is_negative else x


def _float_series(coefficients: Sequence[float]) -> Callable[[float], float]:
    """Return Horner's rule, unrolled."""

    def horner(z: Any, fused: Any = fma, constant: Any = float) -> Any:
        total = constant(coefficients[-1])
        for coefficient in reversed(coefficients[:-1]):
            total = fused(total, z, constant(coefficient))
        return total

    def emit(builder: IRBuilder, z: Value) -> Value:
        return horner(z, lambda *values: emit_llvm("fma")(builder, *values), z.type)

    define(horner, types.float64(types.float64), emit)
    return horner


def series(coefficients: Sequence[Any]) -> Callable[[Pair], Pair]:
    """Return a polynomial, which is summed in pairs as far as its coefficients are pairs."""
    first = coefficients[0]
    if len(first) == 1:
        in_floats = _float_series([each[0] for each in coefficients])
        return portable(lambda z: (in_floats(z[0]), 0.0))
    rest = series(coefficients[1:])
    return portable(lambda z: add(first, multiply(rest(z), z)))
