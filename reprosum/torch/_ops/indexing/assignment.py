"""Assignment through indices. Of duplicates, the last wins, unless they accumulate."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from reprosum._api import functions as rs
from reprosum.torch._ops.captures import is_captured
from reprosum.torch._ops.common import Operand, beside
from reprosum.torch._ops.indexing.scatters import (
    INDEX_DTYPES,
    numbered,
    reached,
    scatter_reduce,
)
from reprosum.torch._ops.table import exact, has_floats, ordered, require

# An advanced index: a tensor of positions, a mask, or None for a whole axis.
Indices = Sequence[Tensor | None]


def stored_lines(index: Tensor, dim: int) -> Tensor:
    """Return an index with dim last, and only one line along each axis that is broadcast."""
    lines = index.movedim(dim, -1)
    return lines[tuple(slice(None if step else 1) for step in lines.stride()[:-1])]


def _repeats(index: Tensor, dim: int = 0) -> bool:
    """Say whether any line of the index along dim may name a cell twice."""
    if index.ndim == 0 or index.numel() < 2:
        return False
    if is_captured(index):  # it may, in some replay
        return True
    return not stored_lines(index, dim).sort().values.diff().all()


def _scatter_differs(
    x: Tensor, dim: int, index: Tensor, src: Operand, reduce: str | None = None
) -> bool:
    return has_floats(x) if reduce else isinstance(src, Tensor) and _repeats(index, dim)


@exact("scatter", when=_scatter_differs)
def scatter(x: Tensor, dim: int, index: Tensor, src: Any, reduce: str | None = None) -> Any:
    src = src if isinstance(src, Tensor) else x.new_full((), src).expand(index.shape)
    if reduce:
        return scatter_reduce(
            x, dim, index, src, {"add": "sum", "multiply": "prod"}.get(reduce, "")
        )
    places = torch.ones_like(index, dtype=torch.int64).cumsum(dim) - 1
    last = torch.zeros_like(x, dtype=torch.int64).scatter_reduce_(dim, index, places, "amax")
    return x.scatter(dim, index, reached(src, index).gather(dim, last.gather(dim, index)))


@ordered("index_copy", when=lambda x, dim, index, source: _repeats(index))
def index_copy(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    require(source.shape[dim] == len(index))
    if is_captured(index):  # then the duplicates all write the last one's values
        last = index.new_zeros(x.shape[dim]).scatter_reduce_(0, index, numbered(index), "amax")
        return x.index_copy(dim, index, source.index_select(dim, last[index]))
    distinct, slots = index.unique(return_inverse=True)
    last = torch.zeros_like(distinct).scatter_reduce_(0, slots, numbered(index), "amax")
    return x.index_copy(dim, distinct, source.index_select(dim, last))


def _from_the_front(index: Tensor, size: int) -> Tensor:
    """Check an index's range, and make its negative entries count from the front."""
    if is_captured(index):  # what is out of range stays so, for the scatter to report
        return torch.where(index < 0, index + size, index)
    least, most = map(int, index.aminmax()) if index.numel() else (0, -1)
    require(-size <= least and most < size)
    return index % size if least < 0 else index


def _flat_index(x: Tensor, indices: Indices) -> tuple[list[int], Tensor]:
    """Return the axes that advanced indices address, and positions in those axes as one."""
    axes, flat, axis = list[int](), x.new_zeros((), dtype=torch.int64), 0
    for index in indices:
        if index is None:
            axis += 1
            continue
        is_mask = index.dtype in (torch.bool, torch.uint8)
        require(
            index.shape == x.shape[axis : axis + index.ndim]
            if is_mask
            else index.dtype in INDEX_DTYPES
        )
        for along in index.to(x.device).nonzero().T if is_mask else [beside(index, x)]:
            size = x.shape[axis]
            along = _from_the_front(along.long(), size)
            if axes and is_captured(along):
                is_bad = (along < 0) | (along >= size) | (flat < 0)
                flat = (flat * size + along).masked_fill(is_bad, -1)
            else:
                flat = flat * size + along if axes else along
            axes, axis = [*axes, axis], axis + 1
    return axes, flat


def _put_differs(
    x: Tensor, indices: Indices, values: Tensor, accumulate: bool = False, unsafe: bool = False
) -> bool:
    if accumulate:
        return has_floats(x)
    given = [index for index in indices if index is not None]
    may_repeat = any(index.dtype in INDEX_DTYPES and index.numel() > 1 for index in given)
    return may_repeat and values.numel() > 1 and _repeats(_flat_index(x, indices)[1].reshape(-1))


def as_rows(x: Tensor, indices: Indices, values: Tensor) -> tuple[Tensor, int, Tensor, Tensor]:
    """Return x with the addressed axes first, their number, positions in them, and the rows."""
    require(x.dtype == values.dtype)
    axes, flat = _flat_index(x, indices)
    moved = x.movedim(axes, list(range(len(axes))))
    rest, flat = moved.shape[len(axes) :], flat.contiguous()
    # The index's axes stand where the addressed ones did if those are adjacent, and else first.
    at = axes[0] if axes and axes[-1] - axes[0] == len(axes) - 1 else 0
    values = beside(values, x).expand((*rest[:at], *flat.shape, *rest[at:]))
    values = values.movedim(list(range(at, at + flat.ndim)), list(range(flat.ndim)))
    return moved, len(axes), flat.view(-1), values.reshape(flat.numel(), *rest)


@exact("index_put", "_index_put_impl", "_unsafe_index_put", when=_put_differs)
def index_put(
    x: Tensor, indices: Indices, values: Tensor, accumulate: bool = False, unsafe: bool = False
) -> Tensor:
    moved, axes, flat, terms = as_rows(out := x.clone(), indices, values)
    rows = moved.reshape(math.prod(moved.shape[:axes]), *terms.shape[1:])
    moved.copy_(
        (rs.index_add if accumulate else index_copy)(rows, 0, flat, terms).view(moved.shape)
    )
    return out


def _flat_put(
    x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False
) -> tuple[Tensor, Indices, Tensor, bool]:
    """Turn put's arguments into index_put's."""
    require(index.numel() == source.numel() and index.dtype == torch.int64)
    return x.reshape(-1), [index.reshape(-1)], source.reshape(-1), accumulate


@exact(
    "put", when=lambda x, *rest: _put_differs(*_flat_put(x.new_empty(()).expand(x.numel()), *rest))
)
def put(x: Tensor, *rest: Any) -> Tensor:
    return index_put(*_flat_put(x, *rest)).view(x.shape)
