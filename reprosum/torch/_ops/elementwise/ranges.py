"""Evenly spaced numbers, and the windows that are functions of them."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from reprosum._core.elementwise import arithmetic, functions, special
from reprosum.torch._ops.common import DOUBLE, apply, rounded
from reprosum.torch._ops.table import Function, Unsupported, always, is_inexact, recipe, require


def _makes_floats(*numbers: float, dtype: torch.dtype | None = None, **_: object) -> bool:
    return is_inexact(dtype) or (dtype is None and any(isinstance(x, float) for x in numbers))


@recipe("arange", when=_makes_floats)
def arange(
    *numbers: float,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
    **_: object,
) -> Tensor:
    start, end, step = (0, *numbers, 1) if len(numbers) == 1 else (*numbers, 1)[:3]
    require(step != 0 and math.isfinite(start + end) and (end - start) * step >= 0)
    steps = torch.arange(math.ceil((end - start) / step), device=device)
    return apply(
        arithmetic.add_multiple, start, steps, step, dtype=dtype or torch.get_default_dtype()
    )


@recipe("linspace", when=always)
def linspace(
    start: Any,
    end: Any,
    steps: int,
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
    **_: object,
) -> Tensor:
    require(steps >= 0 and not getattr(start, "ndim", 0) and not getattr(end, "ndim", 0))
    dtype, places = dtype or torch.get_default_dtype(), torch.arange(steps, device=device)
    if dtype.is_complex:
        raise Unsupported("for complex numbers")
    if dtype.is_floating_point:
        return apply(arithmetic.evenly_spaced, start, end, places, steps - 1, dtype=dtype)
    return apply(
        arithmetic.evenly_spaced, int(start), int(end), places, steps - 1, dtype=DOUBLE
    ).to(dtype)


@recipe("logspace", when=always)
def logspace(
    start: Any,
    end: Any,
    steps: int,
    base: float = 10.0,
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
    **_: object,
) -> Tensor:
    dtype = dtype or torch.get_default_dtype()
    if dtype.is_complex:
        raise Unsupported("for complex numbers")
    start, end = (start, end) if dtype.is_floating_point else (int(start), int(end))
    exponents = linspace(start, end, steps, dtype=DOUBLE, device=device)
    wanted = dtype if dtype.is_floating_point else DOUBLE
    return apply(functions.power, base, exponents, dtype=wanted).to(dtype)


def _window(name: str) -> Callable[[Function], Function]:
    """Enter the rule of a window, given its shape.

    A shape takes the points' places, the period's length, and its own parameters.
    """

    def enter(shape: Function) -> Function:
        @recipe(f"{name}_window", when=always)
        def compute(
            length: int,
            is_periodic: bool = True,
            *parameters: float,
            dtype: torch.dtype | None = None,
            layout: torch.layout | None = None,
            device: torch.device | None = None,
            **_: object,
        ) -> Tensor:
            dtype, places = dtype or torch.get_default_dtype(), torch.arange(length, device=device)
            require(dtype.is_floating_point and layout in (None, torch.strided))
            if length <= 1:
                return torch.ones_like(places, dtype=dtype)
            return rounded(shape(places.to(DOUBLE), length - 1 + is_periodic, *parameters), dtype)

        return shape

    return enter


def _cosine(places: Tensor, period: int) -> Tensor:
    return apply(functions.sine_of_turns, places, period, 1)


@_window("hamming")
def hamming(places: Tensor, period: int, alpha: float = 0.54, beta: float = 0.46) -> Tensor:
    return apply(arithmetic.add_multiple, alpha, _cosine(places, period), -beta)


@_window("hann")
def hann(places: Tensor, period: int) -> Tensor:
    sine = apply(functions.sine_of_turns, places, 2 * period, 0)
    return sine * sine


@_window("blackman")
def blackman(places: Tensor, period: int) -> Tensor:
    """Compute it from Hann's window, so that nothing cancels at the ends."""
    square = hann(places, period)
    return square * apply(arithmetic.add_multiple, 0.36, square, 0.64)


@_window("bartlett")
def bartlett(places: Tensor, period: int) -> Tensor:
    return apply(arithmetic.scaled_difference, period, (2 * places - period).abs(), 1, period)


@_window("kaiser")
def kaiser(places: Tensor, period: int, beta: float = 12.0) -> Tensor:
    squares = apply(
        arithmetic.scaled_difference, places * (period - places), 0, beta * beta, period**2
    )
    peak = apply(special.bessel_series, places.new_full((1,), beta * beta / 4))
    return apply(special.bessel_series, squares) / peak
