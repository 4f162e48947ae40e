"""softmax and its relatives: exponentials in float64, and their exact sum."""

import math

import torch
from torch import Tensor

from reprosum._core.elementwise import arithmetic, functions, layers, pooled
from reprosum._core.elementwise.pooled import RowFormula
from reprosum._engine.backends import backend_of
from reprosum._libraries.torch.tensors import view_of
from reprosum.torch._ops.common import (
    DOUBLE,
    apply,
    axes_of,
    converted,
    floating,
    require_dense_floats,
    rounded,
    total,
)
from reprosum.torch._ops.table import always, recipe, require


def _along(formula: RowFormula, dim: int, x: Tensor, y: Tensor | None = None) -> Tensor:
    """Apply a formula to the lines along one axis. The result has the dtype of y, or else of x."""
    require_dense_floats(x, y)
    if y is not None and y.dtype != x.dtype:
        return rounded(_along(formula, dim, x.to(DOUBLE), y.to(DOUBLE)), y.dtype)
    if x.ndim == 0:
        require(dim in (0, -1))
        return _along(formula, 0, x[None], y if y is None else y[None])[0]
    if dim != -1 and dim != x.ndim - 1:
        out = _along(formula, -1, x.movedim(dim, -1), y if y is None else y.movedim(dim, -1))
        return out.movedim(-1, dim).contiguous()
    require(y is None or y.shape == x.shape)
    x = x.contiguous()
    out, view = torch.empty_like(x), view_of(x)
    if view.size:
        other = None if y is None else view_of(y.contiguous())
        backend_of(view).map_rows(formula, view, other, view_of(out))
    return out


@recipe("_softmax")
def softmax(x: Tensor, dim: int, widens: bool) -> Tensor:
    return _along(pooled.SOFTMAX, dim, x.float() if widens else x)


@recipe("_log_softmax")
def log_softmax(x: Tensor, dim: int, widens: bool) -> Tensor:
    return _along(pooled.LOG_SOFTMAX, dim, x.float() if widens else x)


@recipe("_safe_softmax")
def safe_softmax(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    return _along(pooled.SAFE_SOFTMAX, dim, converted(x, dtype))


@recipe("_softmax_backward_data")
def softmax_backward(grad: Tensor, out: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    """Return the input's gradient in dtype.

    CUDA fuses a widening cast into the softmax, which the CPU undoes after.
    """
    return _along(pooled.SLOPES, dim, grad, out).to(dtype)


@recipe("_log_softmax_backward_data")
def log_softmax_backward(grad: Tensor, out: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    return _along(pooled.LOG_SLOPES, dim, grad, out).to(dtype)


@recipe("logsumexp", when=always)
def logsumexp(x: Tensor, dim: list[int], keepdim: bool = False) -> Tensor:
    x, axes = x.to(floating(x)), axes_of(x, dim)
    peaks = x.real.amax(axes, keepdim=True) if x.numel() else total(x.real, axes, x.real.dtype)
    peaks = peaks.nan_to_num(math.nan, 0, 0)
    sums = total(apply(layers.exp_of_difference, x, peaks, dtype=DOUBLE), axes, DOUBLE)
    out = apply(arithmetic.add_multiple, peaks, apply(functions.log, sums), 1).contiguous()
    return out if keepdim else out.squeeze(axes)
