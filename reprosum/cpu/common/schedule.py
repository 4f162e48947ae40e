"""Splits a pass over sums into shares of about equal work. No result depends on how."""

from typing import NamedTuple

from reprosum._core.machine import portable
from reprosum.cpu.common.finish import Finisher, Tables, table_words
from reprosum.cpu.common.layout import Layout, Positions, Share, Work, start_of
from reprosum.cpu.runtime.jit import find, kernel
from reprosum.cpu.runtime.pool import THREADS
from reprosum.cpu.runtime.primitives import Words, is_given, skip, words_at
from reprosum.cpu.runtime.room import Room, scratch
from reprosum.cpu.runtime.shared import Setting
from reprosum.cpu.runtime.teams import count_tasks, part_of, spread_rows
from reprosum.cpu.runtime.words import invoke, pack, unpack

# A piece has enough terms an output to outweigh merging it.
MIN_PIECE = Setting("least piece", 256)
# Cutting rows of outputs narrower than this would waste the memory that each row brings in.
_MIN_OUTPUTS = 1024
_STATE_WORDS = 2 << 20
_SHARE_WORDS = len(Share._fields)


class Pass(NamedTuple):
    """A kernel whose last parameter is a Share, and what merges the pieces' states."""

    address: int
    words: Words  # its other arguments, with room for the share
    used: int
    state_words: int
    merge: Words  # a kernel such as finish_tables
    merge_code: int
    finisher: Finisher


class _Shares(NamedTuple):
    room: Room
    table: Words  # their number, and then each one
    state_words: int


@portable
def _add(shares: _Shares, first: int, last: int, pieces: int) -> None:
    words = table_words(last - first, shares.state_words - 1) * (pieces > 1)
    states = scratch(shares.room, words * pieces) if words else words_at(0)
    for piece in range(pieces):
        place = skip(shares.table, 1 + shares.table[0] * _SHARE_WORDS)
        pack(place, Share(first, last, piece, pieces, skip(states, piece * words)))
        shares.table[0] += 1


@portable
def _split_alike(
    shares: _Shares, layout: Layout, first: int, last: int, terms: int, tasks: int
) -> None:
    """Split outputs that have that many terms each into at most that many shares."""
    outputs, threads, pieces = last - first, THREADS.value, min(tasks, terms // MIN_PIECE.value)
    interleaved = layout.columns > 1 and abs(layout.column_stride) < abs(layout.along.stride)
    most = outputs // (_MIN_OUTPUTS if interleaved else 1)
    too_few = most < (2 * threads if interleaved else 4 * tasks)
    if pieces > 1 and too_few and outputs * pieces * shares.state_words <= _STATE_WORDS:
        parts = 1
    else:
        parts, pieces = min(tasks, most if most >= threads else outputs), 1
    for part in range(parts):
        start, stop = part_of(first, last, part, parts)
        _add(shares, start, stop, pieces)


@portable
def _cell_at(offsets: Positions, low: int, high: int, weight: int) -> int:
    """Return the first cell above low with this weight before it. One weighs 1 + its terms."""
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if offsets[middle] + middle < weight else (low, middle)
    return high


@kernel("position")
def _share_out(work: Work, how: Pass, tasks: int) -> int:
    """Run a pass in shares. A hub, which is a cell with more than a task's terms, is split too."""
    layout, offsets = work.terms.layout, work.terms.offsets
    slab = layout.cells * layout.columns
    has_cells = is_given(offsets) and work.outputs < tasks * slab
    # Each slab gets at most 4 shares for each of its tasks, and one more.
    shares = _Shares(work.room, scratch(work.room, 1 + 9 * tasks * _SHARE_WORDS), how.state_words)
    shares.table[0], first, cell = 0, 0, 0
    own = -(-tasks * slab // work.outputs)
    while first < work.outputs:
        last, terms, parts = work.outputs, 0 if is_given(offsets) else layout.positions, tasks
        if has_cells:
            begin, end = start_of(offsets, cell), start_of(offsets, layout.cells)
            step = -(-(end - start_of(offsets, 0) + layout.cells) // own)
            stop = _cell_at(offsets, cell, layout.cells, begin + cell + step)
            stop -= stop > cell + 1 and start_of(offsets, stop) - start_of(offsets, stop - 1) > step
            terms = start_of(offsets, cell + 1) - begin
            last, parts = first + (stop - cell) * layout.columns, terms // step + (terms > step)
            cell = stop % layout.cells
        _split_alike(shares, layout, first, last, terms, max(parts, 1))
        first = last
    count, rows = shares.table[0], skip(shares.table, 1)
    left_open = spread_rows(how.address, how.words, how.used, rows, _SHARE_WORDS, count)
    for number in range(count):
        share = unpack(skip(rows, number * _SHARE_WORDS), Share(first, first, first, first, rows))
        if share.pieces > 1 and share.piece == 0:
            outputs = share.last - share.first
            words = table_words(outputs, how.state_words - 1)
            tables = Tables(share.states, words, share.pieces, share.first, outputs)
            merge = find(how.merge, how.merge_code, 0)
            left_open += invoke(merge, (tables, work.target, how.finisher, 0, outputs))
    return left_open


@portable
def run(work: Work, how: Pass) -> int:
    """Run a pass over all the outputs, and return how many are open."""
    layout = work.terms.layout
    tasks = count_tasks(work.outputs + work.outputs // layout.cells * layout.positions)
    if tasks > 1:
        return invoke(find(_share_out, work.codes.position, 0), (work, how, tasks))
    pack(skip(how.words, how.used), (0, work.outputs, 0, 1, 0))
    return invoke(how.address, how.words)
