"""An accumulator's work. Terms are (row, column), and each row goes to adjacent cells."""

from collections.abc import Sequence

import numpy as np

from reprosum._core.summation import limbs
from reprosum._jobs.dtypes import Array, DType, is_integral
from reprosum._jobs.scatter import BadIndex, TermRange, without_repeats
from reprosum.cuda.accumulator import kernels
from reprosum.cuda.common import walks
from reprosum.cuda.common.arrays import DeviceArray, empty, from_host, zeros
from reprosum.cuda.common.constants import constant
from reprosum.cuda.common.layout import AXES, NOTHING
from reprosum.cuda.scatter import surveys, table, table_adds, table_rounding
from reprosum.cuda.scatter.cells import Cells
from reprosum.cuda.scatter.faults import FAULT, Check, defer
from reprosum.cuda.scatter.indices import survey_index
from reprosum.cuda.scatter.sampling import HUBS, NOTES
from reprosum.cuda.scatter.surveys import REPORT_WORDS
from reprosum.cuda.scatter.table import Table
from reprosum.cuda.scatter.table_adds import Bins


def condense(x: DeviceArray) -> DeviceArray:
    """Return x: only the CPU shortens terms before it adds them."""
    return x


def _survey(x: DeviceArray, report: DeviceArray) -> None:
    x = without_repeats(x)
    x = x if len(walks.join([x], reorder=True)) <= AXES else x.copy()
    described = walks.describe(walks.join([x], reorder=True), [x])
    x.gpu.sweep(surveys.survey_terms, x.size, *described, report.address)


def _term_range(words: list[int], hubs: DeviceArray | None) -> TermRange:
    bottom = surveys.FIELDS - words[surveys.BOTTOM_GAP]
    return TermRange(words[surveys.TOP], bottom, bool(words[surveys.SPECIAL]), hubs)


def survey_terms(x: DeviceArray | None, index: DeviceArray | None, slots: int) -> TermRange:
    """Return the range of the terms and the index's hubs. Raises BadIndex."""
    like = x if index is None else index
    if like is None:
        return TermRange(0, 1, False, None)
    report = zeros(like, (REPORT_WORDS + NOTES,), np.int64)
    if x is not None:
        _survey(x, report)
    if index is not None:
        survey_index(index, Check(report.address, slots), False)
        if len(index) >= table.HUBS_FROM:
            shape, entries = walks.walk(index)
            table.find_hubs(index.gpu, shape, entries, report[REPORT_WORDS:].address)
    words = report.to_host().tolist()
    if words[FAULT]:
        raise BadIndex
    return _term_range(words, report[REPORT_WORDS:] if any(words[REPORT_WORDS + HUBS :]) else None)


def survey_each(arrays: Sequence[DeviceArray]) -> list[TermRange]:
    """Survey floats of any shapes on one device, in one wait. Integers count as zeros."""
    reports = zeros(arrays[0], (len(arrays), REPORT_WORDS), np.int64)
    for number, x in enumerate(arrays):
        if not is_integral(x.dtype):
            _survey(x, reports[number])
    return [_term_range(words, None) for words in reports.to_host().tolist()]


def _copies(x: DeviceArray, index: DeviceArray | None, hubs: DeviceArray | None) -> int:
    """Without an index, the one slot is a hub."""
    return table.copies_for((1, *x.shape, 1)) if index is None or hubs is not None else 0


def _planes(x: DeviceArray, planes: int, cells: int, copies: int) -> DeviceArray:
    size = table.plane_bytes((1, *x.shape, 1), cells // x.shape[1], copies)
    return zeros(x, (planes, size // 8), np.int64)


def _table(
    x: DeviceArray,
    index: DeviceArray | None,
    hubs: DeviceArray | None,
    planes: DeviceArray,
    cells: int,
    copies: int,
    y: DeviceArray | None = None,
) -> Table:
    """Lay a table over some planes, for an index that has been checked."""
    terms, slots, notes = x[None, :, :, None], cells // x.shape[1], hubs
    if index is None:  # the one entry lies after the notes, so the table keeps those too
        notes = zeros(x, (NOTES + 1,), np.int64)
        entries = notes[NOTES].broadcast_to(terms.shape)
    else:
        entries = index.restrided(terms.shape, (0, index.strides[0], 0, 0))
    memory = planes.address, notes.address if notes is not None and copies else 0, 0
    factor = None if y is None else y[None, :, :, None]
    sums = Table(entries, terms, slice(0, slots), Check(0, slots), copies, memory, factor)
    if index is None:
        sums.find_hubs()
    return sums


def _bins(words: DeviceArray, first: int, flags: DeviceArray | None) -> Bins:
    offset = 0 if flags is None else flags.address - words.address
    return table.exact_bins(len(words), first * limbs.WIDTH, limbs.WIDTH, words.strides[0], offset)


def add_terms(
    words: DeviceArray,
    first: int,
    flags: DeviceArray | None,
    x: DeviceArray,
    index: DeviceArray | None,
    hubs: DeviceArray | None,
    y: DeviceArray | None = None,
) -> None:
    """Add terms to the bins, each times its element of y if that is given.

    The window of words holds every bit, and there are flags if a term is not finite.
    """
    cells, copies = words.shape[1], _copies(x, index, hubs)
    # If no spare cells are needed, the terms go straight in.
    planes = _planes(x, len(words), cells, copies) if copies else words
    sums, bins = _table(x, index, hubs, planes, cells, copies, y), _bins(planes, first, flags)
    if y is None:
        x.gpu.sweep(table_adds.add_terms, x.size, sums.stream, bins)
    else:
        x.gpu.sweep(kernels.add_products, x.size, sums.stream, sums.factor, bins)
    if copies:
        sums.merge_spares(len(words))
        merge_words(words, planes[:, :cells], False)


def merge_words(target: DeviceArray, source: DeviceArray, are_flags: bool) -> None:
    target.gpu.sweep(kernels.merge_words, target.size, *walks.walk(target, source), are_flags)


def carry_bins(words: DeviceArray) -> bool:
    """Carry into a last bin that starts as zeros, and say whether it was needed.

    A graph cannot ask, so there the window has room to spare, and needing more is a fault.
    """
    gpu, report = words.gpu, zeros(words, (2,), np.int64)
    given = words.address, *words.shape, report.address + 8 * FAULT
    gpu.sweep(kernels.carry_bins, words.shape[1], *given)
    if not gpu.is_capturing():
        return bool(gpu.read_word(report.address + 8 * FAULT))
    defer(gpu, report.address, (OverflowError, "an accumulator's sum outgrew its bins"))
    return False


def round_bins(
    words: DeviceArray, first: int, flags: DeviceArray | None, divisors: Array, dtype: DType
) -> DeviceArray:
    """Round each cell's sum / divisor. There is one divisor, or one a cell."""
    out = empty(words, words.shape[1:], dtype)
    counts = constant(out, divisors) if divisors.size == 1 else from_host(out, divisors)
    shape, result, *views = walks.walk(out, words[0], counts.broadcast_to(out.shape))
    cells, bins = Cells(shape, result, NOTHING, NOTHING, 0, True, 0), _bins(words, first, flags)
    arguments = cells, *views, bins, table_rounding.NO_STRAYS, 1.0
    out.gpu.launch(table_rounding.round_cells, out.size, *arguments)
    return out


def merge_folds(states: DeviceArray, others: DeviceArray) -> None:
    bins = Bins(states.shape[1] // 2)
    states.gpu.launch(
        kernels.merge_folds, len(states), states.address, len(states), others.address, bins
    )


def add_folds(
    states: DeviceArray, x: DeviceArray, index: DeviceArray | None, hubs: DeviceArray | None
) -> None:
    (bins, count), copies = table.fold_bins(states.shape[1] // 2, len(x)), _copies(x, index, hubs)
    planes = _planes(x, count, len(states), copies)
    sums = _table(x, index, hubs, planes, len(states), copies)
    bins = sums.located(bins)
    sums.add_folds(bins, 1.0)
    arguments = states.address, len(states), planes.address, bins
    x.gpu.launch(kernels.merge_folds, len(states), *arguments)


def round_folds(states: DeviceArray, dtype: DType) -> DeviceArray:
    out = empty(states, (len(states),), dtype)
    arguments = walks.walk(out)[1], states.address, out.size, states.shape[1] // 2
    out.gpu.launch(kernels.round_states, out.size, *arguments)
    return out
