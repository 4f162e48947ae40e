"""Fills and rounds the tables of a scatter. Every array is (outer, row or cell, column, part)."""

import math
from typing import NamedTuple

import numpy as np

from reprosum._core.formats import is_finite
from reprosum._core.summation import limbs
from reprosum._core.summation.estimate import can_scale
from reprosum._core.summation.fold import MAX_DEPOSITS
from reprosum._jobs.dtypes import is_integral
from reprosum._jobs.scatter import Scatter, TermRange
from reprosum._jobs.tiling import power_of_two_within, tiles_that_fit
from reprosum.cuda.common import walks
from reprosum.cuda.common.arrays import DeviceArray, zeros
from reprosum.cuda.common.layout import Shape
from reprosum.cuda.runtime import elements
from reprosum.cuda.runtime.teams import WARP
from reprosum.cuda.scatter import table_adds, table_rounding
from reprosum.cuda.scatter.table_adds import HUB_SLOTS, RECIPROCAL_BITS, Alpha, Bins, Stream

# A table may take this many bytes, and as many as the terms and twice the result.
TABLE_ALLOWANCE = 256 << 20
# A hub's terms are spread over about this many words of each plane.
HUB_WORDS = 1024


class Work(NamedTuple):
    job: Scatter
    out: DeviceArray
    base: DeviceArray | None
    source: DeviceArray | None  # None for ones
    indices: DeviceArray  # of the terms' shape
    keys: DeviceArray | None  # if the index holds slots, their cells; out and base then have one
    key_stride: int


class Table:
    """Planes of zeros for some cells, which are followed by the hubs' spare ones."""

    def __init__(
        self, index: DeviceArray, planes: int, band: slice, hubs: DeviceArray | None
    ) -> None:
        outers, _, columns, parts = index.shape
        self.index, self.first, self.cells = index, band.start, band.stop - band.start
        self.copies = power_of_two_within(HUB_WORDS // (outers * columns * parts), HUB_WORDS)
        self.hubs = hubs if self.copies > 1 else None
        spares = 0 if self.hubs is None else HUB_SLOTS * self.copies
        self.words = zeros(index, (planes, outers, self.cells + spares, columns, parts), np.int64)

    @property
    def own(self) -> DeviceArray:
        """The first plane, without the spare cells."""
        return self.words[0, :, : self.cells]

    def stream(self, source: DeviceArray | None) -> Stream:
        tops = self.words[0, :, :1].broadcast_to(self.index.shape)
        shape, index, terms, words = walks.walk(self.index, source, tops)
        hubs, stride = 0 if self.hubs is None else self.hubs.address, self.words.strides[2]
        column_bits = (stride // 8).bit_length() - 1
        return Stream(
            shape,
            terms,
            index,
            words,
            stride,
            self.first,
            self.cells,
            hubs,
            self.copies,
            column_bits,
        )

    def merge_spares(self, planes: int) -> None:
        if self.hubs is None:
            return
        _, outers, height, _, _ = self.words.shape
        words = self.words[:planes].reshape(planes * outers, height, -1)
        spares = words[:, self.cells :].reshape(len(words), HUB_SLOTS, self.copies, -1)
        views = [
            walks.unjoined(x.transpose([3, 2, 1, 0]))
            for x in (spares, words[:, :1, None].broadcast_to(spares.shape))
        ]
        shape = Shape(spares.size, *spares.shape[:0:-1])
        arguments = shape, *views, self.hubs.address, words.strides[1], self.first
        self.index.gpu.sweep(table_adds.merge_spares, spares.size, *arguments)

    def located(self, bins: Bins) -> Bins:
        """Turn offsets that are counted in planes into bytes."""
        plane = self.words.strides[0]
        return bins._replace(plane=plane, flags=bins.flags * plane, ranks=bins.ranks * plane)

    def add_folds(self, source: DeviceArray, bins: Bins, alpha: float) -> None:
        for has_ranks in False, True:
            source.gpu.sweep(
                table_adds.add_folds, source.size, self.stream(source), bins, alpha, has_ranks
            )
        self.merge_spares(bins.number << bins.halved)

    def add_integers(self, source: DeviceArray | None, result: int) -> None:
        self.index.gpu.sweep(table_adds.add_integers, self.index.size, self.stream(source), result)
        self.merge_spares(1)


def exact_bins(number: int, lowest: int, width: int) -> Bins:
    return Bins(0, number, lowest, width, -(-(1 << RECIPROCAL_BITS) // width), 0, 0, False)


def fold_bins(fold: int, rows: int) -> tuple[Bins, int]:
    """Return the bins, with offsets counted in planes, and the number of planes."""
    is_long = rows > MAX_DEPOSITS
    planes = fold << is_long
    return Bins(0, fold, 0, 0, 0, planes, planes + 1, is_long), planes + 2


def _fit_bins(source: DeviceArray, found: TermRange) -> Bins:
    """Return bins that hold every bit, the first as high as can be: most terms need no other."""
    code = walks.code_of(source.dtype)
    precision, rows = elements.precision_of(code), source.shape[1] * elements.count_parts(code)
    width, lowest, highest = 63 - rows.bit_length(), 0, precision
    if not elements.is_integer(code) and found.bottom <= found.top:
        lowest, highest = limbs.bit_range(found.top, found.bottom, precision)
    number = -(-(highest - lowest) // width)
    return exact_bins(number, max(highest - number * width, limbs.LOWEST_BIT), width)


def _plan(work: Work, found: TermRange) -> tuple[Bins, int]:
    """Do as fold_bins() for any work."""
    if work.source is None or is_integral(work.out.dtype):
        return Bins(0, 1, 0, 0, 0, 0, 0, False), 1
    if work.job.fold:
        return fold_bins(work.job.fold, work.source.shape[1])
    bins = _fit_bins(work.source, found)
    if found.has_specials or not (
        is_finite(work.job.alpha.real) and is_finite(work.job.alpha.imag)
    ):
        return bins._replace(flags=bins.number), bins.number + 1
    return bins, bins.number


def _count(index: DeviceArray, band: slice, hubs: DeviceArray | None) -> DeviceArray:
    """Return how many terms each cell has, once for all the columns that share an index."""
    key = [slice(None if stride or axis == 1 else 1) for axis, stride in enumerate(index.strides)]
    counts = Table(index[tuple(key)], 1, band, hubs)
    counts.add_integers(None, elements.SIGNED + 3)
    return counts.own


def _fill_tile(
    work: Work, band: slice, bins: Bins, planes: int, found: TermRange, hubs: DeviceArray | None
) -> None:
    gpu, out, terms = work.out.gpu, work.out, work.indices.size
    sums, counts = Table(work.indices, planes, band, hubs), None
    if work.job.is_mean or (found.is_fragile and not work.job.fold):
        counts = _count(work.indices, band, hubs).broadcast_to(out.shape)
    bins = sums.located(bins)
    described = walks.walk(sums.own, out, work.base, counts, work.keys)
    results = table_rounding.Cells(*described, work.key_stride, work.job.is_mean)  # type: ignore[call-arg]
    if is_integral(out.dtype):
        result, factor = walks.code_of(out.dtype), int(work.job.alpha.real)
        factor = factor != 0 if result == elements.BOOL else (factor + 2**63) % 2**64 - 2**63
        sums.add_integers(work.source, result)
        gpu.launch(table_rounding.wrap_cells, out.size, results, factor)
    elif work.source is not None and work.job.fold:
        sums.add_folds(work.source, bins, work.job.alpha.real)
        gpu.launch(table_rounding.round_folds, out.size, results, bins)
    else:
        alpha = Alpha(work.job.alpha.real, work.job.alpha.imag, isinstance(work.job.alpha, complex))
        gpu.sweep(table_adds.add_terms, terms, sums.stream(work.source), bins, alpha)
        sums.merge_spares(bins.number)
        gpu.launch(
            table_rounding.round_cells, out.size, results, bins, alpha, can_scale(work.job.alpha)
        )


def fill(work: Work, found: TermRange) -> None:
    """Write work.out, in tiles if its table would be too large."""
    (bins, planes), (*shape, parts) = _plan(work, found), work.out.shape
    budget = TABLE_ALLOWANCE + (work.indices.size + 2 * work.out.size) * work.out.itemsize
    hubs = None if found.hubs is None else DeviceArray.from_host(work.out.gpu, found.hubs)
    for tile in tiles_that_fit(
        shape,
        lambda *sizes: 8 * planes * parts * math.prod(sizes) <= budget,
        # Cutting the cells is the last resort, since each tile of them reads the whole index.
        lambda outers, cells, columns: (
            0 if outers > 1 else 2 if columns > WARP or cells == 1 else 1
        ),
    ):
        whole = tile[0], slice(None), tile[2]
        part = work._replace(
            out=work.out[tile],
            base=None if work.base is None else work.base[tile],
            source=None if work.source is None else work.source[whole],
            indices=work.indices[whole],
            keys=None if work.keys is None else work.keys[tile],
        )
        _fill_tile(part, tile[1], bins, planes, found, hubs)
