"""Scatters that reduce the terms of each cell."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from reprosum._api import functions as rs
from reprosum._jobs.kinds import Call, Reduce
from reprosum._jobs.scatter import Scatter
from reprosum._libraries.torch import scatters
from reprosum.torch._ops.common import rounded
from reprosum.torch._ops.reductions.extremes import choose
from reprosum.torch._ops.table import Unsupported, exact, recipe, require

aten = torch.ops.aten

INDEX_DTYPES = torch.int32, torch.int64


def _with_index_check(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def compute(x: Tensor, dim: int, index: Tensor, src: Tensor, **options: Any) -> Tensor:
        require(index.dtype in INDEX_DTYPES or index.numel() == 0)
        return function(x, dim, index, src, **options)

    return compute


for _function in rs.scatter_add, rs.scatter_add_, rs.index_add, rs.index_add_:
    exact(_function.__name__)(_with_index_check(_function))


def numbered(x: Tensor) -> Tensor:
    """Return each element's position in C order."""
    return torch.arange(x.numel(), device=x.device).view(x.shape)


def reached(src: Tensor, index: Tensor) -> Tensor:
    """Return the part of src that an index of torch.scatter's kind uses."""
    require(max(src.ndim, 1) == max(index.ndim, 1))
    return src[tuple(map(slice, index.shape or [1]))[: src.ndim]].reshape(index.shape)


def products_of_cells(terms: Tensor, cells: Tensor, count: int) -> Tensor:
    """Multiply each cell's terms: sorted, in float64, with steps of 1, 2, 4..."""
    if terms.is_complex():
        raise Unsupported("for a product of complex numbers")
    bits = terms.double().view(torch.int64)  # integers sort several times as fast
    order = torch.where(bits < 0, ~bits ^ torch.iinfo(torch.int64).min, bits).argsort(stable=True)
    order = order[cells[order].argsort(stable=True)]
    cells, factors = cells[order], terms[order].double()
    sizes = torch.bincount(cells, minlength=count)
    ranks = numbered(cells) - (sizes.cumsum(0) - sizes)[cells]
    while ranks.any():  # each term of even rank takes in the next, if that is of its cell
        factors = factors * factors.roll(-1).masked_fill(ranks.roll(-1) == 0, 1)
        (kept,) = (ranks & 1 == 0).nonzero(as_tuple=True)
        factors, ranks = factors[kept], ranks[kept] >> 1
    return terms.new_ones(count).masked_scatter(sizes > 0, rounded(factors, terms.dtype))


@exact("scatter_reduce")
def scatter_reduce(
    x: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
) -> Any:
    if reduce in ("amax", "amin", "max", "min"):
        return choose(aten.scatter_reduce, x, dim, index, src, reduce, include_self=include_self)
    require(reduce in ("sum", "mean", "prod") and x.dtype == src.dtype)
    if reduce == "sum" or index.numel() == 0:
        return rs.scatter_add(x if include_self else x.scatter(dim, index, 0), dim, index, src)
    cells, terms = numbered(x).gather(dim, index).reshape(-1), reached(src, index).reshape(-1)
    is_named = torch.bincount(cells, minlength=x.numel()).view(x.shape) > 0
    if include_self:
        cells, terms = torch.cat([cells, numbered(x).view(-1)]), torch.cat([terms, x.reshape(-1)])
    if reduce == "prod":
        return torch.where(is_named, products_of_cells(terms, cells, x.numel()).view(x.shape), x)
    return torch.where(is_named, rs.scatter(terms, cells, 0, x.numel(), "mean").view(x.shape), x)


def _slice_means(x: Tensor, dim: int, index: Tensor, source: Tensor, include_self: bool) -> Any:
    size = x.shape[dim]
    is_named = torch.bincount(index, minlength=size) > 0
    if include_self:
        index = torch.cat([index, torch.arange(size, device=index.device)])
        source = torch.cat([source, x], dim)
    means = rs.scatter(source, index, dim, size, "mean")
    return means if is_named.all() else torch.where(is_named.view(_along(x, dim)), means, x)


def _along(x: Tensor, dim: int) -> list[int]:
    return [-1 if axis == dim % x.ndim else 1 for axis in range(x.ndim)]


@exact("index_reduce")
def index_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Any:
    is_whole = x.ndim == source.ndim > 0 < source.numel() and x.dtype == source.dtype
    if reduce == "mean" and is_whole and x.select(dim, 0).shape == source.select(dim, 0).shape:
        return _slice_means(x, dim, index.long().reshape(-1), source, include_self)
    index = index.long().view(_along(source, dim)).expand(source.shape)
    return scatter_reduce(x, dim, index, source, reduce, include_self=include_self)


@exact("bincount", when=lambda x, weights=None, minlength=0: weights is not None)
def bincount(x: Tensor, weights: Tensor, minlength: int = 0) -> Any:
    return rs.bincount(x, weights, minlength)


@exact("segment_reduce")
def segment_reduce(
    data: Tensor,
    reduce: str,
    *,
    lengths: Tensor | None = None,
    indices: Tensor | None = None,
    offsets: Any = None,
    axis: int = 0,
    unsafe: bool = False,
    initial: float | None = None,
) -> Tensor:
    require(indices is None and (offsets is not None or lengths is not None))
    axis, rows = axis % data.ndim, data.shape[axis]
    if offsets is None and lengths is not None:
        require(unsafe or (lengths.min() >= 0 and (lengths.sum(-1) == rows).all()))
        offsets = torch.nn.functional.pad(lengths.cumsum(-1), (1, 0))
    require(offsets.shape[:-1] == data.shape[:axis])
    outers, bounds = math.prod(data.shape[:axis]), offsets.shape[-1]
    places = torch.arange(rows, device=data.device).repeat(outers, 1)
    # Rows before the first offset and after the last get a cell each, which is then dropped.
    cells = torch.searchsorted(
        offsets.long().reshape(outers, bounds).contiguous(), places, right=True
    )
    cells = (cells + torch.arange(outers, device=data.device)[:, None] * (bounds + 1)).view(-1)
    terms = data.flatten(0, axis)
    empty = {"mean": math.nan, "prod": 1, "max": -math.inf, "min": math.inf}
    start = empty.get(reduce, 0) if initial is None else initial
    base = data.new_full((outers * (bounds + 1), *terms.shape[1:]), start)
    if reduce == "mean":
        base = base.index_fill(0, cells, 0) if initial is None else base
        job = Scatter(Call.INDEX_ADD, 0, reduce=Reduce.MEAN)
        out = scatters.scatter(base, terms, cells, data.dtype, *job)
    else:
        out = index_reduce(base, 0, cells, terms, reduce)
    out = out.view(*data.shape[:axis], bounds + 1, *terms.shape[1:])
    return out.narrow(axis, 1, bounds - 1).contiguous()


@recipe("_segment_reduce_backward", when=lambda grad, out, data, reduce, **_: reduce == "prod")
def segment_product_backward(
    grad: Tensor,
    out: Tensor,
    data: Tensor,
    reduce: str,
    *,
    initial: float | None = None,
    **segments: Any,
) -> Tensor:
    """Return the gradient of each segment's product.

    torch divides the product by each factor, but for a zero it multiplies the rest in order. There
    it is given their signs alone, and then scaled by the product of their sizes.
    """
    backward = functools.partial(aten._segment_reduce_backward, reduce=reduce, **segments)
    is_special, initial = (data == 0) | data.isnan(), 1 if initial is None else initial
    sizes = segment_reduce(
        data.abs().masked_fill(is_special, 1), reduce, initial=abs(initial), unsafe=True, **segments
    )
    units = torch.where(is_special, data, data.sign())
    signed = backward(grad * sizes, out, units, initial=math.copysign(1, initial))
    return torch.where(is_special, signed, backward(grad, out, data, initial=initial))
