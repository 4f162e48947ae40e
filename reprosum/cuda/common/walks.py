"""Describes arrays of one shape to a kernel, in as few axes as their strides allow."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from reprosum._jobs.dtypes import DType
from reprosum.cuda.common.layout import AXES, NOTHING, Shape, View
from reprosum.cuda.runtime import elements

# Fastest first, each joined axis's size and the number of the axis whose stride it has.
Axes = list[tuple[int, int]]

ESTIMATE = np.dtype([("high", "f8"), ("low", "f8"), ("slack", "f8")])

_KINDS = {"u": elements.UNSIGNED, "i": elements.SIGNED, "b": elements.BOOL, "f": elements.FLOAT}
_PADDING = [(1, -1)] * AXES  # describe() puts a stride of 0 last
_new = tuple.__new__  # twice as fast as a NamedTuple's constructor


@functools.cache
def code_of(dtype: DType) -> int:
    """Return a dtype's code, as kernels take it. A void of two bytes stands for bfloat16."""
    if dtype.kind == "V":
        return elements.ESTIMATE if dtype == ESTIMATE else elements.BFLOAT16
    return _KINDS[dtype.kind] + dtype.itemsize.bit_length() - 1


def _fastest_first(strides: tuple[int, ...], start: int, stop: int) -> Sequence[int]:
    """Order some axes as they lie in memory, with the expanded ones last."""
    backwards, least = range(stop - 1, start - 1, -1), 1
    for axis in backwards:
        if strides[axis] < least:
            return sorted(backwards, key=lambda axis: abs(strides[axis]) or math.inf)
        least = strides[axis]
    return backwards


def join(
    arrays: Sequence[Any], reorder: bool = False, start: int = 0, stop: int | None = None
) -> Axes:
    """Join those axes, in C order or as the first array lies. Other arrays may be None."""
    shape = arrays[0].shape
    stop = len(shape) if stop is None else stop
    if stop - start < 2:
        return [(shape[start], start)] if stop > start and shape[start] != 1 else []
    backwards, axes = range(stop - 1, start - 1, -1), []
    run = inner = 1
    for axis in _fastest_first(arrays[0].strides, start, stop) if reorder else backwards:
        size = shape[axis]
        if size == 1:
            continue
        if size == 0:
            return [(0, -1)]
        if run > 1:
            for x in arrays:
                if x is not None and x.strides[axis] != run * x.strides[inner]:
                    axes.append((run, inner))
                    break
            else:
                run *= size
                continue
        run, inner = size, axis
    if run > 1:
        axes.append((run, inner))
    return axes


def describe(axes: Axes, arrays: Sequence[Any], located: bool = True) -> list[Any]:
    """Return the Shape of at most AXES joined axes, then each array's View."""
    (first, a), (second, b), (third, c), (fourth, d) = axes + _PADDING[len(axes) :]
    found: list[Any] = [_new(Shape, (first * second * third * fourth, first, second, third))]
    for x in arrays:
        if x is None:
            found.append(NOTHING)
        else:
            steps, address = x.strides + (0,), x.address if located else 0  # noqa: RUF005
            view = address, code_of(x.dtype), steps[a], steps[b], steps[c], steps[d]
            found.append(_new(View, view))
    return found


def walk(*arrays: Any) -> list[Any]:
    """Describe arrays of at most AXES axes in C order."""
    return describe(join(arrays), arrays)


def unjoined(x: Any) -> View:
    """Describe an array of AXES axes as they are, fastest first."""
    return NOTHING if x is None else View(x.address, code_of(x.dtype), *x.strides)
