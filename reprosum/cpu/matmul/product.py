"""A matrix product, or any region of one, as the kernels see it."""

from typing import NamedTuple

from reprosum._core.machine import portable
from reprosum.cpu.common.layout import Axes, Codes, Result, Source, offset_of
from reprosum.cpu.runtime.primitives import skip
from reprosum.cpu.runtime.room import Room
from reprosum.cpu.runtime.teams import NATIVE_SPEEDUP, OWN_POOL, count_tasks
from reprosum.cpu.runtime.vectors import LANES


class Lines(NamedTuple):
    """Some lines of each of a run of matrices: the left operand's rows, or the right's columns."""

    source: Source
    items: Axes
    first_item: int
    rows: int  # lines in each item
    row_stride: int
    length: int
    stride: int


class Window(NamedTuple):
    """Where a region's entries lie among the outputs."""

    first: int
    item_stride: int
    row_stride: int
    rows: int
    columns: int


class Bias(NamedTuple):
    """What is added to a region's entries. It need not be laid out as they are."""

    values: Result  # or None
    items: Axes
    first_item: int
    row_stride: int
    stride: int


class Entries(NamedTuple):
    """A region of the result."""

    out: Result
    window: Window
    bias: Bias


class Product(NamedTuple):
    room: Room
    left: Lines
    right: Lines
    entries: Entries
    items: int
    codes: Codes  # the source is the left operand
    base: Result  # the bias laid out as the result, once a pass has needed that
    team: int  # who works on each of its passes. OWN_POOL says that BLAS multiplies.


class Sizes(NamedTuple):
    items: int
    rows: int
    columns: int


@portable
def line_at(lines: Lines, item: int, row: int) -> Source:
    return skip(
        lines.source, offset_of(lines.items, lines.first_item + item) + row * lines.row_stride
    )


@portable
def stretch_of(lines: Lines, start: int, length: int) -> Lines:
    source = skip(lines.source, start * lines.stride)
    return Lines(
        source, lines.items, lines.first_item, lines.rows, lines.row_stride, length, lines.stride
    )


@portable
def bias_at(bias: Bias, item: int, row: int) -> Result:
    return skip(bias.values, offset_of(bias.items, bias.first_item + item) + row * bias.row_stride)


@portable
def pitch_of(length: int) -> int:
    """Pad a line to whole vectors, and to an odd number of them, to spread lines over the cache."""
    return (-(-length // LANES) | 1) * LANES


@portable
def parts_of(size: int, most: int) -> int:
    return -(-size // most)


@portable
def tasks_for(team: int, work: int) -> int:
    return count_tasks(work // NATIVE_SPEEDUP if team == OWN_POOL else work)
