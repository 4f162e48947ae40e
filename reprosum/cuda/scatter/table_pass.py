"""Scatters by atomics: sizes the tables, and fills and rounds each."""

import math

from reprosum._jobs.dtypes import is_integral, places_of
from reprosum._jobs.tiling import tiles_that_fit
from reprosum.cuda.common import walks
from reprosum.cuda.common.arrays import DeviceArray
from reprosum.cuda.common.layout import NOTHING
from reprosum.cuda.runtime import elements
from reprosum.cuda.runtime.teams import WARP
from reprosum.cuda.scatter import table_rounding
from reprosum.cuda.scatter.cells import Work
from reprosum.cuda.scatter.faults import Check
from reprosum.cuda.scatter.quick_adds import MAX_WIDTH
from reprosum.cuda.scatter.sampling import NOTES
from reprosum.cuda.scatter.table import Table, copies_for, exact_bins, fold_bins, plane_bytes
from reprosum.cuda.scatter.table_adds import Bins

# A table may take this many bytes, and as many as the terms and twice the result.
TABLE_ALLOWANCE = 256 << 20
# A link has 32 bits. More terms than this get bins for the whole range of their dtype.
MAX_LINKED = (1 << 32) - 1
# One thread walks a list, so outputs that have many terms get more bins, and so fewer strays.
TERMS_A_BIN, MAX_BINS = 32, 8


def _bins_for(source: DeviceArray, outputs: int) -> tuple[Bins, int]:
    (lowest, highest), code = places_of(source.dtype), walks.code_of(source.dtype)
    width = min(63 - (source.shape[1] * elements.count_parts(code)).bit_length(), MAX_WIDTH)
    whole = -(-(highest - lowest) // width)
    if is_integral(source.dtype) or source.size > MAX_LINKED:
        return exact_bins(whole, lowest, width, 1, whole), whole + 1
    number = min(source.size // (outputs * TERMS_A_BIN), whole, MAX_BINS)
    number = max(number, 3 if code == elements.FLOAT64 else 2)
    return exact_bins(number, 0, width, 1, number, number + 1), number + 2


def _choose_bins(work: Work) -> tuple[Bins, int]:
    """Return the bins, with offsets counted in planes, and the number of planes."""
    if work.source is None or is_integral(work.out.dtype):
        return Bins(1), 1
    if work.job.fold:
        return fold_bins(work.job.fold, work.source.shape[1])
    return _bins_for(work.source, work.out.size)


def _fill_tile(work: Work, band: slice, cells: int, bins: Bins, planes: int) -> None:
    """Write the outputs of a band of the cells."""
    job, out, _, source, index, keys, _, guard = work
    gpu, copies = out.gpu, copies_for(index.shape)
    size = planes * plane_bytes(index.shape, band.stop - band.start, copies)
    _owner, words = guard.cleared(size + 8 * NOTES)
    # Only a stray's link is ever touched.
    _other, links = gpu.scratch(4 * index.size) if bins.heads else (None, 0)
    memory = words, words + size, links
    sums = Table(index, source, band, Check(guard.report, cells), copies, memory)
    bins, (outputs, (own,)) = sums.located(bins), work.describe(sums.own)
    if source is None or is_integral(out.dtype):
        sums.find_hubs()
        sums.add_integers(walks.code_of(out.dtype))
        gpu.launch(table_rounding.wrap_cells, out.size, outputs, own, work.wrapping_alpha())
    elif job.fold:
        sums.find_hubs()
        sums.add_folds(bins, job.alpha.real)
        gpu.launch(table_rounding.round_folds, out.size, outputs, own, bins)
    else:  # a slot that has a key has terms
        sums.sample(bins, outputs.shape, outputs.base if keys is None else NOTHING, outputs.mean)
        given = outputs, own, NOTHING, bins, sums.add_exactly(bins), job.alpha.real
        gpu.launch(table_rounding.round_cells, out.size, *given)


def fill(work: Work) -> None:
    """Write work.out, in tiles if its table would be too large."""
    (bins, planes), (*shape, parts) = _choose_bins(work), work.out.shape
    budget = TABLE_ALLOWANCE + (work.indices.size + 2 * work.out.size) * work.out.itemsize
    if 8 * planes * work.out.size <= budget:
        _fill_tile(work, slice(0, shape[1]), shape[1], bins, planes)
        return
    work.guard.survey()  # or a tile could be written before a later one met a bad index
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
        _fill_tile(part, tile[1], shape[1], bins, planes)
