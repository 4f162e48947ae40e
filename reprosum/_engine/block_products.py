"""Adds a product of two NumPy matrices to totals, unrounded."""

import numpy as np

from reprosum._engine.totals import ExactTotals
from reprosum._jobs.dtypes import Array, is_integral

# A stretch of the inner axis has about this many factors of the larger matrix.
_STRETCH = 1 << 18
_LEAST_LENGTH, _MOST_SLICES = 256, 8
# Between these, no product of slices underflows or overflows.
_LEAST, _MOST = 2.0**-400, 2.0**400
# With up to this many entries for each line, exact dot products are quicker than slices.
_FEW_ENTRIES = 8


def _slices(lines: Array, width: int) -> list[Array] | None:
    """Return matrices that add up to the lines, each line of each having that many bits on a grid.

    None says that the lines are too hard for that.
    """
    if is_integral(lines.dtype) and lines.itemsize == 8:
        return None
    rest, found = lines.astype(np.float64), list[Array]()
    while (tops := abs(rest).max(1, keepdims=True)).any():
        if len(found) == _MOST_SLICES or not ((tops == 0) | (tops > _LEAST) & (tops < _MOST)).all():
            return None
        anchors = np.ldexp(1.5, np.frexp(tops)[1] + 52 - width)
        found.append((rest + anchors) - anchors)
        rest -= found[-1]
    return found


def _add_dots(totals: ExactTotals, a: Array, b: Array) -> None:
    for cell, (row, column) in enumerate(np.ndindex(len(a), b.shape[1])):
        totals.add_products(a[row], b[:, column], cell)


def add_product(totals: ExactTotals, a: Array, b: Array) -> None:
    """The matrices are real, and the totals have a cell for each entry."""
    if totals.cells <= _FEW_ENTRIES * (len(a) + b.shape[1]):
        _add_dots(totals, a, b)
        return
    length = max(_STRETCH // max(len(a), b.shape[1]), _LEAST_LENGTH)
    width = (53 - length.bit_length()) // 2  # so that any sum of products of slices is exact
    for start in range(0, len(b), length):
        left, right = a[:, start : start + length], b[start : start + length]
        ours, theirs = _slices(left, width), _slices(right.T, width)
        if ours is None or theirs is None:
            _add_dots(totals, left, right)
            continue
        for x in ours if theirs else ():
            totals.ready_to_add(np.stack([(x @ y.T).reshape(-1) for y in theirs]), None)()
