"""The gamma function's logarithm and derivatives, and the slopes of draws that follow from them."""

import math

from reprosum._core.elementwise import coefficients, pairs
from reprosum._core.elementwise.circular import sine_of_half_turns
from reprosum._core.elementwise.coefficients import BERNOULLI, HALF_PI, LN2, LOG_PI
from reprosum._core.elementwise.elementary import exp_of_pair, log, log_of_pair
from reprosum._core.elementwise.formula import formula
from reprosum._core.elementwise.pairs import Pair, add, divide, multiply, normalised, signed
from reprosum._core.formats import is_finite, power_of_two
from reprosum._core.machine import portable
from reprosum._core.summation.estimate import two_sum

_ONE, _PI = (1.0, 0.0), (2 * HALF_PI[0], 2 * HALF_PI[1])
_NUMBERED = [(2 * k, number) for k, number in enumerate(BERNOULLI, 1)]
_near_two = pairs.series(coefficients.LOG_GAMMA)
_stirling = pairs.series([(number / (n * (n - 1)),) for n, number in _NUMBERED])
_digamma_tail = pairs.series([(number / n,) for n, number in _NUMBERED])
_ZETA_TAIL = tuple(number / math.factorial(n) for n, number in _NUMBERED)
# Asymptotic series start from here.
_FAR = 12
_NEGLIGIBLE = power_of_two(-60)
# These bound the series and continued fractions, which take about the root of the shape in steps.
_MOST_SHAPE, _MOST_STEPS, _LEAST_STEPS = 1e6, 10_000, 100


@portable
def _size(x: Pair) -> Pair:
    return signed(x, x[0] < 0)


@portable
def _small_log_gamma(x: float) -> Pair:
    """Return lgamma(x) for x from -0.5 to _FAR, by stepping to the interval around 2."""
    whole = pairs.as_float(pairs.nearest_integer(x))
    t, product = x - whole, _ONE
    for k in range(_FAR):
        is_passed = k >= whole if k < 2 else k < whole
        product = multiply(product, two_sum(t, float(k)) if is_passed else _ONE)
    steps = log_of_pair(_size(normalised(product)))
    return add(multiply((t, 0.0), _near_two((t, 0.0))), signed(steps, whole < 2))


@portable
def _large_log_gamma(x: float) -> Pair:
    twice = add(add(LOG_PI, LN2), (-1.0, 0.0))
    rest = add((twice[0] / 2, twice[1] / 2), (_stirling((1 / (x * x), 0.0))[0] / x, 0.0))
    return add(multiply(two_sum(x, -0.5), add(log(x), (-1.0, 0.0))), rest)


@formula
def lgamma(x: float) -> Pair:
    size = -x if x < -0.5 else x
    total = _small_log_gamma(size) if size < _FAR else _large_log_gamma(size)
    if x < -0.5:
        below = normalised(multiply((x, 0.0), sine_of_half_turns(x, 0.0)))
        total = add(LOG_PI, signed(add(log_of_pair(_size(below)), total), True))
    high, low = two_sum(total[0], total[1])
    return (high + 0.0, low) if is_finite(high) else (math.inf if x == x else x, 0.0)


@portable
def _digamma(x: float) -> Pair:
    """Return digamma(x), for x above -1 and not so small that its reciprocal overflows."""
    far = two_sum(x, float(_FAR))
    square = 1 / (far[0] * far[0])
    lost = add(divide((0.5, 0.0), far), (square * _digamma_tail((square, 0.0))[0], 0.0))
    for k in range(_FAR):
        lost = add(lost, divide(_ONE, two_sum(x, float(k))))
    return add(log_of_pair(far), signed(lost, True))


@formula
def digamma(x: float) -> Pair:
    total = _digamma(-x if x < -0.5 else x)
    if x < -0.5:
        cotangent = divide(sine_of_half_turns(x, 1.0), sine_of_half_turns(x, 0.0))
        total = add(total, signed(add(divide(_ONE, (x, 0.0)), multiply(_PI, cotangent)), True))
    if abs(x) < _NEGLIGIBLE:
        return -1 / x, 0.0
    return (x, 0.0) if x == math.inf else two_sum(total[0], total[1])


@formula
def zeta(s: float, q: float, factor: float) -> Pair:
    """Return Hurwitz's function times a factor, for s > 1 and q > 0, after Euler and Maclaurin."""
    total, term, base = (0.0, 0.0), _ONE, _ONE
    for k in range(_FAR + 1):
        base = two_sum(q, float(k))
        term = exp_of_pair(multiply(log_of_pair(base), (-s, 0.0)))
        total = add(total, term)
    if term[0] > 0:
        rising, tail = s / base[0], -0.5
        for k in range(len(_ZETA_TAIL)):
            tail += _ZETA_TAIL[k] * rising
            rising *= (s + (2 * k + 1)) / base[0] * ((s + (2 * k + 2)) / base[0])
        total = add(total, multiply(term, (tail, 0.0)))
    rest = two_sum(s, -1.0)
    integral = exp_of_pair(multiply(log_of_pair(base), signed(rest, True)))
    total = multiply(add(total, divide(integral, rest)), (factor, 0.0))
    return normalised(total) if is_finite(total[0]) else (total[0], 0.0)


@portable
def _steps(shape: float) -> int:
    return _LEAST_STEPS + int(math.sqrt(shape) if shape < _MOST_STEPS**2 else _MOST_STEPS)


@formula
def gamma_slope(shape: float, x: float) -> float:
    """Return the derivative in the shape of the quantile that is x."""
    if not (x > 0 and shape > 0):
        return 0.0 if x == 0 else math.nan
    if shape > _MOST_SHAPE:
        ratio = x / shape
        return (1.0 if ratio == 1 else ratio * log(ratio)[0] / (ratio - 1)) + 1 / (6 * shape)
    high, low = add(log(x), signed(_digamma(shape + 1), True))
    if x < shape + 1:  # the lower tail's series
        term, weight, total = 1.0, high + low, high + low
        for n in range(1, _MOST_STEPS):
            term, weight = term * x / (shape + n), weight - 1 / (shape + n)
            total += term * weight
            if term < _NEGLIGIBLE:
                break
        return -x / shape * total
    value, slope = x, 0.0  # the upper tail's continued fraction, from its far end
    for n in range(_steps(shape), 0, -1):
        part = n * (n - shape) / value
        value, slope = (x - shape) + (2 * n - 1) - part, (n + part * slope) / value - 1
    return x / value * ((high + low) + 1 / shape - slope / value)


@formula
def dirichlet_slope(x: float, shape: float, total: float) -> float:
    """Return the derivative in the first shape of a beta quantile, over 1 - x."""
    if not (0 < x < 1 and 0 < shape < total):
        return 0.0 if x == 0 or x == 1 or shape == total else math.nan
    is_lower = x < (shape + 1) / (total + 2)
    p, q, z = (shape, total - shape, x) if is_lower else (total - shape, shape, 1 - x)
    dp, dq, value, slope = (1.0, 0.0, 1.0, 0.0) if is_lower else (0.0, 1.0, 1.0, 0.0)
    for n in range(2 * _steps(min(p, q)), 0, -1):  # the nearer tail's continued fraction
        m, below = n >> 1, (p + (n - 1)) * (p + n)
        above = -(p + m) * (total + m) if n & 1 else m * (q - m)
        rise = -(dp * (total + m) + (p + m)) if n & 1 else m * dq
        part = above * z / below
        change = (rise * z - part * dp * (2 * p + (2 * n - 1))) / below
        value, slope = 1 + part / value, (change - part * slope / value) / value
    high, low = add(add(log(x), _digamma(total + 1)), signed(_digamma(shape + 1), True))
    weight = (high + low) - 1 / total + dq / shape
    return (dq - dp) * x / (p * value) * (weight - slope / value)
