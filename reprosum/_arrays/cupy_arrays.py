"""CuPy arrays. Whoever has one has imported CuPy."""

import sys
from typing import Any

from reprosum.cuda.arrays import DeviceArray
from reprosum.cuda.gpu import Gpu


class CupyGpu(Gpu):
    def __init__(self, device: Any) -> None:
        self.cupy, self.device = sys.modules["cupy"], device
        with device:
            super().__init__(device.id, self.cupy.cuda.get_current_stream().ptr)

    def allocate(self, size: int) -> tuple[Any, int]:
        with self.device:
            pointer = self.cupy.cuda.alloc(size)
        return pointer, pointer.ptr

    def export(self, x: DeviceArray) -> Any:
        pointer = x.owner + (x.address - x.owner.ptr) if x.size else None
        with self.device:
            return self.cupy.ndarray(x.shape, x.dtype, pointer)

    def multiply(self, left: Any, right: Any, out: Any) -> None:
        with self.device:
            self.cupy.matmul(left, right.transpose(0, 2, 1), out=out)

    def convert(self, x: DeviceArray, dtype: Any) -> DeviceArray:
        with self.device:
            return view_of(x.copy().export().astype(dtype))


def view_of(x: Any) -> DeviceArray:
    return DeviceArray(CupyGpu(x.device), x, x.data.ptr, x.dtype, x.shape, x.strides)
