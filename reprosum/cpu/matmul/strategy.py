"""Products of real matrices: direct kernels for thin or tiny ones, and slices for the rest."""

import math

import numpy as np

from reprosum._core.elementwise import arithmetic
from reprosum._jobs.dtypes import Array, DType, encoding_of
from reprosum._jobs.tiling import DirectLimits
from reprosum.cpu import elementwise
from reprosum.cpu.common.axes import coalesce
from reprosum.cpu.common.layout import Axes, Factors, Layout, Terms, make_axes
from reprosum.cpu.matmul import levels
from reprosum.cpu.runtime import recording
from reprosum.cpu.sums import passes
from reprosum.cpu.sums.ladder import climb, make_target

DIRECT = DirectLimits(3, 1024, 1 << 15)


def _layout(lines: Array, rows: int, columns: int, is_left: bool) -> Layout:
    """Describe the lines of one side, (*batch, line, inner), for outputs (*batch, row, column)."""
    *batch, line_stride, stride = lines.strides
    row_stride, column_stride = (line_stride, 0) if is_left else (0, line_stride)
    outer = coalesce([*zip(lines.shape, batch, strict=False), (rows, row_stride)])
    length = lines.shape[-1]
    return Layout(make_axes(outer), 1, columns, column_stride, Axes(length, stride, None), length)


def _laid_out(bias: Array) -> Array:
    if not recording.current() or bias.flags.c_contiguous:
        return np.ascontiguousarray(bias)
    copy = recording.scratch(bias.shape, bias.dtype)
    elementwise.evaluate(arithmetic.times, copy, [bias, 1.0, 1.0])
    return copy


def multiply_lines(left: Array, right: Array, bias: Array | None, dtype: DType, fold: int) -> Array:
    """Multiply real lines by lines, (*batch, line, inner), whose batch shapes are equal."""
    (*batch, rows, length), columns = left.shape, right.shape[-2]
    items = math.prod(batch)
    is_direct = DIRECT.admit(items, rows, columns, length)
    if (
        is_direct and columns <= DIRECT.uses and columns < rows
    ):  # the kernels vectorise across columns
        out = multiply_lines(right, left, None if bias is None else bias.mT, dtype, fold)
        return np.ascontiguousarray(out.mT)
    out = np.empty((items, rows, columns), dtype)
    base = None if bias is None else _laid_out(bias).reshape(out.shape)
    target, result = make_target(out, base, fold=fold), encoding_of(dtype)
    ours, theirs = encoding_of(left.dtype), encoding_of(right.dtype)
    if is_direct or levels.multiply(left, right, target, passes.Encodings(ours, result, theirs)):
        terms = Terms(right, _layout(right, rows, columns, False), None, None)
        factors = Factors(left, _layout(left, rows, columns, True), 0)
        finish = climb if is_direct else passes.resolve_open
        finish(terms, target, passes.Encodings(theirs, result, ours), factors)
    return out.reshape(*batch, rows, columns)


def multiply_integers(a: Array, b: Array, bias: Array | None, dtype: DType) -> Array:
    out: Array = np.matmul(a, b, dtype=dtype, casting="unsafe")
    return out if bias is None else out + bias
