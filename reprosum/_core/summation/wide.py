"""Rung 3: an integer accumulator wide enough for any sum of products of two float64.

A state is WORDS int64: limb i is worth 2**(32 * i + LOWEST), and the last word holds the flags
of non-finite terms. All zeros is the empty sum. Limbs take 2**30 deposits between carries.
"""

from typing import Any

from reprosum._core.formats import (
    NOT_A_NUMBER,
    Format,
    decompose,
    is_finite,
    round_integer,
    special_bits,
    special_flags,
)
from reprosum._core.machine import fma, portable, product

# Products end at 2**-2148, the limbs of a square's factors at 2**-1088, and decompose() writes
# an integer with up to 52 zeros below its units.
LOWEST = -2240
# Products are under 2**2048. Two counts and a shift add under 128 bits, and the sign a limb.
LIMBS = (2048 + 128 - LOWEST) // 32 + 2
FLAGS = LIMBS
WORDS = LIMBS + 1
DEPOSITS_BETWEEN_CARRIES = 1 << 30

_DIGIT = (1 << 32) - 1

State = Any  # anything that indexes int64 words: a pointer, an array or a list


@portable
def align(x: float, scale: int) -> tuple[int, int, int]:
    """Return the lowest limb of x * 2**scale, its digit there, and the rest: at most 2**52."""
    significand, exponent = decompose(x)
    position = exponent + scale - LOWEST
    shift = position & 31
    return position >> 5, (significand << shift) & _DIGIT, significand >> (32 - shift)


@portable
def add_word(state: State, limb: int, word: int) -> None:
    """Add any int64 at a limb. Counts as a deposit."""
    state[limb] += word & _DIGIT
    state[limb + 1] += word >> 32


@portable
def _deposit(state: State, x: float, scale: int) -> None:
    """Add x * 2**scale, changing three limbs by less than 2**32 each."""
    limb, digit, rest = align(x, scale)
    state[limb] += digit
    add_word(state, limb + 1, rest)


@portable
def add(state: State, x: float) -> None:
    if is_finite(x):
        _deposit(state, x, 0)
    else:
        state[FLAGS] |= special_flags(x)


@portable
def _deposit_product(state: State, m: int, n: int, scale: int) -> None:
    """Add m * n * 2**scale, for integers of up to 53 bits."""
    rounded = product(float(m), float(n))
    error = fma(float(m), float(n), -rounded)
    if rounded != 0:
        _deposit(state, rounded, scale)
    if error != 0:
        _deposit(state, error, scale)


@portable
def add_product(state: State, x: float, y: float) -> None:
    """Add x * y exactly. Counts as two deposits."""
    if is_finite(x) and is_finite(y):
        (m, e), (n, f) = decompose(x), decompose(y)
        _deposit_product(state, m, n, e + f)
    else:
        state[FLAGS] |= special_flags(x * y)


@portable
def add_scaled(state: State, count: int, exponent: int, factor: float) -> None:
    """Add count * 2**exponent * factor, for any int64 and a finite factor.

    The exponent is at least -1074, or for a factor of 1, -2160.
    """
    n, f = decompose(factor)
    for shift in range(0, 64, 32):
        half = count >> 32 if shift else count & _DIGIT
        _deposit_product(state, half, n, exponent + shift + f)


@portable
def clear(state: State) -> None:
    for word in range(WORDS):
        state[word] = 0


@portable
def carry(state: State, first: int, last: int) -> None:
    """Bring limbs first to last - 1 into [0, 2**32), leaving the sign in limb last."""
    for limb in range(first, last):
        state[limb + 1] += state[limb] >> 32
        state[limb] &= _DIGIT


@portable
def merge(state: State, other: State) -> None:
    """Add another state. Each is within half its deposits between carries."""
    for limb in range(LIMBS):
        state[limb] += other[limb]
    state[FLAGS] |= other[FLAGS]
    carry(state, 0, LIMBS - 1)


@portable
def _normalise(state: State) -> tuple[int, int, int]:
    """Turn the limbs into the digits of the sum's magnitude.

    Return the first and last that can be non-zero, with last < first for zero, and 1 if the sum
    was negative.
    """
    first, last = 0, LIMBS - 1
    while last > 0 and state[last - 1] == 0:
        last -= 1
    while first < last and state[first] == 0:
        first += 1
    if state[LIMBS - 1] != 0:
        last = LIMBS - 1
    carry(state, first, last)
    negative = 1 if state[last] < 0 else 0
    if negative:
        for limb in range(first, last + 1):
            state[limb] = -state[limb]
        carry(state, first, last)
    while last >= first and state[last] == 0:
        last -= 1
    return first, last, negative


@portable
def _leading_position(state: State, last: int) -> int:
    position = 32 * last + 31
    while state[last] >> (position & 31) == 0:
        position -= 1
    return position


@portable
def _bit(state: State, position: int) -> int:
    return int(state[position >> 5] >> (position & 31)) & 1 if position >= 0 else 0


@portable
def _any_bit_from(state: State, first: int, position: int) -> bool:
    """Say whether a bit is set at this position or below."""
    bits = state[position >> 5] & ((2 << (position & 31)) - 1) if position >= 0 else 0
    for limb in range(first, position >> 5):
        bits |= state[limb]
    return bool(bits != 0)


@portable
def _divide_step(remainder: int, bit: int, divisor: int) -> tuple[int, int]:
    remainder = 2 * remainder + bit
    digit = 1 if remainder >= divisor else 0
    return remainder - digit * divisor, digit


@portable
def quotient(state: State, divisor: int, second: int, fmt: Format) -> int:
    """Return the bits of the sum over two divisors (1 to 2**62), rounded once. Spends the state.

    The digits of one long division are the dividend of the next, until the rounding is known.
    """
    if state[FLAGS] != 0:
        return special_bits(state[FLAGS], fmt)
    first, last, negative = _normalise(state)
    if last < first:
        return 0
    position, leading, remainder, other = _leading_position(state, last), 0, 0, 0
    while leading >> fmt.precision == 0:
        remainder, digit = _divide_step(remainder, _bit(state, position), divisor)
        other, digit = _divide_step(other, digit, second)
        leading, position = 2 * leading + digit, position - 1
    sticky = remainder != 0 or other != 0 or _any_bit_from(state, first, position)
    return round_integer(negative, leading, sticky, position + 1 + LOWEST, fmt)


@portable
def result(state: State, divisor: int, fmt: Format) -> int:
    return quotient(state, divisor, 1, fmt)


@portable
def _shift_up(state: State, bits: int, first: int, last: int) -> None:
    """Multiply digits by 2**bits. The product lies between these limbs."""
    limbs, rest = bits >> 5, bits & 31
    for limb in range(last, first - 1, -1):
        upper = state[limb - limbs] if limb >= limbs else 0
        lower = state[limb - limbs - 1] if limb > limbs else 0
        state[limb] = (upper << rest | lower >> 32 - rest) & _DIGIT


@portable
def _subtract_if_fits(state: State, other: State, first: int, last: int) -> int:
    top = last
    while top > first and state[top] == other[top]:
        top -= 1
    if state[top] < other[top]:
        return 0
    for limb in range(first, last + 1):
        state[limb] -= other[limb]
    carry(state, first, last)
    return 1


@portable
def ratio(above: State, below: State, fmt: Format) -> tuple[int, bool]:
    """Return the bits of one sum over another, and whether that is not zero. Spends both."""
    if below[FLAGS] != 0:
        return special_bits(NOT_A_NUMBER, fmt), True
    (first, last, negative), (other_first, other_last, turns) = _normalise(above), _normalise(below)
    flags = above[FLAGS]
    if other_last < other_first:
        return special_bits(NOT_A_NUMBER, fmt), False
    if flags != 0:
        return special_bits(
            flags ^ NOT_A_NUMBER if turns and flags != NOT_A_NUMBER else flags, fmt
        ), True
    if last < first:
        return 0, True
    exponent = _leading_position(above, last) - _leading_position(below, other_last)
    first, last, leading = min(first, other_first), max(last, other_last) + 1, 0
    _shift_up(above, max(-exponent, 0), first, last)
    _shift_up(below, max(exponent, 0), first, last)
    while leading >> fmt.precision == 0:
        leading, exponent = 2 * leading + _subtract_if_fits(above, below, first, last), exponent - 1
        _shift_up(above, 1, first, last)
    sticky = _any_bit_from(above, first, 32 * last + 31)
    return round_integer(negative ^ turns, leading, sticky, exponent + 1, fmt), True


@portable
def square_root(state: State, divisor: int, second: int, fmt: Format) -> int:
    """Do as quotient() for the root of that quotient, which is not negative."""
    if state[FLAGS] != 0:
        return special_bits(state[FLAGS], fmt)
    first, last, _ = _normalise(state)
    if last < first:
        return 0
    position, root, remainder = _leading_position(state, last) | 1, 0, 0
    ours = theirs = 0  # what the two divisions leave
    while root >> fmt.precision == 0:  # a bit of the root for every two of the quotient
        for step in range(2):
            ours, digit = _divide_step(ours, _bit(state, position - step), divisor)
            theirs, digit = _divide_step(theirs, digit, second)
            remainder = 2 * remainder + digit
        digit = 1 if remainder > 4 * root else 0
        remainder -= digit * (4 * root + 1)
        root, position = 2 * root + digit, position - 2
    sticky = remainder | ours | theirs != 0 or _any_bit_from(state, first, position)
    return round_integer(0, root, sticky, (position + 1 + LOWEST) >> 1, fmt)


@portable
def add_multiple(state: State, other: State, factor: int, shift: int) -> None:
    """Add factor * 2**shift times another sum that is not negative. Spends the other."""
    first, last, _ = _normalise(other)
    for limb in range(first, last + 1):
        _deposit_product(state, other[limb], factor, 32 * limb + LOWEST + shift)


@portable
def subtract_square(state: State, other: State, shift: int) -> None:
    """Subtract 2**shift times the square of a sum of float64. Spends the other."""
    first, last, _ = _normalise(other)
    for i in range(first, last + 1):
        for j in range(first, last + 1):
            _deposit_product(state, -other[i], other[j], 32 * (i + j) + 2 * LOWEST + shift)


@portable
def finish(state: State, base: float, divisor: int, fmt: Format) -> int:
    """Return the bits of (sum + base) / divisor, or NaN for a mean of nothing. Spends the state."""
    if base != 0:
        add(state, base)
    if divisor == 0:
        state[FLAGS] = NOT_A_NUMBER
    return result(state, divisor, fmt)
