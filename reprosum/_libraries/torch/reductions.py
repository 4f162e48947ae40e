"""reprosum::reduce, which sums over axes, and its adjoint reprosum::spread."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from reprosum._engine import reductions
from reprosum._jobs.kinds import MEANS, SKIP_NAN, Reduce
from reprosum._libraries.torch.compat import Context
from reprosum._libraries.torch.memory import NUMPY_DTYPES
from reprosum._libraries.torch.registry import Derivatives, Op, register
from reprosum._libraries.torch.tensors import from_view, view_of


def rescale(x: Tensor, dtype: torch.dtype, divisor: Tensor | None, alpha: complex = 1) -> Tensor:
    """Return alpha * x / divisor, rounded once: torch's casts to 16 bits round twice."""
    if divisor is None and alpha == 1 and not isinstance(alpha, complex) and dtype == x.dtype:
        return x
    counts = None if divisor is None else view_of(divisor)
    array = reductions.reduce(view_of(x), (), NUMPY_DTYPES[dtype], divisor=counts, alpha=alpha)
    return from_view(array)


def for_input(grad: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the part of a gradient that an input of this dtype receives."""
    return grad.real if grad.is_complex() and not dtype.is_complex else grad


def _reduce(
    x: Tensor,
    divisor: Tensor | None,
    axes: Sequence[int],
    dtype: torch.dtype,
    kind: Reduce,
    fold: int,
) -> Tensor:
    counts = None if divisor is None else view_of(divisor)
    result = NUMPY_DTYPES[dtype]
    return from_view(reductions.reduce(view_of(x), tuple(axes), result, kind, fold, counts))


def fake_reduce(
    x: Tensor, divisor: Tensor | None, axes: Sequence[int], dtype: torch.dtype, *_: object
) -> Tensor:
    return x.new_empty([n for axis, n in enumerate(x.shape) if axis not in axes], dtype=dtype)


def _save_reduce(ctx: Context, x: Tensor, divisor: Tensor | None) -> tuple[Tensor | None, ...]:
    ctx.shape, ctx.dtype = x.shape, x.dtype
    ctx.axes, ctx.result_dtype, kind, _ = ctx.rest
    ctx.mean = kind in MEANS
    return x if kind in SKIP_NAN else None, divisor


def _skipped_and_divisor(ctx: Context, like: Tensor) -> tuple[Tensor | None, Tensor | None]:
    """Return which terms a reduction skipped, and what it divided by."""
    x, divisor = ctx.saved_tensors
    skipped = None if x is None else x.isnan()
    if ctx.mean and skipped is None:
        count = math.prod(ctx.shape[axis] for axis in ctx.axes)
        divisor = torch.full((), count, dtype=torch.int64, device=like.device).clamp(min=1)
    elif ctx.mean and ctx.axes and skipped is not None:
        divisor = (~skipped).sum(ctx.axes).clamp(min=1)
    return skipped, divisor


def _reduce_backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
    skipped, divisor = _skipped_and_divisor(ctx, grad)
    to_x = spread(for_input(grad, ctx.dtype), divisor, ctx.axes, ctx.dtype, ctx.shape)
    return to_x if skipped is None else to_x.masked_fill(skipped, 0), None


def _reduce_tangent(ctx: Context, tangent: Tensor, _: object) -> Tensor:
    skipped, divisor = _skipped_and_divisor(ctx, tangent)
    tangent = tangent if skipped is None else tangent.masked_fill(skipped, 0)
    return reduce(tangent, divisor, ctx.axes, ctx.result_dtype, Reduce.SUM, 0)


def _spread(
    grad: Tensor,
    divisor: Tensor | None,
    axes: Sequence[int],
    dtype: torch.dtype,
    shape: Sequence[int],
) -> Tensor:
    shares = rescale(grad, dtype, divisor)
    for axis in axes:
        shares = shares.unsqueeze(axis)
    return grad.new_empty(shape, dtype=dtype).copy_(shares)


def _save_spread(ctx: Context, grad: Tensor, divisor: Tensor | None) -> tuple[Tensor | None, ...]:
    ctx.dtype = grad.dtype
    return (divisor,)


def _spread_backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
    return reduce(grad, *ctx.saved_tensors, ctx.rest[0], ctx.dtype, Reduce.SUM, 0), None


# In both, axes ascend, and the divisor is a scalar or has the shape of the sums.
reduce: Op = register(
    "reduce(Tensor x, Tensor? divisor, int[] axes, ScalarType dtype, int kind, int fold) -> Tensor",
    _reduce,
    fake_reduce,
    Derivatives(_save_reduce, _reduce_backward, _reduce_tangent),
)
spread: Op = register(
    "spread(Tensor grad, Tensor? divisor, int[] axes, ScalarType dtype, SymInt[] shape) -> Tensor",
    _spread,
    lambda grad, divisor, axes, dtype, shape: grad.new_empty(shape, dtype=dtype),
    Derivatives(
        _save_spread,
        _spread_backward,
        lambda ctx, tangent, _: spread(tangent, *ctx.saved_tensors, *ctx.rest),
    ),
)
