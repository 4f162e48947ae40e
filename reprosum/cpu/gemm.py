"""One attempt at a block of a matrix product: slice, multiply in float64, and prove."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from reprosum._core.estimate import OPEN
from reprosum._core.formats import NOT_A_NUMBER, special_bits
from reprosum._core.slices import CHUNK, DROPPED, PLANE_NORMS, count_planes, plane_pairs
from reprosum.cpu import pool, schedule
from reprosum.cpu.elements import NATIVE_FLOAT64
from reprosum.cpu.finish import finish_tile
from reprosum.cpu.lanes import LANES
from reprosum.cpu.layout import Axes, Target
from reprosum.cpu.passes import Encodings, make_finisher
from reprosum.cpu.products import dot_run
from reprosum.cpu.proving import Partials, Window, prove, retry
from reprosum.cpu.slicing import Lines, Planes, pack, prepare
from reprosum.cpu.small_gemm import multiply_small

Array = NDArray[Any]


class Matrices(NamedTuple):
    """A batch of matrices of lines: the left operand, or the right one transposed."""

    array: Array  # (*batch, line, inner)
    items: Axes


class Product(NamedTuple):
    left: Matrices
    right: Matrices
    target: Target  # its out is (item, row, column)
    encodings: Encodings
    is_small: bool  # if so, a block runs on one thread and without BLAS


class Block(NamedTuple):
    items: range
    rows: range
    columns: range

    def of(self, out: Array) -> Array:
        return out[tuple(slice(part.start, part.stop) for part in self)]


def _pitch(length: int) -> int:
    """Pad a line to whole vectors, and to an odd number of them, to spread lines over the cache."""
    return (-(-length // LANES) | 1) * LANES


def _count_chunks(product: Product, level: int, rows: int, columns: int, length: int) -> int:
    """Chunks are worth their products' memory while that is less than the operands'."""
    if level or product.is_small:
        return 1
    return max(min(length // CHUNK, length * (rows + columns) // (rows * columns)), 1)


def _shapes(
    product: Product, level: int, sizes: tuple[int, int, int], panel: int
) -> list[tuple[int, ...]]:
    """Return the shapes of each operand's planes and facts, the products, and the carried sums."""
    (items, rows, columns), shapes = sizes, list[tuple[int, ...]]()
    for lines, is_right in (rows, False), (columns, True):
        planes = count_planes(level, is_right)
        shapes += [(planes, items, lines, _pitch(panel)), (PLANE_NORMS + planes, items, lines)]
    products = len(plane_pairs(level)) * _count_chunks(product, level, rows, columns, panel)
    return [*shapes, (products, *sizes), (3 * (panel < product.left.array.shape[-1]), *sizes)]


def scratch_words(product: Product, level: int, sizes: tuple[int, int, int], panel: int) -> int:
    return sum(math.prod(shape) + LANES for shape in _shapes(product, level, sizes, panel))


def _carve(scratch: Array, shapes: list[tuple[int, ...]]) -> list[Array]:
    arrays, start = [], -scratch.ctypes.data // 8 % LANES
    for shape in shapes:
        arrays.append(scratch[start : start + math.prod(shape)].reshape(shape))
        start += -(-math.prod(shape) // LANES) * LANES
    return arrays


def _lines(matrices: Matrices, block: Block, rows: range, inner: slice) -> Lines:
    view = matrices.array[..., rows.start : rows.stop, inner]
    row_stride, stride = view.strides[-2:]
    return Lines(
        view, matrices.items, block.items.start, len(rows), row_stride, view.shape[-1], stride
    )


class Attempt:
    """Writes each entry of a block or marks it open; `left_open` says how many are."""

    def __init__(
        self, product: Product, block: Block, level: int, panel: int, scratch: Array
    ) -> None:
        self.product, self.block, self.level = product, block, level
        _, height, width = product.target.out.shape
        first = (block.items.start * height + block.rows.start) * width + block.columns.start
        self.window = Window(first, height * width, width, len(block.rows), len(block.columns))
        sizes = len(block.items), len(block.rows), len(block.columns)
        *operands, self.products, carried = _carve(scratch, _shapes(product, level, sizes, panel))
        self.left, self.right = (
            Planes(values, facts, facts[0].size, values.shape[-1])
            for values, facts in (operands[:2], operands[2:])
        )
        self.length = product.left.array.shape[-1]
        self.is_packed = panel >= self.length
        finish = finish_tile[product.encodings.result].address
        has_nan: list[Any] = [False, False]
        for start in range(0, self.length, panel):
            stop = min(start + panel, self.length)
            self._prepare(slice(start, stop))
            number, longest = self._multiply(stop - start)
            between = None if self.is_packed else carried
            partials = Partials(
                self.products, number, level, longest, between, start == 0, stop == self.length
            )
            arguments = product.target, finish, self.window, partials, self.left, self.right
            self.left_open = self._by_lines(prove[()].run, arguments, self.products.size)
            for side, planes in enumerate((self.left, self.right)):
                has_nan[side] |= np.isnan(planes.facts[DROPPED])
        if self.left_open:
            self._write_nan(*has_nan)

    def _run(self, kernel: Callable[[Any], int], tasks: list[Any]) -> int:
        return sum(map(kernel, tasks) if self.product.is_small else pool.run_all(kernel, tasks))

    def _cuts(self, lines: int, work: int) -> list[tuple[int, int]]:
        tasks = 1 if self.product.is_small else schedule.count_tasks(work)
        return schedule.even_cuts(0, lines, min(tasks, lines))

    def _by_lines(self, kernel: Callable[[Any], int], arguments: tuple[Any, ...], work: int) -> int:
        return self._run(kernel, [(*arguments, *cut) for cut in self._cuts(self.left.lines, work)])

    def _prepare(self, inner: slice) -> None:
        product, block, tasks = self.product, self.block, list[Any]()
        for matrices, rows, encoding, planes in (
            (product.right, block.columns, product.encodings.factor, self.right),
            (product.left, block.rows, product.encodings.source, self.left),
        ):
            lines, packer = _lines(matrices, block, rows, inner), pack[encoding].address
            arguments = lines, packer, planes, self.level, planes is self.right
            tasks += [(*arguments, *cut) for cut in self._cuts(planes.lines, planes.values.size)]
        self._run(prepare[()].run, tasks)

    def _multiply(self, length: int) -> tuple[int, int]:
        """Fill the products that are not all zero. Return their number and greatest length."""
        pairs = plane_pairs(self.level)
        chunk = -(-length // (len(self.products) // len(pairs)))
        if self.level:
            ours, theirs = (
                p.facts[PLANE_NORMS + 1 :].any(axis=(1, 2)) for p in (self.left, self.right)
            )
            pairs = [(i, j) for i, j in pairs if ours[i - 1] and theirs[j - 1]]
        work = [(i, j, start) for i, j in pairs for start in range(0, length, chunk)]
        for out, (i, j, start) in zip(self.products, work, strict=False):
            a, b = self.left.values[i], self.right.values[j]
            if self.product.is_small:
                multiply_small[()].run((a, b, out, *out.shape, length, self.left.pitch))
                continue
            inner = slice(start, min(start + chunk, length))
            with np.errstate(all="ignore"):  # a line that is not finite spoils only its own entries
                np.matmul(a[..., inner], b[..., inner].mT, out=out)
        return len(work), chunk

    def _write_nan(self, in_rows: Array, in_columns: Array) -> None:
        """Settle the lines that hold a NaN, unless it stands for a long integer."""
        source, result, factor = self.product.encodings
        is_float = source.kind == "f" and factor is not None and factor.kind == "f"
        if is_float and (in_rows.any() or in_columns.any()):
            out = self.block.of(self.product.target.out).view(f"i{result.bits // 8}")
            out[in_rows[:, :, None] | in_columns[:, None, :]] = special_bits(
                NOT_A_NUMBER, result.format
            )
            self.left_open = int(np.count_nonzero(out == OPEN))

    def retry(self) -> None:
        """Estimate the open entries one by one."""
        product, block, encodings = self.product, self.block, self.product.encodings
        if self.is_packed:
            dot = dot_run[NATIVE_FLOAT64, NATIVE_FLOAT64]
            left, right = (
                Lines(
                    p.values,
                    Axes(len(block.items), p.values.strides[1], None),
                    0,
                    0,
                    8 * p.pitch,
                    self.length,
                    8,
                )
                for p in (self.left, self.right)
            )
        else:
            dot = dot_run[encodings.source, encodings.factor]
            left = _lines(product.left, block, block.rows, slice(None))
            right = _lines(product.right, block, block.columns, slice(None))
        arguments = product.target, make_finisher(encodings), self.window, dot.address, left, right
        work = self.products[0].size + self.left_open * self.length
        self.left_open = self._by_lines(retry[encodings.result].run, arguments, work)
