"""Cutting a shape into tiles."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence


def tiles(shape: Sequence[int], sizes: Sequence[int]) -> Iterator[tuple[slice, ...]]:
    return itertools.product(
        *(
            [slice(at, min(at + size, whole)) for at in range(0, whole, size)]
            for whole, size in zip(shape, sizes, strict=True)
        )
    )


def tiles_within(shape: Sequence[int], most: int) -> Iterator[tuple[slice, ...]]:
    """Cut a shape, from its first axis on, into tiles of at most that many elements, or of one."""
    inner = [max(math.prod(shape[axis + 1 :]), 1) for axis in range(len(shape))]
    return tiles(shape, [max(most // size, 1) for size in inner])


def halved(size: int) -> int:
    return -(-size // 2)


def power_of_two_within(number: int, most: int) -> int:
    """Return the greatest power of two that is at most both, or 1."""
    return 1 << max(min(number, most).bit_length() - 1, 0)


def tiles_that_fit(
    shape: Sequence[int], fits: Callable[..., bool], axis_to_halve: Callable[..., int]
) -> Iterator[tuple[slice, ...]]:
    """Halve a tile until it fits or is one element. Both functions are given its sizes."""
    sizes = list(shape)
    while math.prod(sizes) > 1 and not fits(*sizes):
        axis = axis_to_halve(*sizes)
        sizes[axis] = halved(sizes[axis])
    return tiles(shape, sizes)
