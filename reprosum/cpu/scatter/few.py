"""Adds a few rows to a large table in place, finding the cells that repeat by a hash.

It handles the plain case and nothing else. On a bad index or an open output it writes nothing.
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
    rarely,
    skip,
    stack_words,
)

Shape = tuple[int, ...]

MAX_TERMS = 4096
_PLANE = MAX_TERMS + 8
_LOW, _SLACK = _PLANE, 2 * _PLANE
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
def _update(table: Result, terms: Result, indices: Index, sizes: _Sizes) -> int:
    """A cell's estimates are kept in the places of its first row."""
    (rows, cells, columns, bits), size, fmt = sizes, item_size(table), format_of(table)
    words, named = stack_words(3 * _PLANE), stack_words(MAX_TERMS)
    planes, buckets = as_floats(words), as_shorts(stack_words(_SPARSENESS * MAX_TERMS // 4))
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
    for i in range(rows * columns):
        planes[i], planes[_LOW + i] = estimate.two_sum(planes[i], read(terms, i * size))
        planes[_SLACK + i] = 0.0
    for i in range(1 << bits):
        buckets[i] = 0
    for row in range(rows):
        first = _first_row(named, row, buckets, bits)
        if rarely(first != row):
            for i in range(columns):
                own, term = (
                    skip(planes, first * columns + i),
                    read(terms, (row * columns + i) * size),
                )
                own[0], own[_LOW], own[_SLACK] = estimate.absorb(
                    own[0], own[_LOW], own[_SLACK], term
                )
    left_open = 0
    for i in range(rows * columns):
        words[i], proved = estimate.settle(planes[i], planes[_LOW + i], planes[_SLACK + i], fmt)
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
) -> Callable[[Any, Any, Any], int] | None:
    """Return an update along the first axis, if these suit. dtypes are the terms' and the index's.

    It takes the three operands, as contiguous arrays or addresses, and returns 0 if it is done.
    """
    if (
        dtypes[0].kind not in "fV"
        or not dtypes[0].isnative
        or not 0 < math.prod(source) <= MAX_TERMS
    ):
        return None
    if table[1:] != source[1:] or index != source[:1]:
        return None
    bits = (_SPARSENESS * source[0] - 1).bit_length()
    sizes = _Sizes(source[0], table[0], math.prod(source[1:]), bits)
    run = _update[tuple(map(encoding_of, dtypes))].run
    return lambda table, terms, indices: run((table, terms, indices, sizes))
