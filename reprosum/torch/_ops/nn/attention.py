"""Scaled dot-product attention: separate ops that autograd sees, or for a large one, one node."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from reprosum._libraries.torch import compat, registry
from reprosum._libraries.torch.matmul import gradients
from reprosum.torch._ops import keys
from reprosum.torch._ops.common import require_alike
from reprosum.torch._ops.nn import attention_blocks
from reprosum.torch._ops.nn.attention_blocks import Form, Heads
from reprosum.torch._ops.nn.composites import at_least_float32
from reprosum.torch._ops.stand_ins import Filler, is_unwatched, plus, result_of, stand_in
from reprosum.torch._ops.table import composite, require

aten = torch.ops.aten

# With fewer scores than this, keeping them is quicker than computing them again.
BLOCKS_FROM = 1 << 22


def _causal_mask(q: Tensor, k: Tensor) -> Tensor:
    return torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool, device=q.device).tril()


def _whole(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, form: Form) -> Tensor:
    """Attend by separate ops, with all the scores in memory."""
    scores, mask = (q @ k.mT) * form.scale, _causal_mask(q, k) if form.is_causal else mask
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    return functional.dropout(aten._safe_softmax(scores, -1), form.dropout) @ v


def _whole_backward(
    heads: Heads, turned_k: Tensor, fills: Sequence[Callable[[Tensor], Tensor]], grads: Any
) -> list[Tensor | None]:
    """Take the steps that autograd would for _whole, in its order, to q, turned_k and v."""
    (q, k, v, mask, _, form), (grad, to_shares, to_weights), to_v = heads, grads, None
    with compat.without_python_dispatch(), torch.no_grad():
        *values, is_kept = attention_blocks.all_weights(heads)
    shares = weights = fills[0](values[0])
    if is_kept is not None:
        weights = fills[1](values[1])
    if grad is not None:
        own, to_v = gradients(weights, v, grad)
        to_weights = plus(to_shares if is_kept is None else to_weights, own)
    if is_kept is None:
        to_shares = to_shares if grad is None else to_weights
    elif to_weights is not None:
        scale = 1 / (1 - form.dropout)
        if torch.is_grad_enabled():
            to_shares = plus(to_shares, to_weights * (is_kept.to(q.dtype) * scale))
        else:
            to_shares = plus(to_shares, aten.native_dropout_backward(to_weights, is_kept, scale))
    if to_shares is None:
        return [None, None, to_v]
    to_scores = aten._softmax_backward_data(to_shares, shares, -1, q.dtype)
    mask = _causal_mask(q, k) if form.is_causal else mask
    if mask is not None and mask.dtype == torch.bool:
        to_scores = to_scores.masked_fill(~mask, 0)
    return [*gradients(q, turned_k, to_scores * form.scale), to_v]


class _InBlocks(torch.autograd.Function):
    """Attention as one node of the graph.

    The operands come in the order in which the separate ops would give them gradients.
    """

    @staticmethod
    def forward(ctx: Any, v: Tensor, q: Tensor, turned_k: Tensor, mask: Any, *rest: Any) -> Any:
        heads = Heads(q, turned_k.mT, v, mask, *rest)
        ctx.rest, stand_ins = rest, [stand_in(heads.shape, q) for _ in range(2)]
        ctx.fillers = Filler(), Filler()
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(q, turned_k, v, mask, *stand_ins)
        return attention_blocks.forward(heads), *stand_ins

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        q, turned_k, v, mask, *stand_ins = ctx.saved_tensors
        heads = Heads(q, turned_k.mT, v, mask, *ctx.rest)
        is_first_order = grads[1] is grads[2] is None and not torch.is_grad_enabled()
        if is_first_order and grads[0] is not None and is_unwatched(grads[0]):
            with compat.without_python_dispatch():
                to_q, to_k, to_v = attention_blocks.backward(heads, grads[0])
            return to_v, to_q, to_k.mT, None, None, None
        fills = [functools.partial(ctx.fillers[i], stand_ins[i]) for i in range(2)]
        found = _whole_backward(heads, turned_k, fills, grads)
        return found[2], *found[:2], None, None, None


def _suits_blocks(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, form: Form) -> bool:
    """Say whether attention is large enough for blocks, and can do without all its scores.

    A gradient that is summed over a broadcast, or is as large as the scores, needs them all.
    """
    if min(q.ndim, k.ndim, v.ndim) < 2 or q.shape[:-1].numel() * k.shape[-2] < BLOCKS_FROM:
        return False
    shape = (*q.shape[:-1], k.shape[-2])
    if not (q.shape[-1] == k.shape[-1] > 0 < v.shape[-1] and v.shape[-2] == shape[-1]):
        return False
    for x, full in (k, shape[:-2] + k.shape[-2:]), (v, shape[:-2] + v.shape[-2:]), (mask, shape):
        if x is not None and (x.shape != full or x is mask):
            pairs = zip(x.shape[::-1], full[::-1], strict=False)
            fits = x.ndim <= len(full) and all(size in (1, wanted) for size, wanted in pairs)
            if not fits or registry.needs_grad(x) or x.device != q.device:
                return False
    return q.is_floating_point() and 0 <= form.dropout < 1 and is_unwatched(q, k, v, mask)


def _in_blocks(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, form: Form) -> Any:
    shape, draws = (*q.shape[:-1], k.shape[-2]), tuple[Any, ...]()
    keys.batches.in_force = compat.mode_at(0).batches
    with compat.without_python_dispatch():
        if form.dropout:
            draws = keys.Stream(shape, q.device, None).operands
            draws = tuple(x.expand(shape) if isinstance(x, Tensor) else x for x in draws)
        k, v = (x if x.shape[:-2] == shape[:-2] else x.expand(*shape[:-2], -1, -1) for x in (k, v))
        mask = None if mask is None else mask.expand(shape)
        return result_of(_InBlocks, v, q, k.mT, mask, draws, form)


def ungrouped(query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    """Repeat the heads of the keys and values until there are as many as the queries have.

    This precedes any cast, autocast's too, as it does in a model that repeats them itself.
    """
    return [query, *(x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))]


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
) -> Any:
    require_alike(query, key, value)
    require(
        mask is None or (not is_causal and mask.dtype in (torch.bool, torch.float32, query.dtype))
    )
    if enable_gqa:
        query, key, value = ungrouped(query, key, value)
    q, k, v = map(at_least_float32, (query, key, value))
    form = Form(1 / math.sqrt(max(q.shape[-1], 1)) if scale is None else scale, is_causal, dropout)
    attend = _in_blocks if _suits_blocks(q, k, v, mask, form) else _whole
    return attend(q, k, v, mask, form).to(query.dtype)
