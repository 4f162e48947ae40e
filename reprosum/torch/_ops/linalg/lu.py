"""Elimination with partial pivoting, and the solutions, inverses and determinants that it gives."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from reprosum._core.elementwise import functions
from reprosum._libraries.torch import compat
from reprosum.cpu import backend as cpu
from reprosum.torch._ops import scaled
from reprosum.torch._ops.common import DOUBLE, apply, total
from reprosum.torch._ops.linalg.matrices import (
    PANEL,
    by_columns,
    identity,
    on_host,
    panels,
    require_matrices,
    subtract_product,
    widened,
)
from reprosum.torch._ops.linalg.triangles import substitute, system
from reprosum.torch._ops.table import derivative, has_floats, recipe, require

aten = torch.ops.aten

# A float32 matrix is singular if a pivot is at most this share of a product that it lost.
_NOISE = 2.0**-44


class _Factors(NamedTuple):
    both: Tensor  # in the working form
    pivots: Tensor  # counted from 0

    def info(self, like: Tensor) -> Tensor:
        """Return the place of the first zero pivot, from 1, or 0."""
        is_zero = self.both.diagonal(0, 1, 2) == 0
        info = torch.zeros(len(is_zero), dtype=torch.int32, device=like.device)
        if is_zero.any():
            info += (is_zero.byte().argmax(1) + 1) * is_zero.any(1)
        return info.view(like.shape[:-2])

    def as_results(self, like: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        batch = like.shape[:-2]
        pivots = (self.pivots + 1).int().view(*batch, self.pivots.shape[1])
        return by_columns(self.both, batch, like.dtype), pivots, self.info(like)


def _row_order(pivots: Tensor, rows: int) -> Tensor:
    """Return the order in which the pivots' exchanges leave the rows."""
    order = pivots.new_empty(len(pivots), 1, rows)
    on_host(cpu.panels.exchange, order, pivots, pivots.shape[1])
    return order[:, 0]


def _exchange_rows(x: Tensor, pivots: Tensor) -> None:
    moved = torch.cat([torch.ones_like(pivots).cumsum(1) - 1, pivots], 1)
    places, sources = (
        y[..., None].expand(-1, -1, x.shape[2])
        for y in (moved, _row_order(pivots, x.shape[1]).gather(1, moved))
    )
    x.scatter_(1, places, x.gather(1, sources))  # a place that is named twice gets one value


def _factor(a: Tensor, may_pivot: bool = True) -> _Factors:
    x, size = widened(a.mT).mT, min(a.shape[-2:])
    pivots = x.new_empty(len(x), size, dtype=torch.int64)
    for at in panels(size):
        done, rest, later = slice(at.start), slice(at.start, None), slice(at.stop, None)
        subtract_product(x[:, rest, at], x[:, rest, done], x[:, done, at])
        on_host(cpu.panels.eliminate, x[:, rest, at].mT, pivots[:, at], may_pivot, changed=2)
        for others in x[:, rest, done], x[:, rest, later]:
            if others.numel():
                _exchange_rows(others, pivots[:, at])
        subtract_product(x[:, at, later], x[:, at, done], x[:, done, later])
        if at.stop < x.shape[2]:
            substitute(x[:, at, at], x[:, at, later], False, True)
        pivots[:, at] += at.start
    if a.dtype != DOUBLE:
        on_host(cpu.panels.clear_noise, x.mT, _NOISE)
    return _Factors(x, pivots)


def _solve(factors: _Factors, sides: Tensor, is_transposed: bool = False) -> Tensor:
    """Return the solutions for these right sides, which may be overwritten."""
    both, order = (
        factors.both,
        _row_order(factors.pivots, sides.shape[1])[..., None].expand_as(sides),
    )
    both = both.contiguous() if both.shape[1] <= PANEL and not is_transposed else both  # only once
    if not is_transposed:
        return substitute(both, substitute(both, sides.gather(1, order), False, True), True)
    x = substitute(both.mT, substitute(both.mT, sides, False), True, True)
    return torch.empty_like(x).scatter_(1, order, x)


def _broadcast_batch(x: Tensor, own: torch.Size, batch: torch.Size) -> Tensor:
    """Broadcast a working batch."""
    rest = x.shape[1:]
    return x.reshape((*own, *rest)).expand((*batch, *rest)).reshape(batch.numel(), *rest)


def _checked(info: Tensor, name: str, is_wanted: bool) -> Tensor:
    if is_wanted:
        aten._linalg_check_errors(info, name, is_matrix=info.ndim == 0)
    return info


@recipe("linalg_lu_factor_ex")
def lu_factor(a: Tensor, *, pivot: bool = True, check_errors: bool = False) -> tuple[Tensor, ...]:
    require_matrices(a, square=False)
    require(pivot or a.is_cuda)
    both, pivots, info = _factor(a, pivot).as_results(a)
    return both, pivots, _checked(info, "torch.linalg.lu_factor_ex", check_errors)


def _given_pivots(both: Tensor, pivots: Tensor) -> Tensor:
    rows, size = both.shape[-2], min(both.shape[-2:])
    require(pivots.dtype == torch.int32 and pivots.shape == (*both.shape[:-2], size))
    require(((pivots > 0) & (pivots <= rows)).all())
    return (pivots.long() - 1).reshape(both.shape[:-2].numel(), size)


@recipe("lu_unpack")
def lu_unpack(
    both: Tensor, pivots: Tensor, wants_factors: bool = True, wants_order: bool = True
) -> tuple[Tensor, ...]:
    require(both.ndim >= 2)
    (*batch, rows, _), size = both.shape, min(both.shape[-2:])
    permutation, lower, upper = (both.new_empty(0) for _ in range(3))
    if wants_factors:
        lower, upper = both[..., :size].tril(-1).contiguous(), both[..., :size, :].triu()
        lower.diagonal(0, -2, -1).fill_(1)
    if wants_order:
        order = _row_order(_given_pivots(both, pivots), rows)[:, None]
        permutation = both.new_zeros(len(order), rows, rows).scatter_(1, order, 1)
        permutation = permutation.view(*batch, rows, rows)
    return permutation, lower, upper.contiguous()


@recipe("linalg_lu")
def lu(a: Tensor, *, pivot: bool = True) -> tuple[Tensor, ...]:
    both, pivots, _ = lu_factor(a, pivot=pivot)
    return lu_unpack(both, pivots, True, pivot)


@recipe("linalg_lu_solve")
def lu_solve(
    both: Tensor, pivots: Tensor, b: Tensor, *, left: bool = True, adjoint: bool = False
) -> Tensor:
    matrix, sides, batch = system(both, b if left else b.mT)
    factors = _Factors(
        matrix, _broadcast_batch(_given_pivots(both, pivots), both.shape[:-2], batch)
    )
    x = by_columns(_solve(factors, sides, adjoint == left), batch, b.dtype)
    return x if left else x.mT


@recipe("_linalg_solve_ex")
def solve(
    a: Tensor, b: Tensor, *, left: bool = True, check_errors: bool = False
) -> tuple[Tensor, ...]:
    is_vector = b.ndim == 1 or b.shape == a.shape[:-1]
    sides = b[..., None] if is_vector else b if left else b.mT
    require_matrices(a, sides)
    require((left or not is_vector) and a.shape[-1] == sides.shape[-2])
    factors, batch = _factor(a), torch.broadcast_shapes(a.shape[:-2], sides.shape[:-2])
    spread = _Factors._make(_broadcast_batch(x, a.shape[:-2], batch) for x in factors)
    x = by_columns(_solve(spread, widened(sides, batch), not left), batch, b.dtype)
    both, pivots, info = factors.as_results(a)
    x = x[..., 0] if is_vector else x if left else x.mT
    return x, both, pivots, _checked(info, "torch.linalg.solve_ex", check_errors)


@recipe("linalg_inv_ex")
def inverse(a: Tensor, *, check_errors: bool = False) -> tuple[Tensor, Tensor]:
    require_matrices(a)
    factors = _factor(a)
    x = _solve(factors, identity(factors.both, a.shape[-1]))
    info = _checked(factors.info(a), "linalg.inv_ex", check_errors)
    return by_columns(x, a.shape[:-2], a.dtype), info


@functools.cache
def _expects_transpose() -> bool:
    """Say whether torch's derivative takes a contiguous matrix's factors to be its transpose's."""
    sample = torch.tensor([[1.0, 2], [3, 5]], device="cpu")
    return bool(aten._linalg_det(sample)[1][0, 0] == 2)


def _signed_pivots(a: Tensor) -> tuple[Tensor, Tensor, tuple[Tensor, ...]]:
    """Return the diagonal along the first axis, the permutation's sign, and the factors."""
    require_matrices(a)
    factors = _factor(a.mT if a.is_contiguous() and _expects_transpose() else a)
    exchanges = (factors.pivots != torch.arange(a.shape[-1], device=a.device)).sum(1)
    return factors.both.diagonal(0, 1, 2).T, 1 - exchanges % 2 * 2, factors.as_results(a)[:2]


@recipe("_linalg_det")
def determinant(a: Tensor) -> tuple[Tensor, ...]:
    diagonal, sign, factors = _signed_pivots(a)
    out = scaled.joined(scaled.in_pairs(diagonal)) * sign
    return out.to(a.dtype).view(a.shape[:-2]), *factors


@recipe("_linalg_slogdet")
def signed_logarithm(a: Tensor) -> tuple[Tensor, ...]:
    diagonal, sign, factors = _signed_pivots(a)
    sign = (diagonal.sign().long().prod(0) * sign).to(a.dtype)
    size = total(apply(functions.log, diagonal.abs()), [0], a.dtype)
    return sign.view(a.shape[:-2]), size.view(a.shape[:-2]), *factors


def _on_a_contiguous_copy(op: compat.Op) -> Callable[[Tensor], tuple[Tensor, ...]]:
    return lambda a: op(a.contiguous())


for _name in "_linalg_det", "_linalg_slogdet":  # whose derivatives would follow the strides
    derivative(_name, when=lambda a: has_floats(a) and not a.is_contiguous())(
        _on_a_contiguous_copy(getattr(aten, _name))
    )
