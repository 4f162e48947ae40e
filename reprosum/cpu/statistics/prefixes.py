"""Running sums along the rows of (outer, row, column), with every prefix rounded once."""

from typing import Any, NamedTuple

from reprosum._core.machine import portable
from reprosum._core.summation import estimate, wide
from reprosum._core.summation.bins import BLOCK
from reprosum.cpu.common import schedule
from reprosum.cpu.common.finish import LOW, PLANE, SLACK, TILE, Finisher, put, stored
from reprosum.cpu.common.layout import Target, Terms, origin_of
from reprosum.cpu.common.staging import STAGED_TERMS
from reprosum.cpu.runtime import pool
from reprosum.cpu.runtime.elements import (
    format_of,
    gather_lanes,
    item_size,
    read,
    read_lanes,
    write_bits,
)
from reprosum.cpu.runtime.jit import kernel
from reprosum.cpu.runtime.primitives import Floats, as_floats, invoke, skip, stack_words
from reprosum.cpu.runtime.vectors import LANES, load, store
from reprosum.cpu.sums import passes
from reprosum.cpu.sums.exact import is_open

# Narrower shares of a row would waste the memory that it brings in.
MIN_COLUMNS = 128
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
def _add_row(row: Any, stride: int, width: int, previous: Floats, sums: Floats) -> None:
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
def _resolve(terms: Terms, target: Target, stage: int, first_line: int, last_line: int) -> int:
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


def count_pieces(outers: int, rows: int, columns: int) -> int:
    """Return into how many pieces to cut the rows, which is worth a pass only for few lines."""
    threads = min(schedule.count_tasks(outers * rows * columns), pool.get_threads())
    return 1 if outers * max(columns // MIN_COLUMNS, 1) >= threads else min(threads, rows)


def estimate_prefixes(
    terms: Terms, target: Target, encodings: passes.Encodings, pieces: int, totals: Floats
) -> int:
    """Write every prefix or mark it open, and return how many are open."""
    outers, rows, columns = target.out.shape
    tasks = schedule.count_tasks(target.out.size)
    by_outers = schedule.even_cuts(0, outers, outers if pieces > 1 else min(tasks, outers))
    by_columns = schedule.even_cuts(
        0, columns, max(min(pool.get_threads() // outers, tasks, columns // MIN_COLUMNS), 1)
    )
    finisher = passes.make_finisher(encodings)
    parts = [
        (terms, target, finisher, _Part(*some, *across, piece, rows // pieces, pieces, totals))
        for some in by_outers
        for across in by_columns
        for piece in range(pieces)
    ]
    return sum(
        pool.run_all((_scan_lines if columns == 1 else _scan_rows)[encodings.source].run, parts)
    )


def resolve_prefixes(terms: Terms, target: Target, encodings: passes.Encodings) -> None:
    """Rung 3: write every prefix that is marked open."""
    outers, _, columns = target.out.shape
    stage = passes.staging_for(terms, encodings, None)[0]
    cuts = schedule.even_cuts(
        0, outers * columns, min(schedule.count_tasks(target.out.size), outers * columns)
    )
    resolve = _resolve[encodings.result, passes.position_type(terms)].run
    pool.run_all(resolve, [(terms, target, stage, *cut) for cut in cuts])
