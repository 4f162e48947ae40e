"""The public functions' work on NumPy arrays, and NumPy's rules for result dtypes."""

import importlib
from typing import Any

import numpy as np

from reprosum._arrays import ndarrays
from reprosum._engine import forms, overlap, products, reductions, statistics
from reprosum._engine.dtypes import Array, DType, part_dtype
from reprosum._engine.forms import Form
from reprosum._engine.host import small

operand, kind_of, named_dtype = ndarrays.operand, ndarrays.kind_of, ndarrays.named_dtype

NAME = "numpy"
NO_AXES_MEANS_ALL = False
SCANS_KEEP_0D = False
DEFAULT_DDOF = 0
INTEGER_MEAN = np.dtype(np.float64)


def view_of(x: Array, name: str) -> Array:
    return x


def from_view(out: Array) -> Any:
    return shaped(out, None)


def device_of(x: Any) -> str:
    return "cpu"


def empty_on(device: str) -> Array:
    return np.empty(0)


def dtype_named(name: str) -> DType:
    if name == "bfloat16":
        importlib.import_module("ml_dtypes")  # which teaches NumPy the name
    return np.dtype(name)


def engine_dtype(dtype: DType) -> DType:
    return dtype


def dtype_of(x: Array) -> DType:
    return ndarrays.native(x.dtype)


def integer_sum_dtype(x: Array) -> DType:
    return np.dtype(np.uint if x.dtype.kind == "u" else np.int_)


def target(x: Any) -> Array:
    if not isinstance(x, np.ndarray):
        raise TypeError(f"input has type {type(x).__name__}; only an array can be updated in place")
    return operand(x, "input")


def index(x: Any, name: str, beside: Array) -> Array:
    return ndarrays.index(x, name)


def require_one_device(operands: dict[str, Array]) -> None:
    """All NumPy arrays are on the CPU."""


def real_dtype(dtype: DType) -> DType:
    return part_dtype(dtype) if dtype.kind == "c" else dtype


def cast(x: Array, dtype: DType) -> Array:
    return x.astype(dtype)


def shaped(out: Array, shape: Any) -> Any:
    """Give a result its shape, if it has another; one with no dimensions is a scalar."""
    if shape is not None:
        out = out.reshape(shape)
    return out if out.ndim else out[()]


def scatter(input: Array | None, src: Array, index: Array, dtype: DType, form: Form) -> Array:
    out = small.scatter_arrays(form, input, src, index, dtype)
    return forms.compute(form, input, src, index, dtype) if out is None else out


def update(input: Array, src: Array, index: Array, form: Form, src_name: str) -> None:
    overlap.require_updatable(input, index=index, **{src_name: src})
    out = small.scatter_arrays(form, input, src, index, dtype_of(input))
    if out is None:
        forms.update(form, input, src, index)
    else:
        input[...] = out


def bincount_operands(x: Any, weights: Any) -> tuple[Array, Array | None]:
    x = ndarrays.as_array(x, "x")
    x = ndarrays.index(x.astype(np.uint8) if x.dtype.kind == "b" else x, "x")
    return x, None if weights is None else operand(weights, "weights")


def bincount_dtype(weights: Array) -> DType:
    return np.dtype(np.float64)


count, reduce, matmul = forms.count, reductions.reduce, products.matmul
cumsum, moment, promote = statistics.cumsum, statistics.moment, np.promote_types
