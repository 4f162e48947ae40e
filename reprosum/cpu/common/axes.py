"""Describes a reduction over any axes of any strided array as one Layout."""

import functools
import math
from typing import NamedTuple

import numpy as np

from reprosum._jobs.dtypes import Array
from reprosum.cpu.common.layout import Layout, Terms, make_axes


class Plan(NamedTuple):
    layout: Layout
    flips: tuple[slice, ...] | None  # make the summed axes' strides positive
    shape: tuple[int, ...]  # of the outputs, in the order in which they are computed
    kept: tuple[int, ...] | None  # that order, if it is not the result's

    def terms(self, x: Array) -> Terms:
        return Terms(x if self.flips is None else x[self.flips], self.layout, None, None)

    def in_result_order(self, out: Array) -> Array:
        return (
            out if self.kept is None else np.ascontiguousarray(out.transpose(np.argsort(self.kept)))
        )


def coalesce(axes: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Join the neighbours among (size, stride) pairs that walk as one axis."""
    joined: list[tuple[int, int]] = []
    for size, stride in axes:
        if joined and joined[-1][1] == size * stride:
            joined[-1] = joined[-1][0] * size, stride
        elif size != 1:
            joined.append((size, stride))
    return joined


@functools.lru_cache(maxsize=1024)
def plan_axes(
    shape: tuple[int, ...], strides: tuple[int, ...], axes: tuple[int, ...], reorder: bool
) -> Plan:
    """Order the axes as they lie in memory: the sum does not mind, and the cache does."""

    def outermost_first(axis: int) -> float:
        return -abs(strides[axis]) or -math.inf

    kept = [axis for axis in range(len(shape)) if axis not in axes]
    order = sorted(range(len(kept)), key=lambda i: outermost_first(kept[i]) if reorder else i)
    outer = coalesce([(shape[kept[i]], strides[kept[i]]) for i in order])
    columns, column_stride = outer.pop() if outer else (1, 0)
    count = math.prod(shape[axis] for axis in axes)
    summed = [(shape[axis], abs(strides[axis])) for axis in sorted(axes, key=outermost_first)]
    along = make_axes(coalesce(summed) if count else [])
    steps = [-1 if axis in axes and stride < 0 else 1 for axis, stride in enumerate(strides)]
    return Plan(
        Layout(make_axes(outer), 1, columns, column_stride, along, count),
        tuple(slice(None, None, step) for step in steps) if -1 in steps else None,
        tuple(shape[kept[i]] for i in order),
        None if order == sorted(order) else tuple(order),
    )
