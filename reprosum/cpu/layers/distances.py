"""Euclidean distances between float32 points: the exact norms of their rounded differences."""

import math
from typing import NamedTuple

import numpy as np

from reprosum._core.formats import FLOAT32, is_finite, power_of_two, round_float
from reprosum._core.machine import multiply_add, portable
from reprosum._core.summation.estimate import OPEN
from reprosum._jobs.dtypes import Array, encoding_of
from reprosum.cpu.common.layout import Result
from reprosum.cpu.runtime import teams
from reprosum.cpu.runtime.elements import read, write_bits, write_rounded
from reprosum.cpu.runtime.jit import kernel
from reprosum.cpu.runtime.primitives import Floats, as_floats, skip, stack_words
from reprosum.cpu.runtime.singles import differences
from reprosum.cpu.runtime.vectors import LANES, broadcast, store

_PANEL = 4 * LANES
# A root's relative error is under half of this for each term, and for each of two more.
ERROR_A_TERM = power_of_two(-52)


class _Sizes(NamedTuple):
    rows: int
    columns: int
    length: int


@portable
def _add_squares(point: Result, panel: Result, length: int, out: Floats) -> None:
    a = b = c = d = broadcast(0.0)
    for i in range(length):
        x, at = read(point, 4 * i), 4 * _PANEL * i
        p, q = differences(x, panel, at), differences(x, panel, at + 4 * LANES)
        r, s = differences(x, panel, at + 8 * LANES), differences(x, panel, at + 12 * LANES)
        a, b = multiply_add(p, p, a), multiply_add(q, q, b)
        c, d = multiply_add(r, r, c), multiply_add(s, s, d)
    for number, total in enumerate((a, b, c, d)):
        store(out, number * LANES, total)


@kernel("result")
def measure(points: Result, panels: Result, out: Result, sizes: _Sizes, tolerance: float) -> int:
    """Write each distance or mark it open, and return how many are open."""
    (rows, columns, length), squares, left_open = sizes, as_floats(stack_words(_PANEL)), 0
    for column in range(0, columns, _PANEL):
        for row in range(rows):
            point, own = skip(points, 4 * row * length), skip(out, 4 * (row * columns + column))
            _add_squares(point, skip(panels, 4 * column * length), length, squares)
            is_tame = True
            for i in range(min(_PANEL, columns - column)):
                root = math.sqrt(squares[i])
                bits = round_float(root * (1 - tolerance), FLOAT32)
                is_open = is_finite(root) & (bits != round_float(root * (1 + tolerance), FLOAT32))
                write_bits(own, 4 * i, OPEN if is_open else bits)
                left_open, is_tame = left_open + is_open, is_tame & is_finite(root)
            for i in range(0 if is_tame else min(_PANEL, columns - column)):
                if not is_finite(squares[i]):
                    write_rounded(own, 4 * i, squares[i])
    return left_open


def fill(points: Array, others: Array, out: Array) -> int:
    """Write (point, other) or mark it open, and return how many are. others may be strided."""
    (rows, length), columns = points.shape, len(others)
    panels = np.pad(others, ((0, -columns % _PANEL), (0, 0))).reshape(-1, _PANEL, length).mT.copy()
    ranges = teams.task_ranges(rows, out.size * length // 4)
    tolerance = (length + 4) * ERROR_A_TERM
    tasks = [
        (points[a:], panels, out[a:], _Sizes(b - a, columns, length), tolerance) for a, b in ranges
    ]
    return teams.launch(measure[encoding_of(out.dtype)], tasks)
