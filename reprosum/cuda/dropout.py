"""Dropout in one launch, for elements whose counters are their positions."""

from reprosum._core.elementwise import arithmetic, philox
from reprosum._core.elementwise.pairs import as_float
from reprosum.cuda.common import walks
from reprosum.cuda.common.arrays import DeviceArray
from reprosum.cuda.runtime.elements import read, size_of, write_rounded
from reprosum.cuda.runtime.jit import THREADS, Address, Kernel
from reprosum.cuda.runtime.primitives import own_range, store8

_bernoulli, _times = philox.bernoulli.function, arithmetic.times.function


@Kernel
def drop_each(
    x: Address,
    out: Address,
    is_kept: Address,
    code: int,
    size: int,
    key: float,
    other_key: float,
    share: float,
    scale: float,
) -> None:
    start, stop = own_range(size)
    for i in range(start, stop, THREADS):
        coin, at = _bernoulli(0.0, as_float(i), key, other_key, share), i * size_of(code)
        store8(is_kept + i, int(coin != 0))
        write_rounded(out + at, code, _times(read(x + at, code), coin, scale))


def drop(
    x: DeviceArray, out: DeviceArray, is_kept: DeviceArray, key: tuple[int, int], p: float
) -> None:
    """Fill out and is_kept. The arrays are contiguous, and p is below 1."""
    given = x.address, out.address, is_kept.address, walks.code_of(x.dtype), x.size
    x.gpu.sweep(drop_each, x.size, *given, *key, 1 - p, 1 / (1 - p))
