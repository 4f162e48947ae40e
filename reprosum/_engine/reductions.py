"""Sums and means over any axes of any strided array, which is never copied."""

import math

import numpy as np

from reprosum._core.encoding import Encoding
from reprosum._engine.axes import Plan, plan_axes
from reprosum._engine.dtypes import (
    Array,
    DType,
    as_pairs,
    encoding_of,
    from_parts,
    is_integral,
    part_dtype,
)
from reprosum._engine.ladder import Divisors, climb, make_target
from reprosum.cpu.passes import Encodings

_FLOAT64 = np.dtype(np.float64)


def _divisors(divisor: Array, plan: Plan) -> Divisors:
    """Put divisors that broadcast to the result in the outputs' order."""
    if divisor.size == 1:
        return Divisors(divisor.astype(_FLOAT64), math.prod(plan.shape))
    if plan.kept is not None:
        divisor = divisor.transpose(plan.kept)
    last = max(axis for axis, size in enumerate(divisor.shape) if size > 1)
    if divisor.size == divisor.shape[last]:
        return Divisors(np.ascontiguousarray(divisor, _FLOAT64), math.prod(plan.shape[last + 1 :]))
    return Divisors(np.ascontiguousarray(np.broadcast_to(divisor, plan.shape), _FLOAT64), 1)


def _reduce_real(
    x: Array,
    source: Encoding,
    axes: tuple[int, ...],
    dtype: DType,
    divisor: Array | None,
    alpha: complex,
    fold: int,
) -> Array:
    # A complex alpha needs each number's parts side by side.
    plan = plan_axes(x.shape, x.strides, axes, not isinstance(alpha, complex))
    out = np.empty(plan.shape, dtype)
    if out.size:
        divisors = None if divisor is None else _divisors(divisor, plan)
        target = make_target(out, None, alpha, divisors, fold)
        climb(plan.terms(x), target, Encodings(source, encoding_of(dtype)))
    return plan.in_result_order(out)


def _reduce_part(
    x: Array, partner: int, axes: tuple[int, ...], dtype: DType, mean: bool, fold: int
) -> Array:
    """Reduce a real array, or one part of a complex one, without its NaN."""
    source = encoding_of(x.dtype)._replace(nan="skip", partner=partner)
    counts = None
    if mean:
        counts = _reduce_real(x, source._replace(nan="count"), axes, _FLOAT64, None, 1.0, 0)
    return _reduce_real(x, source, axes, dtype, counts, 1.0, fold)


def reduce(
    x: Array,
    axes: tuple[int, ...],
    dtype: DType,
    mean: bool = False,
    skip_nan: bool = False,
    fold: int = 0,
    divisor: Array | None = None,
    alpha: complex = 1.0,
) -> Array:
    """Return alpha * sum / divisor over the axes, which the result does not keep.

    divisor is one number, or has the result's dimensions and broadcasts to it; a mean supplies
    its own. With skip_nan there is neither a divisor nor an alpha.
    """
    if is_integral(dtype):
        return np.asarray(np.add.reduce(x, axes, dtype), order="C")
    if dtype.kind == "c" and x.dtype.kind != "c":
        real = reduce(x, axes, part_dtype(dtype), mean, skip_nan, fold, divisor, alpha)
        return from_parts(dtype, real, None)
    if skip_nan and x.dtype.kind == "c":
        real = _reduce_part(x.real, 1, axes, part_dtype(dtype), mean, fold)
        return from_parts(dtype, real, _reduce_part(x.imag, -1, axes, real.dtype, mean, fold))
    if skip_nan and not is_integral(x.dtype):
        return _reduce_part(x, 0, axes, dtype, mean, fold)
    if mean:
        divisor = np.array(math.prod([x.shape[axis] for axis in axes]))
    if dtype.kind != "c":
        return _reduce_real(x, encoding_of(x.dtype), axes, dtype, divisor, alpha, fold)
    pairs, divisor = as_pairs(x), None if divisor is None else divisor[..., None]
    out = _reduce_real(
        pairs, encoding_of(pairs.dtype), axes, part_dtype(dtype), divisor, alpha, fold
    )
    return out.view(dtype)[..., 0]
