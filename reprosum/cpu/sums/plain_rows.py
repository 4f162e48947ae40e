"""Adds rows of narrow terms naively in float64, and asks the processor whether anything rounded.

A tile in which something did is done again by sum_rows.
"""

from typing import NamedTuple

from reprosum._core.formats import FLOAT32
from reprosum._core.machine import portable
from reprosum.cpu.common.finish import LOW, NO_TERMS, PLANE, SLACK, TILE, Finisher, deliver
from reprosum.cpu.common.layout import (
    Share,
    Source,
    Target,
    Terms,
    advance,
    locate,
    origin_of,
    positions_of,
    term_offset,
)
from reprosum.cpu.runtime import inexact
from reprosum.cpu.runtime.elements import (
    format_of,
    gather_lanes,
    item_size,
    read_integer,
    read_lanes,
    read_some,
    write_bits,
)
from reprosum.cpu.runtime.jit import kernel
from reprosum.cpu.runtime.primitives import (
    Floats,
    Words,
    as_floats,
    is_given,
    pointer_like,
    prefetch,
    skip,
    stack_words,
)
from reprosum.cpu.runtime.singles import write_sums
from reprosum.cpu.runtime.vectors import LANES, broadcast, load, store
from reprosum.cpu.runtime.words import invoke
from reprosum.cpu.sums.across_outputs import Pace

# Longer sums of ordinary data would too often round.
MAX_TERMS = 2048
_BATCH, _ROWS_AHEAD, _PREFETCHED = 4, 8, 256


class Careful(NamedTuple):
    """How to call sum_rows."""

    address: int
    pace: Pace


@portable
def _add_rows(
    terms: Terms, origin: Source, start: int, stop: int, width: int, sums: Floats
) -> None:
    size, whole, last = item_size(origin), width & -LANES, terms.layout.positions - 1
    while stop - start >= 2 * _BATCH and whole == width:
        a, b = term_offset(terms, start), term_offset(terms, start + 1)
        c, d = term_offset(terms, start + 2), term_offset(terms, start + 3)
        for i in range(_BATCH if is_given(terms.order) else 0):
            later = term_offset(terms, min(start + i + _ROWS_AHEAD, last))
            for line in range(0, min(width * size, _PREFETCHED), 64):
                prefetch(origin, later + line)
        for i in range(0, whole, LANES):
            at = skip(origin, i * size)
            four = (read_lanes(at, a) + read_lanes(at, b)) + (read_lanes(at, c) + read_lanes(at, d))
            store(sums, i, load(sums, i) + four)
        start += _BATCH
    for position in range(start, stop):
        row = skip(origin, term_offset(terms, position))
        later = term_offset(terms, min(position + _ROWS_AHEAD, last))
        for line in range(0, min(width * size, _PREFETCHED), 64):
            prefetch(origin, later + line)
        for i in range(0, whole, LANES):
            store(sums, i, load(sums, i) + read_lanes(row, i * size))
        if whole < width:
            store(
                sums,
                whole,
                load(sums, whole) + gather_lanes(row, whole * size, size, width - whole),
            )


@portable
def _copy_base(out: Source, base: Source, first: int, count: int) -> None:
    out, size = skip(out, first * item_size(out)), item_size(out)
    if is_given(base):
        for i in range(count):
            write_bits(out, i * size, read_integer(base, (first + i) * size))
    else:
        for i in range(count):
            write_bits(out, i * size, 0)


@portable
def _write_runs(out: Source, runs: Words, count: int, tile: Floats) -> None:
    """Write a tile's sums as float32. A run is its first output, and where it ends in the tile."""
    start = 0
    for run in range(count):
        first, stop = runs[2 * run], runs[2 * run + 1]
        for i in range(0, stop - start, LANES):
            write_sums(out, 4 * (first + i), load(tile, start + i), stop - start - i)
        start = stop


@kernel("source", "position")
def sum_rows_naively(
    terms: Terms, target: Target, finisher: Finisher, careful: Careful, is_alike: bool, share: Share
) -> int:
    """Do as sum_rows.

    The columns are adjacent. is_alike says that a result is base + sum, in the terms' encoding.
    Such float32 results are written here, and those without terms never enter the tile.
    """
    layout, left_open, rests, patience = terms.layout, 0, 0, 0
    tile, runs = as_floats(stack_words(3 * PLANE)), stack_words(2 * TILE)
    out, base = pointer_like(target.out, terms.source), pointer_like(target.base, terms.source)
    is_direct = is_alike and share.pieces == 1 and format_of(out).precision == FLOAT32.precision
    outer, cell, column = locate(layout, share.first)
    first = share.first
    while first < share.last:
        at, filled, count, is_tried = first, 0, 0, rests == 0
        run_stop = -1
        inexact.watch()
        while at < share.last:
            width = min(layout.columns - column, TILE, share.last - at)
            if filled + width > TILE:
                break
            start, stop = positions_of(terms, cell, share)
            is_tried &= stop - start <= MAX_TERMS
            if start == stop and is_direct:
                _copy_base(out, base, at, width)
            else:
                sums = skip(tile, filled)
                filled += width
                count += at != run_stop
                runs[2 * count - 2] = runs[2 * count - 2] if at == run_stop else at
                runs[2 * count - 1], run_stop = filled, at + width
                if is_tried and is_direct and is_given(base):
                    for i in range(0, width, LANES):
                        store(sums, i, read_some(base, at + i, width - i))
                elif is_tried:
                    for i in range(0, width, LANES):
                        store(sums, i, broadcast(0.0 if start < stop else NO_TERMS))
                if is_tried:
                    origin = skip(terms.source, origin_of(layout, outer, column))
                    _add_rows(terms, origin, start, stop, width, sums)
            at += width
            outer, cell, column = advance(layout, outer, cell, column + width)
        if not (is_tried and inexact.was_exact(tile)):
            # Data that keeps rounding is tried less and less often.
            rests, patience = (
                (patience, 2 * patience + 1) if is_tried else (max(rests - 1, 0), patience)
            )
            part = share if share.pieces > 1 else Share(first, at, 0, 1, share.states)
            left_open += invoke(careful.address, (terms, target, finisher, careful.pace, part))
            at = part.last
        elif is_direct:
            patience = 0
            _write_runs(out, runs, count, tile)
        else:
            patience = 0
            for i in range(filled):
                tile[LOW + i] = tile[SLACK + i] = 0.0
            left_open += deliver(target, finisher, share, first, filled, tile)
        first = at
    return left_open
