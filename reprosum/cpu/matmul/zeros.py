"""Multiplies lines that are mostly zeros, such as bags of words, by their other elements alone."""

from reprosum._core.formats import is_finite
from reprosum._core.machine import multiply_add, portable
from reprosum.cpu.common.layout import Source
from reprosum.cpu.matmul.gemm import WIDTH
from reprosum.cpu.matmul.packing import panel_at
from reprosum.cpu.matmul.plain_proof import Sums
from reprosum.cpu.matmul.product import Lines, line_at
from reprosum.cpu.runtime import inexact
from reprosum.cpu.runtime.elements import MASK_BITS, item_size, nonzero_mask, read
from reprosum.cpu.runtime.jit import kernel
from reprosum.cpu.runtime.primitives import Floats, count_ones, prefetch, skip, trailing_zeros
from reprosum.cpu.runtime.shared import Setting
from reprosum.cpu.runtime.vectors import LANES, broadcast, load, store

# An element costs about this many times as much here as in the dense kernel.
COST = Setting("cost of a sparse element", 12)
_SAMPLES = 16
_RUNS_AHEAD = 4
DECLINED, EXACT, ROUNDED = range(3)


@portable
def _is_mostly_zeros(origin: Source, runs: int, stride: int, length: int) -> bool:
    """Say whether some stretches along the diagonal are mostly zeros. Either answer is safe."""
    found = 0
    for n in range(_SAMPLES):
        along = n * (length - MASK_BITS) // _SAMPLES * item_size(origin)
        found += count_ones(nonzero_mask(origin, n * runs // _SAMPLES * stride + along))
    return found * COST.value < _SAMPLES * MASK_BITS


@kernel("source")
def add_sparse_product(
    lines: Lines,
    item: int,
    top: int,
    rows: int,
    panels: Floats,
    sums: Sums,
    is_first: bool,
) -> int:
    """Add those lines times the panels to the sums, unless they are dense.

    The matrix is read in the order of its memory, in runs along its lines or across them.
    """
    origin, size, depth = line_at(lines, item, top), item_size(lines.source), lines.length
    is_along = lines.stride == size
    runs, stride, length = (
        (rows, lines.row_stride, depth) if is_along else (depth, lines.stride, rows)
    )
    if length < MASK_BITS or not (is_along or lines.row_stride == size):
        return DECLINED
    if not _is_mostly_zeros(origin, runs, stride, length):
        return DECLINED
    is_tame = True
    for column in range(sums.pitch):
        is_tame &= is_finite(sums.column_squares[column])
    if not is_tame:  # a zero times an infinity counts
        return DECLINED
    for i in range(rows * sums.pitch if is_first else 0):
        sums.values[i] = 0.0
    inexact.watch()
    for number in range(runs):
        run = skip(origin, number * stride)
        for start in range(0, length, MASK_BITS):
            for line in range(0, MASK_BITS * size, 64):
                prefetch(run, _RUNS_AHEAD * stride + start * size + line)
            first = min(start, length - MASK_BITS)
            mask = nonzero_mask(run, first * size) & (-1 << (start - first))
            while mask:
                at = first + trailing_zeros(mask)
                mask &= mask - 1
                row, position = (number, at) if is_along else (at, number)
                x, own = read(run, at * size), skip(sums.values, row * sums.pitch)
                sums.row_squares[row] += x * x
                sums.roundings[row] += 1
                for column in range(0, sums.pitch, LANES):
                    y = load(panel_at(panels, column, depth), position * WIDTH)
                    store(own, column, multiply_add(broadcast(x), y, load(own, column)))
    return EXACT if inexact.was_exact(sums.values) else ROUNDED
