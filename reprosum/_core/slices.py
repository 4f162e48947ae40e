"""Pre-rounding for matrix products: the grids of slices, and the bound on a float64 product.

A line is a row of the left matrix or a column of the right one. docs/matmul.md has the proofs.
"""

import math

from reprosum._core.estimate import Estimate, underflow_loss
from reprosum._core.formats import exponent_field, power_of_two
from reprosum._core.machine import portable

# The longest line for which the margins below hold.
MAX_LENGTH = 1 << 24
# A scaled element below this is dropped, so that no product of what is left can underflow.
SMALLEST_EXPONENT = -400
SMALLEST = power_of_two(SMALLEST_EXPONENT)
DROPPED_NORM = SMALLEST * math.sqrt(MAX_LENGTH)

_NORM_MARGIN = 1 + power_of_two(-28)
_NORM_TO_UNIT = 1.01 / math.sqrt(power_of_two(53))
_LEAST_FIELD = 512
_EXACT_UNITS = power_of_two(53)
_HALF_ROUNDOFF = 1.001 * power_of_two(-54)


@portable
def norm_bound(sum_of_squares: float) -> float:
    """Return more than a line's Euclidean norm, from its squares as float64 added them."""
    return math.sqrt(sum_of_squares) * _NORM_MARGIN


@portable
def scale_exponent(top: int) -> int:
    """Return e such that a line with this top exponent field, over 2**e, is below 4."""
    return min(max(top, 1) - 1022, 1022)


@portable
def slice_anchor(norm: float) -> float:
    """Return the anchor of a grid on which a line of this norm has a norm under 2**26.5 units.

    Any partial sum of the product of two such slices is a whole number under 2**53: it is exact.
    """
    field = min(max(exponent_field(norm * _NORM_TO_UNIT), _LEAST_FIELD), 1023)
    return 1.5 * power_of_two(field - 1022 + 52)


@portable
def slack_per_norm(length: int) -> float:
    """Return the slack of a float64 dot product, in any order, over the product of the norms."""
    return length * _HALF_ROUNDOFF


@portable
def is_exact(norms: float, units: float) -> bool:
    """Say so of a dot product, given the product of its lines' norms and that of their units."""
    return norms < _EXACT_UNITS * units


@portable
def unscale(high: float, low: float, slack: float, factor: float) -> Estimate:
    """Multiply a scaled entry by a power of two, which may itself have underflowed to zero."""
    new_high, new_low, new_slack = high * factor, low * factor, slack * factor
    lost = underflow_loss(high, 1.0, new_high) + underflow_loss(low, 1.0, new_low)
    return new_high, new_low, new_slack + lost + underflow_loss(slack, 1.0, new_slack)
