"""Feeds a scatter's terms, in arrival order, into a table that is private to the thread."""

from typing import NamedTuple

from reprosum._core.machine import float_bits, portable
from reprosum._core.summation import fold
from reprosum.cpu.common.finish import NO_TERMS, TABLE_HEADER, Finisher, Tables
from reprosum.cpu.common.layout import Index, Source, Target
from reprosum.cpu.runtime.elements import read, read_integer
from reprosum.cpu.runtime.jit import kernel
from reprosum.cpu.runtime.primitives import Floats, Words, as_floats, prefetch, skip, stack_words
from reprosum.cpu.runtime.teams import part_of
from reprosum.cpu.runtime.words import invoke

BAD_INDEX, ROUNDED = -1, 1
# Terms between one that is added and the one whose slot is prefetched.
AHEAD = 32
_BATCH = 512


class Strides(NamedTuple):
    outer: int
    row: int
    column: int


class Stream(NamedTuple):
    """Term (outer, row, column) goes to output (outer, index[outer, row, column], column)."""

    source: Source
    source_strides: Strides
    indices: Index
    index_strides: Strides
    outers: int
    rows: int
    cells: int
    columns: int


class ThreadTables(NamedTuple):
    """A table for each thread."""

    first: Words
    words: int
    threads: int


class Part(NamedTuple):
    """The terms that go into one table."""

    first_outer: int
    outers: int
    start: int  # of their rows
    stop: int
    table: Words


class Slots(NamedTuple):
    """The slots of a table that an index addresses."""

    table: Words
    outputs: int  # in the whole table
    sum_words: int  # words a slot
    first: int
    size: int
    is_naive: bool  # whether to add without checks, and report ROUNDED if that lost anything


class Method(NamedTuple):
    """The addresses of the kernels that fill and finish a table."""

    copy: int  # copy_batch, or 0 if there is one column, with adjacent terms and indices
    add: int  # add_estimates or add_folds, for what is copied if there is a copy
    finish: int
    sum_words: int
    is_fold: bool
    naive_terms: int  # up to this many are first added naively


@kernel("source", "index")
def copy_batch(
    stream: Stream, outer: int, first: int, count: int, terms: Floats, slots: Words
) -> int:
    """Copy one outer's terms from number first on. The result is negative for a bad index."""
    columns, strides, index_strides = stream.columns, stream.source_strides, stream.index_strides
    row, column = divmod(first, columns)
    source = skip(stream.source, outer * strides.outer + row * strides.row)
    indices = skip(stream.indices, outer * index_strides.outer + row * index_strides.row)
    faults, rows_ahead = 0, _BATCH // columns + 1  # the next batch loads while this one is added
    for i in range(count):
        cell = read_integer(indices, column * index_strides.column)
        faults |= cell | (stream.cells - 1 - cell)
        terms[i], slots[i] = read(source, column * strides.column), cell * columns + column
        column += 1
        if column == columns:
            source, indices, column = skip(source, strides.row), skip(indices, index_strides.row), 0
            prefetch(source, rows_ahead * strides.row)
            prefetch(indices, rows_ahead * index_strides.row)
    return faults


@portable
def _clear(table: Words, outputs: int, method: Method) -> None:
    words = skip(table, TABLE_HEADER)
    table[0], blank = 0, 0 if method.is_fold else float_bits(NO_TERMS)
    for i in range(method.sum_words * outputs):
        words[i] = blank
    if method.is_fold:
        for i in range(outputs):
            words[method.sum_words * i] = fold.EMPTY


@portable
def _fill(stream: Stream, part: Part, method: Method, is_naive: bool) -> int:
    terms, copied = as_floats(stack_words(_BATCH)), stack_words(_BATCH)
    slab = stream.cells * stream.columns
    strides = stream.source_strides
    index_strides = stream.index_strides
    _clear(part.table, part.outers * slab, method)
    for number in range(part.outers):
        outer = part.first_outer + number
        slots = Slots(
            part.table, part.outers * slab, method.sum_words, number * slab, slab, is_naive
        )
        if not method.copy:
            source = skip(stream.source, outer * strides.outer + part.start * strides.row)
            indices = skip(
                stream.indices, outer * index_strides.outer + part.start * index_strides.row
            )
            verdict = invoke(method.add, (source, indices, part.stop - part.start, slots))
            if verdict:
                return verdict
            continue
        for first in range(part.start * stream.columns, part.stop * stream.columns, _BATCH):
            count = min(_BATCH, part.stop * stream.columns - first)
            if invoke(method.copy, (stream, outer, first, count, terms, copied)) < 0:
                return BAD_INDEX
            if invoke(method.add, (terms, copied, count, slots)):
                return ROUNDED
    return 0


@kernel()
def fill_table(
    stream: Stream,
    method: Method,
    tables: ThreadTables,
    outer: int,
    outers: int,
    piece: int,
    _: int,
) -> int:
    """Put one piece of some outers' rows into its table. Return 0, or BAD_INDEX."""
    start, stop = part_of(0, stream.rows, piece, tables.threads)
    part = Part(outer, outers, start, stop, skip(tables.first, piece * tables.words))
    is_naive, verdict = outers * (stop - start) * stream.columns <= method.naive_terms, ROUNDED
    while verdict == ROUNDED:
        verdict, is_naive = _fill(stream, part, method, is_naive), False
    return verdict


@kernel()
def sweep_tables(
    stream: Stream,
    method: Method,
    tables: ThreadTables,
    filler: int,
    target: Target,
    finisher: Finisher,
    step: int,
    piece: int,
    _: int,
) -> int:
    """Fill and finish one piece of the outers, `step` at a time. Return as finish_tables does."""
    slab, left_open, table = (
        stream.cells * stream.columns,
        0,
        skip(tables.first, piece * tables.words),
    )
    first, last = part_of(0, stream.outers, piece, tables.threads)
    for outer in range(first, last, step):
        outers = min(step, last - outer)
        if invoke(filler, (stream, method, ThreadTables(table, 0, 1), outer, outers, 0, 1)):
            return BAD_INDEX
        filled = Tables(table, 0, 1, outer * slab, outers * slab)
        left_open += invoke(method.finish, (filled, target, finisher, 0, outers * slab))
    return left_open
