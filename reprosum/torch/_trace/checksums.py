"""A parameter's hash in a trace of steps. It is a sum, so each rank can take its own shard's.

docs/traces.md defines it.
"""

import collections
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from reprosum._core.formats import NOT_A_NUMBER, special_bits
from reprosum._jobs.dtypes import Array, encoding_of
from reprosum._libraries.torch.memory import NUMPY_DTYPES
from reprosum._libraries.torch.tensors import plain_view, view_of
from reprosum.cpu import backend as cpu
from reprosum.torch._exact import cells
from reprosum.torch._host.bookkeeping import bookkeeping
from reprosum.torch._host.dtensors import is_sharded, local
from reprosum.torch._sharded.presence import whole

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# A GPU takes this many elements at a time, in torch's integer ops.
_CHUNK = 1 << 22


def _floats(x: Tensor) -> Tensor:
    """Return contiguous real floats that hold x's values."""
    x = x if x.layout is torch.strided else x.to_dense()
    x = torch.view_as_real(x.resolve_conj()) if x.is_complex() else x
    is_usual = x.is_floating_point() and x.dtype in NUMPY_DTYPES
    return (x if is_usual else x.double()).contiguous()


def by_torch(x: Tensor, firsts: Tensor | None) -> Tensor:
    """Return the sum on x's device. firsts has the position of each of its rows."""
    total, run = (
        x.new_zeros((), dtype=torch.int64),
        x.numel() // len([0] if firsts is None else firsts),
    )
    nan = special_bits(NOT_A_NUMBER, encoding_of(NUMPY_DTYPES[x.dtype]).format)
    for number, chunk in enumerate(x.view(-1).split(_CHUNK)):
        at = torch.arange(len(chunk), device=x.device) + number * _CHUNK
        key = ((at if firsts is None else firsts[at // run] + at % run) + 1) * cpu.MULTIPLIER
        bits = chunk.view(_INTEGERS[x.itemsize]).long().masked_fill(chunk.isnan(), nan)
        total += ((bits ^ (bits >> 32) & 0xFFFFFFFF) * (key ^ key >> 29 | 1)).sum()
    return total


def _own_rows(x: Any) -> tuple[Tensor, Tensor | None, list[int]]:
    """Return this rank's elements, their rows' positions, and the mesh's axes to add them over."""
    from reprosum.torch._sharded import layouts

    ranges = layouts.ranges_of(x.shape, x.device_mesh, x.placements)
    if not ranges or x.is_complex():
        return whole(x), None, []
    box, last = layouts.box(x.shape, x.device_mesh, x.placements), ranges[-1].axis
    own = cells.whole(x.shape)[tuple(slice(each.start, each.stop) for each in box[: last + 1])]
    axes = [at for at, each in enumerate(x.placements) if not each.is_replicate()]
    if not own.numel():
        return local(x), None, axes
    first_of_each_row: Any = ..., *[0] * (x.ndim - last)
    firsts = cells.listed(own[first_of_each_row], local(x).device)
    return local(x), firsts.reshape(-1), axes


def of_parameters(parameters: Sequence[Tensor]) -> Array:
    """Return each one's sum. Every rank that holds a shard of one must make the call."""
    totals = np.zeros(len(parameters), np.int64)
    elsewhere, to_add = collections.defaultdict(dict), collections.defaultdict(list)  # type: Any, Any
    held = {}
    for at, x in enumerate(parameters):
        view = plain_view(x) if x.is_floating_point() else None
        if view is not None and view.flags.c_contiguous and view.size:
            cpu.add_checksum(view, None, totals[at:])
        else:
            held[at] = _own_rows(x) if is_sharded(x) else (x, None, [])
    with bookkeeping():
        for at, (x, firsts, axes) in held.items():
            for axis in axes:
                to_add[parameters[at].device_mesh, axis].append(at)  # type: ignore[attr-defined]
            if not x.numel():
                continue
            if x.is_cpu:
                starts = None if firsts is None else firsts.numpy()
                cpu.add_checksum(view_of(_floats(x)), starts, totals[at:])
            else:
                elsewhere[x.device][at] = by_torch(_floats(x), firsts)
        for found in elsewhere.values():
            totals[list(found)] = torch.stack(list(found.values())).tolist()
        for (mesh, axis), numbers in to_add.items():
            sums = torch.from_numpy(totals[numbers]).to(mesh.device_type)
            dist.all_reduce(sums, group=mesh.get_group(axis))
            totals[numbers] = sums.tolist()
    return totals
