"""Sums of products, held as (high, low, drift) until they become an estimate.

high + low is the sum but for the roundings of low. Each of those is at most 2**-53 of low itself,
so drift adds up |low| after every step. It stays zero only while high alone is exact. The quick
forms cannot tell that, and so serve rung 2 alone. All four serve SIMD vectors too.
"""

from reprosum._core.formats import power_of_two
from reprosum._core.machine import fma, multiply_add, portable, product
from reprosum._core.summation.estimate import UNDERFLOW_LOSS, Estimate, two_sum, underflow_loss

_DRIFT_TO_SLACK = power_of_two(-52)


@portable
def absorb_short(high: float, low: float, drift: float, x: float, y: float) -> Estimate:
    """Add a product that a float64 holds exactly: a two-sum that never forms it."""
    total = multiply_add(x, y, high)
    from_product = total - high
    low += (high - (total - from_product)) + multiply_add(x, y, -from_product)
    return total, low, drift + abs(low)


@portable
def absorb_short_quickly(high: float, low: float, drift: float, x: float, y: float) -> Estimate:
    """Add such a product naively. drift then covers the roundings of high, real or not."""
    high = multiply_add(x, y, high)
    return high, low, drift + abs(high)


@portable
def absorb_quickly(high: float, low: float, drift: float, x: float, y: float) -> Estimate:
    """Add any product. drift must not be zero, so that slack_of allows for underflow.

    The sum of the two errors is rounded too. It is about the change in low, so that costs at most
    twice as much again.
    """
    rounded = product(x, y)
    high, error = two_sum(high, rounded)
    low += error + fma(x, y, -rounded)
    return high, low, drift + abs(low)


@portable
def absorb(high: float, low: float, drift: float, x: float, y: float) -> Estimate:
    """Add any product, and leave drift at zero if that is exact."""
    return absorb_quickly(high, low, drift + underflow_loss(x, y, product(x, y)), x, y)


@portable
def exactly(x: float, y: float) -> Estimate:
    """Return the estimate of one product, which has slack only if it may have underflowed."""
    rounded = product(x, y)
    return rounded, fma(x, y, -rounded), underflow_loss(x, y, rounded)


@portable
def slack_of(drift: float) -> float:
    """Return the slack for an error of 3 * 2**-53 * drift, and for 2**50 underflows."""
    return drift * _DRIFT_TO_SLACK + UNDERFLOW_LOSS if drift != 0 else 0.0
