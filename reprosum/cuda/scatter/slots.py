"""Numbers the cells that an index names, so that a sparse scatter's cost follows its terms."""

import numpy as np

from reprosum._core.machine import portable
from reprosum._jobs.scatter import without_repeats
from reprosum.cuda.common import walks
from reprosum.cuda.common.arrays import DeviceArray, empty, zeros
from reprosum.cuda.common.layout import Shape, View, at, locate
from reprosum.cuda.runtime.elements import read_integer
from reprosum.cuda.runtime.jit import THREADS, Kernel
from reprosum.cuda.runtime.primitives import claim, divide, load, own_range, store
from reprosum.cuda.scatter.faults import Check, accepts

_GOLDEN = 0x1E3779B97F4A7C15
_POSITIVE = (1 << 63) - 1


@portable
def scramble(number: int, limit: int) -> int:
    mixed = number * _GOLDEN & _POSITIVE
    return divide((mixed ^ mixed >> 29) * _GOLDEN >> 8 & _POSITIVE >> 8, limit)[1]


@Kernel
def hash_entries(
    shape: Shape, index: View, slots: View, keys: View, check: Check, stride: int, size: int
) -> None:
    """Give each distinct entry a slot in its column's hash table, which is at most half full.

    A key is an entry plus 1, and starts as 0. A column's keys are that stride apart.
    """
    start, stop = own_range(shape.size)
    for number in range(start, stop, THREADS):
        where = locate(shape, number)
        entry = read_integer(at(index, where), index.code)
        slot, key = scramble(entry, size), entry + 1
        while accepts(check, entry):
            address = at(keys, where) + slot * stride
            held = load(address) or claim(address, key)
            if held == 0 or held == key:
                break
            slot = slot + 1 if slot + 1 < size else 0
        store(at(slots, where), slot)


def assign_slots(index: DeviceArray, check: Check) -> tuple[DeviceArray, DeviceArray]:
    """Hash the entries along axis 1. Return each one's slot, and each slot's entry plus 1."""
    distinct = without_repeats(index)
    slots, size = empty(index, distinct.shape, np.int64), 2 * distinct.shape[1]
    keys = zeros(index, (distinct.shape[0], size, *distinct.shape[2:]), np.int64)
    described = walks.walk(distinct, slots, keys.first_row(slots.shape))
    index.gpu.sweep(hash_entries, slots.size, *described, check, keys.strides[1], size)
    return slots.broadcast_to(index.shape), keys
