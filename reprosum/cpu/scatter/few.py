"""Adds a few rows to a large table in place, finding the cells that repeat by a hash.

It handles plain sums and nothing else. On a bad index or an open output it writes nothing.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from reprosum._core.machine import portable
from reprosum._core.summation import estimate
from reprosum._jobs.dtypes import DType, encoding_of
from reprosum.cpu.common.layout import Index, Result
from reprosum.cpu.runtime.elements import format_of, item_size, read, read_integer, write_bits
from reprosum.cpu.runtime.jit import kernel
from reprosum.cpu.runtime.primitives import (
    Words,
    as_floats,
    as_shorts,
    in_range,
    rarely,
    skip,
    stack_words,
)
from reprosum.cpu.runtime.room import Room, scratch

Shape = tuple[int, ...]

MAX_ROWS, MAX_TERMS = 4096, 1 << 16
_GAP = 8  # between the planes of the estimates
_GOLDEN = 0x9E3779B97F4A7C15 - (1 << 64)
# With this many buckets a row, a search seldom takes a second step.
_SPARSENESS = 8


class _Sizes(NamedTuple):
    rows: int
    cells: int
    columns: int
    bucket_bits: int


@portable
def _first_row(named: Words, row: int, buckets: Any, bits: int) -> int:
    """Return the first row that names this one's cell. A bucket holds such a row plus 1, or 0."""
    at = named[row] * _GOLDEN >> (64 - bits)
    while True:
        at &= (1 << bits) - 1
        found = np.int64(buckets[at]) - 1
        if not rarely(found >= 0):
            buckets[at] = row + 1
            return row
        if named[found] == named[row]:
            return found  # type: ignore[return-value]
        at += 1


@kernel("result", "index")
def _update(
    table: Result, terms: Result, indices: Index, sizes: _Sizes, alpha: float, room: Room
) -> int:
    """A cell's estimates are kept in the places of its first row."""
    (rows, cells, columns, bits), size, fmt = sizes, item_size(table), format_of(table)
    words, named = scratch(room, 3 * (rows * columns + _GAP)), stack_words(MAX_ROWS)
    planes, buckets = as_floats(words), as_shorts(stack_words(_SPARSENESS * MAX_ROWS // 4))
    low, slack = rows * columns + _GAP, 2 * (rows * columns + _GAP)
    for row in range(rows):
        named[row] = read_integer(indices, row * item_size(indices))
        if not in_range(named[row], cells):
            return 1
    if columns == 1:
        for row in range(rows):
            planes[row] = read(table, named[row] * size)
    else:
        for row in range(rows):
            for i in range(columns):
                planes[row * columns + i] = read(table, (named[row] * columns + i) * size)
    if alpha == 1:
        for i in range(rows * columns):
            planes[i], planes[low + i] = estimate.two_sum(planes[i], read(terms, i * size))
            planes[slack + i] = 0.0
    else:
        for i in range(rows * columns):
            term = estimate.scale(read(terms, i * size), 0.0, 0.0, alpha)
            planes[i], planes[low + i], planes[slack + i] = estimate.absorb(
                term[0], term[1], term[2], planes[i]
            )
    for i in range(1 << bits):
        buckets[i] = 0
    for row in range(rows):
        first = _first_row(named, row, buckets, bits)
        if rarely(first != row):
            for i in range(columns):
                own = skip(planes, first * columns + i)
                term = read(terms, (row * columns + i) * size), 0.0, 0.0
                if alpha != 1:
                    term = estimate.scale(term[0], 0.0, 0.0, alpha)
                own[0], own[low], own[slack] = estimate.merge(own[0], own[low], own[slack], term)
    left_open = 0
    for i in range(rows * columns):
        high, rest, doubt = planes[i], planes[low + i], planes[slack + i]
        if alpha == 1:
            words[i], proved = estimate.settle(high, rest, doubt, fmt)
        else:  # a factor such as 0.1 brings many sums within a hair of a tie
            words[i], proved = estimate.settle_closely(high, rest, doubt, fmt)
        left_open += not proved
    # Backwards, so that each cell ends with what its first row holds.
    if columns == 1:
        for row in range(-1 if left_open else rows - 1, -1, -1):
            write_bits(table, named[row] * size, words[row])
    else:
        for row in range(-1 if left_open else rows - 1, -1, -1):
            for i in range(columns):
                write_bits(table, (named[row] * columns + i) * size, words[row * columns + i])
    return left_open


def update(
    operands: tuple[Any, Any, Any],
    shapes: tuple[Shape, Shape, Shape],
    dtypes: tuple[DType, DType],
    alpha: float,
) -> bool:
    """Try an update along the first axis, with a factor that estimate.can_scale allows.

    The operands are the table, the terms and the index, as contiguous arrays or addresses. dtypes
    are the terms' and the index's. Say whether it is done.
    """
    (table, source, index), (dtype, entries) = shapes, dtypes
    terms = math.prod(source)
    if not (dtype.kind in "fV" and dtype.isnative and 0 < terms <= MAX_TERMS):
        return False
    if table[1:] != source[1:] or index != source[:1] or index[0] > MAX_ROWS:
        return False
    sizes = index[0], table[0], terms // index[0], (_SPARSENESS * index[0] - 1).bit_length()
    return not _update[encoding_of(dtype), encoding_of(entries)].run((*operands, sizes, alpha))
