"""softmax, its relatives and their gradients, along rows of adjacent elements."""

import functools
import math
from typing import NamedTuple

from reprosum._core.elementwise import layers
from reprosum._core.elementwise.brackets import SOFTMAX_TOLERANCE, rough_exp
from reprosum._core.elementwise.elementary import log
from reprosum._core.elementwise.pooled import LOG_SOFTMAX, RowFormula
from reprosum._core.formats import FLOAT64, is_finite, round_float
from reprosum._core.machine import bits_float, portable
from reprosum._core.summation import estimate, wide
from reprosum._jobs.dtypes import Array, encoding_of
from reprosum.cpu.common.layout import Result
from reprosum.cpu.layers import lanes
from reprosum.cpu.runtime import teams
from reprosum.cpu.runtime.elements import (
    format_of,
    item_size,
    read,
    read_lanes,
    write_bits,
    write_rounded,
)
from reprosum.cpu.runtime.jit import Kernel, find, kernel
from reprosum.cpu.runtime.primitives import Floats, as_floats, is_given, skip, stack_words
from reprosum.cpu.runtime.room import Room, scratch
from reprosum.cpu.runtime.vectors import LANES, add_lanes, broadcast, greater, lane_of, load
from reprosum.cpu.runtime.words import invoke

TOLERANCE = SOFTMAX_TOLERANCE
_BLOCK = 64 * LANES

_less_both = layers.less_both.function


class Arrays(NamedTuple):
    x: Result
    y: Result
    out: Result
    length: int


@portable
def _peak(x: Result, length: int) -> float:
    """Return the greatest element that is not NaN."""
    size, peak, paired = item_size(x), -math.inf, length & -2 * LANES
    even = odd = broadcast(peak)
    for i in range(0, paired, 2 * LANES):
        even = greater(read_lanes(x, i * size), even)
        odd = greater(read_lanes(x, (i + LANES) * size), odd)
    for i in range(LANES if paired else 0):
        peak = max(peak, lane_of(greater(even, odd), i))
    for i in range(paired, length):
        peak = read(x, i * size) if read(x, i * size) > peak else peak
    return peak


@kernel()
def _add_exactly(terms: Floats, count: int) -> int:
    """Add on rung 3, and leave the sum after the terms."""
    state = stack_words(wide.WORDS)
    wide.clear(state)
    for i in range(count):
        lanes.add_exactly(state, terms[i], i)
    terms[count] = bits_float(wide.result(state, 1, FLOAT64))
    return 0


@portable
def _total(terms: Floats, count: int) -> float:
    """Return the exact sum, rounded once. One spare word follows the terms."""
    sums, whole = lanes.no_sums(), count & -LANES if count > 2 * LANES else 0
    for i in range(0, whole, LANES):
        sums = lanes.absorb(sums, load(terms, i))
    high, low, slack = lanes.merged(sums, whole)
    for i in range(whole, count):
        high, low, slack = estimate.absorb(high, low, slack, terms[i])
    bits, proved = estimate.settle(high, low, slack, FLOAT64)
    if proved:
        return bits_float(bits)
    invoke(find(_add_exactly, 0, 0), (terms, count))
    return terms[count]  # type: ignore[no-any-return]


@functools.cache
def kernel_of(formula: RowFormula) -> Kernel:
    _, has_second, term, prepare, finish, bracket = formula
    has_bracket = bracket is not None
    bracket = bracket or portable(lambda operands: (0.0, 0.0))

    def run(room: Room, arrays: Arrays, terms: Floats, start: int, stop: int) -> int:
        """Do rows start to stop - 1. terms is scratch for one row, if the caller has some."""
        length, size, fmt = arrays.length, item_size(arrays.x), format_of(arrays.x)
        terms = terms if is_given(terms) else as_floats(scratch(room, length + 1))
        for first in range(start * length * size, stop * length * size, length * size):
            x, y, out = skip(arrays.x, first), skip(arrays.y, first), skip(arrays.out, first)
            peak = 0.0 if has_second else _peak(x, length)
            for i in range(length):
                terms[i] = term(read(x, i * size), read(y, i * size) if has_second else peak)
            shared, doubts = prepare(_total(terms, length)), int(not has_bracket or size == 8)
            for i in range(0 if doubts else length):
                one, other = bracket((read(x, i * size), read(y, i * size), shared, 0.0, 0.0, 0.0))
                bits = round_float(one, fmt)
                doubts |= (bits != round_float(other, fmt)) | (one != one) | (other != other)
                write_bits(out, i * size, bits)
            for i in range(length if doubts else 0):
                other = read(y, i * size) if has_second else peak
                write_rounded(out, i * size, finish(read(x, i * size), other, shared, terms[i]))
        return 0

    run.__name__ = f"rows_{formula.name}"
    return kernel("result")(run)


@portable
def _rough_total(terms: Floats, length: int) -> float:
    high = low = 0.0
    whole = length & -LANES
    for start in range(0, whole, _BLOCK):
        block = broadcast(0.0)
        for i in range(start, min(start + _BLOCK, whole), LANES):
            block += load(terms, i)
        high, error = estimate.two_sum(high, add_lanes(block))
        low += error
    rest = 0.0
    for i in range(whole, length):
        rest += terms[i]
    return high + (low + rest)


@portable
def _write_if_sure(
    x: Result, out: Result, length: int, peak: float, terms: Floats, is_log: bool, tolerance: float
) -> bool:
    """Write a row's results from rough terms, and say whether the recipe must give the same."""
    size, fmt, total, differences = item_size(x), format_of(x), _rough_total(terms, length), 0
    if is_log:
        logarithm = log(total)[0]
        below, above = logarithm - tolerance, logarithm + tolerance
        for i in range(length):
            bits = round_float(_less_both(read(x, i * size), peak, below), fmt)
            differences |= bits ^ round_float(_less_both(read(x, i * size), peak, above), fmt)
            write_bits(out, i * size, bits)
    else:
        below, above = (1 - tolerance) / total, (1 + tolerance) / total
        for i in range(length):
            bits = round_float(terms[i] * below, fmt)
            differences |= bits ^ round_float(terms[i] * above, fmt)
            write_bits(out, i * size, bits)
    return is_finite(total) and not differences


@kernel("result")
def bracket_rows(
    room: Room, arrays: Arrays, is_log: bool, tolerance: float, precise: int, start: int, stop: int
) -> int:
    """Try a softmax with rough exponentials. A row in doubt goes to the kernel at `precise`."""
    length, size = arrays.length, item_size(arrays.x)
    together = max(_BLOCK // length, 1)  # short rows share their vectors of exponentials
    terms, peaks = as_floats(scratch(room, together * length)), as_floats(stack_words(_BLOCK))
    spare = as_floats(scratch(room, length + 1))
    for first in range(start, stop, together):
        count = min(together, stop - first)
        for row in range(count):
            x, own = skip(arrays.x, (first + row) * length * size), skip(terms, row * length)
            peak = peaks[row] = _peak(x, length)
            for i in range(length):
                own[i] = read(x, i * size) - peak
        for i in range(count * length):
            terms[i] = rough_exp(terms[i])
        for row in range(first, first + count):
            x, out = skip(arrays.x, row * length * size), skip(arrays.out, row * length * size)
            own = skip(terms, (row - first) * length)
            if not _write_if_sure(x, out, length, peaks[row - first], own, is_log, tolerance):
                invoke(precise, (room, arrays, spare, row, row + 1))
    return 0


def map_rows(formula: RowFormula, x: Array, y: Array | None, out: Array) -> None:
    encoding, length = encoding_of(x.dtype), x.shape[-1]
    arrays, compiled = (x, y, out, length), kernel_of(formula)[encoding]
    given: tuple[object, ...] = arrays, None
    if y is None and x.itemsize < 8:
        given = arrays, formula is LOG_SOFTMAX, TOLERANCE, compiled.address
        compiled = bracket_rows[encoding]
    teams.run_over(compiled, given, x.size // length, x.size)
