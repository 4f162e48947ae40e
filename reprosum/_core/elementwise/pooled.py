"""Softmax and the norms, in which an element's result depends on exact sums over its group.

Each back end builds its kernels from these scalar parts. It supplies the loops, and the sums,
which it rounds once to float64.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from reprosum._core.elementwise import arithmetic, layers
from reprosum._core.elementwise.brackets import BRACKETS
from reprosum._core.elementwise.elementary import log
from reprosum._core.machine import portable

_exp_of_difference, _less_both = layers.exp_of_difference.function, layers.less_both.function
_log_softmax_slope, _lerp = layers.log_softmax_slope.function, arithmetic.lerp.function
_normalise_slope = layers.normalise_slope.function
normalised, inverse_deviation = layers.normalise.function, layers.inverse_deviation.function


class RowFormula(NamedTuple):
    """An element gives finish(x, y, prepare(the sum of its row's terms), its own term).

    y is the element of a second array or, without one, the row's greatest x that is not NaN.
    """

    name: str
    has_second: bool
    term: Callable[[float, float], float]
    prepare: Callable[[float], float]
    finish: Callable[[float, float, float, float], float]
    bracket: Any = None  # of finish


@portable
def _unchanged(total: float) -> float:
    return total


@portable
def _logarithm(total: float) -> float:
    return log(total)[0]


@portable
def _exp_unless_masked(x: float, peak: float) -> float:
    term = _exp_of_difference(x, peak)
    return 0.0 if x == -math.inf else term


@portable
def _weighted_gradient(grad: float, out: float) -> float:
    return grad * out


@portable
def _gradient(grad: float, out: float) -> float:
    return grad


@portable
def _share(x: float, peak: float, total: float, term: float) -> float:
    return term / total


@portable
def _share_unless_masked(x: float, peak: float, total: float, term: float) -> float:
    return term / (total if total != 0 else 1.0)


@portable
def _log_share(x: float, peak: float, logarithm: float, term: float) -> float:
    return _less_both(x, peak, logarithm)  # type: ignore[no-any-return]


@portable
def _slope(grad: float, out: float, mean: float, term: float) -> float:
    return (grad - mean) * out


@portable
def _log_slope(grad: float, out: float, total: float, term: float) -> float:
    return _log_softmax_slope(grad, out, total)  # type: ignore[no-any-return]


SOFTMAX = RowFormula("softmax", False, _exp_of_difference, _unchanged, _share)
# A row that is all -inf gives zeros.
SAFE_SOFTMAX = RowFormula("masked", False, _exp_unless_masked, _unchanged, _share_unless_masked)
LOG_SOFTMAX = RowFormula("log_softmax", False, _exp_of_difference, _logarithm, _log_share)
SLOPES = RowFormula("slopes", True, _weighted_gradient, _unchanged, _slope)
LOG_SLOPES = RowFormula(
    "log_slopes", True, _gradient, _unchanged, _log_slope, BRACKETS[layers.log_softmax_slope]
)
ROW_FORMULAS = SOFTMAX, SAFE_SOFTMAX, LOG_SOFTMAX, SLOPES, LOG_SLOPES


@portable
def running_moments(
    old: tuple[float, float], mean: float, variance: float, terms: float, momentum: float
) -> tuple[float, float]:
    """Return a batch norm's new running mean and variance."""
    return _lerp(old[0], mean, momentum), _lerp(old[1], variance * terms / (terms - 1), momentum)


@portable
def norm_terms(grad: Any, x: Any, mean: Any, inverse: Any, weight: Any) -> tuple[Any, Any]:
    """Return the two terms of a norm's gradient, for numbers or for vectors of them.

    With a weight of 1 their sums over a parameter's elements are the bias's gradient and the
    weight's. Their means over a statistic's elements go to norm_slope.
    """
    scaled = grad * weight
    return scaled, scaled * ((x - mean) * inverse)


@portable
def norm_slope(
    grad: Any, x: Any, mean: Any, inverse: Any, weight: Any, means: Any, zero: Any
) -> Any:
    """Return the gradient of a norm's input. Adding zero takes the sign from a zero."""
    return _normalise_slope(grad * weight, (x - mean) * inverse + zero, means[0], means[1], inverse)
