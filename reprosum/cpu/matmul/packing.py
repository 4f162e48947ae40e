"""Packs the right matrix into panels, and multiplies planes that are already packed as lines."""

from reprosum._core.machine import multiply_add, portable
from reprosum._core.summation.slices import NORM, UNIT
from reprosum.cpu.matmul.gemm import DEPTH, WIDTH, Rows, add_product
from reprosum.cpu.matmul.slicing import Lines, Planes, line_at
from reprosum.cpu.runtime.elements import as_encoded, gather_lanes, item_size, read_lanes
from reprosum.cpu.runtime.extremes import track_smallest
from reprosum.cpu.runtime.jit import kernel
from reprosum.cpu.runtime.primitives import Floats, prefetch, skip
from reprosum.cpu.runtime.vectors import LANES, broadcast, load, lowest_bits, store

# Positions that are read together from lines that lie side by side.
_STRETCH = 8


@portable
def padded(columns: int) -> int:
    return -(-columns // WIDTH) * WIDTH


@portable
def panel_at(panels: Floats, column: int, depth: int) -> Floats:
    return skip(panels, (column & -WIDTH) * depth + (column & WIDTH - 1))


@portable
def transpose(lines: Rows, count: int, panels: Floats, column: int, depth: int) -> None:
    """Fill LANES columns of the panels from up to that many lines, and then with zeros."""
    source, panel = as_encoded(lines.first), panel_at(panels, column, depth)
    if count >= LANES:
        for i in range(depth):
            store(panel, i * WIDTH, gather_lanes(source, 8 * i, 8 * lines.pitch, LANES))
    else:
        for i in range(depth):
            x = gather_lanes(source, 8 * i, 8 * lines.pitch, count) if count > 0 else broadcast(0.0)
            store(panel, i * WIDTH, x)


@kernel("source")
def pack_panels(lines: Lines, item: int, planes: Planes) -> int:
    """Pack the whole vectors of an item's lines that lie side by side. Return how many lines.

    Their squares are added to the fact NORM, and their lowest bits are tracked in UNIT.
    """
    origin, size = line_at(lines, item, 0), item_size(lines.source)
    norms, units = skip(planes.facts, NORM * planes.lines), skip(planes.facts, UNIT * planes.lines)
    whole = lines.rows & -LANES if lines.row_stride == size else 0
    for first in range(0, lines.length, _STRETCH):
        for column in range(0, whole, LANES):
            squares, lowest = load(norms, column), load(units, column)
            panel = panel_at(planes.values, column, lines.length)
            for i in range(first, min(first + _STRETCH, lines.length)):
                prefetch(origin, column * size + (i + _STRETCH) * lines.stride)
                x = read_lanes(origin, column * size + i * lines.stride)
                store(panel, i * WIDTH, x)
                squares = multiply_add(x, x, squares)
                lowest = track_smallest(lowest, lowest_bits(abs(x)))
            store(norms, column, squares)
            store(units, column, lowest)
    return whole


@kernel()
def multiply_planes(
    left: Floats,
    right: Floats,
    out: Floats,
    items: int,
    rows: int,
    columns: int,
    length: int,
    pitch: int,
    panels: Floats,
) -> int:
    """Multiply one plane of each side's lines."""
    for item in range(items):
        entries = skip(out, item * rows * columns)
        for start in range(0, length, DEPTH):
            depth = min(DEPTH, length - start)
            for column in range(0, padded(columns), LANES):
                theirs = Rows(skip(right, (item * columns + column) * pitch + start), pitch)
                transpose(theirs, columns - column, panels, column, depth)
            ours = Rows(skip(left, item * rows * pitch + start), pitch)
            add_product(entries, ours, panels, rows, columns, depth, start == 0)
    return 0
