"""Sums over a sharded axis, for which exchanging unrounded totals moves less than gathering does.

Each function returns None where it does not apply, or would move more.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard

from reprosum._engine import rationals
from reprosum._jobs.kinds import Reduce
from reprosum._libraries.torch.memory import NUMPY_DTYPES
from reprosum._libraries.torch.tensors import from_host
from reprosum.torch._exact import bins, cells
from reprosum.torch._exact.pending import PendingSum
from reprosum.torch._exact.ranks import Ranks
from reprosum.torch._exact.rounding import rounded
from reprosum.torch._exact.summands import Matmuls, Summand, Terms
from reprosum.torch._host.dtensors import local
from reprosum.torch._ops.common import DOUBLE
from reprosum.torch._sharded import labels, layouts

# What an all-reduce sends and receives for each output: an estimate and its bound, or about 4 bins.
_ESTIMATE_BYTES, _BINS_BYTES = 2 * 17, 2 * 32


def _only_sharding(x: Any, axes: list[int]) -> int | None:
    """Return the one dimension of the mesh that shards x, if it does so along one of these axes."""
    shardings = [
        (at, each)
        for at, each in enumerate(getattr(x, "placements", ()))
        if not each.is_replicate()
    ]
    is_one = len(shardings) == 1 and type(shardings[0][1]) is Shard and shardings[0][1].dim in axes
    return shardings[0][0] if is_one and x.is_floating_point() else None


def _over_ranks(
    x: Any, at: int, summands: list[Summand], shape: Sequence[int], dtype: torch.dtype, count: int
) -> Any:
    pending, mesh = PendingSum(shape, dtype, x.device), x.device_mesh
    for summand in summands:
        if all(each.numel() for each in summand.tensors()):
            pending.add(summand)
    (out,) = rounded([pending], count, Ranks(mesh.get_group(at)))
    return layouts.wrap(out, mesh, layouts.replicated(mesh), shape)


def _matmul(
    a: Any, b: Any, bias: Any = None, dtype: torch.dtype | None = None, fold: int = 0
) -> Any:
    if fold or a.ndim < 2 or b.ndim != 2 or not isinstance(bias, Tensor | None):
        return None
    shape, dtype, given = (*a.shape[:-1], b.shape[1]), dtype or a.dtype, [a, b]
    found = [
        (x, at)
        for x, axis in ((a, a.ndim - 1), (b, 0))
        if (at := _only_sharding(x, [axis])) is not None
    ]
    is_real = all(x is None or x.is_floating_point() for x in (a, b, bias))
    if not (found and is_real and dtype.is_floating_point and a.shape[-1] == b.shape[0]):
        return None
    # Gathering moves the operands, and then the result, which has been computed in shards.
    gathered = sum(x.nbytes for x in given) + math.prod(shape) * dtype.itemsize
    cost = 2 * _BINS_BYTES if DOUBLE in (a.dtype, b.dtype, dtype) else _ESTIMATE_BYTES
    if not 0 < cost * math.prod(shape) < gathered:
        return None
    (x, at), mesh = found[0], found[0][0].device_mesh

    def along(y: Tensor, axis: int) -> Tensor:
        placements = tuple(Shard(axis) if each == at else Replicate() for each in range(mesh.ndim))
        return layouts.local_as(y, mesh, placements)

    where, pair = cells.whole(shape), (along(a, a.ndim - 1), along(b, 0).T)
    summands: list[Summand] = [Matmuls(where, [pair], 0, a.ndim - 1)]
    if bias is not None:
        added = layouts.local_as(bias, mesh, layouts.replicated(mesh)).expand(shape)
        summands += [Terms(where, added)] if mesh.get_local_rank(at) == 0 else []
    return _over_ranks(x, at, summands, shape, dtype, 1)


def _total(x: Any, axes: list[int], keeps_them: bool, dtype: torch.dtype, is_mean: bool) -> Any:
    at, count = _only_sharding(x, axes), math.prod(x.shape[axis] for axis in axes)
    if (
        at is None
        or not dtype.is_floating_point
        or not x.numel()
        or count * x.itemsize <= _BINS_BYTES
    ):
        return None
    kept = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    shape = [size for axis, size in enumerate(kept) if keeps_them or axis not in axes]
    terms = Terms(cells.whole(kept), local(x))
    return _over_ranks(x, at, [terms], shape, dtype, count if is_mean else 1)


def _reduction(is_mean: bool) -> Callable[..., Any]:
    def compute(x: Any, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
        if dtype not in (None, x.dtype):
            return None
        return _total(x, labels.reduced_axes(x, dim), keepdim, x.dtype, is_mean)

    return compute


def _our_reduction(
    x: Any, divisor: Tensor | None, axes: Sequence[int], dtype: torch.dtype, kind: int, fold: int
) -> Any:
    if divisor is not None or fold or kind not in (Reduce.SUM, Reduce.MEAN):
        return None
    return _total(x, list(axes), False, dtype, kind == Reduce.MEAN)


def _norm(
    x: Any,
    order: float = 2,
    dim: int | Sequence[int] | None = None,
    keepdim: bool = False,
    dtype: torch.dtype | None = None,
) -> Any:
    """Return the norm of a whole gradient, for clipping."""
    is_usual = order == 2 and dim is None and not keepdim and dtype in (None, x.dtype)
    if not (is_usual and isinstance(x, DTensor) and x.is_floating_point()):
        return None
    values, mesh = local(x).reshape(-1, 1), x.device_mesh
    (square,) = bins.sums_along(values, values, (1, 1))
    for at, placement in enumerate(x.placements):
        if not placement.is_replicate():
            square = sum(Ranks(mesh.get_group(at)).gather("a norm", square))
    root = rationals.rounded([rationals.root(square)], NUMPY_DTYPES[x.dtype])
    return layouts.wrap(from_host(root, x.device).view(()), mesh, layouts.replicated(mesh), ())


def _embedding(table: Any, indices: Tensor, *_: Any) -> Any:
    """Look up rows of a sharded table. One rank has each, and the others add zeros to its bytes."""
    at, mesh = _only_sharding(table, [0]), getattr(table, "device_mesh", None)
    if at is None or mesh is None or 2 * indices.numel() > len(table):
        return None
    indices = layouts.local_as(indices, mesh, layouts.replicated(mesh))
    if not indices.numel() or indices.min() < 0 or indices.max() >= len(table):
        return None  # the op itself will say so, on every rank
    own = layouts.box(table.shape, mesh, table.placements)[0]
    is_own = (indices >= own.start) & (indices < own.stop)
    out = local(table).new_zeros(*indices.shape, table.shape[1])
    out[is_own] = local(table)[indices[is_own] - own.start]
    dist.all_reduce(out.view(torch.uint8), group=mesh.get_group(at))
    return layouts.wrap(out, mesh, layouts.replicated(mesh), out.shape)


EXCHANGES: dict[str, Callable[..., Any]] = {
    "matmul": _matmul,
    "mm": _matmul,
    "sum": _reduction(False),
    "mean": _reduction(True),
    "reduce": _our_reduction,
    "linalg_vector_norm": _norm,
    "embedding": _embedding,
}
