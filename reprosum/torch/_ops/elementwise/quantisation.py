"""Fake quantisation, in the steps of torch's CPU kernels, with exact sums for its gradients."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from reprosum.torch._ops.common import DOUBLE, axes_of, converted, total
from reprosum.torch._ops.table import call, recipe, require

# An observer's scale is no smaller than this.
_LEAST_SCALE = 6.1e-5


class _Grid(NamedTuple):
    """The values that a tensor is rounded to.

    The scale and the zero point are float32, and broadcast to the tensor.
    """

    scale: Tensor
    zero: Tensor
    low: int
    high: int

    def levels(self, x: Tensor, adds_first: bool = False) -> Tensor:
        steps = (x if x.dtype == DOUBLE else x.float()) * self.scale.reciprocal()
        return (steps + self.zero).round_() if adds_first else steps.round_() + self.zero

    def holds(self, levels: Tensor) -> Tensor:
        return (levels >= self.low) & (levels <= self.high)

    def steps(self, levels: Tensor) -> Tensor:
        """Return the clamped levels less the zero point. A NaN goes to the lowest level."""
        return levels.nan_to_num(self.low).clamp_(self.low, self.high) - self.zero + 0.0

    def snapped(self, x: Tensor, adds_first: bool = False) -> tuple[Tensor, Tensor]:
        """Return x on the grid, and a mask of where it was in range."""
        levels = self.levels(x, adds_first)
        return (self.steps(levels) * self.scale).to(x.dtype), self.holds(levels)


def _grid(
    x: Tensor, scale: Tensor, zero: Tensor | int, low: int, high: int, axis: int | None = None
) -> _Grid:
    require(x.is_floating_point() and low <= high)
    scale, zero = (torch.as_tensor(y, device=x.device).float() for y in (scale, zero))
    if axis is None:
        return _Grid(scale.reshape(-1)[0], zero.reshape(-1)[0], low, high)
    require(scale.shape == zero.shape == (x.shape[axis],))
    shape = -1, *[1] * (x.ndim - axis % x.ndim - 1)
    return _Grid(scale.view(shape), zero.view(shape), low, high)


@recipe("fake_quantize_per_tensor_affine_cachemask")
def per_tensor(x: Tensor, scale: float, zero: int, low: int, high: int) -> tuple[Tensor, Tensor]:
    require(low <= zero <= high)
    return _grid(x, torch.tensor(scale, dtype=DOUBLE, device="cpu"), zero, low, high).snapped(x)


@recipe("_fake_quantize_per_tensor_affine_cachemask_tensor_qparams")
def if_enabled(
    x: Tensor, scale: Tensor, zero: Tensor, is_enabled: Tensor, low: int, high: int
) -> tuple[Tensor, Tensor]:
    if not is_enabled:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    return _grid(x, scale, zero, low, high).snapped(x)


@recipe("fake_quantize_per_channel_affine_cachemask")
def per_channel(
    x: Tensor, scale: Tensor, zero: Tensor, axis: int, low: int, high: int
) -> tuple[Tensor, Tensor]:
    require(scale.dtype != DOUBLE and zero.dtype in (torch.int32, torch.float32, torch.float16))
    require(zero.is_floating_point() or ((zero >= low) & (zero <= high)).all())
    return _grid(x, scale, zero, low, high, axis).snapped(x, zero.is_floating_point())


def _learnt_grid(
    x: Tensor, scale: Tensor, zero: Tensor, axis: int | None, low: int, high: int
) -> _Grid:
    return _grid(x, scale, zero.round().clamp(low, high), low, high, axis)


@recipe("_fake_quantize_learnable_per_channel_affine")
def learnable(
    x: Tensor, scale: Tensor, zero: Tensor, axis: int | None, low: int, high: int, _: float = 1
) -> Tensor:
    return _learnt_grid(x, scale, zero, axis, low, high).snapped(x)[0]


@recipe("_fake_quantize_learnable_per_channel_affine_backward")
def learnable_backward(
    grad: Tensor,
    x: Tensor,
    scale: Tensor,
    zero: Tensor,
    axis: int | None,
    low: int,
    high: int,
    factor: float = 1,
) -> tuple[Tensor, ...]:
    grid = _learnt_grid(x, scale, zero, axis, low, high)
    levels, scaled_grad = grid.levels(x), grad.to(DOUBLE) * factor
    is_inside, steps = grid.holds(levels), grid.steps(levels).to(DOUBLE)
    to_scale = scaled_grad * torch.where(
        is_inside, steps - x.to(DOUBLE) / grid.scale.expand_as(x), steps
    )
    to_zero = (-scaled_grad * grid.scale).masked_fill_(is_inside, 0)
    axes = [each for each in range(x.ndim) if axis is None or each != axis % x.ndim]
    sums = (total(terms, axes, scale.dtype).view(-1) for terms in (to_scale, to_zero))
    return grad * is_inside, *sums


recipe("_fake_quantize_learnable_per_tensor_affine")(
    lambda x, scale, zero, *rest: learnable(x, scale, zero, None, *rest)
)
recipe("_fake_quantize_learnable_per_tensor_affine_backward")(
    lambda grad, x, scale, zero, *rest: learnable_backward(grad, x, scale, zero, None, *rest)
)


def _fitted_parameters(
    least: float, most: float, low: int, high: int, is_symmetric: bool
) -> list[float]:
    """Return the scale and the zero point that cover a range, and zero."""
    require(-math.inf < least <= most < math.inf)
    half, is_centred = (high - low) // 2, is_symmetric and least < 0 < most
    scale = (max(most, 0) - min(least, 0)) / (high - low)
    scale = max(-least / (half + 1), most / half) if is_centred else scale
    scale = scale if scale * torch.finfo(torch.float32).max > 1 else 0.1
    zero = (low + high) / 2 if is_centred else low - min(least, 0) / scale
    return [max(scale, _LEAST_SCALE), round(min(max(zero, low), high))]


@recipe("_fused_moving_avg_obs_fq_helper")
def observe_and_quantise(
    x: Tensor,
    observes: Tensor,
    quantises: Tensor,
    least: Tensor,
    most: Tensor,
    scale: Tensor,
    zero: Tensor,
    rate: float,
    low: int,
    high: int,
    axis: int,
    has_channels: bool = False,
    is_symmetric: bool = False,
) -> tuple[Tensor, Tensor]:
    rows = (
        x.movedim(axes_of(x, axis), [0]).reshape(x.shape[axis], -1)
        if has_channels
        else x.reshape(1, -1)
    )
    if has_channels and least.numel() == 0:
        for each, start in (least, math.inf), (most, -math.inf), (scale, 1), (zero, 0):
            each.resize_(len(rows)).fill_(start)
    if observes:
        for running, seen in zip((least, most), call("aminmax", rows, dim=1), strict=True):
            seen = converted(seen, running.dtype).view(running.shape)
            running.copy_(torch.where(running.isinf(), seen, running + rate * (seen - running)))
    if not quantises:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    ranges = zip(least.view(-1).tolist(), most.view(-1).tolist(), strict=True)
    found = [_fitted_parameters(*each, low, high, is_symmetric) for each in ranges]
    for each, values in zip(
        (scale, zero), torch.tensor(found, dtype=DOUBLE, device="cpu").T, strict=True
    ):
        each.copy_(values.view(each.shape))
    return _grid(x, scale, zero, low, high, axis if has_channels else None).snapped(x)
