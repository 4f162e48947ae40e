"""Variances, vector norms, and running products."""

import collections
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from reprosum._api import functions as rs
from reprosum._core.elementwise import arithmetic, functions
from reprosum._engine.statistics import DDOF_BITS
from reprosum._libraries.torch.tensors import from_view, view_of
from reprosum.cpu import backend as cpu
from reprosum.torch._ops.common import (
    DOUBLE,
    FLOATS,
    Dims,
    apply,
    axes_of,
    can_fuse,
    converted,
    rounded,
    total,
)
from reprosum.torch._ops.reductions.sums import gives_floats
from reprosum.torch._ops.table import Unsupported, call, exact, recipe, require

# Fewer elements than this do not repay compiling a kernel.
FUSED_FROM = 1 << 12


def _variance(
    x: Tensor, dim: Dims, correction: float | None, keepdim: bool, dtype: torch.dtype
) -> Any:
    count = math.prod(x.shape[axis] for axis in axes_of(x, dim))
    ddof = 1 if correction is None else correction
    if ddof < count and ddof * 2**DDOF_BITS % 1 == 0:
        return rs.var(x, dim, ddof=ddof, dtype=dtype, keepdim=keepdim)
    uncorrected = rs.var(x, dim, ddof=0, dtype=DOUBLE, keepdim=keepdim)
    return apply(
        arithmetic.scaled_difference, uncorrected, 0, count, max(count - ddof, 0), dtype=dtype
    )


@exact("var")
def var(
    x: Tensor, dim: Dims = None, *, correction: float | None = None, keepdim: bool = False
) -> Any:
    return _variance(x, dim, correction, keepdim, x.dtype.to_real())


@recipe("std")
def std(
    x: Tensor, dim: Dims = None, *, correction: float | None = None, keepdim: bool = False
) -> Tensor:
    return apply(
        arithmetic.sqrt, _variance(x, dim, correction, keepdim, DOUBLE), dtype=x.dtype.to_real()
    )


def _with_mean(spread: Callable[..., Tensor]) -> Callable[..., tuple[Tensor, Tensor]]:
    def compute(
        x: Tensor, dim: Dims = None, *, correction: float | None = None, keepdim: bool = False
    ) -> tuple[Tensor, Tensor]:
        return spread(x, dim, correction=correction, keepdim=keepdim), rs.mean(
            x, dim, keepdim=keepdim
        )

    return compute


exact("var_mean")(_with_mean(var))
recipe("std_mean")(_with_mean(std))


@recipe("linalg_vector_norm", "norm")
def vector_norm(
    x: Tensor,
    order: Any = 2,
    dim: Any = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Any:
    """Return a norm, which is exact for the orders 0, 2 and infinity, and for 1 if x is real."""
    require(dtype is None or torch.promote_types(dtype, x.dtype).to_real() == dtype.to_real())
    if x.layout is not torch.strided:
        raise Unsupported("for sparse tensors")
    if order == 2 and dim is dtype is None and not keepdim and x.is_floating_point():
        return rs.norm(x)
    axes, dtype = axes_of(x, dim), (dtype or x.dtype).to_real()
    if order in (2, None):
        return rs.norm(x, dim=dim, keepdim=keepdim, dtype=dtype)
    sizes = rs.norm(x[..., None], dim=-1, dtype=DOUBLE) if x.is_complex() else x.abs()
    require(0 <= order < math.inf or all(x.shape[axis] for axis in axes))
    if math.isinf(order):
        out = rounded((sizes.amax if order > 0 else sizes.amin)(axes, True), dtype)
    elif order in (0, 1):
        out = total(sizes if order else sizes != 0, axes, dtype)
    else:
        powers = total(apply(functions.power, sizes, order, dtype=DOUBLE), axes, DOUBLE)
        out = apply(functions.power, powers, 1 / order, dtype=dtype)
    return (out if keepdim else out.squeeze(axes)).contiguous()


def norms_of_each(tensors: list[Tensor], order: Any = 2) -> list[Tensor]:
    """Return each one's norm. On a GPU, the small ones share their launches."""
    found: dict[int, Tensor] = {}
    alike = collections.defaultdict(list)
    for at, x in enumerate(tensors):
        if x.is_cuda and order == 2 and x.dtype in FLOATS and x.layout is torch.strided:
            from reprosum.cuda.backend import norms

            if x.is_contiguous() and 0 < x.numel() <= norms.MOST_ELEMENTS:
                alike[x.dtype, x.device].append(at)
    for numbers in alike.values():
        together = from_view(norms.norms_of([view_of(tensors[at]) for at in numbers]))
        found.update(zip(numbers, together.unbind(), strict=True))
    return [
        found[at] if at in found else call("linalg_vector_norm", x, order)
        for at, x in enumerate(tensors)
    ]


@recipe("dist")
def distance(x: Tensor, y: Tensor, order: float = 2) -> Any:
    return vector_norm(call("sub", x, y), order)


@recipe("renorm")
def renorm(x: Tensor, order: float, dim: int, most: float) -> Tensor:
    require(x.ndim > 1 and order > 0 <= most)
    others = [axis for axis in range(x.ndim) if axis != axes_of(x, dim)[0]]
    norms = vector_norm(x, order, others, True, dtype=DOUBLE)
    return torch.where(
        norms > most, apply(arithmetic.scaled_difference, x, 0, most, norms + 1e-7), x
    ).contiguous()


@recipe("embedding_renorm_")
def embedding_renorm(weight: Tensor, indices: Tensor, most: float, order: float) -> Tensor:
    used = indices.flatten() if indices.is_cuda else indices.unique()  # repeats write the same
    weight[used] = renorm(weight[used], order, 0, most)
    return weight


@recipe("histc", when=lambda x, *_: x.is_floating_point() or x.is_cuda)  # which takes integers
def histogram(x: Tensor, bins: int = 100, low: float = 0, high: float = 0) -> Tensor:
    if low == high and x.numel():
        low, high = float(x.min()), float(x.max())
    low, high = (low - 1, high + 1) if low == high else (low, high)
    require(bins > 0 and 0 < high - low < math.inf)
    inside = x[(x >= low) & (x <= high)]
    places = apply(arithmetic.scaled_difference, inside, low, bins, high - low, dtype=DOUBLE).long()
    return rounded(torch.bincount(places.clamp(max=bins - 1), minlength=bins), x.dtype)


def _widened(x: Tensor, dtype: torch.dtype | None) -> Tensor:
    return apply(arithmetic.times, converted(x, dtype), 1, 1, dtype=DOUBLE)


def _scan(
    combine: Callable[[Tensor, Tensor], Tensor], x: Tensor, dim: int, dtype: torch.dtype | None
) -> Tensor:
    """Combine each element, in float64, with the one 1, 2, 4... places before it."""
    running, step = _widened(x, dtype).contiguous(), 1
    lines = running.movedim(dim, 0)
    while x.ndim and step < len(lines):
        lines[step:], step = combine(lines[:-step], lines[step:]), 2 * step
    return rounded(running, dtype or x.dtype)


@recipe("cumprod", when=gives_floats)
def cumprod(x: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    x = converted(x, dtype)
    if x.numel() >= FUSED_FROM and x.ndim and can_fuse(x):
        lines = x.movedim(dim, -1).contiguous()
        cpu.scans.multiply_along(view_of(lines), view_of(out := torch.empty_like(lines)))
        return out.movedim(-1, dim).contiguous()
    return _scan(torch.mul, x, dim, dtype)


@recipe("logcumsumexp", "_logcumsumexp")
def logcumsumexp(x: Tensor, dim: int) -> Tensor:
    return _scan(lambda a, b: apply(functions.logaddexp, a, b), x, dim, None)
