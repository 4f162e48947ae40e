"""A sparse matrix times a vector."""

import itertools
from typing import NamedTuple

import numpy as np

from reprosum._core.summation import drift, estimate
from reprosum._jobs.dtypes import Array, encoding_of
from reprosum.cpu.common.finish import PLANE, TILE, finish_tile, put
from reprosum.cpu.common.layout import Index, Source, Target
from reprosum.cpu.runtime import teams
from reprosum.cpu.runtime.elements import item_size, read, read_integer
from reprosum.cpu.runtime.jit import kernel
from reprosum.cpu.runtime.pool import THREADS
from reprosum.cpu.runtime.primitives import Floats, in_range, prefetch, rarely
from reprosum.cpu.runtime.words import invoke
from reprosum.cpu.sums.ladder import make_target

_ENTRIES_AHEAD = 32
_PITCH = 3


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


class _ListedProduct(NamedTuple):
    values: Source
    vector: Source
    rows: Index
    columns: Index  # one for each entry, or else the offset of each column's
    entries: int
    height: int
    length: int
    has_offsets: int


@kernel("source", "index")
def _add_entries(given: _ListedProduct, table: Floats, first: int, last: int) -> int:
    """Add some entries to their rows' sums, of _PITCH floats. Return -1 for a bad index."""
    size, step, column, end = item_size(given.values), item_size(given.rows), -1, 0
    for at in range(first, last):
        if not given.has_offsets:
            column = read_integer(given.columns, at * step)
        while given.has_offsets and at >= end and column < given.length:
            column += 1
            end = read_integer(given.columns, min(column + 1, given.length) * step)
        row = read_integer(given.rows, at * step)
        if rarely(not (in_range(row, given.height) & in_range(column, given.length))):
            return -1
        ahead = min(at + _ENTRIES_AHEAD, given.entries - 1) * step
        prefetch(table, read_integer(given.rows, ahead) * 8 * _PITCH)
        x, y, own = read(given.values, at * size), read(given.vector, column * size), _PITCH * row
        if size < 8:
            found = drift.absorb_short(table[own], table[own + 1], table[own + 2], x, y)
        else:
            found = drift.absorb(table[own], table[own + 1], table[own + 2], x, y)
        table[own], table[own + 1], table[own + 2] = found
    return 0


@kernel()
def _finish_rows(
    tables: Floats,
    count: int,
    height: int,
    target: Target,
    finish: int,
    is_short: int,
    tile: Floats,
) -> int:
    left_open = 0
    for start in range(0, height, TILE):
        rows = min(TILE, height - start)
        for i in range(rows):
            value = 0.0, 0.0, 0.0
            for own in range(_PITCH * (start + i), _PITCH * count * height, _PITCH * height):
                other = tables[own], tables[own + 1], drift.slack_of(tables[own + 2])
                value = other if own < _PITCH * height else estimate.merge(*value, other)
            put(tile, i, value)
        left_open += invoke(finish, (target, start, rows, tile, is_short))
    return left_open


def multiply_listed(
    values: Array, rows: Array, columns: Array, vector: Array, out: Array, has_offsets: bool
) -> int | None:
    """Do as multiply() for COO, or with has_offsets for CSC. Each task has a table of all rows."""
    sizes = len(values), len(out), len(vector), has_offsets
    given = _ListedProduct(values, vector, rows, columns, *sizes)
    count = max(
        min(teams.count_tasks(len(values)), THREADS.value, len(values) // (4 * len(out))), 1
    )
    tables = np.zeros((count, _PITCH * len(out)))
    bounds = itertools.pairwise(len(values) * at // count for at in range(count + 1))
    arguments = [(given, table, *part) for table, part in zip(tables, bounds, strict=True)]
    if (
        teams.launch(_add_entries[encoding_of(values.dtype), encoding_of(rows.dtype)], arguments)
        < 0
    ):
        return None
    finish = finish_tile[encoding_of(out.dtype)].address, values.itemsize < 8, np.empty(3 * PLANE)
    return _finish_rows[()].run((tables, count, len(out), make_target(out), *finish))
