"""Dask arrays of NumPy chunks, for the functions that can stay lazy."""

from collections.abc import Sequence
from typing import Any

import dask.array as da
import numpy as np

from reprosum._jobs.dtypes import DType
from reprosum._jobs.kinds import Call, Reduce
from reprosum._jobs.scatter import Scatter
from reprosum._libraries import dask_graphs, dask_moments, ndarrays
from reprosum._libraries.dask_graphs import MaybeLazy
from reprosum._libraries.numpy import NumPy
from reprosum._libraries.protocol import Axes


class Dask(NumPy):
    def operand(self, x: Any, name: str) -> Any:
        """Check an array. One in memory stays so, until it is chunked to match the other."""
        if not ndarrays.is_dask(x):
            return ndarrays.operand(x, name)
        chunk = x._meta
        if not isinstance(chunk, np.ndarray | np.generic) or isinstance(chunk, np.ma.MaskedArray):
            raise TypeError(f"{name} has chunks of type {type(chunk).__name__}, not NumPy arrays")
        ndarrays.require_supported(x.dtype, name)
        return x

    def index(self, x: Any, name: str, beside: Any) -> Any:
        if not ndarrays.is_dask(x):
            return ndarrays.index(x, name)
        if x.dtype.kind not in "iu" and x.size != 0:
            raise TypeError(f"{name} must hold integers, but has dtype {x.dtype}")
        return self.operand(x, name)

    def shaped(self, out: da.Array, shape: Sequence[int] | None) -> da.Array:
        if shape is None or out.ndim == len(shape):
            return out
        if out.ndim > len(shape):  # a product with a vector
            return out.reshape(shape)
        kept = iter(out.shape)
        key, size = [], next(kept, None)
        for wanted in shape:  # reshape() needs every size to be known
            is_kept = size is not None and (size == 1) == (wanted == 1)
            key.append(slice(None) if is_kept else None)
            size = next(kept, None) if is_kept else size
        return out[tuple(key)]

    def reduce(self, x: da.Array, axes: Axes, dtype: DType, kind: Reduce, fold: int) -> da.Array:
        return dask_graphs.reduce(x, axes, dtype, kind, fold)

    def moment(self, x: da.Array, axes: Axes, dtype: DType, kind: Reduce, ddof: float) -> da.Array:
        return dask_moments.moment(x, axes, dtype, kind, ddof)

    def matmul(self, a: MaybeLazy, b: MaybeLazy, bias: object, dtype: DType, fold: int) -> da.Array:
        if a.ndim == b.ndim == 2 and a.shape[0] == b.shape[1] == 1:
            return dask_graphs.dot(a[0], b[:, 0], dtype, fold)
        return dask_graphs.product(a, b, dtype)

    def scatter(
        self, job: Scatter, input: object, src: MaybeLazy, index: MaybeLazy, dtype: DType
    ) -> da.Array:
        if job.size is None:
            raise ValueError(
                "dim_size is None, but a lazy scatter cannot look at the index: give it"
            )
        return dask_graphs.scatter(job, src, index, dtype)

    def count(self, x: da.Array, minlength: int) -> da.Array:
        job = Scatter(Call.BINCOUNT, 0, minlength)
        return dask_graphs.scatter(job, da.ones_like(x, np.int64), x, np.dtype(np.int64))


LIBRARY = Dask()
