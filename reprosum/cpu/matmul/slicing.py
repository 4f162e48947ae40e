"""Packs the lines of a matrix as float64, measures them, and cuts them into slices."""

import math
from typing import NamedTuple

from reprosum._core.formats import power_of_two
from reprosum._core.machine import multiply_add, portable
from reprosum._core.summation import slices
from reprosum._core.summation.slices import DROPPED, NORM, PLANE_NORMS, UNIT
from reprosum.cpu.matmul.product import Lines, line_at
from reprosum.cpu.runtime.elements import ACROSS, gather_lanes, item_size, read_across, read_lanes
from reprosum.cpu.runtime.extremes import bottom_field, top_field, track_largest, track_smallest
from reprosum.cpu.runtime.jit import kernel
from reprosum.cpu.runtime.primitives import Floats, prefetch, skip
from reprosum.cpu.runtime.vectors import (
    LANES,
    add_lanes,
    broadcast,
    load,
    lowest_bits,
    store,
    where_below,
)
from reprosum.cpu.runtime.words import invoke

# Lines packed together: enough to use each cache line of a transposed matrix whole.
_GROUP = 16
_STREAM_AHEAD = 1024
_LINES_AHEAD = 4
_STRIDES_AHEAD = 2 * LANES
# No sliced product uses plane 0, so its norm's place holds the scaled line's lowest bit.
LOWEST_BIT = PLANE_NORMS


class Planes(NamedTuple):
    values: Floats  # (plane, line, pitch), with zeros up to a whole vector
    facts: Floats  # (fact, line)
    lines: int
    pitch: int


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
        together = rows & -ACROSS if lines.row_stride == item_size(origin) else 0
        for i in range(0, whole, LANES):
            for ahead in range(i + _STRIDES_AHEAD, i + _STRIDES_AHEAD + LANES):
                for row in range(0, rows + LANES - 1, LANES):
                    prefetch(origin, ahead * stride + min(row, rows - 1) * lines.row_stride)
            for row in range(0, together, ACROSS):
                square = read_across(origin, row * lines.row_stride + i * stride, stride)
                for j in range(ACROSS):
                    store(out, (row + j) * pitch + i, square[j])
            for row in range(together, rows):
                offset = row * lines.row_stride + i * stride
                store(out, row * pitch + i, gather_lanes(origin, offset, stride, LANES))
    for row in range(rows if whole < length else 0):
        offset = row * lines.row_stride + whole * stride
        store(out, row * pitch + whole, gather_lanes(origin, offset, stride, length - whole))
    return 0


@portable
def sum_of_squares(line: Floats, length: int) -> float:
    squares = broadcast(0.0)
    for i in range(0, length, LANES):
        squares = multiply_add(load(line, i), load(line, i), squares)
    return add_lanes(squares)  # type: ignore[no-any-return]


@portable
def measure(line: Floats, length: int) -> tuple[float, int]:
    """Return a line's sum of squares, and the exponent field of its lowest bit or less."""
    squares, lowest = broadcast(0.0), broadcast(math.inf)
    for i in range(0, length, LANES):
        x = load(line, i)
        squares, lowest = multiply_add(x, x, squares), track_smallest(lowest, lowest_bits(abs(x)))
    return add_lanes(squares), bottom_field(lowest)


@portable
def note_facts(place: Floats, lines: int, facts: slices.Facts) -> None:
    place[UNIT * lines], place[NORM * lines], place[DROPPED * lines] = facts


class _Line(NamedTuple):
    planes: Planes  # whose values and facts start at this line
    length: int


@portable
def _plane(line: _Line, number: int) -> Floats:
    return skip(line.planes.values, number * line.planes.lines * line.planes.pitch)


def _note(line: _Line, fact: int, value: float) -> None:
    line.planes.facts[fact * line.planes.lines] = value


def _scale(line: _Line, plane: int) -> float:
    """Bring a line's largest element near 1, drop what is far below it, and return its norm."""
    largest, smallest, packed = broadcast(0.0), broadcast(math.inf), line.planes.values
    for i in range(0, line.length, LANES):
        size = abs(load(packed, i))
        largest, smallest = track_largest(largest, size), track_smallest(smallest, size)
    exponent = slices.scale_exponent(top_field(largest))
    factor, squares = broadcast(power_of_two(-exponent)), broadcast(0.0)
    lowest = broadcast(math.inf)
    for i in range(0, line.length, LANES):
        x = load(packed, i) * factor
        x = x + where_below(abs(x), broadcast(slices.SMALLEST), -x)
        store(_plane(line, plane), i, x)
        squares, lowest = multiply_add(x, x, squares), track_smallest(lowest, lowest_bits(abs(x)))
    line.planes.facts[LOWEST_BIT * line.planes.lines] = slices.line_unit(bottom_field(lowest))
    norm = slices.norm_bound(add_lanes(squares))
    facts = slices.scaled_facts(norm, exponent, bottom_field(smallest))
    note_facts(line.planes.facts, line.planes.lines, facts)
    return norm


_slice = slices.slicer(
    scale=_scale,
    note=_note,
    places=lambda line: (0, line.length, LANES),
    load=lambda line, plane, i: load(_plane(line, plane), i),
    store=lambda line, plane, i, x: store(_plane(line, plane), i, x),
    spread=lambda x: broadcast(x),
    add_square=lambda x, total: multiply_add(x, x, total),
    total=lambda line, x: add_lanes(x),
)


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
            values, facts = skip(planes.values, number * planes.pitch), skip(planes.facts, number)
            if level:
                own = Planes(values, facts, planes.lines, planes.pitch)
                _slice(_Line(own, lines.length), level, is_right)
            else:
                note_facts(facts, planes.lines, slices.plain_facts(*measure(values, lines.length)))
        first += rows
    return 0
