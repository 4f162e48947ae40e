"""Scatters whole rows, and sums segments, by gathering each cell's rows."""

import numpy as np

from reprosum._core.summation.estimate import can_scale
from reprosum._jobs.dtypes import is_integral
from reprosum.cuda.common import walks
from reprosum.cuda.common.arrays import DeviceArray, empty
from reprosum.cuda.common.layout import NOTHING, View
from reprosum.cuda.scatter import gathering
from reprosum.cuda.scatter.cells import Work
from reprosum.cuda.scatter.gathering import Alpha, SortedRows
from reprosum.cuda.scatter.grouping import group_rows

CHUNK_BITS = 6
# A level of chunks is worth its launch if a cell could hold this many of them.
MIN_CHUNKS = 4


def _along_cells(x: DeviceArray, shape: tuple[int, ...]) -> DeviceArray:
    return x[None, :, None, None].broadcast_to(shape)


def fill(work: Work, source: DeviceArray) -> None:
    """Write work.out. The index is the same for all of a row."""
    gpu, (outers, positions, *across), cells = source.gpu, source.shape, work.out.shape[1]
    if work.guard.is_offsets:
        work.guard.survey()
        entries, order = NOTHING, None
        starts, to_stop = work.indices[:-1], work.indices.strides[0]
    else:
        index = work.indices[0, :, 0, 0]
        bounds, order = group_rows(index, work.guard.check._replace(cells=cells))
        entries, starts, to_stop = walks.walk(index)[1], bounds[:, 0], 8
    counts = [
        n for bits in range(CHUNK_BITS, 64, CHUNK_BITS) if (n := positions >> bits) >= MIN_CHUNKS
    ]
    totals = empty(source, (outers, sum(counts), *across), walks.ESTIMATE) if counts else None

    def tops(shape: tuple[int, ...]) -> list[DeviceArray | None]:
        return [None if x is None else x[:, :1].broadcast_to(shape) for x in (source, totals)]

    def rows_of(views: list[View], levels: int) -> SortedRows:
        strides = source.strides[1], 0 if totals is None else totals.strides[1]
        listed = 0 if order is None else order.address, positions, CHUNK_BITS, levels
        return SortedRows._make((*views, *strides, *listed, walks.code_of(work.out.dtype), to_stop))

    for level, count in enumerate(counts):
        assert totals is not None
        out = totals[:, sum(counts[:level]) :][:, :count]
        numbers = DeviceArray(gpu, None, 0, np.dtype(np.uint8), out.shape, (0, 1, 0, 0))
        shape, result, chunks, *views = walks.walk(out, numbers, *tops(out.shape))
        owners = entries, walks.walk(starts)[1], cells, work.guard.check.report
        arguments = shape, result, chunks, rows_of(views, level), *owners
        gpu.launch(gathering.total_chunks, out.size, *arguments)
    shape, alpha = work.out.shape, work.job.alpha
    outputs, (first, *views) = work.describe(_along_cells(starts, shape), *tops(shape))
    wrapping = work.wrapping_alpha() if is_integral(work.out.dtype) else 0
    parts = (1.0, 0.0) if is_integral(work.out.dtype) else (alpha.real, alpha.imag)
    factor = Alpha(*parts, isinstance(alpha, complex), can_scale(alpha), wrapping)
    rows = rows_of(views, len(counts))
    gpu.launch(gathering.gather_cells, work.out.size, outputs, first, rows, factor)
