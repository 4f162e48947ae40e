"""Sums and means over any axes of any strided array, which is never copied."""

import functools
import math
from typing import NamedTuple

import numpy as np

from reprosum._core.encoding import Encoding
from reprosum._engine.dtypes import Array, DType, as_pairs, encoding_of, is_integral, part_dtype
from reprosum._engine.ladder import Divisors, climb, make_target
from reprosum.cpu.layout import Layout, Terms, make_axes
from reprosum.cpu.passes import Encodings

_FLOAT64 = np.dtype(np.float64)


class _Plan(NamedTuple):
    layout: Layout
    flips: tuple[slice, ...] | None  # make the summed axes' strides positive
    shape: tuple[int, ...]  # of the outputs, in the order in which they are computed
    kept: tuple[int, ...] | None  # that order, if it is not the result's


def _coalesce(axes: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Join the neighbours among (size, stride) pairs that walk as one axis."""
    joined: list[tuple[int, int]] = []
    for size, stride in axes:
        if joined and joined[-1][1] == size * stride:
            joined[-1] = joined[-1][0] * size, stride
        elif size != 1:
            joined.append((size, stride))
    return joined


@functools.lru_cache(maxsize=1024)
def _plan(
    shape: tuple[int, ...], strides: tuple[int, ...], axes: tuple[int, ...], reorder: bool
) -> _Plan:
    """Order the axes as they lie in memory: the sum does not mind, and the cache does."""

    def outermost_first(axis: int) -> float:
        return -abs(strides[axis]) or -math.inf

    kept = [axis for axis in range(len(shape)) if axis not in axes]
    order = sorted(range(len(kept)), key=lambda i: outermost_first(kept[i]) if reorder else i)
    outer = _coalesce([(shape[kept[i]], strides[kept[i]]) for i in order])
    lanes, lane_stride = outer.pop() if outer else (1, 0)
    count = math.prod(shape[axis] for axis in axes)
    summed = [(shape[axis], abs(strides[axis])) for axis in sorted(axes, key=outermost_first)]
    along = make_axes(_coalesce(summed) if count else [])
    steps = [-1 if axis in axes and stride < 0 else 1 for axis, stride in enumerate(strides)]
    return _Plan(
        Layout(make_axes(outer), 1, lanes, lane_stride, along, count),
        tuple(slice(None, None, step) for step in steps) if -1 in steps else None,
        tuple(shape[kept[i]] for i in order),
        None if order == sorted(order) else tuple(order),
    )


def _divisors(divisor: Array, plan: _Plan) -> Divisors:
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
    plan = _plan(x.shape, x.strides, axes, not isinstance(alpha, complex))
    out = np.empty(plan.shape, dtype)
    if out.size:
        divisors = None if divisor is None else _divisors(divisor, plan)
        terms = Terms(x if plan.flips is None else x[plan.flips], plan.layout, None, None)
        target = make_target(out, None, alpha, divisors, fold)
        climb(terms, target, Encodings(source, encoding_of(dtype)))
    return out if plan.kept is None else np.ascontiguousarray(out.transpose(np.argsort(plan.kept)))


def _reduce_part(
    x: Array, partner: int, axes: tuple[int, ...], dtype: DType, mean: bool, fold: int
) -> Array:
    """Reduce a real array, or one part of a complex one, without its NaN."""
    source = encoding_of(x.dtype)._replace(nan="skip", partner=partner)
    counts = None
    if mean:
        counts = _reduce_real(x, source._replace(nan="count"), axes, _FLOAT64, None, 1.0, 0)
    return _reduce_real(x, source, axes, dtype, counts, 1.0, fold)


def _from_parts(dtype: DType, real: Array, imag: Array | None) -> Array:
    out = np.zeros(real.shape, dtype)
    out.real = real
    if imag is not None:
        out.imag = imag
    return out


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
        return _from_parts(dtype, real, None)
    if skip_nan and x.dtype.kind == "c":
        real = _reduce_part(x.real, 1, axes, part_dtype(dtype), mean, fold)
        return _from_parts(dtype, real, _reduce_part(x.imag, -1, axes, real.dtype, mean, fold))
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
