"""Scatters of real terms, as (outer, row, lane), into a new array of (outer, cell, lane)."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from reprosum._core.estimate import can_scale
from reprosum._engine.dtypes import Array, encoding_of
from reprosum._engine.host.indices import require_in_range
from reprosum._engine.host.ladder import Divisors, climb, make_target, open_outputs
from reprosum._engine.scatters import BadIndex
from reprosum._engine.tiling import tiles_within
from reprosum.cpu import grouping, passes, table_pass
from reprosum.cpu.layout import Axes, Layout, Target, Terms
from reprosum.cpu.stream import BAD_INDEX, Stream, Strides

# Rows wider than this are sorted by cell and summed in SIMD registers, unless they are few.
NARROW = 4
FEW_TERMS = 2048
# Tables may take this many bytes, and as many as the operands.
TABLE_ALLOWANCE = 48 << 20
# An index with its own value for each term is flattened this many entries at a time.
FLAT_BLOCK = 1 << 19


class Work(NamedTuple):
    out: Array  # contiguous
    base: Array | None  # contiguous, with out's shape and dtype
    source: Array
    alpha: complex
    mean: bool
    fold: int

    @property
    def encodings(self) -> passes.Encodings:
        return passes.Encodings(encoding_of(self.source.dtype), encoding_of(self.out.dtype))

    def target(self, counts: Array | None) -> Target:
        divisors = None
        if counts is not None:
            divisors = Divisors(np.maximum(counts, 1, dtype=np.float64), self.out.shape[2])
        return make_target(self.out, self.base, self.alpha, divisors, self.fold)

    def terms(self, offsets: Array, order: Array | None) -> Terms:
        (outers, rows, lanes), (outer, row, lane) = self.source.shape, self.source.strides
        count = rows if order is None else len(order)
        along = Axes(rows, row, None)
        layout = Layout(Axes(outers, outer, None), len(offsets) - 1, lanes, lane, along, count)
        return Terms(self.source, layout, offsets, order)


def sum_groups(work: Work, offsets: Array, order: Array | None) -> None:
    """Give each cell the rows order[offsets[cell]:offsets[cell + 1]]."""
    target = work.target(offsets[1:] - offsets[:-1] if work.mean else None)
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
    if work.alpha != 1 if work.fold else not can_scale(work.alpha):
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
    _, cells, lanes = work.out.shape
    if lanes <= NARROW or work.source.size <= FEW_TERMS:
        target = work.target(count_rows(index, cells) if work.mean else None)
        left_open = _try_tables(work, target, index, Strides(0, index.strides[0], 0))
        if left_open:
            wanted = np.asarray(open_outputs(work.out).any(axis=(0, 2)))
            passes.resolve_open(work.terms(*_group(index, cells, wanted)), target, work.encodings)
        if left_open is not None:
            return
    sum_groups(work, *_group(index, cells))


def _blocks(outers: int, height: int, lanes: int) -> Iterator[tuple[slice, ...]]:
    """Cut across the first and last axes. The middle one is whole in the terms and the result."""
    for outer, lane in tiles_within((outers, lanes), FLAT_BLOCK // height):
        yield outer, slice(None), lane


def _scatter_block(work: Work, index: Array, block: tuple[slice, ...]) -> None:
    """Compute some columns as one 1-D scatter."""
    index, source = index[block], work.source[block]
    outers, cells, lanes = shape = work.out[block].shape
    if outers * lanes > 1:
        require_in_range(index, cells)
        index = np.multiply(index, lanes, dtype=np.int64, casting="unsafe")
        index += np.arange(outers)[:, None, None] * (cells * lanes) + np.arange(lanes)
    out = np.empty((1, outers * cells * lanes, 1), work.out.dtype)
    base = None if work.base is None else np.ascontiguousarray(work.base[block]).reshape(out.shape)
    scatter_rows(
        work._replace(out=out, base=base, source=source.reshape(1, -1, 1)), index.reshape(-1)
    )
    work.out[block] = out.reshape(shape)


def scatter_elements(work: Work, index: Array) -> None:
    """Send each term to the cell that its own entry of a 3-D index names."""
    outers, rows, lanes = index.shape
    if index.strides[2] == 0 and lanes > NARROW and rows * lanes > 16 * FEW_TERMS:
        for outer in range(outers):  # a batch of row scatters
            one = slice(outer, outer + 1)
            base = None if work.base is None else work.base[one]
            slab = work._replace(out=work.out[one], base=base, source=work.source[one])
            scatter_rows(slab, index[outer, :, 0])
        return
    left_open = _try_tables(work, work.target(None), index, Strides(*index.strides))
    if left_open != 0:
        for block in _blocks(outers, rows + work.out.shape[1], lanes):
            if left_open is None or open_outputs(work.out[block]).any():
                _scatter_block(work, index, block)
