"""The gradient of a layer's input, written so that its weight is seen meeting the samples.

torch's own formulas take the weight inside one op, so a loss on such a gradient, as a force field
has, could not give the weight its exact terms.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from reprosum.torch._batch.state import State
from reprosum.torch._exact.synced_norm import ChannelMeans
from reprosum.torch._ops.common import each_axis
from reprosum.torch._ops.nn.composites import at_least_float32
from reprosum.torch._ops.nn.normalisation import by_channel

aten = torch.ops.aten


def _through(out: Tensor, x: Tensor, grad: Tensor, weight: Tensor) -> Tensor:
    """Send a gradient through a norm whose weight and bias have been left out."""
    return torch.autograd.grad(out, x, (grad * weight).to(grad.dtype), create_graph=True)[0]


def _of_layer_norm(
    _: State, grad: Tensor, x: Tensor, shape: Any, weight: Tensor, *rest: Any
) -> Tensor:
    return _through(aten.native_layer_norm(x, shape, None, None, rest[-1])[0], x, grad, weight)


def _of_group_norm(_: State, grad: Tensor, x: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    out = aten.native_group_norm(x, None, None, *rest[1:])[0]
    return _through(out, x, grad, weight.view(by_channel(x)[1]))


def _of_batch_norm(state: State, grad: Tensor, x: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    (_, _, variance, is_training, _, epsilon), shape = rest, by_channel(x)[1]
    scaled, wide = at_least_float32(grad) * weight.view(shape), at_least_float32(x)
    if not is_training:
        spread: Tensor = at_least_float32(variance).view(shape) + epsilon
        return (scaled * spread.rsqrt()).to(x.dtype)

    def means(terms: Tensor) -> Any:
        return ChannelMeans.apply(state.ranks, state.is_filling_in, terms)

    centred = wide - means(wide)
    inverse = (means(centred * centred) + epsilon).rsqrt()
    unit = centred * inverse
    out: Tensor = inverse * (scaled - means(scaled) - unit * means(scaled * unit))
    return out.to(x.dtype)


def _of_instance_norm(_: State, grad: Tensor, x: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    """torch builds it from a batch norm with a channel for each sample, as a group norm has."""
    sizes = 1, x.shape[1], x[0, 0].numel(), x.shape[1]
    return _of_group_norm(_, grad, x, weight, None, *sizes, rest[-1])


def _of_prelu(_: State, grad: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    return torch.where(x > 0, grad, grad * weight)


def _of_convolution(_: State, grad: Tensor, x: Tensor, weight: Tensor, *rest: Any) -> Any:
    """It is the transposed convolution, which gives back what the strides left over."""
    (*spacing, is_transposed, _padding, groups), axes = rest[1:], x.ndim - 2
    spacing, left_over = [each_axis(each, axes) for each in spacing], []
    for size, kernel, stride, padding, dilation in zip(
        x.shape[2:], weight.shape[2:], *spacing, strict=True
    ):
        left_over.append(
            0 if is_transposed else (size + 2 * padding - dilation * (kernel - 1) - 1) % stride
        )
    out = aten.convolution(grad, weight, None, *spacing, not is_transposed, left_over, groups)
    return out[(..., *map(slice, x.shape[2:]))]


# By op: the position of its weight, and a function of the state, the gradient and its arguments.
SLOPES: dict[str, tuple[int, Callable[..., Tensor]]] = {
    "aten.native_layer_norm": (2, _of_layer_norm),
    "aten.native_group_norm": (1, _of_group_norm),
    "aten.native_batch_norm": (1, _of_batch_norm),
    "aten.instance_norm": (1, _of_instance_norm),
    "aten.convolution": (1, _of_convolution),
    "aten._prelu_kernel": (1, _of_prelu),
}
