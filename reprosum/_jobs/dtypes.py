"""NumPy dtypes and views as the engine sees them. A void of two bytes stands for bfloat16."""

import functools
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from reprosum._core.encoding import Encoding
from reprosum._core.formats import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, min_exponent

Array = NDArray[Any]
AnyArray = Any  # an Array, or its counterpart in device memory
DType = np.dtype[Any]


_FORMATS = {2: FLOAT16, 4: FLOAT32, 8: FLOAT64}


@functools.cache
def encoding_of(dtype: DType) -> Encoding:
    """Return the encoding of a real dtype."""
    if dtype.kind == "V":
        return Encoding("f", *BFLOAT16, not dtype.isnative)
    if dtype.kind == "f":
        return Encoding("f", *_FORMATS[dtype.itemsize], not dtype.isnative)
    bits = 8 * dtype.itemsize
    return Encoding(dtype.kind, bits, min(bits, FLOAT64.precision), not dtype.isnative)


def is_integral(dtype: DType) -> bool:
    return dtype.kind in "biu"


@functools.cache
def places_of(dtype: DType) -> tuple[int, int]:
    """Return (a, b): the finite elements of a real dtype are multiples of 2**a below 2**b."""
    encoding = encoding_of(dtype)
    if is_integral(dtype):
        return 0, encoding.bits
    least = min_exponent(encoding.format)
    return least + 1 - encoding.precision, 2 - least


def part_dtype(dtype: DType) -> DType:
    """Return the dtype of each part of a complex dtype."""
    return np.dtype(f"{dtype.byteorder}f{dtype.itemsize // 2}")


def as_pairs(x: AnyArray) -> AnyArray:
    """View a complex array as real, with a last axis of (real, imaginary)."""
    return x[..., None].view(part_dtype(x.dtype))


def as_words(x: Array) -> Array:
    """View a real array's bits as signed integers."""
    return x.view(f"i{x.itemsize}")


def as_3d(x: AnyArray, dim: int) -> AnyArray:
    """Return (the axes before dim, dim, those after it), copying only if they cannot be joined."""
    shape = x.shape
    if len(shape) == 1:
        return x[None, :, None]
    return x.reshape(math.prod(shape[:dim]), shape[dim], math.prod(shape[dim + 1 :]))
