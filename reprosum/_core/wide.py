"""Rung 3: an integer accumulator wide enough for any sum of products of two float64.

A state is WORDS int64: limb i is worth 2**(32 * i + LOWEST), and the last word holds the flags
of non-finite terms. All zeros is the empty sum. Limbs take 2**30 deposits between carries.
"""

from typing import Any

from reprosum._core.formats import (
    Format,
    decompose,
    is_finite,
    round_integer,
    special_bits,
    special_flags,
)
from reprosum._core.machine import fma, portable

# Products end at 2**-2148, and decompose() writes their parts with up to 52 zeros below that.
LOWEST = -2208
# Products are under 2**2048; a count takes 64 bits more, and the sign a limb of its own.
LIMBS = (2048 + 64 - LOWEST) // 32 + 2
FLAGS = LIMBS
WORDS = LIMBS + 1
DEPOSITS_BETWEEN_CARRIES = 1 << 30

_DIGIT = (1 << 32) - 1

State = Any  # anything that indexes int64 words: a pointer, an array or a list


@portable
def _deposit(state: State, x: float, scale: int) -> None:
    """Add x * 2**scale, changing three limbs by less than 2**32 each."""
    significand, exponent = decompose(x)
    position = exponent + scale - LOWEST
    limb, shift = position >> 5, position & 31
    upper = significand >> (32 - shift)
    state[limb] += (significand << shift) & _DIGIT
    state[limb + 1] += upper & _DIGIT
    state[limb + 2] += upper >> 32


@portable
def add(state: State, x: float) -> None:
    if is_finite(x):
        _deposit(state, x, 0)
    else:
        state[FLAGS] |= special_flags(x)


@portable
def add_product(state: State, x: float, y: float) -> None:
    """Add x * y exactly. Counts as two deposits."""
    if not (is_finite(x) and is_finite(y)):
        state[FLAGS] |= special_flags(x * y)
        return
    # The significands' product can neither overflow nor underflow.
    (m, e), (n, f) = decompose(x), decompose(y)
    product = fma(float(m), float(n), 0.0)
    error = fma(float(m), float(n), -product)
    if product != 0:
        _deposit(state, product, e + f)
    if error != 0:
        _deposit(state, error, e + f)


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
def _round_quotient(
    state: State, first: int, top: int, negative: int, divisor: int, fmt: Format
) -> int:
    """Divide carried, non-zero limbs bit by bit, until the rounding is known."""
    position = 32 * top + 31
    while state[top] >> (position & 31) == 0:
        position -= 1
    quotient = remainder = 0
    while quotient >> fmt.precision == 0:
        bit = (state[position >> 5] >> (position & 31)) & 1 if position >= 0 else 0
        remainder = 2 * remainder + bit
        digit = 1 if remainder >= divisor else 0
        remainder -= digit * divisor
        quotient = 2 * quotient + digit
        position -= 1
    if position >= 0:
        remainder |= state[position >> 5] & ((2 << (position & 31)) - 1)
        for limb in range(first, position >> 5):
            remainder |= state[limb]
    return round_integer(negative, quotient, remainder != 0, position + 1 + LOWEST, fmt)


@portable
def result(state: State, divisor: int, fmt: Format) -> int:
    """Return the bits of the sum over divisor (1 to 2**62), rounded once. Spends the state."""
    if state[FLAGS] != 0:
        return special_bits(state[FLAGS], fmt)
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
    return _round_quotient(state, first, last, negative, divisor, fmt) if last >= first else 0
