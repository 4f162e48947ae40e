"""A float64 matrix product for matrices too small to repay a call of BLAS."""

from reprosum._core.machine import multiply_add
from reprosum.cpu.jit import kernel
from reprosum.cpu.lanes import LANES, add_lanes, broadcast, load
from reprosum.cpu.primitives import Floats, skip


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
    """Multiply one plane of each matrix in float64, two rows by three columns at a time."""
    for item in range(items):
        for row in range(0, rows, 2):
            # Past an edge, the last line is done again.
            r0, r1 = item * rows + row, item * rows + min(row + 1, rows - 1)
            for c0 in range(0, columns, 3):
                c1, c2 = min(c0 + 1, columns - 1), min(c0 + 2, columns - 1)
                lines = skip(right, item * columns * pitch)
                s00 = s01 = s02 = s10 = s11 = s12 = broadcast(0.0)
                for i in range(0, length, LANES):
                    x0, x1 = load(left, r0 * pitch + i), load(left, r1 * pitch + i)
                    y = load(lines, c0 * pitch + i)
                    s00, s10 = multiply_add(x0, y, s00), multiply_add(x1, y, s10)
                    y = load(lines, c1 * pitch + i)
                    s01, s11 = multiply_add(x0, y, s01), multiply_add(x1, y, s11)
                    y = load(lines, c2 * pitch + i)
                    s02, s12 = multiply_add(x0, y, s02), multiply_add(x1, y, s12)
                upper, lower = skip(out, r0 * columns), skip(out, r1 * columns)
                upper[c0], upper[c1], upper[c2] = add_lanes(s00), add_lanes(s01), add_lanes(s02)
                lower[c0], lower[c1], lower[c2] = add_lanes(s10), add_lanes(s11), add_lanes(s12)
    return 0
