"""A team is a power of two of adjacent threads, up to a block, that work on one output.

Every thread of the warp, or of the block for a team above 32, must make each call here.
Every member gets the result.
"""

from collections.abc import Callable
from typing import TypeVar

from numba import cuda

from reprosum._core.machine import bits_float, float_bits, portable
from reprosum._core.summation import estimate
from reprosum._core.summation.estimate import Estimate
from reprosum.cuda.runtime.primitives import load_shared, store_shared, thread_in_block

Value = TypeVar("Value")

WARP = 32
_WHOLE_WARP = 0xFFFFFFFF


@portable
def member_of(team: int) -> int:
    return thread_in_block() & (team - 1)


@portable
def exchange(word: int, distance: int) -> int:
    """Swap a word with the thread whose number differs from ours in this one bit."""
    if distance < WARP:
        return cuda.shfl_xor_sync(_WHOLE_WARP, word, distance)  # type: ignore[no-any-return]
    store_shared(thread_in_block(), word)
    cuda.syncthreads()
    word = load_shared(thread_in_block() ^ distance)
    cuda.syncthreads()
    return word


@portable
def exchange_float(x: float, distance: int) -> float:
    return bits_float(exchange(float_bits(x), distance))


@portable
def exchange_estimate(value: Estimate, distance: int) -> Estimate:
    high, low = exchange_float(value[0], distance), exchange_float(value[1], distance)
    return high, low, exchange_float(value[2], distance)


def _butterfly(step: Callable[[Value, int], Value]) -> Callable[[Value, int], Value]:
    """Return the function of (value, team) that takes step(value, distance) for each bit."""
    step = portable(step)

    @portable
    def over_team(value: Value, team: int) -> Value:
        distance = 1
        while distance < team:
            value, distance = step(value, distance), 2 * distance
        return value

    return over_team


@_butterfly
def team_sum(value: int, distance: int) -> int:
    return value + exchange(value, distance)


@_butterfly
def team_max(value: int, distance: int) -> int:
    return max(value, exchange(value, distance))


@_butterfly
def team_greatest(value: float, distance: int) -> float:
    return max(value, exchange_float(value, distance))


@_butterfly
def team_float_sum(value: float, distance: int) -> float:
    return value + exchange_float(value, distance)


@_butterfly
def team_merge(value: Estimate, distance: int) -> Estimate:
    return estimate.merge(*value, exchange_estimate(value, distance))


@_butterfly
def team_scan(sums: tuple[int, int], distance: int) -> tuple[int, int]:
    """Take (0, a member's own), and return (that of the members before it, that of all)."""
    other = exchange(sums[1], distance)
    return sums[0] + (other if thread_in_block() & distance else 0), sums[1] + other


@_butterfly
def team_scan_estimates(
    sums: tuple[Estimate, Estimate], distance: int
) -> tuple[Estimate, Estimate]:
    before, other = sums[0], exchange_estimate(sums[1], distance)
    if thread_in_block() & distance:
        before = estimate.merge(*before, other)
    return before, estimate.merge(*sums[1], other)


@portable
def team_flags(flags: int, team: int) -> int:
    """Return the OR of two-bit flags."""
    counts = team_sum((flags & 1) | (flags & 2) << 31, team)
    return min(counts & _WHOLE_WARP, 1) | min(counts >> 32, 1) << 1
