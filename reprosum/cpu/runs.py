"""Estimates one output at a time, vectorised along its terms: each block goes into two bins."""

import math

from reprosum._core import bins, estimate
from reprosum._core.bins import BLOCK
from reprosum._core.machine import portable
from reprosum.cpu.elements import as_encoded, format_of, gather_lanes, item_size, read, read_lanes
from reprosum.cpu.finish import NO_TERMS, PLANE, TILE, Finisher, deliver, put
from reprosum.cpu.jit import kernel
from reprosum.cpu.lanes import (
    LANES,
    add_lanes,
    bottom_field,
    broadcast,
    top_field,
    track_largest,
    track_smallest,
)
from reprosum.cpu.layout import (
    Share,
    Source,
    Target,
    Terms,
    advance,
    locate,
    offset_of,
    origin_of,
    positions_of,
    term_offset,
)
from reprosum.cpu.primitives import (
    STREAM_AHEAD,
    Floats,
    as_floats,
    invoke,
    is_given,
    prefetch,
    skip,
    stack_words,
)
from reprosum.cpu.staging import GATHER_AHEAD, STAGED_TERMS

# Fewer terms than this are added one by one.
_SHORT = 24


@portable
def _survey(block: Source, count: int) -> tuple[int, int, float]:
    """Return a block's extreme exponent fields, and its plain float64 sum."""
    size, whole = item_size(block), count & -LANES
    largest, smallest, total = broadcast(0.0), broadcast(math.inf), broadcast(0.0)
    for i in range(0, count, LANES):
        prefetch(block, i * size + STREAM_AHEAD)
        x = (
            read_lanes(block, i * size)
            if i < whole
            else gather_lanes(block, i * size, size, count - i)
        )
        largest, smallest = track_largest(largest, abs(x)), track_smallest(smallest, abs(x))
        total += x
    return top_field(largest), bottom_field(smallest), add_lanes(total)


@portable
def _sum_block(block: Source, count: int, precision: int) -> estimate.Estimate:
    """Estimate the sum of up to BLOCK adjacent terms of that many significant bits."""
    top, bottom, total = _survey(block, count)
    if top == 2047 or bins.fits(top, bottom, precision, 1):
        return total, 0.0, 0.0
    if top > bins.LAST_FIELD:
        return 0.0, 0.0, math.inf
    size, whole = item_size(block), count & -LANES
    anchor, high, low = broadcast(bins.block_anchor(top)), broadcast(0.0), broadcast(0.0)
    for i in range(0, count, LANES):
        prefetch(block, (count + i) * size + STREAM_AHEAD)
        x = (
            read_lanes(block, i * size)
            if i < whole
            else gather_lanes(block, i * size, size, count - i)
        )
        on_grid, rest = bins.split(x, anchor)
        high += on_grid
        low += rest
    slack = 0.0 if bins.fits(top, bottom, precision, 2) else bins.low_bin_error(top)
    return add_lanes(high), add_lanes(low), slack


@portable
def _sum_short(terms: Terms, origin: int, start: int, stop: int) -> estimate.Estimate:
    high, low, slack = 0.0 if start < stop else NO_TERMS, 0.0, 0.0
    for position in range(start, stop):
        if is_given(terms.order):
            ahead = min(position + GATHER_AHEAD, terms.layout.positions - 1)
            prefetch(terms.source, origin + term_offset(terms, ahead))
        term = read(terms.source, origin + term_offset(terms, position))
        high, low, slack = estimate.absorb(high, low, slack, term)
    return high, low, slack


@portable
def _sum_long(
    terms: Terms, origin: int, start: int, stop: int, stage: int, buffer: Floats
) -> estimate.Estimate:
    along, precision = terms.layout.along, format_of(terms.source).precision
    high = low = slack = 0.0
    while start < stop:
        count = min(stop - start, BLOCK)
        if stage:
            count = min(count, STAGED_TERMS)
            staged = invoke(stage, (terms, origin, start, count, buffer))
            block = _sum_block(as_encoded(buffer), staged, precision)
        else:
            if is_given(along.earlier):
                count = min(count, along.size - start % along.size)
            block = _sum_block(
                skip(terms.source, origin + offset_of(along, start)), count, precision
            )
        high, low, slack = estimate.merge(high, low, slack, block)
        start += count
    return high, low, slack


@kernel("source", "position")
def sum_runs(terms: Terms, target: Target, finisher: Finisher, stage: int, share: Share) -> int:
    """stage is the address of that kernel, or 0 if terms are adjacent along the last axis."""
    layout, left_open = terms.layout, 0
    tile, buffer = as_floats(stack_words(3 * PLANE)), as_floats(stack_words(BLOCK))
    outer, cell, lane = locate(layout, share.first)
    for first in range(share.first, share.last, TILE):
        count = min(TILE, share.last - first)
        for i in range(count):
            origin = origin_of(layout, outer, lane)
            start, stop = positions_of(terms, cell, share)
            if stop - start < _SHORT:
                put(tile, i, _sum_short(terms, origin, start, stop))
            else:
                put(tile, i, _sum_long(terms, origin, start, stop, stage, buffer))
            outer, cell, lane = advance(layout, outer, cell, lane + 1)
        left_open += deliver(target, finisher, share, first, count, tile)
    return left_open
