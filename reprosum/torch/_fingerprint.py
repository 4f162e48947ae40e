"""fingerprint."""

import hashlib
import numbers
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from reprosum._core.formats import NOT_A_NUMBER, infinity_bits, special_bits
from reprosum._jobs.dtypes import Array, encoding_of, is_integral, part_dtype
from reprosum._libraries import ndarrays
from reprosum._libraries.torch import tensors
from reprosum.torch._sharded.presence import whole
from reprosum.torch._sparse import to_dense


def _state(module: torch.nn.Module, all_buffers: bool) -> list[Tensor]:
    state = [x for x in module.state_dict(keep_vars=True).values() if isinstance(x, Tensor)]
    listed = set(map(id, state))
    return state + [x for x in module.buffers() if all_buffers and id(x) not in listed]


def _text_of(x: Any) -> bytes:
    """Encode a scalar after its kind and length, so that no two sequences of values read alike."""
    if isinstance(x, str | bytes):
        kind, text = (
            ("str", x.encode(errors="surrogatepass")) if isinstance(x, str) else ("bytes", x)
        )
    elif x is None or isinstance(x, bool):
        kind, text = "constant", str(x).encode()
    elif isinstance(x, numbers.Integral):
        kind, text = "int", hex(int(x)).encode()
    elif isinstance(x, numbers.Real):
        kind, text = "float", float(x).hex().encode()
    else:
        kind, text = "complex", f"{complex(x).real.hex()},{complex(x).imag.hex()}".encode()
    return b"%s[%d]%s" % (kind.encode(), len(text), text)


def _chunks(given: Any, all_buffers: bool) -> Iterator[Any]:
    """Yield the bytes to hash."""
    if isinstance(given, np.ndarray):
        given = tensors.from_host(ndarrays.operand(given, "module_or_tensors"), torch.device("cpu"))
    elif isinstance(given, np.generic):
        given = given.item()
    elif isinstance(given, torch.nn.Module):
        given = _state(given, all_buffers)
    elif isinstance(given, torch.optim.Optimizer):
        given = given.state_dict()
    if isinstance(given, Tensor):
        x = tensors.operand(to_dense(whole(given).detach()), "module_or_tensors").cpu()
        yield f"{str(x.dtype).removeprefix('torch.')}{tuple(x.shape)}".encode()
        yield canonical_bits(tensors.to_numpy(x)).data
    elif given is None or isinstance(given, str | bytes | numbers.Complex):
        yield _text_of(given)
    elif isinstance(given, set | frozenset):  # whose order changes from run to run
        for item in sorted(given, key=lambda each: fingerprint([each])):
            yield from _chunks(item, all_buffers)
    elif isinstance(given, Iterable):
        for item in given.values() if isinstance(given, Mapping) else given:
            yield from _chunks(item, all_buffers)
    else:
        raise TypeError(
            f"module_or_tensors holds a {type(given).__name__}, which is not a tensor, a number, "
            "a string or None"
        )


def canonical_bits(x: Array) -> Array:
    """Return the little-endian bits in C order, with each NaN as the positive quiet one."""
    dtype = part_dtype(x.dtype) if x.dtype.kind == "c" else x.dtype
    bits = np.ascontiguousarray(x).reshape(-1).view(f"u{dtype.itemsize}")
    if not is_integral(dtype):
        fmt = encoding_of(dtype).format
        is_nan = bits & ((1 << fmt.bits - 1) - 1) > infinity_bits(fmt)
        bits = np.where(is_nan, special_bits(NOT_A_NUMBER, fmt), bits)
    return bits.astype(f"<u{dtype.itemsize}", copy=False)


def fingerprint(module_or_tensors: Any, *, all_buffers: bool = False) -> str:
    """Return the SHA-256, in hex, of a module's state, a tensor, or any nesting of those.

    For each tensor in turn it hashes the dtype's name and the shape, as in `float32(2, 3)`, then
    the little-endian bits in C order, with every NaN as the positive quiet one. Numbers, strings
    and None count too, so an optimiser's `state_dict()` will do. A mapping's keys do not count.
    A DTensor counts as its whole, so all of its ranks must make the call.

    Args:
        all_buffers: Add the buffers that a module's `state_dict` leaves out, like rotary tables.

    >>> rt.fingerprint(torch.ones(2, 3).T) == rt.fingerprint([torch.ones(3, 2)])
    True
    """
    if isinstance(module_or_tensors, str):
        raise TypeError("module_or_tensors holds a str and nothing else; if it is a path, load it")
    digest = hashlib.sha256()
    for chunk in _chunks(module_or_tensors, all_buffers):
        digest.update(chunk)
    return digest.hexdigest()
