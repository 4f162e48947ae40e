"""Sorts row numbers by their cell: a threaded counting sort."""

from typing import NamedTuple

import numpy as np

from reprosum._core.encoding import Encoding
from reprosum._core.machine import portable
from reprosum._jobs.dtypes import Array
from reprosum._jobs.scatter import BadIndex
from reprosum.cpu.common.layout import LONG_POSITIONS, SHORT_POSITIONS, Index, Positions
from reprosum.cpu.runtime.elements import read_integer
from reprosum.cpu.runtime.jit import find, kernel
from reprosum.cpu.runtime.pool import THREADS
from reprosum.cpu.runtime.primitives import (
    Flags,
    Words,
    address_of,
    in_range,
    is_given,
    pointer_like,
    rarely,
    skip,
    stack_words,
    words_at,
)
from reprosum.cpu.runtime.room import Room, scratch
from reprosum.cpu.runtime.shared import Setting
from reprosum.cpu.runtime.teams import ANYONE, count_tasks, part_of, spread
from reprosum.cpu.runtime.views import CODES, decoded, size_of
from reprosum.cpu.runtime.words import MAX_WORDS, invoke, pack
from reprosum.cpu.scatter.table_feed import BAD_INDEX

LONG_POSITIONS_FROM = Setting("long positions", 1 << 32)
_IN_ORDER, _SHUFFLED = 0, 1


class Entries(NamedTuple):
    """A 1-D index into some cells."""

    indices: Index
    code: int
    stride: int
    rows: int
    cells: int


class _IndexRows(NamedTuple):
    entries: Entries
    wanted: Flags  # None, or which cells' rows to take
    tallies: Positions  # a piece's entry cell + 1 is its count for the cell, and later its cursor
    pieces: int


@portable
def positions_for(rows: int) -> int:
    return SHORT_POSITIONS if rows < LONG_POSITIONS_FROM.value else LONG_POSITIONS


@portable
def _is_wanted(rows: _IndexRows, cell: int) -> bool:
    return not is_given(rows.wanted) or rows.wanted[cell] != 0


@kernel("index", "position")
def _count(rows: _IndexRows, piece: int, _: int) -> int:
    indices, _, stride, length, cells = rows.entries
    start, stop = part_of(0, length, piece, rows.pieces)
    tally, descents = skip(rows.tallies, piece * (cells + 1)), 0
    previous = read_integer(indices, (start - 1) * stride) if start else 0
    for cell in range(cells + 1):
        tally[cell] = 0
    for row in range(start, stop):
        cell = read_integer(indices, row * stride)
        if rarely(not in_range(cell, cells)):
            return BAD_INDEX
        descents |= cell - previous
        previous = cell
        if _is_wanted(rows, cell):
            tally[cell + 1] += 1
    return _SHUFFLED if descents < 0 else _IN_ORDER


@portable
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
def place_rows(rows: _IndexRows, order: Positions, size: int, piece: int, _: int) -> int:
    indices, _, stride, length, cells = rows.entries
    start, stop = part_of(0, length, piece, rows.pieces)
    tally = skip(rows.tallies, piece * (cells + 1))
    for row in range(start, stop):
        cell = read_integer(indices, row * stride)
        # Checked again: another thread may have changed the index since it was counted.
        if rarely(not in_range(cell, cells)):
            return BAD_INDEX
        if _is_wanted(rows, cell):
            position = tally[cell + 1]
            if rarely(position >= size):
                return BAD_INDEX
            order[position] = row
            tally[cell + 1] = position + 1
    return 0


@portable
def _tally(
    room: Room, entries: Entries, wanted: Flags, position: int, words: Words
) -> tuple[Words, int, int]:
    """Return the tallies, their number and the verdict, and leave the _IndexRows in the words."""
    # Each piece has a tally of its own, so there are never more entries than rows.
    most = min(THREADS.value, entries.rows // (entries.cells + 1))
    pieces = max(min(count_tasks(entries.rows), most), 1)
    tallies = scratch(room, pieces * (entries.cells + 1) * size_of(position) // 8 + 1)
    count, counter = (
        pack(words, (entries, wanted, tallies, pieces)),
        find(_count, entries.code, position),
    )
    return tallies, pieces, spread(counter, words, count, pieces, pieces, ANYONE)


@kernel("position")
def group_rows(room: Room, entries: Entries, wanted: Flags, model: Positions, groups: Words) -> int:
    """Put the addresses of the offsets and of the order in groups. A sorted index needs no order.

    Return how many rows are wanted, or BAD_INDEX.
    """
    position, words = positions_for(entries.rows), stack_words(MAX_WORDS)
    memory, pieces, verdict = _tally(room, entries, wanted, position, words)
    if verdict == BAD_INDEX:
        return BAD_INDEX
    tallies, is_sorted = pointer_like(memory, model), verdict == _IN_ORDER and not is_given(wanted)
    total = _make_cursors(tallies, pieces, entries.cells, is_sorted)
    # The last piece's cursors will each have stopped at the end of their cell.
    pack(groups, (skip(tallies, (pieces - 1) * (entries.cells + 1)), 0))
    if is_sorted:
        return total
    groups[1] = address_of(scratch(room, total * size_of(position) // 8 + 1))
    count = pack(words, (entries, wanted, tallies, pieces, groups[1], total))
    place = find(place_rows, entries.code, position)
    return spread(place, words, count, pieces, pieces, ANYONE) or total


@kernel("position")
def count_rows(room: Room, entries: Entries, model: Positions, counts: Words) -> int:
    """Write how many rows each cell has. Return 0, or BAD_INDEX."""
    position, words = positions_for(entries.rows), stack_words(MAX_WORDS)
    memory, pieces, verdict = _tally(room, entries, 0, position, words)
    for piece in range(0 if verdict == BAD_INDEX else pieces):
        tally = skip(pointer_like(memory, model), piece * (entries.cells + 1) + 1)
        for cell in range(entries.cells):
            counts[cell] = tally[cell] + (counts[cell] if piece else 0)
    return min(verdict, 0)


@kernel("index", "position")
def copy_offsets(entries: Entries, offsets: Positions) -> int:
    """Copy an offset for each cell and one more from the index. Return BAD_INDEX for a bad one."""
    previous = 0
    for at in range(entries.cells + 1):
        offsets[at] = offset = read_integer(entries.indices, at * entries.stride)
        if rarely((offset < previous) | (offset > entries.rows)):
            return BAD_INDEX
        previous = offset
    return 0


def _entries(index: Array, cells: int) -> tuple[Entries, Encoding]:
    position = decoded(positions_for(len(index)))
    return Entries(index, CODES[index.dtype], index.strides[0], len(index), cells), position


def count(index: Array, cells: int) -> Array:
    """Return how often a 1-D index names each cell."""
    (entries, position), out = _entries(index, cells), np.empty(cells, np.int64)
    if count_rows[position].run((entries, None, out)):
        raise BadIndex
    return out


@kernel("position")
def _copy_groups(
    room: Room, entries: Entries, model: Positions, offsets: Words, rows: Words
) -> int:
    groups, group = stack_words(2), find(group_rows, positions_for(entries.rows), 0)
    if invoke(group, (room, entries, 0, 0, groups)) == BAD_INDEX:
        return BAD_INDEX
    for cell in range(entries.cells + 1):
        offsets[cell] = pointer_like(words_at(groups[0]), model)[cell]
    for at in range(entries.rows):
        rows[at] = pointer_like(words_at(groups[1]), model)[at] if groups[1] else at
    return 0


def sorted_rows(index: Array, cells: int) -> tuple[Array, Array]:
    """Return where each cell's rows start, and the rows in the order of their cells."""
    entries, position = _entries(index, cells)
    offsets, rows = np.empty(cells + 1, np.int64), np.empty(len(index), np.int64)
    if _copy_groups[position].run((entries, None, offsets, rows)):
        raise BadIndex
    return offsets, rows
