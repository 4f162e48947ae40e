"""Tiles a matrix product, and for each tile slices, multiplies in float64 and proves."""

import math
from typing import NamedTuple

import numpy as np

from reprosum._core.summation.slices import CHUNK, PLANE_NORMS, count_planes, plane_pairs
from reprosum._jobs.dtypes import is_integral
from reprosum._jobs.tiling import power_of_two_within, tiles_that_fit
from reprosum.cuda.common import walks
from reprosum.cuda.common.arrays import DeviceArray, empty
from reprosum.cuda.common.layout import NOTHING, Shape, Target, View
from reprosum.cuda.matmul import proving, slicing
from reprosum.cuda.runtime.recording import Gemm
from reprosum.cuda.runtime.teams import WARP
from reprosum.cuda.sums.ladder import Work

# Scratch may take this many bytes, and as many as the operands.
SCRATCH_ALLOWANCE = 1 << 30
# Chunks are padded to a multiple of this, which the libraries' fastest kernels need.
_ALIGNMENT = 8


class Scheme(NamedTuple):
    """How a product is sliced, and how its inner dimension is chunked."""

    level: int
    chunks: int
    length: int  # of a chunk

    def scratch_bytes(self, items: int, rows: int, columns: int) -> int:
        planes = rows * count_planes(self.level, False) + columns * count_planes(self.level, True)
        words = planes * (self.length + PLANE_NORMS) + len(plane_pairs(self.level)) * rows * columns
        return 8 * items * self.chunks * words


def _prepare(
    lines: DeviceArray, scheme: Scheme, is_right: bool
) -> tuple[DeviceArray, DeviceArray, slicing.Planes]:
    """Return the planes of (item, line, inner), their facts, and how a kernel knows both."""
    (items, count, length), (item, line, element) = lines.shape, lines.strides
    shape, planes = (items * scheme.chunks, count), count_planes(scheme.level, is_right)
    values = empty(lines, (planes, *shape, scheme.length), np.float64)
    facts = empty(lines, (PLANE_NORMS + planes, *shape), np.float64)
    described = slicing.Planes(values.address, facts.address, math.prod(shape), scheme.length)
    code, team = walks.code_of(lines.dtype), power_of_two_within(scheme.length // 4, WARP)
    lines.gpu.launch(
        slicing.prepare,
        described.lines * team,
        Shape(described.lines, count, scheme.chunks, items),
        View(lines.address, code, line, element * scheme.length, item, element),
        length,
        described,
        team,
        scheme.level,
        is_right,
    )
    return values, facts, described


def _attempt(
    left: DeviceArray,
    right: DeviceArray,
    out: DeviceArray,
    base: DeviceArray | None,
    scheme: Scheme,
) -> None:
    gpu, (items, rows, columns), pairs = out.gpu, out.shape, plane_pairs(scheme.level)
    ours, theirs = _prepare(left, scheme, False), _prepare(right, scheme, True)
    products = empty(out, (len(pairs), items * scheme.chunks, rows, columns), np.float64)
    for number, (i, j) in enumerate(pairs):
        addresses = ours[0][i].address, theirs[0][j].address, products[number].address
        product = Gemm(*addresses, items * scheme.chunks, rows, columns, scheme.length)
        gpu.multiply(product, (ours[0].owner, theirs[0].owner, products.owner))
    views = [
        walks.unjoined(None if x is None else x[None].transpose([3, 2, 1, 0])) for x in (out, base)
    ]
    target = Target(
        Shape(out.size, columns, rows, items), views[0], views[1], NOTHING, 1, 1, 0, False
    )
    holds_floats = not (is_integral(left.dtype) or is_integral(right.dtype))
    partials = proving.Partials(
        products.address, len(pairs), scheme.chunks, scheme.level, holds_floats
    )
    team = power_of_two_within(gpu.capacity // out.size, min(scheme.chunks, WARP))
    gpu.launch(proving.prove, out.size * team, target, partials, ours[2], theirs[2], team)


def multiply(left: DeviceArray, right: DeviceArray, work: Work) -> None:
    """Write each entry of work.out, (item, row, column), or mark it open."""
    level = 2 if work.out.itemsize == 8 else 0 if work.overflow_free else 1
    chunks = max(left.shape[-1] // CHUNK, 1)
    scheme = Scheme(level, chunks, -(-left.shape[-1] // (chunks * _ALIGNMENT)) * _ALIGNMENT)
    budget = SCRATCH_ALLOWANCE + left.nbytes + right.nbytes
    for tile in tiles_that_fit(
        work.out.shape,
        lambda *sizes: scheme.scratch_bytes(*sizes) <= budget,
        lambda items, rows, columns: 0 if items > 1 else 1 if rows >= columns else 2,
    ):
        base = None if work.base is None else work.base[tile]
        _attempt(left[tile[:2]], right[tile[::2]], work.out[tile], base, scheme)
