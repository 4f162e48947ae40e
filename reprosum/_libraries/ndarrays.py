"""NumPy arrays, and whatever np.asarray takes."""

import functools
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

DType = np.dtype[Any]

SUPPORTED = "bool, integers, float16, bfloat16, float32, float64, complex64 and complex128"
_ITEM_SIZES = {"b": (1,), "i": (1, 2, 4, 8), "u": (1, 2, 4, 8), "f": (2, 4, 8), "c": (8, 16)}
_REFUSED = {
    "dask": "a Dask array, which this call cannot take lazily; compute it first",
    "scipy": "a sparse array, which only a plain sum and matmul take; call toarray() first",
    "cupy": "a wrapped CuPy array; pass the array itself",
}


@functools.lru_cache(maxsize=256)
def kind_of(dtype: DType) -> str | None:
    """Return "b", "i", "u", "f" or "c", or None for a dtype that is not supported."""
    if dtype.name == "bfloat16":
        return "f"
    is_builtin = dtype.type.__module__ == "numpy" and dtype.char not in "gG"
    return dtype.kind if is_builtin and dtype.itemsize in _ITEM_SIZES.get(dtype.kind, ()) else None


def is_cupy(x: Any) -> bool:
    return isinstance(x, getattr(sys.modules.get("cupy"), "ndarray", ()))


def is_dask(x: Any) -> bool:
    return isinstance(x, getattr(sys.modules.get("dask.array"), "Array", ()))


def as_array(x: Any, name: str) -> NDArray[Any]:
    """Return x as an ndarray of any dtype, without copying one."""
    if type(x) is np.ndarray:
        return x
    if isinstance(x, np.ma.MaskedArray):
        raise TypeError(f"{name} is a masked array; pass {name}.filled(0) or {name}.compressed()")
    if is_cupy(x):
        raise ValueError(f"{name} is on GPU {x.device.id}, but another operand is on the CPU")
    for holder in x, getattr(x, "data", None) if hasattr(x, "dims") else None:  # xarray wraps them
        refusal = _REFUSED.get(type(holder).__module__.partition(".")[0])
        if refusal:
            raise TypeError(f"{name} is {refusal}")
    try:
        return np.asarray(x)
    except ValueError as error:
        raise ValueError(f"{name} is not a rectangular array: {error}") from None


def require_supported(dtype: DType, name: str) -> None:
    if kind_of(dtype) is None:
        raise TypeError(f"{name} has dtype {dtype}, but only {SUPPORTED} are supported")


def operand(x: Any, name: str) -> NDArray[Any]:
    array = as_array(x, name)
    require_supported(array.dtype, name)
    return array


def index(x: Any, name: str) -> NDArray[Any]:
    array = as_array(x, name)
    if array.dtype.kind in "iu":
        return array
    if array.size == 0:
        return np.empty(array.shape, np.int64)
    if isinstance(x, list | tuple) and all(type(entry) is int for entry in x):
        raise IndexError(f"{name} holds {max(x, key=abs)}, which is out of range")
    raise TypeError(f"{name} must hold integers, but has dtype {array.dtype}")


def native(dtype: DType) -> DType:
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def named_dtype(dtype: Any) -> DType:
    """Return the dtype that a `dtype=` argument names."""
    try:
        named = np.dtype(dtype)
    except TypeError:
        raise TypeError(f"dtype is {dtype!r}, which is not a NumPy dtype") from None
    if kind_of(named) is None:
        raise TypeError(f"dtype is {named}, but only {SUPPORTED} are supported")
    return native(named)
