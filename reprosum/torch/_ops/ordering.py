"""Ties that torch leaves open: -0 is below +0, and the lower index comes first."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from reprosum.torch._ops.common import axes_of
from reprosum.torch._ops.table import always, has_floats, ordered, require

aten = torch.ops.aten

_KEEPS_MINUS_ZERO = bool(torch.relu(torch.full((67,), -0.0, device="cpu")).signbit().all())


def _zero_ranks(x: Any) -> Any:
    """Return integers that are in the floats' order, as far as that can decide a zero's sign."""
    if not (isinstance(x, Tensor) and x.is_floating_point()):
        return x
    return (1 + (x != 0).to(torch.int8)) * (1 - 2 * (x.signbit() & (x == x)).to(torch.int8))


def choose(function: Callable[..., Tensor], *arguments: Any, **options: Any) -> Tensor:
    """Run a maximum or minimum of the floating arguments, and settle the sign of each zero."""
    out = function(*arguments, **options)
    is_zero = out == 0
    if not is_zero.any():
        return out
    ranks = function(*map(_zero_ranks, arguments), **options)
    return out.masked_fill_(is_zero, 0.0).masked_fill_(is_zero & (ranks < 0), -0.0)


def _like(x: Tensor, other: Any) -> list[Tensor]:
    dtype = torch.result_type(x, other)
    given = (
        other if isinstance(other, Tensor) else torch.full((), other, dtype=dtype, device=x.device)
    )
    return [x.to(dtype), given.to(dtype)]


@ordered("maximum")
def maximum(x: Tensor, y: Any) -> Tensor:
    return choose(torch.maximum, *_like(x, y))


@ordered("minimum")
def minimum(x: Tensor, y: Any) -> Tensor:
    return choose(torch.minimum, *_like(x, y))


for _name in "fmax", "fmin":
    ordered(_name)(
        functools.partial(lambda f, x, y: choose(f, *_like(x, y)), getattr(torch, _name))
    )


def _may_tie(x: Tensor, min: Any = None, max: Any = None) -> bool:
    bounds = [bound for bound in (min, max) if isinstance(bound, Tensor) or bound == 0]
    return bool(bounds) and has_floats(x, bounds)


@ordered("clamp", "clamp_min", when=_may_tie)
def clamp(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    x = x if min is None else maximum(x, min)
    return x if max is None else minimum(x, max)


ordered("clamp_max", when=_may_tie)(minimum)


@ordered("hardtanh", when=_may_tie)
def hardtanh(x: Tensor, low: float = -1, high: float = 1) -> Tensor:
    return clamp(x, low, high)


@ordered("relu", when=lambda x: not (_KEEPS_MINUS_ZERO and x.is_cpu) and x.is_floating_point())
def relu(x: Tensor) -> Tensor:
    """Do as x86 does, where relu(-0) is -0."""
    return x.masked_fill(x < 0, 0)


for _name in "amax", "amin":
    ordered(_name)(functools.partial(choose, getattr(aten, _name)))
for _name in "max", "min":  # along an axis, they already take the first
    ordered(_name, when=lambda x, *axis: not axis and x.is_floating_point())(
        functools.partial(choose, getattr(aten, _name))
    )


@ordered("aminmax")
def aminmax(x: Tensor, *, dim: int | None = None, keepdim: bool = False) -> tuple[Tensor, ...]:
    return tuple(choose(f, x, axes_of(x, dim), keepdim) for f in (aten.amin, aten.amax))


@ordered("sort", when=lambda *_, stable=False, **__: not stable)
def sort(x: Tensor, dim: int = -1, descending: bool = False, stable: Any = None) -> Any:
    return tuple(torch.sort(x, stable=True, dim=dim, descending=descending))


@ordered("topk", when=always)
def topk(x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    require(0 <= k <= (x.shape[dim] if x.ndim else 1))
    return tuple(y.narrow(dim, 0, k).contiguous() if x.ndim else y for y in sort(x, dim, largest))


def _ranked(x: Tensor, rank: Tensor | int, dim: int, keepdim: bool) -> tuple[Tensor, ...]:
    if x.ndim == 0:
        return tuple(sort(x, dim))
    at = torch.zeros_like(x.narrow(dim, 0, 1), dtype=torch.int64) + rank
    found = [y.gather(dim, at) for y in sort(x, dim)]
    return tuple(found if keepdim else [y.squeeze(dim) for y in found])


@ordered("kthvalue", when=always)
def kthvalue(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, ...]:
    require(1 <= k <= (x.shape[dim] if x.ndim else 1))
    return _ranked(x, k - 1, dim, keepdim)


@ordered("median", when=lambda x, *_: x.numel() > 0)
def median(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """NaN sorts last, and the first of them is the median."""
    if dim is None:
        return median(x.reshape(-1), 0)[0]
    size, missing = x.shape[dim] if x.ndim else 1, x.isnan().sum(dim, True)
    return _ranked(x, torch.where(missing > 0, size - missing, (size - 1) // 2), dim, keepdim)
