"""Chooses between `host` and `device`, two packages with the same functions on real arrays."""

from typing import Any

import numpy as np

from reprosum._engine import host
from reprosum._engine.dtypes import AnyArray, DType


def backend_of(x: Any) -> Any:
    if isinstance(x, np.ndarray):
        return host
    from reprosum._engine import device  # loads numba-cuda

    return device


def from_parts(dtype: DType, real: AnyArray, imag: AnyArray | None) -> AnyArray:
    out = backend_of(real).zeros(real, real.shape, dtype)
    out.real = real
    if imag is not None:
        out.imag = imag
    return out
