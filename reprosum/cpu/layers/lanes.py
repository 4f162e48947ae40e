"""Estimates of long sums of float64, held one in each lane of a vector."""

from reprosum._core.machine import portable
from reprosum._core.summation import estimate, wide
from reprosum.cpu.runtime.vectors import LANES, Vector, VectorSums, broadcast, lane_of


@portable
def no_sums() -> VectorSums:
    return broadcast(0.0), broadcast(0.0), broadcast(0.0)


@portable
def absorb(sums: VectorSums, terms: Vector) -> VectorSums:
    return estimate.absorb(sums[0], sums[1], sums[2], terms)


@portable
def merged(sums: VectorSums, terms: int) -> estimate.Estimate:
    """Add up the lanes that this many terms have filled."""
    high = low = slack = 0.0
    for i in range(min(terms, LANES)):
        other = lane_of(sums[0], i), lane_of(sums[1], i), lane_of(sums[2], i)
        high, low, slack = estimate.merge(high, low, slack, other)
    return high, low, slack


@portable
def add_exactly(state: wide.State, term: float, number: int) -> None:
    """Add the term of this number, counted from 0, to a wide accumulator."""
    wide.add(state, term)
    if (number + 1) % wide.DEPOSITS_BETWEEN_CARRIES == 0:
        wide.carry(state, 0, wide.LIMBS - 1)
