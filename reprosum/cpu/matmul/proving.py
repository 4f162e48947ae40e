"""Adds up the products of slices, bounds each entry, and rounds it."""

from typing import NamedTuple

from reprosum._core.machine import portable
from reprosum._core.summation import estimate, slices
from reprosum._core.summation.slices import DROPPED, NORM, PLANE_NORMS, UNIT
from reprosum.cpu.common.finish import (
    PLANE,
    SLACK,
    TILE,
    get,
    put,
    store_estimates,
    stored,
)
from reprosum.cpu.common.layout import Target
from reprosum.cpu.matmul.product import Window
from reprosum.cpu.matmul.slicing import LOWEST_BIT, Planes, from_line
from reprosum.cpu.runtime.jit import kernel
from reprosum.cpu.runtime.primitives import (
    Floats,
    as_floats,
    is_given,
    skip,
    stack_words,
)
from reprosum.cpu.runtime.words import invoke

_SIZES = 3 * PLANE  # a fourth plane of the tile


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
def _bound_unsliced(
    partials: Partials, left: Planes, right: Planes, count: int, tile: Floats
) -> None:
    """Add the slack of level 0. The facts of left and right start at the lines in hand."""
    norm, unit = left.facts[NORM * left.lines], left.facts[UNIT * left.lines]
    norms, units = skip(right.facts, NORM * right.lines), skip(right.facts, UNIT * right.lines)
    rate = slices.slack_per_norm(partials.roundings)
    for i in range(count):
        tile[SLACK + i] += slices.plain_slack(norm * norms[i], unit * units[i], rate)


@portable
def _bound_sliced(
    partials: Partials, left: Planes, right: Planes, count: int, tile: Floats
) -> None:
    """Bound the inexact products and what was dropped, and undo the scaling.

    Each plane is a multiple of its line's lowest bit, so short mantissas often make all exact.
    """
    rate, sizes = slices.slack_per_norm(partials.roundings), skip(tile, _SIZES)
    for i in range(count):
        sizes[i] = 0.0
    for plane in range(1, partials.level + 2):
        norm = left.facts[(PLANE_NORMS + plane) * left.lines]
        norms = skip(right.facts, (PLANE_NORMS + partials.level + plane) * right.lines)
        for i in range(count):
            sizes[i] += norm * norms[i]
    unit, units = left.facts[LOWEST_BIT * left.lines], skip(right.facts, LOWEST_BIT * right.lines)
    for i in range(count):
        tile[SLACK + i] += slices.plain_slack(sizes[i], unit * units[i], rate)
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
    tile, columns, left_open = as_floats(stack_words(4 * PLANE)), window.columns, 0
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
                _bound_unsliced(partials, ours, theirs, count, entries)
            if is_given(partials.carried):
                _carry(partials, at, count, entries)
            if partials.is_last:
                start, filled = output - filled, filled + count
        item, row = (item, row + 1) if row + 1 < window.rows else (item + 1, 0)
    return left_open + (invoke(finish, (target, start, filled, tile, False)) if filled else 0)
