"""Adds up the products of slices, bounds each entry, and tries the open ones again directly."""

from typing import NamedTuple

from reprosum._core.machine import portable
from reprosum._core.summation import estimate, slices
from reprosum._core.summation.slices import DROPPED, NORM, PLANE_NORMS, UNIT
from reprosum.cpu.common.finish import (
    PLANE,
    SLACK,
    TILE,
    Finisher,
    get,
    put,
    store_estimates,
    stored,
)
from reprosum.cpu.common.layout import Target
from reprosum.cpu.matmul.plain_proof import Entries, Window, bias_at
from reprosum.cpu.matmul.slicing import Lines, Planes, from_line, line_at
from reprosum.cpu.runtime.elements import item_size
from reprosum.cpu.runtime.jit import kernel
from reprosum.cpu.runtime.primitives import (
    Floats,
    as_floats,
    invoke,
    is_given,
    no_floats,
    skip,
    stack_words,
)
from reprosum.cpu.sums.exact import is_open


class Partials(NamedTuple):
    """The float64 products for one span of the inner dimension."""

    values: Floats  # (product, left line, column)
    number: int
    level: int
    roundings: int  # the most that a term has met in any one of them
    carried: Floats  # None, or the estimates of (left line, column) between spans
    is_first: bool
    is_last: bool


@portable
def _add_products(partials: Partials, at: int, size: int, count: int, tile: Floats) -> None:
    values = skip(partials.values, at)
    for i in range(count):  # BLAS may give -0.0, which is NO_TERMS
        put(tile, i, (values[i] + 0.0 if partials.number else 0.0, 0.0, 0.0))
    for number in range(1, partials.number):
        values = skip(partials.values, number * size + at)
        for i in range(count):
            high, low, slack = get(tile, i)
            put(tile, i, estimate.absorb(high, low, slack, values[i]))


@portable
def _facts(planes: Planes, line: int) -> slices.Facts:
    facts, lines = skip(planes.facts, line), planes.lines
    return facts[UNIT * lines], facts[NORM * lines], facts[DROPPED * lines]


@portable
def _bound_plain(partials: Partials, left: Planes, right: Planes, count: int, tile: Floats) -> None:
    """The facts of left and right start at the lines in hand."""
    norm, unit = left.facts[NORM * left.lines], left.facts[UNIT * left.lines]
    norms, units = skip(right.facts, NORM * right.lines), skip(right.facts, UNIT * right.lines)
    rate = slices.slack_per_norm(partials.roundings)
    for i in range(count):
        tile[SLACK + i] += slices.plain_slack(norm * norms[i], unit * units[i], rate)


@portable
def _bound_sliced(
    partials: Partials, left: Planes, right: Planes, count: int, tile: Floats
) -> None:
    """Bound the inexact products and what was dropped, and undo the scaling."""
    rate = slices.slack_per_norm(partials.roundings)
    for plane in range(1, partials.level + 2):
        weight = rate * left.facts[(PLANE_NORMS + plane) * left.lines]
        norms = skip(right.facts, (PLANE_NORMS + partials.level + plane) * right.lines)
        for i in range(count):
            tile[SLACK + i] += weight * norms[i]
    ours = _facts(left, 0)
    for i in range(count):
        put(tile, i, slices.finish_sliced(get(tile, i), ours, _facts(right, i)))


@portable
def _carry(partials: Partials, at: int, count: int, tile: Floats) -> None:
    carried = skip(partials.carried, 3 * at)
    if not partials.is_first:
        for i in range(count):
            high, low, slack = get(tile, i)
            put(tile, i, estimate.merge(high, low, slack, stored(carried, i)))
    store_estimates(carried, count, tile)


@kernel()
def prove(
    target: Target,
    finish: int,
    window: Window,
    partials: Partials,
    left: Planes,
    right: Planes,
    first: int,
    last: int,
) -> int:
    """Do the entries of left lines first to last - 1, and return how many are open."""
    tile, columns, left_open = as_floats(stack_words(3 * PLANE)), window.columns, 0
    (item, row), start, filled = divmod(first, window.rows), 0, 0
    for line in range(first, last):
        for column in range(0, columns, TILE):
            count, at = min(TILE, columns - column), line * columns + column
            output = window.first + item * window.item_stride + row * window.row_stride + column
            if filled and (output != start + filled or filled + count > TILE):
                left_open += invoke(finish, (target, start, filled, tile, False))
                filled = 0
            ours, theirs = from_line(left, line), from_line(right, item * columns + column)
            entries = skip(tile, filled)
            _add_products(partials, at, left.lines * columns, count, entries)
            if partials.level:
                _bound_sliced(partials, ours, theirs, count, entries)
            else:
                _bound_plain(partials, ours, theirs, count, entries)
            if is_given(partials.carried):
                _carry(partials, at, count, entries)
            if partials.is_last:
                start, filled = output - filled, filled + count
        item, row = (item, row + 1) if row + 1 < window.rows else (item + 1, 0)
    return left_open + (invoke(finish, (target, start, filled, tile, False)) if filled else 0)


@kernel("result")
def retry(
    entries: Entries, finisher: Finisher, dot: int, left: Lines, right: Lines, first: int, last: int
) -> int:
    """Estimate each open entry by dot_run, at that address. Return how many stay open."""
    tile, left_open, (out, window, bias) = as_floats(stack_words(3 * PLANE)), 0, entries
    for line in range(first, last):
        item, row = divmod(line, window.rows)
        start = window.first + item * window.item_stride + row * window.row_stride
        any_open = False
        for column in range(window.columns):  # this loop vectorises, and the next seldom runs
            any_open |= is_open(out, start + column)
        for column in range(window.columns if any_open else 0):
            if is_open(out, start + column):
                x, y = line_at(left, item, row), line_at(right, item, column)
                invoke(dot, (x, left.stride, y, right.stride, left.length, False, tile))
                base = bias.values
                if is_given(base):
                    base = skip(bias_at(bias, item, row), column * bias.stride)
                place = skip(out, (start + column) * item_size(out))
                target = Target(place, base, 1.0, 0.0, False, no_floats(), 1, 1, 0)
                left_open += invoke(finisher.address, (target, 0, 1, tile, finisher.overflow_free))
    return left_open
