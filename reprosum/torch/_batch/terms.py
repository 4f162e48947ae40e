"""For each op whose gradient sums over samples, the terms of that sum.

A rule gets the position of a weight among the op's arguments, its cells, the result's gradient, the
op's other results, and then the arguments.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from reprosum._core.elementwise import arithmetic, layers
from reprosum.torch._exact import cells
from reprosum.torch._exact.summands import Matmuls, Summand, Terms
from reprosum.torch._ops.common import DOUBLE, apply
from reprosum.torch._ops.nn import convolution, embeddings, normalisation
from reprosum.torch._ops.table import Function, Unsupported

Summands = Iterator[Summand]

# With fewer idle rows than this, leaving them out costs more than it saves.
_IDLE_SHARE = 1 / 8


class Rule(NamedTuple):
    summands: Callable[..., Summands]
    positions: tuple[int, ...]


RULES: dict[str, Rule] = {}


def _rule(*names: str, at: tuple[int, ...]) -> Callable[[Function], Function]:
    def enter(function: Function) -> Function:
        RULES.update(dict.fromkeys(names, Rule(function, at)))
        return function

    return enter


def _product(where: Tensor, left: Tensor, right: Tensor) -> Summands:
    """Yield the terms of left @ right.mT.

    A batch axis along which the cells stay the same joins the inner one.
    """
    if right.layout is not torch.strided:
        where, left, right = where.mT, right, left
    if left.layout is not torch.strided and left.ndim == left.sparse_dim() == 2:
        entries = left.to_sparse_coo()
        (rows, inner), values = entries._indices(), entries._values()
        at = cells.selected(where, lambda x: x[rows], right.device)
        yield Terms(at, right.mT[inner], values[:, None])
        return
    batch = torch.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    if where.stride(-1) > where.stride(-2):
        where, left, right = where.mT, right, left
    where = cells.compact(where.expand(*batch, -1, -1), range(len(batch)))
    summed = [axis for axis in range(len(batch)) if where.shape[axis] == 1]
    kept = [axis for axis in range(len(batch)) if axis not in summed]
    left, right = (
        x.to_dense().expand(*batch, -1, -1).permute(*kept, -2, *summed, -1) for x in (left, right)
    )
    yield Matmuls(where.squeeze(tuple(summed)), [(left, right)], len(kept), 1)


def _without_idle_rows(x: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    """Drop the rows whose gradient is zeros: padding, and positions that no loss reads."""
    if not (x.numel() and grad.numel()) or x.shape[:-1] != grad.shape[:-1]:
        return x, grad
    is_idle = grad[..., 0] == 0
    if int(is_idle.sum()) < _IDLE_SHARE * is_idle.numel():
        return x, grad
    is_idle = (grad.amax(-1) == 0) & (grad.amin(-1) == 0) & x.sum(-1).isfinite()
    used = (~is_idle).flatten().nonzero()[:, 0]
    if len(used) > (1 - _IDLE_SHARE) * is_idle.numel():
        return x, grad
    return x.flatten(0, -2).index_select(0, used), grad.flatten(0, -2).index_select(0, used)


@_rule("matmul", "mm", "bmm", "mv", "dot", "vdot", at=(0, 1, 2))
def _matmul(
    at: int, where: Tensor, grad: Tensor, _: object, a: Tensor, b: Tensor, *__: Any
) -> Summands:
    if at == 2:
        yield Terms(where, grad)
        return
    if b.ndim == 1:
        b, grad, where = b[:, None], grad[..., None], where[:, None] if at else where
    if a.ndim == 1:
        a, grad, where = a[None], grad[..., None, :], where if at else where[None]
    if at and b.ndim == 2 and a.layout is grad.layout is torch.strided:
        a, grad = _without_idle_rows(a, grad)
    yield from _product(where, a.mT, grad.mT) if at else _product(where, grad, b)


@_rule("addmm", "_sparse_addmm", "addmv", "baddbmm", "addbmm", "addr", at=(0, 1, 2))
def _added_product(
    at: int, where: Tensor, grad: Tensor, _: Any, *operands: Tensor, beta: Any = 1, alpha: Any = 1
) -> Summands:
    scale, (a, b) = alpha if at else beta, operands[1:3]
    grad = grad if scale == 1 else apply(arithmetic.times, grad, scale, 1)
    if at == 0:
        yield Terms(where, grad)
    elif a.ndim == 1:
        column = where[:, None]
        yield from _product(column, grad, b[None]) if at == 1 else _product(column, grad.T, a[None])
    else:
        yield from _matmul(at - 1, where, grad, None, a, b)


@_rule("_grouped_mm", at=(0, 1))
def _grouped(
    at: int, where: Tensor, grad: Tensor, _: Any, a: Tensor, b: Tensor, ends: Any = None, *__: Any
) -> Summands:
    if ends is None:
        yield from _matmul(at, where, grad, None, a, b)
        return
    if (at, a.ndim, b.ndim) != (1, 2, 3):
        raise Unsupported
    for group, (start, stop) in enumerate(itertools.pairwise([0, *ends.tolist()])):
        yield from _product(where[group], a[start:stop].T, grad[start:stop].T)


@_rule("mul", at=(0, 1))
def _mul(at: int, where: Tensor, grad: Tensor, _: object, *factors: Tensor) -> Summands:
    yield Terms(where, grad.to_dense(), factors[1 - at].to_dense().to(grad.device, grad.dtype))


@_rule("_prelu_kernel", at=(1,))
def _prelu(_: int, where: Tensor, grad: Tensor, __: object, x: Tensor, weight: Tensor) -> Summands:
    yield Terms(where, grad.masked_fill(x > 0, 0), x.masked_fill(x > 0, 0))


@_rule("convolution", at=(1, 2))
def _convolution(
    at: int, where: Tensor, grad: Tensor, _: object, x: Tensor, weight: Tensor, *rest: Any
) -> Summands:
    _, stride, padding, dilation, is_transposed, _, groups = rest
    if at == 2:
        yield Terms(where.view(-1, *[1] * (grad.ndim - 2)), grad)
    elif x.numel() and grad.numel():
        geometry = convolution.geometry_of(x, groups, stride, padding, dilation)
        x, grad = (grad, x) if is_transposed else (x, grad)
        windows = convolution.windows_of(x, [*weight.shape[2:]], [*grad.shape[2:]], geometry, False)
        left = grad.transpose(0, 1).unflatten(0, (groups, -1))
        yield Matmuls(where.unflatten(0, (groups, -1)), [(left, windows)], 1, 1)


def _affine(
    is_weight: bool,
    where: Tensor,
    grad: Tensor,
    x: Tensor,
    statistics: Callable[[], tuple[Tensor, Tensor]],
) -> Summands:
    """Yield the terms of a norm's weight or bias.

    `statistics` returns the mean and the inverse deviation that backward() uses.
    """
    if is_weight and x.numel():
        unit = apply(layers.normalise, x, *statistics(), 1, 0, dtype=DOUBLE)
        grad = apply(arithmetic.times, unit, grad, 1)
    yield Terms(where, grad)


@_rule("native_layer_norm", at=(2, 3))
def _layer_norm(
    at: int, where: Tensor, grad: Tensor, saved: list[Tensor], x: Tensor, shape: list[int], *_: Any
) -> Summands:
    axes = tuple(range(x.ndim - len(shape), x.ndim))
    return _affine(at == 2, where, grad, x, lambda: (normalisation.mean_of(x, axes), saved[1]))


@_rule("native_group_norm", at=(1, 2))
def _group_norm(
    at: int, where: Tensor, grad: Tensor, saved: list[Tensor], x: Tensor, *rest: Any
) -> Summands:
    x, axes, shape = normalisation.in_groups(x, rest[-2])
    inverse = saved[1].view(*saved[1].shape, *[1] * len(axes))
    where, grad = cells.reshaped(where, shape, x.device), grad.unflatten(1, x.shape[1:3])
    return _affine(at == 1, where, grad, x, lambda: (normalisation.mean_of(x, axes), inverse))


@_rule("native_batch_norm", at=(1, 2))
def _batch_norm(
    at: int, where: Tensor, grad: Tensor, saved: list[Tensor], x: Tensor, *rest: Any
) -> Summands:
    (axes, shape), (*_, mean, variance, is_training, _, epsilon) = normalisation.by_channel(x), rest

    def statistics() -> tuple[Tensor, Tensor]:
        if not is_training:
            inverse = apply(layers.inverse_deviation, variance, epsilon, dtype=DOUBLE)
            return mean.view(shape), inverse.view(shape)
        is_unrounded = saved[0].dtype == DOUBLE  # as the mean over several ranks is
        centre = saved[0].view(shape) if is_unrounded else normalisation.mean_of(x, axes)
        return centre, saved[1].view(shape)

    return _affine(at == 1, where.view(shape), grad, x, statistics)


@_rule("_embedding_bag", at=(0,))
def _embedding_bag(
    _: int, where: Tensor, grad: Tensor, saved: list[Tensor], *arguments: Any
) -> Summands:
    defaults = [None, None, None, False, 0, False, None, False, -1]
    given: list[Any] = [*arguments, *defaults[len(arguments) :]]
    indices, offsets, by_frequency, mode, _, scales, _, padding = given[1:]
    (sizes, chosen), device = saved[1:], grad.device
    if by_frequency:
        raise Unsupported
    if mode == embeddings.MAX:
        filled = sizes[: len(grad)] > 0
        at = cells.selected(where, lambda x: x.gather(0, chosen[filled].long()), device)
        yield Terms(at, grad[filled])
        return
    taps = embeddings.backward_taps(len(grad), indices, offsets, sizes, mode, scales, padding)
    factors = None if taps.weights is None else taps.weights[:, None]
    yield Terms(cells.selected(where, lambda x: x[taps.cells], device), grad[taps.sources], factors)
