"""Running sums along the rows of (outer, row, column), with every prefix rounded once."""

from typing import NamedTuple

from reprosum._core.machine import portable
from reprosum._core.summation import estimate, wide
from reprosum._core.summation.bins import BLOCK
from reprosum.cpu.common.finish import (
    LOW,
    PLANE,
    SLACK,
    TILE,
    UNROUNDED,
    Finisher,
    finisher_for,
    put,
    stored,
)
from reprosum.cpu.common.layout import (
    SHORT_POSITIONS,
    Axes,
    Codes,
    Layout,
    Source,
    Target,
    Terms,
    Work,
    origin_of,
    unscaled_target,
    work_on,
)
from reprosum.cpu.common.staging import STAGED_TERMS, stage
from reprosum.cpu.runtime.elements import (
    encoded_at,
    format_of,
    gather_lanes,
    item_size,
    read,
    read_lanes,
    write_bits,
)
from reprosum.cpu.runtime.jit import find, kernel
from reprosum.cpu.runtime.pool import THREADS
from reprosum.cpu.runtime.primitives import (
    Floats,
    Words,
    address_of,
    as_floats,
    skip,
    stack_words,
    words_at,
)
from reprosum.cpu.runtime.room import Room, scratch
from reprosum.cpu.runtime.shared import Setting
from reprosum.cpu.runtime.teams import ANYONE, count_tasks, part_of, spread, spread_rows
from reprosum.cpu.runtime.vectors import LANES, load, store
from reprosum.cpu.runtime.views import View
from reprosum.cpu.runtime.words import MAX_WORDS, invoke, pack, unpack
from reprosum.cpu.sums.exact import is_open
from reprosum.cpu.sums.passes import estimate_sums

# Narrower shares of a row would waste the memory that it brings in.
MIN_COLUMNS = Setting("least columns of a share of running sums", 128)
MOST_PIECES = Setting("most pieces of a running sum", 1 << 20)
_ROWS_BETWEEN_CARRIES = wide.DEPOSITS_BETWEEN_CARRIES // 4


class _Part(NamedTuple):
    first_outer: int
    last_outer: int
    first_column: int
    last_column: int
    piece: int
    rows: int  # in each piece but the last, which has the rest
    pieces: int
    totals: Floats  # the estimates of (outer, piece, column), for every piece but the last


_PART_WORDS, _THREE = len(_Part._fields), (0, 0, 0)


@portable
def _rows_of(terms: Terms, part: _Part) -> tuple[int, int]:
    stop = terms.layout.positions if part.piece == part.pieces - 1 else (part.piece + 1) * part.rows
    return part.piece * part.rows, stop


@portable
def _before(part: _Part, columns: int, outer: int, column: int) -> estimate.Estimate:
    """Return the sum of the earlier pieces."""
    high = low = slack = 0.0
    for piece in range(part.piece):
        total = stored(part.totals, (outer * (part.pieces - 1) + piece) * columns + column)
        high, low, slack = estimate.merge(high, low, slack, total)
    return high, low, slack


@kernel("source")
def _scan_lines(terms: Terms, target: Target, finisher: Finisher, part: _Part) -> int:
    """Scan with one column. A part with several outers has all their rows."""
    layout, (start, stop) = terms.layout, _rows_of(terms, part)
    tile, left_open = as_floats(stack_words(3 * PLANE)), 0
    first, filled = part.first_outer * layout.positions + start, 0
    for outer in range(part.first_outer, part.last_outer):
        line, row = skip(terms.source, origin_of(layout, outer, 0)), start
        high, low, slack = _before(part, 1, outer, 0)
        while row < stop:
            count = min(TILE - filled, stop - row)
            for i in range(count):
                term = read(line, (row + i) * layout.along.stride)
                high, low, slack = estimate.absorb(high, low, slack, term)
                put(tile, filled + i, (high, low, slack))
            row, filled = row + count, filled + count
            if filled == TILE or (row == stop and outer == part.last_outer - 1):
                left_open += invoke(
                    finisher.address, (target, first, filled, tile, finisher.overflow_free)
                )
                first, filled = first + filled, 0
    return left_open


@portable
def _add_row(row: Source, stride: int, width: int, previous: Floats, sums: Floats) -> None:
    whole = width & -LANES if stride == item_size(row) else 0
    for i in range(0, width, LANES):
        x = (
            read_lanes(row, i * stride)
            if i < whole
            else gather_lanes(row, i * stride, stride, width - i)
        )
        high, low, slack = estimate.absorb(
            load(previous, i), load(previous, LOW + i), load(previous, SLACK + i), x
        )
        store(sums, i, high)
        store(sums, LOW + i, low)
        store(sums, SLACK + i, slack)


@kernel("source")
def _scan_rows(terms: Terms, target: Target, finisher: Finisher, part: _Part) -> int:
    """Scan several columns. Finishing leaves a tile as it was, so the next row can build on it."""
    layout, (start, stop) = terms.layout, _rows_of(terms, part)
    tile, left_open = as_floats(stack_words(3 * PLANE)), 0
    for outer in range(part.first_outer, part.last_outer):
        for column in range(part.first_column, part.last_column, TILE):
            width = min(TILE, part.last_column - column)
            top = skip(terms.source, origin_of(layout, outer, column))
            for i in range(width):
                put(tile, i, _before(part, layout.columns, outer, column + i))
            previous = filled = 0
            for row in range(start, stop):
                source = skip(top, row * layout.along.stride)
                _add_row(
                    source, layout.column_stride, width, skip(tile, previous), skip(tile, filled)
                )
                previous, filled = filled, filled + width
                if width < layout.columns or filled + width > TILE or row == stop - 1:
                    end = (outer * layout.positions + row) * layout.columns + column + width
                    arguments = target, end - filled, filled, tile, finisher.overflow_free
                    left_open += invoke(finisher.address, arguments)
                    filled = 0
    return left_open


@kernel("result", "position")
def resolve_prefixes(
    terms: Terms, target: Target, stage: int, first_line: int, last_line: int
) -> int:
    """Rung 3: write every prefix that is marked open."""
    layout, size, fmt = terms.layout, item_size(target.out), format_of(target.out)
    state = stack_words(wide.WORDS)
    copy = stack_words(wide.WORDS)
    buffer = as_floats(stack_words(BLOCK))
    for line in range(first_line, last_line):
        outer, column = divmod(line, layout.columns)
        first, rows = outer * layout.positions * layout.columns + column, layout.positions
        while rows > 0 and not is_open(target.out, first + (rows - 1) * layout.columns):
            rows -= 1
        wide.clear(state)
        for start in range(0, rows, STAGED_TERMS):
            count = min(STAGED_TERMS, rows - start)
            staged = invoke(stage, (terms, origin_of(layout, outer, column), start, count, buffer))
            for i in range(count):
                for part in range(i, staged, count):
                    wide.add(state, buffer[part])
                output = first + (start + i) * layout.columns
                if is_open(target.out, output):
                    if not state[wide.FLAGS]:
                        for word in range(wide.WORDS):
                            copy[word] = state[word]
                    bits = wide.result(state if state[wide.FLAGS] else copy, 1, fmt)
                    write_bits(target.out, output * size, bits)
            if (start + STAGED_TERMS) % _ROWS_BETWEEN_CARRIES == 0:
                wide.carry(state, 0, wide.LIMBS - 1)
    return 0


@kernel()
def _scan_in_parts(work: Work, address: int, words: Words, count: int, tasks: int) -> int:
    """Scan on threads. Rows are split into pieces only for few lines: that takes another pass."""
    layout, threads = work.terms.layout, min(tasks, THREADS.value)
    outers, rows, columns = layout.outer.size, layout.positions, layout.columns
    strips = max(columns // MIN_COLUMNS.value, 1)
    pieces = 1 if outers * strips >= threads else min(threads, rows, MOST_PIECES.value)
    totals, length = scratch(work.room, 3 * outers * (pieces - 1) * columns), rows // pieces
    if pieces > 1:
        earlier, stride = stack_words(3), layout.along.stride
        pack(earlier, (1, outers, layout.outer.stride))
        outer, along = Axes(pieces - 1, length * stride, earlier), Axes(length, stride, words_at(0))
        by_piece = Layout(outer, 1, columns, layout.column_stride, along, length)
        terms = Terms(work.terms.source, by_piece, work.terms.offsets, work.terms.order)
        target = unscaled_target(encoded_at(address_of(totals)), encoded_at(0), 0)
        codes = Codes(work.codes.source, UNROUNDED, 0, SHORT_POSITIONS)
        sums = work_on(work.room, terms, target, codes, outers * (pieces - 1) * columns)
        invoke(find(estimate_sums, 0, 0), (sums,))
    groups = outers if pieces > 1 else min(tasks, outers)
    strips = max(min(threads // outers, strips), 1)
    parts = scratch(work.room, groups * strips * pieces * _PART_WORDS)
    for number in range(groups * strips * pieces):
        some = part_of(0, outers, number // pieces // strips, groups)
        across = part_of(0, columns, number // pieces % strips, strips)
        part = some, across, number % pieces, length, pieces, totals
        pack(skip(parts, number * _PART_WORDS), part)
    return spread_rows(address, words, count, parts, _PART_WORDS, groups * strips * pieces)


@kernel()
def scan(room: Room, x: View, out: View) -> int:
    """Fill out with the running sums along the rows of (outer, row, column)."""
    (outers, rows, columns), (outer, row, column) = (
        unpack(x.shape, _THREE),
        unpack(x.strides, _THREE),
    )
    none, words, outputs = encoded_at(0), stack_words(MAX_WORDS), outers * rows * columns
    along = Axes(rows, row, words_at(0))
    layout = Layout(Axes(outers, outer, words_at(0)), 1, columns, column, along, rows)
    terms, target = Terms(x.data, layout, none, none), unscaled_target(out.data, none, 0)
    codes, tasks = Codes(x.code, out.code, 0, SHORT_POSITIONS), count_tasks(outputs)
    address = find(_scan_lines if columns == 1 else _scan_rows, x.code, 0)
    count = pack(words, (terms, target, finisher_for(codes)))
    if tasks > 1:
        work = work_on(room, terms, target, codes, outputs)
        left_open = invoke(find(_scan_in_parts, 0, 0), (work, address, words, count, tasks))
    else:
        pack(skip(words, count), (0, outers, 0, columns, 0, rows, 1, 0))
        left_open = invoke(address, words)
    if left_open:
        count = pack(words, (terms, target, find(stage, x.code, SHORT_POSITIONS)))
        address = find(resolve_prefixes, out.code, SHORT_POSITIONS)
        spread(address, words, count, outers * columns, tasks, ANYONE)
    return 0
