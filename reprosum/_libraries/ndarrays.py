"""NumPy arrays, and whatever np.asarray takes."""

import functools
import numbers
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from reprosum._jobs.dtypes import Array, DType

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


def is_cupy(x: object) -> bool:
    return isinstance(x, getattr(sys.modules.get("cupy"), "ndarray", ()))


def is_dask(x: object) -> bool:
    return isinstance(x, getattr(sys.modules.get("dask.array"), "Array", ()))


def require_no_mask(x: object, name: str) -> None:
    """Refuse a masked array, inside a list too: np.asarray would drop the mask."""
    if isinstance(x, np.ma.MaskedArray):
        raise TypeError(f"{name} is a masked array; pass {name}.filled(0) or {name}.compressed()")
    if isinstance(x, list | tuple) and not set(map(type, x)) <= {int, float}:
        for at, each in enumerate(x):
            if isinstance(each, list | tuple | np.ma.MaskedArray):
                require_no_mask(each, f"{name}[{at}]")


def _require_no_rounding(x: Any, array: Array, name: str) -> None:
    """Refuse x if making it this array rounded an integer.

    Integers beside floats, in a list or a table, come out as float64.
    """
    if array.real.itemsize != 8 or not (is_large := np.abs(array.real) >= 2.0**53).any():
        return
    originals = x.astype(object) if hasattr(x, "isna") else x  # or pandas goes through float64
    for original in np.asarray(originals, object)[is_large]:
        if isinstance(original, numbers.Integral) and int(original) != float(original):
            raise ValueError(
                f"{name} holds {original} among values that need floats, and a float64 cannot hold "
                "it. Give the integers in an array of their own, or convert them first"
            )


def as_array(x: Any, name: str) -> Array:
    """Return x as an ndarray of any dtype, without copying one."""
    if type(x) is np.ndarray:
        return x
    require_no_mask(x, name)
    if is_cupy(x):
        raise ValueError(f"{name} is on GPU {x.device.id}, but another operand is on the CPU")
    for holder in x, getattr(x, "data", None) if hasattr(x, "dims") else None:  # xarray wraps them
        refusal = _REFUSED.get(type(holder).__module__.partition(".")[0])
        if refusal:
            raise TypeError(f"{name} is {refusal}")
    try:
        array = np.asarray(x)
    except ValueError as error:
        raise ValueError(f"{name} is not a rectangular array: {error}") from None
    if array.dtype.kind in "fc" and not isinstance(getattr(x, "dtype", None), np.dtype):
        _require_no_rounding(x, array, name)
    return array


def without_missing(x: Any) -> tuple[Array, NDArray[np.bool_]] | None:
    """For pandas' integers that have gaps, return them with zeros there, and which are present.

    np.asarray would round them to float64, to have a NaN.
    """
    dtype = getattr(getattr(x, "dtype", None), "numpy_dtype", None)
    if dtype is None or dtype.kind not in "iu" or not x.isna().any():
        return None
    return x.to_numpy(dtype, na_value=0), ~np.asarray(x.isna())


def require_supported(dtype: DType, name: str) -> None:
    if kind_of(dtype) is None:
        raise TypeError(f"{name} has dtype {dtype}, but only {SUPPORTED} are supported")


def operand(x: object, name: str) -> Array:
    array = as_array(x, name)
    require_supported(array.dtype, name)
    return array


def index(x: object, name: str) -> Array:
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
