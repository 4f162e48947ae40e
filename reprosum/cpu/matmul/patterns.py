"""Settles the open entries that need no arithmetic: only where zeros, signs and infinities lie.

An entry is its bias alone if each product has a zero factor. It is not finite if any factor is not.
"""

import math
from typing import NamedTuple

from reprosum._core.formats import (
    MINUS_INFINITY,
    NOT_A_NUMBER,
    PLUS_INFINITY,
    is_finite,
    round_float,
    special_bits,
    special_flags,
)
from reprosum._core.machine import portable
from reprosum.cpu.common.layout import Result
from reprosum.cpu.matmul.product import Entries, Lines, bias_at, stretch_of
from reprosum.cpu.runtime.elements import format_of, item_size, read, read_integer, write_bits
from reprosum.cpu.runtime.jit import kernel
from reprosum.cpu.runtime.primitives import Floats, Words, as_floats, is_given, skip, stack_words
from reprosum.cpu.runtime.vectors import LANES, bits_below, broadcast, load
from reprosum.cpu.runtime.words import invoke
from reprosum.cpu.sums.exact import is_open

# Each 64 elements of a line have three words of bits. A NaN is special, and not non-zero.
_NON_ZERO, _NEGATIVE, _SPECIAL, _KINDS = range(4)
_GROUP, _SPAN, _COLUMNS = 16, 512, 512
_PITCH = _SPAN + LANES
_OVERLAPS = 4  # beside the flags of infinities


class Side(NamedTuple):
    lines: Lines
    pack: int  # its address
    bits: Words  # (64 elements, kind, line), for one item


@portable
def words_for(lines: Lines) -> int:
    return -(-lines.length // 64) * _KINDS * lines.rows


@kernel()
def describe(side: Side, item: int) -> int:
    """Fill in the bits of an item's lines. Return 1 if any element is special."""
    lines, packed, specials = side.lines, as_floats(stack_words(_GROUP * _PITCH)), 0
    for top in range(0, lines.rows, _GROUP):
        count = min(_GROUP, lines.rows - top)
        for start in range(0, lines.length, _SPAN):
            span = min(_SPAN, lines.length - start)
            invoke(side.pack, (stretch_of(lines, start, span), item, top, count, packed, _PITCH))
            for row in range(count):
                for first in range(0, span, 64):
                    non_zero = negative = special = 0
                    for i in range(0, min(64, span - first), LANES):
                        x = load(packed, row * _PITCH + first + i)
                        non_zero |= bits_below(broadcast(0.0), abs(x)) << i
                        negative |= bits_below(x, broadcast(0.0)) << i
                        special |= (bits_below(abs(x), broadcast(math.inf)) ^ 255) << i
                    own = skip(side.bits, (start + first) // 64 * _KINDS * lines.rows + top + row)
                    own[_NON_ZERO * lines.rows], own[_NEGATIVE * lines.rows] = non_zero, negative
                    own[_SPECIAL * lines.rows] = special
                    specials |= special
    return 1 if specials else 0


@portable
def _compare(
    left: Side, right: Side, at: tuple[int, int], count: int, is_tame: bool, flags: Words
) -> None:
    """Find the flags of some entries of a row, from (row, column) on."""
    rows, columns = left.lines.rows, right.lines.rows
    for i in range(count):
        flags[i] = 0
    for word in range(0, -(-left.lines.length // 64) * _KINDS, _KINDS):
        ours, theirs = (
            skip(left.bits, word * rows + at[0]),
            skip(right.bits, word * columns + at[1]),
        )
        non_zero, negative, special = ours[0], ours[_NEGATIVE * rows], ours[_SPECIAL * rows]
        for i in range(count if is_tame and non_zero else 0):
            flags[i] |= _OVERLAPS if non_zero & theirs[i] else 0
        for i in range(0 if is_tame else count):
            both, either = non_zero & theirs[i], special | theirs[_SPECIAL * columns + i]
            signs = negative ^ theirs[_NEGATIVE * columns + i]
            flags[i] |= (
                (_OVERLAPS if both else 0)
                | (MINUS_INFINITY if either & (signs | ~both) else 0)
                | (PLUS_INFINITY if either & ~(signs & both) else 0)
            )


@portable
def _write(out: Result, count: int, flags: Words, biases: Floats) -> int:
    size, fmt, left_open = item_size(out), format_of(out), 0
    for i in range(count):
        special = flags[i] & NOT_A_NUMBER | (
            0 if is_finite(biases[i]) else special_flags(biases[i])
        )
        bits = special_bits(special, fmt) if special else round_float(biases[i] + 0.0, fmt)
        is_known = (special != 0) | (flags[i] == 0)
        left_open += is_open(out, i) & (not is_known)
        write_bits(out, i * size, bits if is_known else read_integer(out, i * size))
    return left_open


@kernel("result")
def settle_by_pattern(
    entries: Entries, items: int, left: Side, right: Side, describer: int, few: int
) -> int:
    """Write what the patterns settle, and return how many stay open. Skip items with only a few."""
    (out, window, bias), left_open = entries, 0
    flags, biases = stack_words(_COLUMNS), as_floats(stack_words(_COLUMNS))
    for item in range(items):
        corner, found = skip(out, (window.first + item * window.item_stride) * item_size(out)), 0
        for row in range(window.rows):
            for i in range(window.columns):
                found += is_open(corner, row * window.row_stride + i)
        if found <= few:
            left_open += found
            continue
        is_tame = invoke(describer, (left, item)) + invoke(describer, (right, item)) == 0
        for column in range(0, window.columns, _COLUMNS):
            count = min(_COLUMNS, window.columns - column)
            for i in range(count):
                biases[i] = 0.0
            for row in range(window.rows):
                for i in range(count if is_given(bias.values) else 0):
                    biases[i] = read(bias_at(bias, item, row), (column + i) * bias.stride)
                _compare(left, right, (row, column), count, is_tame, flags)
                own = skip(corner, (row * window.row_stride + column) * item_size(out))
                left_open += _write(own, count, flags, biases)
    return left_open
