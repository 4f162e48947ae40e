"""Estimates one output at a time, vectorised along its terms: each block goes into two bins."""

import math

from reprosum._core.formats import FLOAT32
from reprosum._core.machine import bits_float, portable
from reprosum._core.summation import bins, estimate
from reprosum._core.summation.bins import BLOCK
from reprosum.cpu.common.finish import NO_TERMS, PLANE, TILE, Finisher, deliver, put
from reprosum.cpu.common.layout import (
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
from reprosum.cpu.common.staging import GATHER_AHEAD, STAGED_TERMS
from reprosum.cpu.runtime.elements import (
    as_encoded,
    format_of,
    gather_lanes,
    item_size,
    read,
    read_lanes,
)
from reprosum.cpu.runtime.extremes import (
    bottom_field,
    fields_of_singles,
    top_field,
    track_largest,
    track_singles,
    track_smallest,
)
from reprosum.cpu.runtime.jit import kernel
from reprosum.cpu.runtime.primitives import (
    STREAM_AHEAD,
    Floats,
    as_floats,
    is_given,
    prefetch,
    skip,
    stack_words,
)
from reprosum.cpu.runtime.vectors import LANES, Vector, add_lanes, broadcast
from reprosum.cpu.runtime.words import invoke

# Fewer terms than this are added one by one.
_SHORT = 24
# A block keeps the grid of an earlier one while that costs it no more than this many bits.
_SPARE_BITS = 3


@portable
def _lanes_at(block: Source, start: int, count: int) -> Vector:
    size = item_size(block)
    prefetch(block, start * size + STREAM_AHEAD)
    if start + LANES <= count:
        return read_lanes(block, start * size)
    return gather_lanes(block, start * size, size, count - start)


@portable
def _survey(block: Source, count: int) -> tuple[int, int, float]:
    """Return a block's extreme exponent fields, and its naive float64 sum."""
    size, top, bottom = item_size(block), 0, 2047
    total, paired = broadcast(0.0), 0
    if format_of(block).precision <= FLOAT32.precision:
        largest, smallest, other = total, broadcast(bits_float(-1)), total
        paired = count & -2 * LANES
        for i in range(0, paired, 2 * LANES):
            prefetch(block, i * size + STREAM_AHEAD)
            x, y = read_lanes(block, i * size), read_lanes(block, (i + LANES) * size)
            largest, smallest = track_singles(largest, smallest, x, y)
            total, other = total + x, other + y
        total += other
        top, bottom = fields_of_singles(largest, smallest)
    if paired < count:
        largest, smallest = broadcast(0.0), broadcast(math.inf)
        for i in range(paired, count, LANES):
            x = _lanes_at(block, i, count)
            largest, smallest = track_largest(largest, abs(x)), track_smallest(smallest, abs(x))
            total += x
        top, bottom = max(top, top_field(largest)), min(bottom, bottom_field(smallest))
    return top, bottom, add_lanes(total)


@portable
def _fill_bins(block: Source, count: int, grid: int) -> tuple[int, int, float, float]:
    """Return a block's extreme exponent fields, and its two bins, if no field is above grid."""
    anchor, high, low = broadcast(bins.block_anchor(grid)), broadcast(0.0), broadcast(0.0)
    largest, smallest = broadcast(0.0), broadcast(math.inf)
    for i in range(0, count, LANES):
        x = _lanes_at(block, i, count)
        largest, smallest = track_largest(largest, abs(x)), track_smallest(smallest, abs(x))
        on_grid, rest = bins.split(x, anchor)
        high += on_grid
        low += rest
    return top_field(largest), bottom_field(smallest), add_lanes(high), add_lanes(low)


@portable
def _sum_block(
    block: Source, count: int, precision: int, grid: int
) -> tuple[estimate.Estimate, int]:
    """Estimate the sum of up to BLOCK adjacent terms of that many significant bits.

    grid is the exponent field to which the bins were last fitted, and is returned with the sum.
    """
    if precision <= bins.BIN_BITS:
        top, bottom, high = _survey(block, count)
        if top == 2047 or bins.fits(top, bottom, precision, 1):
            return (high, 0.0, 0.0), grid
        low, needs_fitting = 0.0, True
    else:
        top, bottom, high, low = _fill_bins(block, count, grid)
        if top > bins.LAST_FIELD:
            return (0.0, 0.0, math.inf), grid
        is_loose = grid - top > _SPARE_BITS and not bins.fits(grid, bottom, precision, 2)
        needs_fitting = top > grid or is_loose
    if needs_fitting:
        grid = top
        _, _, high, low = _fill_bins(block, count, grid)
    slack = 0.0 if bins.fits(grid, bottom, precision, 2) else bins.low_bin_error(grid)
    return (high, low, slack), grid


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
    terms: Terms, origin: int, start: int, stop: int, stage: int, buffer: Floats, grid: int
) -> tuple[estimate.Estimate, int]:
    along, precision = terms.layout.along, format_of(terms.source).precision
    high = low = slack = 0.0
    while start < stop:
        count = min(stop - start, BLOCK)
        if stage:
            count = min(count, STAGED_TERMS)
            staged = invoke(stage, (terms, origin, start, count, buffer))
            block, grid = _sum_block(as_encoded(buffer), staged, precision, grid)
        else:
            if is_given(along.earlier):
                count = min(count, along.size - start % along.size)
            run = skip(terms.source, origin + offset_of(along, start))
            block, grid = _sum_block(run, count, precision, grid)
        high, low, slack = estimate.merge(high, low, slack, block)
        start += count
    return (high, low, slack), grid


@kernel("source", "position")
def sum_runs(terms: Terms, target: Target, finisher: Finisher, stage: int, share: Share) -> int:
    """Estimate a share's outputs, and return how many are open.

    stage is the address of that kernel, or 0 if terms are adjacent along the last axis.
    """
    layout, left_open, grid = terms.layout, 0, 0
    tile, buffer = as_floats(stack_words(3 * PLANE)), as_floats(stack_words(BLOCK))
    outer, cell, column = locate(layout, share.first)
    for first in range(share.first, share.last, TILE):
        count = min(TILE, share.last - first)
        for i in range(count):
            origin = origin_of(layout, outer, column)
            start, stop = positions_of(terms, cell, share)
            if stop - start < _SHORT:
                put(tile, i, _sum_short(terms, origin, start, stop))
            else:
                total, grid = _sum_long(terms, origin, start, stop, stage, buffer, grid)
                put(tile, i, total)
            outer, cell, column = advance(layout, outer, cell, column + 1)
        left_open += deliver(target, finisher, share, first, count, tile)
    return left_open
