"""Sorts row numbers by their cell: a threaded counting sort."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from reprosum._core.encoding import Encoding
from reprosum._core.machine import portable
from reprosum.cpu.common.layout import Index, Positions
from reprosum.cpu.common.schedule import count_tasks, even_cuts
from reprosum.cpu.runtime import pool, recording
from reprosum.cpu.runtime.elements import read_integer
from reprosum.cpu.runtime.jit import kernel
from reprosum.cpu.runtime.primitives import Flags, in_range, is_given, rarely
from reprosum.cpu.scatter.table_feed import BAD_INDEX

Array = NDArray[Any]

LONG_POSITIONS_FROM = 1 << 32
_SHORT, _LONG = np.dtype(np.uint32), np.dtype(np.int64)
_IN_ORDER, _SHUFFLED = 0, 1


def position_dtype(rows: int) -> np.dtype[Any]:
    return _SHORT if rows < LONG_POSITIONS_FROM else _LONG


class _Rows(NamedTuple):
    indices: Index
    stride: int
    start: int
    stop: int
    cells: int
    wanted: Flags  # None, or which cells' rows to take
    tally: Positions  # entry cell + 1 is this piece's count for the cell, and later its cursor


@portable
def _is_wanted(rows: _Rows, cell: int) -> bool:
    return not is_given(rows.wanted) or rows.wanted[cell] != 0


@kernel("index", "position")
def _count(rows: _Rows) -> int:
    previous = read_integer(rows.indices, (rows.start - 1) * rows.stride) if rows.start else 0
    descents = 0
    for cell in range(rows.cells + 1):
        rows.tally[cell] = 0
    for row in range(rows.start, rows.stop):
        cell = read_integer(rows.indices, row * rows.stride)
        if rarely(not in_range(cell, rows.cells)):
            return BAD_INDEX
        descents |= cell - previous
        previous = cell
        if _is_wanted(rows, cell):
            rows.tally[cell + 1] += 1
    return _SHUFFLED if descents < 0 else _IN_ORDER


@kernel("position")
def _make_cursors(tallies: Positions, pieces: int, cells: int, at_ends: bool) -> int:
    """Replace each count by where its rows start (or end), and return the total."""
    total = 0
    for cell in range(1, cells + 1):
        for piece in range(pieces):
            slot = piece * (cells + 1) + cell
            start = total
            total += tallies[slot]
            tallies[slot] = total if at_ends else start
    return total


@kernel("index", "position")
def _place(rows: _Rows, order: Positions, size: int) -> int:
    for row in range(rows.start, rows.stop):
        cell = read_integer(rows.indices, row * rows.stride)
        # Checked again: another thread may have changed the index since it was counted.
        if rarely(not in_range(cell, rows.cells)):
            return BAD_INDEX
        if _is_wanted(rows, cell):
            position = rows.tally[cell + 1]
            if rarely(position >= size):
                return BAD_INDEX
            order[position] = row
            rows.tally[cell + 1] = position + 1
    return 0


def _tally(
    index: Array, encoding: Encoding, cells: int, wanted: Array | None
) -> tuple[Array, list[_Rows], int]:
    rows, dtype = len(index), position_dtype(len(index))
    # Each piece has a tally of its own, so there are never more entries than rows.
    pieces = max(min(count_tasks(rows), pool.get_threads(), rows // (cells + 1)), 1)
    tallies = recording.scratch((pieces, cells + 1), dtype)
    parts = [
        _Rows(index, index.strides[0], start, stop, cells, wanted, tally)
        for (start, stop), tally in zip(even_cuts(0, rows, pieces), tallies, strict=True)
    ]
    tasks = [(part,) for part in parts]
    return tallies, parts, recording.launch(_count[encoding, dtype], tasks, _SHUFFLED)


def count_rows(index: Array, encoding: Encoding, cells: int) -> Array | None:
    """Return how many rows each cell has, or None if an index is out of range."""
    recording.spoil()
    tallies, _, verdict = _tally(index, encoding, cells, None)
    for tally in tallies[1:]:
        tallies[0] += tally
    return None if verdict == BAD_INDEX else tallies[0, 1:]


def group_rows(
    index: Array, encoding: Encoding, cells: int, wanted: Array | None = None
) -> tuple[Array, Array | None] | None:
    """Return (offsets, order), or None if an index is out of range. A sorted one needs no order."""
    tallies, parts, verdict = _tally(index, encoding, cells, wanted)
    if verdict == BAD_INDEX:
        return None
    # A recording must also serve the next index, which may not be sorted.
    in_order = wanted is None and verdict == _IN_ORDER and not recording.current()
    arguments = tallies, len(parts), cells, in_order
    total = recording.launch(_make_cursors[tallies.dtype], [arguments], len(index))
    if in_order:
        return tallies[-1], None
    order = recording.scratch((total,), tallies.dtype)
    if recording.launch(_place[encoding, tallies.dtype], [(part, order, total) for part in parts]):
        return None
    # The last piece's cursors have each stopped at the end of their cell.
    return tallies[-1], order
