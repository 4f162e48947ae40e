"""Rungs 1 and 2: a sum held as (high, low, slack), and the proof of its rounding.

The exact sum lies within 2 * slack of high + low. slack adds up the magnitudes of everything
that was dropped, so it is zero only if high + low is exact; the factor 2 covers slack's own
rounding errors, of at most 2**-53 a step, for up to 2**50 steps. An overflow or a non-finite
term leaves a part non-finite, and such an estimate is never settled.

two_sum and absorb use only +, - and abs, so they serve SIMD vectors too.
"""

from reprosum._core.formats import LARGEST, Format, is_finite, power_of_two, round_float, to_odd
from reprosum._core.machine import fma, portable, product

Estimate = tuple[float, float, float]

# Marks an output that no estimate settled. All ones is a NaN that no result has.
OPEN = -1

# A product or quotient above this has an error term that float64 holds exactly.
NO_UNDERFLOW = power_of_two(-960)
# More than underflow can take from the few operations of one step.
UNDERFLOW_LOSS = power_of_two(-1022)
_LEAST_NORMAL = power_of_two(-1022)
FOUR_ROUNDOFFS = power_of_two(-51)


@portable
def is_normal(x: float) -> bool:
    return (abs(x) >= _LEAST_NORMAL) & (abs(x) <= LARGEST)


def can_scale(alpha: complex) -> bool:
    """Say whether alpha times the sum equals the sum of alpha times each term, specials too.

    Subnormals are ruled out: Python's comparisons see them as zero when the thread flushes them.
    """
    return not isinstance(alpha, complex) and is_normal(alpha)


@portable
def two_sum(a: float, b: float) -> tuple[float, float]:
    """Return a + b rounded, and its exact error (Knuth)."""
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


@portable
def absorb(high: float, low: float, slack: float, term: float) -> Estimate:
    """Add a term."""
    high, error = two_sum(high, term)
    low, dropped = two_sum(low, error)
    return high, low, slack + abs(dropped)


@portable
def merge(high: float, low: float, slack: float, other: Estimate) -> Estimate:
    """Add another estimate."""
    high, low, slack = absorb(high, low, slack + other[2], other[0])
    low, dropped = two_sum(low, other[1])
    return high, low, slack + abs(dropped)


@portable
def underflow_loss(x: float, y: float, rounded: float) -> float:
    """Bound what underflow takes from x * y and from its error term."""
    return UNDERFLOW_LOSS if (x != 0) & (y != 0) & (abs(rounded) < NO_UNDERFLOW) else 0.0


@portable
def scale(high: float, low: float, slack: float, factor: float) -> Estimate:
    """Multiply by a finite factor. A zero stays +0."""
    new_high, from_low, new_slack = product(high, factor), product(low, factor), slack * abs(factor)
    new_low, dropped = two_sum(fma(high, factor, -new_high), from_low)
    lost = underflow_loss(high, factor, new_high) + underflow_loss(low, factor, from_low)
    lost += underflow_loss(slack, factor, new_slack)
    return new_high, new_low, new_slack + abs(dropped) + abs(fma(low, factor, -from_low)) + lost


@portable
def divide(high: float, low: float, slack: float, count: float) -> Estimate:
    """Divide by an integer from 1 to 2**53.

    The remainder of a rounded quotient by such an integer is always a float64, so only the
    last division can lose anything.
    """
    new_high = high / count
    rest, dropped = two_sum(fma(-new_high, count, high), low)
    new_low = rest / count
    slack += abs(dropped) + abs(fma(-new_low, count, rest))
    new_slack = slack / count
    return new_high, new_low, new_slack + underflow_loss(slack, count, new_slack)


@portable
def settle(high: float, low: float, slack: float, fmt: Format) -> tuple[int, bool]:
    """Return the sum's bits in fmt, and whether they are proved.

    The sum lies between two numbers whose roundings are compared; rounding is monotonic. With
    nothing in doubt they are one number (rung 1, which settles ties). Otherwise they are moved
    outwards by more than their own rounding error (rung 2).
    """
    total, rest = two_sum(high, low)
    return settle_sum(total, rest, slack, fmt)


@portable
def settle_sum(total: float, rest: float, slack: float, fmt: Format) -> tuple[int, bool]:
    """Do as settle() for a rounded sum and its error."""
    total += 0.0
    if fmt.bits == 64:
        margin = 2.25 * slack + abs(rest) * FOUR_ROUNDOFFS if slack != 0 else 0.0
        below, above = total + (rest - margin), total + (rest + margin)
    else:
        doubt = slack + abs(rest)
        margin = 2.25 * doubt + abs(total) * FOUR_ROUNDOFFS if doubt != 0 else 0.0
        below, above = total - margin, total + margin
    bits = round_float(below, fmt)
    return bits, (bits == round_float(above, fmt)) & is_finite(rest + margin)


@portable
def settle_closely(high: float, low: float, slack: float, fmt: Format) -> tuple[int, bool]:
    """Do as settle(), but prove every finite sum that has no slack."""
    if slack == 0 and fmt.bits < 64:
        high, low = to_odd(two_sum(high, low)), 0.0
    return settle(high, low, slack, fmt)
