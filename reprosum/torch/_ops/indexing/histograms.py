"""Histograms with edges. A cell's weights have an exact sum."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from reprosum._api import functions as rs
from reprosum.torch._ops.common import DOUBLE, require_alike, rounded
from reprosum.torch._ops.elementwise.ranges import linspace
from reprosum.torch._ops.table import recipe, require


def _edges(column: Tensor, bins: int, limits: Sequence[float] | None) -> Tensor:
    low, high = limits or (map(float, column.aminmax()) if column.numel() else (0, 1))
    require(bins > 0 and -math.inf < low <= high < math.inf)
    low, high = (low - 0.5, high + 0.5) if low == high else (low + 0.0, high + 0.0)
    return linspace(low, high, bins + 1, dtype=column.dtype, device=column.device)


@recipe("_histogramdd_bin_edges")
def even_edges(
    x: Tensor, bins: list[int], *, range: Sequence[float] | None = None, **_: object
) -> list[Tensor]:
    require(
        x.ndim >= 2 and len(bins) == x.shape[-1] and (range is None or len(range) == 2 * len(bins))
    )
    return [
        _edges(x[..., axis], count, range and range[2 * axis : 2 * axis + 2])
        for axis, count in enumerate(bins)
    ]


@recipe("_histogramdd_from_bin_tensors")
def between_edges(
    x: Tensor, edges: list[Tensor], *, weight: Tensor | None = None, density: bool = False
) -> Tensor:
    """Sum the weights in each bin.

    A bin holds its lower edge, and the last one its upper edge too.
    """
    require_alike(x, weight, *edges)
    require(x.ndim >= 2 and len(edges) == x.shape[-1] and all(y.ndim == 1 < len(y) for y in edges))
    require(weight is None or weight.shape == x.shape[:-1])
    points, shape = x.flatten(0, -2), [len(each) - 1 for each in edges]
    cells, is_inside = points.new_zeros(len(points), dtype=torch.int64), True
    for column, each in zip(points.T.contiguous(), edges, strict=True):
        cells = cells * (len(each) - 1) + torch.searchsorted(
            each[1:-1].contiguous(), column, right=True
        )
        is_inside = is_inside & (column >= each[0]) & (column <= each[-1])
    terms = points.new_ones(len(points)) if weight is None else weight.reshape(-1)
    terms, cells = terms[is_inside].to(DOUBLE if density else x.dtype), cells[is_inside]
    sums = rs.scatter(terms, cells, dim_size=math.prod(shape)).view(shape)
    if density:
        sums = sums / rs.sum(terms).view(1)
        for axis, each in enumerate(edges):
            sums = sums / each.to(DOUBLE).diff().view(-1, *[1] * (len(edges) - axis - 1))
    return rounded(sums, x.dtype)


@recipe("_histogramdd_from_bin_cts")
def in_even_bins(
    x: Tensor, bins: list[int], *, range: Sequence[float] | None = None, **options: Any
) -> Tensor:
    return between_edges(x, even_edges(x, bins, range=range), **options)


@recipe("histogram")
def histogram(
    x: Tensor,
    bins: Tensor | int = 100,
    *,
    range: Sequence[float] | None = None,
    weight: Tensor | None = None,
    density: bool = False,
) -> tuple[Tensor, Tensor]:
    points, weight = x.reshape(-1, 1), None if weight is None else weight.reshape(-1)
    edges = bins.clone() if isinstance(bins, Tensor) else even_edges(points, [bins], range=range)[0]
    return between_edges(points, [edges], weight=weight, density=density), edges
