"""The array operations that are not methods."""

from typing import Any

import numpy as np

from reprosum._engine.dtypes import Array, DType

broadcast_to = np.broadcast_to


def empty(like: Array, shape: Any, dtype: DType) -> Array:
    return np.empty(shape, dtype)


def zeros(like: Array, shape: Any, dtype: DType) -> Array:
    return np.zeros(shape, dtype)


def memory_of(x: Array) -> Array:
    return x
