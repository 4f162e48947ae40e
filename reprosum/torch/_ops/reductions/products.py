"""prod and its derivatives, which must not follow the order of the factors."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from reprosum._core.elementwise import arithmetic
from reprosum._libraries.torch import compat
from reprosum._libraries.torch.tensors import view_of
from reprosum.cpu import backend as cpu
from reprosum.torch._host.dispatch_keys import ABOVE_AUTOGRAD
from reprosum.torch._ops import scaled
from reprosum.torch._ops.common import DOUBLE, apply, axes_of, can_fuse, converted, rounded
from reprosum.torch._ops.reductions.sums import gives_floats
from reprosum.torch._ops.stand_ins import is_unwatched
from reprosum.torch._ops.table import derivative, recipe

# Fewer elements than this do not repay compiling a kernel.
FUSED_FROM = 1 << 12


def _lines(x: Tensor, dim: int | None) -> Tensor:
    """Put each product's factors along the first axis."""
    return x.reshape(-1) if dim is None else torch.atleast_1d(x).movedim(dim, 0)


def _suits_kernel(lines: Tensor) -> bool:
    return lines.numel() >= FUSED_FROM and can_fuse(lines)


def _as_rows(lines: Tensor) -> Tensor:
    rows = lines.movedim(0, -1).reshape(-1, len(lines)).contiguous()
    return rows.float() if rows.itemsize < 4 else rows


@recipe("prod", when=gives_floats)
def product(
    x: Tensor, dim: int | None = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Tensor:
    """Multiply the factors in pairs, after sorting them."""
    axes, x = axes_of(x, dim), converted(x, dtype)
    if _suits_kernel(lines := _lines(x, dim)):
        cpu.products.multiply(
            view_of(_as_rows(lines)), view_of(flat := x.new_empty(lines[0].numel()))
        )
        out = flat.resize_(lines.shape[1:])
    else:
        factors = apply(arithmetic.times, lines, 1, 1, dtype=DOUBLE)
        out = rounded(scaled.joined(scaled.in_pairs(factors.sort(0).values)), x.dtype).contiguous()
    return out.unsqueeze(axes[0]) if keepdim and axes else out


def _products_before(x: Tensor) -> scaled.Scaled:
    """Combine each place with the one 1, 2, 4... places before it."""
    parts, step = scaled.split(torch.cat([torch.ones_like(x[:1]), x[:-1]])), 1
    while step < len(x):
        later = scaled.times(
            (parts[0][:-step], parts[1][:-step]), (parts[0][step:], parts[1][step:])
        )
        parts = torch.cat([parts[0][:step], later[0]]), torch.cat([parts[1][:step], later[1]])
        step *= 2
    return parts


def _products_of_others(x: Tensor) -> Tensor:
    if _suits_kernel(x):
        rows = _as_rows(x)
        cpu.products.multiply_others(view_of(rows), view_of(out := torch.empty_like(rows)))
        return out.view(*x.shape[1:], len(x)).movedim(-1, 0).to(x.dtype)
    factors = x.to(DOUBLE)
    sizes, order = factors.abs().sort(0)
    after = _products_before(sizes.flip(0))
    others = scaled.joined(
        scaled.times(_products_before(sizes), (after[0].flip(0), after[1].flip(0)))
    )
    # Equal factors all take the first one's, since their order among themselves is arbitrary.
    places = torch.ones_like(order).cumsum(0) - 1
    firsts = places.masked_fill(sizes == sizes.roll(1, 0), 0).cummax(0).values
    others = torch.zeros_like(others).scatter(0, order, others.gather(0, firsts))
    is_negative = factors.signbit().sum(0) % 2 != factors.signbit()
    return torch.where(is_negative, -others, others).to(x.dtype)


class _Others(torch.autograd.Function):
    """Along the first axis, the product of all the other factors."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor) -> Tensor:
        with compat.without_python_dispatch() if is_unwatched(x) else contextlib.nullcontext():
            return _products_of_others(x)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        """Multiply by the Hessian: the products without two factors. It is symmetric."""
        (x,) = ctx.saved_tensors
        is_same = torch.eye(len(x), dtype=torch.bool, device=x.device)[
            (..., *[None] * (x.ndim - 1))
        ]
        hessian = _others(torch.where(is_same, 1, x[:, None])).masked_fill(is_same, 0)
        return (hessian * grad[:, None]).sum(0)

    jvp = backward


_others: Any = _Others.apply


class _Prod(torch.autograd.Function):
    """The product along the first axis, which is not empty."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor) -> Tensor:
        with ABOVE_AUTOGRAD.skipped():
            return x.prod(0)

    setup_context = staticmethod(_Others.setup_context)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad * _others(*ctx.saved_tensors)  # type: ignore[no-any-return]

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor) -> Tensor:
        return (tangent * _others(*ctx.saved_tensors)).sum(0)  # type: ignore[no-any-return]


def _is_differentiated(
    x: Tensor, *_: object, dtype: torch.dtype | None = None, **__: object
) -> bool:
    is_real = x.is_floating_point() and (dtype or x.dtype).is_floating_point
    is_wanted = compat.has_tangents() or (x.requires_grad and torch.is_grad_enabled())
    return is_wanted and is_real and x.layout is torch.strided and x.numel() > 0


@derivative("prod", when=_is_differentiated)
def differentiable_product(
    x: Tensor, dim: int | None = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Any:
    out = _Prod.apply(_lines(x.to(dtype or x.dtype), dim))
    return out.unsqueeze(dim) if keepdim and x.ndim else out
