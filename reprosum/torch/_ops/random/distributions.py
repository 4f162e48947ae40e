"""The draws behind torch.distributions, and their derivatives."""

from typing import Any

import torch
from torch import Tensor

from reprosum._core.elementwise import arithmetic, draws, functions, gamma, philox
from reprosum._core.elementwise.formula import Formula
from reprosum.torch._ops.common import DOUBLE, apply, require_alike, rounded
from reprosum.torch._ops.keys import Stream
from reprosum.torch._ops.table import always, call, recipe, require


def _draw(formula: Formula, generator: torch.Generator | None, *parameters: Tensor) -> Tensor:
    require_alike(*parameters)
    first, shape = parameters[0], torch.broadcast_shapes(*(x.shape for x in parameters))
    return (
        Stream(shape, first.device, generator).draw(formula, first.dtype, *parameters).contiguous()
    )


def _logarithms(shapes: Tensor, generator: torch.Generator | None, has_rows: bool = True) -> Tensor:
    require(shapes.is_floating_point())
    stream = Stream(shapes.shape, shapes.device, generator, has_rows)
    return stream.draw(draws.log_gamma_draw, DOUBLE, shapes).contiguous()


@recipe("_standard_gamma", when=always)
def standard_gamma(shapes: Tensor, generator: torch.Generator | None = None) -> Tensor:
    out = apply(functions.exp, _logarithms(shapes, generator), dtype=shapes.dtype)
    return out.clamp_(min=torch.finfo(out.dtype).tiny)


@recipe("_sample_dirichlet", when=always)
def dirichlet(shapes: Tensor, generator: torch.Generator | None = None) -> Tensor:
    shares = call("_softmax", _logarithms(shapes, generator, shapes.ndim > 1), -1, False)
    limits = torch.finfo(shapes.dtype)
    return rounded(shares, shapes.dtype).clamp_(limits.tiny, 1 - limits.eps / 2)


@recipe("_standard_gamma_grad")
def gamma_slope(shapes: Tensor, x: Tensor) -> Tensor:
    return apply(gamma.gamma_slope, shapes, x)


@recipe("_dirichlet_grad")
def dirichlet_slope(x: Tensor, shapes: Tensor, totals: Tensor) -> Tensor:
    return apply(gamma.dirichlet_slope, x, shapes, totals)


@recipe("poisson", when=always)
def poisson(rates: Tensor, generator: torch.Generator | None = None) -> Tensor:
    require((rates >= 0).all())
    return _draw(draws.poisson, generator, rates)


@recipe("binomial", when=always)
def binomial(trials: Tensor, p: Tensor, generator: torch.Generator | None = None) -> Tensor:
    return _draw(draws.binomial, generator, trials, p)


@recipe("geometric", when=always)
def geometric(x: Tensor, p: float, *, generator: torch.Generator | None = None) -> Tensor:
    require(0 < p < 1)
    rate = -apply(functions.log1p, x.new_full((), -p, dtype=DOUBLE))
    waits = Stream(x.shape, x.device, generator).draw(philox.exponential, DOUBLE, rate).ceil_()
    return torch.empty_like(x).copy_(rounded(waits, x.dtype) if x.is_floating_point() else waits)


@recipe("cauchy", when=always)
def cauchy(
    x: Tensor, median: float = 0, scale: float = 1, *, generator: torch.Generator | None = None
) -> Tensor:
    require(scale > 0)
    # The cotangent of an angle strictly between 0 and pi.
    turns = (
        Stream(x.shape, x.device, generator).draw(philox.uniform, DOUBLE, 0, 1).clamp_(min=2**-54)
    )
    cosine, sine = (apply(functions.sine_of_turns, turns, 2, shift) for shift in (1, 0))
    out = apply(arithmetic.add_quotient, median, cosine, sine, scale, dtype=x.dtype)
    return torch.empty_like(x).copy_(out)


@recipe("rrelu_with_noise", when=always)
def random_relu(
    x: Tensor,
    noise: Tensor,
    low: float = 1 / 8,
    high: float = 1 / 3,
    is_training: bool = False,
    generator: torch.Generator | None = None,
) -> Any:
    if not is_training:
        return call("leaky_relu", x, (low + high) / 2)
    require(noise.shape == x.shape)
    slopes = Stream(x.shape, x.device, generator).draw(philox.uniform, x.dtype, low, high)
    return x * noise.copy_(slopes.masked_fill_(~(x <= 0), 1))


@recipe("rrelu_with_noise_backward")
def random_relu_backward(
    grad: Tensor,
    x: Tensor,
    noise: Tensor,
    low: float,
    high: float,
    is_training: bool,
    is_result: bool,
) -> Any:
    if is_training:
        return grad * noise
    return call("leaky_relu_backward", grad, x, (low + high) / 2, is_result)
