"""Each cell's maximum or minimum. Its gradient goes to the first term that has it."""

import torch
from torch import Tensor

from reprosum._libraries.torch.registry import is_eager, needs_grad
from reprosum._libraries.torch.tensors import from_view, view_of
from reprosum.cpu import backend as cpu

_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def rows_by_torch(x: Tensor, index: Tensor, cells: int, is_max: bool) -> Tensor:
    """Return the first row that has each cell's extreme, as the CPU's kernel does, on any device.

    A maximum of integers is free of order.
    """
    most = torch.iinfo(torch.int64).max
    if x.is_floating_point():
        bits = x.contiguous().view(_BITS[x.itemsize])
        keys = torch.where(bits < 0, bits ^ torch.iinfo(bits.dtype).max, bits).long()
    else:
        keys = x.view(torch.int64) ^ ~most if x.dtype == torch.uint64 else x.long()
    keys = keys if is_max else ~keys
    keys = keys.masked_fill(x.isnan(), most) if x.is_floating_point() else keys
    index, shape = index[:, None].expand(x.shape), (cells, x.shape[1])
    best = keys.new_full(shape, ~most).scatter_reduce_(0, index, keys, "amax")
    rows = torch.arange(len(x), device=x.device)[:, None].where(
        keys == best.gather(0, index), len(x)
    )
    return keys.new_full(shape, len(x)).scatter_reduce_(0, index, rows, "amin")


def of_cells(x: Tensor, index: Tensor, cells: int, is_max: bool) -> tuple[Tensor, Tensor]:
    """Return each cell's extreme and its row. An empty cell has 0, and the row len(x)."""
    if x.is_cpu:
        values, rows = map(from_view, cpu.find_extremes(view_of(x), view_of(index), cells, is_max))
        if is_eager(x) and not needs_grad(x):
            return values, rows
    else:
        rows = rows_by_torch(x.detach(), index, cells, is_max)
    if not len(x):
        return torch.cat([x, x.new_zeros(rows.shape)]), rows
    is_empty = rows[:, :1] == len(x)
    if not is_empty.any():
        return x.gather(0, rows), rows
    return x.gather(0, rows.clamp(max=len(x) - 1)).masked_fill(is_empty, 0), rows
