"""Scatters whole rows, and sums segments, by gathering each cell's rows."""

import numpy as np

from reprosum._core.summation.estimate import can_scale
from reprosum._jobs.dtypes import is_integral
from reprosum.cuda.common import walks
from reprosum.cuda.common.arrays import DeviceArray
from reprosum.cuda.common.layout import NOTHING, Shape, View
from reprosum.cuda.runtime import elements
from reprosum.cuda.scatter import gathering
from reprosum.cuda.scatter.cells import Work
from reprosum.cuda.scatter.faults import Check
from reprosum.cuda.scatter.gathering import Alpha, SortedRows
from reprosum.cuda.scatter.grouping import group_rows

CHUNK_BITS = 6
# A level of chunks is worth its launch if a cell could hold this many of them.
MIN_CHUNKS = 4

_INT64, _TOTAL = np.dtype(np.int64), walks.ESTIMATE.itemsize
_CHUNK_NUMBERS = View(0, 0, 0, 0, 1, 0)


def _count_chunks(positions: int) -> list[int]:
    """Return how many chunks each level has."""
    counts = []
    while (positions := positions >> CHUNK_BITS) >= MIN_CHUNKS:
        counts.append(positions)
    return counts


def _alpha_of(work: Work) -> Alpha:
    alpha = work.job.alpha
    if is_integral(work.out.dtype):
        return Alpha(1.0, 0.0, isinstance(alpha, complex), can_scale(alpha), work.wrapping_alpha())
    return Alpha(alpha.real, alpha.imag, isinstance(alpha, complex), can_scale(alpha), 0)


def _total_chunks(
    work: Work, source: DeviceArray, counts: list[int], rows: SortedRows, owners: tuple[View, View]
) -> None:
    """Fill in each level. owners are the index's entries and the cells' starts.

    A thread totals many rows, so the axes (part, column, chunk, outer) need not be joined.
    """
    (outers, _, columns, parts), (to_outer, _, to_column, to_part) = source.shape, source.strides
    start, chunk, code = rows.totals.address, rows.chunk_stride, elements.ESTIMATE
    across, outer = (_TOTAL, _TOTAL * parts), chunk * sum(counts)
    terms = View(source.address, rows.source.code, to_part, to_column, 0, to_outer)
    rows = rows._replace(source=terms, totals=View(start, code, *across, 0, outer))
    for level, count in enumerate(counts):
        chunks = Shape(parts * columns * count * outers, parts, columns, count)
        out, start = View(start, code, *across, chunk, outer), start + count * chunk
        given = out, _CHUNK_NUMBERS, rows._replace(levels=level), *owners, work.out.shape[1]
        source.gpu.launch(gathering.total_chunks, chunks.size, chunks, *given, work.guard.report)


def _along_rows(x: DeviceArray) -> View:
    return View(x.address, walks.code_of(x.dtype), x.strides[1], 0, 0, 0)


def fill(work: Work, source: DeviceArray) -> None:
    """Write work.out. The index is the same for all of a row."""
    gpu, guard, shape, index = source.gpu, work.guard, work.out.shape, work.indices
    (outers, positions, columns, parts), cells = source.shape, shape[1]
    # The chunks' totals are (outer, chunk, column, part). The rows' order follows them.
    counts, chunk = _count_chunks(positions), _TOTAL * parts * columns
    outer = chunk * sum(counts)
    _owner, scratch = gpu.scratch(outer * outers + (0 if guard.is_offsets else 16 * positions))
    if guard.is_offsets:
        guard.survey()
        entries, order, to_stop = NOTHING, 0, index.strides[0]
        starts = index.restrided(shape, (0, to_stop, 0, 0))
    else:
        entries, order, to_stop = _along_rows(index), scratch + outer * outers, 8
        starts = DeviceArray(gpu, *guard.cleared(16 * cells + 8), _INT64, shape, (0, 16, 0, 0))
        group_rows(gpu, entries, Check(guard.report, cells), positions, starts.address, order)
    strides = outer, 0, _TOTAL * parts, _TOTAL
    tops = DeviceArray(gpu, None, scratch, walks.ESTIMATE, shape, strides)
    outputs, (first, terms, totals) = work.describe(starts, source.first_row(shape), tops)
    listing = order, positions, CHUNK_BITS, len(counts)
    rows = SortedRows(terms, totals, source.strides[1], chunk, *listing, outputs.out.code, to_stop)
    if counts:
        _total_chunks(work, source, counts, rows, (entries, _along_rows(starts)))
    gpu.launch(gathering.gather_cells, work.out.size, outputs, first, rows, _alpha_of(work))
