"""What a back end is told of a scatter."""

import math
from typing import NamedTuple

from reprosum._engine.dtypes import AnyArray


class BadIndex(Exception):
    """Some index is out of range. Whoever knows the arguments' names reports which."""


class BadOffsets(Exception):
    """Its argument is the position of an offset that is below the one before it."""


class Scatter(NamedTuple):
    """Terms and where they go."""

    source: AnyArray
    dim: int
    indices: AnyArray  # 1-D, with an entry for each row along dim, or of source's shape
    alpha: complex = 1
    mean: bool = False
    fold: int = 0


class TermRange(NamedTuple):
    top: int  # the greatest exponent field of a finite term that is not zero
    bottom: int  # the least; above top if there is none
    has_specials: bool
    hubs: AnyArray | None  # for a GPU: the hub of each slot, or -1
    is_fragile: bool = False  # whether the base has a -0.0 or a NaN


def without_repeats(index: AnyArray) -> AnyArray:
    """Cut each expanded axis down to one entry."""
    return index[tuple(slice(None if stride else 1) for stride in index.strides)]


def by_elements(source: AnyArray, dim: int, index: AnyArray, fold: int) -> Scatter:
    """Describe torch's scatter_add, whose index may be smaller than source, or expanded."""
    if index.size == 0:
        return Scatter(source[(slice(0),) * source.ndim].reshape(0), 0, index.reshape(0))
    if index.shape != source.shape:
        source = source[tuple(map(slice, index.shape))]
    if index.ndim > 1:
        distinct = without_repeats(index).shape
        if math.prod(distinct) == distinct[dim]:
            index = index[tuple(slice(None) if axis == dim else 0 for axis in range(index.ndim))]
    return Scatter(source, dim, index, 1, False, fold)


def covered(target: AnyArray, scatter: Scatter) -> AnyArray:
    """Return the part of the target that the terms can reach."""
    sizes = scatter.source.shape
    return target[tuple(slice(None if axis == scatter.dim else n) for axis, n in enumerate(sizes))]
