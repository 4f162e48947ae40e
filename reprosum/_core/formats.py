"""IEEE binary formats, and rounding to them."""

from typing import NamedTuple

from reprosum._core.machine import bits_float, float_bits, portable, single_bits

FRACTION = (1 << 52) - 1
INFINITY_BITS = 0x7FF << 52
LARGEST = bits_float(INFINITY_BITS - 1)

# The non-finite terms of a sum, as flags that merge by OR. A NaN counts as both infinities.
PLUS_INFINITY, MINUS_INFINITY, NOT_A_NUMBER = 1, 2, 3


class Format(NamedTuple):
    """A floating-point format: its size and its significand's, hidden bit included."""

    bits: int
    precision: int


FLOAT16 = Format(16, 11)
BFLOAT16 = Format(16, 8)
FLOAT32 = Format(32, 24)
FLOAT64 = Format(64, 53)


@portable
def power_of_two(exponent: int) -> float:
    """Return 2**exponent, for -1022 <= exponent <= 1023."""
    return bits_float((exponent + 1023) << 52)


@portable
def exponent_field(x: float) -> int:
    """Return the biased exponent f of x: |x| < 2**(f - 1022), and 2047 if x is not finite."""
    return (float_bits(x) >> 52) & 0x7FF


@portable
def is_finite(x: float) -> bool:
    return abs(x) <= LARGEST


@portable
def decompose(x: float) -> tuple[int, int]:
    """Return integers (m, e) with x == m * 2**e and |m| < 2**53, for a finite x."""
    bits, field = float_bits(x), exponent_field(x)
    significand = (bits & FRACTION) | (min(field, 1) << 52)
    sign = bits >> 63
    return (significand ^ sign) - sign, max(field, 1) - 1075


@portable
def special_flags(x: float) -> int:
    """Return the flags of an infinity or NaN."""
    return (0 if x < 0 else PLUS_INFINITY) | (0 if x > 0 else MINUS_INFINITY)


@portable
def min_exponent(fmt: Format) -> int:
    """Return the exponent of the smallest normal number."""
    return 2 - (1 << (fmt.bits - fmt.precision - 1))


@portable
def infinity_bits(fmt: Format) -> int:
    return ((1 << (fmt.bits - fmt.precision)) - 1) << (fmt.precision - 1)


@portable
def special_bits(flags: int, fmt: Format) -> int:
    """Return the result of a sum that met these non-finite terms."""
    if flags == NOT_A_NUMBER:
        return infinity_bits(fmt) | (1 << (fmt.precision - 2))
    return infinity_bits(fmt) | ((flags >> 1) << (fmt.bits - 1))


@portable
def _assemble(negative: int, exponent: int, significand: int, fmt: Format) -> int:
    """Return the bits of a rounded significand in the binade 2**exponent, or of infinity.

    Adding the significand lets its hidden bit, or a carry out of it, raise the exponent field.
    exponent is at least min_exponent(fmt), and at most one above the largest binade.
    """
    field = (exponent - min_exponent(fmt)) << (fmt.precision - 1)
    magnitude = field + min(significand, infinity_bits(fmt) - field)
    return magnitude | (negative << (fmt.bits - 1))


@portable
def round_float(x: float, fmt: Format) -> int:
    """Return the bits of x, which is not NaN, rounded once to fmt. Vectorises."""
    if fmt.bits == 64:
        return float_bits(x)
    if fmt.bits == 32:
        return single_bits(x)
    lowest = min_exponent(fmt)
    overflow, normal = power_of_two(2 - lowest), power_of_two(lowest)
    size = abs(x) if abs(x) < overflow else overflow
    exponent = (float_bits(size if size > normal else normal) >> 52) - 1023
    # Doubles beside the anchor are spaced as fmt's numbers are beside x.
    anchor = power_of_two(exponent + 53 - fmt.precision)
    significand = float_bits(size + anchor) - float_bits(anchor)
    return _assemble((float_bits(x) >> 63) & 1, exponent, significand, fmt)


@portable
def to_odd(x: tuple[float, float]) -> float:
    """Round (a sum, its error) to odd, which changes no later rounding to 51 bits or fewer."""
    is_inexact = ((x[1] < 0) | (x[1] > 0)) & is_finite(x[0]) & (x[0] != 0)
    truncated = float_bits(x[0]) - (1 if (x[1] < 0) != (x[0] < 0) else 0)
    return bits_float(truncated | 1) if is_inexact else x[0]


@portable
def round_integer(negative: int, leading: int, sticky: bool, unit: int, fmt: Format) -> int:
    """Return the bits of a number given by its leading bits, rounded once to fmt.

    leading has exactly fmt.precision + 1 bits, the last of them worth 2**unit. sticky says
    whether anything non-zero follows them.
    """
    lowest = min_exponent(fmt)
    exponent = unit + fmt.precision
    if exponent > 1 - lowest:
        return special_bits(PLUS_INFINITY << negative, fmt)
    dropped = min(1 + max(lowest - exponent, 0), fmt.precision + 2)
    significand, half = leading >> dropped, 1 << (dropped - 1)
    if leading & half and (sticky or leading & (half - 1) or significand & 1):
        significand += 1
    return _assemble(negative, max(exponent, lowest), significand, fmt)
