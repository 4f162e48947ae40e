"""Products of vectors and matrices, with everything that is added to them inside one rounding."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from reprosum._api import functions as rs
from reprosum._libraries.torch import compat, registry
from reprosum._libraries.torch.matmul import matmul
from reprosum._libraries.torch.memory import PLAIN_TYPES
from reprosum.torch._ops.captures import may_hold
from reprosum.torch._ops.sparse import algebra
from reprosum.torch._ops.table import exact, exact_composite, is_inexact, require
from reprosum.torch._ops.weighted import scaled_parts
from reprosum.torch._sparse import in_layout

# A scaled base joins the product, times an identity matrix of up to this size.
_IDENTITY = 128
_PLAIN_OR_NONE = frozenset([*PLAIN_TYPES, type(None)])


def _with_scaled_base(a: Tensor, b: Tensor, base: Tensor, beta: complex) -> Tensor:
    """Return a @ b + beta * base, by joining base to a and a scaled identity to b.

    What is not finite goes in as a bias instead, where it meets no zeros.
    """
    out, is_finite = torch.empty_like(base, memory_format=torch.contiguous_format), base.isfinite()
    finite, rest = base.masked_fill(~is_finite, 0), base.masked_fill(is_finite, 0)
    specials = rest * (beta / abs(beta)) if may_hold(rest) else None
    scale_dtype = torch.complex128 if base.is_complex() else torch.float64
    for at in range(0, base.shape[-1], _IDENTITY):
        columns = ..., slice(at, at + _IDENTITY)
        scales = torch.full(
            finite[columns].shape[-1:], beta, dtype=scale_dtype, device=b.device
        ).diag()
        right = torch.cat([b[columns], scales.expand(*b.shape[:-2], -1, -1)], -2)
        bias = None if specials is None else specials[columns]
        out[columns] = matmul(torch.cat([a, finite[columns]], -1), right, bias, base.dtype, 0)
    return out


def _resolved(x: Tensor) -> Tensor:
    """Carry out a lazy conjugate or negative.

    torch hands those to a product, and most ops down here ignore them.
    """
    return x.resolve_conj().resolve_neg() if x.is_conj() or x.is_neg() else x


def _product(
    a: Tensor,
    b: Tensor,
    ndim: int,
    base: Tensor | None = None,
    beta: complex = 0,
    alpha: complex = 1,
) -> Tensor:
    """Return alpha * a @ b + beta * base, for factors of ndim axes."""
    require(
        a.ndim == b.ndim == ndim and a.shape[:-2] == b.shape[:-2] and a.shape[-1] == b.shape[-2]
    )
    require(a.dtype == b.dtype and a.device == b.device and (base is None or base.dtype == a.dtype))
    require(a.is_complex() or not isinstance(alpha * beta, complex))
    shape, dtype = (*a.shape[:-1], b.shape[-1]), a.dtype
    a, b, base = _resolved(a), _resolved(b), None if base is None else _resolved(base)
    if base is not None and base.layout is torch.strided:
        base = base.expand(shape)
    layout = base.layout if base is not None else a.layout if a.is_sparse else torch.sparse_csr
    base = None if beta == 0 else base
    if any(x is not None and x.layout is not torch.strided for x in (a, b, base)):
        out = algebra.product(a, b, alpha, base, beta)
        return in_layout(out, layout) if out.is_sparse else out
    if alpha == 0:
        a, b = a[..., :0], b[..., :0, :]
    elif alpha != 1:
        parts = scaled_parts(a, alpha)
        a, b = torch.cat(parts, -1), torch.cat([b] * len(parts), -2)
    if base is None or beta == 1:
        return matmul(a, b, base, dtype, 0)
    return _with_scaled_base(a, b, base, beta)


def _in_out_dtype(dtype: torch.dtype | None, *operands: Tensor) -> Sequence[Tensor]:
    """Convert the operands to an op's out_dtype, if it has one.

    On CUDA that asks for a float32 result of 16-bit factors, which widen exactly.
    """
    if dtype is None:
        return operands
    a, b = operands[-2:]
    require(a.dtype == b.dtype and dtype in (a.dtype, torch.promote_types(a.dtype, torch.float32)))
    return [x.to(dtype) for x in operands]


@exact("dot")
def dot(x: Tensor, y: Tensor) -> Tensor:
    return _product(x[None], y[..., None], 2).view(())


@exact("vdot")
def vdot(x: Tensor, y: Tensor) -> Tensor:
    return dot(x.conj(), y)


@exact("mv")
def mv(a: Tensor, x: Tensor) -> Tensor:
    return _product(a, x[..., None], 2).view(-1)


@exact("mm", "_sparse_sparse_matmul")
def mm(a: Tensor, b: Tensor, out_dtype: torch.dtype | None = None) -> Tensor:
    a, b = _in_out_dtype(out_dtype, a, b)
    return _product(a, b, 2)


@exact("bmm")
def bmm(a: Tensor, b: Tensor, out_dtype: torch.dtype | None = None) -> Tensor:
    a, b = _in_out_dtype(out_dtype, a, b)
    return _product(a, b, 3)


@exact("addmv")
def addmv(base: Tensor, a: Tensor, x: Tensor, *, beta: complex = 1, alpha: complex = 1) -> Tensor:
    return _product(a, x[..., None], 2, base[..., None], beta, alpha).view(-1)


@exact("addmm", "_sparse_addmm")
def addmm(
    base: Tensor,
    a: Tensor,
    b: Tensor,
    out_dtype: torch.dtype | None = None,
    *,
    beta: complex = 1,
    alpha: complex = 1,
) -> Tensor:
    base, a, b = _in_out_dtype(out_dtype, base, a, b)
    return _product(a, b, 2, base, beta, alpha)


@exact("addr")
def addr(base: Tensor, x: Tensor, y: Tensor, *, beta: complex = 1, alpha: complex = 1) -> Tensor:
    return _product(x[..., None], y[None], 2, base, beta, alpha)


@exact("baddbmm")
def baddbmm(
    base: Tensor,
    a: Tensor,
    b: Tensor,
    out_dtype: torch.dtype | None = None,
    *,
    beta: complex = 1,
    alpha: complex = 1,
) -> Tensor:
    base, a, b = _in_out_dtype(out_dtype, base, a, b)
    return _product(a, b, 3, base, beta, alpha)


@exact("addbmm")
def addbmm(base: Tensor, a: Tensor, b: Tensor, *, beta: complex = 1, alpha: complex = 1) -> Tensor:
    require(a.ndim == b.ndim == 3 and len(a) == len(b))
    return _product(a.transpose(0, 1).flatten(1), b.flatten(0, 1), 2, base, beta, alpha)


@exact("_grouped_mm")
def grouped_mm(
    a: Tensor,
    b: Tensor,
    ends: Tensor | None = None,
    bias: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Multiply group by group.

    The ends divide a matrix that meets a batch, or the inner axis of two matrices.
    """
    require(bias is None and dtype in (None, a.dtype) and (ends is None) == (a.ndim == b.ndim == 3))
    if ends is None:
        return bmm(a, b)
    groups = [slice(*pair) for pair in itertools.pairwise([0, *ends.tolist()])]
    if a.ndim == b.ndim:
        return torch.stack([mm(a[:, group], b[group]) for group in groups])
    if a.ndim == 3:
        return grouped_mm(b.mT, a.mT, ends).mT.contiguous()
    out = a.new_zeros(len(a), b.shape[-1])
    for group, matrix in zip(groups, b, strict=True):
        out[group] = mm(a[group], matrix)
    return out


def _are_dense_floats(*tensors: Any) -> bool:
    dtype = tensors[0].dtype
    for x in tensors:
        if x is not None and (x.layout is not torch.strided or x.is_nested or x.dtype != dtype):
            return False
    return is_inexact(dtype)


def _outside_the_mode(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Wrap a function so that it runs outside the mode when nothing else is watching.

    Its views and our op would each cost a trip through the mode, which has nothing to add.
    """

    def compute(*tensors: Tensor | None) -> Tensor:
        if not (_PLAIN_OR_NONE.issuperset(map(type, tensors)) and registry.is_only_our_mode_on()):
            return function(*tensors)
        with compat.without_python_dispatch():
            return function(*tensors)

    return compute


for _function in rs.matmul, rs.linear:
    exact_composite(_function.__name__, when=_are_dense_floats)(_outside_the_mode(_function))
