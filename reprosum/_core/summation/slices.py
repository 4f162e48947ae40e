"""Pre-rounding for matrix products: the grids of slices, and the bound on a float64 product.

A line is a row of the left matrix or a column of the right one. docs/proofs.md has the proofs.

At level 0 there is only plane 0, the packed lines. At level L the lines are scaled, planes 1 to L
are their slices, and plane L + 1 is what those leave. The right matrix also keeps the
earlier remainders: its plane L + 1 + i is what the first L - i slices leave.
"""

import math
from collections.abc import Callable
from typing import Any

from reprosum._core.formats import exponent_field, power_of_two
from reprosum._core.machine import portable
from reprosum._core.summation import bins
from reprosum._core.summation.estimate import Estimate, underflow_loss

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
Facts = tuple[float, float, float]  # the first three

_NORM_MARGIN = 1 + power_of_two(-28)
_NORM_TO_UNIT = 1.01 / math.sqrt(power_of_two(53))
_LEAST_FIELD = 512
_EXACT_UNITS = power_of_two(53)
_HALF_ROUNDOFF = 1.001 * power_of_two(-54)


@portable
def count_planes(level: int, is_right: bool) -> int:
    return 1 if level == 0 else 2 * level + 2 if is_right else level + 2


@portable
def plane_pair(level: int, number: int) -> tuple[int, int]:
    """Return two planes to multiply: the exact pairs, largest first, then those with remainders."""
    total = 0
    while number > total:
        number, total = number - total - 1, total + 1
    other = 1 + total - number if total < level else level + 1 + number
    return (1 + number, other) if level else (0, 0)


def plane_pairs(level: int) -> list[tuple[int, int]]:
    return [plane_pair(level, number) for number in range((level + 1) * (level + 2) // 2)]


@portable
def norm_bound(sum_of_squares: float) -> float:
    """Return more than a line's Euclidean norm, from its squares as float64 added them."""
    return math.sqrt(sum_of_squares) * _NORM_MARGIN


@portable
def scale_exponent(top: int) -> int:
    """Return e such that a line with this top exponent field, over 2**e, is below 4."""
    return min(max(top, 1) - 1022, 1022)


@portable
def line_unit(bottom: int) -> float:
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
def slack_per_norm(length: float) -> float:
    """Return the slack of a float64 dot product, in any order, over the product of the norms."""
    return length * _HALF_ROUNDOFF


@portable
def plain_slack(norms: float, units: float, rate: float) -> float:
    """Return an entry's slack at level 0, from the products of its lines' norms and units."""
    return 0.0 if is_exact(norms, units) else rate * norms


@portable
def is_exact(norms: float, units: float) -> bool:
    """Say whether a dot product is exact, from the products of its lines' norms and units."""
    return norms < _EXACT_UNITS * units


@portable
def unscale(high: float, low: float, slack: float, factor: float) -> Estimate:
    """Multiply a scaled entry by a power of two, which may itself have underflowed to zero.

    high never becomes -0.0, which would mean that the sum had no terms.
    """
    new_high, new_low, new_slack = high * factor + 0.0, low * factor, slack * factor
    lost = underflow_loss(high, 1.0, new_high) + underflow_loss(low, 1.0, new_low)
    return new_high, new_low, new_slack + lost + underflow_loss(slack, 1.0, new_slack)


@portable
def finish_sliced(value: Estimate, ours: Facts, theirs: Facts) -> Estimate:
    """Bound what two lines dropped, and undo their scaling."""
    slack = value[2] + (ours[NORM] * theirs[DROPPED] + ours[DROPPED] * theirs[NORM])
    return unscale(value[0], value[1], slack, ours[UNIT] * theirs[UNIT])


@portable
def plain_facts(squares: float, bottom: int) -> Facts:
    """Return the facts, at level 0, of a line whose squares cannot overflow or underflow."""
    norm = norm_bound(squares)
    return line_unit(bottom), norm, 0.0 if norm < math.inf else norm


@portable
def scaled_facts(norm: float, exponent: int, bottom: int) -> Facts:
    """Return the facts of a scaled line. norm is that of what it kept."""
    dropped = dropped_norm(bottom, exponent)
    return power_of_two(exponent), norm + dropped, dropped if norm < math.inf else norm


def slicer(**steps: Callable[..., Any]) -> Callable[[Any, int, bool], None]:
    """Return the function that fills a line's planes and facts, for a back end's way to walk it.

    An element may be a SIMD vector. `places` gives the (start, stop, step) that the caller walks,
    `spread` makes an element of a float, and `total` adds up what all walkers of the line hold.
    """
    names = "scale", "places", "load", "store", "note", "spread", "add_square", "total"
    scale, places, load, store, note, spread, add_square, total = (
        portable(steps[x]) for x in names
    )

    @portable
    def slice_line(line: Any, level: int, is_right: bool) -> None:
        rest, (start, stop, step) = 2 * level + 1 if is_right else level + 1, places(line)
        norm = scale(line, rest)
        note(line, PLANE_NORMS + rest, norm)
        for plane in range(1, level + 1):
            anchor, next_rest = spread(slice_anchor(norm)), rest - 1 if is_right else rest
            taken = left = spread(0.0)
            for i in range(start, stop, step):
                on_grid, remainder = bins.split(load(line, rest, i), anchor)
                store(line, plane, i, on_grid)
                store(line, next_rest, i, remainder)
                taken, left = add_square(on_grid, taken), add_square(remainder, left)
            rest, norm = next_rest, norm_bound(total(line, left))
            note(line, PLANE_NORMS + plane, norm_bound(total(line, taken)))
            note(line, PLANE_NORMS + rest, norm)

    return slice_line
