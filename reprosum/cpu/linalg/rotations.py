"""One sweep of Jacobi's one-sided method, which turns pairs of rows until all are orthogonal.

Each row meets the others in rising order. Any schedule that keeps to that gives the same bits: by
tiles, as here, or with all the pairs of one i + j at once.
"""

import math

from reprosum._core.formats import power_of_two
from reprosum._core.machine import fma, portable
from reprosum.cpu.linalg.lines import Sizes, dot
from reprosum.cpu.runtime.jit import kernel
from reprosum.cpu.runtime.primitives import Floats, Words, skip

# A pair is left alone if its cosine's square is at most this, or a row's square is negligible.
_TOLERANCE, _NEGLIGIBLE = power_of_two(-100), power_of_two(-120)
_TILE = 8


@portable
def _turn(rows: Floats, length: int, measured: int, squares: Floats, i: int, j: int) -> bool:
    """Make rows i and j orthogonal, and say whether they changed.

    The longer row comes out first, which saves sweeps.
    """
    x, y, a, b = skip(rows, i * length), skip(rows, j * length), squares[i], squares[j]
    overlap = dot(x, y, measured) if a > _NEGLIGIBLE and b > _NEGLIGIBLE else 0.0
    if overlap == 0 or not overlap * overlap > _TOLERANCE * a * b:
        return False
    ratio = (b - a) / (2 * overlap)
    tangent = math.copysign(1.0, ratio) / (abs(ratio) + math.sqrt(fma(ratio, ratio, 1.0)))
    cosine = 1 / math.sqrt(fma(tangent, tangent, 1.0))
    sine, a, b = tangent * cosine, fma(-tangent, overlap, a), fma(tangent, overlap, b)
    if a < b:
        cosine, sine, a, b = sine, -cosine, b, a
    for k in range(length):
        x[k], y[k] = fma(cosine, x[k], -(sine * y[k])), fma(cosine, y[k], sine * x[k])
    squares[i], squares[j] = a, b
    return True


@kernel()
def sweep(matrices: Floats, sizes: Sizes, room: Floats, is_active: Words, measured: int) -> int:
    """Turn each pair of rows of each active item.

    Return how many items changed. Only so many columns are measured, and the rest follow.
    """
    count, changed = sizes.lines, 0
    for item in range(sizes.items):
        if not is_active[item]:
            continue
        rows, squares = skip(matrices, item * count * sizes.length), skip(room, item * count)
        for i in range(count):
            squares[i] = dot(skip(rows, i * sizes.length), skip(rows, i * sizes.length), measured)
        turns = 0
        for top in range(0, count, _TILE):
            for j in range(top + 1, count):
                for i in range(top, min(top + _TILE, j)):
                    turns += _turn(rows, sizes.length, measured, squares, i, j)
        is_active[item], changed = turns, changed + (turns > 0)
    return changed
