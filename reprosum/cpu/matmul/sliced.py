"""An attempt in three passes over a region: pack and slice, multiply in float64, and prove."""

from typing import Any

import numpy as np

from reprosum._core.summation.slices import CHUNK, PLANE_NORMS, count_planes, plane_pairs
from reprosum.cpu.common.finish import finish_tile
from reprosum.cpu.matmul import gemm
from reprosum.cpu.matmul.attempt import (
    Array,
    Attempt,
    Product,
    Region,
    Shapes,
    carve,
    lines_of,
    packed_lines,
    pitch_of,
)
from reprosum.cpu.matmul.gemm import DEPTH, Rows
from reprosum.cpu.matmul.packing import multiply_planes, pack_panels, padded
from reprosum.cpu.matmul.proving import Partials, prove
from reprosum.cpu.matmul.slicing import Planes, pack, prepare
from reprosum.cpu.runtime import recording
from reprosum.cpu.runtime.elements import NATIVE_FLOAT64
from reprosum.cpu.sums.dot_products import dot_run


def _count_chunks(product: Product, level: int, rows: int, columns: int, length: int) -> int:
    """Chunks are worth their products' memory while that is less than the operands'."""
    if level or not product.uses_blas:
        return 1
    return max(min(length // CHUNK, length * (rows + columns) // (rows * columns)), 1)


def scratch_shapes(product: Product, level: int, sizes: tuple[int, int, int], span: int) -> Shapes:
    """Return the shapes of each side's planes and facts, the products, carried sums and panels."""
    (items, rows, columns), shapes = sizes, Shapes()
    for lines, is_right in (rows, False), (columns, True):
        planes = count_planes(level, is_right)
        shapes += [(planes, items, lines, pitch_of(span)), (PLANE_NORMS + planes, items, lines)]
    products = len(plane_pairs(level)) * _count_chunks(product, level, rows, columns, span)
    shapes += [(products, *sizes), (3 * (span < product.left.array.shape[-1]), *sizes)]
    return [*shapes, (0 if product.uses_blas else min(span, DEPTH) + 1, padded(columns))]


class PackedAttempt(Attempt):
    def __init__(
        self, product: Product, region: Region, level: int, span: int, scratch: Array
    ) -> None:
        super().__init__(product, region)
        self.level = level
        sizes = len(region.items), len(region.rows), len(region.columns)
        arrays = carve(scratch, scratch_shapes(product, level, sizes, span))
        *operands, self.products, carried, self.panels = arrays
        self.left, self.right = (
            Planes(values, facts, facts[0].size, values.shape[-1])
            for values, facts in (operands[:2], operands[2:])
        )
        self.is_packed = span >= self.length
        finish = finish_tile[product.encodings.result].address
        for start in range(0, self.length, span):
            stop = min(start + span, self.length)
            self._prepare(slice(start, stop))
            number, roundings = self._multiply(stop - start)
            between = None if self.is_packed else carried
            partials = Partials(
                self.products, number, level, roundings, between, start == 0, stop == self.length
            )
            arguments = product.target, finish, self.window, partials, self.left, self.right
            tolerated = self.size * partials.is_last
            self.left_open = self.by_lines(prove[()], arguments, self.products.size, tolerated)

    def _prepare(self, inner: slice) -> None:
        product, region, tasks = self.product, self.region, list[Any]()
        for matrices, rows, encoding, planes in (
            (product.right, region.columns, product.encodings.factor, self.right),
            (product.left, region.rows, product.encodings.source, self.left),
        ):
            lines, packer = lines_of(matrices, region, rows, inner), pack[encoding].address
            arguments = lines, packer, planes, self.level, planes is self.right
            tasks += [(*arguments, *cut) for cut in self.cuts(planes.lines, planes.values.size)]
        self.run(prepare[()], tasks)

    def _multiply(self, length: int) -> tuple[int, int]:
        """Fill the products that are not all zero. Return their number, and a term's roundings."""
        pairs = plane_pairs(self.level)
        chunk = -(-length // (len(self.products) // len(pairs)))
        if self.level and not recording.current():
            ours, theirs = (
                p.facts[PLANE_NORMS + 1 :].any(axis=(1, 2)) for p in (self.left, self.right)
            )
            pairs = [(i, j) for i, j in pairs if ours[i - 1] and theirs[j - 1]]
        work = [(i, j, start) for i, j in pairs for start in range(0, length, chunk)]
        for out, (i, j, start) in zip(self.products, work, strict=False):
            a, b = self.left.values[i], self.right.values[j]
            if not self.product.uses_blas:
                ours, paneller = Rows(a, self.left.pitch), pack_panels[NATIVE_FLOAT64].address
                arguments = (
                    ours,
                    packed_lines(b, length),
                    paneller,
                    out,
                    *out.shape[:2],
                    self.panels,
                )
                self.run(multiply_planes[()], [arguments])
                continue
            inner = slice(start, min(start + chunk, length))
            with np.errstate(all="ignore"):  # a line that is not finite spoils only its own entries
                np.matmul(a[..., inner], b[..., inner].mT, out=out)
        return len(work), chunk if self.product.uses_blas else gemm.roundings(length)

    def retry(self) -> None:
        if not self.is_packed:
            super().retry()
            return
        left, right = (
            packed_lines(side.values[0], self.length) for side in (self.left, self.right)
        )
        self.retry_with(dot_run[NATIVE_FLOAT64, NATIVE_FLOAT64], left, right)
