"""The K-fold binned sum of Demmel and Nguyen, with ReproBLAS's bins and final additions.

Bin i has the unit 2**(985 - 40 * i). A state is int64 words: a header, K totals in units of
their bins, and K carries in 2**50 units. deposit() touches no carry, so a table of sums with
at most MAX_DEPOSITS terms each leaves the carries out.

The header is the top bin, or EMPTY. Once a non-finite term is met it is SPECIAL plus the flags,
and the totals no longer matter.
"""

from typing import Any

from reprosum._core.formats import (
    Format,
    exponent_field,
    is_finite,
    power_of_two,
    round_float,
    special_bits,
    special_flags,
)
from reprosum._core.machine import bits_float, float_bits, portable, set_last_bit

MIN_FOLD, MAX_FOLD = 2, 52
MAX_WORDS = 1 + 2 * MAX_FOLD
LAST_BIN = 51
EMPTY = LAST_BIN + 1
SPECIAL = -4
# A digit is at most 2**39, and a carried total is under 2**50.
MAX_DEPOSITS = (1 << 24) - (1 << 12)

_CARRY_BITS = 50
_HALF_BITS = _CARRY_BITS // 2
_HALF_MASK = (1 << _HALF_BITS) - 1
_ONE_BIN_DOWN, _HALF_A_BIN_UP = power_of_two(-40), power_of_two(39)
# The final additions run scaled down through this bin. Later bins cannot undo an overflow.
_LAST_SCALED_BIN, _SCALE_BITS = 24, 128

State = Any  # anything that indexes int64 words: a pointer, an array or a list


@portable
def top_bin(field: int) -> int:
    """Return the first bin in which a finite term with this exponent field can have a digit."""
    return ((2046 - field) * 1639) >> 16  # equals (2046 - field) // 40 over that range


@portable
def anchor(index: int) -> float:
    """Return 1.5 * 2**52 units of any bin but 0, whose anchor would overflow."""
    return bits_float(((2060 - 40 * min(index, LAST_BIN)) << 52) | (1 << 51))


@portable
def limit(top: int) -> float:
    """Return the magnitude below which terms have no digit before bin top, for top >= 1."""
    return power_of_two(1024 - 40 * top)


@portable
def split(x: float, bin_anchor: float) -> tuple[float, float]:
    """Return x rounded to a bin's grid, ties away from zero, and the exact remainder.

    |x| is at most 2**39 units, so a tie has an even significand: setting the last bit moves
    ties outwards and changes no other rounding. Serves SIMD vectors too.
    """
    on_grid = (set_last_bit(x) + bin_anchor) - bin_anchor
    return on_grid, x - on_grid


@portable
def add_digit(total: float, x: float) -> tuple[float, float]:
    """Add what split() puts on the grid to a total, and return that and the remainder.

    The total is the bin's anchor plus under 2**11 digits, so it rounds as the anchor does.
    """
    added = set_last_bit(x) + total
    return added, x - (added - total)


@portable
def units(on_grid: float, bin_anchor: float) -> int:
    """Return a multiple of a bin's unit, at most 2**51 of them, as an integer."""
    return float_bits(on_grid + bin_anchor) - float_bits(bin_anchor)


@portable
def take_digit(x: float, bin_anchor: float) -> tuple[int, float]:
    """Return the digit of x in a bin, and the remainder."""
    on_grid, rest = split(x, bin_anchor)
    return units(on_grid, bin_anchor), rest


@portable
def take_digit_of_bin_zero(x: float) -> tuple[int, float]:
    """Do as take_digit() by scaling into bin 1; a term that underflows there has no digit."""
    on_grid = split(x * _ONE_BIN_DOWN, anchor(1))[0]
    half = on_grid * _HALF_A_BIN_UP  # the whole can be 2**1024
    return units(on_grid, anchor(1)), (x - half) - half


@portable
def cut_in(x: float, index: int) -> tuple[int, float]:
    """Do as take_digit() for the bin of this number."""
    return take_digit(x, anchor(index)) if index else take_digit_of_bin_zero(x)


@portable
def clear(state: State, words: int) -> None:
    state[0] = EMPTY
    for word in range(1, words):
        state[word] = 0


@portable
def _shift_down(state: State, start: int, fold: int, bins: int) -> None:
    for k in range(fold - 1, -1, -1):
        state[start + k] = state[start + k - bins] if k >= bins else 0


@portable
def raise_top(state: State, fold: int, top: int, carries: bool) -> None:
    """Make room for terms that start in bin top. Earlier terms have no digit in the new bins."""
    bins = state[0] - top
    if bins > 0:
        state[0] = top
        _shift_down(state, 1, fold, bins)
        if carries:
            _shift_down(state, 1 + fold, fold, bins)


@portable
def note_special(state: State, flags: int) -> None:
    state[0] = min(state[0], 0) & ~SPECIAL | SPECIAL | flags


@portable
def deposit(state: State, fold: int, x: float, carries: bool) -> None:
    """Add a term."""
    if not is_finite(x):
        note_special(state, special_flags(x))
        return
    raise_top(state, fold, top_bin(exponent_field(x)), carries)
    top, first = state[0], 0
    if top <= 0:
        if top < 0:
            return
        digit, x = take_digit_of_bin_zero(x)
        state[1] += digit
        first = 1
    for k in range(first, fold):
        digit, x = take_digit(x, anchor(top + k))
        state[1 + k] += digit


@portable
def carry(state: State, fold: int) -> None:
    """Bring each total into [0, 2**50)."""
    for k in range(1, fold + 1):
        state[k + fold] += state[k] >> _CARRY_BITS
        state[k] &= (1 << _CARRY_BITS) - 1


@portable
def halves(total: int, carried: int) -> tuple[int, int]:
    """Return a bin's content as two words, each of which 2**37 terms cannot overflow."""
    return total & _HALF_MASK, (total >> _HALF_BITS) + (carried << _HALF_BITS)


@portable
def set_bin(state: State, fold: int, k: int, low: int, high: int) -> None:
    """Give the k-th bin from the top the content that these sums of halves() stand for."""
    state[1 + k] = (low & ((1 << _CARRY_BITS) - 1)) + ((high & _HALF_MASK) << _HALF_BITS)
    state[1 + fold + k] = (low >> _CARRY_BITS) + (high >> _HALF_BITS)


@portable
def merge(state: State, fold: int, other: State, other_carries: bool) -> None:
    """Add another state to one that has been carried."""
    if other[0] < 0:
        note_special(state, other[0] & ~SPECIAL)
    elif state[0] >= 0:
        raise_top(state, fold, other[0], True)
        bins = other[0] - state[0]
        for k in range(1, fold + 1 - bins):
            state[k + bins] += other[k]
            if other_carries:
                state[k + bins + fold] += other[k + fold]
        carry(state, fold)


@portable
def _in_units(count: int, index: int, shift: int) -> float:
    """Return count * 2**shift units of a bin, in two exact steps: a unit can be subnormal."""
    exponent = 985 - 40 * min(index, LAST_BIN) + shift
    return float(count) * power_of_two(exponent >> 1) * power_of_two(exponent - (exponent >> 1))


@portable
def result(state: State, fold: int, fmt: Format) -> int:
    """Return the sum's bits: ReproBLAS's float64, then rounded to fmt."""
    top = state[0]
    if top < 0:
        return special_bits(top & ~SPECIAL, fmt)
    carry(state, fold)
    total, shift = 0.0, -_SCALE_BITS if top <= _LAST_SCALED_BIN else 0
    for k in range(fold + 1):
        if shift != 0 and top + k > _LAST_SCALED_BIN:
            total, shift = total * power_of_two(_SCALE_BITS), 0
        if k < fold:
            total += _in_units(state[1 + fold + k], top + k, _CARRY_BITS + shift)
        if k > 0:
            total += _in_units(state[k], top + k - 1, shift)
    return round_float(total * power_of_two(-shift), fmt)
