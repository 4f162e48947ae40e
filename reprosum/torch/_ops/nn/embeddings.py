"""Embeddings, and bags of them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from reprosum._api import functions as rs
from reprosum._core.elementwise import arithmetic
from reprosum.torch._ops.common import DOUBLE, apply
from reprosum.torch._ops.reductions.extremes import choose
from reprosum.torch._ops.table import exact, recipe, require, require_later
from reprosum.torch._ops.weighted import Taps, gather_sums, suits_kernel, sum_runs

_SUM, _MEAN, MAX = range(3)


@exact("embedding_dense_backward")
def embedding_backward(
    grad: Tensor, indices: Tensor, rows: int, padding: int, by_frequency: bool
) -> Any:
    terms, reduce = grad.reshape(indices.numel(), grad.shape[-1]), "mean" if by_frequency else "sum"
    out = rs.scatter(terms, indices.reshape(-1), 0, rows, reduce)
    if padding >= 0:
        out[padding] = 0
    return out


def _bags_of(indices: Tensor, offsets: Tensor) -> Tensor:
    """Return the bag of each index, or -1 for one before the first offset."""
    starts = offsets.new_zeros(len(indices) + 1, dtype=torch.int64)
    starts[0], offsets = -1, offsets.clamp(0, len(indices))  # a GPU reports bad ones later
    return starts.index_add_(0, offsets, starts.new_ones(len(offsets)))[:-1].cumsum(0)


def _is_used(indices: Tensor, cells: Tensor, bags: int, padding: int) -> Tensor:
    """Say which indices lie in a bag and are not padding."""
    return (indices != padding) & (cells >= 0) & (cells < bags)


def _maxima(weight: Tensor, taps: Taps, bags: int) -> tuple[Tensor, Tensor]:
    """Return each bag's maximum, and the row of its first term that has it. An empty bag has 0."""
    if weight.is_cuda:  # one more bag takes the masked taps
        taps = Taps(taps.cells % (bags + 1), taps.sources.clamp(0, len(weight) - 1))
    terms, shape = weight[taps.sources], (bags + weight.is_cuda, weight.shape[1])
    index = taps.cells[:, None].expand(terms.shape)
    places = torch.arange(len(terms), device=terms.device)
    out = choose(
        torch.scatter_reduce, terms.new_zeros(shape), 0, index, terms, "amax", include_self=False
    )
    places = places[:, None].masked_fill(terms < out[taps.cells], len(terms))
    first = index.new_full(shape, len(terms)).scatter_reduce_(0, index, places, "amin")
    return out[:bags], torch.cat([taps.sources, taps.sources.new_zeros(1)])[first[:bags]]


def _taps_in_order(
    taps: Taps, offsets: Tensor, bags: int, rows: int, padding: int
) -> tuple[Taps, Tensor]:
    """Check the indices and offsets, and return the taps that count and each bag's number."""
    cells, indices = taps.cells, taps.sources
    least, most = map(int, indices.aminmax()) if len(indices) else (0, -1)
    require(least >= 0 and most < rows and (offsets.diff() >= 0).all())
    require(len(offsets) == 0 or (offsets[0] == 0 and offsets[-1] <= len(indices)))
    if least <= padding <= most or (len(cells) and not 0 <= cells[-1] < bags):
        taps = taps.where(_is_used(indices, cells, bags, padding))
    return taps, torch.searchsorted(taps.cells, torch.arange(bags + 1, device=cells.device)).diff()


def _taps_on_a_gpu(
    taps: Taps, offsets: Tensor, bags: int, rows: int, padding: int
) -> tuple[Taps, Tensor]:
    """Do the same without waiting. The taps are masked."""
    cells, indices = taps.cells, taps.sources
    checks = (indices >= 0) & (indices < rows), offsets.diff() >= 0, offsets[:1] == 0
    require_later(torch.cat([*checks, offsets[-1:] <= len(indices)]).all())
    taps = taps.masked(is_used := _is_used(indices, cells, bags, padding))
    return taps, cells.new_zeros(bags + 1).index_add_(0, taps.cells + 1, is_used.long())[1:]


@exact("_embedding_bag", "_embedding_bag_forward_only")
def embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    by_frequency: bool = False,
    mode: int = _SUM,
    sparse: bool = False,
    scales: Tensor | None = None,
    has_last_offset: bool = False,
    padding: int = -1,
) -> tuple[Tensor, ...]:
    require(
        weight.ndim == 2 and indices.ndim == offsets.ndim == 1 and not indices.is_floating_point()
    )
    require(scales is None or (scales.dtype == weight.dtype and scales.shape == indices.shape))
    bags, cells = len(offsets) - has_last_offset, _bags_of(indices, offsets)
    find = _taps_on_a_gpu if weight.is_cuda else _taps_in_order
    taps, sizes = find(Taps(cells, indices.long(), scales), offsets, bags, len(weight), padding)
    chosen, divisors = sizes, sizes if mode == _MEAN else None
    if mode == MAX:
        out, chosen = _maxima(weight, taps, bags)
    elif suits_kernel(weight, taps.sources, scales):
        out = sum_runs(weight, functional.pad(sizes.cumsum(0), (1, 0)), taps, divisors)
    else:
        out = gather_sums(weight, taps, bags, divisors)
    dtype = torch.promote_types(indices.dtype, offsets.dtype)
    return out, cells.to(dtype), sizes.to(dtype), chosen.to(dtype, copy=True)


def _divided(taps: Taps, divisors: Tensor) -> Taps:
    weights = torch.ones_like(divisors) if taps.weights is None else taps.weights
    return taps._replace(weights=weights.to(DOUBLE) / divisors)


def backward_taps(
    bags: int,
    indices: Tensor,
    offsets: Tensor,
    sizes: Tensor,
    mode: int,
    scales: Tensor | None,
    padding: int,
    keep: Callable[[Taps, Tensor], Taps] = Taps.where,
) -> Taps:
    """Return the terms that the bags give the table's rows, for a sum or a mean."""
    cells = _bags_of(indices, offsets)
    taps = keep(Taps(indices.long(), cells, scales), _is_used(indices, cells, bags, padding))
    if mode != _MEAN or not bags:
        return taps
    return _divided(taps, sizes[taps.sources.clamp(0, bags - 1)])


@recipe("_embedding_bag_backward")
def embedding_bag_backward(
    grad: Tensor,
    indices: Tensor,
    offsets: Tensor,
    cells: Tensor,
    sizes: Tensor,
    chosen: Tensor,
    rows: int,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    scales: Tensor | None,
    padding: int = -1,
) -> Any:
    """Return the table's gradient.

    It is exact, except that a mean or a frequency becomes a float64 weight.
    """
    if mode == MAX:
        terms = grad.masked_fill(sizes[: len(grad), None] == 0, 0)
        return rs.scatter_add(grad.new_zeros(rows, grad.shape[1]), 0, chosen, terms)
    keep = Taps.where if sparse else Taps.masked
    taps = backward_taps(len(grad), indices, offsets, sizes, mode, scales, padding, keep)
    if by_frequency:
        counts = rs.scatter(torch.ones_like(indices), indices, 0, rows)
        taps = _divided(taps, counts[taps.cells.clamp(0, rows - 1)])
    if not sparse:
        return gather_sums(grad, taps, rows)
    factors = 1 if taps.weights is None else taps.weights[:, None]
    values = apply(arithmetic.times, grad[taps.sources], factors, 1)
    return torch.sparse_coo_tensor(
        taps.cells[None], values, (rows, grad.shape[1]), check_invariants=False
    )


@exact("_embedding_bag_per_sample_weights_backward")
def scales_backward(
    grad: Tensor,
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    cells: Tensor,
    mode: int,
    padding: int = -1,
) -> Any:
    cells = _bags_of(indices, offsets)
    kept = _is_used(indices, cells, len(grad), padding)
    if not len(grad):
        return grad.new_zeros(len(indices))
    rows = grad[cells * kept, None], weight[indices.clamp(0, len(weight) - 1), :, None]
    return rs.matmul(*rows).view(-1).masked_fill(~kept, 0)
