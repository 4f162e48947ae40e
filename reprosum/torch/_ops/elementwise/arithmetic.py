"""Arithmetic and conversions, for the arguments with which torch's kernels differ."""

import functools
import math
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from reprosum._api import functions as rs
from reprosum._core.elementwise import arithmetic as formulas
from reprosum._core.elementwise import special
from reprosum.torch._ops.common import (
    DOUBLE,
    HALVES,
    Operand,
    apply,
    beside,
    common_dtype,
    converted,
    floating,
)
from reprosum.torch._ops.elementwise import integers
from reprosum.torch._ops.sparse import algebra, duplicates
from reprosum.torch._ops.table import (
    Unsupported,
    always,
    exact,
    is_inexact,
    recipe,
    require,
)
from reprosum.torch._sparse import may_have_duplicates

_SAFE_DTYPES = frozenset([torch.float32, torch.float64])


def are_safe(x: object, y: object, alpha: object = 1) -> bool:
    """Recognise quickly the sums and products that are safe, which are most of a model's ops."""
    if alpha != 1 or not isinstance(x, Tensor) or x.dtype not in _SAFE_DTYPES:
        return False
    if not isinstance(y, Tensor):
        return type(y) is float
    if y.layout is torch.strided:
        return y.dtype in _SAFE_DTYPES
    return y.dtype in _SAFE_DTYPES and not (y.is_sparse or may_have_duplicates(y))


def _mixes_halves(x: Operand, y: Operand) -> bool:
    """Say whether two dtypes meet in a 16-bit result.

    Devices differ in whether they first round the other operand to 16 bits.
    """
    return (
        getattr(x, "dtype", None) != getattr(y, "dtype", None) and torch.result_type(x, y) in HALVES
    )


def _is_sparse(x: object) -> bool:
    return isinstance(x, Tensor) and x.layout is not torch.strided


def as_tensors(x: Any, y: Any, dtype: torch.dtype) -> list[Tensor]:
    """Return both as tensors of this dtype on one device.

    CUDA would divide by a scalar through its reciprocal.
    """
    like = x if not isinstance(y, Tensor) or (isinstance(x, Tensor) and not x.is_cpu) else y
    return [
        beside(converted(z, dtype), like)
        if isinstance(z, Tensor)
        else torch.full((), z, dtype=dtype, device=like.device)
        for z in (x, y)
    ]


def _in_at_least_float32(
    function: Callable[..., Tensor],
    x: Operand,
    y: Operand,
    dtype: torch.dtype,
    **options: str | None,
) -> Tensor:
    """Call torch's function in at least float32, and round its result to dtype."""
    out = function(*as_tensors(x, y, torch.float32 if dtype in HALVES else dtype), **options)
    return out.to(dtype)


def _add_differs(x: Operand, y: Operand, alpha: complex = 1) -> bool:
    dtype = torch.result_type(x, y)
    return is_inexact(dtype) and (alpha != 1 or _is_sparse(y) or _mixes_halves(x, y))


@exact("add", when=_add_differs)
def add(x: Any, y: Any, alpha: Any = 1) -> Tensor:
    dtype = torch.result_type(x, y)
    if _is_sparse(y):
        return algebra.add(x, y, alpha)
    if not dtype.is_complex:
        return apply(formulas.add_multiple, x, y, alpha, dtype=dtype)
    x, y = as_tensors(x, y, dtype)
    if isinstance(alpha, complex):
        y, alpha = multiply(y, alpha), 1
    parts = (
        apply(formulas.add_multiple, a, b, alpha) for a, b in ((x.real, y.real), (x.imag, y.imag))
    )
    return torch.complex(*parts)


@exact("sub", when=_add_differs)
def subtract(x: Operand, y: Operand, alpha: complex = 1) -> Tensor:
    return add(x, y, -alpha)


@exact("rsub", when=_add_differs)
def subtract_from(y: Operand, x: Operand, alpha: complex = 1) -> Tensor:
    return add(x, y, -alpha)


def _product_differs(x: Operand, y: Operand) -> bool:
    if _is_sparse(x) or _is_sparse(y):
        return may_have_duplicates(y)
    return torch.result_type(x, y).is_complex or _mixes_halves(x, y)


@recipe("mul", when=_product_differs)
def multiply(x: Any, y: Any) -> Tensor:
    if _is_sparse(y):
        return duplicates.multiply(x, y)
    dtype = torch.result_type(x, y)
    if not dtype.is_complex:
        return _in_at_least_float32(torch.mul, x, y, dtype)
    x, y = as_tensors(x, y, dtype)
    real = apply(formulas.sum_of_products, x.real, y.real, x.imag, y.imag, -1)
    return torch.complex(real, apply(formulas.sum_of_products, x.real, y.imag, x.imag, y.real, 1))


def _quotient_differs(x: Operand, y: Operand, rounding_mode: str | None = None) -> bool:
    dtype = torch.result_type(x, y)
    if _is_sparse(x) or not (is_inexact(dtype) or rounding_mode is None):
        return False
    return not getattr(y, "ndim", 0) or dtype.is_complex or _mixes_halves(x, y)


@recipe("div", when=_quotient_differs)
def divide(x: Any, y: Any, rounding_mode: str | None = None) -> Tensor:
    dtype = floating(x, y)
    if not dtype.is_complex:
        return _in_at_least_float32(torch.div, x, y, dtype, rounding_mode=rounding_mode)
    require(rounding_mode is None)
    if isinstance(y, complex) or (isinstance(y, Tensor) and y.is_complex()):
        x, y = as_tensors(x, y, dtype)
        parts = (x.real, x.imag), (x.imag, -x.real)
        return torch.complex(*(apply(special.real_quotient, *z, y.real, y.imag) for z in parts))
    x = x.to(dtype)
    return torch.complex(
        *(_in_at_least_float32(torch.div, z, y, dtype.to_real()) for z in (x.real, x.imag))
    )


@recipe("floor_divide", when=lambda x, y: _quotient_differs(x, y, "floor"))
def floor_divide(x: Operand, y: Operand) -> Tensor:
    return divide(x, y, "floor")


def is_complex(x: Tensor) -> bool:
    return x.is_complex()


@exact("abs", when=is_complex)
def modulus(x: Tensor) -> Tensor:
    if x.dtype == torch.complex64 and not x.isnan().any():
        return apply(special.hypot, x.real, x.imag)
    return torch.empty_like(x.real).copy_(rs.norm(x[..., None], dim=-1))


@recipe("sgn", when=is_complex)
def direction(x: Tensor) -> Tensor:
    return divide(x, modulus(x).masked_fill(x == 0, 1))


def _remainder(function: Callable[..., Tensor], x: Operand, y: Operand) -> Tensor:
    return _in_at_least_float32(function, x, y, torch.result_type(x, y))


@recipe("round", when=lambda x, decimals=0: decimals != 0)
def round_to_decimals(x: Tensor, *, decimals: int) -> Tensor:
    """Scale, round and scale back, in the steps that torch takes on a CPU."""
    require(x.is_floating_point())
    size = float(10 ** abs(decimals)) if abs(decimals) <= sys.float_info.max_10_exp else math.inf
    values, scale = as_tensors(
        x,
        torch.tensor(size, dtype=DOUBLE, device="cpu"),
        DOUBLE if x.dtype == DOUBLE else torch.float32,
    )
    out = (values * scale).round_() / scale if decimals > 0 else (values / scale).round_() * scale
    return out.to(x.dtype)


for _name in "fmod", "remainder":
    recipe(_name, when=_mixes_halves)(functools.partial(_remainder, getattr(torch, _name)))


def _takes_two_steps(source: torch.dtype | None, target: torch.dtype | None) -> bool:
    return (source == DOUBLE and target in HALVES) or integers.truncates(source, target)


def _first_step(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.float() if dtype in HALVES else integers.truncated(x, dtype)


@recipe("_to_copy", when=lambda x, dtype=None, **_: _takes_two_steps(x.dtype, dtype))
def convert(x: Tensor, *, dtype: torch.dtype, **options: Any) -> Any:
    return torch.ops.aten._to_copy(_first_step(x, dtype), dtype=dtype, **options)


@recipe("copy", when=lambda x, y, *_: _takes_two_steps(getattr(y, "dtype", None), x.dtype))
def copy(x: Tensor, y: Tensor, non_blocking: bool = False) -> Tensor:
    if x.is_quantized:
        raise Unsupported("for quantised tensors")
    return torch.empty_like(x).copy_(_first_step(y, x.dtype))


@exact("sqrt", when=always)
def sqrt(x: Tensor) -> Tensor:
    return apply(formulas.sqrt, x, dtype=floating(x))


@recipe("rsqrt", when=always)
def rsqrt(x: Tensor) -> Tensor:
    return apply(formulas.rsqrt, x, dtype=floating(x))


@recipe("lerp")
def lerp(start: Tensor, end: Tensor, weight: Any) -> Tensor:
    require(
        start.dtype == end.dtype and (not getattr(weight, "ndim", 0) or weight.dtype == end.dtype)
    )
    return apply(formulas.lerp, start, end, weight)


@recipe("addcmul")
def addcmul(x: Tensor, y: Tensor, z: Tensor, *, value: complex = 1) -> Tensor:
    return apply(formulas.add_product, x, y, z, value, dtype=common_dtype(x, y, z))


@recipe("addcdiv")
def addcdiv(x: Tensor, y: Tensor, z: Tensor, *, value: complex = 1) -> Tensor:
    require(y.is_floating_point() or z.is_floating_point())
    return apply(formulas.add_quotient, x, y, z, value, dtype=common_dtype(x, y, z))
