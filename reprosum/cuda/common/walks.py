"""Describes arrays of one shape to a kernel, in as few axes as their strides allow."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from reprosum._jobs.dtypes import DType
from reprosum.cuda.common.layout import AXES, NOTHING, Shape, View
from reprosum.cuda.runtime import elements

# Each axis's size and each array's stride along it, fastest first.
Axes = tuple[tuple[int, tuple[int, ...]], ...]

ESTIMATE = np.dtype([("high", "f8"), ("low", "f8"), ("slack", "f8")])

_KINDS = {"u": elements.UNSIGNED, "i": elements.SIGNED, "b": elements.BOOL, "f": elements.FLOAT}


@functools.cache
def code_of(dtype: DType) -> int:
    """Return a dtype's code, as kernels take it. A void of two bytes stands for bfloat16."""
    if dtype.kind == "V":
        return elements.ESTIMATE if dtype == ESTIMATE else elements.BFLOAT16
    return _KINDS[dtype.kind] + dtype.itemsize.bit_length() - 1


def fastest_first(strides: tuple[int, ...]) -> Sequence[int]:
    """Order axes as they lie in memory, with the expanded ones last."""
    return sorted(range(len(strides)), key=lambda axis: (abs(strides[axis]) or math.inf, -axis))


@functools.lru_cache(maxsize=1024)
def _join(shape: tuple[int, ...], strides: tuple[tuple[int, ...], ...], reorder: bool) -> Axes:
    order = fastest_first(strides[0]) if reorder else range(len(shape))[::-1]
    axes = [(shape[axis], tuple(each[axis] for each in strides)) for axis in order]
    joined: list[tuple[int, tuple[int, ...]]] = []
    for size, steps in axes:
        if joined and steps == tuple(step * joined[-1][0] for step in joined[-1][1]):
            joined[-1] = joined[-1][0] * size, joined[-1][1]
        elif size != 1:
            joined.append((size, steps))
    return ((0, (0,) * len(strides)),) if 0 in shape else tuple(joined)


def join(arrays: Sequence[Any], part: slice = slice(None), reorder: bool = False) -> Axes:
    """Join that part of the axes, in C order or as the first array lies. Others may be None."""
    shape = arrays[0].shape[part]
    none = (0,) * len(shape)
    return _join(shape, tuple([none if x is None else x.strides[part] for x in arrays]), reorder)


@functools.lru_cache(maxsize=1024)
def _padded(axes: Axes, arrays: int) -> tuple[Shape, list[tuple[int, ...]]]:
    sizes, strides = zip(*axes, *[(1, (0,) * arrays)] * (AXES - len(axes)), strict=True)
    return Shape(math.prod(sizes), *sizes[:-1]), list(zip(*strides, strict=True))


def describe(axes: Axes, arrays: Sequence[Any], located: bool = True) -> tuple[Any, ...]:
    """Return the Shape of at most AXES joined axes, then each array's View."""
    shape, strides = _padded(axes, len(arrays))
    return shape, *[
        NOTHING if x is None else View(x.address * located, code_of(x.dtype), *steps)
        for x, steps in zip(arrays, strides, strict=True)
    ]


def walk(*arrays: Any) -> tuple[Any, ...]:
    """Describe arrays of at most AXES axes in C order."""
    return describe(join(arrays), arrays)


def unjoined(x: Any) -> View:
    """Describe an array of AXES axes as they are, fastest first."""
    return NOTHING if x is None else View(x.address, code_of(x.dtype), *x.strides)
