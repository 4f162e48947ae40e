"""Elementary functions."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from reprosum._core.elementwise import arithmetic, functions
from reprosum._core.elementwise.formula import Formula
from reprosum.torch._ops.common import DOUBLE, Operand, apply, floating, require_alike
from reprosum.torch._ops.table import always, is_inexact, recipe, require


def unary(formula: Formula, *constants: float) -> Callable[[Tensor], Tensor]:
    """Return the rule that applies a formula to one operand and these constants."""
    return lambda x: apply(formula, x, *constants, dtype=floating(x))


def binary(formula: Formula) -> Callable[[Operand, Operand], Tensor]:
    return lambda x, y: apply(formula, x, y, dtype=floating(x, y))


for _name in (
    "exp",
    "exp2",
    "expm1",
    "log",
    "log2",
    "log10",
    "log1p",
    "tanh",
    "sin",
    "cos",
    "erf",
    "erfc",
    "erfinv",
):
    recipe(_name, when=always)(unary(getattr(functions, _name)))
recipe("sinh", when=always)(unary(functions.hyperbolic, -1))
recipe("cosh", when=always)(unary(functions.hyperbolic, 1))
recipe("deg2rad", when=always)(unary(arithmetic.times, math.pi / 180, 1))
recipe("rad2deg", when=always)(unary(arithmetic.times, 180 / math.pi, 1))
recipe("atan", when=always)(unary(functions.atan2, 1))
recipe("atan2", when=always)(binary(functions.atan2))
recipe("logaddexp")(binary(functions.logaddexp))
recipe("xlogy", when=always)(binary(functions.xlogy))


@recipe("tan", when=always)
def tan(x: Tensor) -> Tensor:
    sine, cosine = (apply(each, x, dtype=DOUBLE) for each in (functions.sin, functions.cos))
    return apply(arithmetic.scaled_difference, sine, 0, 1, cosine, dtype=floating(x))


def _other_leg(x: Tensor) -> Tensor:
    """Return sqrt(1 - x * x) in float64."""
    x64 = apply(arithmetic.times, x, 1, 1, dtype=DOUBLE)
    return apply(arithmetic.sqrt, (1 - x64) * (1 + x64))


@recipe("asin", when=always)
def asin(x: Tensor) -> Tensor:
    return apply(functions.atan2, x, _other_leg(x), dtype=floating(x))


@recipe("acos", when=always)
def acos(x: Tensor) -> Tensor:
    return apply(functions.atan2, _other_leg(x), x, dtype=floating(x))


@recipe("atanh", when=always)
def atanh(x: Tensor) -> Tensor:
    above, below = (apply(functions.log1p, y, dtype=DOUBLE) for y in (x, -x.to(floating(x))))
    return apply(arithmetic.scaled_difference, above, below, 1, 2, dtype=floating(x))


@recipe("polar")
def polar(size: Tensor, angle: Tensor) -> Tensor:
    require_alike(size, angle)
    parts = (apply(each, angle, dtype=DOUBLE) for each in (functions.cos, functions.sin))
    return torch.complex(*(apply(arithmetic.times, size, part, 1) for part in parts))


@recipe("logit", when=always)
def logit(x: Tensor, epsilon: float | None = None) -> Tensor:
    x = x.to(floating(x))
    return apply(functions.logit, x if epsilon is None else x.clamp(epsilon, 1 - epsilon))


@recipe("logit_backward")
def logit_backward(grad: Tensor, x: Tensor, epsilon: float | None = None) -> Tensor:
    slope = apply(arithmetic.scaled_difference, grad, 0, 1, x.double() * (1 - x.double()))
    low, outside = (0, math.nan) if epsilon is None else (epsilon, 0)
    return slope.masked_fill((x < low) | (x > 1 - low), outside)


@recipe("pow", when=lambda x, y: is_inexact(torch.result_type(x, y)))
def power(x: Operand, y: Operand) -> Tensor:
    """Raise x to y.

    A few exponents that are Python numbers take a shorter way, as they do in torch.
    """
    dtype = torch.result_type(x, y)
    if isinstance(y, int | float) and y in (0.5, -0.5):
        return apply(arithmetic.sqrt if y > 0 else arithmetic.rsqrt, x, dtype=dtype)
    if isinstance(y, int | float) and y in (1, 2, 3) and (dtype != DOUBLE or y != 3):
        return apply(arithmetic.times, *[x if n < y else 1 for n in range(3)], dtype=dtype)
    return apply(functions.power, x, y, dtype=dtype)


@recipe("linalg_cross")
def cross(x: Tensor, y: Tensor, *, dim: int = -1) -> Tensor:
    require(x.ndim == y.ndim and x.shape[dim] == y.shape[dim] == 3 and x.dtype == y.dtype)
    factors = (z.roll(shift, dim) for z, shift in ((x, -1), (y, 1), (x, 1), (y, -1)))
    return apply(arithmetic.sum_of_products, *factors, -1).contiguous()
