"""Scatters of real terms, as (outer, row, column), into a new array of (outer, cell, column)."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from reprosum._core.summation.estimate import can_scale
from reprosum._jobs.dtypes import Array, encoding_of
from reprosum._jobs.scatter import BadIndex, Scatter
from reprosum._jobs.tiling import tiles_within
from reprosum.cpu.common.layout import Axes, Layout, Target, Terms
from reprosum.cpu.scatter import grouping, table_pass
from reprosum.cpu.scatter.indices import require_in_range
from reprosum.cpu.scatter.table_feed import BAD_INDEX, Stream, Strides
from reprosum.cpu.sums import passes
from reprosum.cpu.sums.ladder import Divisors, climb, make_target, open_outputs

# Rows wider than this are sorted by cell and summed in SIMD registers, unless they are few.
NARROW = 4
FEW_TERMS = 2048
# Tables may take this many bytes, and as many as the operands.
TABLE_ALLOWANCE = 48 << 20
# An index with its own value for each term is flattened this many entries at a time.
FLAT_TERMS = 1 << 19


class Work(NamedTuple):
    job: Scatter
    out: Array  # contiguous
    base: Array | None  # contiguous, with out's shape and dtype
    source: Array

    @property
    def encodings(self) -> passes.Encodings:
        return passes.Encodings(encoding_of(self.source.dtype), encoding_of(self.out.dtype))

    def target(self, counts: Array | None) -> Target:
        divisors = None
        if counts is not None:
            divisors = Divisors(np.maximum(counts, 1, dtype=np.float64), self.out.shape[2])
        return make_target(self.out, self.base, self.job.alpha, divisors, self.job.fold)

    def terms(self, offsets: Array, order: Array | None) -> Terms:
        (outers, rows, columns), (outer, row, column) = self.source.shape, self.source.strides
        count = rows if order is None else len(order)
        along = Axes(rows, row, None)
        layout = Layout(Axes(outers, outer, None), len(offsets) - 1, columns, column, along, count)
        return Terms(self.source, layout, offsets, order)


def sum_groups(work: Work, offsets: Array, order: Array | None) -> None:
    """Give each cell the rows order[offsets[cell]:offsets[cell + 1]]."""
    target = work.target(offsets[1:] - offsets[:-1] if work.job.is_mean else None)
    climb(work.terms(offsets, order), target, work.encodings)


def _group(index: Array, cells: int, wanted: Array | None = None) -> tuple[Array, Array | None]:
    groups = grouping.group_rows(index, encoding_of(index.dtype), cells, wanted)
    if groups is None:
        raise BadIndex
    return groups


def count_rows(index: Array, cells: int) -> Array:
    counts = grouping.count_rows(index, encoding_of(index.dtype), cells)
    if counts is None:
        raise BadIndex
    return counts


def _try_tables(work: Work, target: Target, index: Array, strides: Strides) -> int | None:
    """Return how many outputs the tables left open, or None if they cannot be used."""
    if work.job.alpha != 1 if work.job.fold else not can_scale(work.job.alpha):
        return None
    source, out = work.source, work.out
    stream = Stream(source, Strides(*source.strides), index, strides, *out.shape[1:])
    budget = TABLE_ALLOWANCE + source.nbytes + out.nbytes + source.shape[1] * index.itemsize
    left_open = table_pass.scatter_into_tables(
        stream, source.shape[1], target, work.encodings, encoding_of(index.dtype), budget
    )
    if left_open == BAD_INDEX:
        raise BadIndex
    return left_open


def scatter_rows(work: Work, index: Array) -> None:
    """Send each row to the cell that a 1-D index names."""
    _, cells, columns = work.out.shape
    if columns <= NARROW or work.source.size <= FEW_TERMS:
        target = work.target(count_rows(index, cells) if work.job.is_mean else None)
        left_open = _try_tables(work, target, index, Strides(0, index.strides[0], 0))
        if left_open:
            wanted = np.asarray(open_outputs(work.out).any(axis=(0, 2)))
            passes.resolve_open(work.terms(*_group(index, cells, wanted)), target, work.encodings)
        if left_open is not None:
            return
    sum_groups(work, *_group(index, cells))


def _column_tiles(outers: int, height: int, columns: int) -> Iterator[tuple[slice, ...]]:
    """Cut across the first and last axes. The middle one is whole in the terms and the result."""
    for outer, column in tiles_within((outers, columns), FLAT_TERMS // height):
        yield outer, slice(None), column


def _scatter_flattened(work: Work, index: Array, tile: tuple[slice, ...]) -> None:
    """Compute some columns as one 1-D scatter."""
    index, source = index[tile], work.source[tile]
    outers, cells, columns = shape = work.out[tile].shape
    if outers * columns > 1:
        require_in_range(index, cells)
        index = np.multiply(index, columns, dtype=np.int64, casting="unsafe")
        index += np.arange(outers)[:, None, None] * (cells * columns) + np.arange(columns)
    out = np.empty((1, outers * cells * columns, 1), work.out.dtype)
    base = None if work.base is None else np.ascontiguousarray(work.base[tile]).reshape(out.shape)
    scatter_rows(
        work._replace(out=out, base=base, source=source.reshape(1, -1, 1)), index.reshape(-1)
    )
    work.out[tile] = out.reshape(shape)


def scatter_elements(work: Work, index: Array) -> None:
    """Send each term to the cell that its own entry of a 3-D index names."""
    outers, rows, columns = index.shape
    if index.strides[2] == 0 and columns > NARROW and rows * columns > 16 * FEW_TERMS:
        for outer in range(outers):  # a batch of row scatters
            one = slice(outer, outer + 1)
            base = None if work.base is None else work.base[one]
            slab = work._replace(out=work.out[one], base=base, source=work.source[one])
            scatter_rows(slab, index[outer, :, 0])
        return
    left_open = _try_tables(work, work.target(None), index, Strides(*index.strides))
    if left_open != 0:
        for tile in _column_tiles(outers, rows + work.out.shape[1], columns):
            if left_open is None or open_outputs(work.out[tile]).any():
                _scatter_flattened(work, index, tile)
