"""What a plan, for either kind of device, needs to know of a call's arguments and results."""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from reprosum._core.elementwise.formula import Formula

_IMMUTABLE = int, float, str, torch.dtype, Formula, FunctionType, type(None)


def is_immutable(option: Any) -> bool:
    if isinstance(option, tuple):
        return all(map(is_immutable, option))
    return isinstance(option, _IMMUTABLE)


def extent(x: Tensor) -> int:
    return 1 + sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True))


def addresses_of(x: Tensor) -> range:
    return range(x.data_ptr(), x.data_ptr() + extent(x) * x.itemsize)


def is_dense(x: Tensor) -> bool:
    return 0 < x.numel() == extent(x)


def allocator_like(x: Tensor) -> Callable[[], Tensor]:
    """The allocator does not keep x alive."""
    form = tuple(x.shape), x.stride()
    return functools.partial(torch.empty_strided, *form, dtype=x.dtype, device=x.device)
