"""Sums and means over any axes of any strided array, reduced to real ones."""

import numpy as np

from reprosum._core.encoding import NanRule
from reprosum._engine.backends import backend_of, from_parts
from reprosum._jobs.dtypes import (
    AnyArray,
    DType,
    as_pairs,
    encoding_of,
    is_integral,
    part_dtype,
)
from reprosum._jobs.kinds import MEANS, SKIP_NAN, Reduce

_FLOAT64 = np.dtype(np.float64)


def _reduce_part(
    x: AnyArray, partner: int, axes: tuple[int, ...], dtype: DType, mean: bool, fold: int
) -> AnyArray:
    """Reduce a real array, or one part of a complex one, without its NaN."""
    source = encoding_of(x.dtype)._replace(nan=NanRule.SKIP, partner=partner)
    backend, counts = backend_of(x), None
    if mean:
        counts = backend.reduce_real(
            x, source._replace(nan=NanRule.COUNT), axes, _FLOAT64, None, 1.0, 0
        )
    return backend.reduce_real(x, source, axes, dtype, counts, 1.0, fold)


def reduce(
    x: AnyArray,
    axes: tuple[int, ...],
    dtype: DType,
    kind: Reduce = Reduce.SUM,
    fold: int = 0,
    divisor: AnyArray | int | None = None,
    alpha: complex = 1.0,
) -> AnyArray:
    """Return alpha * sum / divisor over the axes, which the result does not keep.

    divisor is one number, or has the result's dimensions and broadcasts to it; a mean supplies
    its own. A sum that skips NaN has neither a divisor nor an alpha.
    """
    backend, mean, skip_nan = backend_of(x), kind in MEANS, kind in SKIP_NAN
    if mean:
        divisor, shape = 1, x.shape
        for axis in axes:
            divisor *= shape[axis]
    if dtype.kind in "fV" and not skip_nan:
        return backend.reduce_real(x, None, axes, dtype, divisor, alpha, fold)
    if is_integral(dtype):
        return backend.reduce_integers(x, axes, dtype)
    if dtype.kind == "c" and x.dtype.kind != "c":
        real = reduce(x, axes, part_dtype(dtype), kind, fold, divisor, alpha)
        return from_parts(dtype, real, None)
    if skip_nan and x.dtype.kind == "c":
        real = _reduce_part(x.real, 1, axes, part_dtype(dtype), mean, fold)
        return from_parts(dtype, real, _reduce_part(x.imag, -1, axes, real.dtype, mean, fold))
    if skip_nan and not is_integral(x.dtype):
        return _reduce_part(x, 0, axes, dtype, mean, fold)
    if dtype.kind != "c":
        return backend.reduce_real(x, None, axes, dtype, divisor, alpha, fold)
    divisor = divisor if divisor is None or isinstance(divisor, int) else divisor[..., None]
    out = backend.reduce_real(as_pairs(x), None, axes, part_dtype(dtype), divisor, alpha, fold)
    return out.view(dtype)[..., 0]
