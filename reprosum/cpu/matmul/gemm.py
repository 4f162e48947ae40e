"""Multiplies in float64 on one thread, a strip of entries at a time.

The left matrix comes as lines. The right one comes as panels: each WIDTH of its lines, transposed.
"""

import itertools
from typing import NamedTuple

import numba
from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba import types

from reprosum._core.machine import emit_llvm, portable
from reprosum._core.numba_internals import cgutils, get_host_cpu_features
from reprosum.cpu.runtime.primitives import (
    INT64,
    Context,
    Definition,
    Floats,
    NumbaType,
    as_floats,
    prefetch,
    primitive,
    skip,
    stack_words,
)
from reprosum.cpu.runtime.vectors import LANES, emit_broadcast

_CHOSEN = numba.config.CPU_FEATURES
_FEATURES = set((get_host_cpu_features() if _CHOSEN is None else _CHOSEN).split(","))
# The strip's shape suits these CPUs. Others have better kernels, or matrix units, behind BLAS.
SUITS_THIS_CPU = {"+avx2", "+fma"} <= _FEATURES

# A strip's sums fill three quarters of the registers, and a panel half of a 32 KB cache.
STRIP_ROWS = 6
WIDTH, _PANELS = (16, 2) if "+avx512f" in _FEATURES else (LANES, 1)
DEPTH = 2048 // WIDTH
# This much of the left matrix stays in the next cache while the panels pass.
CACHED_ROWS = 16 * STRIP_ROWS


class Strip(NamedTuple):
    first: Floats
    pitch: int


@primitive
def _add_strip(sums: NumbaType, lines: NumbaType, panel: NumbaType, sizes: NumbaType) -> Definition:
    """Add lines @ panels to STRIP_ROWS rows of sums, or if it is the first, store it.

    sizes is (lines, columns, depth, is_first). Past that many lines, the last is repeated.
    It fills one panel's columns if those are enough, and otherwise _PANELS panels'.
    """
    vector = ir.VectorType(ir.DoubleType(), WIDTH)

    def emit_for(panels: int, builder: IRBuilder, *values: Value) -> None:
        def at(floats: Value, number: Value, pitch: Value) -> Value:
            return builder.gep(floats, [builder.mul(number, pitch)])

        def vector_at(floats: Value, number: Value) -> Value:
            return builder.gep(builder.bitcast(floats, vector.as_pointer()), [number])

        (out, out_pitch), (left, pitch), (count, _, depth, is_first) = (
            cgutils.unpack_tuple(builder, values[i]) for i in (0, 1, 3)
        )
        rows = [left]
        for row in range(1, STRIP_ROWS):
            is_real = builder.icmp_signed(">", count, INT64(row))
            rows.append(builder.select(is_real, builder.gep(rows[-1], [pitch]), rows[-1]))
        cells = list(itertools.product(range(STRIP_ROWS), range(panels)))
        totals = [cgutils.alloca_once_value(builder, vector(0.0)) for _ in cells]
        starts = [at(values[2], depth, INT64(i * WIDTH)) for i in range(panels)]
        with cgutils.for_range(builder, depth) as loop:
            ys = [builder.load(vector_at(start, loop.index), align=8) for start in starts]
            for (row, i), total in zip(cells, totals, strict=True):
                x = builder.load(builder.gep(rows[row], [loop.index]))
                terms = emit_broadcast(builder, x, WIDTH), ys[i], builder.load(total)
                builder.store(emit_llvm("fmuladd")(builder, *terms), total)
        places = [vector_at(at(out, INT64(row), out_pitch), INT64(i)) for row, i in cells]
        with builder.if_then(builder.not_(is_first)):
            for place, total in zip(places, totals, strict=True):
                builder.store(
                    builder.fadd(builder.load(place, align=8), builder.load(total)), total
                )
        for place, total in zip(places, totals, strict=True):
            builder.store(builder.load(total), place, align=8)

    def emit(context: Context, builder: IRBuilder, *values: Value) -> None:
        if _PANELS == 1:
            emit_for(1, builder, *values)
            return
        needs_more = builder.icmp_signed(">", builder.extract_value(values[3], 1), INT64(WIDTH))
        with builder.if_else(needs_more) as branches:
            for branch, panels in zip(branches, (_PANELS, 1), strict=True):
                with branch:
                    emit_for(panels, builder, *values)

    return types.none, emit


@portable
def add_product(
    out: Floats,
    lines: Strip,
    panels: Floats,
    rows: int,
    columns: int,
    depth: int,
    is_first: bool,
    has_room: bool,
) -> None:
    """Add the product of some lines and of panels, both this deep, to contiguous entries.

    With has_room, the columns are whole panels, and rows up to a whole strip may be overwritten.
    """
    edge = Strip(as_floats(stack_words(STRIP_ROWS * _PANELS * WIDTH)), _PANELS * WIDTH)
    for column in range(0, columns, _PANELS * WIDTH):
        width, panel = min(_PANELS * WIDTH, columns - column), skip(panels, column * depth)
        for row in range(0, rows, STRIP_ROWS):
            height, corner = min(STRIP_ROWS, rows - row), skip(out, row * columns + column)
            is_whole = has_room or (height == STRIP_ROWS and width % WIDTH == 0)
            for i in range(STRIP_ROWS):
                for j in range(LANES - 1, _PANELS * WIDTH, LANES):
                    prefetch(corner, 8 * (i * columns + j))
            sums = Strip(corner, columns) if is_whole else edge
            strip = Strip(skip(lines.first, row * lines.pitch), lines.pitch)
            _add_strip(sums, strip, panel, (height, width, depth, is_first or not is_whole))
            for i in range(0 if is_whole else height):
                for j in range(width):
                    at = i * columns + j
                    corner[at] = edge.first[i * edge.pitch + j] + (0.0 if is_first else corner[at])


@portable
def roundings(length: int) -> int:
    """Return the most roundings that a term meets: in a sum of DEPTH, then in the sum of those."""
    return min(length, DEPTH) + (length - 1) // DEPTH
