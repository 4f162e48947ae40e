"""The array operations that are not methods, and tiling."""

import itertools
from collections.abc import Iterator, Sequence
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


def tiles(shape: Sequence[int], sizes: Sequence[int]) -> Iterator[tuple[slice, ...]]:
    return itertools.product(
        *(
            [slice(at, min(at + size, whole)) for at in range(0, whole, size)]
            for whole, size in zip(shape, sizes, strict=True)
        )
    )


def halved(size: int) -> int:
    return -(-size // 2)


def power_of_two_within(number: int, most: int) -> int:
    """Return the greatest power of two that is at most both, or 1."""
    return 1 << max(min(number, most).bit_length() - 1, 0)
