"""sum(w x) / sum(w), rounded once."""

import math
from fractions import Fraction

import numpy as np

from reprosum._engine import rationals, reductions
from reprosum._engine.backends import from_parts
from reprosum._engine.matmul import matmul
from reprosum._jobs.dtypes import AnyArray, Array, DType, as_words, is_integral, part_dtype

_FLOAT64 = np.dtype(np.float64)
# Between these, no step of the estimate underflows or overflows.
_LEAST, _MOST = 2.0**-400, 2.0**400
# The estimate's relative error is below 2**-101.
_ERROR = 2.0**-96


def _dot_and_remainder(x: Array, y: Array) -> tuple[Array, Array]:
    """Return each line's dot product, and what that rounding left."""
    factors = x[:, None], y[..., None]
    high = matmul(*factors, None, _FLOAT64)
    return high.reshape(-1), matmul(*factors, -high, _FLOAT64).reshape(-1)


def _average_exactly(x: Array, weights: Array, dtype: DType) -> Array:
    """Do as average() for real terms, in rational arithmetic."""
    above, below = (
        rationals.values_of(rationals.sums_of_products(y.T, weights.T, (len(x),), False).parts[0])
        for y in (x, np.ones_like(x))
    )
    if 0 in below:
        raise ZeroDivisionError("the weights of an average add up to zero")
    quotients: list[rationals.Exact] = [
        a / b
        if isinstance(a, Fraction)
        else a * (1 if b > 0 else -1)
        if isinstance(b, Fraction)
        else math.nan
        for a, b in zip(above, below, strict=True)
    ]
    return rationals.rounded(quotients, dtype)


def average(x: AnyArray, weights: AnyArray, dtype: DType) -> AnyArray:
    """Return each output's weighted average. Both are (output, term), and the weights are real."""
    if dtype.kind == "c":
        real = average(x.real if x.dtype.kind == "c" else x, weights, part_dtype(dtype))
        imag = average(x.imag, weights, real.dtype) if x.dtype.kind == "c" else None
        return from_parts(dtype, real, imag)
    if not isinstance(x, np.ndarray):
        from reprosum.cuda import backend as cuda

        return cuda.average(x, weights, dtype)
    x, weights = rationals.numeric(x), rationals.numeric(weights)
    if any(
        is_integral(y.dtype) and y.size and max(-int(y.min()), int(y.max())) > 2**53
        for y in (x, weights)
    ):
        return _average_exactly(x, weights, dtype)
    x, weights = (y.astype(_FLOAT64) if is_integral(y.dtype) else y for y in (x, weights))
    ones = np.broadcast_to(np.ones((), weights.dtype), x.shape)
    with np.errstate(all="ignore"):
        above, below = _dot_and_remainder(x, weights), _dot_and_remainder(ones, weights)
        first = above[0] / below[0]
        terms, factors = (
            np.stack([*above, *below], 1),
            np.stack([first] * 4, 1) * [0, 0, -1, -1] + [1, 1, 0, 0],
        )
        second = _dot_and_remainder(terms, factors)[0] / below[0]
        low, high = (
            reductions.reduce(np.stack([first, second, first * error], 1), (1,), dtype)
            for error in (-_ERROR, _ERROR)
        )
        sizes = np.abs([above[0], below[0]])
        is_open = (as_words(low) != as_words(high)) | ~((sizes > _LEAST) & (sizes < _MOST)).all(0)
    if is_open.any():
        low[is_open] = _average_exactly(x[is_open], weights[is_open], dtype)
    return low
