"""Factors a panel of columns, which lie as lines, and solves with a small triangle."""

import math

from reprosum._core.formats import power_of_two
from reprosum._core.machine import float_bits, fma
from reprosum.cpu.linalg.lines import Sizes, divide, dot, subtract_multiple
from reprosum.cpu.runtime.jit import kernel
from reprosum.cpu.runtime.primitives import Floats, Words, skip

# So many columns of a panel's rows stay in cache.
_COLUMNS = 128


@kernel()
def cholesky(panels: Floats, sizes: Sizes, failures: Words) -> int:
    """Factor each panel by Cholesky's method.

    An item stops at its first pivot that is not positive, and notes its place plus 1.
    """
    for item in range(sizes.items):
        panel, failures[item] = skip(panels, item * sizes.lines * sizes.length), 0
        for j in range(sizes.lines):
            column, count = skip(panel, j * sizes.length + j), sizes.length - j
            for k in range(j):
                earlier = skip(panel, k * sizes.length + j)
                subtract_multiple(column, earlier, earlier[0], count)
            if not column[0] > 0:
                failures[item] = j + 1
                break
            column[0] = math.sqrt(column[0])
            divide(skip(column, 1), column[0], count - 1)
    return 0


@kernel()
def eliminate(panels: Floats, sizes: Sizes, pivots: Words, may_pivot: bool) -> int:
    """Factor each panel as LU.

    The pivot is the first of the largest. There are no more lines than their length.
    """
    for item in range(sizes.items):
        panel = skip(panels, item * sizes.lines * sizes.length)
        for j in range(sizes.lines):
            column, best = skip(panel, j * sizes.length), j
            for k in range(j):
                below = skip(panel, k * sizes.length + k + 1)
                subtract_multiple(skip(column, k + 1), below, column[k], sizes.length - k - 1)
            largest = abs(column[j])
            for i in range(j + 1, sizes.length if may_pivot else 0):
                if abs(column[i]) > largest:
                    best, largest = i, abs(column[i])
            pivots[item * sizes.lines + j] = best
            for k in range(sizes.lines):
                line = skip(panel, k * sizes.length)
                line[j], line[best] = line[best], line[j]
            if column[j] != 0:
                divide(skip(column, j + 1), column[j], sizes.length - j - 1)
    return 0


@kernel()
def clear_noise(factors: Floats, sizes: Sizes, share: float) -> int:
    """Make a pivot zero if it is at most that share of a finite product that it lost."""
    for item in range(sizes.items):
        both = skip(factors, item * sizes.lines * sizes.length)
        for j in range(min(sizes.lines, sizes.length)):
            lost = 0.0
            for k in range(j):
                lost = max(lost, abs(both[k * sizes.length + j] * both[j * sizes.length + k]))
            if abs(both[j * sizes.length + j]) <= share * lost < math.inf:
                both[j * sizes.length + j] = 0
    return 0


@kernel()
def exchange(orders: Words, sizes: Sizes, pivots: Words, count: int) -> int:
    """Fill each line with the order in which that many pivots, all in range, leave the rows."""
    for item in range(sizes.items):
        order = skip(orders, item * sizes.length)
        for i in range(sizes.length):
            order[i] = i
        for i in range(count):
            other = pivots[item * count + i]
            order[i], order[other] = order[other], order[i]
    return 0


@kernel()
def substitute(
    sides: Floats, sizes: Sizes, triangles: Floats, is_upper: bool, is_unit: bool
) -> int:
    """Solve with each triangle, in place.

    Each row loses its multiples of the solved ones, in the order in which those were solved.
    """
    side = sizes.lines
    for item in range(sizes.items):
        triangle = skip(triangles, item * side * side)
        for left in range(0, sizes.length, _COLUMNS):
            rows = skip(sides, item * side * sizes.length + left)
            count = min(_COLUMNS, sizes.length - left)
            for step in range(side):
                i = side - 1 - step if is_upper else step
                row = skip(rows, i * sizes.length)
                for earlier in range(step):
                    k = side - 1 - earlier if is_upper else earlier
                    subtract_multiple(
                        row, skip(rows, k * sizes.length), triangle[i * side + k], count
                    )
                if not is_unit:
                    divide(row, triangle[i * side + i], count)
    return 0


@kernel()
def reflect(panels: Floats, sizes: Sizes, factors: Floats) -> int:
    """Factor each panel as QR.

    It uses Householder's reflections, with LAPACK's signs and storage. Lines are at least as long.
    """
    for item in range(sizes.items):
        panel = skip(panels, item * sizes.lines * sizes.length)
        for j in range(sizes.lines):
            column, count, top = skip(panel, j * sizes.length + j), sizes.length - j, 0
            for i in range(count):
                top = max(top, float_bits(abs(column[i])))
            # Scaling by a power of two keeps the squares in range.
            exponent = min(max((top >> 52) - 1023, -1000), 1000)
            tail, head = skip(column, 1), column[0] * power_of_two(-exponent)
            for i in range(count - 1):
                tail[i] *= power_of_two(-exponent)
            squares, factor = dot(tail, tail, count - 1), 0.0
            if squares != 0 or head != head:
                image = math.copysign(math.sqrt(fma(head, head, squares)), -head)
                column[0], factor = image * power_of_two(exponent), (image - head) / image
                divide(tail, head - image, count - 1)
            factors[item * sizes.lines + j] = factor
            for k in range(j + 1, sizes.lines if factor != 0 else 0):
                later = skip(panel, k * sizes.length + j)
                share = factor * (later[0] + dot(tail, skip(later, 1), count - 1))
                later[0] -= share
                subtract_multiple(skip(later, 1), tail, share, count - 1)
    return 0
