"""softmax and its relatives: exponentials in float64, and their exact sum."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from reprosum._core.elementwise import arithmetic, functions, layers
from reprosum._libraries.torch.tensors import plain_view, view_of
from reprosum.cpu.layers import softmax as fused
from reprosum.torch._ops.captures import may_hold
from reprosum.torch._ops.common import (
    FLOATS,
    WIDE,
    apply,
    axes_of,
    converted,
    floating,
    in_one_plan,
    total,
)
from reprosum.torch._ops.table import always, recipe

# The fused kernels pay for each row, so many short rows are quicker in separate steps.
MIN_FUSED_ROW, FEW_ROWS = 8, 4096


def _fused(
    tensors: tuple[Tensor, ...], axes: list[int], dtype: torch.dtype, function: Any, *options: Any
) -> Any:
    """Return the result of a fused function, or None if it does not suit."""
    shape, size, views = tensors[0].shape, tensors[0].numel(), []
    if axes != [len(shape) - 1] or not size or dtype == WIDE or dtype not in FLOATS:
        return None
    if shape[-1] < MIN_FUSED_ROW and size > FEW_ROWS * shape[-1]:
        return None
    for x in tensors:
        views.append(view := plain_view(x))
        if view is None or x.dtype != dtype or view.shape != shape or not x.is_contiguous():
            return None
    out = torch.empty_like(tensors[0])
    return out if function(*views, view_of(out), *options) else None


def _peaks(x: Tensor, axes: list[int]) -> Tensor:
    """The sign of a zero here changes nothing."""
    if x.numel() == 0:
        return x.new_zeros([1 if axis in axes else size for axis, size in enumerate(x.shape)])
    return x.amax(axes, keepdim=True)


def _log_total(x: Tensor, peaks: Tensor, axes: Sequence[int]) -> Tensor:
    return apply(
        functions.log, total(apply(layers.exp_of_difference, x, peaks, dtype=WIDE), axes, WIDE)
    )


def _shares(x: Tensor, peaks: Tensor, axes: Sequence[int], dtype: torch.dtype) -> Tensor:
    terms = apply(layers.exp_of_difference, x, peaks, dtype=WIDE)
    return apply(arithmetic.scaled_difference, terms, 0, 1, total(terms, axes, WIDE), dtype=dtype)


def _log_shares(x: Tensor, peaks: Tensor, axes: Sequence[int], dtype: torch.dtype) -> Tensor:
    return apply(layers.less_both, x, peaks, _log_total(x, peaks, axes), dtype=dtype)


def _forward(is_log: bool, x: Tensor, dim: int, widens: bool) -> Tensor:
    axes, dtype = axes_of(x, dim), torch.float32 if widens else x.dtype
    out: Tensor | None = _fused((x,), axes, dtype, fused.softmax, is_log, math.nan)
    if out is None:
        steps = _log_shares if is_log else _shares
        out = in_one_plan(steps, (x, _peaks(x, axes)), tuple(axes), dtype)
    return out.contiguous()


recipe("_softmax")(functools.partial(_forward, False))
recipe("_log_softmax")(functools.partial(_forward, True))


@recipe("_safe_softmax")
def safe_softmax(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Any:
    """A row that is all -inf gives zeros."""
    x, axes = converted(x, dtype), axes_of(x, dim)
    if (out := _fused((x,), axes, x.dtype, fused.softmax, False, 0.0)) is not None:
        return out
    peaks = _peaks(x, axes)
    out = in_one_plan(_shares, (x, peaks), tuple(axes), x.dtype).contiguous()
    is_masked = peaks == -math.inf
    return out.masked_fill_(is_masked, 0) if may_hold(is_masked) else out


def _slopes(grad: Tensor, out: Tensor, axes: Sequence[int]) -> Tensor:
    mean = total(apply(arithmetic.times, grad, out, 1, dtype=WIDE), axes, WIDE)
    return apply(arithmetic.scaled_difference, grad, mean, out, 1, dtype=out.dtype)


@recipe("_softmax_backward_data")
def softmax_backward(grad: Tensor, out: Tensor, dim: int, dtype: torch.dtype) -> Any:
    axes = axes_of(out, dim)
    if (slope := _fused((grad, out), axes, out.dtype, fused.slopes)) is None:
        slope = in_one_plan(_slopes, (grad, out), tuple(axes))
    return slope.to(dtype).contiguous()  # CUDA fuses a widening cast, which the CPU undoes after


def _log_slopes(grad: Tensor, out: Tensor, axes: Sequence[int]) -> Tensor:
    return apply(layers.log_softmax_slope, grad, out, total(grad, axes, WIDE), dtype=out.dtype)


@recipe("_log_softmax_backward_data")
def log_softmax_backward(grad: Tensor, out: Tensor, dim: int, dtype: torch.dtype) -> Any:
    return in_one_plan(_log_slopes, (grad, out), tuple(axes_of(out, dim))).to(dtype).contiguous()


@recipe("logsumexp", when=always)
def logsumexp(x: Tensor, dim: list[int], keepdim: bool = False) -> Tensor:
    x, axes = x.to(floating(x)), axes_of(x, dim)
    peaks = _peaks(x.real, axes).nan_to_num(math.nan, 0, 0)
    out = apply(arithmetic.add_multiple, peaks, _log_total(x, peaks, axes), 1).contiguous()
    return out if keepdim else out.squeeze(axes)
