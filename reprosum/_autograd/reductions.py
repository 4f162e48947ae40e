"""reprosum::reduce, which sums over axes, and its adjoint reprosum::spread."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from reprosum._arrays.tensors import NUMPY_DTYPES, from_numpy, to_numpy
from reprosum._autograd.registry import register
from reprosum._engine import reductions


def rescale(x: Tensor, dtype: torch.dtype, divisor: Tensor | None, alpha: complex = 1) -> Tensor:
    """Return alpha * x / divisor, rounded once: torch's casts to 16 bits round twice."""
    if divisor is None and alpha == 1 and not isinstance(alpha, complex) and dtype == x.dtype:
        return x
    counts = None if divisor is None else to_numpy(divisor)
    array = reductions.reduce(to_numpy(x), (), NUMPY_DTYPES[dtype], divisor=counts, alpha=alpha)
    return from_numpy(array)


def for_input(grad: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the part of a gradient that an input of this dtype receives."""
    return grad.real if grad.is_complex() and not dtype.is_complex else grad


def _with_axes(x: Tensor, axes: Sequence[int]) -> Tensor:
    for axis in axes:
        x = x.unsqueeze(axis)
    return x


def compute_reduce(
    x: Tensor,
    axes: Sequence[int],
    dtype: torch.dtype,
    mean: bool,
    skip_nan: bool,
    fold: int,
    divisor: Tensor | None,
) -> Tensor:
    counts = None if divisor is None else to_numpy(divisor)
    result = NUMPY_DTYPES[dtype]
    return from_numpy(
        reductions.reduce(to_numpy(x), tuple(axes), result, mean, skip_nan, fold, counts)
    )


def _fake_reduce(x: Tensor, axes: Sequence[int], dtype: torch.dtype, *_: Any) -> Tensor:
    return x.new_empty([n for axis, n in enumerate(x.shape) if axis not in axes], dtype=dtype)


def _save_reduce(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, ctx.axes, _, ctx.mean, skip_nan, _, divisor = inputs
    ctx.shape, ctx.dtype = x.shape, x.dtype
    ctx.save_for_backward(x if skip_nan else None, divisor)


def _reduce_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, divisor = ctx.saved_tensors
    skipped = None if x is None else x.isnan()
    if ctx.mean and skipped is None:
        count = math.prod(ctx.shape[axis] for axis in ctx.axes)
        divisor = grad.new_full((), count, dtype=torch.int64).clamp(min=1)
    elif ctx.mean and ctx.axes:
        divisor = (~skipped).sum(ctx.axes).clamp(min=1)  # type: ignore[operator]
    spread_out = spread(for_input(grad, ctx.dtype), ctx.shape, ctx.axes, ctx.dtype, divisor)
    return spread_out if skipped is None else spread_out.masked_fill(skipped, 0), *[None] * 6


def _compute_spread(
    grad: Tensor,
    shape: Sequence[int],
    axes: Sequence[int],
    dtype: torch.dtype,
    divisor: Tensor | None,
) -> Tensor:
    return _fake_spread(grad, shape, axes, dtype).copy_(
        _with_axes(rescale(grad, dtype, divisor), axes)
    )


def _fake_spread(
    grad: Tensor, shape: Sequence[int], axes: Sequence[int], dtype: torch.dtype, *_: Any
) -> Tensor:
    return grad.new_empty(shape, dtype=dtype)


def _save_spread(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    grad, _, ctx.axes, _, divisor = inputs
    ctx.dtype = grad.dtype
    ctx.save_for_backward(divisor)


def _spread_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return reduce(grad, ctx.axes, ctx.dtype, False, False, 0, *ctx.saved_tensors), *[None] * 4


# In both, axes ascend, and the divisor is a scalar or has the shape of the sums.
reduce = register(
    "reduce(Tensor x, int[] axes, ScalarType dtype, bool mean, bool skip_nan, int fold, "
    "Tensor? divisor) -> Tensor",
    compute_reduce,
    _fake_reduce,
    _save_reduce,
    _reduce_backward,
)
spread = register(
    "spread(Tensor grad, SymInt[] shape, int[] axes, ScalarType dtype, Tensor? divisor) -> Tensor",
    _compute_spread,
    _fake_spread,
    _save_spread,
    _spread_backward,
)
