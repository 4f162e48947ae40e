"""cdist: the norms of the differences, of which only a block is held at a time."""

import itertools
import math
from typing import Any

import torch
from torch import Tensor

from reprosum._core.summation.estimate import OPEN
from reprosum._libraries.torch import compat, registry
from reprosum._libraries.torch.tensors import view_of
from reprosum.cpu import backend as cpu
from reprosum.torch._ops.common import require_alike
from reprosum.torch._ops.reductions.statistics import vector_norm
from reprosum.torch._ops.stand_ins import Filler, is_unwatched, plus, result_of, stand_in
from reprosum.torch._ops.table import composite, require

# Counts of differences. Blocks make a gradient compute each twice, so it takes them later.
BLOCK, BLOCKS_FROM, GRADIENT_BLOCKS_FROM = 1 << 20, 1 << 16, 1 << 22


def _differences(x: Tensor, y: Tensor) -> Tensor:
    return x[..., None, :] - y[..., None, :, :]


def _whole(x: Tensor, y: Tensor, order: float) -> Any:
    """Compute the distances by separate ops, with all the differences in memory."""
    differences = _differences(x, y)
    if order == 0:  # that norm has no gradient, but cdist has zeros, as these sums of nothing do
        zeros = x[..., :0].sum(-1)[..., :, None] + y[..., :0].sum(-1)[..., None, :]
        return (differences != 0).sum(-1, dtype=x.dtype) + zeros
    return torch.linalg.vector_norm(differences, order if differences.numel() else 2, -1)


def _shape(x: Tensor, y: Tensor) -> torch.Size:
    batch = torch.broadcast_shapes(x.shape[:-2], y.shape[:-2])
    return torch.Size((*batch, x.shape[-2], *y.shape[-2:]))


def _step(shape: torch.Size, axis: int) -> int:
    return max(BLOCK * shape[axis] // shape.numel(), 1)


def _by_kernel(x: Tensor, y: Tensor, shape: torch.Size) -> Tensor:
    out, batch = x.new_empty(shape[:-1]), shape[:-3]
    x, y = (z.expand(*batch, -1, -1) for z in (x.contiguous(), y))
    for at in itertools.product(*map(range, batch)):
        if cpu.distances.fill(*(view_of(z[at]) for z in (x, y, out))):
            for pairs in (out[at].view(torch.int32) == OPEN).nonzero().split(_step(shape[-2:], 0)):
                rows, columns = pairs.T
                out[at][rows, columns] = vector_norm(x[at][rows] - y[at][columns], 2, -1)
    return out


def _in_blocks(x: Tensor, y: Tensor, order: float) -> Tensor:
    shape = _shape(x, y)
    if order == 2 and x.is_cpu and x.dtype == torch.float32 and shape[-3:].numel() >= BLOCKS_FROM:
        with compat.without_python_dispatch():
            return _by_kernel(x, y, shape)
    out, step = x.new_empty(shape[:-1]), _step(shape, -3)
    for rows, place in zip(x.split(step, -2), out.split(step, -2), strict=True):
        place.copy_(_whole(rows, y, order))
    return out


def _slopes(differences: Tensor, norms: Tensor, grad: Tensor, order: float) -> Tensor:
    """Take the steps of torch's derivative of a norm, for a finite order from 1 up."""
    grad, norms = grad[..., None], norms[..., None]
    if order == 1:
        return differences.sgn() * grad
    if order == 2:
        return grad * (differences / norms).masked_fill_(norms == 0, 0)
    powers = differences.abs().pow(order - (1 if order < 2 else 2))
    powers = (differences.sgn() if order < 2 else differences) * powers
    return powers * (grad / norms.pow(order - 1)).masked_fill_(norms == 0, 0)


def _to_points(points: Tensor, side: int, slopes: Tensor) -> Tensor:
    others = -2 - side
    return (-slopes if side else slopes).sum_to_size(points.unsqueeze(others).shape).squeeze(others)


def _gradient(x: Tensor, y: Tensor, side: int, norms: Tensor, grad: Tensor, order: float) -> Tensor:
    """Return the gradient of x (side 0) or of y (side 1).

    A block of one side's points meets all of the other's, so each sum is whole.
    """
    step, found = _step(_shape(x, y), side - 3), []
    splits = (y if side else x).split(step, -2), *(z.split(step, side - 2) for z in (norms, grad))
    for block, own_norms, own_grad in zip(*splits, strict=True):
        differences = _differences(x, block) if side else _differences(block, y)
        found.append(_to_points(block, side, _slopes(differences, own_norms, own_grad, order)))
    return torch.cat(found, -2)


class _Distances(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, y: Tensor, order: float) -> tuple[Tensor, Tensor]:
        norms, ctx.order = _in_blocks(x, y, order), order
        empty, ctx.filler = stand_in(_shape(x, y), x), Filler()
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, y, norms, empty)
        return norms, empty

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, slopes: Tensor | None) -> tuple[Tensor | None, ...]:
        (x, y, norms, empty), order = ctx.saved_tensors, ctx.order
        is_first_order = slopes is None and not torch.is_grad_enabled()
        if grad is not None and is_first_order and is_unwatched(grad):
            sides = enumerate(ctx.needs_input_grad[:2])
            return *(_gradient(x, y, i, norms, grad, order) if n else None for i, n in sides), None
        if grad is not None:
            differences = ctx.filler(empty, _differences(x.detach(), y.detach()))
            slopes = plus(slopes, _slopes(differences, norms, grad, order))
        if slopes is None:
            return None, None, None
        return _to_points(x, 0, slopes), _to_points(y, 1, slopes), None


@composite("cdist")
def distances(x: Tensor, y: Tensor, order: float = 2.0, compute_mode: int | None = None) -> Any:
    require_alike(x, y)
    require(min(x.ndim, y.ndim) >= 2 and x.shape[-1] == y.shape[-1] and order >= 0)
    least: float = BLOCKS_FROM
    if registry.needs_grad(x, y):
        least = GRADIENT_BLOCKS_FROM if 1 <= order < math.inf else math.inf
    if x.is_floating_point() and is_unwatched(x, y) and _shape(x, y).numel() >= least:
        return result_of(_Distances, x, y, order)
    return _whole(x, y, order)


@composite("pdist")
def pairwise_distances(x: Tensor, order: float = 2.0) -> Any:
    require(x.ndim == 2)
    rows, columns = torch.triu_indices(len(x), len(x), 1, device=x.device)
    return distances(x, x, order)[rows, columns]
