"""The array operations that are not methods."""

from types import SimpleNamespace
from typing import Any

import numpy as np

from reprosum._engine.dtypes import Array, DType
from reprosum.cuda.arrays import DeviceArray

broadcast_to, to_host = DeviceArray.broadcast_to, DeviceArray.to_host


def empty(like: DeviceArray, shape: Any, dtype: DType | type) -> DeviceArray:
    return DeviceArray.empty(like.gpu, shape, dtype)


def zeros(like: DeviceArray, shape: Any, dtype: DType | type) -> DeviceArray:
    return DeviceArray.zeros(like.gpu, shape, dtype)


def from_host(like: DeviceArray, x: Array) -> DeviceArray:
    return DeviceArray.from_host(like.gpu, x)


class _Unreadable(np.ndarray):
    """A debugger that printed the elements would crash the process."""

    def __repr__(self) -> str:
        return f"<device memory of shape {self.shape}>"

    __str__ = __repr__


def memory_of(x: DeviceArray) -> Array:
    """Return a NumPy array at the same addresses, only to ask whether it overlaps."""
    interface = {
        "data": (x.address or 1, False),
        "shape": x.shape,
        "strides": x.strides,
        "typestr": f"V{x.itemsize}",
        "version": 3,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface)).view(_Unreadable)
