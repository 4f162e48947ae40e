"""A CSR matrix times a vector."""

from typing import NamedTuple

import numpy as np

from reprosum._core.summation import drift
from reprosum._jobs.dtypes import Array, encoding_of
from reprosum.cpu.common.finish import PLANE, TILE, finish_tile, put
from reprosum.cpu.common.layout import Index, Source, Target
from reprosum.cpu.runtime import teams
from reprosum.cpu.runtime.elements import item_size, read, read_integer
from reprosum.cpu.runtime.jit import kernel
from reprosum.cpu.runtime.primitives import Floats, in_range, prefetch, rarely
from reprosum.cpu.runtime.words import invoke
from reprosum.cpu.sums.ladder import make_target

_ENTRIES_AHEAD = 32


class _CompressedProduct(NamedTuple):
    values: Source
    vector: Source
    offsets: Index
    columns: Index
    entries: int
    length: int


@kernel("source", "index")
def _multiply(
    given: _CompressedProduct, target: Target, finish: int, first: int, last: int, tile: Floats
) -> int:
    """Write some rows, and return how many are open, or -1 if the matrix is not sound."""
    size, step, left_open = item_size(given.values), item_size(given.columns), 0
    for start in range(first, last, TILE):
        count = min(TILE, last - start)
        for i in range(count):
            begin = read_integer(given.offsets, (start + i) * step)
            end = read_integer(given.offsets, (start + i + 1) * step)
            if rarely((begin < 0) | (end > given.entries)):
                return -1
            high = low = doubt = 0.0
            for at in range(begin, end):
                column = read_integer(given.columns, at * step)
                if rarely(not in_range(column, given.length)):
                    return -1
                ahead = min(at + _ENTRIES_AHEAD, given.entries - 1)
                prefetch(given.vector, read_integer(given.columns, ahead * step) * size)
                x, y = read(given.values, at * size), read(given.vector, column * size)
                if size < 8:
                    high, low, doubt = drift.absorb_short(high, low, doubt, x, y)
                else:
                    high, low, doubt = drift.absorb(high, low, doubt, x, y)
            put(tile, i, (high, low, drift.slack_of(doubt)))
        left_open += invoke(finish, (target, start, count, tile, size < 8))
    return left_open


def multiply(
    values: Array, columns: Array, offsets: Array, vector: Array, out: Array
) -> int | None:
    """Fill each row or mark it open, and return how many are. None says that an index is bad.

    All are contiguous. The floats have one dtype, and so have the integers.
    """
    given = _CompressedProduct(
        values, vector, offsets, columns, min(len(values), len(columns)), len(vector)
    )
    shares = np.linspace(0, given.entries, teams.count_tasks(len(values)) + 1)[1:-1]
    starts = np.searchsorted(offsets[:-1], shares.astype(offsets.dtype)).tolist()
    ranges = zip([0, *starts], [*starts, len(out)], strict=True)
    finish = finish_tile[encoding_of(out.dtype)].address
    arguments = [(given, make_target(out), finish, *part, np.empty(3 * PLANE)) for part in ranges]
    found = teams.launch(
        _multiply[encoding_of(values.dtype), encoding_of(columns.dtype)], arguments
    )
    return None if found < 0 else found
