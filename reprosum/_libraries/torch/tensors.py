"""torch tensors."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
import torch

from reprosum._jobs.dtypes import AnyArray, Array, DType
from reprosum._libraries import ndarrays
from reprosum._libraries.torch import compat
from reprosum._libraries.torch.memory import NAMES, NUMPY_DTYPES, PLAIN_TYPES, REAL_DTYPES, resolved
from reprosum.cpu import backend as cpu

cpu.share_threads_with(compat.CORE_LIBRARY)

_STRIDED = torch.strided
SCALAR_TYPES = frozenset([int, float, bool, type(None)])  # isinstance(x, Tensor) is slow for them
_KINDS = {dtype: numpy.kind.replace("V", "f") for dtype, numpy in NUMPY_DTYPES.items()}
_BY_NAME = {name: getattr(torch, name) for name in (*NAMES, "bfloat16")}


def kind_of(dtype: torch.dtype) -> str | None:
    return _KINDS.get(dtype)


def operand(x: object, name: str) -> torch.Tensor:
    if not isinstance(x, torch.Tensor):
        raise TypeError(f"{name} has type {type(x).__name__}, but beside a tensor it must be one")
    if x.layout is not torch.strided or x.is_nested:
        layout = "nested" if x.is_nested else x.layout
        raise TypeError(f"{name} has layout {layout}, but only dense tensors are supported")
    if x.dtype not in _KINDS:
        raise TypeError(f"{name} has dtype {x.dtype}, but only {ndarrays.SUPPORTED} are supported")
    return x


def from_host(x: Array, device: torch.device) -> torch.Tensor:
    """Copy a NumPy array, which may be read-only, byte-swapped or reversed, into a tensor."""
    return from_view(np.array(x, ndarrays.native(x.dtype), order="C")).to(device)


def index(x: Any, name: str, beside: torch.Tensor) -> torch.Tensor:
    if not isinstance(x, torch.Tensor):
        if not torch.compiler.is_compiling():
            return from_host(ndarrays.index(x, name), beside.device)
        x = torch.as_tensor(x, device=beside.device)
    if _KINDS[operand(x, name).dtype] in "iu":
        return x  # type: ignore[no-any-return]
    if x.numel() == 0:
        return torch.empty(x.shape, dtype=torch.int64, device=x.device)
    raise TypeError(f"{name} must hold integers, but has dtype {x.dtype}")


def named_dtype(dtype: Any) -> torch.dtype:
    """Return the dtype that a `dtype=` argument names."""
    if isinstance(dtype, str) and dtype in _BY_NAME:
        dtype = _BY_NAME[dtype]
    elif not isinstance(dtype, torch.dtype):
        dtype = _BY_NAME[ndarrays.named_dtype(dtype).name]
    if dtype not in _KINDS:
        raise TypeError(f"dtype is {dtype}, but only {ndarrays.SUPPORTED} are supported")
    return dtype  # type: ignore[no-any-return]


def _first_view(x: torch.Tensor, dtype: DType) -> Any:
    """Build the viewer at its first use, so that importing this module compiles nothing."""
    global _view
    _view = cpu.viewer(torch.Tensor.__dlpack_c_exchange_api__)
    return _view(x, dtype)


_view: Callable[[torch.Tensor, DType], Any] = _first_view


def to_numpy(x: torch.Tensor) -> Array:
    """View a CPU tensor. Tensor.numpy() would leave its storage unable to be resized."""
    (x, address), dtype = resolved(x), NUMPY_DTYPES[x.dtype]
    view: Array | None = _view(x, dtype) if address else np.zeros(x.shape, dtype)
    if view is None:
        raise ValueError(f"NumPy cannot view a tensor of {x.ndim} dimensions on {x.device}")
    return view


@functools.cache
def on_gpu() -> ModuleType:
    from reprosum._libraries.torch import cuda_tensors  # loads numba-cuda

    return cuda_tensors


def view_of(x: torch.Tensor) -> AnyArray:
    """Return what the engine works on: a NumPy array, or its counterpart on a GPU."""
    if x.is_cuda:
        return on_gpu().view_of(x)
    view = None if x.is_neg() or x.is_conj() else _view(x, NUMPY_DTYPES[x.dtype])
    return to_numpy(x) if view is None else view


def plain_view(x: Any) -> Array | None:
    """View an ordinary real tensor whose values lie in the CPU's memory as they are."""
    if type(x) in PLAIN_TYPES and x.is_cpu and x.layout is _STRIDED and not x.is_neg():
        dtype = REAL_DTYPES.get(x.dtype)
        return None if dtype is None else _view(x, dtype)
    return None


def from_view(x: AnyArray) -> torch.Tensor:
    """Wrap a result of the engine's."""
    if not isinstance(x, np.ndarray):
        return x.export()  # type: ignore[no-any-return]
    if x.dtype.kind == "V":
        return torch.from_numpy(x.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(x)
