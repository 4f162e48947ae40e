"""var and norm, from a sum of squares and a sum: as estimates, or exactly."""

import math
from typing import NamedTuple

from reprosum._core.formats import NOT_A_NUMBER, Format, power_of_two
from reprosum._core.machine import fma, portable
from reprosum._core.summation import wide
from reprosum._core.summation.estimate import (
    NO_UNDERFLOW,
    Estimate,
    divide,
    merge,
    scale,
    two_sum,
    underflow_loss,
)

_SIXTEEN_ROUNDOFFS = power_of_two(-49)


class Moment(NamedTuple):
    """A norm, or a variance: (terms * squares - sum**2) * 2**shift / (terms * divisor)."""

    parts: int  # 2 for complex numbers
    part_stride: int
    terms: int  # for each output; 0 for a norm
    divisor: int
    shift: int
    is_root: int = 0  # 1 for a standard deviation


@portable
def minus_square(high: float, low: float, slack: float) -> Estimate:
    """Return the estimate of -s**2, as -s * high - s * low - s * (what the slack covers)."""
    high, low = two_sum(high, low)
    size = abs(high) + abs(low) + 2 * slack
    doubt = size * slack
    new_high, new_low, new_slack = scale(high, low, slack, -high)
    new_slack += doubt + underflow_loss(size, slack, doubt)
    return merge(new_high, new_low, new_slack, scale(high, low, slack, -low))


@portable
def square_root(high: float, low: float, slack: float) -> Estimate:
    """Return the estimate of the root of a sum that is not negative.

    With r the rounded root of high, high - r**2 is a float64, and the sum is r**2 + d. Its root
    is r + d / (2 r) to within d**2 / r**3, and moves by less than e / r if d is off by e, provided
    that the slack is small beside high.
    """
    high, low = two_sum(high, low)
    root = math.sqrt(abs(high))
    is_safe = (high >= NO_UNDERFLOW) & (slack <= high * _SIXTEEN_ROUNDOFFS)
    divisor = root if is_safe else 1.0
    excess = fma(-root, root, high) + low
    doubt = slack + abs(excess) * _SIXTEEN_ROUNDOFFS
    new_slack = doubt / divisor
    new_slack += underflow_loss(abs(excess) + slack, 1.0, min(doubt, new_slack)) * (1 + 1 / divisor)
    is_zero = (high == 0) & (slack == 0)
    return root, excess / (2 * divisor), new_slack if is_safe | is_zero else math.inf


@portable
def combine(moment: Moment, squares: Estimate, real: Estimate, imag: Estimate) -> Estimate:
    """Return the estimate of a norm or a variance. An unused sum may hold anything."""
    high, low, slack = squares
    if moment.terms == 0:
        return square_root(high, low, slack)
    high, low, slack = scale(high, low, slack, float(moment.terms))
    high, low, slack = merge(high, low, slack, minus_square(*real))
    if moment.parts == 2:
        high, low, slack = merge(high, low, slack, minus_square(*imag))
    high, low = two_sum(high, low)
    high, low, slack = divide(high, low, slack, float(moment.terms))
    high, low, slack = divide(high, low, slack, float(moment.divisor))
    return scale(high, low, slack, power_of_two(moment.shift))


@portable
def finished(moment: Moment, value: Estimate) -> Estimate:
    """Take the root of a variance that combine() gave, if that is wanted."""
    return square_root(value[0], value[1], value[2]) if moment.is_root else value


@portable
def must_be_zero(moment: Moment, variance: Estimate, squares: float, gap: float) -> bool:
    """Say whether a variance is less than any that real terms can have unless they are all equal.

    Two unequal terms differ by at least `gap` times the larger in size. It may be given as 0.
    """
    most = (abs(variance[0]) + abs(variance[1]) + 2 * variance[2]) * moment.divisor * moment.terms
    is_real_variance = (moment.parts == 1) & (moment.terms > 0)
    return is_real_variance & (4 * most < gap * gap * squares * power_of_two(moment.shift))


@portable
def result(moment: Moment, squares: wide.State, spread: wide.State, fmt: Format) -> int:
    """Return the moment's bits, given spread = -2**shift * |sum|**2. Spends both states."""
    if moment.terms == 0:
        return wide.square_root(squares, 1, 1, fmt)
    wide.add_multiple(spread, squares, moment.terms, moment.shift)
    spread[wide.FLAGS] = NOT_A_NUMBER if squares[wide.FLAGS] else 0
    if moment.is_root:
        return wide.square_root(spread, moment.terms, moment.divisor, fmt)
    return wide.quotient(spread, moment.terms, moment.divisor, fmt)
