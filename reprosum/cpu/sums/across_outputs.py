"""Estimates a row of outputs at a time, vectorised across them."""

import math
from typing import NamedTuple

from reprosum._core.formats import power_of_two
from reprosum._core.machine import portable
from reprosum._core.summation import estimate
from reprosum.cpu.common.finish import LOW, NO_TERMS, PLANE, SLACK, TILE, Finisher, deliver, put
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
from reprosum.cpu.runtime.elements import format_of, gather_lanes, item_size, read_lanes
from reprosum.cpu.runtime.extremes import track_largest, track_smallest
from reprosum.cpu.runtime.jit import kernel
from reprosum.cpu.runtime.primitives import Floats, Words, as_floats, prefetch, skip, stack_words
from reprosum.cpu.runtime.vectors import LANES, Vector, broadcast, load, store, where_below

# The offsets of this many rows are worked out together.
_WINDOW = 256
MAX_BATCH = 2**5  # as _sum_narrow assumes


class Pace(NamedTuple):
    batch: int  # rows added to a vector of sums while it is in registers; at most MAX_BATCH
    ahead: int  # rows between one that is added and one that is prefetched; likewise


class _Batch(NamedTuple):
    rows: Words  # their offsets, followed by those of later rows
    size: int
    ahead: int
    is_first: bool


@portable
def _row(top: Source, stride: int, used: int, batch: _Batch, row: int) -> Vector:
    """Return one vector of a row: that many terms, or for 0 a whole vector of adjacent ones."""
    prefetch(top, batch.rows[row + batch.ahead])
    offset = batch.rows[row]
    return gather_lanes(top, offset, stride, used) if used else read_lanes(top, offset)


@portable
def _sum_narrow(top: Source, stride: int, used: int, batch: _Batch) -> tuple[Vector, Vector]:
    """Return the naive sums of a batch of narrow terms, and their slack.

    With at most 2**5 terms of at most L, partial sums are at most 2**5 * L. Terms of p bits and at
    least S are multiples of a unit above S / 2**p, so S >= L * 2**(p - 48) makes every partial sum
    exact. Otherwise each of the 2**5 additions is off by at most 2**-53 of 2**5 * L.
    """
    total, largest, smallest = broadcast(0.0), broadcast(0.0), broadcast(math.inf)
    for row in range(batch.size):
        x = _row(top, stride, used, batch, row)
        largest, smallest = track_largest(largest, abs(x)), track_smallest(smallest, abs(x))
        total += x
    needed = largest * broadcast(power_of_two(format_of(top).precision - 48))
    return total, where_below(smallest, needed, largest * broadcast(2.0**-43))


@portable
def _add_vector(
    top: Source, stride: int, used: int, batch: _Batch, sums: Floats, sum_words: int
) -> None:
    """Add a batch to one vector of sums."""
    high = broadcast(0.0)
    low = slack = high
    if not batch.is_first:
        high, low, slack = load(sums, 0), load(sums, LOW), load(sums, SLACK)
    if sum_words == 2:
        for row in range(batch.size):
            high, low, slack = estimate.absorb(
                high, low, slack, _row(top, stride, used, batch, row)
            )
    else:
        total, doubt = _sum_narrow(top, stride, used, batch)
        if batch.is_first:
            high, slack = total, doubt
        else:
            high, error = estimate.two_sum(high, total)
            slack += doubt + abs(error)
    store(sums, 0, high)
    store(sums, LOW, low)
    store(sums, SLACK, slack)


@portable
def _add_batch(
    row: Source, stride: int, width: int, batch: _Batch, sums: Floats, sum_words: int
) -> None:
    whole = width & -LANES if stride == item_size(row) else 0
    if sum_words == 1:
        for column in range(0, whole, LANES):
            _add_vector(skip(row, column * stride), stride, 0, batch, skip(sums, column), 1)
    else:
        for column in range(0, whole, LANES):
            _add_vector(skip(row, column * stride), stride, 0, batch, skip(sums, column), 2)
    for column in range(whole, width, LANES):
        _add_vector(
            skip(row, column * stride), stride, width - column, batch, skip(sums, column), sum_words
        )
    for number in range(batch.size):  # an unaligned row ends in one more cache line
        prefetch(row, batch.rows[number + batch.ahead] + (width - 1) * stride)


@kernel("source", "position")
def sum_rows(terms: Terms, target: Target, finisher: Finisher, pace: Pace, share: Share) -> int:
    """Estimate a share's outputs, and return how many are open."""
    layout, left_open = terms.layout, 0
    tile, rows = as_floats(stack_words(3 * PLANE)), stack_words(_WINDOW)
    window_start = window_stop = 0
    outer, cell, column = locate(layout, share.first)
    first, filled = share.first, 0
    while first < share.last:
        width = min(layout.columns - column, TILE, share.last - first - filled)
        if width == 0 or filled + width > TILE:
            left_open += deliver(target, finisher, share, first, filled, tile)
            first, filled = first + filled, 0
            continue
        origin = skip(terms.source, origin_of(layout, outer, column))
        start, stop = positions_of(terms, cell, share)
        if start == stop:
            for i in range(width):
                put(tile, filled + i, (NO_TERMS, 0.0, 0.0))
        position = start
        while position < stop:
            count = min(pace.batch, stop - position)
            if position < window_start or position + count + pace.ahead > window_stop:
                window_start, window_stop = position, position + _WINDOW
                for i in range(_WINDOW):
                    rows[i] = term_offset(terms, min(position + i, layout.positions - 1))
            batch = _Batch(
                skip(rows, position - window_start), count, pace.ahead, position == start
            )
            _add_batch(
                origin, layout.column_stride, width, batch, skip(tile, filled), finisher.sum_words
            )
            position += count
        filled += width
        outer, cell, column = advance(layout, outer, cell, column + width)
    return left_open
