"""Tiles a matrix product, and for each tile packs, multiplies by the library's gemm and proves."""

import math
from typing import NamedTuple

import numpy as np

from reprosum._core.summation.slices import CHUNK, PLANE_NORMS, count_planes, plane_pairs
from reprosum._jobs.dtypes import is_integral
from reprosum._jobs.tiling import power_of_two_within, tiles_that_fit
from reprosum.cuda.common import walks
from reprosum.cuda.common.arrays import DeviceArray, empty
from reprosum.cuda.common.layout import KEEP_NAN, NOTHING, Shape, Target, Terms, View
from reprosum.cuda.matmul import proving, residues, slicing
from reprosum.cuda.matmul.lines import Planes
from reprosum.cuda.runtime.gpu import Owner, require_classical_products
from reprosum.cuda.runtime.jit import THREADS
from reprosum.cuda.runtime.teams import WARP
from reprosum.cuda.sums.ladder import team_for_open

# Scratch may take this many bytes, and as many as the operands.
SCRATCH_ALLOWANCE = 1 << 30
# A GPU multiplies by int8 if its float32 is at least this many times as fast as its float64.
SLOW_FLOAT64 = 16
# Even there, a matrix needs this inner length to repay the traffic of its int32 results, and this
# many products to repay a launch for each modulus. Both are estimates from published rates.
INTEGER_LENGTH, INTEGER_PRODUCTS = 64, 1 << 24

_INT8, _INT32, _FLOAT64 = map(np.dtype, (np.int8, np.int32, np.float64))


def _padded(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


class Scheme(NamedTuple):
    """How a product is packed, and how its inner dimension is chunked."""

    level: int
    moduli: int  # 0 for products in float64
    chunks: int
    length: int  # of a chunk

    def pitch(self, lines: int) -> int:
        return _padded(lines, WARP) if self.moduli else lines

    def planes(self, is_right: bool) -> int:
        return self.moduli or count_planes(self.level, is_right)

    def products(self) -> int:
        return self.moduli or len(plane_pairs(self.level))

    def scratch_bytes(self, items: int, rows: int, columns: int) -> int:
        (rows, columns), sizes = map(self.pitch, (rows, columns)), (1, 4) if self.moduli else (8, 8)
        lines = rows * self.planes(False) + columns * self.planes(True)
        packed = lines * (sizes[0] * self.length + 8 * PLANE_NORMS)
        return items * self.chunks * (packed + sizes[1] * self.products() * rows * columns)


def _scheme_for(left: DeviceArray, right: DeviceArray, out: DeviceArray) -> Scheme:
    length, widest = left.shape[-1], max(left.itemsize, right.itemsize)
    level, moduli = 2 if out.itemsize == 8 else int(widest == 8), 0
    is_large = length >= INTEGER_LENGTH and length * math.prod(out.shape[1:]) >= INTEGER_PRODUCTS
    if not level and is_large and out.gpu.context.float64_slowness >= SLOW_FLOAT64:
        moduli = residues.FEW if max(widest, out.itemsize) == 2 else residues.ALL
    chunks = max(length // (residues.CHUNK if moduli else CHUNK), 1)
    # The libraries' fastest kernels need such multiples.
    return Scheme(level, moduli, chunks, _padded(-(-length // chunks), WARP if moduli else 8))


def _side(
    lines: DeviceArray, scheme: Scheme, team: int, is_right: bool
) -> tuple[DeviceArray, Owner, slicing.Side]:
    """Return room for the planes of (item, line, inner) and their facts, and its description.

    The planes are (plane and item and chunk, line, inner).
    """
    (items, count, _), (item, line, element) = lines.shape, lines.strides
    (_, moduli, chunks, length), pitch = scheme, scheme.pitch(count)
    matrices, planes = items * chunks, scheme.planes(is_right)
    values = empty(lines, (planes * matrices, pitch, length), _INT8 if moduli else _FLOAT64)
    kinds, total = PLANE_NORMS + (0 if moduli else planes), matrices * count
    owner, facts = lines.gpu.scratch(8 * kinds * matrices * pitch)
    side = slicing.Side(
        Shape(total, count, chunks, items),
        View(lines.address, walks.code_of(lines.dtype), line, element * length, item, element),
        Planes(values.address, facts, matrices * pitch, pitch, length),
        _padded(total * team, THREADS),
    )
    return values, owner, side


def _multiply_planes(ours: DeviceArray, theirs: DeviceArray, scheme: Scheme) -> DeviceArray:
    """Return the products, (product and item and chunk, row, column)."""
    matrices, dtype = len(ours) // scheme.planes(False), _INT32 if scheme.moduli else _FLOAT64
    products = empty(ours, (scheme.products() * matrices, ours.shape[1], theirs.shape[1]), dtype)
    if not scheme.moduli:
        require_classical_products()
    if scheme.level == 0:  # each plane meets its counterpart
        ours.gpu.multiply(ours, theirs, products)
        return products
    for number, (i, j) in enumerate(plane_pairs(scheme.level)):
        chosen = (ours, i), (theirs, j), (products, number)
        ours.gpu.multiply(*[x[at * matrices : (at + 1) * matrices] for x, at in chosen])
    return products


def _direct_terms(left: DeviceArray, right: DeviceArray) -> Terms:
    """Describe each entry (column, row, item) as a dot product."""
    ours, theirs, length = walks.code_of(left.dtype), walks.code_of(right.dtype), left.shape[-1]
    return Terms(
        Shape(length, length, 1, 1),
        View(left.address, ours, 0, left.strides[1], left.strides[0], 0),
        View(0, ours, left.strides[2], 0, 0, 0),
        View(right.address, theirs, right.strides[1], 0, right.strides[0], 0),
        View(0, theirs, right.strides[2], 0, 0, 0),
        KEEP_NAN,
        0,
    )


def _by_columns(x: DeviceArray | None) -> View:
    if x is None:
        return NOTHING
    item, row, column = x.strides
    return View(x.address, walks.code_of(x.dtype), column, row, item, 0)


def _multiply_tile(
    left: DeviceArray,
    right: DeviceArray,
    base: DeviceArray | None,
    out: DeviceArray,
    scheme: Scheme,
) -> None:
    gpu, length, team = out.gpu, left.shape[-1], power_of_two_within(scheme.length // 4, WARP)
    ours, theirs = _side(left, scheme, team, False), _side(right, scheme, team, True)
    threads = ours[2].threads + theirs[2].threads
    gpu.launch(slicing.prepare, threads, ours[2], theirs[2], length, team, *scheme[:2])
    products = _multiply_planes(ours[0], theirs[0], scheme)
    shape = Shape(out.size, *out.shape[::-1])
    target = Target(shape, _by_columns(out), _by_columns(base), NOTHING, 1, 1, 0, False)
    partials = proving.Partials(
        products.address,
        scheme.products(),
        scheme.chunks,
        scheme.level,
        scheme.moduli > 0,
        max(left.itemsize, right.itemsize) < 8,
        not (is_integral(left.dtype) or is_integral(right.dtype)),
    )
    team = power_of_two_within(gpu.capacity // out.size, min(scheme.chunks, WARP))
    given = target, _direct_terms(left, right), partials, ours[2].planes, theirs[2].planes
    gpu.launch(proving.prove, out.size * team, *given, team, team_for_open(length, WARP))


def multiply(
    left: DeviceArray, right: DeviceArray, base: DeviceArray | None, out: DeviceArray
) -> None:
    """Write each entry of out, (item, row, column), from lines that are (item, line, inner)."""
    scheme, budget = _scheme_for(left, right, out), SCRATCH_ALLOWANCE + left.nbytes + right.nbytes
    if scheme.scratch_bytes(*out.shape) <= budget:
        _multiply_tile(left, right, base, out, scheme)
        return
    for tile in tiles_that_fit(
        out.shape,
        lambda *sizes: scheme.scratch_bytes(*sizes) <= budget,
        lambda items, rows, columns: 0 if items > 1 else 1 if rows >= columns else 2,
    ):
        own = None if base is None else base[tile]
        _multiply_tile(left[tile[:2]], right[tile[::2]], own, out[tile], scheme)
