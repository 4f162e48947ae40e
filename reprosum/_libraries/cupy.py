"""CuPy arrays. An operand is a view of one's memory."""

import importlib
import math
import sys
from typing import Any

import numpy as np

from reprosum._engine import overlap, scatters
from reprosum._jobs.dtypes import DType
from reprosum._jobs.scatter import Scatter
from reprosum._libraries import ndarrays
from reprosum._libraries.protocol import Library
from reprosum.cuda.backend import DeviceArray, Gpu

_FACTORS = [(np.ones(1, dtype), np.zeros(1, dtype)) for dtype in (np.float64, np.int32)]
# CUDA_R_8I and CUDA_R_32I; CUBLAS_COMPUTE_32I and CUBLAS_GEMM_DEFAULT.
_INT8, _INT32, _IN_INT32 = 3, 10, (72, -1)


CupyArray = Any  # CuPy is imported only once one of its arrays is met


class CupyGpu(Gpu):
    def __init__(self, device: Any) -> None:
        self.cupy, self.device = sys.modules["cupy"], device
        with device:
            self.stream_owner = self.cupy.cuda.get_current_stream()  # CuPy destroys unused ones
        super().__init__(device.id, self.stream_owner.ptr)

    def reserve(self, shape: tuple[int, ...], dtype: DType) -> tuple[Any, int]:
        with self.device:
            pointer = self.cupy.cuda.alloc(math.prod(shape) * dtype.itemsize)
        return pointer, pointer.ptr

    def export(self, x: DeviceArray) -> CupyArray:
        pointer = x.owner + (x.address - x.owner.ptr) if x.size else None
        with self.device:
            return self.cupy.ndarray(x.shape, x.dtype, pointer)

    def multiply(self, left: DeviceArray, right: DeviceArray, out: DeviceArray) -> None:
        """Call cuBLAS directly, since cupy.matmul would copy the transposed side.

        To cuBLAS, out.mT = right @ left.mT.
        """
        (items, rows, columns), length = out.shape, left.shape[2]
        blas, is_integer = self.cupy.cuda.cublas, left.dtype.kind == "i"
        one, zero = (x.ctypes.data for x in _FACTORS[is_integer])
        short, long, rest = ([_INT8], [_INT32], _IN_INT32) if is_integer else ([], [], ())
        with self.device:
            (blas.gemmStridedBatchedEx if is_integer else blas.dgemmStridedBatched)(
                self.device.cublas_handle,
                *(blas.CUBLAS_OP_T, blas.CUBLAS_OP_N, columns, rows, length, one),
                *(right.address, *short, length, columns * length),
                *(left.address, *short, length, rows * length),
                *(zero, out.address, *long, columns, rows * columns, items, *rest),
            )

    def convert(self, x: DeviceArray, dtype: DType) -> DeviceArray:
        with self.device:
            return view_of(x.copy().export().astype(dtype))


def view_of(x: CupyArray) -> DeviceArray:
    return DeviceArray(CupyGpu(x.device), x, x.data.ptr, x.dtype, x.shape, x.strides)


class CuPy(Library):
    name = "cupy"

    def target(self, x: Any, name: str = "input") -> DeviceArray:
        if not ndarrays.is_cupy(x):
            error = ValueError if isinstance(x, np.ndarray) else TypeError
            raise error(f"{name} has type {type(x).__name__}, but another operand is on a GPU")
        ndarrays.require_supported(x.dtype, name)
        if not x.dtype.isnative:
            raise TypeError(f"{name} has dtype {x.dtype}, but a GPU has only its own byte order")
        return view_of(x)

    def operand(self, x: Any, name: str) -> DeviceArray:
        return self.target(x, name).aligned()

    def index(self, x: Any, name: str, beside: DeviceArray) -> DeviceArray:
        if not ndarrays.is_cupy(x):
            return DeviceArray.from_host(beside.gpu, ndarrays.index(x, name))
        if x.dtype.kind in "iu":
            return self.operand(x, name)
        if x.size == 0:
            return DeviceArray.empty(beside.gpu, x.shape, np.int64)
        raise TypeError(f"{name} must hold integers, but has dtype {x.dtype}")

    def cast(self, x: Any, dtype: DType) -> Any:
        return x.gpu.convert(x, dtype)

    def from_view(self, out: DeviceArray) -> CupyArray:
        return out.export()

    def device_of(self, x: CupyArray) -> str:
        return str(x.device.id)

    def empty_on(self, device: str) -> CupyArray:
        cupy = importlib.import_module("cupy")
        with cupy.cuda.Device(int(device)):
            return cupy.ndarray((0,), np.uint8)

    def bincount_operands(self, x: Any, weights: Any) -> tuple[Any, Any]:
        beside = self.operand(x, "x") if ndarrays.is_cupy(x) else self.operand(weights, "weights")
        if ndarrays.is_cupy(weights):
            weights = self.operand(weights, "weights")
        elif weights is not None:
            weights = DeviceArray.from_host(beside.gpu, ndarrays.operand(weights, "weights"))
        is_bool = ndarrays.is_cupy(x) and x.dtype.kind == "b"
        return beside if is_bool else self.index(x, "x", beside), weights

    def require_one_device(self, operands: dict[str, Any]) -> None:
        (first, gpu), *others = [(k, x.gpu.ordinal) for k, x in operands.items() if x is not None]
        for name, other in others:
            if other != gpu:
                raise ValueError(f"{first} is on GPU {gpu}, but {name} is on GPU {other}")

    def scatter(
        self,
        job: Scatter,
        input: DeviceArray | None,
        src: DeviceArray,
        index: DeviceArray,
        dtype: DType,
    ) -> CupyArray:
        self.require_one_device({"input": input, "src": src, "index": index})
        return super().scatter(job, input, src, index, dtype)

    def update(
        self, job: Scatter, input: DeviceArray, src: DeviceArray, index: DeviceArray
    ) -> None:
        self.require_one_device({"input": input, job.source_name: src, "index": index})
        overlap.require_updatable(input, index=index, **{job.source_name: src})
        aligned = input.aligned()
        scatters.update(job, aligned, src, index)
        if aligned is not input:
            input.assign(aligned)


LIBRARY = CuPy()
