"""A sparse tensor's entries, and the exact sums of those that share a cell."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from reprosum._api import functions as rs


def entries(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the coordinates (axis, entry) and the values, duplicates and all."""
    x = x if x.is_sparse else x.to_sparse()
    return x._indices(), x._values()


def positions(coordinates: Tensor, shape: Sequence[int]) -> Tensor:
    if len(coordinates) == 1:
        return coordinates[0]
    flat = coordinates.new_zeros(coordinates.shape[1])
    for along, size in zip(coordinates, shape, strict=False):
        flat = flat * size + along
    return flat


def _repeats_a_cell(x: Tensor) -> bool:
    cells = positions(entries(x)[0], x.shape)
    return not (cells.diff() > 0).all() and len(cells.unique()) < len(cells)


def may_have_duplicates(x: Any, *_: Any, **__: Any) -> bool:
    """Say whether two of a sparse tensor's floats may share a cell.

    torch forbids them in compressed layouts, but does not check, and graphs bring them.
    """
    if not isinstance(x, Tensor) or x.layout is torch.strided:
        return False
    if not (x.is_floating_point() or x.is_complex()):
        return False
    if x.is_sparse:
        return not x.is_coalesced()
    return x.layout in (torch.sparse_csr, torch.sparse_csc) and _repeats_a_cell(x)


def merged(x: Tensor, keeps_minus_zero: bool = False) -> Tensor:
    """Return a coalesced copy, in which the entries of each cell are added exactly."""
    coordinates, values = entries(x)
    distinct, slots = positions(coordinates, x.shape).unique(return_inverse=True)
    kept = coordinates.new_empty(len(coordinates), len(distinct)).index_copy_(1, slots, coordinates)
    sums = rs.scatter(values, slots, dim_size=len(distinct))
    if keeps_minus_zero and not x.is_complex():
        others = rs.scatter((values != 0) | ~values.signbit(), slots, dim_size=len(distinct))
        sums.masked_fill_(others == 0, -0.0)
    return torch.sparse_coo_tensor(kept, sums, x.shape, is_coalesced=True, check_invariants=False)


def to_dense(x: Tensor) -> Tensor:
    return (merged(x) if may_have_duplicates(x) else x).to_dense()


def with_values(x: Tensor, values: Tensor) -> Tensor:
    out = x.to(values.dtype, copy=True)
    (out._values() if out.is_sparse else out.values()).copy_(values)
    return out


def from_entries(coordinates: Tensor, values: Tensor, shape: Any) -> Tensor:
    return torch.sparse_coo_tensor(coordinates, values, shape, check_invariants=False)


def in_layout(x: Tensor, layout: torch.layout) -> Tensor:
    """Convert a coalesced tensor to this layout."""
    return x.to_dense() if layout is torch.strided else x.to_sparse(layout=layout)
