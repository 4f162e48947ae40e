"""Finds the back end that holds an array."""

import functools
from typing import Any

import numpy as np

from reprosum._jobs.backend import Backend
from reprosum._jobs.dtypes import AnyArray, Array, DType
from reprosum.cpu import backend as cpu

_CPU: Backend[Array] = cpu


@functools.cache
def _cuda() -> Backend[Any]:
    from reprosum.cuda import backend as cuda  # loads numba-cuda

    checked: Backend[cuda.DeviceArray] = cuda
    return checked


def backend_of(x: AnyArray) -> Backend[Any]:
    return _CPU if isinstance(x, np.ndarray) else _cuda()


def from_parts(dtype: DType, real: AnyArray, imag: AnyArray | None) -> AnyArray:
    """Return a complex array of these parts. An imag of None stands for zeros."""
    out = backend_of(real).zeros(real, real.shape, dtype)
    out.real = real
    if imag is not None:
        out.imag = imag
    return out


def constant_beside(like: AnyArray, x: Array) -> AnyArray:
    """Put a small array on another's GPU, in a way that a CUDA graph can hold."""
    from reprosum.cuda import backend as cuda

    return cuda.constant(like, x)
