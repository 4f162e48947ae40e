"""Scatters terms into a table of integers, which atomics add exactly in any order.

The table has a plane of int64 for each bin, and each term is cut into a digit a bin. The bins are
narrow enough that no column can overflow one.

A stray is a term above the bins, or one that has bits below them. Each output keeps a linked list
of either kind. A hub is a cell that many terms name. Those go to spare cells, merged afterwards.
"""

from typing import NamedTuple

from reprosum._core.formats import decompose, exponent_field, is_finite, special_flags
from reprosum._core.machine import bits_float, float_bits, portable, product
from reprosum._core.summation import fold
from reprosum.cuda.common.layout import Shape, View, Where, at, locate
from reprosum.cuda.runtime import elements
from reprosum.cuda.runtime.jit import THREADS, Address, Kernel
from reprosum.cuda.runtime.primitives import (
    add_to,
    atomic_add,
    load,
    load32,
    own_range,
    raise_to,
    set_flags,
    store,
    store32,
    swap32,
)
from reprosum.cuda.scatter.faults import Check, accepts
from reprosum.cuda.scatter.sampling import COUNTS, HUBS, LOWEST, MARKED, slot_of
from reprosum.cuda.sums.folds import rank_of

RECIPROCAL_BITS = 24
# Terms are counted in the plane of flags, above those.
ONE_TERM = 4
# Where the two lists of an output start, in its word of the plane of heads.
ABOVE, BELOW = 0, 4


class Stream(NamedTuple):
    """Terms, and the cells that they go to."""

    shape: Shape
    source: View  # none to add 1 for each
    entries: View  # of the index
    table: View  # the first plane's first cell, for each term
    check: Check
    cell_stride: int
    first_cell: int  # terms for other cells than these are passed over
    cells: int
    notes: Address  # see sampling.py
    copies: int  # spare cells to a hub: a power of two, or 0
    column_bits: int  # 2**this many terms in a row share a spare cell
    links: Address  # for each stray, the next one's number plus 1, in 32 bits


class Bins(NamedTuple):
    """What a table's planes hold. Offsets are in bytes from the first, and 0 for "none"."""

    number: int  # of bins; for a K-fold sum, K
    plane: int = 0  # the offset of the second
    lowest: int = 0  # the exponent of the first bin's unit, unless a sample places the bins
    width: int = 0  # in bits
    reciprocal: int = 0  # of the width, rounded up, in units of 2**-RECIPROCAL_BITS
    flags: int = 0  # the offset of the plane for non-finite terms
    heads: int = 0  # that of the plane where lists start, if a sample places the bins
    ranks: int = 0  # that of the plane of top bins, which only a K-fold sum has
    halved: bool = False  # whether each bin of a K-fold sum has two planes


@portable
def destinations(stream: Stream, where: Where, number: int) -> tuple[int, int]:
    """Return a term's word in the first plane, or 0, and the one to add to: that or a spare."""
    entry = elements.read_integer(at(stream.entries, where), stream.entries.code)
    cell = spare = entry - stream.first_cell
    if not accepts(stream.check, entry) or cell < 0 or cell >= stream.cells:
        return 0, 0
    if stream.copies and load32(stream.notes + 8 * (HUBS + slot_of(entry))) == entry + 1:
        copy = (number >> stream.column_bits) & (stream.copies - 1)
        spare = stream.cells + slot_of(entry) * stream.copies + copy
    column = at(stream.table, where)
    return column + cell * stream.cell_stride, column + spare * stream.cell_stride


@portable
def lowest_of(bins: Bins, notes: int) -> int:
    return load(notes + 8 * LOWEST) if bins.heads else bins.lowest


@portable
def truncated(x: float, lowest: int) -> float:
    """Clear the bits of a finite number that are worth less than 2**lowest."""
    dropped = max(lowest + 1075 - max(exponent_field(x), 1), 0)
    return 0.0 if dropped > 52 else bits_float(float_bits(x) >> dropped << dropped)


@portable
def add_digits(word: int, bins: Bins, lowest: int, x: float) -> None:
    """Cut a term that the bins hold onto their grids. A digit of zero costs no atomic."""
    significand, exponent = decompose(x)
    rest, sign, position = abs(significand), significand >> 63, exponent - lowest
    if rest == 0:
        return
    if position < 0:  # these bits are zeros
        rest, position = rest >> -position, 0
    number = position * bins.reciprocal >> RECIPROCAL_BITS
    shift, word = position - number * bins.width, word + number * bins.plane
    while rest:
        digit = (rest << shift) & ((1 << bins.width) - 1)
        add_to(word, (digit ^ sign) - sign)
        rest, shift, word = rest >> (bins.width - shift), 0, word + bins.plane


@portable
def _mark(notes: int) -> None:
    if notes and not load(notes + 8 * MARKED):
        store(notes + 8 * MARKED, 1)


@portable
def add_term(stream: Stream, bins: Bins, number: int) -> None:
    where, code = locate(stream.shape, number), stream.source.code
    own, word = destinations(stream, where, number)
    if not own:
        return
    if stream.notes and load(stream.notes + 8 * COUNTS):
        atomic_add(word + bins.flags, ONE_TERM)
    lowest = lowest_of(bins, stream.notes)
    for part in range(elements.count_parts(code)):
        x = elements.read_part(at(stream.source, where), code, part)
        if not is_finite(x):
            set_flags(own + bins.flags, special_flags(x))
            _mark(stream.notes)
            continue
        is_above = bins.heads != 0 and exponent_field(x) - 1022 > lowest + bins.number * bins.width
        held = 0.0 if is_above else truncated(x, lowest)
        add_digits(word, bins, lowest, held)
        if held != x:
            head = own + bins.heads + (ABOVE if is_above else BELOW)
            store32(stream.links + 4 * number, swap32(head, number + 1))
            _mark(stream.notes)


@Kernel
def add_terms(stream: Stream, bins: Bins) -> None:
    start, stop = own_range(stream.shape.size)
    for number in range(start, stop, THREADS):
        add_term(stream, bins, number)


@Kernel
def add_integers(stream: Stream, result: int) -> None:
    """Add to the first plane, wrapping, for a result of that code."""
    (start, stop), source = own_range(stream.shape.size), stream.source
    for number in range(start, stop, THREADS):
        where = locate(stream.shape, number)
        word = destinations(stream, where, number)[1]
        if word and source.address:
            add_to(word, elements.read_as(at(source, where), source.code, result))
        elif word:
            add_to(word, 1)


@Kernel
def add_folds(stream: Stream, bins: Bins, alpha: float, has_ranks: bool) -> None:
    """Find each cell's top bin or, once those are known, add its K digits of alpha * term."""
    start, stop = own_range(stream.shape.size)
    for number in range(start, stop, THREADS):
        where = locate(stream.shape, number)
        own, word = destinations(stream, where, number)
        if not own:
            continue
        x = product(elements.read(at(stream.source, where), stream.source.code), alpha)
        if not is_finite(x):
            set_flags(own + bins.flags, special_flags(x))
        elif not has_ranks:
            raise_to(own + bins.ranks, rank_of(fold.top_bin(exponent_field(x))))
        else:
            top = rank_of(load(own + bins.ranks))
            for k in range(bins.number):
                digit, x = fold.cut_in(x, top + k)
                if bins.halved:
                    digit, high = fold.halves(digit, 0)
                    add_to(word + (bins.number + k) * bins.plane, high)
                add_to(word + k * bins.plane, digit)


@Kernel
def merge_spares(
    shape: Shape, spares: View, table: View, notes: Address, cell_stride: int, first_cell: int
) -> None:
    """Add the spare cells (column, copy, slot, plane and outer) to their hubs."""
    start, stop = own_range(shape.size)
    for number in range(start, stop, THREADS):
        where = locate(shape, number)
        hub = load32(notes + 8 * (HUBS + where[2]))
        if hub:
            add_to(at(table, where) + (hub - 1 - first_cell) * cell_stride, load(at(spares, where)))
