"""Exact products into totals, and results from Python's integers. All of it runs on the host."""

import math
from collections.abc import Iterator
from fractions import Fraction

import numpy as np

from reprosum._core.formats import MINUS_INFINITY, PLUS_INFINITY, special_bits, special_flags
from reprosum._core.summation import limbs
from reprosum._engine import reductions
from reprosum._engine.accumulator import Sums
from reprosum._engine.totals import WORD, ExactTotals
from reprosum._jobs.dtypes import Array, DType, encoding_of, is_integral

Exact = Fraction | float  # a float only if it is not finite

_SPECIALS = {PLUS_INFINITY: math.inf, MINUS_INFINITY: -math.inf}
# Products are scaled, by whole bins, into a band where none leaves the range of a float64.
_BAND_BINS = 17
_BAND_BITS = _BAND_BINS * limbs.WIDTH
_SPLITTER = 2.0**27 + 1
_TILE = 1 << 16
# With fewer rows than this, the kernel for one dot product does not repay a call for each cell.
_LONG_COLUMN = 1 << 10
_ROOT_BITS = 60


def numeric(x: Array) -> Array:
    """NumPy cannot compute with a tensor's bfloat16, so that becomes float32."""
    return reductions.reduce(x, (), np.dtype(np.float32)) if x.dtype.kind == "V" else x


def _floats(x: Array) -> list[Array]:
    """Return float64 arrays that add up to x, each of its sign or zero."""
    if not (is_integral(x.dtype) and x.itemsize == 8):
        return [x.astype(np.float64)]
    low = np.fmod(x, 1 << 32)
    return [(x - low).astype(np.float64), low.astype(np.float64)]


def _halves(x: Array) -> tuple[Array, Array]:
    scaled = x * _SPLITTER
    high = scaled - (scaled - x)
    return high, x - high


def _product_terms(x: Array, y: Array) -> Iterator[tuple[Array, int]]:
    """Yield terms of x * y, each with the bins by which it is to be shifted."""
    if max(x.itemsize, y.itemsize) <= 4 and not (is_integral(x.dtype) or is_integral(y.dtype)):
        yield x.astype(np.float64) * y.astype(np.float64), 0
        return
    signs = [
        np.where(np.isfinite(each), np.sign(each), each)
        for each in (sum(_floats(x)), sum(_floats(y)))
    ]
    is_finite = np.isfinite(specials := signs[0] * signs[1])
    yield np.where(is_finite, 0, specials), 0
    for a, b in ((a, b) for a in _floats(x) for b in _floats(y)):
        (m, e), (n, f) = (np.frexp(np.where(is_finite, each, 0)) for each in (a, b))
        bands = (e + f + _BAND_BITS // 2) // _BAND_BITS
        for band in range(bands.min(), bands.max() + 1):
            scaled = np.ldexp(np.where(bands == band, m, 0), e + f - band * _BAND_BITS)
            for ours in _halves(scaled):
                for theirs in _halves(n):
                    yield ours * theirs, band * _BAND_BINS


def _add_products(totals: ExactTotals, x: Array, y: Array) -> None:
    """The factors are real, and (row, cell)."""
    if len(x) >= _LONG_COLUMN * totals.cells:
        columns = [ExactTotals(np.empty((0, 1), WORD)) for _ in range(totals.cells)]
        for at, column in enumerate(columns):
            column.add_products(x[:, at], y[:, at])
            totals.make_room_for(column)
        for at, column in enumerate(columns):
            totals.words[column.first - totals.first :][: len(column.words), at] += column.words[
                :, 0
            ]
            if totals.flags is not None and column.flags is not None:
                totals.flags[at] |= column.flags[0]
        totals.load += max(column.load for column in columns)
        return
    step = max(_TILE // totals.cells, 1)
    for start in range(0, len(x), step):
        for terms, shift in _product_terms(x[start : start + step], y[start : start + step]):
            own = ExactTotals(np.empty((0, totals.cells), WORD))
            own.ready_to_add(terms, None)()
            own.first += shift
            totals.merge(own)


def sums_of_products(x: Array, y: Array, shape: tuple[int, ...], is_complex: bool) -> Sums:
    """The factors have one shape, which ends with this one. Neither is conjugated."""
    sums = Sums.of_nothing(np.empty(0), shape, is_complex, 0)
    xs, ys = ([z.real, z.imag] if z.dtype.kind == "c" else [numeric(z)] for z in (x, y))
    with np.errstate(all="ignore"):
        for i, ours in enumerate(xs if x.size else []):
            for j, theirs in enumerate(ys):
                pair = ours, -theirs if i and j else theirs
                _add_products(
                    sums.parts[(i + j) % 2], *(z.reshape(-1, math.prod(shape)) for z in pair)
                )
    return sums


def values_of(totals: ExactTotals) -> list[Exact]:
    own = totals.copy_to(np.empty(0))
    unit = Fraction(2) ** (limbs.WIDTH * own.first)
    flags = [0] * own.cells if own.flags is None else own.flags.tolist()
    return [
        _SPECIALS.get(flag, math.nan)
        if flag
        else unit * sum(word << limbs.WIDTH * at for at, word in enumerate(words))
        for words, flag in zip(own.words.T.tolist(), flags, strict=True)
    ]


def root(square: Exact) -> Exact:
    """Return a number that rounds as the root does: its last bit is set if more would follow."""
    if not isinstance(square, Fraction) or not square:
        return square
    half = square.denominator.bit_length() // 2 + _ROOT_BITS
    whole, remainder = divmod(square.numerator << 2 * half, square.denominator)
    found = math.isqrt(whole)
    return Fraction(found | bool(remainder or found * found != whole), 1 << half)


def rounded(values: list[Exact], dtype: DType) -> Array:
    fmt = encoding_of(dtype).format
    bits = [
        limbs.round_ratio(x.numerator, x.denominator, 0, fmt)
        if isinstance(x, Fraction)
        else special_bits(special_flags(x), fmt)
        for x in values
    ]
    return np.array([each % (1 << fmt.bits) for each in bits], f"u{dtype.itemsize}").view(dtype)
