"""A scatter's table, and the launches that fill it."""

import numpy as np

from reprosum._core.summation.fold import MAX_DEPOSITS
from reprosum._jobs.tiling import power_of_two_within
from reprosum.cuda.common import walks
from reprosum.cuda.common.arrays import DeviceArray
from reprosum.cuda.common.layout import NOTHING, Shape, View
from reprosum.cuda.runtime import elements
from reprosum.cuda.runtime.gpu import Gpu
from reprosum.cuda.runtime.jit import THREADS, Address
from reprosum.cuda.scatter import quick_adds, sampling, table_adds
from reprosum.cuda.scatter.faults import Check
from reprosum.cuda.scatter.sampling import HUB_SLOTS, SAMPLERS, Wanted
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

_INT64 = np.dtype(np.int64)
_NO_SHAPE, _ONLY_HUBS = Shape(0, 0, 0, 0), Wanted(0, 0, True, False, 0)


def exact_bins(
    number: int, lowest: int, width: int, plane: int = 0, flags: int = 0, heads: int = 0
) -> Bins:
    return Bins(number, plane, lowest, width, -(-(1 << RECIPROCAL_BITS) // width), flags, heads)


def fold_bins(fold: int, rows: int) -> tuple[Bins, int]:
    """Return the bins, with offsets counted in planes, and the number of planes."""
    is_long = rows > MAX_DEPOSITS
    planes = fold << is_long
    return Bins(fold, flags=planes, ranks=planes + 1, halved=is_long), planes + 2


def copies_for(shape: tuple[int, ...]) -> int:
    """Return how many spare cells a hub would have, for terms of this shape."""
    outers, rows, columns, parts = shape
    if rows < HUBS_FROM:
        return 0
    most = max(rows // ROWS_A_SPARE, HUB_WORDS // 4)
    copies = power_of_two_within(HUB_WORDS // (outers * columns * parts), most)
    return copies if copies > 1 else 0


def find_hubs(gpu: Gpu, shape: Shape, entries: View, notes: Address) -> None:
    given = shape, entries, NOTHING, _NO_SHAPE, NOTHING, _ONLY_HUBS, notes
    gpu.launch(sampling.sample, SAMPLERS, *given)


def plane_bytes(shape: tuple[int, ...], cells: int, copies: int) -> int:
    """Return the size of a table's plane, for terms of this shape."""
    return 8 * shape[0] * (cells + HUB_SLOTS * copies) * shape[2] * shape[3]


class Table:
    """Planes of words for a band of cells, which are followed by the hubs' spare ones.

    The index, and any source and factor, are (outer, row, column, part). The table keeps the index.
    Its maker keeps the words, the notes, and a link for each term if the bins have lists.
    """

    def __init__(
        self,
        index: DeviceArray,
        source: DeviceArray | None,
        band: slice,
        check: Check,
        copies: int,
        memory: tuple[Address, Address, Address],
        factor: DeviceArray | None = None,
    ) -> None:
        (outers, _, columns, parts), (words, notes, links) = index.shape, memory
        cells, cell = band.stop - band.start, 8 * parts * columns
        outer = cell * (cells + HUB_SLOTS * copies)
        self.gpu, self.index, self.plane = index.gpu, index, outer * outers
        # The first plane, without the spare cells.
        shape, strides = (outers, cells, columns, parts), (outer, cell, 8 * parts, 8)
        self.own = DeviceArray(index.gpu, None, words, _INT64, shape, strides)
        arrays = index, source, factor, self.own.first_row(index.shape)
        walked, entries, terms, self.factor, tops = walks.walk(*arrays)
        places, hubs = (cell, band.start, cells), (copies, cell.bit_length() - 4)
        self.stream = Stream(walked, terms, entries, tops, check, *places, notes, *hubs, links)

    def find_hubs(self) -> None:
        if self.stream.copies:
            find_hubs(self.gpu, self.stream.shape, self.stream.entries, self.stream.notes)

    def sample(self, bins: Bins, outputs: Shape, base: View, counts: bool) -> None:
        """Do as find_hubs, place the bins if they have lists, and look at any base."""
        stream, placed, threads = self.stream, bins.number if bins.heads else 0, 0
        if base.address:
            threads = min(-(-outputs.size // THREADS) * THREADS, self.gpu.capacity)
        wanted = Wanted(placed, bins.width, stream.copies > 0, counts, threads)
        given = stream.shape, stream.entries, stream.source, outputs, base, wanted, stream.notes
        self.gpu.launch(sampling.sample, SAMPLERS + threads, *given)

    def merge_spares(self, planes: int) -> None:
        stream, code = self.stream, elements.SIGNED + 3
        if not stream.copies:
            return
        (outer, cell, *_), copies, start = self.own.strides, stream.copies, self.own.address
        size = cell // 8 * copies * HUB_SLOTS * planes * len(self.index)
        shape = Shape(size, cell // 8, copies, HUB_SLOTS)
        spares = View(start + stream.cells * cell, code, 8, cell, cell * copies, outer)
        given = shape, spares, View(start, code, 8, 0, 0, outer), stream.notes
        self.gpu.sweep(table_adds.merge_spares, size, *given, cell, stream.first_cell)

    def located(self, bins: Bins) -> Bins:
        """Turn offsets that are counted in planes into bytes."""
        (number, _, lowest, width, reciprocal, flags, heads, ranks, halved), size = bins, self.plane
        offsets = flags * size, heads * size, ranks * size
        return Bins(number, size, lowest, width, reciprocal, *offsets, halved)

    def add_exactly(self, bins: Bins) -> Strays:
        """Add the terms, and return where the strays are. The plane of flags follows the bins'."""
        stream, size = self.stream, self.stream.shape.size
        if bins.heads and size >= QUICK_FROM and quick_adds.suits(stream, bins):
            quick = quick_adds.arguments(stream, bins)
            threads = size - (quick_adds.RUN - 1) * quick.step
            self.gpu.launch(quick_adds.kernel_for(stream), threads, stream, bins, quick)
        else:
            self.gpu.sweep(table_adds.add_terms, size, stream, bins)
        self.merge_spares(bins.number + 1)
        return Strays(stream.shape, stream.source, stream.links, stream.notes, self.index.shape[1])

    def add_folds(self, bins: Bins, alpha: float) -> None:
        for has_ranks in False, True:
            given = self.stream, bins, alpha, has_ranks
            self.gpu.sweep(table_adds.add_folds, self.stream.shape.size, *given)
        self.merge_spares(bins.number << bins.halved)

    def add_integers(self, result: int) -> None:
        self.gpu.sweep(table_adds.add_integers, self.stream.shape.size, self.stream, result)
        self.merge_spares(1)
