"""Losses. Each element's is a float64, and their sum or mean is exact."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from reprosum._api import functions as rs
from reprosum._core.elementwise import arithmetic, layers
from reprosum._core.elementwise.formula import Formula
from reprosum._libraries.torch.tensors import view_of
from reprosum.torch._ops.common import (
    DOUBLE,
    MEAN,
    NONE,
    Operand,
    apply,
    require_alike,
    require_dense_floats,
    rounded,
    total,
)
from reprosum.torch._ops.table import exact, recipe, require


def reduced(formula: Formula, reduction: int, dtype: torch.dtype, *operands: Operand) -> Tensor:
    """Apply a loss's formula, and then its reduction."""
    if reduction == NONE:
        return apply(formula, *operands, dtype=dtype)
    function: Callable[..., Tensor] = rs.mean if reduction == MEAN else rs.sum
    return function(apply(formula, *operands, dtype=DOUBLE), dtype=dtype)


def divisor_of(x: Tensor, reduction: int) -> int:
    return x.numel() if reduction == MEAN else 1


@recipe("mse_loss")
def mse_loss(x: Tensor, target: Tensor, reduction: int = MEAN) -> Tensor:
    return reduced(
        arithmetic.squared_difference, reduction, torch.result_type(x, target), x, target
    )


@recipe("mse_loss_backward")
def mse_loss_backward(grad: Tensor, x: Tensor, target: Tensor, reduction: int) -> Tensor:
    return apply(arithmetic.scaled_difference, x, target, grad, divisor_of(x, reduction) / 2)


def _targets(x: Tensor, target: Tensor) -> tuple[int, Tensor]:
    """Return the axis of the classes, and each sample's class there."""
    axis = min(x.ndim - 1, 1)
    require(target.dtype in (torch.int64, torch.uint8))
    require(
        target.shape == x.shape[:1] + x.shape[2:] if axis else target.numel() == 1 >= target.ndim
    )
    return axis, target.long().unsqueeze(1) if axis else target.long().view(1)


def _is_plain_mean(
    x: Tensor, classes: Tensor, weight: Tensor | None, reduction: int, ignored: int
) -> bool:
    """Say whether every sample counts alike, and its class exists."""
    if weight is not None or reduction != MEAN or x.ndim < 2 or x.itemsize < 4 or not x.numel():
        return False
    if classes.is_cuda:  # it would have to be waited for
        return False
    low, high = map(int, classes.aminmax())
    return low >= 0 and high < x.shape[1] and not low <= ignored <= high


def _picked(
    x: Tensor, axis: int, target: Tensor, weight: Tensor | None, ignored: int, has_terms: bool
) -> tuple[Tensor, Tensor, Tensor, Any]:
    """Return each sample's class, whether it counts, its weight, and if wanted its negated score.

    All are zeros for a sample that is ignored.
    """
    require_alike(x, weight)
    require(weight is None or weight.shape == (x.shape[axis],))
    if not target.is_cuda:
        counts = target != ignored
        classes = target * counts
        require(((classes >= 0) & (classes < x.shape[axis])).all())
        weights = counts.to(x.dtype) if weight is None else weight[classes].where(counts, 0)
        terms = x.gather(axis, classes).neg_().where(counts, 0) if has_terms else None
        return classes, counts, weights, terms
    from reprosum.cuda.backend import losses

    require_dense_floats(x)
    require(x.device == target.device)
    dtypes = torch.int64, torch.bool, x.dtype
    classes, counts, weights = (target.new_empty(target.shape, dtype=each) for each in dtypes)
    outs = classes, counts, weights, torch.empty_like(weights) if has_terms else None
    views: Any = [
        each if each is None else view_of(each.contiguous())
        for each in (target, x if has_terms else None, weight, *outs)
    ]
    losses.pick(tuple(x.shape[axis:]), ignored, views[:3], views[3:])
    return outs


@exact("nll_loss_forward", "nll_loss2d_forward")
def nll_loss(
    x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int
) -> tuple[Tensor, Tensor]:
    """Return the loss and the total weight.

    Only a weighted mean is a recipe: the quotient of two exact sums, each in float64.
    """
    axis, classes = _targets(x, target)
    if _is_plain_mean(x, classes, weight, reduction, ignored):
        return rs.mean(x.gather(axis, classes).neg_()), x.new_full((), classes.numel())
    _, counts, weights, terms = _picked(x, axis, classes, weight, ignored, True)
    if reduction == NONE:
        return (terms * weights).squeeze(axis), x.new_zeros(()) if axis else rs.sum(weights)
    terms, weights = terms.reshape(-1), weights.reshape(-1)
    if reduction != MEAN:
        return rs.dot(terms, weights), rs.sum(weights)
    if weight is None:
        return total(terms, [0], x.dtype, counts.sum()).squeeze(0), rs.sum(weights)
    mean = rs.dot(terms, weights, dtype=DOUBLE) / rs.sum(weights, dtype=DOUBLE)
    return rounded(mean, x.dtype), rs.sum(weights)


@recipe("nll_loss_backward", "nll_loss2d_backward")
def nll_loss_backward(
    grad: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignored: int,
    total_weight: Tensor,
) -> Tensor:
    axis, classes = _targets(x, target)
    if grad.dtype == x.dtype and _is_plain_mean(x, classes, weight, reduction, ignored):
        share = apply(arithmetic.scaled_difference, 0, 1, grad, classes.numel())
        return x.new_zeros(x.shape).scatter_(axis, classes, share.expand(classes.shape))
    classes, counts, weights, _ = _picked(x, axis, classes, weight, ignored, False)
    grad = grad.unsqueeze(1) if grad.ndim and reduction == NONE and axis else grad
    divisor = rs.sum(weights, dtype=DOUBLE) if reduction == MEAN else 1
    shares = apply(layers.class_slope, weights, grad, divisor, counts)
    return x.new_zeros(x.shape).scatter_(axis, classes, shares)


def _or_one(weight: Tensor | None) -> Operand:
    return 1 if weight is None else weight


@recipe("binary_cross_entropy")
def binary_cross_entropy(
    p: Tensor, target: Tensor, weight: Tensor | None = None, reduction: int = MEAN
) -> Tensor:
    require_alike(p, target)
    for x in p, target:
        require(((x >= 0) & (x <= 1)).all())
    return reduced(layers.binary_entropy, reduction, p.dtype, p, target, _or_one(weight))


@recipe("binary_cross_entropy_backward")
def binary_cross_entropy_backward(
    grad: Tensor, p: Tensor, target: Tensor, weight: Tensor | None = None, reduction: int = MEAN
) -> Tensor:
    return apply(
        layers.binary_entropy_slope, p, target, _or_one(weight), grad, divisor_of(p, reduction)
    )


@recipe("binary_cross_entropy_with_logits")
def with_logits(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    positive: Tensor | None = None,
    reduction: int = MEAN,
) -> Tensor:
    return reduced(
        layers.logit_entropy, reduction, target.dtype, x, target, _or_one(weight), _or_one(positive)
    )


@recipe("huber_loss")
def huber_loss(x: Tensor, target: Tensor, reduction: int = MEAN, delta: float = 1.0) -> Tensor:
    require(delta > 0)
    return reduced(layers.huber, reduction, torch.result_type(x, target), x, target, delta, 1)


@recipe("huber_loss_backward")
def huber_loss_backward(
    grad: Tensor, x: Tensor, target: Tensor, reduction: int, delta: float
) -> Tensor:
    return apply(layers.huber_slope, x, target, delta, delta, grad, divisor_of(x, reduction))


@recipe("smooth_l1_loss")
def smooth_l1_loss(x: Tensor, target: Tensor, reduction: int = MEAN, beta: float = 1.0) -> Tensor:
    require(beta >= 0)
    return reduced(layers.huber, reduction, torch.result_type(x, target), x, target, beta, beta)


@recipe("smooth_l1_loss_backward")
def smooth_l1_loss_backward(
    grad: Tensor, x: Tensor, target: Tensor, reduction: int, beta: float
) -> Tensor:
    return apply(layers.huber_slope, x, target, beta, 1, grad, divisor_of(x, reduction))


@recipe("soft_margin_loss")
def soft_margin_loss(x: Tensor, target: Tensor, reduction: int = MEAN) -> Tensor:
    return reduced(layers.soft_margin, reduction, x.dtype, x, target)


@recipe("soft_margin_loss_backward")
def soft_margin_loss_backward(grad: Tensor, x: Tensor, target: Tensor, reduction: int) -> Tensor:
    return apply(layers.soft_margin_slope, x, target, grad, divisor_of(x, reduction))
