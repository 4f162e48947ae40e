"""What a pass is told: where each output's terms lie, what to do with the sum, and its share.

Outputs are numbered in C order of (outer, cell, column), and are contiguous. Offsets and strides
are in bytes.
"""

from typing import Annotated, Any, NamedTuple

import numpy as np

from reprosum._core.machine import portable
from reprosum._jobs.dtypes import Constant
from reprosum.cpu.runtime.primitives import Floats, Words, is_given

Source = Annotated[Any, "source"]
Factor = Annotated[Any, "factor"]
Index = Annotated[Any, "index"]
Result = Annotated[Any, "result"]
Positions = Annotated[Any, "position"]


class Axes(NamedTuple):
    """Axes walked as one, in C order."""

    size: int  # of the last axis
    stride: int
    earlier: Words  # None, or their number and then each one's size and stride, last first


def make_axes(axes: list[tuple[int, int]]) -> Axes:
    """Return the walk over these (size, stride) pairs."""
    if len(axes) < 2:
        return Axes(*axes[0], None) if axes else Axes(1, 0, None)
    table = [len(axes) - 1, *(number for axis in reversed(axes[:-1]) for number in axis)]
    return Axes(*axes[-1], np.array(table, np.int64).view(Constant))


class Layout(NamedTuple):
    outer: Axes
    cells: int
    columns: int
    column_stride: int
    along: Axes  # the axes that are summed
    positions: int  # along them


class Terms(NamedTuple):
    source: Source
    layout: Layout
    offsets: Positions  # each cell's range of positions; None for one cell that has them all
    order: Positions  # the row at each position; None if it is the position itself


class Factors(NamedTuple):
    """What each term is multiplied by. The layout has the terms' sizes, with strides of its own."""

    source: Factor
    layout: Layout
    stage: int  # the address of the staging kernel where one is used; 0 if there are no factors


class Target(NamedTuple):
    """Each output is (base + alpha * sum) / divisor. An output with no terms copies its base."""

    out: Result
    base: Result  # laid out as out, or None
    alpha: float
    alpha_imag: float
    complex_alpha: bool  # if so, outputs alternate between real and imaginary parts
    divisors: Floats  # None, or whole numbers: output i has number i // repeats % period
    repeats: int
    period: int
    fold: int  # 0 for the exact sum


class Share(NamedTuple):
    """The piece-th part of the terms of outputs first to last - 1."""

    first: int
    last: int
    piece: int
    pieces: int
    states: Words  # where this piece leaves its unrounded sums, if there are several


@portable
def offset_of(axes: Axes, number: int) -> int:
    if not is_given(axes.earlier):
        return number * axes.stride
    offset = number % axes.size * axes.stride
    number //= axes.size
    for axis in range(axes.earlier[0]):
        size = axes.earlier[1 + 2 * axis]
        offset += number % size * axes.earlier[2 + 2 * axis]
        number //= size
    return offset


@portable
def locate(layout: Layout, output: int) -> tuple[int, int, int]:
    """Return an output's (outer, cell, column)."""
    row = output // layout.columns
    return row // layout.cells, row % layout.cells, output % layout.columns


@portable
def origin_of(layout: Layout, outer: int, column: int) -> int:
    """Return the offset to which an output's term offsets are added."""
    return offset_of(layout.outer, outer) + column * layout.column_stride


@portable
def advance(layout: Layout, outer: int, cell: int, column: int) -> tuple[int, int, int]:
    """Wrap a column that has reached the end of its row."""
    if column < layout.columns:
        return outer, cell, column
    return (outer, cell + 1, 0) if cell + 1 < layout.cells else (outer + 1, 0, 0)


@portable
def part_of(start: int, stop: int, piece: int, pieces: int) -> tuple[int, int]:
    if pieces == 1:
        return start, stop
    return start + (stop - start) * piece // pieces, start + (stop - start) * (piece + 1) // pieces


@portable
def positions_of(terms: Terms, cell: int, share: Share) -> tuple[int, int]:
    """Return the range of positions that this share adds for a cell."""
    start, stop = 0, terms.layout.positions
    if is_given(terms.offsets):
        start, stop = np.int64(terms.offsets[cell]), np.int64(terms.offsets[cell + 1])  # type: ignore
    return part_of(start, stop, share.piece, share.pieces)


@portable
def term_offset(terms: Terms, position: int) -> int:
    if is_given(terms.order):
        return np.int64(terms.order[position]) * terms.layout.along.stride  # type: ignore
    return offset_of(terms.layout.along, position)
