"""In-place scatters on tensors, at a cost that does not depend on the target's size."""

from typing import Any

import torch
from torch import Tensor

from reprosum._arrays.tensors import to_numpy
from reprosum._autograd import scatters
from reprosum._autograd.registry import is_eager, needs_grad
from reprosum._engine import forms
from reprosum._engine.forms import Form


def _write(target: Tensor, src: Tensor, index: Tensor, form: Form) -> None:
    forms.update(form, to_numpy(target), to_numpy(src), to_numpy(index))


class _Update(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, target: Tensor, src: Tensor, index: Tensor, form: Form) -> Tensor:
        scatters.save_scatter(ctx, src, index, form)
        _write(target, src, index, form)
        ctx.mark_dirty(target)
        return target

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return *scatters.scatter_gradients(ctx, grad), None, None


def _can_write(target: Tensor, src: Tensor, index: Tensor) -> bool:
    """Say whether to write to the target's memory: autograd objects only after the fact."""
    if not is_eager(target, src, index) or target.is_conj() or target.is_neg():
        return False
    if target.is_inference():
        return torch.is_inference_mode_enabled()
    if not needs_grad(target, src):
        return True
    return not (
        target._is_view() or (target.is_leaf and target.requires_grad) or index.is_inference()
    )


def update(target: Tensor, src: Tensor, index: Tensor, form: Form) -> None:
    if not _can_write(target, src, index):
        target.copy_(scatters.scatter(target, src, index, target.dtype, *form))
    elif needs_grad(target, src):
        _Update.apply(target, src, index, form)
    else:
        _write(target, src, index, form)
        torch.autograd.graph.increment_version(target)
