"""The unrounded sums of a flat array of real cells, on either back end.

Terms are (row, column). With an index, each row goes to a slot of that many adjacent cells.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import numpy as np

from reprosum._core.formats import special_bits
from reprosum._core.summation import fold as folds
from reprosum._core.summation import limbs, wide
from reprosum._engine.backends import backend_of, constant_beside
from reprosum._jobs.dtypes import AnyArray, Array, DType, encoding_of, is_integral, places_of
from reprosum._jobs.scatter import TermRange
from reprosum.cpu import backend as cpu

WORD = np.dtype(np.int64)
# A K-fold carry is an int64 in units of 2**50, and a term adds at most 2**39 units.
TERMS_A_CARRY, MAX_CARRY = 1 << 11, 1 << 62
# The kernels take divisors as float64.
MAX_DIVISOR = 1 << 53
# Bins that no survey has placed reach this many bits above any term. For products of float64 that
# is the end of LAST_WIDE_BIN.
HEADROOM = 31
# What stands for a survey once the window and the flags are ready for any terms.
COVERED = TermRange(0, 1, True, None)
# In one bin: two long integers have four products of parts, and each has a rounding error.
_DIGITS_A_PRODUCT = 8

Placer = Callable[[AnyArray, AnyArray], None]


class Layout(NamedTuple):
    """The bins that some totals use, whether they have flags, and their load."""

    first: int
    stop: int
    has_flags: bool
    load: int


def _places(dtype: DType, found: TermRange) -> tuple[int, int]:
    """Do as places_of, for the terms that were surveyed."""
    if is_integral(dtype):
        return places_of(dtype)
    if found.bottom > found.top:  # nothing but zeros, infinities and NaN
        return 0, 1
    return limbs.bit_range(found.top, found.bottom, encoding_of(dtype).precision)


class ExactTotals:
    """Planes of bins, from bin `first` up, in a window that grows to hold every bit."""

    fold = 0

    def __init__(self, words: AnyArray, first: int = 0, flags: AnyArray | None = None) -> None:
        """Hold words that are (bin, cell), and carried."""
        self.words, self.first, self.flags = words, first, flags
        self.load = 1  # no total is larger than this many digits

    @property
    def cells(self) -> int:
        return int(self.words.shape[1])

    @property
    def nbytes(self) -> int:
        return int(self.words.nbytes) + (0 if self.flags is None else 8 * self.cells)

    def cover(self, first: int, stop: int, has_flags: bool = False) -> None:
        """Widen the window to these bins, if there are any. The sums do not change."""
        backend, old = backend_of(self.words), range(self.first, self.first + len(self.words))
        if has_flags and self.flags is None:
            self.flags = backend.zeros(self.words, (self.cells,), WORD)
        if first >= stop or (first in old and stop - 1 in old):
            return
        if old:
            first, stop = min(first, old.start), max(stop, old.stop)
        words = backend.zeros(self.words, (stop - first, self.cells), WORD)
        if old:
            words[old.start - first : old.stop - first] = self.words
        self.words, self.first = words, first

    def cover_any(self, *factors: DType) -> None:
        """Make room for any products of elements of these dtypes, for a CUDA graph."""
        lows, highs = zip(*map(places_of, factors), strict=True)
        self.cover(*limbs.bins_between(sum(lows), sum(highs) + HEADROOM), True)

    def carry(self) -> None:
        if len(self.words) and self.load > 1:
            self.cover(self.first, self.first + len(self.words) + 1)
            if not backend_of(self.words).carry_bins(self.words):
                self.words = self.words[:-1].copy()
        self.load = 1

    def ready_to_add(
        self, x: AnyArray, index: AnyArray | None, found: TermRange | None = None
    ) -> Callable[[], None]:
        """Check terms, of which there are some, and make room. Return what then adds them.

        found is a range that is already known to hold them.
        """
        backend = backend_of(x)
        x = backend.condense(x) if index is None else x
        is_float = not is_integral(x.dtype)
        slots = self.cells // x.shape[1]
        found = found or backend.survey_terms(x if is_float else None, index, slots)
        bits = _places(x.dtype, found)
        if is_float and found.bottom > found.top:
            if not found.has_specials:
                return lambda: None
            bits = (0, 0) if len(self.words) else bits
        self.cover(*limbs.bins_between(*bits), found.has_specials)
        return functools.partial(self._add, x, index, found.hubs)

    def _add(self, x: AnyArray, index: AnyArray | None, hubs: AnyArray | None) -> None:
        step = max(limbs.MAX_LOAD // 4, 1)  # a long integer has two digits a bin
        for start in range(0, len(x), step):
            rows = x[start : start + step]
            self._make_load_fit(2 * len(rows))
            entries = None if index is None else index[start : start + step]
            backend_of(x).add_terms(self.words, self.first, self.flags, rows, entries, hubs)
            self.load += 2 * len(rows)

    def add_products_on_gpu(self, x: AnyArray, y: AnyArray, is_captured: bool) -> None:
        """Add x * y. The factors are real, and (row, cell)."""
        from reprosum.cuda import backend as cuda

        if is_captured:
            self.cover_any(x.dtype, y.dtype)
        else:
            ours, theirs = cuda.survey_each([x, y])
            (a, b), (c, d) = _places(x.dtype, ours), _places(y.dtype, theirs)
            self.cover(*limbs.bins_between(a + c, b + d), ours.has_specials or theirs.has_specials)
        step = max(limbs.MAX_LOAD // (2 * _DIGITS_A_PRODUCT), 1)
        for start in range(0, len(x), step):
            rows, factors = x[start : start + step], y[start : start + step]
            self._make_load_fit(_DIGITS_A_PRODUCT * len(rows))
            cuda.add_terms(self.words, self.first, self.flags, rows, None, None, factors)
            self.load += _DIGITS_A_PRODUCT * len(rows)

    def add_products(self, x: Array, y: Array, cell: int = 0) -> None:
        """Add the dot product of two NumPy vectors to one cell."""
        total, flags = cpu.exact_dot(x, y)
        words = []
        while total:
            kept, total = limbs.carry(total)
            words.append(kept)
        skipped = next((at for at, word in enumerate(words) if word), 0)
        first = wide.LOWEST // limbs.WIDTH + skipped
        own = ExactTotals(np.array(words[skipped:], WORD)[:, None], first, np.array([flags]))
        self.merge(own, cell)

    def make_room_for(self, other: Self) -> None:
        self.cover(other.first, other.first + len(other.words), other.flags is not None)

    def _make_load_fit(self, more: int) -> None:
        """Carry if that many more digits could overflow a word."""
        if self.load + more > limbs.MAX_LOAD:
            self.carry()

    def _window_for(self, other: Self) -> AnyArray:
        self.make_room_for(other)
        return self.words[other.first - self.first :][: len(other.words)]

    def merge(self, other: Self, start: int = 0) -> None:
        """Add sums on the same device to as many cells, from this one on."""
        backend, cells = backend_of(self.words), slice(start, start + other.cells)
        self._make_load_fit(other.load)
        window = self._window_for(other)
        if len(other.words):
            backend.merge_words(window[:, cells], other.words, False)
        if self.flags is not None and other.flags is not None:
            backend.merge_words(self.flags[cells], other.flags, True)
        self.load += other.load
        self._make_load_fit(0)

    def merge_through(self, other: Self, add: Placer, flag: Placer, repeats: int) -> None:
        """Add, and use up, sums whose cells the caller places.

        add(ours, theirs) adds planes of words, at most `repeats` of theirs to one of our cells.
        flag(ours, theirs) does the same with OR, for the vectors of flags.
        """
        other.trim()
        if other.load * repeats > limbs.MAX_LOAD // 2:
            other.carry()
        self._make_load_fit(other.load * repeats)
        window = self._window_for(other)
        if len(other.words):
            add(window, other.words)
            self.load += other.load * repeats
        if other.flags is not None:
            flag(self.flags, other.flags)

    def trim(self) -> None:
        """Drop the empty bins at each end. A window is laid out for a term's full precision."""
        backend = backend_of(self.words)

        def is_empty(plane: AnyArray) -> bool:
            return not backend.to_host(backend.reduce_integers(plane, (0,), np.dtype(bool)))

        while len(self.words) and is_empty(self.words[0]):
            self.words, self.first = self.words[1:], self.first + 1
        while len(self.words) and is_empty(self.words[-1]):
            self.words = self.words[:-1]

    def shift(self, bins: int) -> None:
        """Multiply the sums by 2 ** (WIDTH * bins)."""
        self.first += bins

    def layout_for(self, ranks: int) -> Layout:
        """Get ready for the words of this many ranks to be added, and say how ours lie."""
        self._make_load_fit(self.load * (ranks - 1))
        return Layout(self.first, self.first + len(self.words), self.flags is not None, self.load)

    def align_with(self, layouts: Sequence[Layout]) -> None:
        """Take the window of all the ranks' sums, whose words the caller then adds to ours."""
        used = [layout for layout in layouts if layout.first < layout.stop] or layouts[:1]
        first, stop = min(x.first for x in used), max(x.stop for x in used)
        self.cover(first, stop, any(layout.has_flags for layout in layouts))
        self.load = sum(layout.load for layout in layouts)

    def mapped(self, function: Callable[[AnyArray], AnyArray]) -> "ExactTotals":
        """Return totals of function(words) and function(flags), which copies or picks cells."""
        flags = None if self.flags is None else function(self.flags)
        other = ExactTotals(function(self.words), self.first, flags)
        other.load = self.load
        return other

    def copy_to(self, like: AnyArray) -> "ExactTotals":
        return self.mapped(lambda x: copied(x, like))

    def integers(self) -> list[tuple[int, int]]:
        """Return each cell's sum in units of the first bin, with its flags."""
        own = self.copy_to(np.empty(0))
        flags = [0] * own.cells if own.flags is None else own.flags.tolist()
        cells = own.words.T.tolist()
        sums = (sum(word << limbs.WIDTH * at for at, word in enumerate(cell)) for cell in cells)
        return list(zip(sums, flags, strict=True))

    def result(self, dtype: DType, divisor: int | Array = 1) -> AnyArray:
        """Round each sum / divisor. The divisor may be an int64 array, with one for each cell."""
        backend, words = backend_of(self.words), self.words
        if self.cells == 0:
            return backend.empty(words, (0,), dtype)
        is_large = isinstance(divisor, int) and divisor > MAX_DIVISOR
        if is_large or self.first + len(words) - 1 > limbs.LAST_WIDE_BIN:
            return backend.from_host(words, self._result_in_python(dtype, divisor))
        if len(words) == 0:
            words = backend.zeros(words, (1, self.cells), WORD)
        return backend.round_bins(words, self.first, self.flags, np.atleast_1d(divisor), dtype)

    def _result_in_python(self, dtype: DType, divisor: int | Array) -> Array:
        """Do as result() in Python's integers, for numbers too large for the kernels.

        Only merging sums with themselves again and again leads to those.
        """
        fmt, results = encoding_of(dtype).format, []
        for cell, (total, flags) in enumerate(self.integers()):
            count = divisor if isinstance(divisor, int) else int(divisor[cell])
            bits = limbs.round_ratio(total, count, self.first * limbs.WIDTH, fmt)
            results.append((special_bits(flags, fmt) if flags else bits) % (1 << fmt.bits))
        return np.array(results, f"u{dtype.itemsize}").view(dtype)


class FoldTotals:
    """A carried K-fold state for each cell."""

    def __init__(self, words: AnyArray, terms: int = 0) -> None:
        """Hold words that are (cell, word).

        No cell holds more than that many of the largest terms would.
        """
        self.words, self.terms = words, terms
        self.cells, self.fold, self.nbytes = len(words), words.shape[1] // 2, words.nbytes

    def count(self, terms: int) -> None:
        """Note that many more terms, or refuse them if a carry could overflow."""
        if self.terms + terms > MAX_CARRY * TERMS_A_CARRY:
            raise OverflowError("a K-fold sum holds at most 2**73 terms; an exact one has no limit")
        self.terms += terms

    def ready_to_add(
        self, x: AnyArray, index: AnyArray | None, found: TermRange | None = None
    ) -> Callable[[], None]:
        """Check terms, of which there are some. Return what then adds them."""
        backend = backend_of(x)
        found = found or backend.survey_terms(None, index, self.cells // x.shape[1])
        self.count(len(x))
        return functools.partial(backend.add_folds, self.words, x, index, found.hubs)

    def add_products(self, x: Array, y: Array) -> None:
        """Add the dot product of two NumPy vectors to the only cell."""
        self.count(len(x))
        cpu.add_folds(self.words, x[:, None], None, None, y[:, None])

    def make_room_for(self, other: Self) -> None:
        self.count(other.terms)

    def merge(self, other: Self) -> None:
        """Add sums on the same device, which have been counted, to as many of the first cells."""
        others = other.words.copy() if other is self else other.words
        backend_of(others).merge_folds(self.words[: other.cells], others)

    def copy_to(self, like: AnyArray) -> "FoldTotals":
        return FoldTotals(copied(self.words, like), self.terms)

    def result(self, dtype: DType, divisor: int | Array = 1) -> AnyArray:
        """Round each sum. The divisor is 1."""
        return backend_of(self.words).round_folds(self.words, dtype)


Totals = ExactTotals | FoldTotals


def copied(x: AnyArray, like: AnyArray) -> AnyArray:
    """Return a new array on the device of another."""
    return backend_of(like).from_host(like, backend_of(x).to_host(x))


def no_terms(like: AnyArray, cells: int, fold: int) -> Totals:
    backend = backend_of(like)
    if not fold:
        return ExactTotals(backend.empty(like, (0, cells), WORD))
    state = np.array([folds.EMPTY] + [0] * (2 * fold))
    state = state if isinstance(like, np.ndarray) else constant_beside(like, state)
    return FoldTotals(backend.broadcast_to(state, (cells, len(state))).copy())
