"""Scatters without atomics: a thread for each output reads the rows of its cell.

A cell's rows lie at neighbouring positions. So that no thread has many, each aligned chunk of
positions that lies within one cell is totalled first, then each such chunk of chunks, and so on.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

from numba import cuda, types

from reprosum._core.formats import NOT_A_NUMBER
from reprosum._core.machine import portable
from reprosum._core.summation import estimate, wide
from reprosum._core.summation.estimate import Estimate
from reprosum._core.summation.wide import WORDS
from reprosum.cuda.common import finish
from reprosum.cuda.common.layout import Shape, View, Where, at, locate
from reprosum.cuda.runtime import elements
from reprosum.cuda.runtime.elements import FLOAT32, FLOAT64, read, read_integer
from reprosum.cuda.runtime.jit import Address, Kernel
from reprosum.cuda.runtime.primitives import load, load16, store, thread_number
from reprosum.cuda.scatter.cells import Cells, own_cell, with_count, write_untouched
from reprosum.cuda.scatter.faults import has_failed
from reprosum.cuda.sums import exact
from reprosum.cuda.sums.estimates import BATCH, absorb_batch

Value = TypeVar("Value")


class SortedRows(NamedTuple):
    source: View  # the first row, for each output
    totals: View  # likewise the first chunk's. Each level's chunks follow those of the one below
    row_stride: int
    chunk_stride: int
    order: Address  # the row at each position; none if that is its own number
    positions: int
    chunk_bits: int  # a chunk has 2**this many positions, or chunks of the level below
    levels: int  # how many have been totalled
    result: int  # the outputs' code
    to_stop: int  # from a cell's start to its stop, in bytes


class Alpha(NamedTuple):
    real: float
    imag: float
    is_complex: bool  # if so, neighbouring outputs are one number's parts
    can_scale: bool
    wrapping: int


@portable
def _row_at(rows: SortedRows, position: int) -> int:
    return load(rows.order + 8 * position) if rows.order else position


@portable
def _absorb_rows(value: Estimate, rows: SortedRows, source: int, start: int, stop: int) -> Estimate:
    batch, places = cuda.local.array(BATCH, types.float64), cuda.local.array(BATCH, types.int64)
    code = rows.source.code
    for first in range(start, stop, BATCH):
        for i in range(BATCH):
            places[i] = source + _row_at(rows, min(first + i, stop - 1)) * rows.row_stride
        # Choosing the encoding once lets all the loads start together.
        if code == FLOAT32:
            for i in range(BATCH):
                batch[i] = read(places[i], FLOAT32)
        elif code == FLOAT64:
            for i in range(BATCH):
                batch[i] = read(places[i], FLOAT64)
        else:
            for i in range(BATCH):
                places[i] = load16(places[i])
            for i in range(BATCH):
                is_brain = code == elements.BFLOAT16
                batch[i] = elements.widen(places[i], code if is_brain else elements.FLOAT16)
        for i in range(BATCH):
            batch[i] = batch[i] if first + i < stop else 0.0
        value = absorb_batch(value, batch, elements.precision_of(code))
    return value


def _estimate_rows(
    value: Estimate, rows: SortedRows, source: int, start: int, stop: int
) -> Estimate:
    if not elements.is_integer(rows.source.code):
        return _absorb_rows(value, rows, source, start, stop)
    for position in range(start, stop):
        x = read(source + _row_at(rows, position) * rows.row_stride, rows.source.code)
        value = estimate.absorb(*value, x)
    return value


def _wrap_rows(total: int, rows: SortedRows, source: int, start: int, stop: int) -> int:
    for position in range(start, stop):
        address = source + _row_at(rows, position) * rows.row_stride
        total += elements.read_as(address, rows.source.code, rows.result)
    return total


def _walker(
    add_rows: Callable[[Value, SortedRows, int, int, int], Value],
    add_chunk: Callable[[Value, int], Value],
) -> Callable[[Value, SortedRows, Where, int, int], Value]:
    """Return the function that adds some positions, by the largest chunks that they hold."""
    add_rows, add_chunk = portable(add_rows), portable(add_chunk)

    @portable
    def walk(value: Value, rows: SortedRows, where: Where, start: int, stop: int) -> Value:
        source, totals, size = at(rows.source, where), at(rows.totals, where), 1 << rows.chunk_bits
        while start < stop:
            bits = earlier = 0
            while bits < rows.levels * rows.chunk_bits:
                span = size << bits
                if start & (span - 1) or start + span > stop:
                    break
                earlier, bits = (
                    earlier + (rows.positions >> bits if bits else 0),
                    bits + rows.chunk_bits,
                )
            if bits:
                value = add_chunk(value, totals + (earlier + (start >> bits)) * rows.chunk_stride)
                start += 1 << bits
                continue
            end = (start | (size - 1)) + 1
            end = end if rows.levels and end + size <= stop else stop
            value, start = add_rows(value, rows, source, start, end), end
        return value

    return walk


_estimate = _walker(
    _estimate_rows, lambda value, address: estimate.merge(*value, elements.read_estimate(address))
)
_wrap = _walker(_wrap_rows, lambda total, address: total + load(address))


@portable
def _cell_at(rows: SortedRows, entries: View, starts: View, cells: int, position: int) -> int:
    """Return the cell that a position belongs to.

    For segments that is the last that starts at or before the position, or else the first.
    """
    if rows.order:
        return read_integer(entries.address + _row_at(rows, position) * entries.first, entries.code)
    low, high = 0, cells
    while high - low > 1:
        middle = (low + high) >> 1
        if read_integer(starts.address + middle * starts.first, starts.code) <= position:
            low = middle
        else:
            high = middle
    return low


@Kernel
def total_chunks(
    shape: Shape,
    out: View,
    chunks: View,
    rows: SortedRows,
    entries: View,
    starts: View,
    cells: int,
    report: Address,
) -> None:
    """Fill in the next level. The view of chunks has no memory: its offsets are their numbers."""
    if thread_number() >= shape.size or has_failed(report):
        return
    where, span = locate(shape, thread_number()), 1 << (rows.levels + 1) * rows.chunk_bits
    start = at(chunks, where) * span
    bounds = starts.address + _cell_at(rows, entries, starts, cells, start) * starts.first
    stop = read_integer(bounds + rows.to_stop, starts.code)
    if start < read_integer(bounds, starts.code) or start + span > stop:
        return
    if elements.is_integer(rows.result):
        store(at(out, where), _wrap(0, rows, where, start, start + span))
    else:
        value = _estimate((0.0, 0.0, 0.0), rows, where, start, start + span)
        elements.write_estimate(at(out, where), value)


@portable
def _add_exactly(
    state: wide.State, rows: SortedRows, source: int, start: int, stop: int, factor: float
) -> None:
    while start < stop and state[wide.FLAGS] != NOT_A_NUMBER:
        address, start = source + _row_at(rows, start) * rows.row_stride, start + 1
        for part in range(elements.count_parts(rows.source.code)):
            wide.add_product(state, elements.read_part(address, rows.source.code, part), factor)
        exact.carry_if_due(state, start)


@Kernel
def gather_cells(cells: Cells, starts: View, rows: SortedRows, alpha: Alpha) -> None:
    state = cuda.local.array(WORDS, types.int64)
    is_own, where, output = own_cell(cells, alpha.real)
    if not is_own:
        return
    start = read_integer(at(starts, where), starts.code)
    stop = read_integer(at(starts, where) + rows.to_stop, starts.code)
    if start == stop:
        write_untouched(output)
        return
    if elements.is_integer(rows.result):
        finish.write_wrapped(output, _wrap(0, rows, where, start, stop) * alpha.wrapping)
        return
    output, size = with_count(cells, output, stop - start), elements.size_of(rows.source.code)
    if alpha.can_scale:
        value = _estimate((0.0, 0.0, 0.0), rows, where, start, stop)
        bits, proved = finish.prove(output, value, size < 8)
        if proved:
            elements.write_bits(output.address, output.code, bits)
            return
    exact.clear(state)
    part = thread_number() & 1
    # (a + bi)(c + di) has the terms ac, -bd and ad, bc: the second comes from the other part.
    for other in range(2 if alpha.is_complex else 1):
        factor = (alpha.imag if part else -alpha.imag) if other else alpha.real
        source = at(rows.source, where) + other * (size - 2 * size * part)
        _add_exactly(state, rows, source, start, stop, factor)
    finish.write_exact(output, state)
