"""Triangular systems, and Cholesky's factorisation."""

import torch
from torch import Tensor

from reprosum.cpu import backend as cpu
from reprosum.torch._ops.linalg.matrices import (
    by_columns,
    identity,
    on_host,
    panels,
    require_matrices,
    subtract_product,
    widened,
)
from reprosum.torch._ops.table import recipe, require

aten = torch.ops.aten


def substitute(a: Tensor, x: Tensor, is_upper: bool, is_unit: bool = False) -> Tensor:
    """Turn right sides into solutions, in place. Only a's own triangle is read."""
    for rows in panels(a.shape[-1], is_upper):
        solved = slice(rows.stop, None) if is_upper else slice(rows.start)
        subtract_product(x[:, rows], a[:, rows, solved], x[:, solved])
        on_host(cpu.panels.substitute, x[:, rows], a[:, rows, rows], is_upper, is_unit)
    return x


def system(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor, torch.Size]:
    """Return a square matrix and its right sides in the working form, and their batch."""
    require_matrices(a, b)
    require(a.shape[-1] == b.shape[-2])
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return widened(a, batch), widened(b, batch), batch


@recipe("linalg_solve_triangular")
def solve_triangular(
    a: Tensor, b: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    matrix, sides, batch = system(a, b) if left else system(a.mT, b.mT)
    x = substitute(matrix, sides, upper == left, unitriangular)
    return by_columns(x if left else x.mT, batch, b.dtype)


@recipe("triangular_solve")
def triangular_solve(
    b: Tensor, a: Tensor, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> tuple[Tensor, Tensor]:
    matrix = a.mT if transpose else a
    x = solve_triangular(matrix, b, upper=upper != transpose, unitriangular=unitriangular)
    return x, by_columns(widened(a, x.shape[:-2]), x.shape[:-2], a.dtype)


@recipe("linalg_cholesky_ex")
def cholesky_ex(
    a: Tensor, *, upper: bool = False, check_errors: bool = False
) -> tuple[Tensor, Tensor]:
    """Factor a panel at a time, in the upper factor, whose rows are the lower one's columns."""
    require_matrices(a)
    x, batch = widened(a if upper else a.mT), a.shape[:-2]
    info, failures = x.new_zeros(2, len(x), dtype=torch.int64)
    for rows in panels(a.shape[-1]):
        panel, above = x[:, rows, rows.start :], x[:, : rows.start, rows.start :]
        subtract_product(panel, above[..., : panel.shape[1]].mT, above)
        on_host(cpu.panels.cholesky, panel, failures, changed=2)
        info = torch.where((info == 0) & (failures > 0), failures + rows.start, info)
    info = info.int().view(batch)
    if check_errors:
        aten._linalg_check_errors(info, "linalg.cholesky_ex", is_matrix=a.ndim == 2)
    return by_columns(x.triu_() if upper else x.triu_().mT, batch, a.dtype), info


@recipe("cholesky")
def cholesky(a: Tensor, upper: bool = False) -> Tensor:
    return cholesky_ex(a, upper=upper, check_errors=True)[0]


def _solve_twice(lower: Tensor, sides: Tensor) -> Tensor:
    return substitute(lower.mT, substitute(lower, sides, False), True)


@recipe("cholesky_solve")
def cholesky_solve(b: Tensor, factor: Tensor, upper: bool = False) -> Tensor:
    lower, sides, batch = system(factor.mT if upper else factor, b)
    return by_columns(_solve_twice(lower, sides), batch, b.dtype)


@recipe("cholesky_inverse")
def cholesky_inverse(factor: Tensor, upper: bool = False) -> Tensor:
    require_matrices(factor)
    require(factor.diagonal(0, -2, -1).all())
    lower = widened(factor.mT if upper else factor)
    x = _solve_twice(lower, identity(lower, lower.shape[-1]).clone())
    return by_columns(x.tril() + x.tril(-1).mT, factor.shape[:-2], factor.dtype)
