"""The K-fold binned sum: one output at a time, or scattered into a table."""

from reprosum._core import fold
from reprosum._core.bins import BLOCK
from reprosum._core.formats import MAGNITUDE, exponent_field
from reprosum._core.machine import float_bits, portable
from reprosum.cpu.elements import format_of, item_size, read, read_integer, write_bits
from reprosum.cpu.exact import write_untouched
from reprosum.cpu.finish import Finisher, Tables
from reprosum.cpu.jit import kernel
from reprosum.cpu.layout import Share, Target, Terms, advance, locate, origin_of, positions_of
from reprosum.cpu.primitives import (
    Floats,
    Words,
    as_floats,
    in_range,
    invoke,
    is_given,
    prefetch,
    rarely,
    skip,
    stack_words,
)
from reprosum.cpu.staging import STAGED_TERMS
from reprosum.cpu.table import AHEAD, BAD_INDEX, Part, Stream

_MAX_WORDS = 1 + 2 * fold.MAX_FOLD


@portable
def _add_block(state: Words, folds: int, block: Floats, count: int) -> None:
    """Add a block bin by bin, in loops that vectorise. Overwrites it."""
    largest = 0
    for i in range(count):
        largest = max(largest, float_bits(block[i]) & MAGNITUDE)
    if largest >> 52 < 2047:
        fold.raise_top(state, folds, fold.top_bin(largest >> 52), True)
    if largest >> 52 == 2047 or state[0] <= 0:
        for i in range(count):
            fold.deposit(state, folds, block[i], True)
    else:
        for k in range(folds):
            anchor, total = fold.anchor(state[0] + k), 0
            for i in range(count):
                digit, block[i] = fold.cut(block[i], anchor)
                total += digit
            state[1 + k] += total
    fold.carry(state, folds)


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
def sum_folds(terms: Terms, target: Target, stage: int, share: Share) -> int:
    own, buffer, words = stack_words(_MAX_WORDS), as_floats(stack_words(BLOCK)), 1 + 2 * target.fold
    outer, cell, lane = locate(terms.layout, share.first)
    for output in range(share.first, share.last):
        state = own if share.pieces == 1 else skip(share.states, (output - share.first) * words)
        fold.clear(state, words)
        origin = origin_of(terms.layout, outer, lane)
        start, stop = positions_of(terms, cell, share)
        for position in range(start, stop, STAGED_TERMS):
            count = invoke(
                stage, (terms, origin, position, min(STAGED_TERMS, stop - position), buffer)
            )
            if target.alpha != 1:
                for i in range(count):
                    buffer[i] *= target.alpha
            _add_block(state, target.fold, buffer, count)
        if share.pieces == 1:
            _write(target, output, state)
        outer, cell, lane = advance(terms.layout, outer, cell, lane + 1)
    return 0


@kernel("result")
def finish_folds(tables: Tables, target: Target, finisher: Finisher, start: int, stop: int) -> int:
    """Merge the pieces' states, of finisher.depth words each: with or without carries."""
    state, depth = stack_words(_MAX_WORDS), finisher.depth
    for at in range(start, stop):
        fold.clear(state, 1 + 2 * target.fold)
        for piece in range(tables.pieces):
            other = skip(tables.states, piece * tables.words + at * depth)
            fold.merge(state, target.fold, other, depth > 1 + target.fold)
        _write(target, tables.first + at, state)
    return 0


@portable
def _fill(stream: Stream, part: Part, depth: int) -> int:
    cells, lanes = stream.cells, stream.lanes
    source_strides, index_strides = stream.source_strides, stream.index_strides
    for slot in range(part.outers * cells * lanes):
        fold.clear(skip(part.table, slot * depth), depth)
    for outer in range(part.outers):
        for lane in range(lanes):
            at = part.first_outer + outer
            source = skip(stream.source, at * source_strides.outer + lane * source_strides.lane)
            indices = skip(stream.indices, at * index_strides.outer + lane * index_strides.lane)
            column = skip(part.table, (outer * cells * lanes + lane) * depth)
            for row in range(part.start, part.stop):
                later = read_integer(indices, min(row + AHEAD, part.stop - 1) * index_strides.row)
                prefetch(column, later * lanes * depth * 8)
                cell = read_integer(indices, row * index_strides.row)
                if rarely(not in_range(cell, cells)):
                    return BAD_INDEX
                state, term = (
                    skip(column, cell * lanes * depth),
                    read(source, row * source_strides.row),
                )
                top = state[0]
                if rarely(not (0 < top <= fold.top_bin(exponent_field(term)))):
                    fold.deposit(state, depth - 1, term, False)
                    continue
                for k in range(depth - 1):
                    digit, term = fold.cut(term, fold.anchor(top + k))
                    state[1 + k] += digit
    return 0


@kernel("source", "index")
def fill_fold_table(stream: Stream, part: Part, depth: int) -> int:
    """Fill a table of states without carries, from at most fold.MAX_DEPOSITS rows."""
    # The published default, K = 3, gets its loop unrolled.
    return _fill(stream, part, 4) if depth == 4 else _fill(stream, part, depth)
