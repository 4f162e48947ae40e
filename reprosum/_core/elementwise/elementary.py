"""Elementary functions from IEEE basic operations and fma, with the same bits everywhere.

Each returns a normalised pair, within about 2**-58 of the truth. So its first part is within one
ulp in float64, and `make sweep` shows that exp, log, tanh and erf round correctly to float32.
"""

import math

from reprosum._core.elementwise import coefficients, pairs
from reprosum._core.elementwise.coefficients import LN2, LOG2_E
from reprosum._core.elementwise.pairs import Pair, add, divide, multiply, normalised, signed
from reprosum._core.formats import is_finite, power_of_two
from reprosum._core.machine import bits_float, float_bits, fma, portable
from reprosum._core.summation.estimate import two_sum

_expm1_over_r = pairs.series(coefficients.EXPM1)
_log_over_s = pairs.series(coefficients.LOG)
_erf_over_x = pairs.series(coefficients.ERF)
_scaled_erfc = pairs.series(coefficients.ERFC)

_ONE = 1.0, 0.0
_SQRT_HALF_BITS = float_bits(math.sqrt(0.5))
_LEAST_NORMAL, _ALL_INTEGERS = power_of_two(-1022), power_of_two(52)


@portable
def clamped(x: float, limit: float) -> float:
    """Limit x to [-limit, limit]. A NaN is kept."""
    return limit if x > limit else -limit if x < -limit else x


@portable
def _reduced_exp(x: Pair) -> tuple[int, Pair]:
    """Return (k, e) with exp(x) = 2**k * (1 + e), for |x| <= 1100."""
    k = pairs.nearest_integer(x[0] * LOG2_E[0])
    steps = pairs.as_float(k)
    r = two_sum(fma(-steps, LN2[0], x[0]), fma(-steps, LN2[1], x[1]))  # the first fma is exact
    return k, multiply(r, _expm1_over_r(r))


@portable
def exp_of_pair(x: Pair) -> Pair:
    high = clamped(x[0], 1100.0)
    k, e = _reduced_exp((high, x[1] if high == x[0] else 0.0))
    high, low = normalised(add(_ONE, e))
    first, second = power_of_two(k >> 1), power_of_two(k - (k >> 1))  # one alone could overflow
    return high * first * second, low * first * second


@portable
def exp(x: float) -> Pair:
    return exp_of_pair((x, 0.0))


@portable
def _moderate_expm1(x: float) -> Pair:
    k, e = _reduced_exp((x, 0.0))
    scale = power_of_two(k)
    return normalised(add(two_sum(scale, -1.0), (scale * e[0], scale * e[1])))


@portable
def expm1(x: float) -> Pair:
    large, moderate = exp(x), _moderate_expm1(clamped(x, 64.0))
    return large if x > 64 else (x, 0.0) if x == 0 else moderate


@portable
def tanh(x: float) -> Pair:
    e = _moderate_expm1(2 * abs(clamped(x, 20.0)))
    return signed(normalised(divide(e, add((2.0, 0.0), e))), float_bits(x) < 0)


@portable
def log(x: float) -> Pair:
    """Return the natural logarithm.

    With x = 2**k * m and m near 1, log(m) = 2 atanh((m - 1) / (m + 1)).
    """
    is_subnormal = x < _LEAST_NORMAL
    bits = float_bits(x * _ALL_INTEGERS if is_subnormal else x)
    k = (bits - _SQRT_HALF_BITS) >> 52
    m = bits_float(bits - (k << 52))
    s = divide((m - 1, 0.0), two_sum(m, 1.0))
    steps = pairs.as_float(k) - (52.0 if is_subnormal else 0.0)
    total = normalised(add(multiply((steps, 0.0), LN2), multiply(s, _log_over_s(multiply(s, s)))))
    special = -math.inf if x == 0 else x if x > 0 else math.nan
    return total if (x > 0) & is_finite(x) else (special, 0.0)


@portable
def log_of_pair(x: Pair) -> Pair:
    """Return the logarithm of a normalised pair."""
    of_high, ratio = log(x[0]), divide((x[1], 0.0), (x[0], 0.0))
    total = add(of_high, (ratio[0], fma(-0.5 * ratio[0], ratio[0], ratio[1])))
    return normalised(total) if is_finite(of_high[0]) else of_high


@portable
def log1p(x: float) -> Pair:
    total = log_of_pair(two_sum(1.0, x))
    return (x, 0.0) if x == 0 else total


@portable
def _is_integer(size: float) -> bool:
    return (size >= _ALL_INTEGERS) | ((size + _ALL_INTEGERS) - _ALL_INTEGERS == size)


@portable
def power(x: float, y: float) -> Pair:
    """Return x**y, with the special values of C's pow."""
    is_whole = _is_integer(abs(y))
    is_odd = is_whole & (not _is_integer(abs(y) / 2))
    size = exp_of_pair(multiply(log(abs(x)), (y, 0.0)))
    size = _ONE if (y == 0) | (x == 1) | ((x == -1) & is_whole) else size
    has_no_root = (x < 0) & is_finite(x) & (not is_whole)
    return (math.nan, 0.0) if has_no_root else signed(size, is_odd & (float_bits(x) < 0))


@portable
def _erfc_from_one(x: float) -> Pair:
    """Return erfc(x), for x from 1 to 28."""
    square = multiply((x, 0.0), (-x, 0.0))
    return multiply(exp_of_pair(square), _scaled_erfc(divide((x - 1, 0.0), two_sum(x, 2.0))))


@portable
def _erf_to_one(x: float) -> Pair:
    return multiply((x, 0.0), _erf_over_x(multiply((x, 0.0), (x, 0.0))))


@portable
def erf(x: float) -> Pair:
    size = abs(clamped(x, 6.0))
    near, far = _erf_to_one(size), add(_ONE, signed(_erfc_from_one(size), True))
    return signed(normalised(near if size < 1 else far), float_bits(x) < 0)


@portable
def erfc(x: float) -> Pair:
    size = abs(clamped(x, 28.0))
    near, far = add(_ONE, signed(_erf_to_one(size), True)), _erfc_from_one(size)
    tail = near if size < 1 else far
    return normalised(add((2.0, 0.0), signed(tail, True)) if x < 0 else tail)
