"""reprosum::scatter, which serves every form of scatter, and its adjoint reprosum::gather."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from reprosum._arrays.tensors import NUMPY_DTYPES, from_numpy, to_numpy
from reprosum._autograd.reductions import for_input, rescale
from reprosum._autograd.registry import register
from reprosum._engine import forms
from reprosum._engine.forms import Form

_FORM = "str name, int dim, SymInt? size, Scalar alpha, bool mean, int fold"
_NO_GRADIENTS = (None,) * (2 + len(Form._fields))


def compute_scatter(
    input: Tensor | None, src: Tensor, index: Tensor, dtype: torch.dtype, form: Form
) -> Tensor:
    base = None if input is None else to_numpy(input)
    return from_numpy(
        forms.compute(form, base, to_numpy(src), to_numpy(index), NUMPY_DTYPES[dtype])
    )


def _compute_scatter(
    input: Tensor | None, src: Tensor, index: Tensor, dtype: torch.dtype, *form: Any
) -> Tensor:
    return compute_scatter(input, src, index, dtype, Form(*form))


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


def _adjoint(form: Form) -> Form:
    """Gradients are exact whatever the fold."""
    alpha = form.alpha.conjugate() if isinstance(form.alpha, complex) else form.alpha
    return form._replace(size=None, alpha=alpha, fold=0)


def save_scatter(ctx: Any, src: Tensor, index: Tensor, form: Form) -> None:
    ctx.shape, ctx.dtype, ctx.form = src.shape, src.dtype, _adjoint(form)
    ctx.save_for_backward(index)


def _save_scatter(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    save_scatter(ctx, inputs[1], inputs[2], Form(*inputs[4:]))


def scatter_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
    """Return the gradients of input and src."""
    to_src = None
    if ctx.needs_input_grad[1]:
        to_src = gather(
            for_input(grad, ctx.dtype), *ctx.saved_tensors, ctx.shape, ctx.dtype, *ctx.form
        )
    return grad if ctx.needs_input_grad[0] else None, to_src


def _as_long(index: Tensor) -> Tensor:
    """Convert an index without materialising its expanded axes."""
    distinct = index[tuple(slice(None if stride else 1) for stride in index.stride())]
    return distinct.long().expand(index.shape)


def _gather_rows(grad: Tensor, index: Tensor, dtype: torch.dtype, form: Form) -> Tensor:
    cells, counts = grad.shape[form.dim], None
    if form.mean:
        counts = from_numpy(forms.count(to_numpy(index), cells)).clamp(min=1)
        counts = counts.view([cells if axis == form.dim else 1 for axis in range(grad.ndim)])
    if cells <= len(index):
        return rescale(grad, dtype, counts, form.alpha).index_select(form.dim, index)
    counts = None if counts is None else counts.index_select(form.dim, index)
    return rescale(grad.index_select(form.dim, index), dtype, counts, form.alpha)


def _compute_gather(
    grad: Tensor, index: Tensor, shape: Sequence[int], dtype: torch.dtype, *fields: Any
) -> Tensor:
    form, index, corner = Form(*fields), _as_long(index), [0] * len(shape)
    if index.numel() == 0:
        return grad.new_zeros(shape, dtype=dtype)
    if form.name == "scatter_add":
        gathered = grad.gather(form.dim, index)
    elif form.name == "segment_csr":
        corner[form.dim] = int(index[0])
        gathered = _gather_rows(grad, torch.repeat_interleave(index.diff()), dtype, form)
    else:
        gathered = _gather_rows(grad, index, dtype, form)
    if list(gathered.shape) == list(shape):
        return gathered.contiguous()
    padded = gathered.new_zeros(shape)  # terms that went nowhere have no gradient
    padded[tuple(slice(at, at + n) for at, n in zip(corner, gathered.shape, strict=True))] = (
        gathered
    )
    return padded


def _fake_gather(
    grad: Tensor, index: Tensor, shape: Sequence[int], dtype: torch.dtype, *_: Any
) -> Tensor:
    return grad.new_empty(shape, dtype=dtype)


def _save_gather(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.shape, ctx.dtype, ctx.form = inputs[0].shape, inputs[0].dtype, _adjoint(Form(*inputs[4:]))
    ctx.save_for_backward(inputs[1])


def _gather_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    form, zeros = ctx.form, None
    if form.name == "scatter_add":
        zeros = grad.new_zeros(ctx.shape)
    elif form.name != "segment_csr":
        form = form._replace(name="scatter", size=ctx.shape[form.dim])
    return scatter(zeros, grad, *ctx.saved_tensors, ctx.dtype, *form), None, *_NO_GRADIENTS


def compute_count(x: Tensor, minlength: int) -> Tensor:
    return from_numpy(forms.count(to_numpy(x), minlength))


def _fake_count(x: Tensor, minlength: int) -> Tensor:
    return x.new_empty([torch.library.get_ctx().new_dynamic_size()], dtype=torch.int64)


scatter = register(
    f"scatter(Tensor? input, Tensor src, Tensor index, ScalarType dtype, {_FORM}) -> Tensor",
    _compute_scatter,
    _fake_scatter,
    _save_scatter,
    lambda ctx, grad: (*scatter_gradients(ctx, grad), *_NO_GRADIENTS),
)
gather = register(
    f"gather(Tensor grad, Tensor index, SymInt[] shape, ScalarType dtype, {_FORM}) -> Tensor",
    _compute_gather,
    _fake_gather,
    _save_gather,
    _gather_backward,
)
count = register("count(Tensor x, SymInt minlength) -> Tensor", compute_count, _fake_count)
