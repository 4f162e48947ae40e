"""The public functions that take Dask arrays lazily. Their rules for result dtypes are NumPy's."""

from typing import Any

import dask.array as da
import numpy as np

from reprosum import _dask
from reprosum._api import on_numpy
from reprosum._arrays import ndarrays
from reprosum._engine.dtypes import DType
from reprosum._engine.forms import Form

NO_AXES_MEANS_ALL, INTEGER_MEAN = on_numpy.NO_AXES_MEANS_ALL, on_numpy.INTEGER_MEAN
kind_of, named_dtype, promote = on_numpy.kind_of, on_numpy.named_dtype, on_numpy.promote
dtype_of, real_dtype, cast = on_numpy.dtype_of, on_numpy.real_dtype, on_numpy.cast
integer_sum_dtype, bincount_dtype = on_numpy.integer_sum_dtype, on_numpy.bincount_dtype
require_one_device, reduce = on_numpy.require_one_device, _dask.reduce


def operand(x: Any, name: str) -> Any:
    """An array in memory stays so, until it is cut to match the other operand's chunks."""
    if not ndarrays.is_dask(x):
        return ndarrays.operand(x, name)
    if not isinstance(x._meta, np.ndarray | np.generic) or isinstance(x._meta, np.ma.MaskedArray):
        raise TypeError(f"{name} has chunks of type {type(x._meta).__name__}, not NumPy arrays")
    ndarrays.require_supported(x.dtype, name)
    return x


def index(x: Any, name: str, beside: Any) -> Any:
    if not ndarrays.is_dask(x):
        return ndarrays.index(x, name)
    if x.dtype.kind not in "iu" and x.size != 0:
        raise TypeError(f"{name} must hold integers, but has dtype {x.dtype}")
    return operand(x, name)


def shaped(out: da.Array, shape: Any) -> da.Array:
    if shape is None or out.ndim == len(shape):
        return out
    kept = iter(out.shape)
    key, size = [], next(kept, None)
    for wanted in shape:  # reshape() needs every size to be known
        is_kept = size is not None and (size == 1) == (wanted == 1)
        key.append(slice(None) if is_kept else None)
        size = next(kept, None) if is_kept else size
    return out[tuple(key)]


def matmul(a: Any, b: Any, bias: None, dtype: DType, fold: int) -> da.Array:
    """Only dot comes here, with a row and a column."""
    return _dask.dot(a[0], b[:, 0], dtype, fold)


def scatter(input: None, src: Any, index: Any, dtype: DType, form: Form) -> da.Array:
    if form.size is None:
        raise ValueError("dim_size is None, but a lazy scatter cannot look at the index: give it")
    return _dask.scatter(src, index, dtype, form)


def bincount_operands(x: Any, weights: Any) -> tuple[Any, Any]:
    x = x if ndarrays.is_dask(x) else ndarrays.as_array(x, "x")
    x = index(x.astype(np.uint8) if x.dtype.kind == "b" else x, "x", None)
    return x, None if weights is None else operand(weights, "weights")


def count(x: da.Array, minlength: int) -> da.Array:
    return _dask.scatter(
        da.ones_like(x, np.int64), x, np.dtype(np.int64), Form("bincount", 0, minlength)
    )
