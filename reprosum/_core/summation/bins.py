"""Demmel and Nguyen's pre-rounding, on a grid fitted to one block of terms."""

from reprosum._core.formats import power_of_two
from reprosum._core.machine import portable

BLOCK_BITS = 10
BLOCK = 1 << BLOCK_BITS
# A block of terms under 2**BIN_BITS units each adds up in a float64 without error.
BIN_BITS = 53 - BLOCK_BITS
# Above this exponent field a block's anchor would overflow.
LAST_FIELD = 2046 - BLOCK_BITS


@portable
def split(x: float, anchor: float) -> tuple[float, float]:
    """Return the multiple of the bin's unit nearest to x, and what is left of x, exactly.

    The anchor is 1.5 * 2**52 units, so for |x| <= 2**51 units the first sum lands where doubles
    are one unit apart. Serves SIMD vectors too.
    """
    on_grid = (x + anchor) - anchor
    return on_grid, x - on_grid


@portable
def block_anchor(top: int) -> float:
    """Return the anchor of the high bin for terms whose exponent fields are at most top.

    They are under 2**(top - 1022), so the unit is 2**(top - 1022 - BIN_BITS).
    """
    return 1.5 * power_of_two(top - 1022 - BIN_BITS + 52)


@portable
def fits(top: int, bottom: int, precision: int, bins: int) -> bool:
    """Say whether that many bins hold every bit of terms with these extreme exponent fields."""
    return top - bottom + precision <= bins * BIN_BITS


@portable
def low_bin_error(top: int) -> float:
    """Bound the error of adding up a block's remainders in float64, in any order.

    Each is at most half a unit, so each of the BLOCK additions has a result of at most
    BLOCK / 2 units, and an error of at most 2**-53 of that.
    """
    return power_of_two(max(top - 1022 - BIN_BITS + 2 * BLOCK_BITS - 54, -1022))
