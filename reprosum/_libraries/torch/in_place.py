"""In-place scatters on tensors, at a cost that does not depend on the target's size."""

import torch
from torch import Tensor

from reprosum._engine import overlap
from reprosum._engine import scatters as engine
from reprosum._jobs.dtypes import AnyArray
from reprosum._jobs.scatter import Scatter
from reprosum._libraries.torch import compat, scatters
from reprosum._libraries.torch.compat import Context
from reprosum._libraries.torch.registry import is_eager, needs_grad
from reprosum._libraries.torch.tensors import view_of


def _write(target: Tensor, src: Tensor, index: Tensor, job: Scatter) -> None:
    engine.update(job, view_of(target), view_of(src), view_of(index))


class _Update(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, target: Tensor, src: Tensor, index: Tensor, job: Scatter) -> Tensor:
        ctx.rest = target.dtype, *job
        ctx.save_for_backward(*scatters.SCATTER_RULES.save(ctx, target, src, index))
        _write(target, src, index, job)
        ctx.mark_dirty(target)
        return target

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *scatters.SCATTER_RULES.backward(ctx, grad), None


def _can_write(target: Tensor, src: Tensor, index: Tensor) -> bool:
    """Say whether to write to the target's memory: autograd objects only after the fact."""
    if target.is_conj() or target.is_neg():
        return False
    if not needs_grad(target, src):
        return True
    return not (
        compat.is_view(target) or (target.is_leaf and target.requires_grad) or index.is_inference()
    )


def _own_memory(x: Tensor) -> AnyArray:
    """View a tensor's memory, even if reading it would mean conjugating or negating."""
    x = x.conj() if x.is_conj() else x
    return view_of(compat.negated_view(x) if x.is_neg() else x)


def _are_contiguous_and_apart(target: Tensor, src: Tensor, index: Tensor) -> bool:
    start = target.data_ptr()
    for other in src, index:
        if not other.is_contiguous() or -other.nbytes < other.data_ptr() - start < target.nbytes:
            return False
    return target.is_contiguous()


def update(job: Scatter, target: Tensor, src: Tensor, index: Tensor) -> None:
    eager = is_eager(target, src, index)
    if eager and not _are_contiguous_and_apart(target, src, index):
        others = {job.source_name: _own_memory(src), "index": _own_memory(index)}
        overlap.require_updatable(_own_memory(target), **others)
    elif not eager and target is src:
        raise overlap.shared_memory_error(job.source_name)
    if eager and target.is_inference() and not torch.is_inference_mode_enabled():
        raise RuntimeError("input is an inference tensor, so only inference_mode can update it")
    if not (eager and _can_write(target, src, index)):
        target.copy_(scatters.scatter(target, src, index, target.dtype, *job))
    elif needs_grad(target, src):
        _Update.apply(target, src, index, job)
    else:
        _write(target, src, index, job)
        torch.autograd.graph.increment_version(target)
