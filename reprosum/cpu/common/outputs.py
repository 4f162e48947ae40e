"""The shape of a reduction's result, and the order in which its outputs are computed."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from reprosum._jobs.dtypes import Array

Sizes = tuple[int, ...]


class Choice(NamedTuple):
    summed: int  # a bit for each axis
    kept_of: Callable[[Sizes], Sizes]  # gives the result's shape from the operand's
    may_turn: bool


class _Choices(dict[tuple[int, Sizes], Choice]):
    """A cache of each Choice, by the number of dimensions and the summed axes."""

    def __missing__(self, key: tuple[int, Sizes]) -> Choice:
        kept: Any = [axis for axis in range(key[0]) if axis not in key[1]]
        places = kept if len(kept) > 1 else [slice(kept[0], kept[0] + 1) if kept else slice(0)]
        summed = sum(1 << axis for axis in key[1])
        return self.setdefault(key, Choice(summed, operator.itemgetter(*places), len(kept) > 1))


CHOICES = _Choices()


class Turn(NamedTuple):
    x: Array  # with its kept axes as they lie in memory, and its summed ones in their places
    kept: list[int]

    def undone(self, out: Array) -> Array:
        return np.ascontiguousarray(out.transpose(np.argsort(self.kept)))


def turned(x: Array, axes: Sizes) -> Turn | None:
    """Put x's kept axes in memory order. Return None if the result's own order is best."""
    if x.flags.c_contiguous:
        return None
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    steps = [-abs(x.strides[axis]) or -np.inf for axis in kept]
    order = sorted(range(len(kept)), key=steps.__getitem__)
    longer = [at for at in order if x.shape[kept[at]] > 1]
    if longer == sorted(longer):
        return None
    moved = iter([kept[at] for at in order])
    return Turn(x.transpose([at if at in axes else next(moved) for at in range(x.ndim)]), order)
