"""Packs the right matrix into panels, and multiplies planes that are already packed as lines."""

from reprosum._core.machine import multiply_add, portable
from reprosum.cpu.matmul.gemm import DEPTH, WIDTH, Strip, add_product
from reprosum.cpu.matmul.product import Lines, line_at, stretch_of
from reprosum.cpu.runtime.elements import ACROSS, gather_lanes, item_size, read_across, read_lanes
from reprosum.cpu.runtime.jit import kernel
from reprosum.cpu.runtime.primitives import Floats, prefetch, skip
from reprosum.cpu.runtime.vectors import LANES, broadcast, load, store
from reprosum.cpu.runtime.words import invoke

# Positions that are read together from lines that lie side by side.
_STRETCH = 8


@portable
def padded(columns: int) -> int:
    return -(-columns // WIDTH) * WIDTH


@portable
def panel_at(panels: Floats, column: int, depth: int) -> Floats:
    return skip(panels, (column & -WIDTH) * depth + (column & WIDTH - 1))


@kernel("source")
def pack_panels(lines: Lines, item: int, panels: Floats, squares: Floats) -> int:
    """Pack an item's lines, then zeros. Add to each line's sum of squares, padded likewise."""
    origin, size, depth = line_at(lines, item, 0), item_size(lines.source), lines.length
    side_by_side = lines.rows & -LANES if lines.row_stride == size else 0
    for first in range(0, depth if side_by_side else 0, _STRETCH):
        for column in range(0, side_by_side, LANES):
            total, panel = load(squares, column), panel_at(panels, column, depth)
            for i in range(first, min(first + _STRETCH, depth)):
                prefetch(origin, column * size + (i + _STRETCH) * lines.stride)
                x = read_lanes(origin, column * size + i * lines.stride)
                store(panel, i * WIDTH, x)
                total = multiply_add(x, x, total)
            store(squares, column, total)
    for column in range(side_by_side, padded(lines.rows), LANES):
        total, panel = load(squares, column), panel_at(panels, column, depth)
        source, count = skip(origin, column * lines.row_stride), lines.rows - column
        whole = depth & -ACROSS if lines.stride == size and count >= LANES else 0
        for i in range(0, whole, ACROSS):
            # Each step takes the next lines' memory a little further.
            prefetch(source, (LANES + i // ACROSS % LANES) * lines.row_stride + (i & -32) * size)
            prefetch(source, (LANES + i // ACROSS % LANES) * lines.row_stride + (i | 16) * size)
            a, b, c, d = read_across(source, i * size, lines.row_stride)
            store(panel, i * WIDTH, a)
            store(panel, (i + 1) * WIDTH, b)
            store(panel, (i + 2) * WIDTH, c)
            store(panel, (i + 3) * WIDTH, d)
            total += multiply_add(a, a, multiply_add(b, b, multiply_add(c, c, d * d)))
        for i in range(whole, depth):
            x = broadcast(0.0)
            if count > 0:
                x = gather_lanes(source, i * lines.stride, lines.row_stride, count)
            store(panel, i * WIDTH, x)
            total = multiply_add(x, x, total)
        store(squares, column, total)
    return 0


@kernel()
def multiply_planes(
    left: Strip, right: Lines, panel_packer: int, out: Floats, items: int, rows: int, panels: Floats
) -> int:
    """Multiply one plane of each side's lines. The panels have room for one more position."""
    columns = right.rows
    for item in range(items):
        entries = skip(out, item * rows * columns)
        for start in range(0, right.length, DEPTH):
            depth = min(DEPTH, right.length - start)
            unused_squares = skip(panels, padded(columns) * depth)
            for i in range(padded(columns)):
                unused_squares[i] = 0.0
            invoke(panel_packer, (stretch_of(right, start, depth), item, panels, unused_squares))
            ours = Strip(skip(left.first, item * rows * left.pitch + start), left.pitch)
            add_product(entries, ours, panels, rows, columns, depth, start == 0, False)
    return 0
