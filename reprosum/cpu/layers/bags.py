"""Sums of rows that an index picks, each perhaps times a weight, without gathering them first."""

from typing import NamedTuple

import numpy as np

from reprosum._core.machine import multiply_add, portable
from reprosum._core.summation import drift, estimate
from reprosum._jobs.dtypes import Array, encoding_of
from reprosum.cpu.common.finish import LOW, PLANE, SLACK, TILE, finish_tile
from reprosum.cpu.common.layout import Source, Target
from reprosum.cpu.runtime import inexact, teams
from reprosum.cpu.runtime.elements import format_of, item_size, read_some
from reprosum.cpu.runtime.jit import kernel
from reprosum.cpu.runtime.primitives import Floats, Words, is_given, prefetch, skip
from reprosum.cpu.runtime.room import CACHE_LINE
from reprosum.cpu.runtime.vectors import LANES, Vector, VectorSums, broadcast, load, store
from reprosum.cpu.runtime.words import invoke
from reprosum.cpu.sums.ladder import Divisors, make_target

_BATCH, _TAPS_AHEAD, _STRIP = 8, 12, 4 * LANES
# A term costs this many times less than one of an ordinary sum.
_TERMS_A_STEP = 4
# Once a naive sum has rounded, this many tiles are summed carefully from the start.
_TILES_IN_DOUBT = 4


class _Bags(NamedTuple):
    """The rows to add. Cell i has the taps from offsets[i] up to offsets[i + 1]."""

    rows: Source
    row_stride: int
    columns: int
    offsets: Words
    sources: Words
    weights: Floats  # or None
    taps: int


@portable
def _add_tap(
    state: VectorSums, x: Vector, weight: Vector, is_weighted: bool, is_careful: bool
) -> VectorSums:
    high, low, slack = state
    if not is_careful:
        return multiply_add(x, weight, high), low, slack
    if is_weighted:
        return drift.absorb(high, low, slack, x, weight)
    return estimate.absorb(high, low, slack, x)


@portable
def _add_strip(bags: _Bags, cell: int, column: int, sums: Floats, is_weighted: bool) -> None:
    """Add _STRIP columns naively, in registers."""
    rows, size = skip(bags.rows, column * item_size(bags.rows)), item_size(bags.rows)
    a = b = c = d = zero = broadcast(0.0)
    for tap in range(bags.offsets[cell], bags.offsets[cell + 1]):
        ahead = bags.sources[min(tap + _TAPS_AHEAD, bags.taps - 1)] * bags.row_stride
        for at in range(0, _STRIP * size, CACHE_LINE):
            prefetch(rows, ahead + at)
        row = skip(rows, bags.sources[tap] * bags.row_stride)
        weight = broadcast(bags.weights[tap] if is_weighted else 1.0)
        a = multiply_add(read_some(row, 0, LANES), weight, a)
        b = multiply_add(read_some(row, LANES, LANES), weight, b)
        c = multiply_add(read_some(row, 2 * LANES, LANES), weight, c)
        d = multiply_add(read_some(row, 3 * LANES, LANES), weight, d)
    for number, total in enumerate((a, b, c, d)):
        store(sums, number * LANES, total)
        store(sums, LOW + number * LANES, zero)
        store(sums, SLACK + number * LANES, zero)


@portable
def _add_cell(
    bags: _Bags,
    cell: int,
    column: int,
    width: int,
    sums: Floats,
    is_weighted: bool,
    is_careful: bool,
) -> None:
    while width >= _STRIP and not is_careful:
        _add_strip(bags, cell, column, sums, is_weighted)
        column, width, sums = column + _STRIP, width - _STRIP, skip(sums, _STRIP)
    rows, zero = skip(bags.rows, column * item_size(bags.rows)), broadcast(0.0)
    start, stop = bags.offsets[cell], bags.offsets[cell + 1]
    for i in range(0, width, LANES):
        for plane in 0, LOW, SLACK:
            store(sums, plane + i, zero)
    for first in range(start, stop if width else start, _BATCH):
        for i in range(0, width, LANES):
            state = load(sums, i), zero, zero
            if is_careful:
                state = state[0], load(sums, LOW + i), load(sums, SLACK + i)
            for tap in range(first, min(first + _BATCH, stop)):
                ahead = bags.sources[min(tap + _TAPS_AHEAD, bags.taps - 1)]
                prefetch(rows, ahead * bags.row_stride + i * item_size(rows))
                x = read_some(skip(rows, bags.sources[tap] * bags.row_stride), i, width - i)
                weight = broadcast(bags.weights[tap] if is_weighted else 1.0)
                state = _add_tap(state, x, weight, is_weighted, is_careful)
            store(sums, i, state[0])
            if is_careful:
                store(sums, LOW + i, state[1])
                store(sums, SLACK + i, state[2])
    for i in range(width if is_weighted and is_careful else 0):
        sums[SLACK + i] = drift.slack_of(sums[SLACK + i])


@portable
def _add_cells(
    bags: _Bags, cells: tuple[int, int], column: int, width: int, tile: Floats, is_careful: bool
) -> None:
    for cell in range(cells[0], cells[1]):
        sums = skip(tile, (cell - cells[0]) * width)
        if is_given(bags.weights):
            _add_cell(bags, cell, column, width, sums, True, is_careful)
        else:
            _add_cell(bags, cell, column, width, sums, False, is_careful)


@kernel("source")
def sum_bags(bags: _Bags, target: Target, finish: int, first: int, last: int, tile: Floats) -> int:
    """Do cells first to last - 1, and return how many outputs are open."""
    step, doubt, left_open = max(TILE // bags.columns, 1), 0, 0
    cannot_overflow = format_of(bags.rows).bits < 64 and not is_given(bags.weights)
    for cell in range(first, last, step):
        cells = cell, min(cell + step, last)
        for column in range(0, bags.columns, TILE):
            width, doubt = min(TILE, bags.columns - column), doubt - 1
            if doubt < 0:
                inexact.watch()
                _add_cells(bags, cells, column, width, tile, False)
                doubt = -1 if inexact.was_exact(tile) else _TILES_IN_DOUBT
            if doubt >= 0:
                _add_cells(bags, cells, column, width, tile, True)
            at, count = cell * bags.columns + column, (cells[1] - cell) * width
            left_open += invoke(finish, (target, at, count, tile, cannot_overflow or doubt < 0))
    return left_open


def add_rows(
    rows: Array,
    offsets: Array,
    sources: Array,
    weights: Array | None,
    divisors: Array | None,
    out: Array,
) -> int:
    """Fill (cell, column) or mark it open, and return how many outputs are.

    A row's elements are adjacent. The rest are contiguous: int64 that are in range, and float64.
    """
    columns, encoding = rows.shape[1], encoding_of(rows.dtype)
    bags = _Bags(rows, rows.strides[0], columns, offsets, sources, weights, len(sources))
    target = make_target(out, divisors=None if divisors is None else Divisors(divisors, columns))
    work = len(sources) * columns + out.size
    arguments = [
        (bags, target, finish_tile[encoding].address, *part, np.empty(3 * PLANE))
        for part in teams.task_ranges(len(out), work // _TERMS_A_STEP)
    ]
    return teams.launch(sum_bags[encoding], arguments)
