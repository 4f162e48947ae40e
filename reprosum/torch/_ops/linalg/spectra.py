"""Singular values and symmetric eigenvalues by Jacobi's rotations, and least squares.

Vectors lie in rows here.
"""

import math
from typing import Any

import torch
from torch import Tensor

from reprosum._api import functions as rs
from reprosum.cpu import backend as cpu
from reprosum.torch._ops import scaled
from reprosum.torch._ops.common import DOUBLE, rounded
from reprosum.torch._ops.linalg.matrices import (
    by_columns,
    identity,
    on_host,
    product,
    require_matrices,
    widened,
)
from reprosum.torch._ops.linalg.qr import reflections_of
from reprosum.torch._ops.table import recipe, require

_Failure = torch.linalg.LinAlgError  # type: ignore[attr-defined]

MAX_SWEEPS = 60
# A correction must be so small that its square does not count.
_MOST_CORRECTION = 2.0**-28


def _near_one(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return each matrix scaled, its power of two, and whether it was not finite and is now 0."""
    largest = x.abs().amax((1, 2), True) if x.numel() else x.new_zeros(len(x), 1, 1)
    is_lost, powers = ~largest.isfinite(), scaled.split(largest)[1]
    return scaled.joined((x.masked_fill(is_lost, 0), -powers)), powers[:, 0], is_lost


def _make_orthogonal(x: Tensor, measured: int) -> Tensor:
    """Rotate pairs of rows until their first `measured` columns are orthogonal."""
    rows = x.cpu().contiguous()
    room, is_active = rows.new_empty(x.shape[:2]), rows.new_ones(len(x), dtype=torch.int64)
    for _ in range(MAX_SWEEPS):
        if not on_host(cpu.rotations.sweep, rows, room, is_active, measured):
            return rows.to(x.device)
    raise _Failure(f"Jacobi's method did not converge in {MAX_SWEEPS} sweeps")


def _straightened(rows: Tensor) -> Tensor:
    """Take one step of Newton and Schulz towards orthonormal rows."""
    return product(product(-rows, rows.mT, identity(rows, rows.shape[1])) * 0.5, rows, rows)


def _small_quotients(numerators: Tensor, gaps: Tensor) -> Tensor:
    """Return the quotients that are small enough to be corrections, and 0 for the others."""
    return torch.where(numerators.abs() < _MOST_CORRECTION * gaps.abs(), numerators / gaps, 0)


def _refined(a: Tensor, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    """Correct the vectors to first order, for the rounding that many rotations have left."""
    is_symmetric, left = left is right, _straightened(left)
    right = left if is_symmetric else _straightened(right)
    core = product(product(left, a), right.mT)
    values = core.diagonal(0, 1, 2)[..., None]
    shared = _small_quotients((core + core.mT) * 0.5, values - values.mT)
    if is_symmetric:
        return (left := product(shared, left, left)), left
    opposed = _small_quotients((core.mT - core) * 0.5, values + values.mT)
    return product(shared + opposed, left, left), product(shared - opposed, right, right)


def _finished(a: Tensor, left: Tensor, right: Tensor, dtype: torch.dtype) -> tuple[Tensor, ...]:
    """Return the values and the vectors. A right one's first largest element is positive."""
    if dtype == DOUBLE:
        left, right = _refined(a, left, right)
    values = product(product(left, a)[:, :, None], right[..., None])[..., 0, 0]
    if not right.numel():
        return values, left, right
    signs = right.gather(2, right.abs().argmax(2, True)).sign()
    return values, left * signs + 0.0, right * signs + 0.0


def _in_order(values: Tensor, descending: bool, *vectors: Tensor) -> tuple[Tensor, ...]:
    values, order = values.sort(dim=1, descending=descending, stable=True)
    return values, *(x.gather(1, order[..., None].expand_as(x)) for x in vectors)


def _symmetric(x: Tensor) -> Tensor:
    return x.tril() + x.tril(-1).mT


@recipe("_linalg_eigh")
def eigh(a: Tensor, triangle: str = "L", wants_vectors: bool = True) -> tuple[Tensor, Tensor]:
    """Return the eigenvalues in rising order, and their vectors.

    A shift makes the matrix positive and well conditioned, so its rows turn into its vectors.
    """
    require_matrices(a)
    require(triangle.upper() in ("L", "U"))
    x, powers, is_lost = _near_one(_symmetric(widened(a if triangle.upper() == "L" else a.mT)))
    rows, size = x.clone(), a.shape[-1]
    if x.numel():
        bound = rs.sum(x.abs(), 2).amax(1).minimum(rs.norm(x, dim=(1, 2)))
        rows.diagonal(0, 1, 2).add_(1.25 * bound.clamp(min=0.5)[:, None])
    rows = _make_orthogonal(rows, size)
    rows = rows / rs.norm(rows, dim=2, keepdim=True)
    values, vectors, _ = _finished(x, rows, rows, a.dtype)
    values, vectors = _in_order(values, False, vectors)
    values = scaled.joined((values, powers)).masked_fill(is_lost[:, 0], math.nan)
    vectors = by_columns(vectors.masked_fill(is_lost, math.nan).mT, a.shape[:-2], a.dtype)
    return values.to(a.dtype).view(a.shape[:-1]), vectors if wants_vectors else a.new_empty(0)


def _decomposed(a: Tensor, is_full: bool = False) -> tuple[Tensor, Tensor, Tensor]:
    """Return U, S and V^T in the working form. A second QR completes vectors whose values are 0."""
    require_matrices(a, square=False)
    if a.shape[-2] < a.shape[-1]:
        u, values, v = _decomposed(a.mT, is_full)
        return v.mT, values, u.mT
    if a.isnan().any():
        raise _Failure("linalg.svd: the input matrix contains NaN")
    (x, powers, is_lost), (height, size) = _near_one(widened(a)), a.shape[-2:]
    r = (outer := reflections_of(x)).packed[:, :size].triu()
    rows = _make_orthogonal(torch.cat([r, identity(r, size)], 2), size)
    _, rows = _in_order(rs.norm(rows[..., :size], dim=2), True, rows)
    right = reflections_of(rows[..., :size].mT).first_columns(size).mT
    values, left, right = _finished(r, rows[..., size:], right, a.dtype)
    left = torch.where(values[..., None] < 0, 0.0 - left, left)
    values, left, right = _in_order(values.abs(), True, left, right)
    u = identity(r, height, height if is_full else size).clone()
    u[:, :size, :size] = left.mT
    u, right = (y.masked_fill(is_lost, math.nan) for y in (outer.times(u), right))
    return u, scaled.joined((values, powers)).masked_fill(is_lost[:, 0], math.nan), right


@recipe("_linalg_svd")
def svd(
    a: Tensor, is_full: bool = False, wants_vectors: bool = True, *, driver: str | None = None
) -> tuple[Tensor, ...]:
    require(driver is None or a.is_cuda)
    (u, values, v), batch = _decomposed(a, is_full and wants_vectors), a.shape[:-2]
    u, v = (by_columns(x, batch, a.dtype) if wants_vectors else a.new_empty(0) for x in (u, v))
    return u, values.to(a.dtype).view(*batch, values.shape[1]), v


def _pseudoinverse(a: Tensor, absolute: Any, relative: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Return the pseudoinverse, the singular values, and which of them count.

    All have a's own batch.
    """
    u, values, v = (x.reshape(*a.shape[:-2], *x.shape[1:]) for x in _decomposed(a))
    absolute, relative = (
        torch.as_tensor(x, dtype=DOUBLE, device=a.device)[..., None] for x in (absolute, relative)
    )
    counts = values > torch.maximum(absolute, relative * values[..., :1])
    divisors = values.masked_fill(~counts, math.inf)[..., None, :]
    return product(v.mT / divisors, u.mT), values, counts


def _usual_cutoff(a: Tensor) -> float:
    return torch.finfo(a.dtype).eps * max(a.shape[-2:])


@recipe("linalg_pinv")
def pinv(
    a: Tensor, *, atol: Tensor | None = None, rtol: Any = None, hermitian: bool = False
) -> Tensor:
    require_matrices(a, square=hermitian)
    if rtol is None:
        rtol = _usual_cutoff(a) if atol is None else _usual_cutoff(a) * (atol <= 0).to(DOUBLE)
    out = _pseudoinverse(_symmetric(a) if hermitian else a, 0 if atol is None else atol, rtol)[0]
    return out.to(a.dtype)


@recipe("linalg_lstsq")
def least_squares(
    a: Tensor, b: Tensor, cutoff: float | None = None, *, driver: str | None = None
) -> tuple[Tensor, ...]:
    """Solve by the pseudoinverse.

    The driver only decides which results are given, and "gels" that no value is cut off.
    """
    driver, is_vector = (driver or "gelsy").lower(), b.ndim == 1 or b.shape == a.shape[:-1]
    sides = b[..., None] if is_vector else b
    require_matrices(a, sides, square=False)
    require(driver in ("gels", "gelsy", "gelsd", "gelss") and a.shape[-2] == sides.shape[-2])
    cutoff = _usual_cutoff(a) if cutoff is None else cutoff
    cutoff = 0 if driver == "gels" else cutoff if cutoff >= 0 else torch.finfo(a.dtype).eps
    a = a.expand(*torch.broadcast_shapes(a.shape[:-2], sides.shape[:-2]), -1, -1)
    inverse, values, counts = _pseudoinverse(a, 0, cutoff)
    x, residuals = product(inverse, sides), a.new_empty(0)
    if a.shape[-2] > a.shape[-1] and driver != "gelsy" and counts.all():
        errors = product(-a, x, sides.expand(*x.shape[:-2], -1, -1))
        residuals = rs.sum(errors * errors, -2, dtype=a.dtype)
    rank = counts.new_empty(0, dtype=torch.int64) if driver == "gels" else counts.sum(-1)
    x = rounded(x.mT.contiguous().mT, a.dtype)
    values = values.to(a.dtype) if driver in ("gelsd", "gelss") else a.new_empty(0)
    return x[..., 0] if is_vector else x, residuals, rank, values
