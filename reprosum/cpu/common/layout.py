"""What a pass is told: where each output's terms lie, what to do with the sum, and its share.

Outputs are numbered in C order of (outer, cell, column), and are contiguous. Offsets and strides
are in bytes.
"""

from typing import Annotated, Any, NamedTuple

import numpy as np

from reprosum._core.machine import portable
from reprosum.cpu.runtime.primitives import Floats, Words, is_given, no_floats
from reprosum.cpu.runtime.room import Room
from reprosum.cpu.runtime.teams import part_of
from reprosum.cpu.runtime.views import CODES

Source = Annotated[Any, "source"]
Factor = Annotated[Any, "factor"]
Index = Annotated[Any, "index"]
Result = Annotated[Any, "result"]
Positions = Annotated[Any, "position"]

SHORT_POSITIONS, LONG_POSITIONS = CODES[np.dtype(np.uint32)], CODES[np.dtype(np.int64)]


class Axes(NamedTuple):
    """Axes walked as one, in C order."""

    size: int  # of the last axis
    stride: int
    earlier: Words  # None, or their number and then each one's size and stride, last first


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
    """Where the outputs go, and what is done to each sum.

    Each output is (base + alpha * sum) / divisor. An output with no terms copies its base.
    """

    out: Result
    base: Result  # laid out as out, or None
    alpha: float
    alpha_imag: float
    complex_alpha: int  # if 1, outputs alternate between real and imaginary parts
    divisors: Floats  # None, or whole numbers: output i has number i // repeats % period
    repeats: int
    period: int
    fold: int  # 0 for the exact sum


class Codes(NamedTuple):
    """The encodings of a job's arrays, as runtime/views.py numbers them."""

    source: int
    result: int
    factor: int  # 0 if there are no factors
    position: int


class Work(NamedTuple):
    """All that is needed to write some outputs."""

    room: Room
    terms: Terms
    target: Target
    factors: Factors
    codes: Codes
    outputs: int


class Share(NamedTuple):
    """The piece-th part of the terms of outputs first to last - 1."""

    first: int
    last: int
    piece: int
    pieces: int
    states: Words  # where this piece leaves its unrounded sums, if there are several


@portable
def unscaled_target(out: Result, base: Result, fold: int) -> Target:
    return Target(out, base, 1.0, 0.0, 0, no_floats(), 1, 1, fold)


@portable
def work_on(room: Room, terms: Terms, target: Target, codes: Codes, outputs: int) -> Work:
    """Return a Work in which any factors are the terms themselves."""
    return Work(room, terms, target, Factors(terms.source, terms.layout, 0), codes, outputs)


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
def start_of(offsets: Positions, cell: int) -> int:
    return np.int64(offsets[cell])  # type: ignore[return-value]


@portable
def positions_of(terms: Terms, cell: int, share: Share) -> tuple[int, int]:
    """Return the range of positions that this share adds for a cell."""
    start, stop = 0, terms.layout.positions
    if is_given(terms.offsets):
        start, stop = start_of(terms.offsets, cell), start_of(terms.offsets, cell + 1)
    return part_of(start, stop, share.piece, share.pieces)


@portable
def term_offset(terms: Terms, position: int) -> int:
    if is_given(terms.order):
        return np.int64(terms.order[position]) * terms.layout.along.stride  # type: ignore
    return offset_of(terms.layout.along, position)
