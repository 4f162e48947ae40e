"""Scatters in arrival order, into a table of sums that is private to the thread."""

from typing import NamedTuple

from reprosum._core import estimate
from reprosum._core.machine import portable
from reprosum.cpu.elements import read, read_integer
from reprosum.cpu.finish import NO_TERMS, TABLE_HEADER, Finisher, Tables
from reprosum.cpu.jit import kernel
from reprosum.cpu.layout import Index, Source, Target
from reprosum.cpu.primitives import (
    Floats,
    Words,
    as_floats,
    in_range,
    invoke,
    prefetch,
    rarely,
    skip,
)

BAD_INDEX = -1
# Rows between a term that is added and the one whose cell is prefetched.
AHEAD = 32


class Strides(NamedTuple):
    outer: int
    row: int
    lane: int


class Stream(NamedTuple):
    """Term (outer, row, lane) goes to output (outer, index[outer, row, lane], lane)."""

    source: Source
    source_strides: Strides
    indices: Index
    index_strides: Strides
    cells: int
    lanes: int


class Part(NamedTuple):
    """The terms that go into one table."""

    first_outer: int
    outers: int
    start: int  # of their rows
    stop: int
    table: Words


class TableMethod(NamedTuple):
    """The addresses of fill_table and finish_tables, or of their K-fold counterparts."""

    fill: int
    finish: int


@portable
def _add(table: Words, outputs: int, slot: int, term: float, depth: int) -> None:
    sums: Floats = as_floats(skip(table, TABLE_HEADER))
    # Adding zero makes a term of -0.0 clear NO_TERMS too.
    sums[depth * slot], dropped = estimate.two_sum(sums[depth * slot], term + 0.0)
    if depth == 2:
        sums[2 * slot + 1], dropped = estimate.two_sum(sums[2 * slot + 1], dropped)
    # A NaN here means a non-finite term or an overflow.
    if rarely(dropped != 0):
        slack = skip(sums, depth * outputs)
        if table[0] == 0:
            table[0] = 1
            for i in range(outputs):
                slack[i] = 0.0
        slack[slot] += abs(dropped)


@portable
def _fill(stream: Stream, part: Part, depth: int) -> int:
    cells, lanes, table = stream.cells, stream.lanes, part.table
    source_strides, index_strides = stream.source_strides, stream.index_strides
    outputs, sums = part.outers * cells * lanes, as_floats(skip(table, TABLE_HEADER))
    table[0] = 0
    for i in range(depth * outputs):
        sums[i] = NO_TERMS
    for outer in range(part.outers):
        source = skip(stream.source, (part.first_outer + outer) * source_strides.outer)
        indices = skip(stream.indices, (part.first_outer + outer) * index_strides.outer)
        origin, row = outer * cells * lanes, part.start
        if lanes == 1:
            while row < part.stop - AHEAD:
                later = read_integer(indices, (row + AHEAD) * index_strides.row)
                prefetch(sums, (origin + later) * depth * 8)
                cell = read_integer(indices, row * index_strides.row)
                if rarely(not in_range(cell, cells)):
                    return BAD_INDEX
                _add(table, outputs, origin + cell, read(source, row * source_strides.row), depth)
                row += 1
        while row < part.stop:
            ahead = min(row + max(AHEAD // lanes, 1), part.stop - 1) * index_strides.row
            for lane in range(lanes):
                later = read_integer(indices, ahead + lane * index_strides.lane)
                prefetch(sums, (origin + later * lanes + lane) * depth * 8)
                cell = read_integer(indices, row * index_strides.row + lane * index_strides.lane)
                if rarely(not in_range(cell, cells)):
                    return BAD_INDEX
                term = read(source, row * source_strides.row + lane * source_strides.lane)
                _add(table, outputs, origin + cell * lanes + lane, term, depth)
            row += 1
    return 0


@kernel("source", "index")
def fill_table(stream: Stream, part: Part, depth: int) -> int:
    """Fill a table of estimates. Return 0, or BAD_INDEX."""
    return _fill(stream, part, 1) if depth == 1 else _fill(stream, part, 2)


@kernel()
def sweep_tables(
    stream: Stream, target: Target, finisher: Finisher, method: TableMethod, part: Part, step: int
) -> int:
    """Fill and finish one table for each `step` outers. Return how many are open, or BAD_INDEX."""
    slab, last, left_open = stream.cells * stream.lanes, part.first_outer + part.outers, 0
    for outer in range(part.first_outer, last, step):
        outers = min(step, last - outer)
        some = Part(outer, outers, part.start, part.stop, part.table)
        if invoke(method.fill, (stream, some, finisher.depth)) == BAD_INDEX:
            return BAD_INDEX
        tables = Tables(part.table, 0, 1, outer * slab, outers * slab)
        left_open += invoke(method.finish, (tables, target, finisher, 0, outers * slab))
    return left_open
