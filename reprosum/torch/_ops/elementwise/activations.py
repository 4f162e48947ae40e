"""Activations and their backward passes."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from reprosum._core.elementwise import activations as formulas
from reprosum._core.elementwise import arithmetic
from reprosum._core.elementwise.formula import Formula
from reprosum.torch._ops.common import DOUBLE, HALVES, apply, floating
from reprosum.torch._ops.table import always, ordered, recipe, require

_RULES: dict[str, Callable[..., object]] = {
    "sigmoid_backward": lambda grad, out: apply(formulas.sigmoid_slope, grad, out),
    "tanh_backward": lambda grad, out: apply(formulas.tanh_slope, grad, out),
    "silu": lambda x: apply(formulas.sigmoid, x, x),
    "silu_backward": lambda grad, x: apply(formulas.silu_slope, grad, x),
    "mish": lambda x: apply(formulas.mish, x),
    "mish_backward": lambda grad, x: apply(formulas.mish_slope, grad, x),
    "elu": lambda x, alpha=1, scale=1, rate=1: apply(formulas.elu, x, alpha, scale, rate),
    "celu": lambda x, alpha=1: apply(formulas.elu, x, alpha, 1, 1 / alpha),
    "softplus": lambda x, beta=1, threshold=20: apply(formulas.softplus, x, beta, threshold),
    "softplus_backward": lambda *operands: apply(formulas.softplus_slope, *operands),
    "log_sigmoid_forward": lambda x: (
        apply(formulas.softplus, x, -1, math.inf).contiguous(),
        x.new_empty(0),
    ),
    "log_sigmoid_backward": lambda grad, x, _: apply(
        formulas.softplus_slope, grad, x, -1, math.inf
    ),
    "leaky_relu": lambda x, slope=0.01: apply(formulas.leaky, x, x, slope),
    "hardsigmoid": lambda x: apply(formulas.hard_sigmoid, x, 1),
    "hardsigmoid_backward": lambda grad, x: apply(formulas.hard_slope, grad, x, 0),
    "hardswish": lambda x: apply(formulas.hard_sigmoid, x, x),
    "hardswish_backward": lambda grad, x: apply(formulas.hard_slope, grad, x, 1),
}
for _name, _rule in _RULES.items():
    recipe(_name)(_rule)


def _floor_in(dtype: torch.dtype, limit: float) -> float:
    """Return the greatest number of this dtype that is not above the limit as a float32."""
    single = torch.tensor(limit, dtype=torch.float32, device="cpu")
    near = single.to(dtype)
    return float(near.nextafter(near.new_full((), -math.inf)) if near.float() > single else near)


def _is_half_on_gpu(x: Tensor, *_: object) -> bool:
    return x.is_cuda and x.dtype in HALVES


@ordered("threshold", when=_is_half_on_gpu)
def threshold(x: Tensor, limit: float, value: float) -> Tensor:
    """The CPU compares in float32, but CUDA rounds the limit to the nearest of x's dtype."""
    return torch.threshold(x, limit and _floor_in(x.dtype, limit), value)


@ordered("threshold_backward", when=_is_half_on_gpu)
def threshold_backward(grad: Tensor, x: Tensor, limit: float) -> Any:
    return torch.ops.aten.threshold_backward(grad, x, limit and _floor_in(x.dtype, limit))


@recipe("sigmoid", when=always)
def sigmoid(x: Tensor) -> Tensor:
    return apply(formulas.sigmoid, x, 1, dtype=floating(x))


def _gelu_formulas(x: Tensor, approximate: str) -> tuple[Formula, Formula]:
    require(approximate in ("none", "tanh"))
    if approximate == "tanh":
        return formulas.tanh_gelu, formulas.tanh_gelu_slope
    if x.dtype == DOUBLE:
        return formulas.gelu, formulas.gelu_slope
    return formulas.narrow_gelu, formulas.narrow_gelu_slope


@recipe("gelu")
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    return apply(_gelu_formulas(x, approximate)[0], x)


@recipe("gelu_backward")
def gelu_backward(grad: Tensor, x: Tensor, *, approximate: str = "none") -> Tensor:
    return apply(_gelu_formulas(x, approximate)[1], grad, x)


@recipe("elu_backward")
def elu_backward(
    grad: Tensor, alpha: float, scale: float, rate: float, is_out: bool, x: Tensor
) -> Tensor:
    require(alpha >= 0 or not is_out)
    return apply(formulas.elu_slope, grad, x, alpha, scale, rate, is_out)


@recipe("leaky_relu_backward")
def leaky_relu_backward(grad: Tensor, x: Tensor, slope: float, is_out: bool) -> Tensor:
    require(slope >= 0 or not is_out)
    return apply(formulas.leaky, grad, x, slope)


@recipe("softshrink")
def softshrink(x: Tensor, width: float = 0.5) -> Tensor:
    require(0 <= width <= torch.finfo(x.dtype).max)
    return apply(arithmetic.add_multiple, x, x.sign(), -width).masked_fill(x.abs() <= width, 0)


@recipe("glu")
def glu(x: Tensor, dim: int = -1) -> Tensor:
    value, gate = x.unflatten(dim, (2, x.shape[dim] // 2)).unbind(dim % x.ndim)
    return apply(formulas.sigmoid, gate, value)


@recipe("glu_backward")
def glu_backward(grad: Tensor, x: Tensor, dim: int) -> Tensor:
    value, gate = x.unflatten(dim, (2, x.shape[dim] // 2)).unbind(dim % x.ndim)
    opened = apply(formulas.sigmoid, gate, 1, dtype=DOUBLE)
    to_gate = apply(formulas.sigmoid_slope, grad.double() * value, opened, dtype=x.dtype)
    return torch.cat([apply(arithmetic.times, grad, opened, 1), to_gate], dim)
