"""Composites for which torch has several routes. Each takes one, of ops that autograd then sees."""

import torch
from torch import Tensor
from torch.nn import functional

from reprosum.torch._ops.common import DOUBLE, HALVES, require_alike
from reprosum.torch._ops.table import composite, require


def at_least_float32(x: Tensor) -> Tensor:
    return x.float() if x.dtype in HALVES else x


@composite("rms_norm", when=lambda x, *_: x.is_floating_point())
def rms_norm(
    x: Tensor, shape: list[int], weight: Tensor | None = None, epsilon: float | None = None
) -> Tensor:
    require(
        shape
        and list(x.shape[-len(shape) :]) == shape
        and (weight is None or list(weight.shape) == shape)
    )
    epsilon = (
        torch.finfo(torch.float32 if x.dtype in HALVES else x.dtype).eps
        if epsilon is None
        else epsilon
    )
    x64 = x.to(DOUBLE)
    out = x64 / ((x64 * x64).mean(list(range(-len(shape), 0)), keepdim=True) + epsilon).sqrt()
    return (out if weight is None else out * weight).to(x.dtype)


@composite("_weight_norm")
def weight_norm(direction: Tensor, size: Tensor, dim: int = 0) -> Tensor:
    direction64 = direction.to(DOUBLE)
    return (direction64 * (size / torch.norm_except_dim(direction64, 2, dim))).to(direction.dtype)


@composite("bilinear")
def bilinear(x: Tensor, y: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    require_alike(x, y, weight, bias)
    require(x.shape[:-1] == y.shape[:-1] and weight.shape[1:] == (x.shape[-1], y.shape[-1]))
    products = (x.to(DOUBLE)[..., None] * y[..., None, :]).flatten(-2)
    added = None if bias is None else bias.to(DOUBLE)
    return functional.linear(products, weight.to(DOUBLE).flatten(1), added).to(x.dtype)
