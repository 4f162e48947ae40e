"""Cheap pairs of numbers, in either order, between which a formula's float64 value must lie.

If both round to the same narrow float, so does the formula. A NaN means that nothing is known.
docs/proofs.md derives the tolerance.
"""

import inspect
import math
from collections.abc import Callable

from reprosum._core.elementwise import activations, functions, layers
from reprosum._core.elementwise.activations import TANH_CUBIC, TANH_SCALE
from reprosum._core.elementwise.coefficients import LN2, LOG2_E, SHORT_EXPM1
from reprosum._core.elementwise.elementary import clamped
from reprosum._core.elementwise.formula import Formula, Operands
from reprosum._core.elementwise.functions import first_erfinv, next_erfinv
from reprosum._core.elementwise.pairs import as_float, nearest_integer, series
from reprosum._core.formats import power_of_two
from reprosum._core.machine import fma, portable

Ends = tuple[float, float]

BRACKETS: dict[Formula, Callable[[Operands], Ends]] = {}
TOLERANCE = power_of_two(-47)
# It bounds the relative error of a rough share of a softmax, and the error of a rough logarithm.
SOFTMAX_TOLERANCE = power_of_two(-44)
# After a step of erfinv's that is this short, the next ones move it only by their roundings.
LAST_STEP = power_of_two(-20)
_LIMIT = 700.0

_expm1_over_r = series(SHORT_EXPM1)


@portable
def _reduced_exp(x: float) -> tuple[float, float]:
    """Return (s, e) with exp(x) near s * (1 + e). Below -_LIMIT it returns what it does there."""
    x = math.nan if x > _LIMIT else -_LIMIT if x < -_LIMIT else x
    k = nearest_integer(x * LOG2_E[0])
    r = fma(-as_float(k), LN2[1], fma(-as_float(k), LN2[0], x))
    return power_of_two(k), r * _expm1_over_r((r, 0.0))[0]


@portable
def rough_exp(x: float) -> float:
    """Return exp(x), with a relative error below 2**-51."""
    scale, excess = _reduced_exp(x)
    return fma(scale, excess, scale)


@portable
def _rough_expm1(x: float) -> float:
    """Return expm1(x), with a relative error below 2**-50. A zero loses its sign."""
    scale, excess = _reduced_exp(x)
    return fma(scale, excess, scale - 1)


@portable
def _around(x: float) -> Ends:
    return x * (1 - TOLERANCE), x * (1 + TOLERANCE)


@portable
def _swish_slope(grad: float, x: float, z: float, rate: float) -> Ends:
    """Bracket grad times the slope of x * logistic(z), where z has this slope."""
    s = 1 / (1 + rough_exp(-z))
    inner, doubt = fma(x * (1 - s), rate, 1.0), (abs(x * rate) + 1) * TOLERANCE
    return grad * s * (inner - doubt), grad * s * (inner + doubt)


def _bracket(formula: Formula) -> Callable[[Callable[..., Ends]], None]:
    def declare(function: Callable[..., Ends]) -> None:
        count, ends = len(inspect.signature(function).parameters), portable(function)

        def of_operands(operands: Operands) -> Ends:
            return ends(*operands[:count])

        BRACKETS[formula] = portable(of_operands)

    return declare


@_bracket(functions.exp)
def _exp(x: float) -> Ends:
    return _around(rough_exp(x))


@_bracket(functions.tanh)
def _tanh(x: float) -> Ends:
    grown = _rough_expm1(2 * abs(clamped(x, 20.0)))
    return _around(math.copysign(grown / (2 + grown), x))


@_bracket(functions.erfinv)
def _erfinv(y: float) -> Ends:
    first = next_erfinv(first_erfinv(abs(y)), abs(y))
    second = next_erfinv(first, abs(y))
    is_settled = (abs(y) < 1) & (abs(second - first) <= LAST_STEP * min(first, 1.0))
    return _around(math.copysign(second, y) if is_settled else math.nan)


@_bracket(activations.sigmoid)
def _sigmoid(x: float, factor: float) -> Ends:
    return _around(factor / (1 + rough_exp(-x)))


@_bracket(activations.silu_slope)
def _silu_slope(grad: float, x: float) -> Ends:
    return _swish_slope(grad, x, x, 1.0)


@_bracket(activations.tanh_gelu)
def _tanh_gelu(x: float) -> Ends:
    return _around(x / (1 + rough_exp(-(TANH_SCALE * x * fma(TANH_CUBIC * x, x, 1.0)))))


@_bracket(activations.tanh_gelu_slope)
def _tanh_gelu_slope(grad: float, x: float) -> Ends:
    z = TANH_SCALE * x * fma(TANH_CUBIC * x, x, 1.0)
    return _swish_slope(grad, x, z, TANH_SCALE * fma(3 * TANH_CUBIC * x, x, 1.0))


@_bracket(layers.log_softmax_slope)
def _log_softmax_slope(grad: float, out: float, total: float) -> Ends:
    below, above = _around(rough_exp(out))
    return fma(-below if out > -_LIMIT else -0.0, total, grad), fma(-above, total, grad)


@_bracket(layers.share)
def _share(x: float, peak: float, total: float) -> Ends:
    rough = rough_exp(x - peak) / total
    return rough * (1 - SOFTMAX_TOLERANCE), rough * (1 + SOFTMAX_TOLERANCE)
