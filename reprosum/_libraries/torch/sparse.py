"""A sparse tensor's stored entries, and the gradients of their product with a dense one."""

from collections.abc import Callable

import torch
from torch import Tensor

from reprosum._jobs.dtypes import Array
from reprosum._libraries.torch.compat import Context
from reprosum._libraries.torch.matmul import matmul
from reprosum._libraries.torch.reductions import for_input


class _Values(torch.autograd.Function):
    """Returns a sparse tensor's stored values. values() would first add up duplicates.

    Duplicates all get one gradient, which is kept once.
    """

    @staticmethod
    def forward(ctx: Context, x: Tensor) -> Tensor:
        ctx.indices, ctx.shape = x._indices(), x.shape
        return x._values().clone()

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> Tensor:
        distinct, slots = ctx.indices.unique(dim=1, return_inverse=True)
        kept = slots.new_empty(distinct.shape[1]).scatter_(
            0, slots, torch.arange(len(slots), device=slots.device)
        )
        return torch.sparse_coo_tensor(distinct, grad[kept], ctx.shape, check_invariants=False)


def entries(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return a coordinate on every axis for each stored number, and those numbers."""
    x = x if x.is_sparse else x.to_sparse_coo()
    values, indices = _Values.apply(x), x._indices()
    within = torch.ones(values.shape[1:], dtype=torch.bool, device=x.device).nonzero().T
    parts = indices.repeat_interleave(within.shape[1], 1), within.repeat(1, len(values))
    return torch.cat(parts), values.reshape(-1)


class SparseProduct(torch.autograd.Function):
    """Row rows[i] of the result gets values[i] * dense[sources[i]]."""

    @staticmethod
    def forward(
        ctx: Context,
        multiply: Callable[..., Tensor],
        rows: Array,
        sources: Array,
        values: Tensor,
        dense: Tensor,
        *rest: object,
    ) -> Tensor:
        ctx.given = multiply, rows, sources
        ctx.save_for_backward(values, dense)
        return multiply(rows, sources, values, dense, *rest)

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        (multiply, rows, sources), (values, dense) = ctx.given, ctx.saved_tensors
        to_values = to_dense = None
        if ctx.needs_input_grad[3]:
            pairs = (
                grad[torch.from_numpy(rows)][:, None],
                dense.conj()[torch.from_numpy(sources)][..., None],
            )
            dtype = (
                torch.promote_types(grad.dtype, values.dtype) if grad.is_complex() else values.dtype
            )
            to_values = for_input(matmul(*pairs, None, dtype, 0).view(-1), values.dtype)
        if ctx.needs_input_grad[4]:
            dtype = (
                torch.promote_types(grad.dtype, dense.dtype) if grad.is_complex() else dense.dtype
            )
            given = multiply, sources, rows, values.conj(), grad, len(dense), dtype
            to_dense = for_input(SparseProduct.apply(*given), dense.dtype)
        return None, None, None, to_values, to_dense, None, None
