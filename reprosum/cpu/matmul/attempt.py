"""What every attempt at a region of a matrix product has: its operands, and its open entries."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from reprosum._core.elementwise import arithmetic
from reprosum._core.summation.slices import PLANE_NORMS
from reprosum.cpu import elementwise
from reprosum.cpu.common import schedule
from reprosum.cpu.common.axes import coalesce
from reprosum.cpu.common.layout import Axes, Target, make_axes
from reprosum.cpu.matmul import patterns
from reprosum.cpu.matmul.plain_proof import Bias, Entries, Window
from reprosum.cpu.matmul.proving import retry
from reprosum.cpu.matmul.slicing import Lines, Planes, pack, prepare
from reprosum.cpu.runtime import pool, recording
from reprosum.cpu.runtime.elements import NATIVE_FLOAT64
from reprosum.cpu.runtime.jit import Compiled
from reprosum.cpu.runtime.vectors import LANES
from reprosum.cpu.sums.dot_products import dot_run
from reprosum.cpu.sums.passes import Encodings, make_finisher

Array = NDArray[Any]
Shapes = list[tuple[int, ...]]

# An entry costs about 8 times as much in a direct estimate as in a float64 product. Above this
# share of open entries, a few more products are cheaper.
RETRY_SHARE = 0.35
# Retrying an entry costs about as much as finding the patterns of this many lines.
LINES_A_RETRY = 2
# Lines that are not runs cost this many times as much to retry. Up to that many words are packed.
STRIDED_COST, MAX_PACKED = 8, 1 << 21


class Matrices(NamedTuple):
    """A batch of matrices of lines: the left operand, or the right one transposed."""

    array: Array  # (*batch, line, inner)
    items: Axes


def matrices_of(lines: Array) -> Matrices:
    items = coalesce(list(zip(lines.shape[:-2], lines.strides, strict=False)))
    return Matrices(lines, make_axes(items))


class Product(NamedTuple):
    left: Matrices
    right: Matrices
    bias: Matrices | None  # (*batch, row, column), with any strides
    target: Target  # its out is (item, row, column), and it has no base before with_base
    encodings: Encodings
    uses_blas: bool = False  # if not, each region runs on one thread

    def with_base(self) -> "Product":
        """Lay the bias out as the result, for the passes that finish any sum."""
        if self.bias is None or self.target.base is not None:
            return self
        base = self.bias.array
        if not base.flags.c_contiguous:
            base = recording.scratch(base.shape, base.dtype)
            elementwise.evaluate(arithmetic.times, base, [self.bias.array, 1.0, 1.0])
        return self._replace(target=self.target._replace(base=base))


class Region(NamedTuple):
    items: range
    rows: range
    columns: range

    def of(self, out: Array) -> Array:
        return out[tuple(slice(part.start, part.stop) for part in self)]


def pitch_of(length: int) -> int:
    """Pad a line to whole vectors, and to an odd number of them, to spread lines over the cache."""
    return (-(-length // LANES) | 1) * LANES


def words_for(shapes: Shapes) -> int:
    return sum(math.prod(shape) + LANES for shape in shapes)


def carve(scratch: Array, shapes: Shapes) -> list[Array]:
    arrays, start = [], 0
    for shape in shapes:
        arrays.append(scratch[start : start + math.prod(shape)].reshape(shape))
        start += -(-math.prod(shape) // LANES) * LANES
    return arrays


def lines_of(matrices: Matrices, region: Region, rows: range, inner: slice = slice(None)) -> Lines:
    view = matrices.array[..., rows.start : rows.stop, inner]
    row_stride, stride = view.strides[-2:]
    return Lines(
        view, matrices.items, region.items.start, len(rows), row_stride, view.shape[-1], stride
    )


def packed_lines(plane: Array, length: int) -> Lines:
    item_stride, row_stride, stride = plane.strides
    return Lines(plane, Axes(1, item_stride, None), 0, plane.shape[1], row_stride, length, stride)


def _bias_of(bias: Matrices | None, region: Region) -> Bias:
    if bias is None:
        return Bias(None, make_axes([]), 0, 0, 0)
    corner = bias.array[..., region.rows.start :, region.columns.start :]
    return Bias(corner, bias.items, region.items.start, *corner.strides[-2:])


class Attempt:
    """Writes each entry of a region or marks it open; `left_open` says how many are."""

    left_open: int

    def __init__(self, product: Product, region: Region) -> None:
        self.product, self.region = product, region
        _, height, width = product.target.out.shape
        first = (region.items.start * height + region.rows.start) * width + region.columns.start
        self.window = Window(first, height * width, width, len(region.rows), len(region.columns))
        self.entries = Entries(product.target.out, self.window, _bias_of(product.bias, region))
        self.size, self.length = math.prod(map(len, region)), product.left.array.shape[-1]
        self.most_to_retry = math.ceil(RETRY_SHARE * self.size)

    def run(self, kernel: Compiled, tasks: list[Any], tolerated: int = 0) -> int:
        if self.product.uses_blas:
            recording.spoil()
            # BLAS needs the cores next.
            return sum(pool.run_all(kernel.run, tasks, may_share=False))
        return sum(recording.launch(kernel, [task], tolerated) for task in tasks)

    def cuts(self, lines: int, work: int) -> list[tuple[int, int]]:
        tasks = schedule.count_tasks(work) if self.product.uses_blas else 1
        return schedule.even_cuts(0, lines, min(tasks, lines))

    def by_lines(self, kernel: Compiled, arguments: Any, work: int, tolerated: int = 0) -> int:
        cuts = self.cuts(len(self.region.items) * len(self.region.rows), work)
        return self.run(kernel, [(*arguments, *cut) for cut in cuts], tolerated)

    def settle_by_pattern(self) -> None:
        """Settle exact zeros and infinities, if so many entries are open that this may repay."""
        (source, result, factor), (items, rows, columns) = self.product.encodings, self.region
        assert factor is not None
        few = (len(rows) + len(columns) + self.size // len(items) // 64) // LINES_A_RETRY
        if source.kind != "f" or factor.kind != "f":  # a long integer may be packed as NaN
            few = self.size
        if self.left_open > few * len(items) or recording.is_wanted():
            sides = (
                patterns.Side(lines, pack[encoding].address, patterns.scratch_for(lines))
                for lines, encoding in zip(self.operands(), (source, factor), strict=True)
            )
            arguments = self.entries, len(items), *sides, patterns.describe[()].address, few
            settle = patterns.settle_by_pattern[result]
            is_slow = self._is_strided() and not self._should_pack()
            tolerated = self.most_to_retry // (STRIDED_COST if is_slow else 1) + 1
            self.left_open = self.run(settle, [arguments], tolerated)

    def operands(self) -> tuple[Lines, Lines]:
        left, right, region = self.product.left, self.product.right, self.region
        return lines_of(left, region, region.rows), lines_of(right, region, region.columns)

    def _is_strided(self) -> bool:
        return any(side.array.strides[-1] != side.array.itemsize for side in self.product[:2])

    def _should_pack(self) -> bool:
        lines = len(self.region.items) * (len(self.region.rows) + len(self.region.columns))
        return self._is_strided() and self.left_open > lines and lines * self.length <= MAX_PACKED

    def _packed(self, lines: Lines, encoding: Any) -> Lines:
        count, pitch = len(self.region.items) * lines.rows, pitch_of(self.length)
        values = recording.scratch((len(self.region.items), lines.rows, pitch), np.float64)
        planes = Planes(values, recording.scratch((PLANE_NORMS, count), np.float64), count, pitch)
        self.run(prepare[()], [(lines, pack[encoding].address, planes, 0, False, 0, count)])
        return packed_lines(values, self.length)

    def retry(self) -> None:
        """Estimate the open entries one by one."""
        (source, _, factor), (left, right) = self.product.encodings, self.operands()
        if self._should_pack():
            left, right = self._packed(left, source), self._packed(right, factor)
            source = factor = NATIVE_FLOAT64
        self.retry_with(dot_run[source, factor], left, right)

    def retry_with(self, dot: Compiled, left: Lines, right: Lines) -> None:
        encodings = self.product.encodings
        arguments = self.entries, make_finisher(encodings), dot.address, left, right
        work = self.size + self.left_open * self.length
        self.left_open = self.by_lines(retry[encodings.result], arguments, work)
