"""Does as table_adds.add_terms, in a kernel that is compiled for one layout and one pair of dtypes.

A thread splits four terms over the top two bins, by pre-rounding. If one does not fit those, or has
a bad index, all four take the general route.
"""

import functools
from typing import NamedTuple

from numba import cuda

from reprosum._core.machine import bits_float, float_bits, portable
from reprosum.cuda.runtime import elements
from reprosum.cuda.runtime.jit import Address, Kernel
from reprosum.cuda.runtime.primitives import (
    atomic_add,
    is_below,
    load,
    load_shared,
    opaque,
    stepped,
    store_shared,
    thread_in_block,
    thread_number,
    unsigned,
)
from reprosum.cuda.scatter.sampling import (
    COUNTS,
    HIGH_ANCHOR,
    HUBS,
    LIMIT,
    LOW_ANCHOR,
    NOTES,
    slot_of,
)
from reprosum.cuda.scatter.table_adds import ONE_TERM, Bins, Stream, add_term

RUN = 4
SOURCES = {
    elements.FLOAT16: "float16",
    elements.BFLOAT16: "bfloat16",
    elements.FLOAT32: "float32",
    elements.FLOAT64: "float64",
}
INDICES = {elements.SIGNED + 2: "int32", elements.SIGNED + 3: "int64"}
# Pre-rounding needs a term to be at most 2**51 units.
MAX_WIDTH = 51

_MOST = 1 << 30  # terms, words in a plane, and bytes in a stride

# The addresses of a term's entry, of its value, and of its column's first word in the top bin.
Places = tuple[int, int, int]


class Quick(NamedTuple):
    step: int  # between a thread's terms. The threads from this number on take one each
    top: Address  # the top bin's plane
    plane: int  # in bytes. The next bin's is the one before, and that of flags the one after
    reciprocal: int  # of the first axis's size, rounded up, in units of 2**-shift
    shift: int


class Grid(NamedTuple):
    high_anchor: float
    low_anchor: float
    limit: float
    spare: int  # this thread's spare cell in the first slot


class Digits(NamedTuple):
    word: int  # in the top bin
    high: int
    low: int
    has_low: bool
    fits: bool


def suits(stream: Stream, bins: Bins) -> bool:
    """Say whether a quick kernel can take this stream."""
    shape, strides = stream.shape, stream.source[2:] + stream.entries[2:] + stream.table[2:]
    largest = max(shape.size, bins.plane // 8, stream.cell_stride, max(strides), -min(strides))
    is_known = stream.source.code in SOURCES and stream.entries.code in INDICES
    is_whole = stream.cells == stream.check.cells and shape.first * shape.second == shape.size
    return is_known and is_whole and largest < _MOST


def arguments(stream: Stream, bins: Bins) -> Quick:
    """Return a quick kernel's own arguments.

    With this shift the quotient is right for every dividend below 2**31.
    """
    size, top = stream.shape.first, (bins.number - 1) * bins.plane
    shift = 31 + (size - 1).bit_length()
    places = stream.table.address + top, bins.plane
    return Quick(stream.shape.size // RUN, *places, -(-(1 << shift) // size), shift)


@portable
def _digits_of(stream: Stream, grid: Grid, entry: int, x: float, column: int) -> Digits:
    high = x + grid.high_anchor
    rest = x - (high - grid.high_anchor)
    low = rest + grid.low_anchor
    fits = (abs(x) < grid.limit) & (low - grid.low_anchor == rest)
    slot = opaque(slot_of(entry))  # or the compiler would mask the entry twice
    is_hub = unsigned(load_shared(HUBS + slot)) == unsigned(entry + 1)
    cell = grid.spare + slot * stream.copies if is_hub else entry
    # Doubles beside an anchor are one unit apart, so their bits count the units.
    return Digits(
        stepped(column, cell, stream.cell_stride),
        float_bits(high) - float_bits(grid.high_anchor),
        float_bits(low) - float_bits(grid.low_anchor),
        rest != 0,
        fits & (is_below(entry, stream.cells) != 0),
    )


@portable
def _add_to_each(terms: tuple[Digits, ...], offset: int, digits: tuple[int, ...]) -> None:
    atomic_add(terms[0].word + offset, digits[0])
    atomic_add(terms[1].word + offset, digits[1])
    atomic_add(terms[2].word + offset, digits[2])
    atomic_add(terms[3].word + offset, digits[3])


@functools.cache
def kernel_of(is_flat: bool, source_code: int, index_code: int) -> Kernel:
    @portable
    def find(stream: Stream, quick: Quick, number: int) -> Places:
        entries, source, table = stream.entries, stream.source, stream.table
        if is_flat:
            entry = stepped(entries.address, number, entries.first)
            return entry, stepped(source.address, number, source.first), quick.top
        row = unsigned(number) * unsigned(quick.reciprocal) >> quick.shift
        place = number - row * stream.shape.first
        return (
            stepped(stepped(entries.address, place, entries.first), row, entries.second),
            stepped(stepped(source.address, place, source.first), row, source.second),
            stepped(stepped(quick.top, place, table.first), row, table.second),
        )

    @portable
    def after(stream: Stream, quick: Quick, places: Places, number: int) -> Places:
        if not is_flat:
            return find(stream, quick, number)
        entry = stepped(places[0], quick.step, stream.entries.first)
        return entry, stepped(places[1], quick.step, stream.source.first), quick.top

    @portable
    def read_digits(stream: Stream, grid: Grid, places: Places) -> Digits:
        entry = elements.read_integer(places[0], index_code)
        return _digits_of(stream, grid, entry, elements.read(places[1], source_code), places[2])

    def add_quickly(stream: Stream, bins: Bins, quick: Quick) -> None:
        number, step = unsigned(thread_number()), quick.step
        if thread_in_block() < NOTES:  # a block reads them once
            store_shared(thread_in_block(), load(stepped(stream.notes, thread_in_block(), 8)))
        cuda.syncthreads()
        if number < unsigned(step):
            first = find(stream, quick, number)
            second = after(stream, quick, first, number + step)
            third = after(stream, quick, second, number + 2 * step)
            fourth = after(stream, quick, third, number + 3 * step)
            grid = Grid(
                bits_float(load_shared(HIGH_ANCHOR)),
                bits_float(load_shared(LOW_ANCHOR)),
                bits_float(load_shared(LIMIT)),
                stream.cells + (number >> stream.column_bits & stream.copies - 1),
            )
            is_counted = unsigned(load_shared(COUNTS))
            a, b = read_digits(stream, grid, first), read_digits(stream, grid, second)
            c, d = read_digits(stream, grid, third), read_digits(stream, grid, fourth)
            if a.fits & b.fits & c.fits & d.fits:
                _add_to_each((a, b, c, d), 0, (a.high, b.high, c.high, d.high))
                if a.has_low | b.has_low | c.has_low | d.has_low:
                    _add_to_each((a, b, c, d), -quick.plane, (a.low, b.low, c.low, d.low))
                if is_counted:
                    _add_to_each(
                        (a, b, c, d), quick.plane, (ONE_TERM, ONE_TERM, ONE_TERM, ONE_TERM)
                    )
                return
        elif number + (RUN - 1) * step < stream.shape.size:
            number += (RUN - 1) * step
        else:
            return
        for turn in range(RUN if number < step else 1):
            add_term(stream, bins, number + turn * step)

    layout = "flat" if is_flat else "rows"
    name = f"add_{layout}_{SOURCES[source_code]}_by_{INDICES[index_code]}"
    add_quickly.__name__ = add_quickly.__qualname__ = name  # for the cache, and for profilers
    return Kernel(add_quickly)


def kernel_for(stream: Stream) -> Kernel:
    """Return a stream's kernel. A flat stream is one whose terms all go to one column."""
    is_flat = stream.shape.first == stream.shape.size and not stream.table.first
    return kernel_of(is_flat, stream.source.code, stream.entries.code)
