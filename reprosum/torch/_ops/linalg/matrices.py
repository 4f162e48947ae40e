"""The working form of every factorisation: a float64 batch, with one axis before the matrices."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from reprosum._libraries.torch.matmul import matmul
from reprosum.cpu import backend as cpu
from reprosum.torch._ops.common import DOUBLE, require_alike
from reprosum.torch._ops.table import Unsupported, require

# The columns of a panel. Bits depend on it.
PANEL = 64


def require_matrices(*given: Tensor, square: bool = True) -> None:
    """Check for dense real matrices of one dtype and device. `square` applies to the first."""
    if any(x.is_complex() for x in given):
        raise Unsupported("for complex numbers")
    if any(x.layout is not torch.strided for x in given):
        raise Unsupported("for sparse tensors")
    require_alike(*given)
    require(given[0].dtype in (torch.float32, DOUBLE) and all(x.ndim >= 2 for x in given))
    require(not square or given[0].shape[-1] == given[0].shape[-2])


def widened(x: Tensor, batch: Sequence[int] | None = None) -> Tensor:
    """Return a contiguous copy in the working form, perhaps broadcast first."""
    x = x if batch is None else x.expand(*batch, -1, -1)
    out = x.new_empty(x.shape, dtype=DOUBLE).copy_(x)
    return out.view(x.shape[:-2].numel(), *x.shape[-2:])


def by_columns(x: Tensor, batch: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Round a working batch, and lay it out as LAPACK does."""
    out = x.new_empty(x.mT.shape, dtype=dtype).copy_(x.mT)
    return out.view(*batch, *out.shape[1:]).mT


def identity(like: Tensor, rows: int, columns: int | None = None) -> Tensor:
    eye = torch.eye(rows, rows if columns is None else columns, dtype=DOUBLE, device=like.device)
    return eye.expand(len(like), -1, -1)


def product(a: Tensor, b: Tensor, base: Tensor | None = None) -> Tensor:
    return matmul(a, b, base, DOUBLE, 0)


def subtract_product(x: Tensor, a: Tensor, b: Tensor) -> None:
    if x.numel() and a.shape[-1]:
        x.copy_(product(-a, b, x) if a.numel() < b.numel() else product(a, -b, x))


def panels(size: int, backwards: bool = False) -> Iterator[slice]:
    for start in range(0, size, PANEL)[:: -1 if backwards else 1]:
        yield slice(start, min(start + PANEL, size))


def on_host(step: cpu.Kernel, *given: Any, changed: int = 1) -> int:
    """Run a narrow step on the CPU, whatever the device. It changes its first few operands."""
    held = [x.cpu().contiguous() if isinstance(x, Tensor) else x for x in given]
    count = cpu.run_on_matrices(step, *(x.numpy() if isinstance(x, Tensor) else x for x in held))
    for x, copy in zip(given[:changed], held, strict=False):
        if copy is not x:
            x.copy_(copy)
    return count
