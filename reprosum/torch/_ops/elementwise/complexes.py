"""Functions of complex numbers, from their parts in float64."""

import math

import torch
from torch import Tensor

from reprosum._core.elementwise import arithmetic, functions, special
from reprosum.torch._ops.common import DOUBLE, Operand, apply, floating, rounded
from reprosum.torch._ops.elementwise import functions as _real_rules  # noqa: F401
from reprosum.torch._ops.elementwise.arithmetic import as_tensors, divide, is_complex, multiply
from reprosum.torch._ops.table import always, extend, recipe

_COMPLEX = torch.complex128
# Powers up to this are found by multiplying.
_MOST_FACTORS = 3


def _joined(real: Tensor, imaginary: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.complex(rounded(real, dtype.to_real()), rounded(imaginary, dtype.to_real()))


@recipe("angle", when=always)
def angle(x: Tensor) -> Tensor:
    if x.is_complex():
        return apply(functions.atan2, x.imag, x.real)
    out = torch.zeros_like(x, dtype=floating(x)).masked_fill_(x < 0, math.pi)
    return out.masked_fill_(x.isnan(), math.nan)


@extend("exp", when=is_complex)
def exp(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    size = apply(functions.exp, x.real, dtype=DOUBLE)
    cosine, sine = (apply(each, x.imag, dtype=DOUBLE) for each in (functions.cos, functions.sin))
    is_nothing = (x.real == -math.inf) & cosine.isnan()
    real, imaginary = (size * cosine), torch.where(sine == 0, sine, size * sine)
    parts = (part.masked_fill_(is_nothing, 0) for part in (real, imaginary))
    return _joined(next(parts), next(parts), dtype or x.dtype)


@extend("log", when=is_complex)
def log(x: Tensor) -> Tensor:
    return torch.complex(apply(special.log_hypot, x.real, x.imag), angle(x))


@extend("sqrt", when=is_complex)
def sqrt(x: Tensor) -> Tensor:
    z = x.to(_COMPLEX)
    size = apply(special.hypot, z.real, z.imag)
    larger = apply(arithmetic.sqrt, size * 0.5 + z.real.abs() * 0.5)
    larger = larger.masked_fill_(size == math.inf, math.inf)
    smaller = (z.imag.abs() / (larger + larger)).masked_fill_(larger == 0, 0)
    smaller = smaller.masked_fill_(z.imag.isinf(), math.inf)
    real, imaginary = (
        torch.where(x.real < 0, *pair) for pair in ((smaller, larger), (larger, smaller))
    )
    return _joined(real, imaginary.copysign(z.imag), x.dtype)


@recipe("reciprocal", when=is_complex)
def reciprocal(x: Tensor) -> Tensor:
    return divide(1, x)


@extend("pow", when=lambda x, y: torch.result_type(x, y).is_complex)
def power(x: Operand, y: Operand) -> Tensor:
    dtype = torch.result_type(x, y)
    base, exponent = as_tensors(x, y, _COMPLEX)
    if isinstance(y, int | float) and y in range(-_MOST_FACTORS, _MOST_FACTORS + 1):
        out = base.clone() if y else torch.ones_like(base)
        for _ in range(1, abs(int(y))):
            out = multiply(out, base)
        return (reciprocal(out) if y < 0 else out).to(dtype)
    return exp(multiply(log(base), exponent), dtype).masked_fill_(exponent == 0, 1)
