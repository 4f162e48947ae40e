"""Products of real matrices: direct kernels for thin or tiny ones, and slices for the rest."""

import math

import numpy as np

from reprosum._engine.dtypes import Array, DType, encoding_of
from reprosum._engine.host import slices
from reprosum._engine.host.axes import coalesce
from reprosum._engine.host.ladder import climb, make_target
from reprosum.cpu import passes
from reprosum.cpu.layout import Axes, Factors, Layout, Terms, make_axes

# Slices repay their packing only if each element is used more often than this...
THIN = 3
# ...and if a matrix, and the whole batch, have more products than these.
TINY_MATRIX, TINY_BATCH = 1024, 1 << 15


def _layout(lines: Array, rows: int, columns: int, is_left: bool) -> Layout:
    """Describe the lines of one side, (*batch, line, inner), for outputs (*batch, row, column)."""
    *batch, line_stride, stride = lines.strides
    row_stride, lane_stride = (line_stride, 0) if is_left else (0, line_stride)
    outer = coalesce([*zip(lines.shape, batch, strict=False), (rows, row_stride)])
    length = lines.shape[-1]
    return Layout(make_axes(outer), 1, columns, lane_stride, Axes(length, stride, None), length)


def _is_direct(items: int, rows: int, columns: int, length: int) -> bool:
    work = rows * columns * length
    return min(rows, columns, length) <= THIN or work <= TINY_MATRIX or items * work <= TINY_BATCH


def multiply_lines(left: Array, right: Array, bias: Array | None, dtype: DType, fold: int) -> Array:
    """Multiply real lines by lines, (*batch, line, inner), whose batch shapes are equal."""
    (*batch, rows, length), columns = left.shape, right.shape[-2]
    items = math.prod(batch)
    is_direct = _is_direct(items, rows, columns, length)
    if is_direct and columns <= THIN and columns < rows:  # the kernels vectorise across columns
        out = multiply_lines(right, left, None if bias is None else bias.mT, dtype, fold)
        return np.ascontiguousarray(out.mT)
    out = np.empty((items, rows, columns), dtype)
    base = None if bias is None else np.ascontiguousarray(bias).reshape(out.shape)
    target, result = make_target(out, base, fold=fold), encoding_of(dtype)
    ours, theirs = encoding_of(left.dtype), encoding_of(right.dtype)
    if is_direct or slices.multiply(left, right, target, passes.Encodings(ours, result, theirs)):
        terms = Terms(right, _layout(right, rows, columns, False), None, None)
        factors = Factors(left, _layout(left, rows, columns, True), 0)
        finish = climb if is_direct else passes.resolve_open
        finish(terms, target, passes.Encodings(theirs, result, ours), factors)
    return out.reshape(*batch, rows, columns)


def multiply_integers(a: Array, b: Array, bias: Array | None, dtype: DType) -> Array:
    out: Array = np.matmul(a, b, dtype=dtype, casting="unsafe")
    return out if bias is None else out + bias
