"""Lets one launch work on many contiguous arrays, by giving each block a stretch of one."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from reprosum._core.machine import portable
from reprosum.cuda.common.arrays import DeviceArray
from reprosum.cuda.common.constants import constant
from reprosum.cuda.runtime.jit import THREADS, Address
from reprosum.cuda.runtime.primitives import block_number, load

STRETCH = 16 * THREADS
# The words of a row. The addresses of a group's arrays follow.
FIRST_BLOCK, SIZE, ADDRESSES = range(3)


class Listing(NamedTuple):
    rows: Address
    pitch: int
    groups: int


def listed(groups: Sequence[Sequence[DeviceArray]]) -> tuple[DeviceArray, Listing, int]:
    """Return the table of groups whose arrays have one size, its description, and the threads."""
    starts = [0, *itertools.accumulate(-(-arrays[0].size // STRETCH) for arrays in groups)]
    rows = [
        [start, arrays[0].size, *(x.address for x in arrays)]
        for start, arrays in zip(starts, groups, strict=False)
    ]
    table = constant(groups[0][0], np.array(rows, np.int64))
    return table, Listing(table.address, table.strides[0], len(rows)), starts[-1] * THREADS


@portable
def word_of(listing: Listing, group: int, word: int) -> int:
    return load(listing.rows + group * listing.pitch + 8 * word)


@portable
def own_stretch(listing: Listing) -> tuple[int, int, int]:
    """Return this block's group, and the start and the stop of its elements there."""
    low, high = 0, listing.groups
    while high - low > 1:
        middle = (low + high) >> 1
        is_before = word_of(listing, middle, FIRST_BLOCK) <= block_number()
        low, high = (middle, high) if is_before else (low, middle)
    start = (block_number() - word_of(listing, low, FIRST_BLOCK)) * STRETCH
    return low, start, min(start + STRETCH, word_of(listing, low, SIZE))
