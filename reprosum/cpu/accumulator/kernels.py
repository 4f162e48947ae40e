"""The kernels of an accumulator: planes of bins for the exact sum, or a K-fold state a cell."""

from typing import NamedTuple

from reprosum._core.formats import (
    NOT_A_NUMBER,
    decompose,
    exponent_field,
    is_finite,
    special_bits,
    special_flags,
)
from reprosum._core.machine import float_bits, portable
from reprosum._core.summation import fold, limbs, wide
from reprosum._core.summation.bins import BLOCK
from reprosum._core.summation.estimate import two_sum
from reprosum.cpu.common.finish import PLANE, TILE, get, put
from reprosum.cpu.common.layout import Source, Target, Terms, origin_of
from reprosum.cpu.common.staging import STAGED_TERMS
from reprosum.cpu.runtime.elements import format_of, item_size, read, write_bits
from reprosum.cpu.runtime.jit import kernel
from reprosum.cpu.runtime.primitives import (
    Flags,
    Floats,
    Words,
    as_floats,
    is_given,
    skip,
    stack_words,
)
from reprosum.cpu.runtime.words import invoke
from reprosum.cpu.sums.exact import is_open

# A survey is three fields of this many bits: the top and bottom exponent fields, and a flag.
SURVEY_BITS = 11
_RUN = 256
_FIELDS = (1 << SURVEY_BITS) - 1


class Bins(NamedTuple):
    words: Words  # (bin, cell), or with a fold (cell, word of its state)
    flags: Words  # of each cell's non-finite terms, or None
    first: int
    number: int  # of bins
    cells: int
    fold: int


@portable
def _survey_block(block: Floats, count: int) -> tuple[int, int, int]:
    top, bottom, special = 0, _FIELDS, 0
    for i in range(count):
        field = exponent_field(block[i])
        special |= field == _FIELDS
        top = max(top, field if field != _FIELDS else 0)
        bottom = min(bottom, field if block[i] != 0 else _FIELDS)
    return top, bottom, special


@kernel()
def survey(terms: Terms, stage: int, start: int, stop: int) -> int:
    """Find the range of the finite terms that are not zero. bottom > top if there are none."""
    block, top, bottom, special = as_floats(stack_words(BLOCK)), 0, _FIELDS, 0
    for at in range(start, stop, STAGED_TERMS):
        count = invoke(stage, (terms, 0, at, min(STAGED_TERMS, stop - at), block))
        found = _survey_block(block, count)
        top, bottom, special = max(top, found[0]), min(bottom, found[1]), special | found[2]
    return (special << SURVEY_BITS | bottom) << SURVEY_BITS | top


@portable
def _add_block(bins: Bins, cell: int, block: Floats, count: int) -> None:
    """Add a term to each of some adjacent cells, in the bins that the block reaches."""
    top, bottom, special = _survey_block(block, count)
    for i in range(count if special else 0):
        if not is_finite(block[i]):
            bins.flags[cell + i] |= special_flags(block[i])
            block[i] = 0.0
    first, stop = limbs.bins_between(*limbs.bit_range(top, bottom, 53))
    for number in range(max(first, bins.first), min(stop, bins.first + bins.number)):
        totals = skip(bins.words, (number - bins.first) * bins.cells + cell)
        for i in range(count):
            significand, exponent = decompose(abs(block[i]))
            digit = limbs.digit(significand, exponent - number * limbs.WIDTH)
            totals[i] += -digit if block[i] < 0 else digit


@portable
def _add_one(bins: Bins, cell: int, x: float) -> None:
    if bins.fold:
        state = skip(bins.words, cell * (1 + 2 * bins.fold))
        fold.deposit(state, bins.fold, x, True)
        fold.carry(state, bins.fold)
    elif not is_finite(x):
        bins.flags[cell] |= special_flags(x)
    else:
        significand, exponent = decompose(abs(x))
        first, stop = limbs.bins_between(exponent, exponent + 53)
        for number in range(max(first, bins.first), min(stop, bins.first + bins.number)):
            digit = limbs.digit(significand, exponent - number * limbs.WIDTH)
            bins.words[(number - bins.first) * bins.cells + cell] += -digit if x < 0 else digit


@kernel()
def add_rows(terms: Terms, stage: int, index: Words, bins: Bins, start: int, stop: int) -> int:
    """Add columns start to stop - 1 of each row, which is a line of terms, to its slot's cells."""
    block, columns = as_floats(stack_words(BLOCK)), terms.layout.positions
    for at in range(start, stop, STAGED_TERMS):
        count = min(STAGED_TERMS, stop - at)
        for row in range(terms.layout.columns):
            staged = invoke(stage, (terms, origin_of(terms.layout, 0, row), at, count, block))
            cell = at + (index[row] * columns if is_given(index) else 0)
            for part in range(0, 0 if bins.fold else staged, count):
                _add_block(bins, cell, skip(block, part), count)
            for i in range(count if bins.fold else 0):
                _add_one(bins, cell + i, block[i])
    return 0


@kernel()
def add_columns(terms: Terms, stage: int, index: Words, bins: Bins, start: int, stop: int) -> int:
    """Do as add_rows for rows too narrow to vectorise. Each column is a line of terms."""
    block, rows = as_floats(stack_words(BLOCK)), terms.layout.positions
    for at in range(0, rows, STAGED_TERMS):
        count = min(STAGED_TERMS, rows - at)
        for column in range(start, stop):
            staged = invoke(stage, (terms, origin_of(terms.layout, 0, column), at, count, block))
            for part in range(0, staged, count):
                for i in range(count):
                    slot = index[at + i] if is_given(index) else 0
                    _add_one(bins, slot * terms.layout.columns + column, block[part + i])
    return 0


@kernel("source")
def add_while_exact(sums: Floats, terms: Source, refused: Flags, start: int, stop: int) -> int:
    """Add each of some adjacent terms to its sum if that is exact. Mark and count the others."""
    size, count, added = item_size(terms), 0, as_floats(stack_words(_RUN))
    for at in range(start, stop, _RUN):
        length, doubt = min(_RUN, stop - at), 0
        for i in range(length):
            added[i], error = two_sum(sums[at + i], read(terms, (at + i) * size))
            doubt |= float_bits(abs(error))
        for i in range(length if doubt else 0):
            if two_sum(sums[at + i], read(terms, (at + i) * size))[1] != 0:
                added[i], refused[at + i], count = sums[at + i], 1, count + 1
        for i in range(length):
            sums[at + i] = added[i]
    return count


@kernel()
def merge_folds(bins: Bins, others: Words) -> int:
    words = 1 + 2 * bins.fold
    for at in range(0, bins.cells * words, words):
        fold.merge(skip(bins.words, at), bins.fold, skip(others, at), True)
    return 0


@portable
def _round_exactly(bins: Bins, target: Target, cell: int, state: Words) -> int:
    fmt, divisor = format_of(target.out), int(target.divisors[cell % target.period])
    flags = bins.flags[cell] if is_given(bins.flags) else 0
    if flags or not divisor:
        return special_bits(flags if divisor else NOT_A_NUMBER, fmt)
    wide.clear(state)
    for number in range(bins.number):
        exponent = (bins.first + number) * limbs.WIDTH
        wide.add_scaled(state, bins.words[number * bins.cells + cell], exponent, 1.0)
    return wide.result(state, divisor, fmt)


@kernel("result")
def round_bins(bins: Bins, target: Target, finish: int, start: int, stop: int) -> int:
    """Round the sums of cells start to stop - 1.

    The target has a divisor for each cell, or one for all. finish is finish_tile's address.
    """
    tile, state = as_floats(stack_words(3 * PLANE)), stack_words(wide.WORDS)
    for at in range(start, stop, TILE):
        count = min(TILE, stop - at)
        for i in range(count):
            put(tile, i, (0.0, 0.0, 0.0))
        for number in range(bins.number):
            totals = skip(bins.words, number * bins.cells + at)
            for i in range(count):
                high, low, slack = get(tile, i)
                exponent = (bins.first + number) * limbs.WIDTH
                put(tile, i, limbs.absorb(high, low, slack, totals[i], exponent))
        if not invoke(finish, (target, at, count, tile, False)) and not is_given(bins.flags):
            continue
        for cell in range(at, at + count):
            if is_open(target.out, cell) or (is_given(bins.flags) and bins.flags[cell]):
                bits = _round_exactly(bins, target, cell, state)
                write_bits(target.out, cell * item_size(target.out), bits)
    return 0
