"""An attempt at level 0 in one kernel, which packs, multiplies and proves while all is in cache."""

import math
from typing import NamedTuple

import numpy as np

from reprosum._core.formats import exponent_field
from reprosum._core.machine import bits_float, portable
from reprosum._core.summation.slices import DROPPED, NORM, PLANE_NORMS, UNIT, plain_facts
from reprosum.cpu.common.layout import Target
from reprosum.cpu.matmul import zeros
from reprosum.cpu.matmul.attempt import Array, Attempt, Product, Region, Shapes, carve, pitch_of
from reprosum.cpu.matmul.gemm import CACHED_ROWS, DEPTH, Rows, add_product, roundings
from reprosum.cpu.matmul.packing import pack_panels, padded, transpose
from reprosum.cpu.matmul.proving import Window, prove_plainly
from reprosum.cpu.matmul.slicing import Lines, Planes, from_line, measure, note_facts, pack
from reprosum.cpu.runtime.jit import kernel
from reprosum.cpu.runtime.primitives import Floats, invoke, skip, stack_words
from reprosum.cpu.runtime.vectors import LANES

# Rows are multiplied and proved this many at a time.
TILE_ROWS = 5 * CACHED_ROWS


class Side(NamedTuple):
    lines: Lines
    packer: int  # the address of pack
    planes: Planes  # the values are a buffer: of lines on the left, and of panels on the right


@portable
def _stretch_of(lines: Lines, start: int, length: int) -> Lines:
    source = skip(lines.source, start * lines.stride)
    return Lines(
        source, lines.items, lines.first_item, lines.rows, lines.row_stride, length, lines.stride
    )


@portable
def _start_measuring(planes: Planes, count: int) -> None:
    """For now, NORM is a sum of squares, and UNIT has the exponent field of the lowest bit."""
    for line in range(count):
        planes.facts[NORM * planes.lines + line] = 0.0
        planes.facts[UNIT * planes.lines + line] = math.inf


@portable
def _measure_more(lines: Rows, count: int, length: int, planes: Planes) -> None:
    for line in range(count):
        squares, bottom = measure(skip(lines.first, line * lines.pitch), length)
        planes.facts[NORM * planes.lines + line] += squares
        at = UNIT * planes.lines + line
        planes.facts[at] = min(planes.facts[at], bits_float(bottom << 52))


@portable
def _stop_measuring(planes: Planes, count: int) -> None:
    for line in range(count):
        facts = skip(planes.facts, line)
        bottom = exponent_field(facts[UNIT * planes.lines])
        note_facts(facts, planes.lines, plain_facts(facts[NORM * planes.lines], bottom))


@portable
def _multiply_tile(
    left: Side, right: Side, paneller: int, item: int, top: int, rows: int, sums: Floats
) -> None:
    length, columns = left.lines.length, right.lines.rows
    ours = from_line(left.planes, item * left.lines.rows + top)
    theirs, buffer = from_line(right.planes, item * columns), Rows(ours.values, ours.pitch)
    places = stack_words(DEPTH)
    _start_measuring(ours, rows)
    _start_measuring(theirs, columns)
    for start in range(0, length, DEPTH):
        depth = min(DEPTH, length - start)
        lines = _stretch_of(right.lines, start, depth)
        for column in range(invoke(paneller, (lines, item, theirs)), padded(columns), LANES):
            count = min(LANES, columns - column)
            if count > 0:
                invoke(right.packer, (lines, item, column, count, buffer.first, buffer.pitch))
            _measure_more(buffer, count, depth, from_line(theirs, column))
            transpose(buffer, count, theirs.values, column, depth)
        lines = _stretch_of(left.lines, start, depth)
        for row in range(0, rows, CACHED_ROWS):
            count = min(CACHED_ROWS, rows - row)
            invoke(left.packer, (lines, item, top + row, count, buffer.first, buffer.pitch))
            region = skip(sums, row * columns)
            if not zeros.is_mostly_zeros(buffer, count, depth):
                _measure_more(buffer, count, depth, from_line(ours, row))
                add_product(region, buffer, theirs.values, count, columns, depth, start == 0)
                continue
            for at in range(count):
                line = skip(buffer.first, at * buffer.pitch)
                sizes = zeros.compact(line, depth, places), columns, depth, start == 0
                _measure_more(Rows(line, 0), 1, sizes[0], from_line(ours, row + at))
                entries = skip(region, at * columns)
                zeros.add_line_product(entries, line, places, theirs.values, sizes)
    _stop_measuring(ours, rows)
    _stop_measuring(theirs, columns)


@kernel()
def multiply_plainly(
    left: Side,
    right: Side,
    paneller: int,
    prover: int,
    target: Target,
    window: Window,
    sums: Floats,
) -> int:
    """Return how many entries are open. The addresses are of pack_panels and prove_plainly."""
    left_open, (first, item_stride, row_stride, height, columns) = 0, window
    for item in range(left.planes.lines // height):
        for top in range(0, height, TILE_ROWS):
            rows = min(TILE_ROWS, height - top)
            _multiply_tile(left, right, paneller, item, top, rows, sums)
            tile = Window(
                first + item * item_stride + top * row_stride, 0, row_stride, rows, columns
            )
            ours = from_line(left.planes, item * height + top)
            theirs = from_line(right.planes, item * columns)
            arguments = target, tile, sums, roundings(left.lines.length), ours, theirs
            left_open += invoke(prover, arguments)
    return left_open


def scratch_shapes(sizes: tuple[int, int, int], length: int) -> Shapes:
    """Return the shapes of each side's values and facts, and of the sums."""
    (items, rows, columns), depth = sizes, min(length, DEPTH)
    return [
        (min(max(rows, LANES), CACHED_ROWS), pitch_of(depth)),
        (PLANE_NORMS + 1, items, rows),
        (padded(columns), depth),
        (PLANE_NORMS + 1, items, columns),
        (min(rows, TILE_ROWS), columns),
    ]


class FusedAttempt(Attempt):
    def __init__(self, product: Product, region: Region, scratch: Array) -> None:
        super().__init__(product, region)
        sizes = len(region.items), len(region.rows), len(region.columns)
        *arrays, sums = carve(scratch, scratch_shapes(sizes, self.length))
        (source, result, factor), (ours, theirs) = product.encodings, self.operands()
        left, right = (
            Side(lines, packer.address, Planes(values, facts, facts[0].size, values.shape[-1]))
            for lines, packer, (values, facts) in (
                (ours, pack[source], arrays[:2]),
                (theirs, pack[factor], arrays[2:]),
            )
        )
        addresses = pack_panels[factor].address, prove_plainly[result].address
        arguments = left, right, *addresses, product.target, self.window, sums
        self.left_open = self.run(multiply_plainly[()], [arguments], may_retry=True)
        if self.left_open:
            self.write_nan(*(np.isnan(side.planes.facts[DROPPED]) for side in (left, right)))
