"""Products of real matrices: direct kernels for thin or tiny ones, and slices for the rest."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from reprosum._jobs.dtypes import DType
from reprosum.cuda.common.arrays import DeviceArray, empty
from reprosum.cuda.matmul import levels
from reprosum.cuda.sums import ladder
from reprosum.cuda.sums.ladder import Work
from reprosum.cuda.sums.strategy import reduce_integers


class DirectLimits(NamedTuple):
    """The sizes up to which a product is direct. Packing repays only above all of them."""

    uses: int  # of each element
    products: int  # in one matrix
    products_in_all: int

    def admit(self, items: int, rows: int, columns: int, length: int) -> bool:
        work = rows * columns * length
        is_thin = min(rows, columns, length) <= self.uses
        return is_thin or work <= self.products or items * work <= self.products_in_all


DIRECT = DirectLimits(4, 1 << 12, 1 << 20)


def _direct(
    left: DeviceArray, right: DeviceArray, bias: DeviceArray | None, out: DeviceArray
) -> Work:
    """Describe a product as one dot product for each entry.

    The side with more lines leads, so that the threads follow its layout.
    """
    shape = (*out.shape, left.shape[-1])
    sides = [x.broadcast_to(shape) for x in (left[..., None, :], right[..., None, :, :])]
    source, factor = sides if left.shape[-2] > right.shape[-2] else sides[::-1]
    return Work(out, source, factor, None if bias is None else bias.broadcast_to(out.shape))


def _as_items(x: DeviceArray) -> DeviceArray:
    """Give matrices one batch axis."""
    if len(x.shape) == 2:
        return x.restrided((1, *x.shape), (0, *x.strides))
    return x if len(x.shape) == 3 else x.reshape(-1, *x.shape[-2:])


def _multiply_lines(
    left: DeviceArray, right: DeviceArray, bias: DeviceArray | None, dtype: DType, fold: int
) -> DeviceArray:
    """Multiply real lines by lines, (*batch, line, inner), whose batch shapes are equal."""
    (*batch, rows, length), columns = left.shape, right.shape[-2]
    items, out = math.prod(batch), empty(left, (*batch, rows, columns), dtype)
    if DIRECT.admit(items, rows, columns, length):
        ladder.climb(_direct(left, right, bias, out), fold)
        return out
    sides = _as_items(left), _as_items(right), None if bias is None else _as_items(bias)
    levels.multiply(*sides, _as_items(out))
    return out


def multiply(
    a: DeviceArray,
    b: DeviceArray,
    bias: DeviceArray | None,
    shape: Sequence[int],
    dtype: DType,
    fold: int,
) -> DeviceArray:
    if a.shape[:-2] != b.shape[:-2]:
        a, b = (x.broadcast_to((*shape[:-2], *x.shape[-2:])) for x in (a, b))
    return _multiply_lines(a, b.mT, None if bias is None else bias.broadcast_to(shape), dtype, fold)


def multiply_integers(
    a: DeviceArray, b: DeviceArray, bias: DeviceArray | None, dtype: DType
) -> DeviceArray:
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    out = empty(a, (*batch, a.shape[-2], b.shape[-1]), dtype)
    ladder.climb(_direct(a, b.mT, None if bias is None else reduce_integers(bias, (), dtype), out))
    return out
