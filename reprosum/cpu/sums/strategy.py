"""Sums of real arrays, which are never copied."""

import math

import numpy as np

from reprosum._core.encoding import Encoding
from reprosum._jobs.dtypes import Array, DType, encoding_of
from reprosum.cpu.common.axes import Plan, plan_axes
from reprosum.cpu.sums.ladder import Divisors, climb, make_target
from reprosum.cpu.sums.passes import Encodings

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


def reduce_real(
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


def reduce_integers(x: Array, axes: tuple[int, ...], dtype: DType) -> Array:
    return np.asarray(np.add.reduce(x, axes, dtype), order="C")
