"""A scatter's table, and the launches that fill it."""

import numpy as np

from reprosum._core.summation.fold import MAX_DEPOSITS
from reprosum._jobs.scatter import without_repeats
from reprosum._jobs.tiling import power_of_two_within
from reprosum.cuda.common import walks
from reprosum.cuda.common.arrays import DeviceArray, empty, zeros
from reprosum.cuda.common.layout import NOTHING, Shape
from reprosum.cuda.runtime.jit import THREADS
from reprosum.cuda.scatter import quick_adds, sampling, table_adds
from reprosum.cuda.scatter.faults import Check
from reprosum.cuda.scatter.sampling import HUB_SLOTS, NOTES, SAMPLERS, Wanted
from reprosum.cuda.scatter.table_adds import RECIPROCAL_BITS, Bins, Stream
from reprosum.cuda.scatter.table_rounding import Strays

# Fewer rows than this cannot queue at a hub for longer than it takes to merge its spares.
HUBS_FROM = 1 << 15
# A hub's terms are spread over about this many words of each plane.
HUB_WORDS = 256
# Spares must be cleared, so a small scatter has fewer.
ROWS_A_SPARE = 2048
# Fewer terms than this do not repay the compiling of a kernel for their dtypes.
QUICK_FROM = 1 << 14


def exact_bins(number: int, lowest: int, width: int) -> Bins:
    return Bins(number, 0, lowest, width, -(-(1 << RECIPROCAL_BITS) // width))


def fold_bins(fold: int, rows: int) -> tuple[Bins, int]:
    """Return the bins, with offsets counted in planes, and the number of planes."""
    is_long = rows > MAX_DEPOSITS
    planes = fold << is_long
    return Bins(fold, flags=planes, ranks=planes + 1, halved=is_long), planes + 2


def copies_for(shape: tuple[int, ...]) -> int:
    """Return how many spare cells a hub would have, for terms of this shape."""
    outers, rows, columns, parts = shape
    most = max(rows // ROWS_A_SPARE, HUB_WORDS // 4)
    copies = power_of_two_within(HUB_WORDS // (outers * columns * parts), most)
    return copies if copies > 1 and rows >= HUBS_FROM else 0


def take_sample(
    index: DeviceArray,
    notes: DeviceArray,
    wanted: Wanted,
    source: DeviceArray | None = None,
    base: DeviceArray | None = None,
) -> None:
    described = Shape(0, 0, 0, 0), NOTHING
    if base is not None:
        base = without_repeats(base)
        described = walks.describe(walks.join([base], reorder=True), [base])
    threads = min(-(-described[0].size // THREADS) * THREADS, index.gpu.capacity)
    arguments = *walks.walk(index, source), *described, wanted._replace(base_threads=threads)
    index.gpu.launch(sampling.sample, SAMPLERS + threads, *arguments, notes.address)


class Table:
    """Planes of zeros for some cells, which are followed by the hubs' spare ones.

    The index has the terms' shape: (outer, row, column, part).
    """

    def __init__(
        self, index: DeviceArray, planes: int, band: slice, check: Check, copies: int
    ) -> None:
        outers, _, columns, parts = index.shape
        self.index, self.check, self.copies = index, check, copies
        self.first, self.cells = band.start, band.stop - band.start
        height = self.cells + HUB_SLOTS * copies
        self.words = zeros(index, (planes, outers, height, columns, parts), np.int64)
        self.notes: DeviceArray | None = None
        self.links: DeviceArray | None = None

    @property
    def own(self) -> DeviceArray:
        """The first plane, without the spare cells."""
        return self.words[0, :, : self.cells]

    def sample(
        self,
        bins: Bins,
        source: DeviceArray | None = None,
        base: DeviceArray | None = None,
        counts: bool = False,
    ) -> None:
        """Place the bins, if they have lists, and find the hubs, if there are spares for them."""
        if self.copies or source is not None:
            self.notes = zeros(self.index, (NOTES,), np.int64)
            wanted = Wanted(
                bins.number if bins.heads else 0, bins.width, self.copies > 0, counts, 0
            )
            take_sample(self.index, self.notes, wanted, source, base)

    def stream(self, source: DeviceArray | None) -> Stream:
        tops = self.words[0, :, :1].broadcast_to(self.index.shape)
        shape, index, terms, words = walks.walk(self.index, source, tops)
        notes, links = (0 if x is None else x.address for x in (self.notes, self.links))
        stride = self.words.strides[2]
        cells, hubs = (stride, self.first, self.cells), (self.copies, stride.bit_length() - 4)
        return Stream(shape, terms, index, words, self.check, *cells, notes, *hubs, links)

    def merge_spares(self, planes: int) -> None:
        if self.notes is None or not self.copies:
            return
        _, outers, height, _, _ = self.words.shape
        words = self.words[:planes].reshape(planes * outers, height, -1)
        spares = words[:, self.cells :].reshape(len(words), HUB_SLOTS, self.copies, -1)
        views = [
            walks.unjoined(x.transpose([3, 2, 1, 0]))
            for x in (spares, words[:, :1, None].broadcast_to(spares.shape))
        ]
        shape = Shape(spares.size, *spares.shape[:0:-1])
        arguments = shape, *views, self.notes.address, words.strides[1], self.first
        self.index.gpu.sweep(table_adds.merge_spares, spares.size, *arguments)

    def located(self, bins: Bins) -> Bins:
        """Turn offsets that are counted in planes into bytes."""
        plane = self.words.strides[0]
        flags, heads, ranks = bins.flags * plane, bins.heads * plane, bins.ranks * plane
        return bins._replace(plane=plane, flags=flags, heads=heads, ranks=ranks)

    def add_exactly(self, source: DeviceArray, bins: Bins) -> Strays:
        """Add the terms, and return where the strays are. The plane of flags follows the bins'."""
        if bins.heads:  # only a stray's link is ever touched
            self.links = empty(source, (source.size,), np.uint32)
        gpu, stream = source.gpu, self.stream(source)
        if bins.heads and source.size >= QUICK_FROM and quick_adds.suits(stream, bins):
            quick = quick_adds.arguments(stream, bins)
            threads = source.size - (quick_adds.RUN - 1) * quick.step
            gpu.launch(quick_adds.kernel_for(stream), threads, stream, bins, quick)
        else:
            gpu.sweep(table_adds.add_terms, source.size, stream, bins)
        self.merge_spares(bins.number + 1)
        return Strays(stream.shape, stream.source, stream.links, stream.notes, source.shape[1])

    def add_folds(self, source: DeviceArray, bins: Bins, alpha: float) -> None:
        for has_ranks in False, True:
            source.gpu.sweep(
                table_adds.add_folds, source.size, self.stream(source), bins, alpha, has_ranks
            )
        self.merge_spares(bins.number << bins.halved)

    def add_integers(self, source: DeviceArray | None, result: int) -> None:
        self.index.gpu.sweep(table_adds.add_integers, self.index.size, self.stream(source), result)
        self.merge_spares(1)
