"""The K-fold binned sum, one output at a time."""

from reprosum._core.machine import portable
from reprosum._core.summation import fold
from reprosum._core.summation.bins import BLOCK
from reprosum.cpu.common.finish import TABLE_HEADER, Finisher, Tables
from reprosum.cpu.common.layout import (
    Factors,
    Share,
    Source,
    Target,
    Terms,
    advance,
    locate,
    origin_of,
    positions_of,
    term_offset,
)
from reprosum.cpu.common.staging import STAGED_TERMS, stage_factors
from reprosum.cpu.runtime.elements import format_of, item_size, read, read_lanes, write_bits
from reprosum.cpu.runtime.extremes import top_field, track_largest
from reprosum.cpu.runtime.jit import kernel
from reprosum.cpu.runtime.primitives import (
    STREAM_AHEAD,
    Floats,
    Words,
    as_floats,
    is_given,
    prefetch,
    skip,
    stack_words,
)
from reprosum.cpu.runtime.vectors import LANES, Vector, add_lanes, broadcast, load, store
from reprosum.cpu.runtime.words import invoke
from reprosum.cpu.sums.exact import write_untouched

_Totals = tuple[Vector, Vector, Vector]  # of three adjacent bins


@portable
def _anchors(first_bin: int) -> _Totals:
    first, second = broadcast(fold.anchor(first_bin)), broadcast(fold.anchor(first_bin + 1))
    return first, second, broadcast(fold.anchor(first_bin + 2))


@portable
def _add_digits(totals: _Totals, terms: Vector) -> tuple[_Totals, Vector]:
    """Add to three totals that began as anchors. Return them, and what is left of the terms."""
    first, rest = fold.add_digit(totals[0], terms)
    second, rest = fold.add_digit(totals[1], rest)
    third, rest = fold.add_digit(totals[2], rest)
    return (first, second, third), rest


@portable
def _bank(state: Words, folds: int, k: int, totals: _Totals) -> None:
    """Add three totals to bins k to k + 2, as far as there are any."""
    for step in range(min(3, folds - k)):
        anchor = fold.anchor(state[0] + k + step)
        state[1 + k + step] += fold.units(add_lanes(totals[step] - broadcast(anchor)), anchor)


@kernel("source")
def add_run(source: Source, count: int, state: Words, folds: int) -> int:
    """Add whole blocks of adjacent terms, for K <= 3, until one needs a higher bin.

    Return how many terms were added.
    """
    size, done = item_size(source), 0
    while done + BLOCK <= count and 0 < state[0] <= fold.LAST_BIN:
        totals, largest = _anchors(state[0]), broadcast(0.0)
        for i in range(done, done + BLOCK, LANES):
            prefetch(source, i * size + STREAM_AHEAD)
            terms = read_lanes(source, i * size)
            totals, largest = _add_digits(totals, terms)[0], track_largest(largest, abs(terms))
        if fold.top_bin(top_field(largest)) < state[0]:
            break
        _bank(state, folds, 0, totals)
        fold.carry(state, folds)
        done += BLOCK
    return done


@portable
def _add_block(state: Words, folds: int, block: Floats, count: int, upcoming: Source) -> None:
    """Add a staged block, whose digits of up to 2**39 units add up exactly in float64."""
    if count >= LANES:
        largest = broadcast(0.0)
        store(block, count, largest)
        for i in range(0, count, LANES):
            largest = track_largest(largest, abs(load(block, i)))
        top = fold.top_bin(top_field(largest))
        if top >= 0 and state[0] >= 0:
            fold.raise_top(state, folds, top, True)
            if state[0] == 0:
                total = 0
                for i in range(count):
                    digit, block[i] = fold.take_digit_of_bin_zero(block[i])
                    total += digit
                state[1] += total
            for k in range(1 if state[0] == 0 else 0, folds, 3):
                totals = _anchors(state[0] + k)
                for i in range(0, count, LANES):
                    prefetch(upcoming, 8 * i)
                    totals, rest = _add_digits(totals, load(block, i))
                    if k + 3 < folds:
                        store(block, i, rest)
                _bank(state, folds, k, totals)
            return
    for i in range(count):
        fold.deposit(state, folds, block[i], True)


@portable
def _write(target: Target, output: int, state: Words) -> None:
    offset = output * item_size(target.out)
    if state[0] == fold.EMPTY:
        write_untouched(target, output)
        return
    if is_given(target.base):
        fold.deposit(state, target.fold, read(target.base, offset), True)
    write_bits(target.out, offset, fold.result(state, target.fold, format_of(target.out)))


@kernel("result", "position")
def sum_folds(
    terms: Terms, target: Target, stage: int, factors: Factors, run: int, share: Share
) -> int:
    """Sum a share's outputs. run is the address of add_run, or 0 if it does not suit the terms."""
    own = stack_words(fold.MAX_WORDS)
    buffer = as_floats(stack_words(BLOCK))
    words = 1 + 2 * target.fold
    others = as_floats(stack_words(BLOCK))
    outer, cell, column = locate(terms.layout, share.first)
    for output in range(share.first, share.last):
        state = (
            own
            if share.pieces == 1
            else skip(share.states, TABLE_HEADER + (output - share.first) * words)
        )
        fold.clear(state, words)
        origin = origin_of(terms.layout, outer, column)
        position, stop = positions_of(terms, cell, share)
        while position < stop:
            count = invoke(
                stage, (terms, origin, position, min(STAGED_TERMS, stop - position), buffer)
            )
            if factors.stage:
                for i in range(stage_factors(terms, factors, output, position, count, others)):
                    buffer[i] *= others[i]
            elif target.alpha != 1:
                for i in range(count):
                    buffer[i] *= target.alpha
            upcoming = origin + term_offset(terms, min(position + count, stop - 1))
            _add_block(state, target.fold, buffer, count, skip(terms.source, upcoming))
            fold.carry(state, target.fold)
            position += STAGED_TERMS
            if run and position + BLOCK <= stop:
                rest = skip(terms.source, origin + term_offset(terms, position))
                position += invoke(run, (rest, stop - position, state, target.fold))
        if share.pieces == 1:
            _write(target, output, state)
        outer, cell, column = advance(terms.layout, outer, cell, column + 1)
    return 0


@kernel("result")
def finish_folds(tables: Tables, target: Target, finisher: Finisher, start: int, stop: int) -> int:
    """Merge the pieces' states, of finisher.sum_words words each: with or without carries."""
    state, sum_words = stack_words(fold.MAX_WORDS), finisher.sum_words
    for at in range(start, stop):
        fold.clear(state, 1 + 2 * target.fold)
        for piece in range(tables.pieces):
            other = skip(tables.states, piece * tables.words + TABLE_HEADER + at * sum_words)
            fold.merge(state, target.fold, other, sum_words > 1 + target.fold)
        _write(target, tables.first + at, state)
    return 0
