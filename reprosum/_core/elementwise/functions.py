"""Formulas for the elementary functions, and for those that follow from them."""

import math

from reprosum._core.elementwise import circular, elementary, pairs
from reprosum._core.elementwise.coefficients import LN2, LOG2_E, LOG10_E
from reprosum._core.elementwise.formula import Formula, formula
from reprosum._core.elementwise.pairs import Pair
from reprosum._core.formats import is_finite
from reprosum._core.machine import float_bits, portable

exp, expm1 = Formula(elementary.exp), Formula(elementary.expm1)
log, log1p = Formula(elementary.log), Formula(elementary.log1p)
erf, erfc = Formula(elementary.erf), Formula(elementary.erfc)
tanh, power = Formula(elementary.tanh), Formula(elementary.power)
atan2, sine_of_turns = Formula(circular.atan2), Formula(circular.sine_of_turns)
sin = Formula(circular.moderate_sin, circular.MODERATE, circular.large_sin)
cos = Formula(circular.moderate_cos, circular.MODERATE, circular.large_cos)

_HALF_ROOT_PI = math.sqrt(math.pi) / 2


@formula
def exp2(x: float) -> Pair:
    return elementary.exp_of_pair(pairs.multiply((x, 0.0), LN2))


@portable
def _scaled_log(x: float, factor: Pair) -> Pair:
    natural = elementary.log(x)
    return pairs.normalised(pairs.multiply(natural, factor)) if is_finite(natural[0]) else natural


@formula
def log2(x: float) -> Pair:
    return _scaled_log(x, LOG2_E)


@formula
def log10(x: float) -> Pair:
    return _scaled_log(x, LOG10_E)


@formula
def hyperbolic(x: float, sign: float) -> float:
    """Return sinh for a sign of -1, and cosh for 1."""
    half = elementary.exp_of_pair(pairs.add((abs(x), 0.0), pairs.signed(LN2, True)))
    whole = pairs.add(half, pairs.divide((sign / 4, 0.0), half))
    size = whole[0] + whole[1] if abs(x) < 40 else half[0] if is_finite(x) else abs(x)
    if (sign < 0) & (abs(x) < 1):
        grown = elementary.expm1(abs(x))[0]
        size = (grown + grown / (grown + 1)) / 2
    return -size if (sign < 0) & (float_bits(x) < 0) else size


@formula
def logaddexp(x: float, y: float) -> float:
    larger = x if x > y else y
    return (
        x
        if (x == y) & (not is_finite(x))
        else larger + elementary.log1p(elementary.exp(-abs(x - y))[0])[0]
    )


@formula
def xlogy(x: float, y: float) -> float:
    return 0.0 if (x == 0) & (y == y) else x * elementary.log(y)[0]


@formula
def logit(x: float) -> float:
    return elementary.log(x / (1 - x))[0]


@portable
def first_erfinv(size: float) -> float:
    """Guess erfinv by Winitzki's approximation, which is within 0.2% but for small sizes."""
    logarithm = elementary.log1p(-size)[0] + elementary.log1p(size)[0]
    shift = 2 / (math.pi * 0.147) + logarithm / 2
    return math.sqrt(math.sqrt(shift * shift - logarithm / 0.147) - shift) if size > 0.01 else size


@portable
def next_erfinv(x: float, size: float) -> float:
    """Improve a guess at erfinv(size) by a step of Halley's method, which cubes the error."""
    near, far = elementary.erf(x), elementary.erfc(x)
    excess = (near[0] - size) + near[1] if size < 0.5 else ((1 - size) - far[0]) - far[1]
    step = excess * _HALF_ROOT_PI * elementary.exp(x * x)[0]
    return x - step / (1 + x * step)


@formula
def erfinv(y: float) -> float:
    x, size = first_erfinv(abs(y)), abs(y)
    for _ in range(4):
        x = next_erfinv(x, size)
    x = x if size < 1 else math.inf if size == 1 else math.nan
    return -x if float_bits(y) < 0 else x
