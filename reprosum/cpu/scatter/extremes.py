"""Finds the row that holds each cell's maximum or minimum."""

from typing import NamedTuple

import numpy as np

from reprosum._core.formats import infinity_bits
from reprosum._jobs.dtypes import Array, encoding_of, is_integral
from reprosum.cpu.common import schedule
from reprosum.cpu.common.layout import Source
from reprosum.cpu.runtime import pool
from reprosum.cpu.runtime.elements import item_size, read_integer
from reprosum.cpu.runtime.jit import kernel
from reprosum.cpu.runtime.primitives import Words, prefetch, skip, stack_words
from reprosum.cpu.runtime.recording import CACHE_LINE
from reprosum.cpu.scatter.indices import sort_by_cell

_MOST = (1 << 63) - 1
_STRIP, _ROWS_AHEAD = 256, 6


class _Order(NamedTuple):
    """Turns an element's bits into an integer that is greatest for the one wanted."""

    sign: int
    magnitude: int
    infinity: int  # a greater magnitude is NaN, which always wins
    flip: int


@kernel("source")
def _find(
    source: Source,
    columns: int,
    order: _Order,
    offsets: Words,
    rows: Words,
    out: Words,
    first: int,
    last: int,
) -> int:
    size, best, chosen = item_size(source), stack_words(_STRIP), stack_words(_STRIP)
    for cell in range(first, last):
        for column in range(0, columns if offsets[cell] < offsets[cell + 1] else 0, _STRIP):
            width = min(_STRIP, columns - column)
            for i in range(width):
                best[i], chosen[i] = -_MOST - 1, rows[offsets[cell]]
            for at in range(offsets[cell], offsets[cell + 1]):
                row, ahead = rows[at], rows[min(at + _ROWS_AHEAD, offsets[last] - 1)]
                for step in range(0, width * size, CACHE_LINE):
                    prefetch(source, (ahead * columns + column) * size + step)
                line = skip(source, (row * columns + column) * size)
                for i in range(width):
                    bits = read_integer(line, i * size)
                    magnitude = bits & order.magnitude
                    key = (~magnitude if bits & order.sign else magnitude) ^ order.flip
                    key = _MOST if magnitude > order.infinity else key
                    chosen[i] = row if key > best[i] else chosen[i]
                    best[i] = max(key, best[i])
            for i in range(width):
                out[cell * columns + column + i] = chosen[i]
    return 0


def rows_of_extremes(x: Array, index: Array, cells: int, is_max: bool) -> Array:
    """x is real and (row, column), and the index is in range. An empty cell gets len(x).

    -0 is below +0, and of equal terms the first wins.
    """
    out, flip = np.full((cells, x.shape[1]), len(x)), 0 if is_max else -1
    if not (out.size and len(x)):
        return out
    if is_integral(x.dtype):
        top = np.int64(-_MOST - 1 if x.dtype.kind == "u" else 0)
        x, order = x.astype(np.int64, order="C") ^ top, _Order(0, -1, _MOST, flip)
    else:
        x, fmt = np.ascontiguousarray(x), encoding_of(x.dtype).format
        magnitude = (1 << fmt.bits - 1) - 1
        order = _Order(~magnitude, magnitude, infinity_bits(fmt), flip)
    offsets = np.concatenate([[0], np.bincount(index, minlength=cells).cumsum()])
    rows = sort_by_cell(index, cells)[2].astype(np.int64)
    cuts = schedule.even_cuts(0, cells, min(schedule.count_tasks(x.size), cells))
    arguments = [(x, x.shape[1], order, offsets, rows, out, *cut) for cut in cuts]
    pool.run_all(_find[encoding_of(x.dtype)].run, arguments)
    return out
