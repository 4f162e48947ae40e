"""Scatters by atomics: sizes the tables, and fills and rounds each."""

import math

from reprosum._core.formats import min_exponent
from reprosum._jobs.dtypes import is_integral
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
from reprosum.cuda.scatter.table import Table, copies_for, exact_bins, fold_bins
from reprosum.cuda.scatter.table_adds import Bins

# A table may take this many bytes, and as many as the terms and twice the result.
TABLE_ALLOWANCE = 256 << 20
# A link has 32 bits. More terms than this get bins for the whole range of their dtype.
MAX_LINKED = (1 << 32) - 1
# One thread walks a list, so outputs that have many terms get more bins, and so fewer strays.
TERMS_A_BIN, MAX_BINS = 32, 8


def _bins_for(source: DeviceArray, outputs: int) -> tuple[Bins, int]:
    code = walks.code_of(source.dtype)
    precision, rows = elements.precision_of(code), source.shape[1] * elements.count_parts(code)
    width, lowest, highest = min(63 - rows.bit_length(), MAX_WIDTH), 0, precision
    if not elements.is_integer(code):
        least = min_exponent(elements.format_of(code))
        lowest, highest = least + 1 - precision, 2 - least
    whole = -(-(highest - lowest) // width)
    if elements.is_integer(code) or source.size > MAX_LINKED:
        return exact_bins(whole, lowest, width)._replace(flags=whole), whole + 1
    number = min(source.size // (outputs * TERMS_A_BIN), whole, MAX_BINS)
    number = max(number, 3 if code == elements.FLOAT64 else 2)
    return exact_bins(number, 0, width)._replace(flags=number, heads=number + 1), number + 2


def _choose_bins(work: Work) -> tuple[Bins, int]:
    """Return the bins, with offsets counted in planes, and the number of planes."""
    if work.source is None or is_integral(work.out.dtype):
        return Bins(1), 1
    if work.job.fold:
        return fold_bins(work.job.fold, work.source.shape[1])
    return _bins_for(work.source, work.out.size)


def _fill_tile(work: Work, band: slice, bins: Bins, planes: int, check: Check) -> None:
    gpu, out, source, alpha = work.out.gpu, work.out, work.source, work.job.alpha.real
    sums = Table(work.indices, planes, band, check, copies_for(work.indices.shape))
    bins, (cells, (words,)) = sums.located(bins), work.describe(sums.own)
    if source is None or is_integral(out.dtype):
        sums.sample(bins)
        sums.add_integers(source, walks.code_of(out.dtype))
        gpu.launch(table_rounding.wrap_cells, out.size, cells, words, work.wrapping_alpha())
    elif work.job.fold:
        sums.sample(bins)
        sums.add_folds(source, bins, alpha)
        gpu.launch(table_rounding.round_folds, out.size, cells, words, bins)
    else:  # a slot that has a key has terms
        sums.sample(bins, source, work.base if work.keys is None else None, work.job.is_mean)
        strays = sums.add_exactly(source, bins)
        gpu.launch(table_rounding.round_cells, out.size, cells, words, NOTHING, bins, strays, alpha)


def fill(work: Work) -> None:
    """Write work.out, in tiles if its table would be too large."""
    (bins, planes), (*shape, parts) = _choose_bins(work), work.out.shape
    budget = TABLE_ALLOWANCE + (work.indices.size + 2 * work.out.size) * work.out.itemsize
    check = work.guard.check._replace(cells=shape[1])
    if 8 * planes * work.out.size <= budget:
        _fill_tile(work, slice(0, shape[1]), bins, planes, check)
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
        _fill_tile(part, tile[1], bins, planes, check)
