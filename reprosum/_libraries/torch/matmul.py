"""reprosum::matmul, which serves dot and linear too. Its gradients are matmuls."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from reprosum._engine import matmul as products
from reprosum._jobs.kinds import Reduce
from reprosum._libraries.torch.compat import Context
from reprosum._libraries.torch.memory import NUMPY_DTYPES
from reprosum._libraries.torch.reductions import for_input, reduce
from reprosum._libraries.torch.registry import Derivatives, Op, is_eager, register
from reprosum._libraries.torch.tensors import from_view, view_of


def _matmul(a: Tensor, b: Tensor, bias: Tensor | None, dtype: torch.dtype, fold: int) -> Tensor:
    added = None if bias is None else view_of(bias)
    return from_view(products.matmul(view_of(a), view_of(b), added, NUMPY_DTYPES[dtype], fold))


def _fake_matmul(
    a: Tensor, b: Tensor, bias: Tensor | None, dtype: torch.dtype, fold: int
) -> Tensor:
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return a.new_empty((*batch, a.shape[-2], b.shape[-1]), dtype=dtype)


def _save(ctx: Context, a: Tensor, b: Tensor, bias: Tensor | None) -> tuple[Tensor | None, ...]:
    ctx.bias = None if bias is None else (bias.shape, bias.dtype)
    return a, b


def _broadcast_axes(shape: Sequence[int], full: Sequence[int]) -> list[int]:
    """Return the axes of `full` over which something of this shape was repeated."""
    missing = len(full) - len(shape)
    return [
        i for i in range(len(full)) if i < missing or (shape[i - missing] == 1 and full[i] != 1)
    ]


def _pairs(lines: Tensor) -> Tensor:
    return torch.stack([lines.real, lines.imag], -1).flatten(-2)


def _product_like(left: Tensor, right: Tensor, like: Tensor) -> Tensor:
    """Return left @ right.mT, transposed in memory if `like` is.

    A layer's weight comes transposed, and autograd would copy a gradient that was not.
    """
    if like.ndim == 2 and is_eager(like) and like.stride(0) == 1 != like.stride(1):
        return matmul(right, left.mT, None, like.dtype, 0).mT
    return matmul(left, right.mT, None, like.dtype, 0)


def _gradient(left: Tensor, right: Tensor, like: Tensor, batch: torch.Size) -> Tensor:
    """Return left @ right.mT for an operand `like`, as one sum over the inner and repeated axes."""
    if not (left.is_complex() or right.is_complex()) and like.shape[:-2] == batch:
        return _product_like(left, right, like)
    summed = _broadcast_axes(like.shape[:-2], batch)

    def join(lines: Tensor) -> Tensor:
        lines = lines[(None,) * (len(batch) + 2 - lines.ndim)]
        kept = [axis for axis in range(lines.ndim - 1) if axis not in summed]
        return lines.permute(*kept, *summed, -1).flatten(len(kept))

    left, right = join(left), join(right)
    if not like.is_complex() and left.is_complex() and right.is_complex():
        left, right = _pairs(left), _pairs(right.conj())  # the real part, as a real product
    left, right = for_input(left, like.dtype), for_input(right, like.dtype)
    return _product_like(left, right, like).reshape(like.shape)


def gradients(
    a: Tensor, b: Tensor, grad: Tensor, wanted: Sequence[bool] = (True, True)
) -> tuple[Any, Any]:
    to_a = _gradient(grad, b.conj(), a, grad.shape[:-2]) if wanted[0] else None
    return to_a, _gradient(a.mH, grad.mT, b, grad.shape[:-2]) if wanted[1] else None


def _backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
    (a, b), wanted = ctx.saved_tensors, ctx.needs_input_grad
    to_a, to_b = gradients(a, b, grad, wanted)
    if not wanted[2]:
        return to_a, to_b, None
    shape, dtype = ctx.bias
    axes = _broadcast_axes(shape, grad.shape)
    return (
        to_a,
        to_b,
        reduce(for_input(grad, dtype), None, axes, dtype, Reduce.SUM, 0).reshape(shape),
    )


def _tangent(ctx: Context, of_a: Tensor, of_b: Tensor, of_bias: Tensor | None) -> Tensor:
    a, b = ctx.saved_tensors
    return matmul(torch.cat([of_a, a], -1), torch.cat([b, of_b], -2), of_bias, ctx.rest[0], 0)


matmul: Op = register(
    "matmul(Tensor a, Tensor b, Tensor? bias, ScalarType dtype, int fold) -> Tensor",
    _matmul,
    _fake_matmul,
    Derivatives(_save, _backward, _tangent),
)
register_flop_formula(torch.ops.reprosum.matmul)(
    lambda a, *_, out_shape, **__: 2 * a[-1] * math.prod(out_shape)
)
