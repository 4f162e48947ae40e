"""The array operations that are not methods."""

from collections.abc import Sequence

import numpy as np

from reprosum._jobs.dtypes import Array, DType

broadcast_to = np.broadcast_to


def empty(like: Array, shape: Sequence[int], dtype: DType) -> Array:
    return np.empty(shape, dtype)


def zeros(like: Array, shape: Sequence[int], dtype: DType) -> Array:
    return np.zeros(shape, dtype)


def to_host(x: Array) -> Array:
    return x.copy()


def from_host(like: Array, x: Array) -> Array:
    """Return x itself, which is the caller's to give away."""
    return x


def memory_of(x: Array) -> Array:
    return x
