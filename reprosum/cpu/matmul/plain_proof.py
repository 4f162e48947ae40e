"""Settles the entries of one float64 product at level 0, from the norms of their lines."""

from typing import NamedTuple

from reprosum._core.formats import FLOAT32, is_finite, special_bits, special_flags
from reprosum._core.machine import multiply_add, portable
from reprosum._core.summation import estimate, slices
from reprosum.cpu.common.layout import Result
from reprosum.cpu.matmul.product import Entries, bias_at
from reprosum.cpu.runtime.elements import format_of, item_size, read, write_bits
from reprosum.cpu.runtime.jit import kernel
from reprosum.cpu.runtime.primitives import Floats, as_floats, is_given, skip, stack_words
from reprosum.cpu.runtime.singles import any_bit_set, write_and_compare
from reprosum.cpu.runtime.vectors import LANES, broadcast, load

MAX_COLUMNS = 2048
# For each column the prover holds its norm, its bias, and numbers just below and above that.
_PLANE = MAX_COLUMNS + 3 * LANES
_BIAS, _BELOW, _ABOVE = _PLANE, 2 * _PLANE, 3 * _PLANE


class Sums(NamedTuple):
    """The product of some rows of one item."""

    values: Floats
    pitch: int
    roundings: Floats  # for each row, the most that a term has met
    row_squares: Floats
    column_squares: Floats


@portable
def _prove_singles(out: Result, count: int, sums: Floats, columns: Floats, reach: float) -> bool:
    """Write whole vectors of entries, if none is in doubt. Only a bias may be infinite."""
    differences = broadcast(0.0)
    for i in range(0, count, LANES):
        total, norms = load(sums, i), load(columns, i)
        below = multiply_add(broadcast(-reach), norms, total) + load(columns, _BELOW + i)
        above = multiply_add(broadcast(reach), norms, total) + load(columns, _ABOVE + i)
        differences = write_and_compare(out, 4 * i, (below, above), differences)
    return not any_bit_set(differences)


@portable
def _note_bias(value: float, columns: Floats, i: int) -> None:
    margin = abs(value) * estimate.FOUR_ROUNDOFFS if is_finite(value) else 0.0
    columns[_BIAS + i], columns[_BELOW + i], columns[_ABOVE + i] = (
        value,
        value - margin,
        value + margin,
    )


@kernel("result")
def prove_by_norms(entries: Entries, item: int, top: int, rows: int, sums: Sums) -> int:
    """Write those rows of an item, and return how many entries are open."""
    (first, item_stride, row_stride, _, count), bias = entries.window, entries.bias
    columns, left_open, is_tame = as_floats(stack_words(4 * _PLANE)), 0, True
    size, fmt = item_size(entries.out), format_of(entries.out)
    for i in range(count):
        columns[i] = slices.norm_bound(sums.column_squares[i])
        _note_bias(0.0, columns, i)
        is_tame &= is_finite(columns[i])
    for row in range(rows):
        if is_given(bias.values) and (row == 0 or bias.row_stride != 0):
            values = bias_at(bias, item, top + row)
            for i in range(count):
                _note_bias(read(values, i * bias.stride), columns, i)
                is_tame &= columns[_BIAS + i] == columns[_BIAS + i]
        out = skip(entries.out, (first + item * item_stride + (top + row) * row_stride) * size)
        own, norm = skip(sums.values, row * sums.pitch), slices.norm_bound(sums.row_squares[row])
        slack, done = slices.slack_per_norm(sums.roundings[row]) * norm, 0
        # An exact sum may well be a tie, which no interval settles.
        if fmt.precision == FLOAT32.precision and is_tame and slack > 0 and is_finite(norm):
            reach = 2.25 * slack + norm * estimate.FOUR_ROUNDOFFS
            done = count & -LANES if _prove_singles(out, count & -LANES, own, columns, reach) else 0
        out, own, rest = skip(out, done * size), skip(own, done), skip(columns, done)
        for i in range(count - done):
            total, error = estimate.two_sum(own[i], rest[_BIAS + i])
            bits, proved = estimate.settle_sum(total, error, slack * rest[i], fmt)
            # Nothing overflows at this level, so a sum that is not finite is right.
            other = estimate.OPEN if is_finite(total) else special_bits(special_flags(total), fmt)
            write_bits(out, i * size, bits if proved else other)
            left_open += is_finite(total) & (not proved)
    return left_open
