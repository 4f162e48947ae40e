"""Pre-rounding for matrix products: the grids of slices, and the bound on a float64 product.

A line is a row of the left matrix or a column of the right one. docs/matmul.md has the proofs.

At level 0 there is only plane 0, the packed lines. At level L the lines are scaled, planes 1 to L
are their slices, and plane L + 1 is what those leave. The right matrix also keeps the
earlier remainders: its plane L + 1 + i is what the first L - i slices leave.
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
# The error of a float64 product grows with its length, so a long one is done in chunks.
CHUNK = 1024

# The facts about a line. UNIT is the line's lowest bit at level 0, and else its scale. DROPPED
# bounds the norm of what no plane holds; it is infinite or NaN as the line's worst element is.
UNIT, NORM, DROPPED, PLANE_NORMS = 0, 1, 2, 3

_NORM_MARGIN = 1 + power_of_two(-28)
_NORM_TO_UNIT = 1.01 / math.sqrt(power_of_two(53))
_LEAST_FIELD = 512
_EXACT_UNITS = power_of_two(53)
_HALF_ROUNDOFF = 1.001 * power_of_two(-54)


def count_planes(level: int, is_right: bool) -> int:
    return 1 if level == 0 else 2 * level + 2 if is_right else level + 2


def plane_pairs(level: int) -> list[tuple[int, int]]:
    """Return the planes to multiply: the exact pairs, largest first, then those with remainders."""
    if level == 0:
        return [(0, 0)]
    exact = [(1 + i, 1 + total - i) for total in range(level) for i in range(total + 1)]
    return exact + [(plane, level + plane) for plane in range(1, level + 2)]


@portable
def norm_bound(sum_of_squares: float) -> float:
    """Return more than a line's Euclidean norm, from its squares as float64 added them."""
    return math.sqrt(sum_of_squares) * _NORM_MARGIN


@portable
def scale_exponent(top: int) -> int:
    """Return e such that a line with this top exponent field, over 2**e, is below 4."""
    return min(max(top, 1) - 1022, 1022)


@portable
def plain_unit(bottom: int) -> float:
    """Return a line's unit at level 0, from the exponent field of its lowest set bit."""
    return power_of_two(min(max(bottom - 1023, -500), 500))


@portable
def dropped_norm(bottom: int, exponent: int) -> float:
    """Bound what a line over 2**exponent drops, from the exponent field of its least element."""
    return DROPPED_NORM if bottom - 1075 - exponent < SMALLEST_EXPONENT else 0.0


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
    """Multiply a scaled entry by a power of two, which may itself have underflowed to zero.

    high never becomes -0.0, which would mean that the sum had no terms.
    """
    new_high, new_low, new_slack = high * factor + 0.0, low * factor, slack * factor
    lost = underflow_loss(high, 1.0, new_high) + underflow_loss(low, 1.0, new_low)
    return new_high, new_low, new_slack + lost + underflow_loss(slack, 1.0, new_slack)
