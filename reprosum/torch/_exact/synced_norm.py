"""Batch norm, with its statistics taken exactly over the parts of all ranks."""

from typing import Any

import torch
from torch import Tensor

from reprosum._core.elementwise import arithmetic, layers
from reprosum._engine import rationals
from reprosum._engine.rationals import Exact
from reprosum._libraries.torch.memory import NUMPY_DTYPES
from reprosum._libraries.torch.tensors import from_host
from reprosum.torch._exact import bins
from reprosum.torch._exact.ranks import Ranks
from reprosum.torch._host.bookkeeping import bookkeeping
from reprosum.torch._ops.common import DOUBLE, apply, formatted_like, rounded
from reprosum.torch._ops.nn import normalisation


def _means(
    ranks: Ranks, topic: str, *terms: tuple[Tensor, Tensor | None]
) -> tuple[int, list[list[Exact]]]:
    """Return a channel's count over all ranks, and the exact means of each kind of term."""
    x = terms[0][0]
    own = (
        x.numel() // x.shape[1],
        [bins.sums_along(*each, normalisation.by_channel(x)[1]) for each in terms],
    )
    counts, sums = zip(*ranks.gather(f"{topic} of {x.shape[1]} channels", own), strict=True)
    if sum(counts) < 2:
        ranks.fail(ValueError("batch norm in training needs more than 1 value per channel"))
    kinds = (zip(*kind, strict=True) for kind in zip(*sums, strict=True))
    return sum(counts), [[sum(each) / sum(counts) for each in kind] for kind in kinds]


def _rounded(values: list[Exact], x: Tensor) -> Tensor:
    out = from_host(rationals.rounded(values, NUMPY_DTYPES[DOUBLE]), x.device)
    return out.view(normalisation.by_channel(x)[1])


class ChannelMeans(torch.autograd.Function):
    """Replaces each element by its channel's mean over all ranks. That is its own adjoint."""

    @staticmethod
    def forward(ctx: Any, ranks: Ranks, is_left_out: bool, x: Tensor) -> Tensor:
        ctx.given = ranks, is_left_out
        with bookkeeping():
            (means,) = _means(ranks, "a batch norm's slope", (x[:0] if is_left_out else x, None))[1]
            return rounded(_rounded(means, x), x.dtype).expand(x.shape).contiguous()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return None, None, ChannelMeans.apply(*ctx.given, grad)


class AcrossRanks(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, ranks: Ranks, x: Tensor, weight: Tensor | None, bias: Tensor | None, *rest: Any
    ) -> Any:
        *running, _, momentum, epsilon = rest
        with bookkeeping():
            count, (means, squares) = _means(ranks, "a batch norm", (x, None), (x, x))
            variances = [b - a * a for a, b in zip(means, squares, strict=True)]
            moments = _rounded(means, x), _rounded(variances, x)
            normalisation.check_parameters(x, x.shape[1], weight, bias, *running)
            out, inverse = normalisation.by_given_moments(x, weight, bias, *moments, epsilon)
            inverse = rounded(inverse, normalisation.saved_dtype(x)).view(-1)
            unbiased = apply(arithmetic.scaled_difference, moments[1], 0, count, count - 1)
            for each, new in zip(running, (moments[0], unbiased), strict=True):
                if each is not None:  # as in torch, its version stays
                    each.data.copy_(apply(arithmetic.lerp, each, new.view(-1), momentum))
            results = formatted_like(out, x), moments[0].view(-1), inverse
        ctx.ranks, ctx.mean, ctx.inverse = ranks, moments[0], inverse.view(moments[0].shape)
        ctx.save_for_backward(x, weight)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*results[1:])
        return results

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *_: Any) -> Any:
        if grad is None:  # global_batch has sent it on by a way that has a second derivative
            return (None,) * 9
        x, weight = ctx.saved_tensors
        if torch.is_grad_enabled():
            raise NotImplementedError("batch norm across ranks has no second derivative")

        wanted, means = ctx.needs_input_grad[1:4], list[Tensor | None]([None, None])
        with bookkeeping():
            if wanted[0]:
                unit = apply(layers.normalise, x, ctx.mean, ctx.inverse, 1, 0, dtype=DOUBLE)
                scale = 1 if weight is None else weight.reshape(ctx.mean.shape)
                scaled = apply(arithmetic.times, grad, scale, 1, dtype=DOUBLE)
                terms = (scaled, None), (scaled * unit, None)
                found = _means(ctx.ranks, "the gradient of a batch norm", *terms)[1]
                means = [_rounded(each, x) for each in found]
            given = ctx.mean, ctx.inverse, weight, *means
            return None, *normalisation.batch_gradients(grad, x, wanted, *given), *[None] * 5
