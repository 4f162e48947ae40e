"""Matrix products of any batch shape and dtype, reduced to real ones."""

import math

import numpy as np

from reprosum._engine import reductions
from reprosum._engine.backends import backend_of, from_parts
from reprosum._jobs.dtypes import AnyArray, DType, as_pairs, is_integral, part_dtype


def _multiply_real(
    a: AnyArray, b: AnyArray, bias: AnyArray | None, dtype: DType, fold: int = 0
) -> AnyArray:
    backend, ours, theirs = backend_of(a), a.shape, b.shape
    batch, length = ours[:-2], ours[-1]
    if batch != theirs[:-2] and len(theirs) > 2:
        batch = np.broadcast_shapes(batch, theirs[:-2])
    shape = (*batch, ours[-2], theirs[-1])
    if bias is not None and (bias.dtype != dtype or length == 0):  # which would keep a -0.0
        bias = reductions.reduce(bias, (), dtype)
    if length == 0 or 0 in shape:
        return (
            backend.zeros(a, shape, dtype)
            if bias is None
            else backend.broadcast_to(bias, shape).copy()
        )
    if not batch or math.prod(theirs[:-2]) > 1:
        return backend.multiply(a, b, bias, shape, dtype, fold)
    # One matrix serves the whole batch.
    a, b = a.reshape(-1, length), b.reshape(theirs[-2:])
    if bias is not None and bias.ndim > 1:
        bias = backend.broadcast_to(bias, shape).reshape(len(a), -1)
    return backend.multiply(a, b, bias, (len(a), shape[-1]), dtype, fold).reshape(shape)


def _interleaved(first: AnyArray, second: AnyArray) -> AnyArray:
    """Return the matrices whose rows alternate between those of two real ones."""
    *batch, rows, columns = first.shape
    out = backend_of(first).empty(first, (*batch, 2 * rows, columns), first.dtype)
    out[..., ::2, :], out[..., 1::2, :] = first, second
    return out


def _multiply_complex(
    a: AnyArray, b: AnyArray, biases: list[AnyArray | None], dtype: DType
) -> list[AnyArray]:
    """Return both parts of a product of complex matrices, each as one real product."""
    if b.size > a.size:  # only b is copied
        flipped = [None if bias is None else bias[(None,) * (2 - bias.ndim)].mT for bias in biases]
        return [part.mT for part in _multiply_complex(b.mT, a.mT, flipped, dtype)]
    pairs = as_pairs(a).reshape(*a.shape[:-1], 2 * a.shape[-1])
    real = _multiply_real(pairs, _interleaved(b.real, -b.imag), biases[0], dtype)
    return [real, _multiply_real(pairs, _interleaved(b.imag, b.real), biases[1], dtype)]


def matmul(
    a: AnyArray, b: AnyArray, bias: AnyArray | None, dtype: DType, fold: int = 0
) -> AnyArray:
    """Return a @ b + bias in a dtype that holds the bias. a and b are at least 2-D."""
    if is_integral(dtype):
        return backend_of(a).multiply_integers(a, b, bias, dtype)
    if dtype.kind != "c":
        return _multiply_real(a, b, bias, dtype, fold)
    part, biases = part_dtype(dtype), list[AnyArray | None]([bias, None])
    if bias is not None and bias.dtype.kind == "c":
        biases = [bias.real, bias.imag]
    if a.dtype.kind == b.dtype.kind == "c":
        return from_parts(dtype, *_multiply_complex(a, b, biases, part))
    if a.dtype.kind == "c":
        factors = [(a.real, b), (a.imag, b)]
    else:  # with no complex factor, the imaginary part is an empty sum
        factors = (
            [(a, b.real), (a, b.imag)]
            if b.dtype.kind == "c"
            else [(a, b), (a[..., :0], b[..., :0, :])]
        )
    return from_parts(
        dtype,
        *(_multiply_real(*pair, add, part) for pair, add in zip(factors, biases, strict=True)),
    )
