"""Dropout in one pass, for elements whose counters are their positions."""

from reprosum._core.elementwise import arithmetic, philox
from reprosum._core.elementwise.pairs import as_float
from reprosum._jobs.dtypes import Array, encoding_of
from reprosum.cpu.common.layout import Result
from reprosum.cpu.runtime import teams
from reprosum.cpu.runtime.elements import item_size, read, write_rounded
from reprosum.cpu.runtime.jit import kernel
from reprosum.cpu.runtime.primitives import Flags

# Drawing a coin costs as much as adding this many terms.
_COIN_COST = 4

_bernoulli, _times = philox.bernoulli.function, arithmetic.times.function


@kernel("result")
def _drop(
    x: Result,
    out: Result,
    is_kept: Flags,
    key: float,
    other_key: float,
    share: float,
    scale: float,
    start: int,
    stop: int,
) -> int:
    for i in range(start, stop):
        coin, at = _bernoulli(0.0, as_float(i), key, other_key, share), i * item_size(x)
        is_kept[i] = coin != 0
        write_rounded(out, at, _times(read(x, at), coin, scale))
    return 0


def drop(x: Array, out: Array, is_kept: Array, key: tuple[int, int], p: float) -> None:
    """Fill out and is_kept. The arrays are contiguous, and p is below 1."""
    given = x, out, is_kept, *key, 1 - p, 1 / (1 - p)
    teams.run_over(_drop[encoding_of(x.dtype)], given, x.size, _COIN_COST * x.size)
