"""Products of real matrices: direct kernels for thin or tiny ones, and slices for the rest."""

import math
from collections.abc import Callable

import numpy as np

from reprosum._core.summation.estimate import OPEN
from reprosum._jobs.dtypes import Array, DType, as_words, encoding_of
from reprosum._jobs.tiling import DirectLimits
from reprosum.cpu.common.axes import coalesce
from reprosum.cpu.common.layout import Axes, Factors, Layout, Terms, make_axes
from reprosum.cpu.matmul import levels, thin
from reprosum.cpu.matmul.attempt import Attempt, Product, Region, matrices_of
from reprosum.cpu.matmul.packing import pack_panels
from reprosum.cpu.runtime import tiers
from reprosum.cpu.sums import passes
from reprosum.cpu.sums.ladder import RESOLVE_SHARE, climb, make_target

DIRECT = DirectLimits(3, 1024, 1 << 15)


def _layout(lines: Array, rows: int, columns: int, is_left: bool) -> Layout:
    """Describe the lines of one side, (*batch, line, inner), for outputs (*batch, row, column)."""
    *batch, line_stride, stride = lines.strides
    row_stride, column_stride = (line_stride, 0) if is_left else (0, line_stride)
    outer = coalesce([*zip(lines.shape, batch, strict=False), (rows, row_stride)])
    length = lines.shape[-1]
    return Layout(make_axes(outer), 1, columns, column_stride, Axes(length, stride, None), length)


def _finish_directly(product: Product, finish: Callable[..., None]) -> None:
    left, right, (_, rows, columns) = (
        product.left.array,
        product.right.array,
        product.target.out.shape,
    )
    terms = Terms(right, _layout(right, rows, columns, False), None, None)
    factors = Factors(left, _layout(left, rows, columns, True), 0)
    ours, result, theirs = product.encodings
    assert theirs is not None
    finish(terms, product.with_base().target, passes.Encodings(theirs, result, ours), factors)


def _entry_by_entry(product: Product) -> int:
    """Use only the kernels that a packed product needs for its open entries."""
    out = product.target.out
    as_words(out).fill(OPEN)
    attempt = Attempt(product, Region(*map(range, out.shape)))
    attempt.left_open = int(out.size)
    attempt.retry()
    return attempt.left_open


def multiply_lines(left: Array, right: Array, bias: Array | None, dtype: DType, fold: int) -> Array:
    """Multiply real lines by lines, (*batch, line, inner), whose batch shapes are equal."""
    (*batch, rows, length), columns = left.shape, right.shape[-2]
    items = math.prod(batch)
    if columns <= DIRECT.uses and columns < rows:  # the kernels vectorise across columns
        out = multiply_lines(right, left, None if bias is None else bias.mT, dtype, fold)
        return np.ascontiguousarray(out.mT)
    out = np.empty((items, rows, columns), dtype)
    encodings = passes.Encodings(*map(encoding_of, (left.dtype, dtype, right.dtype)))
    added = None if bias is None else matrices_of(bias)
    target = make_target(out, fold=fold)
    product = Product(matrices_of(left), matrices_of(right), added, target, encodings)
    is_plain = levels.first_level(product) == 0 and not fold
    if is_plain and thin.suits(product):
        left_open = thin.multiply(product)
        finish = climb if left_open > RESOLVE_SHARE * out.size else passes.resolve_open
    # At level 0, packing repays however short the lines are.
    elif DIRECT.admit(items, rows, columns, max(length, is_plain * (DIRECT.uses + 1))):
        left_open, finish = out.size, climb
    elif is_plain and not tiers.is_due(pack_panels, encodings.factor, out.size * length):
        left_open, finish = _entry_by_entry(product), passes.resolve_open
    else:
        left_open, finish = levels.multiply(product), passes.resolve_open
    if left_open:
        _finish_directly(product, finish)
    return out.reshape(*batch, rows, columns)


def multiply_integers(a: Array, b: Array, bias: Array | None, dtype: DType) -> Array:
    out: Array = np.matmul(a, b, dtype=dtype, casting="unsafe")
    return out if bias is None else out + bias
