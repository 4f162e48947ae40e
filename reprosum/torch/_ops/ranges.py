"""Evenly spaced numbers."""

import math
from typing import Any

import torch
from torch import Tensor

from reprosum._core.elementwise import arithmetic as formulas
from reprosum.torch._ops.common import WIDE, apply
from reprosum.torch._ops.table import Unsupported, always, is_inexact, recipe, require


def _makes_floats(*numbers: Any, dtype: torch.dtype | None = None, **_: Any) -> bool:
    return is_inexact(dtype) or (dtype is None and any(isinstance(x, float) for x in numbers))


@recipe("arange", when=_makes_floats)
def arange(*numbers: Any, dtype: Any = None, device: Any = None, **_: Any) -> Tensor:
    start, end, step = (0, *numbers, 1) if len(numbers) == 1 else (*numbers, 1)[:3]
    require(step != 0 and math.isfinite(start + end) and (end - start) * step >= 0)
    steps = torch.arange(math.ceil((end - start) / step), device=device)
    return apply(
        formulas.add_multiple, start, steps, step, dtype=dtype or torch.get_default_dtype()
    )


@recipe("linspace", when=always)
def linspace(
    start: Any, end: Any, steps: int, *, dtype: Any = None, device: Any = None, **_: Any
) -> Tensor:
    require(steps >= 0 and not getattr(start, "ndim", 0) and not getattr(end, "ndim", 0))
    dtype, places = dtype or torch.get_default_dtype(), torch.arange(steps, device=device)
    if dtype.is_complex:
        raise Unsupported("for complex numbers")
    if dtype.is_floating_point:
        return apply(formulas.evenly_spaced, start, end, places, steps - 1, dtype=dtype)
    return apply(formulas.evenly_spaced, int(start), int(end), places, steps - 1, dtype=WIDE).to(
        dtype
    )
