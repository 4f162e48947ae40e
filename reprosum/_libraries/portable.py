"""The few array operations that a function needs if it is built from other public ones."""

import sys
from typing import Any

import numpy as np

from reprosum._engine.backends import backend_of
from reprosum._jobs.dtypes import AnyArray, Array
from reprosum._libraries import ndarrays
from reprosum._libraries.choice import is_tensor, lazy_library_of, library_of
from reprosum._libraries.protocol import OwnArray, OwnDType


def module_of(x: Any) -> Any:
    """Return the module of x's library. All have NumPy's where, moveaxis, concatenate and isnan."""
    if is_tensor(x) or ndarrays.is_cupy(x):
        return sys.modules["torch" if is_tensor(x) else "cupy"]
    return sys.modules["dask.array"] if ndarrays.is_dask(x) else np


def checked(x: Any, name: str, is_lazy: bool = False) -> OwnArray:
    """Do as a library's operand(), but always return its own kind of array."""
    operand = (lazy_library_of(x) if is_lazy else library_of(x)).operand(x, name)
    return x if ndarrays.is_cupy(x) else operand


def view_of(x: Any, name: str) -> AnyArray:
    library = library_of(x)
    return library.view_of(library.operand(x.detach() if is_tensor(x) else x, name), name)


def to_host(x: Any, name: str) -> Array:
    host: Array = backend_of(view := view_of(x, name)).to_host(view)
    return host


def is_on_gpu(x: OwnArray) -> bool:
    return bool(x.is_cuda) if is_tensor(x) else ndarrays.is_cupy(x)


def beside(x: Any, model: OwnArray, name: str) -> OwnArray:
    """Return x, which may be a list or a number, as an array of the model's kind and device."""
    if is_tensor(x) and not is_tensor(model):
        raise TypeError(f"{name} is a tensor, but the other operand is a {type(model).__name__}")
    if module_of(x) is not np or module_of(model) is np or ndarrays.is_dask(model):
        return checked(x, name, ndarrays.is_dask(model))
    return from_host(ndarrays.operand(x, name), model)


def from_host(host: Array, model: OwnArray) -> OwnArray:
    if module_of(model) is np:
        return host
    if is_tensor(model):
        from reprosum._libraries.torch import tensors

        return tensors.from_host(host, model.device)
    with model.device:
        return module_of(model).asarray(host.astype(ndarrays.native(host.dtype)))


def cast(x: OwnArray, dtype: OwnDType) -> OwnArray:
    return x.to(dtype) if is_tensor(x) else x.astype(dtype, copy=False)


def exactly_beside(x: OwnArray, dtype: OwnDType) -> list[OwnArray]:
    """Return arrays that add up to x, and that are not rounded when joined to one of this dtype."""
    library = library_of(x)
    if library.kind_of(x.dtype) not in "iu":
        return [x]
    if library.kind_of(dtype) in "biu":
        return [cast(x, dtype)]
    double = library.named_dtype("float64")
    if not (abs(rough := cast(x, double)) >= 2.0**53).any():
        return [rough]
    return [cast(x & 0x7FF, double), cast(x - (x & 0x7FF), double)]


def broadcast(x: OwnArray, shape: tuple[int, ...]) -> OwnArray:
    """Broadcast x to a shape. A tensor's gradient is an exact sum."""
    if tuple(x.shape) == shape:
        return x
    if not (is_tensor(x) and x.requires_grad):
        return module_of(x).broadcast_to(x, shape)
    from reprosum._libraries.torch.reductions import spread

    sizes = (1,) * (len(shape) - x.ndim) + tuple(x.shape)
    axes = [axis for axis, size in enumerate(sizes) if size != shape[axis]]
    kept = [size for axis, size in enumerate(sizes) if axis not in axes]
    return spread(x.reshape(kept), None, axes, x.dtype, shape)


def as_lines(x: OwnArray, axes: tuple[int, ...]) -> OwnArray:
    """Return (output, term) for a reduction over these axes."""
    kept = x.ndim - len(axes)
    x = module_of(x).moveaxis(x, axes, tuple(range(kept, x.ndim)))
    return x.reshape(int(np.prod(x.shape[:kept])), int(np.prod(x.shape[kept:])))


def scalar_if_0d(x: OwnArray) -> OwnArray:
    return x[()] if isinstance(x, np.ndarray) else x
