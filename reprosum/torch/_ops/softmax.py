"""softmax and its relatives: exponentials in float64, and their exact sum."""

import math

import torch
from torch import Tensor

from reprosum._core.elementwise import arithmetic, functions, layers
from reprosum.torch._ops.common import WIDE, apply, axes_of, converted, floating, total
from reprosum.torch._ops.table import always, recipe


def _peaks(x: Tensor, axes: list[int]) -> Tensor:
    """The sign of a zero here changes nothing."""
    if x.numel() == 0:
        return x.new_zeros([1 if axis in axes else size for axis, size in enumerate(x.shape)])
    return x.amax(axes, keepdim=True)


def _log_total(x: Tensor, peaks: Tensor, axes: list[int]) -> Tensor:
    return apply(
        functions.log, total(apply(layers.exp_of_difference, x, peaks, dtype=WIDE), axes, WIDE)
    )


def _softmax(x: Tensor, peaks: Tensor, axes: list[int], dtype: torch.dtype) -> Tensor:
    terms = apply(layers.exp_of_difference, x, peaks, dtype=WIDE)
    return apply(
        arithmetic.scaled_difference, terms, 0, 1, total(terms, axes, WIDE), dtype=dtype
    ).contiguous()


@recipe("_softmax")
def softmax(x: Tensor, dim: int, widens: bool) -> Tensor:
    axes = axes_of(x, dim)
    return _softmax(x, _peaks(x, axes), axes, torch.float32 if widens else x.dtype)


@recipe("_safe_softmax")
def safe_softmax(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """A row that is all -inf gives zeros."""
    x, axes = converted(x, dtype), axes_of(x, dim)
    peaks = _peaks(x, axes)
    out, is_masked = _softmax(x, peaks, axes, x.dtype), peaks == -math.inf
    return out.masked_fill_(is_masked, 0) if is_masked.any() else out


@recipe("_softmax_backward_data")
def softmax_backward(grad: Tensor, out: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    mean = total(apply(arithmetic.times, grad, out, 1, dtype=WIDE), axes_of(out, dim), WIDE)
    slope = apply(arithmetic.scaled_difference, grad, mean, out, 1, dtype=out.dtype)
    return slope.to(dtype).contiguous()  # CUDA fuses a widening cast, which the CPU undoes after


@recipe("_log_softmax")
def log_softmax(x: Tensor, dim: int, widens: bool) -> Tensor:
    axes, dtype = axes_of(x, dim), torch.float32 if widens else x.dtype
    peaks = _peaks(x, axes)
    return apply(layers.less_both, x, peaks, _log_total(x, peaks, axes), dtype=dtype).contiguous()


@recipe("_log_softmax_backward_data")
def log_softmax_backward(grad: Tensor, out: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    sums = total(grad, axes_of(out, dim), WIDE)
    return apply(layers.log_softmax_slope, grad, out, sums, dtype=out.dtype).to(dtype).contiguous()


@recipe("logsumexp", when=always)
def logsumexp(x: Tensor, dim: list[int], keepdim: bool = False) -> Tensor:
    x, axes = x.to(floating(x)), axes_of(x, dim)
    peaks = _peaks(x.real, axes).nan_to_num(math.nan, 0, 0)
    out = apply(arithmetic.add_multiple, peaks, _log_total(x, peaks, axes), 1).contiguous()
    return out if keepdim else out.squeeze(axes)
