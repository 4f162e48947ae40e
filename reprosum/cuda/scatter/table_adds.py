"""Scatters terms into a table of integers, which atomics add exactly in any order.

The table has a plane of int64 for each bin, and each term is cut into a digit a bin. The bins
cover every bit of every term, and are narrow enough that no column can overflow one.

A hub is a cell that many terms name. Those go to spare cells, which are merged afterwards.
"""

from typing import NamedTuple

from reprosum._core.formats import decompose, exponent_field, is_finite, special_flags
from reprosum._core.machine import portable, product
from reprosum._core.summation import fold
from reprosum.cuda.common.layout import Shape, View, Where, at, locate
from reprosum.cuda.runtime import elements
from reprosum.cuda.runtime.jit import THREADS, Kernel
from reprosum.cuda.runtime.primitives import add_to, divide, load, own_range, raise_to, set_flags
from reprosum.cuda.sums.folds import rank_of

# A cell can be the hub of the slot that is its remainder by this prime.
HUB_SLOTS = 61
RECIPROCAL_BITS = 24


class Stream(NamedTuple):
    """Terms, and the cells that they go to."""

    shape: Shape
    source: View  # none to add 1 for each
    entries: View  # of the index
    table: View  # the first plane's first cell, for each term
    cell_stride: int
    first_cell: int  # terms for other cells than these are passed over
    cells: int
    hubs: int  # the address of each slot's hub, or -1; 0 if there are none
    copies: int  # spare cells to a slot: a power of two
    column_bits: int  # 2**this many terms in a row share a spare cell


class Bins(NamedTuple):
    """What a table's planes hold. Offsets are in bytes from the first, and 0 for "none"."""

    plane: int  # the offset of the second
    number: int  # of bins; for a K-fold sum, K
    lowest: int  # the exponent of the first bin's unit
    width: int  # in bits
    reciprocal: int  # of the width, rounded up, in units of 2**-RECIPROCAL_BITS
    flags: int  # the offset of the plane for non-finite terms
    ranks: int  # the offset of the plane of top bins, which only a K-fold sum has
    halved: bool  # whether each bin of a K-fold sum has two planes


class Alpha(NamedTuple):
    real: float
    imag: float
    is_complex: bool  # if so, neighbours in the table are one number's parts


@portable
def _destinations(stream: Stream, where: Where, number: int) -> tuple[int, int]:
    """Return a term's word in the first plane, or 0, and the one to add to: that or a spare."""
    entry = elements.read_integer(at(stream.entries, where), stream.entries.code)
    cell = spare = entry - stream.first_cell
    if cell < 0 or cell >= stream.cells:
        return 0, 0
    if stream.hubs:
        slot = divide(entry, HUB_SLOTS)[1]
        if load(stream.hubs + 8 * slot) == entry:
            copy = (number >> stream.column_bits) & (stream.copies - 1)
            spare = stream.cells + slot * stream.copies + copy
    column = at(stream.table, where)
    return column + cell * stream.cell_stride, column + spare * stream.cell_stride


@portable
def _add_digits(word: int, bins: Bins, x: float) -> None:
    """Cut a finite term onto the bins' grids. A digit of zero costs no atomic."""
    significand, exponent = decompose(x)
    rest, sign, position = abs(significand), significand >> 63, exponent - bins.lowest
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
def _note_products(word: int, part: int, x: float, alpha: Alpha) -> None:
    """Flag the non-finite products of a term and alpha, in a plane of flags."""
    if not (is_finite(x) and is_finite(alpha.real)):
        set_flags(word, special_flags(x * alpha.real))
    if alpha.is_complex and not (is_finite(x) and is_finite(alpha.imag)):
        set_flags(word + 8 - 16 * part, special_flags((-x if part else x) * alpha.imag))


@Kernel
def add_terms(stream: Stream, bins: Bins, alpha: Alpha) -> None:
    """Add the terms alone: alpha only tells which products are not finite."""
    (start, stop), code = own_range(stream.shape.size), stream.source.code
    for number in range(start, stop, THREADS):
        where = locate(stream.shape, number)
        own, word = _destinations(stream, where, number)
        for part in range(elements.count_parts(code) if own else 0):
            x = elements.read_part(at(stream.source, where), code, part)
            if bins.flags:
                _note_products(own + bins.flags, number & 1, x, alpha)
            if is_finite(x):
                _add_digits(word, bins, x)


@Kernel
def add_integers(stream: Stream, result: int) -> None:
    """Add to the first plane, wrapping, for a result of that code."""
    (start, stop), source = own_range(stream.shape.size), stream.source
    for number in range(start, stop, THREADS):
        where = locate(stream.shape, number)
        word = _destinations(stream, where, number)[1]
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
        own, word = _destinations(stream, where, number)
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
    shape: Shape, spares: View, table: View, hubs: int, cell_stride: int, first_cell: int
) -> None:
    """Add the spare cells (column, copy, slot, plane and outer) to their hubs."""
    start, stop = own_range(shape.size)
    for number in range(start, stop, THREADS):
        where = locate(shape, number)
        cell = load(hubs + 8 * where[2]) - first_cell
        add_to(at(table, where) + cell * cell_stride, load(at(spares, where)))
