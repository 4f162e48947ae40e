"""Rounds each cell of a scatter's table. The table is exact, so rung 3 needs no term again."""

from typing import NamedTuple

from numba import cuda, types

from reprosum._core.formats import is_finite
from reprosum._core.machine import portable
from reprosum._core.summation import fold, limbs, wide
from reprosum._core.summation.estimate import Estimate
from reprosum._core.summation.fold import MAX_WORDS
from reprosum._core.summation.wide import WORDS
from reprosum.cuda.common import finish
from reprosum.cuda.common.finish import Output
from reprosum.cuda.common.layout import Shape, View, at, locate
from reprosum.cuda.runtime import elements
from reprosum.cuda.runtime.jit import Kernel
from reprosum.cuda.runtime.primitives import load, thread_number
from reprosum.cuda.scatter.table_adds import Alpha, Bins
from reprosum.cuda.sums import exact
from reprosum.cuda.sums.folds import start_state


class Cells(NamedTuple):
    shape: Shape
    table: View
    out: View
    base: View
    counts: View  # of terms; none if the result does not depend on them
    keys: View  # if given, the table's cells are slots, and out and base have no stride for them
    key_stride: int  # that of their cells
    mean: bool


@portable
def _own_cell(cells: Cells, alpha: float) -> tuple[int, Output]:
    """Return this thread's word in the table and its output; 0 if it has nothing to round."""
    where, shift = locate(cells.shape, thread_number()), 0
    is_named = thread_number() < cells.shape.size
    if is_named and cells.keys.address:
        key = load(at(cells.keys, where))
        is_named, shift = key != 0, (key - 1) * cells.key_stride
    count = load(at(cells.counts, where)) if is_named and cells.counts.address else 1
    base = at(cells.base, where) + shift if cells.base.address else 0
    output = Output(
        at(cells.out, where) + shift, cells.out.code, base, count if cells.mean else 1, alpha
    )
    if count == 0:
        _write_untouched(output)
    return at(cells.table, where) if is_named and count else 0, output


@portable
def _write_untouched(output: Output) -> None:
    bits = elements.read_bits(output.base, output.code) if output.base else 0
    elements.write_bits(output.address, output.code, bits)


@portable
def _estimate(word: int, bins: Bins) -> Estimate:
    value = 0.0, 0.0, 0.0
    for number in range(bins.number):
        total, exponent = load(word + number * bins.plane), bins.lowest + number * bins.width
        if total:
            value = limbs.absorb(*value, total, exponent)
    return value


@portable
def _add_bins(state: wide.State, word: int, bins: Bins, factor: float) -> None:
    """A factor that is not finite has flagged every cell that has terms."""
    for number in range(bins.number if is_finite(factor) else 0):
        exponent = bins.lowest + number * bins.width
        wide.add_scaled(state, load(word + number * bins.plane), exponent, factor)


@Kernel
def round_cells(cells: Cells, bins: Bins, alpha: Alpha, can_scale: bool) -> None:
    state = cuda.local.array(WORDS, types.int64)
    word, output = _own_cell(cells, alpha.real)
    if not word:
        return
    flags = load(word + bins.flags) if bins.flags else 0
    if can_scale and not flags:
        bits, proved = finish.prove(output, _estimate(word, bins), False)
        if proved:
            elements.write_bits(output.address, output.code, bits)
            return
    exact.clear(state)
    state[wide.FLAGS], part = flags, thread_number() & 1
    for other in range(2 if alpha.is_complex else 1):
        factor = (alpha.imag if part else -alpha.imag) if other else alpha.real
        _add_bins(state, word + other * (8 - 16 * part), bins, factor)
    finish.write_exact(output, state)


@Kernel
def wrap_cells(cells: Cells, alpha: int) -> None:
    word, output = _own_cell(cells, 1.0)
    if word:
        finish.write_wrapped(output, load(word) * alpha)


@portable
def load_folds(state: fold.State, word: int, bins: Bins) -> None:
    start_state(state, bins.number, load(word + bins.ranks), load(word + bins.flags))
    for k in range(bins.number):
        high = load(word + (bins.number + k) * bins.plane) if bins.halved else 0
        fold.set_bin(state, bins.number, k, load(word + k * bins.plane), high)


@Kernel
def round_folds(cells: Cells, bins: Bins) -> None:
    state = cuda.local.array(MAX_WORDS, types.int64)
    word, output = _own_cell(cells, 1.0)
    if not word:
        return
    load_folds(state, word, bins)
    if state[0] == fold.EMPTY:
        _write_untouched(output)
        return
    finish.write_folded(output, state, bins.number)
