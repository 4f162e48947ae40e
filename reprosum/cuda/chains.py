"""Runs a chain over arrays, an element a thread at a time."""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from reprosum._core.elementwise.chains import MAX_ARRAYS, Chain, Numbers
from reprosum._core.machine import portable
from reprosum.cuda.common.arrays import DeviceArray
from reprosum.cuda.common.lists import ADDRESSES, Listing, listed, own_stretch, word_of
from reprosum.cuda.runtime.elements import FLOAT32, FLOAT64, read, size_of, write_rounded
from reprosum.cuda.runtime.jit import THREADS, Address, Kernel
from reprosum.cuda.runtime.primitives import divide, own_range, thread_in_block


class Pitched(NamedTuple):
    first: Address
    pitch: int


Arrays = NamedTuple("Arrays", [(f"array{n}", Pitched) for n in range(MAX_ARRAYS)])  # type: ignore[misc]


class _Place(NamedTuple):
    row: int
    offset: int
    code: int


@portable
def _read(rows: Pitched, at: _Place) -> float:
    return read(rows.first + at.row * rows.pitch + at.offset, at.code)


@portable
def _write(rows: Pitched, at: _Place, x: float) -> None:
    write_rounded(rows.first + at.row * rows.pitch + at.offset, at.code, x)


@functools.cache
def kernel_of(chain: Chain) -> Kernel:
    follow = chain.through(_read, _write)

    def run(arrays: Arrays, size: int, length: int, numbers: Numbers, is_single: bool) -> None:
        (start, stop), code = own_range(size), FLOAT32 if is_single else FLOAT64
        for number in range(start, stop, THREADS):
            row, column = divide(number, length)
            follow(arrays, _Place(row, column * size_of(code), code), numbers, code == FLOAT32)

    run.__name__ = chain.function.__name__
    return Kernel(run)


def run_chain(chain: Chain, arrays: Sequence[DeviceArray], length: int, numbers: Numbers) -> None:
    first, rows = arrays[0], [Pitched(x.address, x.strides[0] if x.ndim else 0) for x in arrays]
    rows += rows[:1] * (MAX_ARRAYS - len(rows))
    given = Arrays(*rows), first.size, length, numbers, first.itemsize == 4
    first.gpu.sweep(kernel_of(chain), first.size, *given)


@functools.cache
def kernel_for_lists(chain: Chain) -> Kernel:
    follow = chain.through(_read, _write)

    def run(listing: Listing, numbers: Numbers, is_single: bool) -> None:
        (group, start, stop), code = own_stretch(listing), FLOAT32 if is_single else FLOAT64
        a = Pitched(word_of(listing, group, ADDRESSES), 0)
        b = Pitched(word_of(listing, group, ADDRESSES + 1), 0)
        c = Pitched(word_of(listing, group, ADDRESSES + 2), 0)
        d = Pitched(word_of(listing, group, ADDRESSES + 3), 0)
        for i in range(start + thread_in_block(), stop, THREADS):
            at = _Place(0, i * size_of(code), code)
            follow((a, b, c, d, a, a, a, a), at, numbers, code == FLOAT32)

    run.__name__ = f"each_{chain.function.__name__}"
    return Kernel(run)


def run_chain_on_each(
    chain: Chain, groups: Sequence[Sequence[DeviceArray]], numbers: Numbers
) -> None:
    """Run a chain of four contiguous arrays on many groups of one dtype."""
    spans = sorted((x.address, x.address + x.nbytes) for arrays in groups for x in arrays)
    are_apart = all(a[1] <= b[0] for a, b in itertools.pairwise(spans))
    for together in [groups] if are_apart else [[arrays] for arrays in groups]:
        (table, listing, threads), is_single = listed(together), groups[0][0].itemsize == 4
        table.gpu.launch(kernel_for_lists(chain), threads, listing, numbers, is_single)
