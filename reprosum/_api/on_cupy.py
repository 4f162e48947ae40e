"""The public functions' work on CuPy arrays. Their rules for result dtypes are NumPy's."""

import importlib
from typing import Any

import numpy as np

from reprosum._api import on_numpy
from reprosum._arrays import cupy_arrays, ndarrays
from reprosum._engine import forms, overlap, products, reductions, statistics
from reprosum._engine.dtypes import DType
from reprosum._engine.forms import Form
from reprosum.cuda.arrays import DeviceArray

NAME = "cupy"
NO_AXES_MEANS_ALL, SCANS_KEEP_0D = on_numpy.NO_AXES_MEANS_ALL, on_numpy.SCANS_KEEP_0D
DEFAULT_DDOF, INTEGER_MEAN = on_numpy.DEFAULT_DDOF, on_numpy.INTEGER_MEAN
kind_of, named_dtype, promote = on_numpy.kind_of, on_numpy.named_dtype, on_numpy.promote
dtype_of, real_dtype = on_numpy.dtype_of, on_numpy.real_dtype
integer_sum_dtype, bincount_dtype = on_numpy.integer_sum_dtype, on_numpy.bincount_dtype
reduce, matmul, moment = reductions.reduce, products.matmul, statistics.moment
dtype_named = on_numpy.dtype_named
engine_dtype = on_numpy.engine_dtype
from_view = DeviceArray.export


def view_of(x: DeviceArray, name: str) -> DeviceArray:
    return x


def device_of(x: Any) -> str:
    return str(x.device.id)


def empty_on(device: str) -> Any:
    cupy = importlib.import_module("cupy")
    with cupy.cuda.Device(int(device)):
        return cupy.ndarray((0,), np.uint8)


def target(x: Any, name: str = "input") -> DeviceArray:
    if not ndarrays.is_cupy(x):
        error = ValueError if isinstance(x, np.ndarray) else TypeError
        raise error(f"{name} has type {type(x).__name__}, but another operand is on a GPU")
    ndarrays.require_supported(x.dtype, name)
    if not x.dtype.isnative:
        raise TypeError(f"{name} has dtype {x.dtype}, but a GPU has only its own byte order")
    return cupy_arrays.view_of(x)


def operand(x: Any, name: str) -> DeviceArray:
    return target(x, name).aligned()


def index(x: Any, name: str, beside: DeviceArray) -> DeviceArray:
    if not ndarrays.is_cupy(x):
        return DeviceArray.from_host(beside.gpu, ndarrays.index(x, name))
    if x.dtype.kind in "iu":
        return operand(x, name)
    if x.size == 0:
        return DeviceArray.empty(beside.gpu, x.shape, np.int64)
    raise TypeError(f"{name} must hold integers, but has dtype {x.dtype}")


def require_one_device(operands: dict[str, DeviceArray | None]) -> None:
    (first, gpu), *others = [(name, x.gpu.ordinal) for name, x in operands.items() if x is not None]
    for name, other in others:
        if other != gpu:
            raise ValueError(f"{first} is on GPU {gpu}, but {name} is on GPU {other}")


def cast(x: Any, dtype: DType) -> Any:
    return x.gpu.convert(x, dtype)


def shaped(out: DeviceArray, shape: Any) -> Any:
    return (out if shape is None else out.reshape(shape)).export()


def cumsum(x: DeviceArray, axis: int, dtype: DType) -> Any:
    return statistics.cumsum(x, axis, dtype).export()


def scatter(
    input: DeviceArray | None, src: DeviceArray, index: DeviceArray, dtype: DType, form: Form
) -> Any:
    require_one_device({"input": input, "src": src, "index": index})
    return forms.compute(form, input, src, index, dtype).export()


def update(
    input: DeviceArray, src: DeviceArray, index: DeviceArray, form: Form, src_name: str
) -> None:
    require_one_device({"input": input, src_name: src, "index": index})
    overlap.require_updatable(input, index=index, **{src_name: src})
    aligned = input.aligned()
    forms.update(form, aligned, src, index)
    if aligned is not input:
        input.assign(aligned)


def bincount_operands(x: Any, weights: Any) -> tuple[DeviceArray, DeviceArray | None]:
    beside = operand(x, "x") if ndarrays.is_cupy(x) else operand(weights, "weights")
    if ndarrays.is_cupy(weights):
        weights = operand(weights, "weights")
    elif weights is not None:
        weights = DeviceArray.from_host(beside.gpu, ndarrays.operand(weights, "weights"))
    is_bool = ndarrays.is_cupy(x) and x.dtype.kind == "b"
    return beside if is_bool else index(x, "x", beside), weights


def count(x: DeviceArray, minlength: int) -> Any:
    return forms.count(x, minlength).export()
