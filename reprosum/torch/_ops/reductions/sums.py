"""Sums along axes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from reprosum._api import functions as rs
from reprosum.torch._ops.common import Dims, converted
from reprosum.torch._ops.table import Unsupported, exact, is_inexact, require


def gives_floats(x: Tensor, *_: object, dtype: torch.dtype | None = None, **__: object) -> bool:
    return is_inexact(dtype or x.dtype)


def _terms(x: Tensor, dtype: torch.dtype | None) -> Tensor:
    """Convert dense terms to dtype before they are added, as torch does."""
    if x.layout is not torch.strided:
        raise Unsupported("for sparse tensors")
    return converted(x, dtype)


def _reduction(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def compute(
        x: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
    ) -> Tensor:
        return function(_terms(x, dtype), dim, keepdim=keepdim)

    return compute


for _function in rs.sum, rs.nansum, rs.mean:
    exact(_function.__name__, when=gives_floats)(_reduction(_function))


@exact("cumsum", when=gives_floats)
def cumsum(x: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Any:
    return rs.cumsum(_terms(x, dtype), dim)


@exact("trace")
def trace(x: Tensor) -> Any:
    require(x.ndim == 2)
    return rs.sum(x.diagonal())
