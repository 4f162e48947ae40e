"""Adds a few rows to a large table in place, finding the cells that repeat by a hash.

It handles plain sums and nothing else. On a bad index or an open output it writes nothing.
"""

import functools
import math
from collections.abc import Callable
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
    is_given,
    rarely,
    skip,
    stack_words,
)

Shape = tuple[int, ...]

MAX_ROWS, MAX_TERMS = 4096, 1 << 16
# The estimates of no more terms than rows can be are kept on the stack. A gap parts their planes.
_GAP = 8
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
    table: Result, terms: Result, indices: Index, sizes: _Sizes, alpha: float, room: Words
) -> int:
    """A cell's estimates are kept in the places of its first row."""
    (rows, cells, columns, bits), size, fmt = sizes, item_size(table), format_of(table)
    on_stack, named = stack_words(3 * (MAX_ROWS + _GAP)), stack_words(MAX_ROWS)
    words = room if is_given(room) else on_stack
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


@functools.lru_cache(maxsize=1024)
def prepare(
    table: Shape, source: Shape, index: Shape, dtypes: tuple[DType, DType]
) -> Callable[[Any, Any, Any, float], int] | None:
    """Return an update along the first axis, if these suit. dtypes are the terms' and the index's.

    It takes the three operands, as contiguous arrays or addresses, and a factor that
    estimate.can_scale allows. It returns 0 if it is done.
    """
    if (
        dtypes[0].kind not in "fV"
        or not dtypes[0].isnative
        or not 0 < math.prod(source) <= MAX_TERMS
    ):
        return None
    if table[1:] != source[1:] or index != source[:1] or source[0] > MAX_ROWS:
        return None
    bits = (_SPARSENESS * source[0] - 1).bit_length()
    sizes = _Sizes(source[0], table[0], math.prod(source[1:]), bits)
    run = _update[tuple(map(encoding_of, dtypes))].run
    if math.prod(source) <= MAX_ROWS:
        return lambda table, terms, indices, alpha: run((table, terms, indices, sizes, alpha, None))
    words = 3 * (math.prod(source) + _GAP)
    return lambda *given: run((*given[:3], sizes, given[3], np.empty(words, np.int64)))
