"""Merges, carries and rounds an accumulator's bins. Terms reach them as they do a table."""

from numba import cuda, types

from reprosum._core.formats import decompose
from reprosum._core.machine import fma, portable, product
from reprosum._core.summation import fold, limbs
from reprosum._core.summation.fold import MAX_WORDS
from reprosum.cuda.common import finish
from reprosum.cuda.common.layout import Shape, View, at, locate
from reprosum.cuda.runtime.elements import count_parts, read_part
from reprosum.cuda.runtime.jit import THREADS, Address, Kernel
from reprosum.cuda.runtime.primitives import (
    load,
    own_range,
    set_flags,
    store,
    thread_number,
    words_at,
)
from reprosum.cuda.scatter.table_adds import Bins, Stream, add_digits, destinations
from reprosum.cuda.scatter.table_rounding import load_folds
from reprosum.cuda.sums.exact import product_flags


@portable
def _add_product(word: int, bins: Bins, x: float, y: float) -> None:
    """Multiply the significands, which can neither overflow nor underflow, and shift the bins."""
    (m, e), (n, f) = decompose(x), decompose(y)
    rounded, lowest = product(float(m), float(n)), bins.lowest - e - f
    add_digits(word, bins, lowest, rounded)
    add_digits(word, bins, lowest, fma(float(m), float(n), -rounded))


@Kernel
def add_products(stream: Stream, factor: View, bins: Bins) -> None:
    """Add each term times its factor. The bins hold every bit, and a product is up to 8 digits."""
    (start, stop), code = own_range(stream.shape.size), stream.source.code
    for number in range(start, stop, THREADS):
        where = locate(stream.shape, number)
        own, word = destinations(stream, where, number)
        x, y = at(stream.source, where), at(factor, where)
        flags = product_flags(x, y, code, factor.code)
        if flags:
            set_flags(own + bins.flags, flags)
            continue
        for part in range(count_parts(code)):
            for other in range(count_parts(factor.code)):
                _add_product(word, bins, read_part(x, code, part), read_part(y, factor.code, other))


@Kernel
def merge_words(shape: Shape, target: View, source: View, are_flags: bool) -> None:
    start, stop = own_range(shape.size)
    for number in range(start, stop, THREADS):
        where = locate(shape, number)
        own, other = load(at(target, where)), load(at(source, where))
        store(at(target, where), own | other if are_flags else own + other)


@Kernel
def carry_bins(words: Address, bins: int, cells: int, uses_last: Address) -> None:
    """Carry (bin, cell), whose last bin is zero. If it does not stay so, set uses_last."""
    start, stop = own_range(cells)
    for cell in range(start, stop, THREADS):
        kept = passed = 0
        for address in range(words + 8 * cell, words + 8 * bins * cells, 8 * cells):
            kept, passed = limbs.carry(load(address) + passed)
            store(address, kept)
        if kept:
            store(uses_last, 1)


@Kernel
def merge_folds(states: Address, cells: int, others: Address, bins: Bins) -> None:
    """Add to each cell's state another, or if the bins have ranks, that cell of a table."""
    state, size = cuda.local.array(MAX_WORDS, types.int64), 8 * (1 + 2 * bins.number)
    cell = thread_number()
    if cell < cells and bins.ranks:
        load_folds(state, others + 8 * cell, bins)
        fold.merge(words_at(states + size * cell), bins.number, state, True)
    elif cell < cells:
        fold.merge(
            words_at(states + size * cell), bins.number, words_at(others + size * cell), True
        )


@Kernel
def round_states(out: View, states: Address, cells: int, folds: int) -> None:
    cell = thread_number()
    if cell < cells:
        output = finish.Output(out.address + cell * out.first, out.code, 0, 1, 1.0)
        finish.write_folded(output, words_at(states + 8 * (1 + 2 * folds) * cell), folds)
