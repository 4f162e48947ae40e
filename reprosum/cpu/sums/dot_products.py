"""Estimates sums of products directly: along each output's terms, or across a row of outputs."""

from reprosum._core.machine import portable
from reprosum._core.summation import drift as products
from reprosum._core.summation import estimate
from reprosum.cpu.common.finish import LOW, PLANE, SLACK, TILE, Finisher, deliver, get, put
from reprosum.cpu.common.layout import (
    Factor,
    Factors,
    Share,
    Source,
    Target,
    Terms,
    advance,
    locate,
    offset_of,
    origin_of,
)
from reprosum.cpu.runtime.elements import format_of, gather_lanes, item_size, read, read_lanes
from reprosum.cpu.runtime.jit import kernel
from reprosum.cpu.runtime.primitives import (
    STREAM_AHEAD,
    Floats,
    Words,
    as_floats,
    prefetch,
    skip,
    stack_words,
)
from reprosum.cpu.runtime.teams import part_of
from reprosum.cpu.runtime.vectors import (
    LANES,
    Vector,
    VectorSums,
    broadcast,
    lane_of,
    load,
    store,
    unzip,
)
from reprosum.cpu.runtime.words import invoke
from reprosum.cpu.sums.across_outputs import MAX_BATCH, Pace

# How a vector of terms and its factors lie.
_BOTH_ADJACENT, _ONE_FACTOR, _STRIDED = 0, 1, 2


@portable
def _is_short(source: Source, factor: Factor) -> bool:
    return bool(format_of(source).precision + format_of(factor).precision <= 53)


@portable
def _first_drift(source: Source, factor: Factor, is_quick: bool) -> Vector:
    return broadcast(estimate.UNDERFLOW_LOSS if is_quick and not _is_short(source, factor) else 0.0)


@portable
def _absorb(state: VectorSums, x: Vector, y: Vector, is_short: bool, is_quick: bool) -> VectorSums:
    high, low, drift = state
    if is_short and is_quick:
        return products.absorb_short_quickly(high, low, drift, x, y)
    if is_short:
        return products.absorb_short(high, low, drift, x, y)
    if is_quick:
        return products.absorb_quickly(high, low, drift, x, y)
    return products.absorb(high, low, drift, x, y)


@portable
def _join(state: VectorSums, other: VectorSums) -> VectorSums:
    high, error = estimate.two_sum(state[0], other[0])
    partial = state[1] + other[1]
    low = partial + error
    return high, low, state[2] + other[2] + abs(partial) + abs(low)


@portable
def _join_lanes(state: VectorSums) -> estimate.Estimate:
    for _ in range(3):  # each round halves the eight lanes
        highs, lows, drifts = unzip(state[0]), unzip(state[1]), unzip(state[2])
        state = _join((highs[0], lows[0], drifts[0]), (highs[1], lows[1], drifts[1]))
    high, low, drift = state
    return lane_of(high, 0), lane_of(low, 0), products.slack_of(lane_of(drift, 0))


@portable
def _absorb_at(
    state: VectorSums, source: Source, factor: Factor, i: int, is_quick: bool
) -> VectorSums:
    x, y = read_lanes(source, i * item_size(source)), read_lanes(factor, i * item_size(factor))
    return _absorb(state, x, y, _is_short(source, factor), is_quick)


@portable
def _prefetch_at(source: Source, factor: Factor, i: int) -> None:
    prefetch(source, i * item_size(source) + STREAM_AHEAD)
    prefetch(factor, i * item_size(factor) + STREAM_AHEAD)


@portable
def _add_adjacent(
    state: VectorSums, source: Source, factor: Factor, count: int, is_quick: bool
) -> VectorSums:
    """Add the products of whole vectors of adjacent terms.

    state has no terms yet. The quickest form would wait on its one addition, so it runs two.
    """
    paired = 0
    if is_quick and _is_short(source, factor):
        other, paired = state, count & -2 * LANES
        for i in range(0, paired, 2 * LANES):
            _prefetch_at(source, factor, i)
            state = _absorb_at(state, source, factor, i, True)
            other = _absorb_at(other, source, factor, i + LANES, True)
        state = _join(state, other)
    for i in range(paired, count, LANES):
        _prefetch_at(source, factor, i)
        state = _absorb_at(state, source, factor, i, is_quick)
    return state


@kernel("source", "factor")
def dot_run(
    source: Source, stride: int, factor: Factor, step: int, count: int, is_quick: bool, tile: Floats
) -> int:
    """Put the estimate of a strided dot product in a tile's first place."""
    state = broadcast(0.0), broadcast(0.0), _first_drift(source, factor, is_quick)
    whole = count & -LANES if stride == item_size(source) and step == item_size(factor) else 0
    if is_quick:
        state = _add_adjacent(state, source, factor, whole, True)
    else:
        state = _add_adjacent(state, source, factor, whole, False)
    for i in range(whole, count, LANES):
        x = gather_lanes(source, i * stride, stride, count - i)
        y = gather_lanes(factor, i * step, step, count - i)
        state = _absorb(state, x, y, _is_short(source, factor), False)
    put(tile, 0, _join_lanes(state))
    return 0


@kernel("source", "factor")
def dot_closely(
    source: Source, stride: int, factor: Factor, step: int, count: int, tile: Floats
) -> int:
    """Do as dot_run, but leave no slack unless something was lost, so that a tie is settled."""
    high = low = slack = broadcast(0.0)
    whole = count & -LANES if stride == item_size(source) and step == item_size(factor) else 0
    for i in range(0, count, LANES):
        if i < whole:
            x, y = read_lanes(source, i * stride), read_lanes(factor, i * step)
        else:
            x = gather_lanes(source, i * stride, stride, count - i)
            y = gather_lanes(factor, i * step, step, count - i)
        if _is_short(source, factor):
            high, low, slack = estimate.absorb(high, low, slack, x * y)
        else:
            high, low, slack = estimate.merge(high, low, slack, products.exactly(x, y))
    for _ in range(3):
        (high, other_high), (low, other_low), slacks = unzip(high), unzip(low), unzip(slack)
        high, low, slack = estimate.merge(high, low, slacks[0], (other_high, other_low, slacks[1]))
    put(tile, 0, (lane_of(high, 0), lane_of(low, 0), lane_of(slack, 0)))
    return 0


@kernel()
def multiply_runs(
    terms: Terms,
    target: Target,
    finisher: Finisher,
    factors: Factors,
    is_quick: bool,
    dot: int,
    share: Share,
) -> int:
    """Estimate a share's outputs one by one, by dot_run at `dot`. Return how many are open."""
    tile, left_open = as_floats(stack_words(3 * PLANE)), 0
    along, beside = terms.layout.along, factors.layout.along
    outer, cell, column = locate(terms.layout, share.first)
    start, stop = part_of(0, terms.layout.positions, share.piece, share.pieces)
    for first in range(share.first, share.last, TILE):
        count = min(TILE, share.last - first)
        for i in range(count):
            origin = origin_of(terms.layout, outer, column)
            other = origin_of(factors.layout, outer, column)
            position, total = start, (0.0, 0.0, 0.0)
            while position < stop:
                run = min(stop - position, along.size - position % along.size)
                source = skip(terms.source, origin + offset_of(along, position))
                factor = skip(factors.source, other + offset_of(beside, position))
                invoke(
                    dot, (source, along.stride, factor, beside.stride, run, is_quick, skip(tile, i))
                )
                high, low, slack = get(tile, i)
                total = (
                    estimate.merge(high, low, slack, total) if position > start else get(tile, i)
                )
                position += run
            put(tile, i, total)
            outer, cell, column = advance(terms.layout, outer, cell, column + 1)
        left_open += deliver(target, finisher, share, first, count, tile)
    return left_open


@portable
def _add_batch(
    source: Source,
    factor: Factor,
    strides: tuple[int, int],
    columns: tuple[int, int],
    rows: Words,
    count: int,
    sums: Floats,
    form: int,
    is_quick: bool,
) -> None:
    """Add count rows to some columns. rows holds offsets of terms, factors and later terms."""
    for column in range(columns[0], columns[1], LANES):
        left, right = skip(source, column * strides[0]), skip(factor, column * strides[1])
        state = load(sums, column), load(sums, LOW + column), load(sums, SLACK + column)
        for row in range(count):
            prefetch(left, rows[3 * row + 2])
            if form == _STRIDED:
                x = gather_lanes(left, rows[3 * row], strides[0], columns[1] - column)
            else:
                x = read_lanes(left, rows[3 * row])
            if strides[1] == 0 if form == _STRIDED else form == _ONE_FACTOR:
                y = broadcast(read(right, rows[3 * row + 1]))
            elif form == _STRIDED:
                y = gather_lanes(right, rows[3 * row + 1], strides[1], columns[1] - column)
            else:
                y = read_lanes(right, rows[3 * row + 1])
            state = _absorb(state, x, y, _is_short(source, factor), is_quick)
        store(sums, column, state[0])
        if not (is_quick and _is_short(source, factor)):  # that form leaves low at zero
            store(sums, LOW + column, state[1])
        store(sums, SLACK + column, state[2])


@kernel("source", "factor")
def multiply_rows(
    terms: Terms,
    target: Target,
    finisher: Finisher,
    factors: Factors,
    is_quick: bool,
    pace: Pace,
    share: Share,
) -> int:
    """Estimate a share's outputs a row at a time, and return how many are open."""
    layout, left_open = terms.layout, 0
    tile, rows = as_floats(stack_words(3 * PLANE)), stack_words(3 * MAX_BATCH)
    strides = layout.column_stride, factors.layout.column_stride
    is_adjacent = strides[0] == item_size(terms.source) and strides[1] in (
        0,
        item_size(factors.source),
    )
    outer, cell, column = locate(layout, share.first)
    start, stop = part_of(0, terms.layout.positions, share.piece, share.pieces)
    first, filled = share.first, 0
    while first < share.last:
        width = min(layout.columns - column, TILE, share.last - first - filled)
        if width == 0 or filled + width > TILE:
            for i in range(filled):
                tile[SLACK + i] = products.slack_of(tile[SLACK + i])
            left_open += deliver(target, finisher, share, first, filled, tile)
            first, filled = first + filled, 0
            continue
        source = skip(terms.source, origin_of(layout, outer, column))
        factor = skip(factors.source, origin_of(factors.layout, outer, column))
        sums, whole = skip(tile, filled), width & -LANES if is_adjacent else 0
        for i in range(0, width, LANES):
            store(sums, i, broadcast(0.0))
            store(sums, LOW + i, broadcast(0.0))
            store(sums, SLACK + i, _first_drift(source, factor, is_quick))
        for position in range(start, stop, pace.batch):
            count = min(pace.batch, stop - position)
            for row in range(count):
                rows[3 * row] = offset_of(layout.along, position + row)
                rows[3 * row + 1] = offset_of(factors.layout.along, position + row)
                rows[3 * row + 2] = rows[3 * row] + pace.ahead * layout.along.stride
            if strides[1] != 0:
                _add_batch(
                    source, factor, strides, (0, whole), rows, count, sums, _BOTH_ADJACENT, False
                )
            elif is_quick:
                _add_batch(
                    source, factor, strides, (0, whole), rows, count, sums, _ONE_FACTOR, True
                )
            else:
                _add_batch(
                    source, factor, strides, (0, whole), rows, count, sums, _ONE_FACTOR, False
                )
            _add_batch(source, factor, strides, (whole, width), rows, count, sums, _STRIDED, False)
        filled += width
        outer, cell, column = advance(layout, outer, cell, column + width)
    return left_open
