"""Exact products into totals, and results from Python's integers."""

import itertools
import math
from fractions import Fraction

import numpy as np

from reprosum._core.formats import MINUS_INFINITY, PLUS_INFINITY, special_bits, special_flags
from reprosum._core.summation import limbs
from reprosum._engine import reductions
from reprosum._engine.accumulator import Sums
from reprosum._engine.products import product_terms
from reprosum._engine.totals import WORD, ExactTotals
from reprosum._jobs.dtypes import AnyArray, Array, DType, encoding_of, is_integral

Exact = Fraction | float  # a float only if it is not finite

_SPECIALS = {PLUS_INFINITY: math.inf, MINUS_INFINITY: -math.inf}
_TILE = 1 << 16
# With fewer rows than this, the kernel for one dot product does not repay a call for each cell.
_LONG_COLUMN = 1 << 10
_ROOT_BITS = 60


def numeric(x: Array) -> Array:
    """Return x in a dtype that NumPy can compute with: a tensor's bfloat16 becomes float32."""
    return reductions.reduce(x, (), np.dtype(np.float32)) if x.dtype.kind == "V" else x


def _as_float_terms(x: Array) -> list[Array]:
    """Return floats that add up to x. Two are both zero, or both have its sign."""
    if not is_integral(x.dtype):
        return [x]
    if x.itemsize < 8:
        return [reductions.reduce(x, (), np.dtype(np.float64))]
    low = np.fmod(x, 1 << 32)
    is_short = (low == 0) | (low == x)  # a part of zero would turn an infinite product into NaN
    high = np.where(is_short, x / 2, x - low)
    return [high, np.where(is_short, high, low)]


def _add_products(totals: ExactTotals, x: Array, y: Array) -> None:
    """Add x * y to the totals. The factors are real, and (row, cell)."""
    if len(x) >= _LONG_COLUMN * totals.cells:
        for at in range(totals.cells):
            totals.add_products(x[:, at], y[:, at], at)
        return
    step = max(_TILE // totals.cells, 1)
    for start in range(0, len(x), step):
        for pair in itertools.product(*(_as_float_terms(z[start : start + step]) for z in (x, y))):
            for terms, shift in product_terms(*pair):
                own = ExactTotals(np.empty((0, totals.cells), WORD))
                own.ready_to_add(terms, None)()
                own.shift(shift)
                totals.merge(own)


def sums_of_products(x: AnyArray, y: AnyArray, shape: tuple[int, ...], is_complex: bool) -> Sums:
    """Return the unrounded sums of x * y over the leading axes.

    The factors have one shape, which ends with this one. Neither is conjugated.
    """
    sums = Sums.of_nothing(x, shape, is_complex, 0)
    xs, ys = ([z.real, z.imag] if z.dtype.kind == "c" else [numeric(z)] for z in (x, y))
    with np.errstate(all="ignore"):
        for i, ours in enumerate(xs if x.size else []):
            for j, theirs in enumerate(ys):
                pair = ours, -theirs if i and j else theirs
                totals = sums.parts[(i + j) % 2]
                left, right = (z.reshape(-1, totals.cells) for z in pair)
                if isinstance(x, np.ndarray):
                    _add_products(totals, left, right)
                else:
                    totals.add_products_on_gpu(left, right, sums.capture > 0)
    return sums


def values_of(totals: ExactTotals) -> list[Exact]:
    unit = Fraction(2) ** (limbs.WIDTH * totals.first)
    return [_SPECIALS.get(flag, math.nan) if flag else unit * x for x, flag in totals.integers()]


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
