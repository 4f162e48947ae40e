"""Arrays and encodings as a strategy sees them. It is compiled once, so they are only numbers."""

from typing import Annotated, Any, NamedTuple

import numpy as np

from reprosum._core.encoding import Encoding, NanRule
from reprosum._core.machine import portable
from reprosum._jobs.dtypes import encoding_of
from reprosum.cpu.runtime.primitives import Words

_KINDS = "f", "i", "u", "b", "estimate"
CODE_BITS = 24


class View(NamedTuple):
    """What a NumPy array is passed as. None is all zeros, and a float is its bits with no code."""

    data: Annotated[Any, "any"]
    code: int
    ndim: int
    shape: Words
    strides: Words


class _Codes(dict[Any, int]):
    """The number of each dtype or Encoding. No code is 0."""

    def __missing__(self, key: Any) -> int:
        kind, bits, precision, swapped, nan, partner = (
            encoding_of(key) if isinstance(key, np.dtype) else key
        )
        rest = _KINDS.index(kind) | swapped << 3 | nan << 4 | (partner & 3) << 6
        return self.setdefault(key, bits | precision << 8 | rest << 16)


CODES = _Codes()


def decoded(code: int) -> Encoding:
    rest = code >> 16
    partner = (rest >> 6 ^ 2) - 2
    nan, swapped = NanRule(rest >> 4 & 3), bool(rest & 8)
    return Encoding(_KINDS[rest & 7], code & 255, code >> 8 & 255, swapped, nan, partner)


@portable
def size_of(code: int) -> int:
    return (code & 255) >> 3


@portable
def precision_of(code: int) -> int:
    return code >> 8 & 255


@portable
def is_float(code: int) -> bool:
    return code >> 16 & 7 == 0


@portable
def count_of(x: View) -> int:
    count = 1
    for axis in range(x.ndim):
        count *= x.shape[axis]
    return count
