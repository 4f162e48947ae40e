"""A `where` gives, for each element of a tensor, the cell of a flat sum that its terms go to.

It is either an int64 tensor of cells, with -1 for none, or a meta tensor whose strides and offset
give them. The second kind is what views make, and it costs no memory.
"""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

NOWHERE = -1


def whole(shape: Sequence[int]) -> Tensor:
    """Return the cells in C order."""
    return torch.empty(tuple(shape), dtype=torch.int64, device="meta")


def _offsets(where: Tensor, device: torch.device) -> list[Tensor]:
    """Return a tensor for each axis. They broadcast, and add up to the cells."""
    offsets = [torch.full((), int(where.storage_offset()), device=device)]
    for axis, (size, stride) in enumerate(zip(where.shape, where.stride(), strict=True)):
        steps = torch.arange(size, device=device).view(size, *[1] * (where.ndim - 1 - axis))
        offsets = [*offsets, steps * stride] if axis else [steps * stride + offsets[0]]
    return offsets


def listed(where: Tensor, device: torch.device) -> Tensor:
    """Return the cells as an int64 tensor on this device."""
    if not where.is_meta:
        return where.to(device)
    return functools.reduce(torch.add, _offsets(where, device))


def selected(where: Tensor, select: Callable[[Tensor], Tensor], device: torch.device) -> Tensor:
    """Apply an indexing op, without listing the cells that it does not pick."""
    if not where.is_meta:
        return select(where.to(device))
    picked = (select(each.expand(where.shape)) for each in _offsets(where, device))
    return functools.reduce(torch.add, picked)


def reshaped(where: Tensor, shape: Sequence[int], device: torch.device) -> Tensor:
    try:
        return where.view(tuple(shape))
    except RuntimeError:  # no strides describe it
        return listed(where, device).reshape(tuple(shape))


def compact(where: Tensor, axes: Sequence[int]) -> Tensor:
    """Shrink to size 1 each of these axes along which the cell stays the same."""
    for axis in axes:
        if where.shape[axis] > 1:
            first = where.narrow(axis, 0, 1)
            is_listed_alike = not where.is_meta and torch.equal(where, first.expand_as(where))
            where = first if where.stride(axis) == 0 or is_listed_alike else where
    return where


def is_distinct(where: Tensor) -> bool:
    """Say whether the strides alone show that no two elements have one cell."""
    reach = 0
    for stride, size in sorted(zip(where.stride(), where.shape, strict=True)):
        if size > 1 and stride <= reach:
            return False
        reach += stride * (size - 1)
    return where.is_meta


def repeats(where: Tensor, device: torch.device) -> int:
    """Return the most elements that have one cell."""
    if is_distinct(where):
        return 1
    cells = listed(where, device).reshape(-1)
    return int(torch.bincount(cells - NOWHERE, minlength=2)[1:].max())


def _window(planes: Tensor, where: Tensor) -> Tensor:
    start = planes.storage_offset() + where.storage_offset()
    strides = planes.stride(0), *where.stride()
    return planes.as_strided((len(planes), *where.shape), strides, start)


def add_at(planes: Tensor, where: Tensor, values: Tensor) -> None:
    """Add values to the cells of each plane.

    planes is (plane, cell), with adjacent cells. values has a where's worth for each plane.
    """
    if is_distinct(where):
        _window(planes, where).add_(values.view(len(planes), *where.shape))
        return
    cells, values = listed(where, planes.device).reshape(-1), values.reshape(len(planes), -1)
    if cells.min() == NOWHERE:
        cells, values = cells[cells != NOWHERE], values[:, cells != NOWHERE]
    for plane, row in zip(planes, values, strict=True):
        plane.index_add_(0, cells, row)


def find(where: Tensor, is_wanted: Tensor) -> tuple[tuple[Tensor, ...], Tensor]:
    """Return the coordinates of the elements whose cells are wanted, and those cells."""
    if where.is_meta:
        found = _window(is_wanted[None], where)[0].nonzero(as_tuple=True)
        return found, selected(where, lambda x: x[found], is_wanted.device)
    where = where.to(is_wanted.device)
    found = (is_wanted[where] & (where != NOWHERE)).nonzero(as_tuple=True)
    return found, where[found]
