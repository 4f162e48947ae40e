"""Multiplies lines that are mostly zeros, such as bags of words, by their other elements alone.

A zero times an infinity is left out too. That line's norm is infinite, so its entries stay open.
"""

from reprosum._core.machine import multiply_add, portable
from reprosum.cpu.matmul.gemm import WIDTH, Rows
from reprosum.cpu.matmul.packing import panel_at
from reprosum.cpu.runtime.primitives import Floats, Words, skip
from reprosum.cpu.runtime.vectors import LANES, any_nonzero, broadcast, lane_of, load, store

# An element costs about this many times as much here as in the dense kernel.
_COST = 12
_SAMPLE_LINES = 4


@portable
def is_mostly_zeros(lines: Rows, count: int, depth: int) -> bool:
    """Judge by a few lines. Either answer gives a right sum."""
    allowed = _SAMPLE_LINES * depth // _COST
    for number in range(_SAMPLE_LINES):
        line = skip(lines.first, number * count // _SAMPLE_LINES * lines.pitch)
        for i in range(depth):
            allowed -= line[i] != 0
        if allowed < 0:
            return False
    return True


@portable
def compact(line: Floats, depth: int, places: Words) -> int:
    """Move the non-zeros to the front, with zeros up to a whole vector, and return their number."""
    count = 0
    for start in range(0, depth, LANES):
        if any_nonzero(load(line, start)):
            for i in range(start, start + LANES):
                x = line[i]
                line[count], places[count] = x, i
                count += x != 0
    for i in range(count, (count + LANES - 1) & -LANES):
        line[i] = 0.0
    return count


@portable
def add_line_product(
    out: Floats, line: Floats, places: Words, panels: Floats, sizes: tuple[int, int, int, bool]
) -> None:
    """Do as add_product, with no more roundings, for one compacted line."""
    count, columns, depth, is_first = sizes
    for column in range(0, columns, LANES):
        panel, total = panel_at(panels, column, depth), broadcast(0.0)
        for i in range(count):
            total = multiply_add(broadcast(line[i]), load(panel, places[i] * WIDTH), total)
        if column + LANES <= columns:
            store(out, column, total if is_first else total + load(out, column))
        else:
            for i in range(columns - column):
                out[column + i] = lane_of(total, i) + (0.0 if is_first else out[column + i])
