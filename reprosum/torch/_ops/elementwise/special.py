"""The gamma function's family, and the less common elementary functions."""

import math
from typing import Any

import torch
from torch import Tensor

from reprosum._core.elementwise import gamma, special
from reprosum._core.elementwise.coefficients import LOG_PI
from reprosum.torch._ops.common import DOUBLE, apply, floating, rounded, total
from reprosum.torch._ops.elementwise.functions import binary, unary
from reprosum.torch._ops.table import always, recipe, require

_MOST_FACTORIAL = 170

for _name, _formula in {
    "sinc": special.sinc,
    "asinh": special.asinh,
    "acosh": special.acosh,
    "special_entr": special.entropy,
    "lgamma": gamma.lgamma,
    "digamma": gamma.digamma,
}.items():
    recipe(_name, when=always)(unary(_formula))
recipe("hypot")(binary(special.hypot))
recipe("logaddexp2")(binary(special.logaddexp2))
recipe("special_xlog1py", when=always)(binary(special.xlog1py))


@recipe("ldexp", when=always)
def ldexp(x: Tensor, exponents: Tensor) -> Tensor:
    dtype = floating(x, exponents)
    if not x.is_complex():
        return apply(special.ldexp, x, exponents, dtype=dtype)
    parts = (apply(special.ldexp, y, exponents, dtype=dtype.to_real()) for y in (x.real, x.imag))
    return torch.complex(*parts)


def _zeta(s: Tensor, q: Tensor, factor: float, dtype: torch.dtype) -> Tensor:
    """Return factor times Hurwitz's zeta function.

    For a negative q, the terms below zero are the difference of two more such sums.
    """
    out = apply(gamma.zeta, s, q, factor, dtype=dtype)
    if (q < 0).any():
        q64 = q.to(DOUBLE)
        above, below, beyond = (
            apply(gamma.zeta, s, start, factor, dtype=DOUBLE)
            for start in (q64 - q64.floor(), q64.ceil() - q64, 1 - q64)
        )
        whole = above + (1 - s % 2 * 2) * (below - beyond)
        out = torch.where(q < 0, rounded(whole, dtype).masked_fill(s != s.floor(), math.nan), out)
    out = out.masked_fill_((q <= 0) & (q == q.floor()), math.inf * factor)
    return out.masked_fill_(s < 1, math.nan).masked_fill_(s == 1, math.inf)


@recipe("special_zeta", when=always)
def zeta(s: Any, q: Any) -> Tensor:
    device = (s if isinstance(s, Tensor) else q).device
    given = (
        x if isinstance(x, Tensor) else torch.tensor(x, dtype=DOUBLE, device=device) for x in (s, q)
    )
    return _zeta(next(given), next(given), 1, floating(s, q))


@recipe("polygamma", when=always)
def polygamma(order: int, x: Tensor) -> Tensor:
    require(order >= 0)
    if order == 0:
        return apply(gamma.digamma, x, dtype=floating(x))
    size = float(math.factorial(order)) if order <= _MOST_FACTORIAL else math.inf
    s = torch.full((), order + 1, dtype=DOUBLE, device=x.device)
    return _zeta(s, x, size if order % 2 else -size, floating(x))


@recipe("polygamma_")
def polygamma_in_place(x: Tensor, order: int) -> Tensor:
    return x.copy_(polygamma(order, x))


@recipe("mvlgamma", when=always)
def multivariate_lgamma(x: Tensor, order: int) -> Tensor:
    require(order >= 1 and x.dtype != torch.bool)
    halves = torch.arange(order, device=x.device).to(DOUBLE) * 0.5
    terms = apply(gamma.lgamma, rounded(x, DOUBLE)[..., None] - halves)
    constant = terms.new_full((*x.shape, 1), order * (order - 1) * LOG_PI[0] / 4)
    return total(torch.cat([terms, constant], -1), [x.ndim], floating(x))[..., 0]
