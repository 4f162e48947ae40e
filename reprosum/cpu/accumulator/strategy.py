"""An accumulator's work. Terms are (row, column), and each row goes to adjacent cells."""

from typing import Any

import numpy as np

from reprosum._core.summation import limbs, wide
from reprosum._core.summation.estimate import OPEN
from reprosum._jobs.dtypes import Array, DType, as_words, encoding_of
from reprosum._jobs.scatter import TermRange
from reprosum.cpu.accumulator import kernels
from reprosum.cpu.accumulator.kernels import SURVEY_BITS, Bins
from reprosum.cpu.common.finish import (
    ESTIMATE,
    TABLE_HEADER,
    UNROUNDED,
    Finisher,
    Tables,
    finish_tile,
)
from reprosum.cpu.common.layout import (
    SHORT_POSITIONS,
    Axes,
    Codes,
    Factors,
    Layout,
    Share,
    Target,
    Terms,
    Work,
)
from reprosum.cpu.common.staging import stage
from reprosum.cpu.runtime import pool, teams
from reprosum.cpu.runtime.elements import NATIVE_FLOAT64
from reprosum.cpu.runtime.jit import kernel
from reprosum.cpu.runtime.primitives import Words, skip, stack_words
from reprosum.cpu.runtime.views import CODES, decoded
from reprosum.cpu.runtime.words import MAX_WORDS, pack
from reprosum.cpu.scatter.indices import require_in_range
from reprosum.cpu.sums import passes
from reprosum.cpu.sums.folds import finish_folds
from reprosum.cpu.sums.ladder import Divisors, make_target

# From this many rows, the kernels of an ordinary sum are the quicker.
MANY_ROWS = 32
# Rows narrower than this are added term by term.
NARROW = 8
_LONG_ROW = 1024
_SHARE_WORDS = len(Share._fields)


def _lines(x: Array) -> Terms:
    """Describe each row of a matrix as the terms of one output."""
    (lines, length), (line, step) = x.shape, x.strides
    layout = Layout(Axes(1, 0, None), 1, lines, line, Axes(length, step, None), length)
    return Terms(x, layout, None, None)


def _stage(terms: Terms) -> int:
    return stage[encoding_of(terms.source.dtype), decoded(SHORT_POSITIONS)].address


def _columns(x: Array, factor: Array | None, target: Target, result: int) -> tuple[Any, ...]:
    """Return the Work, less its room, of the sums of a matrix's columns."""
    factors = Factors(factor, _lines((x if factor is None else factor).T).layout, 0)
    codes = Codes(
        CODES[x.dtype], result, 0 if factor is None else CODES[factor.dtype], SHORT_POSITIONS
    )
    return _lines(x.T), target, factors, codes, x.shape[1]


def _everything(x: Array) -> Terms:
    """Describe a matrix as the terms of one output, in the order of its memory."""
    if x.flags.forc or 1 in x.shape:
        return _lines(x.reshape(1, -1, order="A"))
    x = x.T if abs(x.strides[0]) < abs(x.strides[1]) else x
    along = Axes(x.shape[1], x.strides[1], np.array([1, len(x), x.strides[0]], np.int64))
    return Terms(x, Layout(Axes(1, 0, None), 1, 1, 0, along, x.size), None, None)


def condense(x: Array) -> Array:
    """Return two rows with the same sums, if the estimates of those are exact; else x."""
    if len(x) < MANY_ROWS:
        return x
    sums = np.empty(x.shape[1], ESTIMATE)
    passes.estimate_sums[()].run((_columns(x, None, make_target(sums), UNROUNDED),))
    parts = sums.view(np.float64).reshape(-1, 3).T
    return x if as_words(parts[2]).any() or not np.isfinite(parts).all() else parts[:2]


def survey_terms(x: Array | None, index: Array | None, slots: int) -> TermRange:
    """Return the range of the terms' exponents. Raise BadIndex for an entry out of range."""
    if index is not None:
        require_in_range(index, slots)
    if x is None:
        return TermRange(0, 1, False, None)
    terms, mask = _everything(x), (1 << SURVEY_BITS) - 1
    tasks = [
        (terms, _stage(terms), *part) for part in teams.python_task_ranges(x.size, x.size // 2)
    ]
    found = pool.run_all(kernels.survey[()].run, tasks)
    top, bottom = max([n & mask for n in found]), min([n >> SURVEY_BITS & mask for n in found])
    return TermRange(top, bottom, max(found) >> 2 * SURVEY_BITS != 0, None)


def _add(bins: Bins, x: Array, index: Array | None) -> None:
    adder, terms = (
        (kernels.add_columns, _lines(x.T)) if x.shape[1] < NARROW else (kernels.add_rows, _lines(x))
    )
    index = None if index is None else np.require(index, np.int64, ["C", "A"])
    work = x.size * 2 if x.shape[1] >= 2 * _LONG_ROW else 0  # threads must not share cache lines
    teams.run_over(adder[()], (terms, _stage(terms), index, bins), x.shape[1], work)


def add_terms(
    words: Array, first: int, flags: Array | None, x: Array, index: Array | None, hubs: None
) -> None:
    """Add each row to its slot's bins.

    The window of words holds every bit, and there are flags if a term is not finite.
    """
    (rows, columns), side_by_side = x.shape, _LONG_ROW // x.shape[1]
    if index is None and side_by_side > 1 and rows >= MANY_ROWS * side_by_side:
        whole, shape = rows - rows % side_by_side, (len(words) + 1, side_by_side, columns)
        abreast, cells = np.zeros(shape, np.int64), side_by_side * columns
        bins = Bins(abreast, abreast[-1], first, len(words), cells, 0)
        _add(bins, x[:whole].reshape(-1, cells), None)
        words += abreast[:-1].sum(1)
        if flags is not None:
            flags |= np.bitwise_or.reduce(abreast[-1])
        x = x[whole:]
    _add(Bins(words, flags, first, *words.shape, 0), x, index)  # type: ignore[call-arg]


def add_while_exact(sums: Array, x: Array) -> Array | None:
    """Add a contiguous vector to float64 sums. Return where that would round, and was not done."""
    refused, adder = np.zeros(len(x), np.bool_), kernels.add_while_exact[encoding_of(x.dtype)]
    if teams.run_over(adder, (sums, x, refused), len(x), len(x) // 2):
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
    """Return each cell's sum, divided and rounded. There is one divisor, or one a cell."""
    out, result = np.empty(words.shape[1], dtype), encoding_of(dtype)
    counts = Divisors(divisors.astype(np.float64), out.size if divisors.size == 1 else 1)
    bins = Bins(words, flags, first, len(words), out.size, 0)
    arguments = bins, make_target(out, divisors=counts), finish_tile[result].address
    teams.run_over(kernels.round_bins[result], arguments, out.size, 4 * words.size)
    return out


@kernel()
def _add_halves(work: Work, states: Words, pitch: int) -> int:
    words, shares = stack_words(MAX_WORDS), stack_words(2 * _SHARE_WORDS)
    how = passes.staged_pass(work, words)
    for half in range(2):
        pack(
            skip(shares, half * _SHARE_WORDS),
            (0, work.outputs, half, 2, skip(states, half * pitch)),
        )
    return teams.spread_rows(how.address, words, how.used, shares, _SHARE_WORDS, 2)


def _states(x: Array, factor: Array | None, fold: int, words: int) -> Array:
    """Return, for each half of the rows, the state of each column: K-fold, or else wide."""
    states = np.empty((2, TABLE_HEADER + x.shape[1] * words), np.int64)
    target = make_target(np.full(x.shape[1], OPEN), fold=fold)
    work = _columns(x, factor, target, CODES[NATIVE_FLOAT64])
    _add_halves[()].run((work, states if fold else states[:, TABLE_HEADER:], states.shape[1]))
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
