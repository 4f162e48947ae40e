"""Sums of overlapping windows: the reverse of unfolding."""

import math
from typing import Any

import torch
from torch import Tensor

from reprosum._api import functions as rs
from reprosum.torch._ops.table import exact, require


@exact("unfold_backward")
def unfold_backward(grad: Tensor, shape: list[int], dim: int, size: int, step: int) -> Any:
    if not shape:
        return rs.sum(grad)
    dim %= len(shape)
    starts, steps = (torch.arange(n, device=grad.device) for n in (grad.shape[dim], size))
    terms = grad.movedim(-1, dim + 1).flatten(dim, dim + 1)
    return rs.scatter(terms, (starts[:, None] * step + steps).view(-1), dim, shape[dim])


@exact("col2im")
def col2im(columns: Tensor, size: list[int], *window: list[int]) -> Tensor:
    """Add each window's terms into their pixels.

    im2col of the pixels' numbers says where each term goes; padding goes to cell 0.
    """
    numbers = torch.arange(1, math.prod(size) + 1, dtype=torch.float64, device=columns.device)
    cells = torch.ops.aten.im2col(numbers.view(1, *size), *window).long()
    require(columns.ndim in (2, 3) and columns.shape[-1] == cells.shape[-1])
    terms = columns.unflatten(-2, (-1, len(cells))).flatten(-2)
    sums = rs.scatter(terms, cells.view(-1), -1, len(numbers) + 1)
    return sums[..., 1:].unflatten(-1, size).contiguous()  # type: ignore[no-any-return]
