"""Splits elementwise products into float64 terms that add up to them exactly."""

import math
from collections.abc import Iterator

import numpy as np

from reprosum._core.elementwise import arithmetic
from reprosum._core.elementwise.formula import Formula
from reprosum._core.summation import limbs
from reprosum._engine.backends import backend_of
from reprosum._jobs.dtypes import AnyArray

# Float64 factors are scaled, by whole bins, into a band where no product leaves the range.
_BAND_BINS = 17
_BAND_BITS = _BAND_BINS * limbs.WIDTH
_LAST_BAND = 2

Shifted = tuple[AnyArray, int]  # float64 values, and the bins by which they are to be shifted


def evaluated(formula: Formula, x: AnyArray, *others: AnyArray | float) -> AnyArray:
    """Return the formula of these operands, as a new float64 array."""
    backend = backend_of(x)
    backend.evaluate(formula, out := backend.empty(x, x.shape, np.dtype(float)), (x, *others))
    return out


def finite_bands(x: AnyArray) -> tuple[list[Shifted], bool]:
    """Return parts that add up to the finite elements of x, and whether it has any others."""
    top, bottom, has_specials, _ = backend_of(x).survey_terms(x.reshape(-1, x.shape[-1]), None, 1)
    first, last = ((field - 1022 + _BAND_BITS // 2) // _BAND_BITS for field in (bottom, top))
    if not has_specials and (first == last == 0 or bottom > top):
        return [(x, 0)], False
    parts = []
    for band in range(first, last + 1):
        middle = band * _BAND_BITS
        least = math.ldexp(0.5, middle - _BAND_BITS // 2) if band > -_LAST_BAND else 0.0
        limit = math.ldexp(0.5, middle + _BAND_BITS // 2) if band < _LAST_BAND else math.inf
        root = math.ldexp(1, -middle // 2)
        parts.append(
            (evaluated(arithmetic.scaled_within, x, least, limit, root), band * _BAND_BINS)
        )
    return parts, has_specials


def banded_terms(x: AnyArray, y: AnyArray, are_long: bool) -> Iterator[AnyArray]:
    """Yield the terms of x * y for factors in one band. Unless they are long, one is exact."""
    yield evaluated(arithmetic.times, x, y, 1.0)
    if are_long:
        yield evaluated(arithmetic.product_error, x, y)


def product_terms(x: AnyArray, y: AnyArray) -> Iterator[Shifted]:
    """Yield the terms of x * y, for floats of one shape that is not empty."""
    if max(x.itemsize, y.itemsize) < 8:
        yield evaluated(arithmetic.times, x, y, 1.0), 0
        return
    (of_x, x_has_specials), (of_y, y_has_specials) = finite_bands(x), finite_bands(y)
    if x_has_specials or y_has_specials:
        yield evaluated(arithmetic.special_product, x, y), 0
    for ours, shift in of_x:
        for theirs, more in of_y:
            yield from ((terms, shift + more) for terms in banded_terms(ours, theirs, True))
