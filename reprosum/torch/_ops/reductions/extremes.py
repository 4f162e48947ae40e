"""Ties that torch leaves open: -0 is below +0 in a maximum, a minimum or a clamp."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from reprosum._core.elementwise import arithmetic
from reprosum._core.elementwise.formula import Formula
from reprosum.torch._ops.captures import may_hold
from reprosum.torch._ops.common import Operand, apply, axes_of, can_fuse
from reprosum.torch._ops.table import has_floats, ordered

aten = torch.ops.aten

# Fewer elements than this do not repay compiling a formula.
FORMULA_FROM = 1 << 13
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
    if not may_hold(is_zero):
        return out
    ranks = function(*map(_zero_ranks, arguments), **options)
    return out.masked_fill_(is_zero, 0.0).masked_fill_(is_zero & (ranks < 0), -0.0)


def _promoted(x: Tensor, other: Operand) -> list[Tensor]:
    dtype = torch.result_type(x, other)
    given = (
        other if isinstance(other, Tensor) else torch.full((), other, dtype=dtype, device=x.device)
    )
    return [x.to(dtype), given.to(dtype)]


def _pairwise(function: Callable[..., Tensor], formula: Formula, x: Tensor, y: Operand) -> Tensor:
    x, y = _promoted(x, y)
    if max(x.numel(), y.numel()) >= FORMULA_FROM and can_fuse(x, y):
        return apply(formula, x, y)
    return choose(function, x, y)


@ordered("maximum")
def maximum(x: Tensor, y: Operand) -> Tensor:
    return _pairwise(torch.maximum, arithmetic.greater, x, y)


@ordered("minimum")
def minimum(x: Tensor, y: Operand) -> Tensor:
    return _pairwise(torch.minimum, arithmetic.lesser, x, y)


for _name in "fmax", "fmin":
    ordered(_name)(
        functools.partial(lambda f, x, y: choose(f, *_promoted(x, y)), getattr(torch, _name))
    )


def _may_tie(x: Tensor, min: Operand | None = None, max: Operand | None = None) -> bool:
    bounds = [bound for bound in (min, max) if isinstance(bound, Tensor) or bound == 0]
    return bool(bounds) and has_floats(x, bounds)


@ordered("clamp", "clamp_min", when=_may_tie)
def clamp(x: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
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
