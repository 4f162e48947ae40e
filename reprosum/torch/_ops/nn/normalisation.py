"""Layer, batch and group norm: exact means and variances in float64, and one formula."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from reprosum._core.elementwise import layers
from reprosum._engine.backends import backend_of
from reprosum._jobs.kinds import Reduce
from reprosum._jobs.layers import Norm, Sharing
from reprosum._libraries.torch import reductions
from reprosum._libraries.torch.tensors import view_of
from reprosum.torch._ops.common import (
    DOUBLE,
    HALVES,
    apply,
    formatted_like,
    require_dense_floats,
)
from reprosum.torch._ops.table import composite, recipe, require

Maybe = Tensor | None
Sizes = tuple[int, ...]
Results = tuple[Tensor, ...]  # the result, the mean and the inverse deviation
Gradients = tuple[Maybe, ...]  # of the input, the weight and the bias


def mean_of(x: Tensor, axes: Sizes) -> Tensor:
    mean = reductions.reduce(x, None, axes, DOUBLE, Reduce.MEAN, 0)
    return mean.view([1 if axis in axes else size for axis, size in enumerate(x.shape)])


def saved_dtype(x: Tensor) -> torch.dtype:
    """Return the dtype of the statistics kept for backward: at least float32, as on CUDA."""
    return torch.float32 if x.dtype in HALVES else x.dtype


def check_parameters(x: Tensor, count: int, weight: Maybe, bias: Maybe, *others: Maybe) -> None:
    """Check a norm's tensors. All but x have `count` elements."""
    require_dense_floats(x, weight, bias, *others)
    for each in weight, bias:
        require(each is None or (each.numel() == count and each.dtype in (x.dtype, saved_dtype(x))))
    for each in others:
        require(each is None or each.numel() == count)


def _dense(*tensors: Maybe) -> list[Any]:
    return [x if x is None else x.resolve_neg().contiguous() for x in tensors]


def _views(*tensors: Maybe) -> tuple[Any, ...]:
    return tuple([x if x is None else view_of(x) for x in tensors])


def _forward(
    norm: Norm, shape: Sizes, x: Tensor, weight: Maybe, bias: Maybe, epsilon: float, *running: Any
) -> Results:
    """Return the result, and two statistics of that shape. x lies as the norm says.

    running is a mean, a variance and a momentum. Those two are updated in place.
    """
    *old, momentum = running or (None, None, 0.0)
    check_parameters(x, norm.parameters.period, weight, bias, *old)
    dense = _dense(weight, bias, *old)
    out, dtype = torch.empty_like(x), saved_dtype(x)
    mean, inverse = x.new_empty(shape, dtype=dtype), x.new_empty(shape, dtype=dtype)
    if not norm.size:
        return out, mean.fill_(math.nan), inverse.fill_(math.nan)
    view, arrays = view_of(x), _views(*dense[:2], out, mean, inverse, *dense[2:])
    backend_of(view).normalise(norm, view, arrays, epsilon, momentum)
    for each, new in zip(old, dense[2:], strict=True):
        if each is not new:
            each.copy_(new)
    return out, mean, inverse


def _run_backward(
    norm: Norm, shape: Sizes, wanted: Sequence[bool], grad: Tensor, x: Tensor, *given: Maybe
) -> Gradients:
    like = x if given[2] is None else given[2]
    outs = (
        torch.empty_like(x) if wanted[0] else None,
        like.new_empty(shape) if wanted[1] else None,
        like.new_empty(shape) if wanted[2] else None,
    )
    if not norm.size:
        return tuple(out if out is None else out.zero_() for out in outs)
    view = view_of(x)
    backend_of(view).norm_gradients(norm, view_of(grad), view, _views(*given), _views(*outs))
    return outs


def _backward(
    norm: Norm, shape: Sizes, wanted: Sequence[bool], grad: Tensor, x: Tensor, *given: Maybe
) -> Gradients:
    """Return the gradients of x, and of a weight and a bias of that shape.

    given is as for Backend.norm_gradients.
    """
    require_dense_floats(x, grad, *given)
    require(grad.shape == x.shape)
    for at, each in enumerate(given):
        sharing = norm.parameters if at == 2 else norm.statistics
        require(each is None or each.numel() == sharing.period)
    if grad.dtype != x.dtype:
        raise ValueError(f"a norm's input is {x.dtype}, but its result's gradient is {grad.dtype}")
    if grad.stride() != x.stride():
        grad = torch.empty_like(x).copy_(grad)
    return _run_backward(norm, shape, wanted, grad, x, *_dense(*given))


def _by_layer(x: Tensor, shape: list[int]) -> Norm:
    require(bool(shape) and list(x.shape[-len(shape) :]) == shape)
    length, rows = math.prod(shape), math.prod(x.shape[: -len(shape)])
    return Norm(Sharing(length, rows), Sharing(1, length), length * rows)


@recipe("native_layer_norm")
def layer_norm(x: Tensor, shape: list[int], weight: Maybe, bias: Maybe, epsilon: float) -> Results:
    require_dense_floats(x)
    for each in weight, bias:
        require(each is None or list(each.shape[-len(shape) :]) == shape)
    kept = (*x.shape[: -len(shape)], *[1] * len(shape))
    return _forward(_by_layer(x, shape), kept, x.contiguous(), weight, bias, epsilon)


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
) -> Gradients:
    given = grad, x.contiguous(), None, inverse, weight, None, None
    return _backward(_by_layer(x, shape), tuple(shape), wanted, *given)


def by_channel(x: Tensor) -> tuple[Sizes, Sizes]:
    """Return the axes that a batch norm sums over, and the shape of its statistics beside x."""
    return (0, *range(2, x.ndim)), (1, x.shape[1], *[1] * (x.ndim - 2))


def _laid_out_by_channel(x: Tensor) -> tuple[Norm, Tensor]:
    require_dense_floats(x)
    x, channels = formatted_like(x, x), x.shape[1]
    sharing = Sharing(x.stride(1) if channels > 1 else x.numel(), channels)
    return Norm(sharing, sharing, x.numel()), x


def by_given_moments(x: Tensor, weight: Maybe, bias: Maybe, *rest: Any) -> tuple[Tensor, Tensor]:
    """Return a batch norm's result and inverse deviation, from a mean, a variance and epsilon."""
    (mean, variance, epsilon), shape = rest, by_channel(x)[1]
    inverse = apply(layers.inverse_deviation, variance.view(shape), epsilon, dtype=DOUBLE)
    scale = 1 if weight is None else weight.view(shape)
    shift = 0 if bias is None else bias.view(shape)
    return apply(layers.normalise, x, mean.view(shape), inverse, scale, shift), inverse


@recipe("native_batch_norm", "_native_batch_norm_legit")
def batch_norm(x: Tensor, weight: Maybe, bias: Maybe, *rest: Any) -> Results:
    *running, is_training, momentum, epsilon = rest
    if not is_training:
        require(len(running) == 2 and running[0] is not None and running[1] is not None)
        check_parameters(x, x.shape[1], weight, bias, *running)
        out = by_given_moments(x, *_dense(weight, bias, *running), epsilon)[0]
        return formatted_like(out, x), *(x.new_empty(0, dtype=saved_dtype(x)) for _ in running)
    require(x.numel() > 0 and all(each is None or each.shape == x.shape[1:2] for each in running))
    norm, x = _laid_out_by_channel(x)
    kept = (*running, momentum) if running else ()
    return _forward(norm, (x.shape[1],), x, weight, bias, epsilon, *kept)


def batch_gradients(grad: Tensor, x: Tensor, wanted: Sequence[bool], *given: Maybe) -> Gradients:
    """Return a batch norm's three gradients. given is as for Backend.norm_gradients."""
    norm, x = _laid_out_by_channel(x)
    return _backward(norm, (x.shape[1],), wanted, grad, x, *given)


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
) -> Gradients:
    if is_training:
        return batch_gradients(grad, x, wanted, None, inverse, weight, None, None)
    inverse = apply(layers.inverse_deviation, running_variance, epsilon, dtype=DOUBLE)
    zeros = torch.zeros_like(inverse)  # constant statistics pass no gradient on
    return batch_gradients(grad, x, wanted, running_mean, inverse, weight, zeros, zeros)


@composite("batch_norm", when=lambda x, *_: x.numel() > 0)
def without_cudnn(*arguments: Any) -> Tensor:
    return torch.native_batch_norm(*arguments[:-1])[0]


def in_groups(x: Tensor, groups: int) -> tuple[Tensor, Sizes, Sizes]:
    """Return x with an axis for the groups, the axes that are summed, and the weight's shape."""
    x = x.unflatten(1, (groups, x.shape[1] // groups))
    return x, tuple(range(2, x.ndim)), (1, *x.shape[1:3], *[1] * (x.ndim - 3))


def _by_group(x: Tensor, groups: int) -> Norm:
    require_dense_floats(x)
    samples, channels, area = *x.shape[:2], math.prod(x.shape[2:])
    require(groups > 0 and channels % groups == 0)
    statistics = Sharing(channels // groups * area, samples * groups)
    return Norm(statistics, Sharing(area, channels), x.numel())


@recipe("native_group_norm")
def group_norm(x: Tensor, weight: Maybe, bias: Maybe, *sizes: Any) -> Results:
    *_, groups, epsilon = sizes
    norm = _by_group(x, groups)
    out, *saved = _forward(norm, (len(x), groups), x.contiguous(), weight, bias, epsilon)
    return formatted_like(out, x), *saved


@recipe("native_group_norm_backward")
def group_norm_backward(
    grad: Tensor, x: Tensor, mean: Tensor, inverse: Tensor, weight: Maybe, *sizes: Any
) -> Gradients:
    *_, groups, wanted = sizes
    given = grad, x.contiguous(), None, inverse, weight, None, None
    to_x, *others = _backward(_by_group(x, groups), (x.shape[1],), wanted, *given)
    return to_x if to_x is None else formatted_like(to_x, x), *others
