"""sin, cos and atan2, as pairs. For |x| from MODERATE up, sin and cos do not vectorise."""

import math

from llvmlite.ir import IRBuilder, Value
from numba import types

from reprosum._core.elementwise import coefficients, pairs
from reprosum._core.elementwise.coefficients import HALF_PI, TWO_OVER_PI
from reprosum._core.elementwise.pairs import Pair, add, multiply, normalised, signed
from reprosum._core.formats import decompose, is_finite, power_of_two
from reprosum._core.machine import define, float_bits, fma, portable
from reprosum._core.summation.estimate import two_sum

MODERATE = power_of_two(30)

_sin_over_r = pairs.series(coefficients.SIN)
_cos = pairs.series(coefficients.COS)
_atan_over_t = pairs.series(coefficients.ATAN)
_DIGIT_BITS, _DIGIT = 24, (1 << 24) - 1
_ONE_DIGIT_DOWN = power_of_two(-24)
# No float64 is within 2**-62 of a multiple of pi / 2, so this many digits leave 80 good bits.
_FRACTION_DIGITS = 7


def _digit(at: int) -> int:
    """Return the digit of 2 / pi that is worth 2**(-24 * at)."""
    return TWO_OVER_PI[at - 1] if at > 0 else 0


def _emit_digit(builder: IRBuilder, at: Value) -> Value:
    """Emit _digit as a chain of choices, which needs no table in a device's memory."""
    found = at.type(0)
    for place, digit in enumerate(TWO_OVER_PI, 1):
        found = builder.select(builder.icmp_signed("==", at, at.type(place)), at.type(digit), found)
    return found


define(_digit, types.int64(types.int64), _emit_digit)


@portable
def _reduce_moderate(x: float) -> tuple[int, Pair]:
    """Return (k, r) with x = k * pi / 2 + r."""
    k = pairs.nearest_integer(x * (1 / HALF_PI[0]))
    steps = -pairs.as_float(k)
    rest = multiply((steps, 0.0), (HALF_PI[1], HALF_PI[2]))
    high, low = add((fma(steps, HALF_PI[0], x), 0.0), rest)  # the fma is exact
    return k, two_sum(high, low)


@portable
def _shifted_in(fraction: Pair, digit: int) -> Pair:
    high, low = add((float(digit), 0.0), fraction)
    return high * _ONE_DIGIT_DOWN, low * _ONE_DIGIT_DOWN


@portable
def _reduce_large(size: float) -> tuple[int, Pair]:
    """Multiply by the digits of 2 / pi that reach the last two bits of k (Payne and Hanek)."""
    significand, exponent = decompose(size)
    place, shift = divmod(exponent, _DIGIT_BITS)
    carried, fraction, complement = 0, (0.0, 0.0), (0.0, 0.0)
    for column in range(_FRACTION_DIGITS + 1, -1, -1):
        for i in range(4):
            down = _DIGIT_BITS * i - shift
            own = (significand << -down if down < 0 else significand >> min(down, 63)) & _DIGIT
            carried += own * _digit(place + i + column)
        if column:
            fraction = _shifted_in(fraction, carried & _DIGIT)
            complement = _shifted_in(complement, ~carried & _DIGIT)
            carried >>= _DIGIT_BITS
    is_past_half = fraction[0] > 0.5
    nearest = signed(complement if is_past_half else fraction, is_past_half)
    return carried + is_past_half, normalised(multiply(nearest, (HALF_PI[0], HALF_PI[1])))


@portable
def sine_of(quarter_turns: int, r: Pair) -> Pair:
    """Return sin(quarter_turns * pi / 2 + r), for |r| at most about pi / 4."""
    square = multiply(r, r)
    sine, cosine = multiply(r, _sin_over_r(square)), _cos(square)
    return signed(normalised(cosine if quarter_turns & 1 else sine), quarter_turns & 2 != 0)


@portable
def moderate_sin(x: float) -> Pair:
    k, r = _reduce_moderate(abs(x))
    return signed(sine_of(k, r), float_bits(x) < 0)


@portable
def moderate_cos(x: float) -> Pair:
    k, r = _reduce_moderate(abs(x))
    return sine_of(k + 1, r)


@portable
def large_sin(x: float) -> Pair:
    k, r = _reduce_large(abs(x))
    return signed(sine_of(k, r), x < 0) if is_finite(x) else (math.nan, 0.0)


@portable
def large_cos(x: float) -> Pair:
    k, r = _reduce_large(abs(x))
    return sine_of(k + 1, r) if is_finite(x) else (math.nan, 0.0)


@portable
def _less_than_turns(quarters: float, angle: Pair) -> Pair:
    return add((quarters * HALF_PI[0], quarters * HALF_PI[1]), signed(angle, True))


@portable
def atan2(y: float, x: float) -> Pair:
    """Find the angle in the first octant, from its nearer edge, and reflect it."""
    is_steep = abs(y) > abs(x)
    rise, run = (abs(x), abs(y)) if is_steep else (abs(y), abs(x))
    t = pairs.divide((rise, 0.0), (run, 0.0)) if is_finite(run) else (0.0, 0.0)
    t = (1.0 if rise else 0.0, 0.0) if rise == run else t
    is_high = t[0] > 0.5
    t = pairs.divide(add((1.0, 0.0), signed(t, True)), add((1.0, 0.0), t)) if is_high else t
    angle = multiply(t, _atan_over_t(multiply(t, t)))
    angle = _less_than_turns(0.5, angle) if is_high else angle
    angle = _less_than_turns(1.0, angle) if is_steep else angle
    angle = _less_than_turns(2.0, angle) if float_bits(x) < 0 else angle
    return signed(normalised(angle), float_bits(y) < 0) if (x == x) & (y == y) else (math.nan, 0.0)


@portable
def sine_of_turns(steps: float, count: float, quarters: float) -> Pair:
    """Return sin(2 pi steps / count + quarters * pi / 2). It is exact at each quarter of a turn."""
    whole = pairs.nearest_integer(4 * steps / count)
    rest = pairs.divide((fma(-pairs.as_float(whole), count, 4 * steps), 0.0), (count, 0.0))
    turned = whole + pairs.nearest_integer(quarters)
    high, low = sine_of(turned, multiply(rest, (HALF_PI[0], HALF_PI[1])))
    return high + 0.0, low


@portable
def sine_of_half_turns(x: float, quarters: float) -> Pair:
    """Return sin(pi x + quarters * pi / 2), for any finite x."""
    return sine_of_turns(x - 2 * pairs.whole_part(x / 2), 2.0, quarters)
