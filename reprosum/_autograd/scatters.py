"""reprosum::scatter, which serves every form of scatter, and its adjoint reprosum::gather."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from reprosum._arrays.tensors import NUMPY_DTYPES, address_of, from_view, view_of
from reprosum._autograd.reductions import for_input, rescale
from reprosum._autograd.registry import Derivatives, Op, register
from reprosum._engine import forms
from reprosum._engine.dtypes import Array
from reprosum._engine.forms import Form
from reprosum._engine.host import indices, small

_FORM = "str name, int dim, SymInt? size, Scalar alpha, bool mean, int fold"


def scatter_small(
    input: Tensor | None, src: Tensor, index: Tensor, dtype: torch.dtype, form: Sequence[Any]
) -> Array | None:
    """Try the route for small contiguous operands, which needs no NumPy views."""
    if not small.is_plain(*form):
        return None
    terms, cells, (_, dim, size, *_) = address_of(src), address_of(index), form
    base, shape = (None, None) if input is None else (address_of(input), input.shape)
    if not terms or not cells or base == 0 or dtype != src.dtype:
        return None
    if input is None and size is None and src.numel() <= small.MAX_TERMS:
        size = indices.cells_needed(view_of(index))
    dtypes = NUMPY_DTYPES[dtype], NUMPY_DTYPES[index.dtype]
    return small.scatter(base, shape, terms, src.shape, cells, index.shape, dtypes, dim, size)


def _scatter(
    input: Tensor | None, src: Tensor, index: Tensor, dtype: torch.dtype, *form: Any
) -> Tensor:
    out = scatter_small(input, src, index, dtype, form)
    if out is None:
        base = None if input is None else view_of(input)
        out = forms.compute(Form(*form), base, view_of(src), view_of(index), NUMPY_DTYPES[dtype])
    return from_view(out)


def _fake_scatter(
    input: Tensor | None, src: Tensor, index: Tensor, dtype: torch.dtype, *fields: Any
) -> Tensor:
    if input is not None:
        return input.new_empty(input.shape)
    form, shape = Form(*fields), list[Any](src.shape)
    if form.name == "segment_csr":
        shape[form.dim] = index.shape[0] - 1
    elif form.size is None or form.name == "bincount":
        shape[form.dim] = torch.library.get_ctx().new_dynamic_size()
    else:
        shape[form.dim] = form.size
    return src.new_empty(shape, dtype=dtype)


def _adjoint(fields: Sequence[Any]) -> Form:
    """Gradients are exact whatever the fold."""
    form = Form(*fields)
    alpha = form.alpha.conjugate() if isinstance(form.alpha, complex) else form.alpha
    return Form(form.name, form.dim, None, alpha, form.mean, 0)


def _save_scatter(ctx: Any, input: Any, src: Tensor, index: Tensor) -> tuple[Tensor | None, ...]:
    ctx.shape, ctx.dtype = src.shape, src.dtype
    return (index,)


def _scatter_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    to_src = None
    if ctx.needs_input_grad[1]:
        form = _adjoint(ctx.rest[1:])
        to_src = gather(for_input(grad, ctx.dtype), *ctx.saved_tensors, ctx.shape, ctx.dtype, *form)
    return grad if ctx.needs_input_grad[0] else None, to_src, None


def _scatter_tangent(ctx: Any, of_input: Tensor | None, of_src: Tensor, _: Any) -> Tensor:
    dtype, *fields = ctx.rest
    return scatter(of_input, of_src, *ctx.saved_tensors, dtype, *Form(*fields)._replace(fold=0))


SCATTER_RULES = Derivatives(_save_scatter, _scatter_backward, _scatter_tangent)


def _as_long(index: Tensor) -> Tensor:
    """Convert an index without materialising its expanded axes."""
    distinct = index[tuple(slice(None if stride else 1) for stride in index.stride())]
    return distinct.long().expand(index.shape)


def _gather_rows(
    grad: Tensor, index: Tensor, counts: Tensor | None, dtype: torch.dtype, form: Form
) -> Tensor:
    cells = grad.shape[form.dim]
    if counts is not None:
        shape = [cells if axis == form.dim else 1 for axis in range(grad.ndim)]
        counts = counts.clamp(min=1).view(shape)
    if cells <= len(index):
        return rescale(grad, dtype, counts, form.alpha).index_select(form.dim, index)
    counts = None if counts is None else counts.index_select(form.dim, index)
    return rescale(grad.index_select(form.dim, index), dtype, counts, form.alpha)


def _gather(
    grad: Tensor, index: Tensor, shape: Sequence[int], dtype: torch.dtype, *fields: Any
) -> Tensor:
    form, index, corner = Form(*fields), _as_long(index), [0] * len(shape)
    if index.numel() == 0:
        return grad.new_zeros(shape, dtype=dtype)
    if form.name == "scatter_add":
        gathered = grad.gather(form.dim, index)
    elif form.name == "segment_csr":
        corner[form.dim], stop = torch.stack([index[0], index[-1]]).tolist()
        counts = index.diff()
        rows = torch.repeat_interleave(counts, output_size=stop - corner[form.dim])
        gathered = _gather_rows(grad, rows, counts if form.mean else None, dtype, form)
    else:
        counted = forms.count(view_of(index), grad.shape[form.dim]) if form.mean else None
        gathered = _gather_rows(
            grad, index, None if counted is None else from_view(counted), dtype, form
        )
    if list(gathered.shape) == list(shape):
        return gathered.contiguous()
    padded = gathered.new_zeros(shape)  # terms that went nowhere have no gradient
    padded[tuple(slice(at, at + n) for at, n in zip(corner, gathered.shape, strict=True))] = (
        gathered
    )
    return padded


def _save_gather(ctx: Any, grad: Tensor, index: Tensor) -> tuple[Tensor | None, ...]:
    ctx.shape, ctx.dtype = grad.shape, grad.dtype
    return (index,)


def _gather_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    form, zeros = _adjoint(ctx.rest[2:]), None
    if form.name == "scatter_add":
        zeros = grad.new_zeros(ctx.shape)
    elif form.name != "segment_csr":
        form = form._replace(name="scatter", size=ctx.shape[form.dim])
    return scatter(zeros, grad, *ctx.saved_tensors, ctx.dtype, *form), None


scatter: Op = register(
    f"scatter(Tensor? input, Tensor src, Tensor index, ScalarType dtype, {_FORM}) -> Tensor",
    _scatter,
    _fake_scatter,
    SCATTER_RULES,
)
gather: Op = register(
    f"gather(Tensor grad, Tensor index, SymInt[] shape, ScalarType dtype, {_FORM}) -> Tensor",
    _gather,
    lambda grad, index, shape, dtype, *form: grad.new_empty(shape, dtype=dtype),
    Derivatives(
        _save_gather,
        _gather_backward,
        lambda ctx, tangent, _: gather(tangent, *ctx.saved_tensors, *ctx.rest),
    ),
)
count: Op = register(
    "count(Tensor x, SymInt minlength) -> Tensor",
    lambda x, minlength: from_view(forms.count(view_of(x), minlength)),
    lambda x, _: x.new_empty([torch.library.get_ctx().new_dynamic_size()], dtype=torch.int64),
)
