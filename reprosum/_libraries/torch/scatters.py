"""reprosum::scatter, which serves every form of scatter, and its adjoint reprosum::gather."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from reprosum._engine import scatters
from reprosum._jobs.kinds import Call
from reprosum._jobs.scatter import Scatter
from reprosum._libraries.torch.compat import Context
from reprosum._libraries.torch.memory import NUMPY_DTYPES
from reprosum._libraries.torch.reductions import for_input, rescale
from reprosum._libraries.torch.registry import Derivatives, Op, register
from reprosum._libraries.torch.tensors import from_view, view_of

_JOB = "int call, int dim, SymInt? size, Scalar alpha, int reduce, int fold"


def _scatter(
    input: Tensor | None, src: Tensor, index: Tensor, dtype: torch.dtype, *fields: Any
) -> Tensor:
    job, base = Scatter._make(fields), None if input is None else view_of(input)
    return from_view(scatters.scatter(job, base, view_of(src), view_of(index), NUMPY_DTYPES[dtype]))


def _fake_scatter(
    input: Tensor | None, src: Tensor, index: Tensor, dtype: torch.dtype, *fields: Any
) -> Tensor:
    if input is not None:
        return input.new_empty(input.shape)
    job, shape = Scatter(*fields), list[Any](src.shape)
    if job.call == Call.SEGMENT_CSR:
        shape[job.dim] = index.shape[0] - 1
    elif job.size is None or job.call == Call.BINCOUNT:
        shape[job.dim] = torch.library.get_ctx().new_dynamic_size()
    else:
        shape[job.dim] = job.size
    return src.new_empty(shape, dtype=dtype)


def _adjoint(fields: Sequence[Any]) -> Scatter:
    """Return the job for a gradient, which is exact whatever the fold."""
    job = Scatter(*fields)
    alpha = job.alpha.conjugate() if isinstance(job.alpha, complex) else job.alpha
    return job._replace(size=None, alpha=alpha, fold=0)


def _save_scatter(
    ctx: Context, input: Tensor | None, src: Tensor, index: Tensor
) -> tuple[Tensor | None, ...]:
    ctx.shape, ctx.dtype = src.shape, src.dtype
    return (index,)


def _scatter_backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
    to_src = None
    if ctx.needs_input_grad[1]:
        job = _adjoint(ctx.rest[1:])
        to_src = gather(for_input(grad, ctx.dtype), *ctx.saved_tensors, ctx.shape, ctx.dtype, *job)
    return grad if ctx.needs_input_grad[0] else None, to_src, None


def _scatter_tangent(ctx: Context, of_input: Tensor | None, of_src: Tensor, _: object) -> Tensor:
    dtype, *fields = ctx.rest
    return scatter(of_input, of_src, *ctx.saved_tensors, dtype, *Scatter(*fields)._replace(fold=0))


SCATTER_RULES = Derivatives(_save_scatter, _scatter_backward, _scatter_tangent)


def _as_long(index: Tensor) -> Tensor:
    """Convert an index without materialising its expanded axes."""
    distinct = index[tuple(slice(None if stride else 1) for stride in index.stride())]
    return distinct.long().expand(index.shape)


def _gather_rows(
    grad: Tensor, index: Tensor, counts: Tensor | None, dtype: torch.dtype, job: Scatter
) -> Tensor:
    cells = grad.shape[job.dim]
    if counts is not None:
        shape = [cells if axis == job.dim else 1 for axis in range(grad.ndim)]
        counts = counts.clamp(min=1).view(shape)
    if cells <= len(index):
        return rescale(grad, dtype, counts, job.alpha).index_select(job.dim, index)
    counts = None if counts is None else counts.index_select(job.dim, index)
    return rescale(grad.index_select(job.dim, index), dtype, counts, job.alpha)


def _gather_segments(
    grad: Tensor, offsets: Tensor, rows: int, dtype: torch.dtype, job: Scatter
) -> Tensor:
    """Give each row its segment's gradient, without reading an offset on the host.

    Rows outside the segments take a cell of zeros.
    """
    places = torch.arange(rows, device=offsets.device)
    cells = torch.searchsorted(offsets.contiguous(), places, right=True)
    margin = [0, 0] * (grad.ndim - 1 - job.dim) + [1, 1]
    counts = torch.constant_pad_nd(offsets.diff(), [1, 1]) if job.is_mean else None
    return _gather_rows(torch.constant_pad_nd(grad, margin), cells, counts, dtype, job)


def _gather(
    grad: Tensor, index: Tensor, shape: Sequence[int], dtype: torch.dtype, *fields: Any
) -> Tensor:
    job, index, corner = Scatter(*fields), _as_long(index), [0] * len(shape)
    if index.numel() == 0:
        return grad.new_zeros(shape, dtype=dtype)
    if job.call == Call.SCATTER_ADD:
        gathered = grad.gather(job.dim, index)
    elif job.call == Call.SEGMENT_CSR and index.is_cuda:
        gathered = _gather_segments(grad, index, shape[job.dim], dtype, job)
    elif job.call == Call.SEGMENT_CSR:
        corner[job.dim], stop = torch.stack([index[0], index[-1]]).tolist()
        counts = index.diff()
        rows = torch.repeat_interleave(counts, output_size=stop - corner[job.dim])
        gathered = _gather_rows(grad, rows, counts if job.is_mean else None, dtype, job)
    else:
        cells, counted = grad.shape[job.dim], None
        if job.is_mean:
            counted = from_view(scatters.count_within(view_of(index), cells))
        gathered = _gather_rows(grad, index, counted, dtype, job)
    if list(gathered.shape) == list(shape):
        return gathered.contiguous()
    padded = gathered.new_zeros(shape)  # terms that went nowhere have no gradient
    padded[tuple(slice(at, at + n) for at, n in zip(corner, gathered.shape, strict=True))] = (
        gathered
    )
    return padded


def _save_gather(ctx: Context, grad: Tensor, index: Tensor) -> tuple[Tensor | None, ...]:
    ctx.shape, ctx.dtype = grad.shape, grad.dtype
    return (index,)


def _gather_backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
    job, zeros = _adjoint(ctx.rest[2:]), None
    if job.call == Call.SCATTER_ADD:
        zeros = grad.new_zeros(ctx.shape)
    elif job.call != Call.SEGMENT_CSR:
        job = job._replace(call=Call.SCATTER, size=ctx.shape[job.dim])
    return scatter(zeros, grad, *ctx.saved_tensors, ctx.dtype, *job), None


scatter: Op = register(
    f"scatter(Tensor? input, Tensor src, Tensor index, ScalarType dtype, {_JOB}) -> Tensor",
    _scatter,
    _fake_scatter,
    SCATTER_RULES,
    may_wait=True,
)
gather: Op = register(
    f"gather(Tensor grad, Tensor index, SymInt[] shape, ScalarType dtype, {_JOB}) -> Tensor",
    _gather,
    lambda grad, index, shape, dtype, *job: grad.new_empty(shape, dtype=dtype),
    Derivatives(
        _save_gather,
        _gather_backward,
        lambda ctx, tangent, _: gather(tangent, *ctx.saved_tensors, *ctx.rest),
    ),
)
count: Op = register(
    "count(Tensor x, SymInt minlength) -> Tensor",
    lambda x, minlength: from_view(scatters.count(view_of(x), minlength)),
    lambda x, _: x.new_empty([torch.library.get_ctx().new_dynamic_size()], dtype=torch.int64),
    may_wait=True,
)
