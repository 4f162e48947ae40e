"""An accumulator's exact sum: a window of int64 totals, the one of bin i in units of 2**(40 i).

A term adds a digit under 2**WIDTH to each bin. A carried sum has every total in
[-2**(WIDTH - 1), 2**(WIDTH - 1)), and there is only one way to write a number so.
"""

import math

from reprosum._core.formats import Format, power_of_two, round_integer
from reprosum._core.machine import portable
from reprosum._core.summation import estimate
from reprosum._core.summation.estimate import Estimate

WIDTH = 40
# The lowest bit of a product of two float64 is 2**-2148.
FIRST_BIN = -54
# Up to this bin, a sum fits the wide accumulator.
LAST_WIDE_BIN = 51
# How many digits a total takes between carries. Two such totals can be added.
MAX_LOAD = 1 << 21

LOWEST_BIT = -1074
_MASK, _HALF = (1 << WIDTH) - 1, 1 << (WIDTH - 1)
# With units between these exponents, both parts of any total are normal float64.
_LEAST_UNIT, _GREATEST_UNIT = -1022, 950


@portable
def bit_range(top: int, bottom: int, precision: int) -> tuple[int, int]:
    """Return (a, b): terms with these extreme exponent fields are multiples of 2**a below 2**b."""
    return max(max(bottom, 1) - 1022 - precision, LOWEST_BIT), max(top, 1) - 1022


@portable
def bins_between(lowest: int, highest: int) -> tuple[int, int]:
    """Return the first bin for such a range, and the one after its last."""
    return lowest // WIDTH, -(-highest // WIDTH)


@portable
def digit(magnitude: int, shift: int) -> int:
    """Return the digit of magnitude * 2**shift units. Vectorises."""
    above = magnitude << shift if shift >> 6 == 0 else 0
    below = magnitude >> -shift if -shift >> 6 == 0 else 0
    return (above | below) & _MASK


@portable
def carry(total: int) -> tuple[int, int]:
    """Return what a bin keeps, and what it passes up."""
    passed = (total + _HALF) >> WIDTH
    return total - (passed << WIDTH), passed


@portable
def absorb(high: float, low: float, slack: float, total: int, exponent: int) -> Estimate:
    """Add total * 2**exponent to an estimate."""
    held, last_bits = min(max(exponent, _LEAST_UNIT), _GREATEST_UNIT), total & 0x7FF
    unit, lost = power_of_two(held), math.inf if (held != exponent) & (total != 0) else 0.0
    parts = float(total - last_bits) * unit, float(last_bits) * unit, lost
    return estimate.merge(high, low, slack, parts)


def round_ratio(numerator: int, denominator: int, exponent: int, fmt: Format) -> int:
    """Return the bits of numerator / denominator * 2**exponent, for Python's integers alone."""
    if numerator == 0:
        return 0
    shift = denominator.bit_length() + fmt.precision + 1
    whole, remainder = divmod(abs(numerator) << shift, denominator)
    extra = whole.bit_length() - fmt.precision - 1
    sticky = remainder != 0 or whole & ((1 << extra) - 1) != 0
    return round_integer(int(numerator < 0), whole >> extra, sticky, exponent - shift + extra, fmt)
