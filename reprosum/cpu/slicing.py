"""Packs the lines of a matrix as float64, measures them, and cuts them into slices."""

import math
from typing import NamedTuple

from reprosum._core import bins, slices
from reprosum._core.formats import power_of_two
from reprosum._core.machine import multiply_add, portable
from reprosum._core.slices import DROPPED, NORM, PLANE_NORMS, UNIT
from reprosum.cpu.elements import gather_lanes, item_size, read_lanes
from reprosum.cpu.extremes import bottom_field, top_field, track_largest, track_smallest
from reprosum.cpu.jit import kernel
from reprosum.cpu.lanes import LANES, add_lanes, broadcast, load, lowest_bits, store, where_below
from reprosum.cpu.layout import Axes, Source, offset_of
from reprosum.cpu.primitives import Floats, invoke, prefetch, skip

# Lines packed together: enough to use each cache line of a transposed matrix whole.
_GROUP = 16
_STREAM_AHEAD = 1024
_LINES_AHEAD = 4
_STRIDES_AHEAD = 2 * LANES


class Lines(NamedTuple):
    """Some lines of each of a run of matrices."""

    source: Source
    items: Axes
    first_item: int
    rows: int  # lines in each item
    row_stride: int
    length: int
    stride: int


class Planes(NamedTuple):
    values: Floats  # (plane, line, pitch), with zeros up to a whole vector
    facts: Floats  # (fact, line)
    lines: int
    pitch: int


@portable
def line_at(lines: Lines, item: int, row: int) -> Source:
    return skip(
        lines.source, offset_of(lines.items, lines.first_item + item) + row * lines.row_stride
    )


@portable
def from_line(planes: Planes, line: int) -> Planes:
    return Planes(planes.values, skip(planes.facts, line), planes.lines, planes.pitch)


@kernel("source")
def pack(lines: Lines, item: int, first_row: int, rows: int, out: Floats, pitch: int) -> int:
    origin, length, stride = line_at(lines, item, first_row), lines.length, lines.stride
    whole = length & -LANES
    if stride == item_size(origin):
        is_short = length * stride <= _STREAM_AHEAD
        ahead_bytes = _LINES_AHEAD * lines.row_stride if is_short else _STREAM_AHEAD
        for row in range(rows):
            line = skip(origin, row * lines.row_stride)
            for i in range(0, whole, LANES):
                prefetch(line, i * stride + ahead_bytes)
                store(out, row * pitch + i, read_lanes(line, i * stride))
    else:
        for i in range(0, whole, LANES):
            for ahead in range(i + _STRIDES_AHEAD, i + _STRIDES_AHEAD + LANES):
                for row in range(0, rows + LANES - 1, LANES):
                    prefetch(origin, ahead * stride + min(row, rows - 1) * lines.row_stride)
            for row in range(rows):
                offset = row * lines.row_stride + i * stride
                store(out, row * pitch + i, gather_lanes(origin, offset, stride, LANES))
    for row in range(rows if whole < length else 0):
        offset = row * lines.row_stride + whole * stride
        store(out, row * pitch + whole, gather_lanes(origin, offset, stride, length - whole))
    return 0


@portable
def measure(line: Floats, length: int) -> tuple[float, int]:
    """Return a line's sum of squares, and the exponent field of its lowest bit or less."""
    squares, lowest = broadcast(0.0), broadcast(math.inf)
    for i in range(0, length, LANES):
        x = load(line, i)
        squares, lowest = multiply_add(x, x, squares), track_smallest(lowest, lowest_bits(abs(x)))
    return add_lanes(squares), bottom_field(lowest)


@portable
def note_plain_facts(facts: Floats, lines: int, squares: float, bottom: int) -> None:
    """This is for a line whose squares cannot overflow or underflow."""
    norm = slices.norm_bound(squares)
    facts[UNIT * lines] = slices.plain_unit(bottom)
    facts[NORM * lines] = facts[PLANE_NORMS * lines] = norm
    facts[DROPPED * lines] = 0.0 if norm < math.inf else norm


@portable
def _scale(line: Floats, length: int, scaled: Floats, facts: Floats, lines: int) -> float:
    """Bring a line's largest element near 1, drop what is far below it, and return its norm."""
    largest, smallest = broadcast(0.0), broadcast(math.inf)
    for i in range(0, length, LANES):
        size = abs(load(line, i))
        largest, smallest = track_largest(largest, size), track_smallest(smallest, size)
    exponent = slices.scale_exponent(top_field(largest))
    factor, squares = broadcast(power_of_two(-exponent)), broadcast(0.0)
    for i in range(0, length, LANES):
        x = load(line, i) * factor
        x = x + where_below(abs(x), broadcast(slices.SMALLEST), -x)
        store(scaled, i, x)
        squares = multiply_add(x, x, squares)
    norm = slices.norm_bound(add_lanes(squares))
    dropped = slices.dropped_norm(bottom_field(smallest), exponent)
    facts[UNIT * lines], facts[NORM * lines] = power_of_two(exponent), norm + dropped
    facts[DROPPED * lines] = dropped if norm < math.inf else norm
    return norm


@portable
def _slice(planes: Planes, number: int, length: int, level: int, is_right: bool) -> None:
    line, facts = skip(planes.values, number * planes.pitch), skip(planes.facts, number)
    norms, size = skip(facts, PLANE_NORMS * planes.lines), planes.lines * planes.pitch
    rest = 2 * level + 1 if is_right else level + 1
    norms[rest * planes.lines] = norm = _scale(
        line, length, skip(line, rest * size), facts, planes.lines
    )
    for plane in range(1, level + 1):
        anchor, next_rest = broadcast(slices.slice_anchor(norm)), rest - 1 if is_right else rest
        taken = left = broadcast(0.0)
        for i in range(0, length, LANES):
            on_grid, remainder = bins.split(load(line, rest * size + i), anchor)
            store(line, plane * size + i, on_grid)
            store(line, next_rest * size + i, remainder)
            taken = multiply_add(on_grid, on_grid, taken)
            left = multiply_add(remainder, remainder, left)
        rest, norm = next_rest, slices.norm_bound(add_lanes(left))
        norms[plane * planes.lines] = slices.norm_bound(add_lanes(taken))
        norms[rest * planes.lines] = norm


@kernel()
def prepare(
    lines: Lines, packer: int, planes: Planes, level: int, is_right: bool, first: int, last: int
) -> int:
    """Fill the planes and facts of lines first to last - 1. packer is the address of pack."""
    while first < last:
        item, row = divmod(first, lines.rows)
        rows = min(_GROUP, lines.rows - row, last - first)
        invoke(
            packer,
            (lines, item, row, rows, skip(planes.values, first * planes.pitch), planes.pitch),
        )
        for number in range(first, first + rows):
            if level:
                _slice(planes, number, lines.length, level, is_right)
            else:
                squares, bottom = measure(skip(planes.values, number * planes.pitch), lines.length)
                note_plain_facts(skip(planes.facts, number), planes.lines, squares, bottom)
        first += rows
    return 0
