"""Running sums of real arrays, and moments."""

import math

import numpy as np

from reprosum._core.summation.moments import Moment
from reprosum._jobs.dtypes import Array, DType
from reprosum.cpu.common import outputs
from reprosum.cpu.statistics import moments, prefixes

# Estimates are held for this many outputs at a time.
MAX_OUTPUTS = 1 << 19


def scan(x: Array, out: Array) -> None:
    """Fill out with the running sums along the rows of real (outer, row, column)."""
    prefixes.scan[()].run((x, out))


def scan_integers(x: Array, axis: int, dtype: DType) -> Array:
    return np.ascontiguousarray(np.cumsum(x, axis, dtype))


def reduce_moment(x: Array, axes: tuple[int, ...], dtype: DType, moment: Moment) -> Array:
    summed, kept_of, may_turn = outputs.CHOICES[x.ndim, axes]
    if may_turn and (turn := outputs.turned(x, axes)):
        return turn.undone(reduce_moment(turn.x, axes, dtype, moment))
    shape = kept_of(x.shape)
    if math.prod(shape) > MAX_OUTPUTS:
        longest = shape.index(max(shape))
        halves = np.array_split(x, 2, kept_of(tuple(range(x.ndim)))[longest])
        return np.concatenate(
            [reduce_moment(half, axes, dtype, moment) for half in halves], longest
        )
    out = np.empty(shape, dtype)
    moments.compute[()].run((x.real if moment.parts == 2 else x, summed, out, moment))
    return out
