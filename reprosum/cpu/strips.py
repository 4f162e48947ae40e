"""Multiplies in float64 on one thread, a strip of entries at a time.

The left matrix comes as lines. The right one comes as panels: each WIDTH of its lines, transposed.
"""

from typing import Any, NamedTuple

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features

from reprosum._core.machine import emit_llvm, portable
from reprosum.cpu.lanes import LANES, emit_broadcast
from reprosum.cpu.primitives import (
    INT64,
    Emit,
    Floats,
    as_floats,
    prefetch,
    primitive,
    skip,
    stack_words,
)

_CHOSEN = numba.config.CPU_FEATURES
_FEATURES = set((get_host_cpu_features() if _CHOSEN is None else _CHOSEN).split(","))
# The strip's shape suits these CPUs. Others have better kernels, or matrix units, behind BLAS.
RIVALS_BLAS = {"+avx2", "+fma"} <= _FEATURES

# A strip's sums fill twelve registers, and its panel of the right matrix half of a 32 KB cache.
_ROWS = 6
WIDTH = 16 if "+avx512f" in _FEATURES else LANES
DEPTH = 2048 // WIDTH
# This much of the left matrix stays in the next cache while the panels pass.
BLOCK_ROWS = 16 * _ROWS


class Rows(NamedTuple):
    first: Floats
    pitch: int


@primitive
def _add_strip(sums: Any, lines: Any, panel: Any, sizes: Any) -> tuple[Any, Emit]:
    """Add lines @ panel to _ROWS x WIDTH sums, or if it is the first, store it.

    sizes is (lines, depth, is_first). Past that many lines, the last is repeated.
    """
    vector = ir.VectorType(ir.DoubleType(), WIDTH)

    def emit(context: Any, builder: Any, *values: Any) -> None:
        def at(floats: Any, number: Any, pitch: Any) -> Any:
            start = builder.gep(floats, [builder.mul(number, pitch)])
            return builder.bitcast(start, vector.as_pointer())

        (out, out_pitch), (left, pitch), (count, depth, is_first) = (
            cgutils.unpack_tuple(builder, values[i]) for i in (0, 1, 3)
        )
        rows = [left]
        for row in range(1, _ROWS):
            is_real = builder.icmp_signed(">", count, INT64(row))
            rows.append(builder.select(is_real, builder.gep(rows[-1], [pitch]), rows[-1]))
        totals = [cgutils.alloca_once_value(builder, vector(0.0)) for _ in rows]
        with cgutils.for_range(builder, depth) as loop:
            y = builder.load(at(values[2], loop.index, INT64(WIDTH)), align=8)
            for row, total in zip(rows, totals, strict=True):
                x = emit_broadcast(builder, builder.load(builder.gep(row, [loop.index])), WIDTH)
                builder.store(emit_llvm("fmuladd")(builder, x, y, builder.load(total)), total)
        places = [at(out, INT64(row), out_pitch) for row in range(_ROWS)]
        with builder.if_then(builder.not_(is_first)):
            for place, total in zip(places, totals, strict=True):
                builder.store(
                    builder.fadd(builder.load(place, align=8), builder.load(total)), total
                )
        for place, total in zip(places, totals, strict=True):
            builder.store(builder.load(total), place, align=8)

    return types.none, emit


@portable
def add_block(
    out: Floats, lines: Rows, panels: Floats, rows: int, columns: int, depth: int, is_first: bool
) -> None:
    """Add the product of some lines and of panels, both this deep, to contiguous entries."""
    edge = as_floats(stack_words(_ROWS * WIDTH))
    for column in range(0, columns, WIDTH):
        width, panel = min(WIDTH, columns - column), skip(panels, column * depth)
        for row in range(0, rows, _ROWS):
            height, corner = min(_ROWS, rows - row), skip(out, row * columns + column)
            is_whole = height == _ROWS and width == WIDTH
            for i in range(_ROWS):
                prefetch(corner, 8 * (i * columns + WIDTH - 1))
            sums = Rows(corner, columns) if is_whole else Rows(edge, WIDTH)
            strip = Rows(skip(lines.first, row * lines.pitch), lines.pitch)
            _add_strip(sums, strip, panel, (height, depth, is_first or not is_whole))
            for i in range(0 if is_whole else height):
                for j in range(width):
                    at = i * columns + j
                    corner[at] = edge[i * WIDTH + j] + (0.0 if is_first else corner[at])


@portable
def roundings(length: int) -> int:
    """Return the most that a term meets: in a sum of DEPTH terms, then in the sum of such sums."""
    return min(length, DEPTH) + (length - 1) // DEPTH
