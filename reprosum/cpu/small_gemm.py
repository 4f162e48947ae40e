"""A float64 matrix product for matrices too small to repay a call of BLAS."""

from typing import Any

from reprosum._core.machine import multiply_add, portable
from reprosum.cpu.elements import as_encoded, gather_lanes
from reprosum.cpu.jit import kernel
from reprosum.cpu.lanes import LANES, broadcast, lane_of, load, store
from reprosum.cpu.primitives import Floats, as_floats, skip, stack_words

# Six vectors of sums and two of factors fill sixteen 256-bit registers.
_ROWS = 6
_DEPTH = 256


@portable
def _multiply_strip(lines: Floats, pitch: int, rows: int, panel: Floats, depth: int) -> Any:
    """Return the products of _ROWS lines with a panel. Past `rows`, the last line is repeated."""
    o1, o2, o3 = min(1, rows - 1) * pitch, min(2, rows - 1) * pitch, min(3, rows - 1) * pitch
    o4, o5 = min(4, rows - 1) * pitch, min(5, rows - 1) * pitch
    s0 = s1 = s2 = s3 = s4 = s5 = broadcast(0.0)
    for i in range(depth):
        x, y = skip(lines, i), load(panel, i * LANES)
        s0, s1 = multiply_add(broadcast(x[0]), y, s0), multiply_add(broadcast(x[o1]), y, s1)
        s2, s3 = multiply_add(broadcast(x[o2]), y, s2), multiply_add(broadcast(x[o3]), y, s3)
        s4, s5 = multiply_add(broadcast(x[o4]), y, s4), multiply_add(broadcast(x[o5]), y, s5)
    return s0, s1, s2, s3, s4, s5


@portable
def _add_strip(out: Floats, columns: int, rows: int, width: int, sums: Any, is_first: bool) -> None:
    for row in range(min(rows, _ROWS)):
        at = row * columns
        if width >= LANES:
            store(out, at, sums[row] if is_first else sums[row] + load(out, at))
        else:
            for j in range(width):
                out[at + j] = lane_of(sums[row], j) + (0.0 if is_first else out[at + j])


@kernel()
def multiply_small(
    left: Floats,
    right: Floats,
    out: Floats,
    items: int,
    rows: int,
    columns: int,
    length: int,
    pitch: int,
) -> int:
    """Multiply one plane of each side's lines, LANES columns at a time."""
    panel = as_floats(stack_words(_DEPTH * LANES))
    for item in range(items):
        for column in range(0, columns, LANES):
            width, lines = (
                columns - column,
                as_encoded(skip(right, (item * columns + column) * pitch)),
            )
            for start in range(0, length, _DEPTH):
                depth = min(_DEPTH, length - start)
                for i in range(depth):
                    store(panel, i * LANES, gather_lanes(lines, 8 * (start + i), 8 * pitch, width))
                for row in range(0, rows, _ROWS):
                    line = item * rows + row
                    sums = _multiply_strip(
                        skip(left, line * pitch + start), pitch, rows - row, panel, depth
                    )
                    _add_strip(
                        skip(out, line * columns + column),
                        columns,
                        rows - row,
                        width,
                        sums,
                        start == 0,
                    )
    return 0
