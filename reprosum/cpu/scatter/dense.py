"""Scatters of real terms, as (outer, row, column), into a new array of (outer, cell, column)."""

from typing import NamedTuple

from reprosum._core.machine import portable
from reprosum.cpu.common.axes import joined
from reprosum.cpu.common.layout import (
    Axes,
    Codes,
    Layout,
    Positions,
    Result,
    Target,
    Terms,
    start_of,
    work_on,
)
from reprosum.cpu.runtime.elements import encoded_at
from reprosum.cpu.runtime.jit import find, kernel
from reprosum.cpu.runtime.primitives import (
    Flags,
    Floats,
    Words,
    address_of,
    as_floats,
    is_given,
    no_floats,
    stack_words,
    words_at,
)
from reprosum.cpu.runtime.room import Room, scratch
from reprosum.cpu.runtime.shared import Setting
from reprosum.cpu.runtime.views import View, size_of
from reprosum.cpu.runtime.words import invoke
from reprosum.cpu.scatter.grouping import (
    Entries,
    copy_offsets,
    count_rows,
    group_rows,
    positions_for,
)
from reprosum.cpu.scatter.table_feed import BAD_INDEX, Stream, Strides
from reprosum.cpu.scatter.table_pass import DECLINED, scatter_into_tables
from reprosum.cpu.sums import passes
from reprosum.cpu.sums.exact import is_open
from reprosum.cpu.sums.ladder import can_estimate, climb

# What an index holds: a cell for each row or for each term, or each cell's first row.
BY_ROWS, BY_ELEMENTS, BY_OFFSETS = range(3)
# The axes on one side of dim cannot be walked as one.
UNJOINED = -3

# Rows wider than this are sorted by cell and summed in SIMD registers, unless they are few.
NARROW, FEW_TERMS = Setting("narrow rows", 4), Setting("few terms", 2048)


class Options(NamedTuple):
    alpha: float = 1.0
    alpha_imag: float = 0.0
    complex_alpha: int = 0
    fold: int = 0
    is_mean: bool = False


@kernel("result")
def _find_open_cells(out: Result, stream: Stream, wanted: Flags) -> int:
    for outer in range(stream.outers):
        for cell in range(stream.cells):
            first, found = (
                (outer * stream.cells + cell) * stream.columns,
                outer > 0 and wanted[cell] > 0,
            )
            for output in range(first, first + stream.columns):
                found |= is_open(out, output)
            wanted[cell] = found
    return 0


@kernel("position")
def _sum_groups(
    room: Room,
    stream: Stream,
    target: Target,
    codes: Codes,
    offsets: Positions,
    order: Positions,
    count: int,
    is_resolving: bool,
) -> int:
    """Give each cell the rows order[offsets[cell]:offsets[cell + 1]], of count in all."""
    for cell in range(stream.cells if is_given(target.divisors) else 0):
        target.divisors[cell] = max(start_of(offsets, cell + 1) - start_of(offsets, cell), 1)
    outer, row, column = stream.source_strides
    outers, along = Axes(stream.outers, outer, words_at(0)), Axes(stream.rows, row, words_at(0))
    layout = Layout(outers, stream.cells, stream.columns, column, along, count)
    terms = Terms(
        stream.source, layout, encoded_at(address_of(offsets)), encoded_at(address_of(order))
    )
    work = work_on(room, terms, target, codes, stream.outers * stream.cells * stream.columns)
    return invoke(find(passes.resolve, 0, 0), (work,)) if is_resolving else climb(work)


@portable
def _count_divisors(room: Room, entries: Entries, position: int, divisors: Floats) -> int:
    counts = words_at(address_of(divisors))
    verdict = invoke(find(count_rows, position, 0), (room, entries, 0, counts))
    for cell in range(entries.cells):
        divisors[cell] = max(counts[cell], 1)
    return verdict


@kernel()
def scatter(
    room: Room,
    out: View,
    base: Result,
    source: View,
    index: View,
    order: Words,
    dim: int,
    form: int,
    options: Options,
) -> int:
    """Fill out, by tables or by sorting the rows.

    out and base are contiguous, and not empty. order is for BY_OFFSETS, as positions or None.
    Return 0 or a fault. For BY_ELEMENTS the arrays are 3-D, and it may also return how many outputs
    are open, or DECLINED.
    """
    (outers, outer), (columns, column) = (
        joined(source, 0, dim),
        joined(source, dim + 1, source.ndim),
    )
    rows, cells, index_strides = source.shape[dim], out.shape[dim], Strides(0, index.strides[0], 0)
    if form == BY_ELEMENTS:
        index_strides = Strides(index.strides[0], index.strides[1], index.strides[2])
    if min(outers, columns) < 0:
        return UNJOINED
    strides = Strides(outer, source.strides[dim], column)
    stream = Stream(source.data, strides, index.data, index_strides, outers, rows, cells, columns)
    alpha, alpha_imag, is_complex, fold, is_mean = options
    divisors = as_floats(scratch(room, cells)) if is_mean else no_floats()
    target = Target(out.data, base, alpha, alpha_imag, is_complex, divisors, columns, cells, fold)
    position, entries = (
        positions_for(rows),
        Entries(index.data, index.code, index_strides.row, rows, cells),
    )
    codes, left_open = Codes(source.code, out.code, 0, position), DECLINED

    is_narrow = (columns <= NARROW.value) | (outers * rows * columns <= FEW_TERMS.value)
    suits = (alpha == 1) & (is_complex == 0) if fold else can_estimate(target)
    if suits & ((form == BY_ELEMENTS) | (form == BY_ROWS) & is_narrow):
        if is_mean and _count_divisors(room, entries, position, divisors):
            return BAD_INDEX
        tables = find(scatter_into_tables, 0, 0)
        left_open = invoke(tables, (room, stream, target, codes, index.code))
    if (form == BY_ELEMENTS) | (left_open == 0) | (left_open == BAD_INDEX):
        return left_open

    groups, wanted, count = stack_words(2), words_at(0), rows
    if form == BY_OFFSETS:
        groups[0] = address_of(scratch(room, (cells + 1) * size_of(position) // 8 + 1))
        groups[1] = address_of(order)
        count = invoke(find(copy_offsets, index.code, position), (entries, groups[0])) or rows
    else:
        if left_open > 0:
            wanted = scratch(room, cells // 8 + 1)
            invoke(find(_find_open_cells, out.code, 0), (out.data, stream, wanted))
        count = invoke(find(group_rows, position, 0), (room, entries, wanted, 0, groups))
    if count < 0:
        return BAD_INDEX
    arguments = room, stream, target, codes, groups[0], groups[1], count, left_open > 0
    return invoke(find(_sum_groups, position, 0), arguments)
