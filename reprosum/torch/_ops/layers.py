"""Composites for which torch has several routes. Each takes one, of ops that autograd then sees."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from reprosum.torch._ops.common import HALVES, WIDE, require_alike
from reprosum.torch._ops.table import composite, require


def at_least_float32(x: Tensor) -> Tensor:
    return x.float() if x.dtype in HALVES else x


@composite("scaled_dot_product_attention", when=lambda query, *_, **__: not query.is_nested)
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    require_alike(query, key, value)
    require(
        mask is None or (not is_causal and mask.dtype in (torch.bool, torch.float32, query.dtype))
    )
    q, k, v = map(at_least_float32, (query, key, value))
    if enable_gqa:
        k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = (q @ k.mT) * (1 / math.sqrt(max(q.shape[-1], 1)) if scale is None else scale)
    if is_causal:
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).tril()
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    weights = functional.dropout(torch.ops.aten._safe_softmax(scores, -1), dropout)
    return (weights @ v).to(query.dtype)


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
    wide = x.to(WIDE)
    out = wide / ((wide * wide).mean(list(range(-len(shape), 0)), keepdim=True) + epsilon).sqrt()
    return (out if weight is None else out * weight).to(x.dtype)


@composite("_weight_norm")
def weight_norm(direction: Tensor, size: Tensor, dim: int = 0) -> Tensor:
    wide = direction.to(WIDE)
    return (wide * (size / torch.norm_except_dim(wide, 2, dim))).to(direction.dtype)


@composite("bilinear")
def bilinear(x: Tensor, y: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    require_alike(x, y, weight, bias)
    require(x.shape[:-1] == y.shape[:-1] and weight.shape[1:] == (x.shape[-1], y.shape[-1]))
    products = (x.to(WIDE)[..., None] * y[..., None, :]).flatten(-2)
    added = None if bias is None else bias.to(WIDE)
    return functional.linear(products, weight.to(WIDE).flatten(1), added).to(x.dtype)


@composite("cdist")
def distances(x: Tensor, y: Tensor, order: float = 2.0, compute_mode: Any = None) -> Any:
    require_alike(x, y)
    require(min(x.ndim, y.ndim) >= 2 and x.shape[-1] == y.shape[-1] and order >= 0)
    differences = x[..., None, :] - y[..., None, :, :]
    if order == 0:  # that norm has no gradient, but cdist has zeros, as these sums of nothing do
        zeros = x[..., :0].sum(-1)[..., :, None] + y[..., :0].sum(-1)[..., None, :]
        return (differences != 0).sum(-1, dtype=x.dtype) + zeros
    return torch.linalg.vector_norm(differences, order if x.shape[-1] else 2, -1)
