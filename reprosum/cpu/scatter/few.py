"""Adds a few rows to a large table in place, finding the cells that repeat by a hash.

It handles exact sums and nothing else. On a bad index or an open output it writes nothing.
"""

from typing import Any, NamedTuple

import numpy as np

from reprosum._core.machine import portable
from reprosum._core.summation import estimate
from reprosum._core.summation.estimate import is_normal
from reprosum._jobs.dtypes import Array
from reprosum.cpu.common.axes import joined
from reprosum.cpu.common.layout import Index, Result
from reprosum.cpu.runtime.elements import format_of, item_size, read, read_integer, write_bits
from reprosum.cpu.runtime.jit import find, kernel
from reprosum.cpu.runtime.primitives import (
    Words,
    address_of,
    as_floats,
    as_shorts,
    in_range,
    rarely,
    skip,
    stack_words,
)
from reprosum.cpu.runtime.room import Room, scratch
from reprosum.cpu.runtime.shared import Setting
from reprosum.cpu.runtime.views import View, count_of, size_of
from reprosum.cpu.runtime.words import invoke

_MAX_ROWS, MAX_TERMS = 4096, Setting("most terms of a few rows", 1 << 16)
# Up to this many terms, it repays even if most cells repeat.
_TINY = 512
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
    """Add the rows, and return 0 if that is done.

    A cell's estimates are kept in the places of its first row.
    """
    (rows, cells, columns, bits), size, fmt = sizes, item_size(table), format_of(table)
    words, named = scratch(room, 3 * (rows * columns + _GAP)), stack_words(_MAX_ROWS)
    planes, buckets = as_floats(words), as_shorts(stack_words(_SPARSENESS * _MAX_ROWS // 4))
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


@portable
def _is_contiguous(x: View) -> bool:
    size, stride = joined(x, 0, x.ndim)
    return size == 1 or (size > 0 and stride == size_of(x.code))


@portable
def _are_apart(x: View, y: View) -> bool:
    gap = address_of(y.data) - address_of(x.data)
    return not -count_of(y) * size_of(y.code) < gap < count_of(x) * size_of(x.code)


@kernel()
def _try(room: Room, table: View, terms: View, index: View, alpha: float) -> int:
    """Update the table if the arrays suit, and return 0 if that is done."""
    count, suits = count_of(terms), (table.ndim == terms.ndim > 0) & (index.ndim == 1)
    for axis in range(1, terms.ndim * suits):
        suits &= table.shape[axis] == terms.shape[axis]
    if not (suits and 0 < count <= MAX_TERMS.value and index.shape[0] == terms.shape[0]):
        return 1
    rows, cells, bits = terms.shape[0], table.shape[0], 1
    suits = (rows <= _MAX_ROWS) & ((cells > rows) | (count <= _TINY)) & is_normal(alpha)
    suits &= _is_contiguous(table) & _is_contiguous(terms) & _is_contiguous(index)
    if not suits & _are_apart(table, terms) & _are_apart(table, index):
        return 1
    while 1 << bits < _SPARSENESS * rows:
        bits += 1
    given = (
        table.data,
        terms.data,
        index.data,
        _Sizes(rows, cells, count // rows, bits),
        alpha,
        room,
    )
    return invoke(find(_update, table.code, index.code), given)


def add_rows(table: Array, terms: Array, index: Array, alpha: float) -> bool:
    """Try an update of a writable table along its first axis, and say whether it is done."""
    dtype = table.dtype
    are_alike = dtype.kind in "fV" and dtype.isnative and terms.dtype == dtype
    return are_alike and index.dtype.kind in "iu" and not _try[()].run((table, terms, index, alpha))
