"""fingerprint."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from reprosum._arrays import tensors
from reprosum._core.formats import NOT_A_NUMBER, infinity_bits, special_bits
from reprosum._engine.dtypes import Array, encoding_of, is_integral, part_dtype


def _tensors(given: Any) -> Iterator[Tensor]:
    if isinstance(given, Tensor):
        yield given
    elif isinstance(given, torch.nn.Module):
        yield from (x for x in given.state_dict().values() if isinstance(x, Tensor))
    elif isinstance(given, Iterable) and not isinstance(given, str | bytes):
        for item in given.values() if isinstance(given, Mapping) else given:
            yield from _tensors(item)
    else:
        raise TypeError(f"module_or_tensors holds a {type(given).__name__}, which is not a tensor")


def _canonical_bits(x: Array) -> Array:
    dtype = part_dtype(x.dtype) if x.dtype.kind == "c" else x.dtype
    bits = np.ascontiguousarray(x).reshape(-1).view(f"u{dtype.itemsize}")
    if not is_integral(dtype):
        fmt = encoding_of(dtype).format
        is_nan = bits & ((1 << fmt.bits - 1) - 1) > infinity_bits(fmt)
        bits = np.where(is_nan, special_bits(NOT_A_NUMBER, fmt), bits)
    return bits.astype(f"<u{dtype.itemsize}", copy=False)


def fingerprint(module_or_tensors: Any) -> str:
    """Return the SHA-256, in hex, of a module's state, a tensor, or any nesting of those.

    For each tensor in turn it hashes the dtype's name and the shape, as in `float32(2, 3)`, then
    the little-endian bits in C order, with every NaN as the positive quiet one.

    >>> rt.fingerprint(torch.ones(2, 3).T) == rt.fingerprint([torch.ones(3, 2)])
    True
    """
    digest = hashlib.sha256()
    for x in _tensors(module_or_tensors):
        x = tensors.operand(x.detach().to_dense(), "module_or_tensors").cpu()
        digest.update(f"{str(x.dtype).removeprefix('torch.')}{tuple(x.shape)}".encode())
        digest.update(_canonical_bits(tensors.to_numpy(x)).data)
    return digest.hexdigest()
