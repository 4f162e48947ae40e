"""Operations on the contiguous lines of a matrix, and how a batch is shared among threads."""

from typing import Any, NamedTuple

from reprosum._core.machine import fma, portable
from reprosum._jobs.dtypes import Array
from reprosum.cpu.runtime import pool, teams
from reprosum.cpu.runtime.elements import as_encoded, read_some
from reprosum.cpu.runtime.jit import Kernel
from reprosum.cpu.runtime.primitives import Floats
from reprosum.cpu.runtime.vectors import LANES, Vector, broadcast, lane_of, load


class Sizes(NamedTuple):
    items: int
    lines: int
    length: int


@portable
def subtract_multiple(x: Floats, y: Floats, factor: float, count: int) -> None:
    for i in range(count):
        x[i] = fma(-factor, y[i], x[i])


@portable
def divide(x: Floats, divisor: float, count: int) -> None:
    for i in range(count):
        x[i] /= divisor


@portable
def _with_tail(total: Vector, x: Floats, y: Floats, at: int, count: int) -> Vector:
    if at >= count:
        return total
    ours, theirs = (
        read_some(as_encoded(x), at, count - at),
        read_some(as_encoded(y), at, count - at),
    )
    return fma(ours, theirs, total)


@portable
def dot(x: Floats, y: Floats, count: int) -> float:
    """Return a dot product, added in a fixed order.

    Product i joins running sum i mod 32, as in a GPU's warp. The sums are added in halves.
    """
    a = b = c = d = broadcast(0.0)
    whole = count & -4 * LANES
    for i in range(0, whole, 4 * LANES):
        a, b = fma(load(x, i), load(y, i), a), fma(load(x, i + 8), load(y, i + 8), b)
        c, d = fma(load(x, i + 16), load(y, i + 16), c), fma(load(x, i + 24), load(y, i + 24), d)
    a, b = _with_tail(a, x, y, whole, count), _with_tail(b, x, y, whole + 8, count)
    c, d = _with_tail(c, x, y, whole + 16, count), _with_tail(d, x, y, whole + 24, count)
    sums = (a + c) + (b + d)
    even = (lane_of(sums, 0) + lane_of(sums, 4)) + (lane_of(sums, 2) + lane_of(sums, 6))
    odd = (lane_of(sums, 1) + lane_of(sums, 5)) + (lane_of(sums, 3) + lane_of(sums, 7))
    return even + odd  # type: ignore[no-any-return]


def run(step: Kernel, matrices: Array, *others: Any) -> int:
    """Call step(matrices, sizes, *others) on shares of the batch. Arrays are cut alike."""
    items, lines, length = matrices.shape
    if matrices.size == 0:
        return 0
    arguments = [
        (
            matrices[a:b],
            Sizes(b - a, lines, length),
            *(x[a:b] if hasattr(x, "shape") else x for x in others),
        )
        for a, b in teams.task_ranges(items, matrices.size * lines, pool.THREADS.value)
    ]
    return teams.launch(step[()], arguments)
