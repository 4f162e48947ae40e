"""Matrix products of any batch shape and dtype, reduced to real ones."""

import math

import numpy as np

from reprosum._engine import reductions, slices
from reprosum._engine.axes import coalesce
from reprosum._engine.dtypes import Array, DType, as_pairs, encoding_of, from_parts, part_dtype
from reprosum._engine.ladder import climb, make_target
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


def _multiply_lines(
    left: Array, right: Array, bias: Array | None, dtype: DType, fold: int
) -> Array:
    """Multiply real lines by lines, (*batch, line, inner), whose batch shapes are equal."""
    (*batch, rows, length), columns = left.shape, right.shape[-2]
    items = math.prod(batch)
    is_direct = _is_direct(items, rows, columns, length)
    if is_direct and columns <= THIN and columns < rows:  # the kernels vectorise across columns
        out = _multiply_lines(right, left, None if bias is None else bias.mT, dtype, fold)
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


def _multiply_real(a: Array, b: Array, bias: Array | None, dtype: DType, fold: int = 0) -> Array:
    batch = (
        a.shape[:-2]
        if a.shape[:-2] == b.shape[:-2]
        else np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    )
    shape, length = (*batch, a.shape[-2], b.shape[-1]), a.shape[-1]
    if bias is not None:
        bias = np.broadcast_to(reductions.reduce(bias, (), dtype), shape)
    if length == 0 or 0 in shape:
        return np.zeros(shape, dtype) if bias is None else bias.copy()
    if batch and math.prod(b.shape[:-2]) == 1:  # one matrix for the whole batch
        a, b = a.reshape(-1, length), b.reshape(b.shape[-2:])
        bias = None if bias is None else bias.reshape(len(a), -1)
    elif a.shape[:-2] != b.shape[:-2]:
        a, b = (np.broadcast_to(x, (*batch, *x.shape[-2:])) for x in (a, b))
    return _multiply_lines(a, b.mT, bias, dtype, fold).reshape(shape)


def _interleaved(first: Array, second: Array) -> Array:
    """Return the matrices whose rows alternate between those of two real ones."""
    *batch, rows, columns = first.shape
    return np.stack([first, second], -2).reshape(*batch, 2 * rows, columns)


def _multiply_complex(a: Array, b: Array, biases: list[Array | None], dtype: DType) -> list[Array]:
    """Return both parts of a product of complex matrices, each as one real product."""
    if b.size > a.size:  # only b is copied
        flipped = [None if bias is None else np.atleast_2d(bias).mT for bias in biases]
        return [part.mT for part in _multiply_complex(b.mT, a.mT, flipped, dtype)]
    pairs = as_pairs(a).reshape(*a.shape[:-1], 2 * a.shape[-1])
    real = _multiply_real(pairs, _interleaved(b.real, -b.imag), biases[0], dtype)
    return [real, _multiply_real(pairs, _interleaved(b.imag, b.real), biases[1], dtype)]


def matmul(a: Array, b: Array, bias: Array | None, dtype: DType, fold: int = 0) -> Array:
    """Return a @ b + bias in a floating dtype that holds the bias. a and b are at least 2-D."""
    if dtype.kind != "c":
        return _multiply_real(a, b, bias, dtype, fold)
    part, biases = part_dtype(dtype), list[Array | None]([bias, None])
    if bias is not None and bias.dtype.kind == "c":
        biases = [bias.real, bias.imag]
    if a.dtype.kind == b.dtype.kind == "c":
        return from_parts(dtype, *_multiply_complex(a, b, biases, part))
    if a.dtype.kind == "c":
        factors = [(a.real, b), (a.imag, b)]
    else:  # with no complex factor, the imaginary part is an empty sum
        factors = (
            [(a, b.real), (a, b.imag)]
            if b.dtype.kind == "c"
            else [(a, b), (a[..., :0], b[..., :0, :])]
        )
    return from_parts(
        dtype,
        *(_multiply_real(*pair, add, part) for pair, add in zip(factors, biases, strict=True)),
    )
