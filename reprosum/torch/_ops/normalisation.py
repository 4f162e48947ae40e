"""Layer, batch and group norm: exact means and variances in float64, and one formula."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from reprosum._core.elementwise import arithmetic, layers
from reprosum._jobs.kinds import Reduce
from reprosum._libraries.torch import reductions, statistics
from reprosum._libraries.torch.tensors import NUMPY_DTYPES, plain_view, view_of
from reprosum.cpu.layers import norms
from reprosum.torch._ops.common import (
    FLOATS,
    HALVES,
    WIDE,
    apply,
    formatted_like,
    in_one_plan,
    rounded,
    total,
)
from reprosum.torch._ops.table import Unsupported, composite, recipe, require

Maybe = Tensor | None
Sizes = tuple[int, ...]

_NOT_RUNNING = None, None, 0.0


def _shape_of_statistics(x: Tensor, axes: Sizes) -> list[int]:
    shape = list(x.shape)
    for axis in axes:
        shape[axis] = 1
    return shape


def mean_of(x: Tensor, axes: Sizes) -> Tensor:
    mean = reductions.reduce(x, None, axes, WIDE, Reduce.MEAN, 0)
    return mean.view(_shape_of_statistics(x, axes))


def _moments(x: Tensor, axes: Sizes) -> tuple[Tensor, Tensor]:
    mean = mean_of(x, axes)
    return mean, statistics.moment(x, axes, WIDE, Reduce.VARIANCE, 0.0).view(mean.shape)


def _shaped(parameter: Maybe, shape: Sizes, default: float) -> Any:
    if parameter is not None and parameter.layout is not torch.strided:
        raise Unsupported("for sparse tensors")
    require(parameter is None or parameter.numel() == math.prod(shape))
    return default if parameter is None else parameter.reshape(shape)


def _normalise(
    x: Tensor, mean: Tensor, variance: Tensor, epsilon: float, shape: Sizes, *parameters: Maybe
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


def _by_own_moments(
    x: Tensor, weight: Maybe, bias: Maybe, epsilon: float, axes: Sizes, shape: Sizes
) -> Any:
    return _normalise(x, *_moments(x, axes), epsilon, shape, weight, bias)


def _bits_of(x: Tensor, axes: Sizes, shape: Sizes) -> tuple[int, int]:
    """Return the kernels' `summed` and `own`."""
    summed = own = 0
    for axis in axes:
        summed |= 1 << axis
    for axis, size in enumerate(shape, x.ndim - len(shape)):
        own |= (size != 1) << axis
    return summed, own


def _flat_views(tensors: Sequence[Maybe], count: int, dtypes: Any) -> list[Any] | None:
    """Return None if one does not suit the kernels."""
    views = []
    for x in tensors:
        view = None if x is None else plain_view(x)
        if x is not None and (view is None or view.size != count or x.dtype not in dtypes):
            return None
        views.append(view if view is None or view.ndim == 1 else view.reshape(-1))
    return views


def _fused(
    x: Tensor, parameters: Any, epsilon: float, axes: Sizes, shape: Sizes, running: Any = None
) -> Any:
    """Do as _by_own_moments in one kernel, or return None. running is as norms.Running."""
    saved, count = torch.float32 if x.dtype in HALVES else x.dtype, math.prod(shape)
    view, views = plain_view(x), _flat_views(parameters, count, (x.dtype, saved))
    if view is None or views is None or x.dtype not in FLOATS:
        return None
    updated: Any = _NOT_RUNNING
    if running is not None:
        found = _flat_views(running[:2], count, FLOATS)
        if found is None or any(y is None or not y.flags.c_contiguous for y in found):
            return None
        updated = *found, running[2]
    kept, out = _shape_of_statistics(x, axes), torch.empty_like(x)
    mean, inverse = np.empty(kept, NUMPY_DTYPES[saved]), np.empty(kept, NUMPY_DTYPES[saved])
    results = view_of(out), mean.reshape(-1), inverse.reshape(-1)
    if norms.normalise[()].run(
        (view, *_bits_of(x, axes, shape), *views, epsilon, *results, updated)
    ):
        return None
    return out, torch.from_numpy(mean), torch.from_numpy(inverse)


def _normalised(
    x: Tensor, weight: Maybe, bias: Maybe, epsilon: float, axes: Sizes, shape: Sizes
) -> Any:
    found = _fused(x, (weight, bias), epsilon, axes, shape)
    return found or in_one_plan(_by_own_moments, (x, weight, bias, epsilon), axes, shape)


def _fused_gradients(
    grad: Tensor, x: Tensor, inverse: Tensor, weight: Maybe, axes: Sizes, shape: Sizes, wanted: Any
) -> Any:
    kept, count = _shape_of_statistics(x, axes), math.prod(shape)
    like = x if weight is None else weight
    inverses, weights = (
        _flat_views([inverse], math.prod(kept), FLOATS),
        _flat_views([weight], count, FLOATS),
    )
    is_alike = grad.shape == x.shape and grad.dtype == x.dtype and list(inverse.shape) == kept
    if not (inverses and weights and is_alike and x.dtype in FLOATS):
        return None
    if not (x.is_contiguous() or x.movedim(1, -1).is_contiguous()):
        x = x.contiguous()
    if grad.stride() != x.stride():
        grad = torch.empty_like(x).copy_(grad)
    outs = [like.new_empty(count) if is_wanted else None for is_wanted in wanted[1:]]
    outs.insert(0, torch.empty_like(x) if wanted[0] else None)
    given = view_of(grad), view_of(x), *_bits_of(x, axes, shape), *inverses, *weights
    results = [y if y is None else view_of(y) for y in outs]
    return None if norms.gradients[()].run((*given, *results)) else outs


def _gradients(
    grad: Tensor,
    x: Tensor,
    axes: Sizes,
    inverse: Tensor,
    weight: Maybe,
    shape: Sizes,
    wanted: list[bool],
    mean: Maybe = None,
) -> Any:
    """shape is the weight's, with x's dimensions. A mean is given only if it is a constant."""
    if mean is None and (fused := _fused_gradients(grad, x, inverse, weight, axes, shape, wanted)):
        return fused
    if mean is not None:
        return gradients_about(grad, x, (mean, inverse), weight, shape, wanted, lambda *_: (0, 0))

    def average(*terms: Tensor) -> list[Tensor]:
        return [mean_of(each, axes) for each in terms]

    return gradients_about(grad, x, (mean_of(x, axes), inverse), weight, shape, wanted, average)


def gradients_about(
    grad: Tensor,
    x: Tensor,
    statistics: tuple[Tensor, Tensor],
    weight: Maybe,
    shape: Sizes,
    wanted: Sequence[bool],
    average: Callable[[Tensor, Tensor], Any],
) -> list[Maybe]:
    """The statistics are the mean and the inverse deviation. `average` gives two tensors' means."""
    unit, inverse = apply(layers.normalise, x, *statistics, 1, 0, dtype=WIDE), statistics[1]
    shared = [axis for axis, size in enumerate(shape) if size == 1]
    dtype = (x if weight is None else weight).dtype
    found: list[Maybe] = [None] * 3
    if wanted[0]:
        scaled = apply(arithmetic.times, grad, _shaped(weight, shape, 1), 1, dtype=WIDE)
        means = average(scaled, scaled * unit)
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
    axes = tuple(range(x.ndim - len(shape), x.ndim))
    out, *saved = _normalised(x, weight, bias, epsilon, axes, tuple(shape))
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
    axes, full = tuple(range(x.ndim - len(shape), x.ndim)), (*[1] * (x.ndim - len(shape)), *shape)
    to_x, *others = _gradients(grad, x, axes, inverse, weight, full, wanted)
    return to_x if to_x is None else to_x.contiguous(), *(
        y if y is None else y.view(shape) for y in others
    )


def by_channel(x: Tensor) -> tuple[Sizes, Sizes]:
    return (0, *range(2, x.ndim)), (1, x.shape[1], *[1] * (x.ndim - 2))


def _by_running_moments(x: Tensor, weight: Maybe, bias: Maybe, *rest: Any) -> Any:
    (*running, epsilon), shape = rest, by_channel(x)[1]
    mean, variance = (_shaped(each, shape, 0) for each in running)
    return _normalise(x, mean, variance, epsilon, shape, weight, bias)[0]


def _by_batch_moments(x: Tensor, *rest: Any) -> Any:
    return by_given_moments(x, _moments(x, by_channel(x)[0]), x.numel() // x.shape[1], *rest)


def by_given_moments(x: Tensor, moments: tuple[Tensor, Tensor], count: int, *rest: Any) -> Any:
    """Return the result, two statistics to save, and the new running ones."""
    (mean, variance), shape = moments, by_channel(x)[1]
    weight, bias, *running, momentum, epsilon = rest
    out, *saved = _normalise(x, mean, variance, epsilon, shape, weight, bias)
    unbiased = apply(arithmetic.scaled_difference, variance, 0, count, count - 1)
    updated = [
        each if each is None else apply(arithmetic.lerp, each, statistic.view(-1), momentum)
        for each, statistic in zip(running, (mean, unbiased), strict=False)
    ]
    return out, *(each.view(-1) for each in saved), *updated


@recipe("native_batch_norm", "_native_batch_norm_legit")
def batch_norm(x: Tensor, weight: Maybe, bias: Maybe, *rest: Any) -> Any:
    *running, is_training, momentum, epsilon = rest
    if not is_training:
        require(len(running) == 2 and running[0] is not None and running[1] is not None)
        out = in_one_plan(_by_running_moments, (x, weight, bias, *running, epsilon))
        dtype = torch.float32 if x.dtype in HALVES else x.dtype
        return formatted_like(out, x), *(running[0].new_empty(0, dtype=dtype) for _ in running)
    require(x.numel() and all(each is None or each.shape == x.shape[1:2] for each in running))
    kept = (*running, momentum) if any(each is not None for each in running) else None
    if found := _fused(x, (weight, bias), epsilon, *by_channel(x), kept):
        return formatted_like(found[0], x), found[1].view(-1), found[2].view(-1)
    given = x, weight, bias, *running, momentum, epsilon
    out, mean, inverse, *updated = in_one_plan(_by_batch_moments, given)
    for each, new in zip(running, updated, strict=True):
        if each is not None:
            each.copy_(new)
    return formatted_like(out, x), mean, inverse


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
    (axes, shape), fixed = by_channel(x), None
    if not is_training:
        inverse = apply(layers.inverse_deviation, running_variance, epsilon, dtype=WIDE)
        fixed = running_mean.view(shape)
    to_x, *others = _gradients(grad, x, axes, inverse.view(shape), weight, shape, wanted, fixed)
    return to_x if to_x is None else formatted_like(to_x, x), *others


@composite("batch_norm", when=lambda x, *_: x.numel() > 0)
def without_cudnn(*arguments: Any) -> Tensor:
    return torch.native_batch_norm(*arguments[:-1])[0]


def in_groups(x: Tensor, groups: int) -> tuple[Tensor, Sizes, Sizes]:
    x = x.unflatten(1, (groups, x.shape[1] // groups))
    return x, tuple(range(2, x.ndim)), (1, *x.shape[1:3], *[1] * (x.ndim - 3))


@recipe("native_group_norm")
def group_norm(x: Tensor, weight: Maybe, bias: Maybe, *sizes: Any) -> Any:
    *_, groups, epsilon = sizes
    grouped, axes, shape = in_groups(x, groups)
    out, *saved = _normalised(grouped, weight, bias, epsilon, axes, shape)
    return formatted_like(out.flatten(1, 2), x), *(each.view(len(x), groups) for each in saved)


@recipe("native_group_norm_backward")
def group_norm_backward(
    grad: Tensor, x: Tensor, mean: Tensor, inverse: Tensor, weight: Maybe, *sizes: Any
) -> Any:
    *_, groups, wanted = sizes
    (grouped, axes, shape), grad = in_groups(x, groups), in_groups(grad, groups)[0]
    inverse = inverse.view(*inverse.shape, *[1] * len(axes))
    to_x, *others = _gradients(grad, grouped, axes, inverse, weight, shape, wanted)
    return to_x if to_x is None else formatted_like(to_x.flatten(1, 2), x), *others
