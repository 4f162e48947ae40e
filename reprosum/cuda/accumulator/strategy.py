"""An accumulator's work. Terms are (row, column), and each row goes to adjacent cells."""

import numpy as np

from reprosum._core.summation import limbs
from reprosum._jobs.dtypes import Array, DType
from reprosum._jobs.scatter import TermRange
from reprosum.cuda.accumulator import kernels
from reprosum.cuda.common import walks
from reprosum.cuda.common.arrays import DeviceArray, empty, zeros
from reprosum.cuda.scatter import indices, table_adds, table_pass, table_rounding
from reprosum.cuda.scatter.table_adds import HUB_SLOTS, Alpha, Bins
from reprosum.cuda.scatter.table_pass import Table

_ONE = Alpha(1.0, 0.0, False)


def condense(x: DeviceArray) -> DeviceArray:
    return x


def survey_terms(x: DeviceArray | None, index: DeviceArray | None, slots: int) -> TermRange:
    """Raises BadIndex."""
    if index is None:
        if x is None:
            return TermRange(0, 1, False, None)
        index = zeros(x, (1,), np.int64)
    return indices.survey(index, slots, x, None)


def _table(
    x: DeviceArray, index: DeviceArray | None, hubs: Array | None, planes: int, cells: int
) -> Table:
    """Without an index, the one slot is a hub."""
    if index is None:
        index = zeros(x, (1,), np.int64)
        hubs = np.array([0] + [-1] * (HUB_SLOTS - 1)) if len(x) >= indices.HUBS_FROM else None
    entries = index[None, :, None, None].broadcast_to((1, *x.shape, 1))
    on_device = None if hubs is None else DeviceArray.from_host(x.gpu, hubs)
    return Table(entries, planes, slice(0, cells // x.shape[1]), on_device)


def _bins(words: DeviceArray, first: int, flags: DeviceArray | None) -> Bins:
    offset = 0 if flags is None else flags.address - words.address
    grid = table_pass.exact_bins(len(words), first * limbs.WIDTH, limbs.WIDTH)
    return grid._replace(plane=words.strides[0], flags=offset)


def add_terms(
    words: DeviceArray,
    first: int,
    flags: DeviceArray | None,
    x: DeviceArray,
    index: DeviceArray | None,
    hubs: Array | None,
) -> None:
    """The window of words holds every bit, and there are flags if a term is not finite."""
    sums = _table(x, index, hubs, 0, words.shape[1])
    if sums.hubs is None:  # no spare cells are needed, so the terms go straight in
        sums.words = words.reshape(len(words), *sums.words.shape[1:])
    else:
        sums.words = zeros(x, (len(words), *sums.words.shape[1:]), np.int64)
    planes = sums.words.reshape(len(words), -1)
    stream = sums.stream(x[None, :, :, None])
    x.gpu.sweep(table_adds.add_terms, x.size, stream, _bins(planes, first, flags), _ONE)
    if sums.hubs is not None:
        sums.merge_spares(len(words))
        merge_words(words, planes[:, : words.shape[1]], False)


def merge_words(target: DeviceArray, source: DeviceArray, are_flags: bool) -> None:
    target.gpu.sweep(kernels.merge_words, target.size, *walks.walk(target, source), are_flags)


def carry_bins(words: DeviceArray) -> bool:
    """Carry into a last bin that starts as zeros, and say whether it was needed."""
    uses_last = zeros(words, (), np.int64)
    words.gpu.sweep(
        kernels.carry_bins, words.shape[1], words.address, *words.shape, uses_last.address
    )
    return bool(uses_last.to_host())


def round_bins(
    words: DeviceArray, first: int, flags: DeviceArray | None, divisors: Array, dtype: DType
) -> DeviceArray:
    """There is one divisor, or one a cell."""
    out = empty(words, words.shape[1:], dtype)
    counts = DeviceArray.from_host(out.gpu, divisors).broadcast_to(out.shape)
    described = table_rounding.Cells._make(
        (*walks.walk(words[0], out, None, counts, None), 0, True)
    )
    out.gpu.launch(
        table_rounding.round_cells, out.size, described, _bins(words, first, flags), _ONE, True
    )
    return out


def merge_folds(states: DeviceArray, others: DeviceArray) -> None:
    bins = Bins(0, states.shape[1] // 2, 0, 0, 0, 0, 0, False)
    states.gpu.launch(
        kernels.merge_folds, len(states), states.address, len(states), others.address, bins
    )


def add_folds(
    states: DeviceArray, x: DeviceArray, index: DeviceArray | None, hubs: Array | None
) -> None:
    bins, planes = table_pass.fold_bins(states.shape[1] // 2, len(x))
    sums = _table(x, index, hubs, planes, len(states))
    bins = sums.located(bins)
    sums.add_folds(x[None, :, :, None], bins, 1.0)
    arguments = states.address, len(states), sums.words.address, bins
    x.gpu.launch(kernels.merge_folds, len(states), *arguments)


def round_folds(states: DeviceArray, dtype: DType) -> DeviceArray:
    out = empty(states, (len(states),), dtype)
    arguments = walks.walk(out)[1], states.address, out.size, states.shape[1] // 2
    out.gpu.launch(kernels.round_states, out.size, *arguments)
    return out
