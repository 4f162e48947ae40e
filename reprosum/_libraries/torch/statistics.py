"""reprosum::cumsum, and reprosum::moment for var and norm.

The gradients of var and norm are fixed recipes in float64, of exact sums and single IEEE
operations on real numbers, so they too are the same everywhere.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from reprosum._engine import statistics
from reprosum._jobs.kinds import Reduce
from reprosum._libraries.torch.compat import Context
from reprosum._libraries.torch.memory import NUMPY_DTYPES
from reprosum._libraries.torch.reductions import fake_reduce, for_input, reduce, spread
from reprosum._libraries.torch.registry import Derivatives, Op, register
from reprosum._libraries.torch.tensors import from_view, view_of


def _save_cumsum(ctx: Context, x: Tensor) -> tuple[Tensor | None, ...]:
    ctx.dtype = x.dtype
    return ()


def _cumsum_backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
    dim = ctx.rest[0]
    return (cumsum(for_input(grad, ctx.dtype).flip(dim), dim, ctx.dtype).flip(dim),)


def _moment(
    x: Tensor, axes: Sequence[int], dtype: torch.dtype, kind: Reduce, ddof: float
) -> Tensor:
    return from_view(statistics.moment(view_of(x), tuple(axes), NUMPY_DTYPES[dtype], kind, ddof))


def _convert(x: Tensor, dtype: torch.dtype) -> Tensor:
    return spread(x, None, (), dtype, x.shape)


def _real_float64(x: Tensor) -> Tensor:
    """Widen x, with a last axis for the parts of a complex number."""
    return _convert(torch.stack([x.real, x.imag], -1) if x.is_complex() else x, torch.float64)


def _slopes(ctx: Context, x: Tensor) -> tuple[Tensor, Sequence[int]]:
    """Return the derivative by each real number in x, and the axes that share an output."""
    axes, _, kind, ddof = ctx.rest
    reals, all_axes = _real_float64(x), (*axes, x.ndim) if x.is_complex() else axes
    if kind == Reduce.NORM:
        norm = moment(reals, all_axes, torch.float64, Reduce.NORM, 0.0)
        return reals / spread(
            norm.masked_fill(norm == 0, 1), None, all_axes, reals.dtype, reals.shape
        ), all_axes
    mean = reduce(reals, None, axes, reals.dtype, Reduce.MEAN, 0)
    count = torch.full(
        (), math.prod(x.shape[axis] for axis in axes), dtype=reals.dtype, device=x.device
    )
    half = ((count - ddof) * 0.5).masked_fill(count <= ddof, math.nan)
    if kind == Reduce.DEVIATION:  # as in torch, the slope at zero is zero
        root = moment(
            _convert(x, torch.complex128) if x.is_complex() else reals,
            axes,
            torch.float64,
            kind,
            ddof,
        )
        half = half * spread(
            (root + root).masked_fill(root == 0, 1), None, all_axes, reals.dtype, reals.shape
        )
    return (reals - spread(mean, None, axes, reals.dtype, reals.shape)) / half, all_axes


def _moment_backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
    (x,) = ctx.saved_tensors  # a checkpoint allows one reading
    slopes, axes = _slopes(ctx, x)
    to_x = slopes * spread(for_input(grad, slopes.dtype), None, axes, slopes.dtype, slopes.shape)
    return (_convert(torch.complex(*to_x.unbind(-1)) if x.is_complex() else to_x, x.dtype),)


def _moment_tangent(ctx: Context, tangent: Tensor) -> Tensor:
    slopes, axes = _slopes(ctx, *ctx.saved_tensors)
    return reduce(slopes * _real_float64(tangent), None, axes, ctx.rest[1], Reduce.SUM, 0)


cumsum: Op = register(
    "cumsum(Tensor x, int dim, ScalarType dtype) -> Tensor",
    lambda x, dim, dtype: from_view(statistics.cumsum(view_of(x), dim, NUMPY_DTYPES[dtype])),
    lambda x, dim, dtype: x.new_empty(x.shape, dtype=dtype),
    Derivatives(_save_cumsum, _cumsum_backward, lambda ctx, tangent: cumsum(tangent, *ctx.rest)),
)
moment: Op = register(
    "moment(Tensor x, int[] axes, ScalarType dtype, int kind, float ddof) -> Tensor",
    _moment,
    lambda x, axes, dtype, *_: fake_reduce(x, None, axes, dtype),
    Derivatives(lambda ctx, x: (x,), _moment_backward, _moment_tangent),
)
