"""An accumulator's work. Terms are (row, column), and each row goes to adjacent cells."""

from typing import Any

import numpy as np

from reprosum._core.summation import limbs, wide
from reprosum._core.summation.estimate import OPEN
from reprosum._jobs.dtypes import Array, DType, as_words, encoding_of
from reprosum._jobs.scatter import TermRange
from reprosum.cpu.accumulator import kernels
from reprosum.cpu.accumulator.kernels import SURVEY_BITS, Bins
from reprosum.cpu.common import schedule
from reprosum.cpu.common.axes import plan_axes
from reprosum.cpu.common.finish import TABLE_HEADER, Finisher, Tables, finish_tile
from reprosum.cpu.common.layout import Axes, Factors, Layout, Share, Terms
from reprosum.cpu.runtime import pool
from reprosum.cpu.runtime.elements import NATIVE_FLOAT64
from reprosum.cpu.scatter.indices import require_in_range
from reprosum.cpu.sums import passes
from reprosum.cpu.sums.folds import finish_folds
from reprosum.cpu.sums.ladder import Divisors, make_target
from reprosum.cpu.sums.passes import ESTIMATE, UNROUNDED, Encodings

# From this many rows, the kernels of a plain sum are the quicker.
MANY_ROWS = 32
# Rows narrower than this are added term by term.
NARROW = 8
_WIDE_ROW = 1024


def _lines(x: Array) -> Terms:
    """Describe each row of a matrix as the terms of one output."""
    (lines, length), (line, step) = x.shape, x.strides
    layout = Layout(Axes(1, 0, None), 1, lines, line, Axes(length, step, None), length)
    return Terms(x, layout, None, None)


def _stage(terms: Terms) -> int:
    encoding = encoding_of(terms.source.dtype)
    return passes.staging_for(terms, Encodings(encoding, encoding), None)[0]


def _in_parallel(kernel: Any, arguments: tuple[Any, ...], count: int, work: int) -> list[int]:
    cuts = schedule.even_cuts(0, count, min(schedule.count_tasks(work), count))
    return pool.run_all(kernel.run, [(*arguments, *cut) for cut in cuts])


def condense(x: Array) -> Array:
    """Return two rows with the same sums, if the estimates of those are exact; else x."""
    if len(x) < MANY_ROWS:
        return x
    sums = np.empty(x.shape[1], ESTIMATE)
    passes.estimate_sums(_lines(x.T), make_target(sums), Encodings(encoding_of(x.dtype), UNROUNDED))
    parts = sums.view(np.float64).reshape(-1, 3).T
    return x if as_words(parts[2]).any() or not np.isfinite(parts).all() else parts[:2]


def survey_terms(x: Array | None, index: Array | None, slots: int) -> TermRange:
    """Raises BadIndex."""
    if index is not None:
        require_in_range(index, slots)
    if x is None:
        return TermRange(0, 1, False, None)
    terms, mask = plan_axes(x.shape, x.strides, (0, 1), True).terms(x), (1 << SURVEY_BITS) - 1
    found = _in_parallel(kernels.survey[()], (terms, _stage(terms)), x.size, x.size // 2)
    top, bottom = max([n & mask for n in found]), min([n >> SURVEY_BITS & mask for n in found])
    return TermRange(top, bottom, max(found) >> 2 * SURVEY_BITS != 0, None)


def _add(bins: Bins, x: Array, index: Array | None) -> None:
    kernel, terms = (
        (kernels.add_columns, _lines(x.T)) if x.shape[1] < NARROW else (kernels.add_rows, _lines(x))
    )
    index = None if index is None else np.require(index, np.int64, ["C", "A"])
    work = x.size * 2 if x.shape[1] >= 2 * _WIDE_ROW else 0  # threads must not share cache lines
    _in_parallel(kernel[()], (terms, _stage(terms), index, bins), x.shape[1], work)


def add_terms(
    words: Array, first: int, flags: Array | None, x: Array, index: Array | None, hubs: None
) -> None:
    """The window of words holds every bit, and there are flags if a term is not finite."""
    (rows, columns), side_by_side = x.shape, _WIDE_ROW // x.shape[1]
    if index is None and side_by_side > 1 and rows >= MANY_ROWS * side_by_side:
        whole, shape = rows - rows % side_by_side, (len(words) + 1, side_by_side, columns)
        wide_words, cells = np.zeros(shape, np.int64), side_by_side * columns
        bins = Bins(wide_words, wide_words[-1], first, len(words), cells, 0)
        _add(bins, x[:whole].reshape(-1, cells), None)
        words += wide_words[:-1].sum(1)
        if flags is not None:
            flags |= np.bitwise_or.reduce(wide_words[-1])
        x = x[whole:]
    _add(Bins(words, flags, first, *words.shape, 0), x, index)  # type: ignore[call-arg]


def add_while_exact(sums: Array, x: Array) -> Array | None:
    """Add a contiguous vector to float64 sums. Return where that would round, and was not done."""
    refused, kernel = np.zeros(len(x), np.bool_), kernels.add_while_exact[encoding_of(x.dtype)]
    if any(_in_parallel(kernel, (sums, x, refused), len(x), len(x) // 2)):
        return refused.nonzero()[0]
    return None


def merge_words(target: Array, source: Array, are_flags: bool) -> None:
    (np.bitwise_or if are_flags else np.add)(target, source, out=target)


def carry_bins(words: Array) -> bool:
    """Carry into a last bin that starts as zeros, and say whether it was needed."""
    for number in range(len(words) - 1):
        words[number], passed = limbs.carry(words[number])
        words[number + 1] += passed
    return bool(words[-1].any())


def round_bins(
    words: Array, first: int, flags: Array | None, divisors: Array, dtype: DType
) -> Array:
    """There is one divisor, or one a cell."""
    out, result = np.empty(words.shape[1], dtype), encoding_of(dtype)
    counts = Divisors(divisors.astype(np.float64), out.size if divisors.size == 1 else 1)
    bins = Bins(words, flags, first, len(words), out.size, 0)
    arguments = bins, make_target(out, divisors=counts), finish_tile[result].address
    _in_parallel(kernels.round_bins[result], arguments, out.size, 4 * words.size)
    return out


def _states(x: Array, factor: Array | None, fold: int, words: int) -> Array:
    """Return, for each half of the rows, the state of each column: K-fold, or else wide."""
    terms, states = _lines(x.T), np.empty((2, TABLE_HEADER + x.shape[1] * words), np.int64)
    other = None if factor is None else encoding_of(factor.dtype)
    encodings = Encodings(encoding_of(x.dtype), NATIVE_FLOAT64, other)
    factors = None if factor is None else Factors(factor, _lines(factor.T).layout, 0)
    target = make_target(np.full(x.shape[1], OPEN), fold=fold)
    kernel, staging = passes.staged_kernel(terms, target, encodings, factors)
    starts = states if fold else states[:, TABLE_HEADER:]
    shares = [Share(0, x.shape[1], piece, 2, starts[piece]) for piece in range(2)]
    pool.run_all(kernel.run, [(terms, target, *staging, share) for share in shares])
    return states[:, TABLE_HEADER:].reshape(2, -1, words)


def exact_dot(x: Array, y: Array) -> tuple[int, int]:
    """Return a dot product in units of 2**wide.LOWEST, and the flags of its non-finite terms."""
    halves = _states(x[:, None], y[:, None], 0, wide.WORDS)[:, 0].tolist()
    total = sum(limb << 32 * at for half in halves for at, limb in enumerate(half[: wide.LIMBS]))
    return total, halves[0][wide.FLAGS] | halves[1][wide.FLAGS]


def merge_folds(states: Array, others: Array) -> None:
    bins = Bins(states, None, 0, 0, len(states), states.shape[1] // 2)
    kernels.merge_folds[()].run((bins, others))


def add_folds(
    states: Array, x: Array, index: Array | None, hubs: None, factor: Array | None = None
) -> None:
    fold = states.shape[1] // 2
    if index is None and (len(x) >= MANY_ROWS or factor is not None):
        for half in _states(x, factor, fold, states.shape[1]):
            merge_folds(states, half)
    else:
        _add(Bins(states, None, 0, 0, len(states), fold), x, index)


def round_folds(states: Array, dtype: DType) -> Array:
    out, words = np.empty(len(states), dtype), states.shape[1]
    tables = Tables(states.ctypes.data - 8 * TABLE_HEADER, 0, 1, 0, out.size)
    arguments = tables, make_target(out, fold=words // 2), Finisher(0, words, False), 0, out.size
    finish_folds[encoding_of(dtype)].run(arguments)
    return out
