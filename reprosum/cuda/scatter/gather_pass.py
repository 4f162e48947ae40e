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
from reprosum.cuda.scatter.gathering import Alpha
from reprosum.cuda.scatter.grouping import group_rows

CHUNK_BITS = 6
# A level of chunks is worth its launch if a cell could hold this many of them.
MIN_CHUNKS = 4

_INT64 = np.dtype(np.int64)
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


def fill(work: Work, source: DeviceArray) -> None:
    """Write work.out. The index is the same for all of a row."""
    gpu, guard, shape, index = source.gpu, work.guard, work.out.shape, work.indices
    (outers, positions, columns, parts), cells = source.shape, shape[1]
    # The chunks' totals are (outer, chunk, column, part). The rows' order follows them.
    counts, part = _count_chunks(positions), walks.ESTIMATE.itemsize
    chunk = part * parts * columns
    outer = chunk * sum(counts)
    _owner, totals = gpu.scratch(outer * outers + (0 if guard.is_offsets else 16 * positions))
    if guard.is_offsets:
        guard.survey()
        entries, order, to_stop = NOTHING, 0, index.strides[0]
        starts = index.restrided(shape, (0, to_stop, 0, 0))
    else:
        entries = View(index.address, walks.code_of(index.dtype), index.strides[1], 0, 0, 0)
        starts = DeviceArray(gpu, *guard.cleared(16 * cells + 8), _INT64, shape, (0, 16, 0, 0))
        order, to_stop = totals + outer * outers, 8
        group_rows(gpu, entries, Check(guard.report, cells), positions, starts.address, order)
    # Of the kernels' SortedRows, the fields before and after the number of levels.
    listing = source.strides[1], chunk, order, positions, CHUNK_BITS
    ending = walks.code_of(work.out.dtype), to_stop
    if counts:  # a thread totals many rows, so its axes need not be joined
        to_outer, _, to_column, to_part = source.strides
        terms = View(source.address, walks.code_of(source.dtype), to_part, to_column, 0, to_outer)
        below = View(totals, elements.ESTIMATE, part, part * parts, 0, outer)
        bounds = View(starts.address, walks.code_of(starts.dtype), starts.strides[1], 0, 0, 0)
        start = totals
        for level, count in enumerate(counts):
            chunks = Shape(parts * columns * count * outers, parts, columns, count)
            result = View(start, elements.ESTIMATE, part, part * parts, chunk, outer)
            rows, start = (terms, below, *listing, level, *ending), start + count * chunk
            given = chunks, result, _CHUNK_NUMBERS, rows, entries, bounds, cells, guard.report
            gpu.launch(gathering.total_chunks, chunks.size, *given)
    sums = DeviceArray(gpu, None, totals, walks.ESTIMATE, shape, (outer, 0, part * parts, part))
    outputs, (first, terms, below) = work.describe(starts, source.first_row(shape), sums)
    rows = terms, below, *listing, len(counts), *ending
    gpu.launch(gathering.gather_cells, work.out.size, outputs, first, rows, _alpha_of(work))
