"""A tensor's hash in a trace: that of its values, whatever their strides or device."""

import ctypes
import functools
import sys
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from reprosum._core.formats import infinity_bits
from reprosum._jobs.dtypes import encoding_of, is_integral, part_dtype
from reprosum._libraries.torch import compat
from reprosum._libraries.torch.memory import NUMPY_DTYPES
from reprosum.cpu import backend as cpu
from reprosum.torch._fingerprint import canonical_bits

# Part of the format. A chunk stays in the cache between the search for NaN and the hashing.
_CHUNK_BYTES = 1 << 18
_TASK_BYTES = 4 * _CHUNK_BYTES
# All addresses from 1. A slice costs far less than a NumPy view, and leaves a tensor resizable.
_MEMORY = memoryview((ctypes.c_char * (sys.maxsize - 1)).from_address(1)).cast("B")
# The key sets of dense CPU tensors whose memory holds their values as they are.
with compat.without_python_dispatch(), torch.inference_mode(False):
    _PLAIN = {compat.keys_of(torch.empty(0, device="cpu")).raw_repr()}
    with torch.inference_mode():
        _PLAIN.add(compat.keys_of(torch.empty(0, device="cpu")).raw_repr())


def of_text(text: str) -> str:
    return xxhash.xxh3_64_hexdigest(text.encode())


@functools.cache
def _nan_search(dtype: torch.dtype) -> tuple[Any, ...] | None:
    """Return the real dtype, the kernel and its constants, if the dtype has NaNs."""
    whole = NUMPY_DTYPES.get(dtype)
    if whole is None or is_integral(whole):
        return None
    real = part_dtype(whole) if whole.kind == "c" else whole
    fmt = encoding_of(real).format
    sign = 1 << fmt.bits - 1
    patterns = np.array([sign, sign - 1 - infinity_bits(fmt)], f"u{real.itemsize}")
    return real, cpu.has_nan[()].run, *patterns.repeat(64 // fmt.bits).view(np.int64).tolist()


def _of_chunk(address: int, size: int, search: Any) -> bytes:
    data = _MEMORY[address - 1 : address - 1 + size]
    if search is not None:
        real, has_nan, signs, headroom = search
        if has_nan((address, address, size, signs, headroom)):
            data = canonical_bits(np.frombuffer(data, real)).data
    return xxhash.xxh3_64_digest(data)


def _of_memory(x: Tensor, address: int) -> bytes:
    size, search = x.nbytes, _nan_search(x.dtype)
    if size <= _CHUNK_BYTES:
        return _of_chunk(address, size, search)

    def of_task(start: int) -> bytes:
        starts = range(start, min(start + _TASK_BYTES, size), _CHUNK_BYTES)
        held = x.data_ptr()  # after an interrupt, this closure alone keeps the tensor alive
        return b"".join(
            [_of_chunk(held + at, min(_CHUNK_BYTES, size - at), search) for at in starts]
        )

    return xxhash.xxh3_64_digest(b"".join(cpu.run_all(of_task, range(0, size, _TASK_BYTES))))


def _of_dense(x: Tensor) -> bytes:
    """Hash a strided tensor. An expanded axis counts once."""
    if 0 in x.stride():
        x = x[tuple([slice(None if step else 1) for step in x.stride()])]
    x = x.cpu().resolve_conj().resolve_neg().contiguous()
    return _of_memory(x, x.data_ptr()) if x.data_ptr() else b""


def _parts(x: Any) -> list[Tensor]:
    """Return the dense tensors that hold a tensor of another kind."""
    if hasattr(x, "__tensor_flatten__"):
        held = [getattr(x, name) for name in x.__tensor_flatten__()[0]]
        return [each for each in held if isinstance(each, Tensor)]
    if x.is_sparse:
        return [x._indices(), x._values()]
    if x.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [x.crow_indices(), x.col_indices(), x.values()]
    if x.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [x.ccol_indices(), x.row_indices(), x.values()]
    if x.is_quantized or x.is_mkldnn:
        return [x.dequantize() if x.is_quantized else x.to_dense()]
    return list(x.unbind()) if x.is_nested else []


def _digest(x: Tensor) -> bytes:
    is_plain = type(x).__torch_dispatch__ is Tensor.__torch_dispatch__
    if is_plain and x.layout is torch.strided and not (x.is_nested or x.is_quantized):
        return b"" if x.is_meta else _of_dense(x)
    return xxhash.xxh3_64_digest(b"".join(map(_digest, _parts(x))))


def of_tensor(x: Tensor) -> str:
    is_plain = compat.keys_of(x).raw_repr() in _PLAIN and x.is_contiguous()
    if is_plain and (address := x.data_ptr()):
        return _of_memory(x, address).hex()
    with compat.without_python_dispatch(), compat.below_autograd():
        return _digest(x).hex()
