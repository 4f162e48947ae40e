"""Finds the row that holds each cell's maximum or minimum."""

from typing import NamedTuple

import numpy as np

from reprosum._core.formats import infinity_bits
from reprosum._core.machine import portable
from reprosum._jobs.dtypes import Array, encoding_of, is_integral
from reprosum.cpu.common.layout import Source
from reprosum.cpu.runtime import teams
from reprosum.cpu.runtime.elements import item_size, read_integer, write_bits
from reprosum.cpu.runtime.jit import kernel
from reprosum.cpu.runtime.primitives import Words, as_halves, prefetch, skip, stack_words
from reprosum.cpu.runtime.room import CACHE_LINE
from reprosum.cpu.scatter.grouping import sorted_rows

_MOST, _MOST_HALF = (1 << 63) - 1, (1 << 31) - 1
_STRIP, _ROWS_AHEAD = 256, 12


class _Order(NamedTuple):
    """Turns an element's bits into an integer that is greatest for the one wanted."""

    sign: int
    magnitude: int
    infinity: int  # a greater magnitude is NaN, which always wins
    flip: int


class _Cells(NamedTuple):
    source: Source
    columns: int
    length: int
    offsets: Words
    rows: Words  # in the order of their cells
    values: Source
    chosen: Words


@portable
def _key(order: _Order, bits: int, size: int) -> int:
    """Return an element's rank as an integer.

    Narrow floats take 32 bits, of which a vector holds twice as many.
    """
    if size == 8:
        magnitude = bits & order.magnitude
        key = (~magnitude if bits & order.sign else magnitude) ^ order.flip
        return _MOST if magnitude > order.infinity else key
    half = np.int32(bits & order.magnitude)
    ordered = np.int32(
        np.int32(~half if np.int32(bits & order.sign) else half) ^ np.int32(order.flip)
    )
    return int(np.int32(_MOST_HALF) if half > np.int32(order.infinity) else ordered)


@portable
def _scan(
    cells: _Cells, order: _Order, cell: int, column: int, width: int, best: Words, chosen: Words
) -> None:
    size, start = item_size(cells.source), cells.offsets[cell]
    for i in range(width):
        best[i], chosen[i] = -_MOST - 1 if size == 8 else -_MOST_HALF - 1, cells.rows[start]
    for at in range(start, cells.offsets[cell + 1]):
        row, ahead = cells.rows[at], cells.rows[min(at + _ROWS_AHEAD, cells.length - 1)]
        for step in range(0, width * size, CACHE_LINE):
            prefetch(cells.source, (ahead * cells.columns + column) * size + step)
        line = skip(cells.source, (row * cells.columns + column) * size)
        for i in range(width):
            key, old = _key(order, read_integer(line, i * size), size), best[i]
            chosen[i] = row if key > old else chosen[i]
            best[i] = max(key, old)


@portable
def _finish(
    cells: _Cells, order: _Order, first: int, last: int, best: Words, chosen: Words
) -> None:
    size = item_size(cells.source)
    for cell in range(first, last):
        is_empty = cells.offsets[cell] == cells.offsets[cell + 1]
        for column in range(0, cells.columns, _STRIP):
            width, at = min(_STRIP, cells.columns - column), cell * cells.columns + column
            if not is_empty:
                _scan(cells, order, cell, column, width, best, chosen)
            for i in range(width):
                row = cells.length if is_empty else chosen[i]
                offset = (row * cells.columns + column + i) * size
                write_bits(
                    cells.values,
                    (at + i) * size,
                    0 if is_empty else read_integer(cells.source, offset),
                )
                cells.chosen[at + i] = row


@kernel("source")
def _find(cells: _Cells, order: _Order, first: int, last: int) -> int:
    best, chosen = stack_words(_STRIP), stack_words(_STRIP)
    if item_size(cells.source) < 8 and cells.length <= _MOST_HALF:
        _finish(cells, order, first, last, as_halves(best), as_halves(chosen))
    else:
        _finish(cells, order, first, last, best, chosen)
    return 0


def find_extremes(x: Array, index: Array, count: int, is_max: bool) -> tuple[Array, Array]:
    """Return each cell's value and its row, or 0 and len(x) if it is empty.

    x is real and (row, column), and the index is in range. -0 is below +0, and of equal terms the
    first wins.
    """
    dtype, flip = x.dtype if x.dtype.isnative else x.dtype.newbyteorder("="), 0 if is_max else -1
    if is_integral(dtype):
        x, top = x.astype(np.int64, order="C"), _MOST if dtype.kind == "u" else -1
        order = _Order(0, -1, _MOST, flip ^ ~top)
    else:
        x, fmt = np.ascontiguousarray(x, dtype), encoding_of(dtype).format
        magnitude = (1 << fmt.bits - 1) - 1
        order = _Order(~magnitude, magnitude, infinity_bits(fmt), flip)
    values, chosen = (np.empty((count, x.shape[1]), each) for each in (x.dtype, np.int64))
    if values.size:
        cells = _Cells(x, x.shape[1], len(x), *sorted_rows(index, count), values, chosen)
        teams.run_over(_find[encoding_of(x.dtype)], (cells, order), count, x.size)
    return values.astype(dtype, copy=False), chosen
