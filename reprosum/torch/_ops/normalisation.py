"""Layer, batch and group norm: exact means and variances in float64, and one formula."""

import math
from typing import Any

import torch
from torch import Tensor

from reprosum._core.elementwise import arithmetic, layers
from reprosum._jobs.kinds import Reduce
from reprosum._libraries.torch import reductions, statistics
from reprosum.torch._ops.common import HALVES, WIDE, apply, formatted_like, rounded, total
from reprosum.torch._ops.table import composite, recipe, require

Maybe = Tensor | None


def _mean(x: Tensor, axes: list[int]) -> Tensor:
    mean = reductions.reduce(x, None, axes, WIDE, Reduce.MEAN, 0)
    return mean.view([1 if axis in axes else size for axis, size in enumerate(x.shape)])


def _moments(x: Tensor, axes: list[int]) -> tuple[Tensor, Tensor]:
    mean = _mean(x, axes)
    return mean, statistics.moment(x, axes, WIDE, Reduce.VARIANCE, 0.0).view(mean.shape)


def _shaped(parameter: Maybe, shape: list[int], default: float) -> Any:
    require(parameter is None or parameter.numel() == math.prod(shape))
    return default if parameter is None else parameter.reshape(shape)


def _normalise(
    x: Tensor, mean: Tensor, variance: Tensor, epsilon: float, shape: list[int], *parameters: Maybe
) -> Any:
    """Return the result, and two statistics to save, which are at least float32, as on CUDA."""
    saved = torch.float32 if x.dtype in HALVES else x.dtype
    require(all(each is None or each.dtype in (x.dtype, saved) for each in parameters))
    inverse = apply(layers.inverse_deviation, variance, epsilon, dtype=WIDE)
    weight, bias = (
        _shaped(each, shape, default) for each, default in zip(parameters, (1, 0), strict=True)
    )
    return (
        apply(layers.normalise, x, mean, inverse, weight, bias),
        rounded(mean, saved),
        rounded(inverse, saved),
    )


def _gradients(
    grad: Tensor,
    x: Tensor,
    axes: list[int],
    inverse: Tensor,
    weight: Maybe,
    shape: list[int],
    wanted: list[bool],
    mean: Maybe = None,
) -> list[Maybe]:
    """shape is the weight's, with x's dimensions. A mean is given only if it is a constant."""
    unit = apply(
        layers.normalise, x, _mean(x, axes) if mean is None else mean, inverse, 1, 0, dtype=WIDE
    )
    shared = [axis for axis, size in enumerate(shape) if size == 1]
    dtype = (x if weight is None else weight).dtype
    found: list[Maybe] = [None] * 3
    if wanted[0]:
        scaled = apply(arithmetic.times, grad, _shaped(weight, shape, 1), 1, dtype=WIDE)
        means = (_mean(scaled, axes), _mean(scaled * unit, axes)) if mean is None else (0, 0)
        found[0] = apply(layers.normalise_slope, scaled, unit, *means, inverse, dtype=x.dtype)
    if wanted[1]:
        found[1] = total(apply(arithmetic.times, unit, grad, 1), shared, dtype).view(-1)
    if wanted[2]:
        found[2] = total(grad, shared, dtype).view(-1)
    return found


@recipe("native_layer_norm")
def layer_norm(x: Tensor, shape: list[int], weight: Maybe, bias: Maybe, epsilon: float) -> Any:
    require(
        shape and all(y is None or list(y.shape[-len(shape) :]) == shape for y in (x, weight, bias))
    )
    axes = list(range(x.ndim - len(shape), x.ndim))
    out, *saved = _normalise(x, *_moments(x, axes), epsilon, shape, weight, bias)
    return out.contiguous(), *saved


@recipe("native_layer_norm_backward")
def layer_norm_backward(
    grad: Tensor,
    x: Tensor,
    shape: list[int],
    mean: Tensor,
    inverse: Tensor,
    weight: Maybe,
    bias: Maybe,
    wanted: list[bool],
) -> Any:
    axes, full = list(range(x.ndim - len(shape), x.ndim)), [1] * (x.ndim - len(shape)) + shape
    to_x, *others = _gradients(grad, x, axes, inverse, weight, full, wanted)
    return to_x if to_x is None else to_x.contiguous(), *(
        y if y is None else y.view(shape) for y in others
    )


def _by_channel(x: Tensor) -> tuple[list[int], list[int]]:
    return [0, *range(2, x.ndim)], [1, x.shape[1], *[1] * (x.ndim - 2)]


@recipe("native_batch_norm", "_native_batch_norm_legit")
def batch_norm(x: Tensor, weight: Maybe, bias: Maybe, *rest: Any) -> Any:
    (axes, shape), (*running, is_training, momentum, epsilon) = _by_channel(x), rest
    if not is_training:
        require(len(running) == 2 and running[0] is not None and running[1] is not None)
        mean, variance = (_shaped(each, shape, 0) for each in running)
        out, saved, _ = _normalise(x, mean, variance, epsilon, shape, weight, bias)
        return formatted_like(out, x), saved.new_empty(0), saved.new_empty(0)
    require(x.numel() and all(each is None or each.shape == x.shape[1:2] for each in running))
    (mean, variance), count = _moments(x, axes), x.numel() // x.shape[1]
    out, *saved = _normalise(x, mean, variance, epsilon, shape, weight, bias)
    unbiased = apply(arithmetic.scaled_difference, variance, 0, count, count - 1)
    for each, statistic in zip(running, (mean, unbiased), strict=False):
        if each is not None:
            each.copy_(apply(arithmetic.lerp, each, statistic.view(-1), momentum))
    return formatted_like(out, x), *(each.view(-1) for each in saved)


@recipe("native_batch_norm_backward")
def batch_norm_backward(
    grad: Tensor,
    x: Tensor,
    weight: Maybe,
    running_mean: Tensor,
    running_variance: Tensor,
    mean: Tensor,
    inverse: Tensor,
    is_training: bool,
    epsilon: float,
    wanted: list[bool],
) -> Any:
    (axes, shape), fixed = _by_channel(x), None
    if not is_training:
        inverse = apply(layers.inverse_deviation, running_variance, epsilon, dtype=WIDE)
        fixed = running_mean.view(shape)
    to_x, *others = _gradients(grad, x, axes, inverse.view(shape), weight, shape, wanted, fixed)
    return to_x if to_x is None else formatted_like(to_x, x), *others


@composite("batch_norm", when=lambda x, *_: x.numel() > 0)
def without_cudnn(*arguments: Any) -> Tensor:
    return torch.native_batch_norm(*arguments[:-1])[0]


def _grouped(x: Tensor, groups: int) -> tuple[Tensor, list[int], list[int]]:
    x = x.unflatten(1, (groups, x.shape[1] // groups))
    return x, list(range(2, x.ndim)), [1, *x.shape[1:3], *[1] * (x.ndim - 3)]


@recipe("native_group_norm")
def group_norm(x: Tensor, weight: Maybe, bias: Maybe, *sizes: Any) -> Any:
    *_, groups, epsilon = sizes
    grouped, axes, shape = _grouped(x, groups)
    out, *saved = _normalise(grouped, *_moments(grouped, axes), epsilon, shape, weight, bias)
    return formatted_like(out.flatten(1, 2), x), *(each.view(len(x), groups) for each in saved)


@recipe("native_group_norm_backward")
def group_norm_backward(
    grad: Tensor, x: Tensor, mean: Tensor, inverse: Tensor, weight: Maybe, *sizes: Any
) -> Any:
    *_, groups, wanted = sizes
    (grouped, axes, shape), grad = _grouped(x, groups), _grouped(grad, groups)[0]
    inverse = inverse.view(*inverse.shape, *[1] * len(axes))
    to_x, *others = _gradients(grad, grouped, axes, inverse, weight, shape, wanted)
    return to_x if to_x is None else formatted_like(to_x.flatten(1, 2), x), *others
