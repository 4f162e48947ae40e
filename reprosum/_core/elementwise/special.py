"""Formulas for the less common elementary functions, and for the parts of complex ones."""

import math

from reprosum._core.elementwise import circular, elementary, pairs
from reprosum._core.elementwise.coefficients import HALF_PI, LN2, LOG2_E
from reprosum._core.elementwise.elementary import clamped, exp_of_pair, log_of_pair
from reprosum._core.elementwise.formula import formula
from reprosum._core.elementwise.pairs import Pair, add, multiply, normalised
from reprosum._core.formats import is_finite, power_of_two
from reprosum._core.machine import float_bits, fma, portable
from reprosum._core.summation.estimate import two_sum

# Beyond these, a square is lost beside 1, or 1 beside a square.
_SMALL, _LARGE = power_of_two(-32), power_of_two(32)
_MIDDLE, _SHIFT = power_of_two(400), 600
# Enough for any argument whose result is finite.
_BESSEL_TERMS = 600


@portable
def _squares(x: float, y: float) -> tuple[Pair, int]:
    """Return (s, k) with x**2 + y**2 = s * 4**k."""
    size = abs(x) + abs(y)
    k = _SHIFT if size > _MIDDLE else -_SHIFT if size < 1 / _MIDDLE else 0
    a, b = (x * power_of_two(-k), 0.0), (y * power_of_two(-k), 0.0)
    return normalised(add(multiply(a, a), multiply(b, b))), k


@formula
def hypot(x: float, y: float) -> Pair:
    """Return sqrt(x**2 + y**2).

    Of float32 or less it is correctly rounded, as the low part has the exact error's sign.
    """
    squares, k = _squares(x, y)
    high, low = normalised(pairs.root(squares))
    is_infinite = (abs(x) == math.inf) | (abs(y) == math.inf)
    return (math.inf, 0.0) if is_infinite else (high * power_of_two(k), low * power_of_two(k))


@formula
def log_hypot(x: float, y: float) -> float:
    squares, k = _squares(x, y)
    twice = log_of_pair(squares)
    whole = add(twice, multiply((pairs.as_float(2 * k), 0.0), LN2))
    is_infinite = (abs(x) == math.inf) | (abs(y) == math.inf)
    finite = (whole[0] + whole[1]) / 2
    return math.inf if is_infinite else finite if is_finite(twice[0]) else twice[0]


@formula
def real_quotient(a: float, b: float, c: float, d: float) -> float:
    """Return the real part of (a + bi) / (c + di), by Smith's method."""
    if abs(c) < abs(d):
        a, b, c, d = b, a, d, c
    ratio = d / c
    return a / abs(c) if (c == 0) & (d == 0) else fma(b, ratio, a) / fma(d, ratio, c)


@formula
def sinc(x: float) -> Pair:
    angle = multiply((x, 0.0), (2 * HALF_PI[0], 2 * HALF_PI[1]))
    ratio = normalised(pairs.divide(circular.sine_of_half_turns(x, 0.0), angle))
    return (1.0, 0.0) if abs(x) < _SMALL else (x - x, 0.0) if abs(x) > _MIDDLE else ratio


@portable
def _log_of_sum(size: float, sign: float) -> Pair:
    """Return log(size + sqrt(size**2 + sign))."""
    square = normalised(add(multiply((size, 0.0), (size, 0.0)), (sign, 0.0)))
    near = normalised(add((size, 0.0), pairs.root(square)))
    logarithm = log_of_pair((size, 0.0) if size > _LARGE else near)
    return normalised(add(logarithm, LN2)) if (size > _LARGE) & is_finite(size) else logarithm


@formula
def asinh(x: float) -> Pair:
    size = _log_of_sum(abs(x), 1.0)
    return (x, 0.0) if abs(x) < _SMALL else pairs.signed(size, float_bits(x) < 0)


@formula
def acosh(x: float) -> Pair:
    size = _log_of_sum(x, -1.0)
    return size if x >= 1 else (math.nan, 0.0)


@formula
def ldexp(x: float, y: float) -> float:
    """Return x * 2**y. For a whole y, only the last step can round, unless the result is zero."""
    limited = clamped(y, 3000.0) if is_finite(y) else y
    whole = pairs.whole_part(limited) if is_finite(y) else 0.0
    rest = exp_of_pair(multiply((limited - whole, 0.0), LN2))[0]
    steps = pairs.nearest_integer(whole)
    last = min(max(steps, -1000), 1000)
    middle = min(max(steps - last, -1000), 1000)
    return (
        x * rest * power_of_two(steps - last - middle) * power_of_two(middle) * power_of_two(last)
    )


@formula
def logaddexp2(x: float, y: float) -> float:
    share = exp_of_pair(multiply((-abs(x - y), 0.0), LN2))[0]
    total = fma(elementary.log1p(share)[0], LOG2_E[0], x if x > y else y)
    return x if (x == y) & (not is_finite(x)) else total


@formula
def entropy(x: float) -> float:
    return 0.0 if x == 0 else -math.inf if x < 0 else -x * elementary.log(x)[0]


@formula
def xlog1py(x: float, y: float) -> float:
    return 0.0 if (x == 0) & (y == y) else x * elementary.log1p(y)[0]


@formula
def bessel_series(quarter_square: float) -> float:
    """Return I0(x) from x**2 / 4, for Kaiser's window."""
    term, total, lost = 1.0, 1.0, 0.0
    for k in range(1, _BESSEL_TERMS):
        term *= quarter_square / (k * k)
        if not term > total * _SMALL * _SMALL:
            break
        total, error = two_sum(total, term)
        lost += error
    return total + lost
