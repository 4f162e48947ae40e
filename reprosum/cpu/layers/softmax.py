"""softmax and log_softmax of adjacent elements, and softmax's gradient, a row at a time."""

import math
from typing import NamedTuple

from reprosum._core.elementwise import arithmetic, layers
from reprosum._core.elementwise.brackets import SOFTMAX_TOLERANCE, rough_exp
from reprosum._core.elementwise.elementary import log
from reprosum._core.formats import FLOAT64, is_finite, round_float
from reprosum._core.machine import bits_float, portable
from reprosum._core.summation import estimate
from reprosum._jobs.dtypes import Array, encoding_of
from reprosum.cpu.common.layout import Result
from reprosum.cpu.layers import lanes
from reprosum.cpu.runtime import teams
from reprosum.cpu.runtime.elements import (
    format_of,
    item_size,
    read,
    read_lanes,
    read_some,
    write_bits,
    write_rounded,
)
from reprosum.cpu.runtime.jit import kernel
from reprosum.cpu.runtime.primitives import Floats, as_floats, skip
from reprosum.cpu.runtime.room import Room, scratch
from reprosum.cpu.runtime.vectors import LANES, add_lanes, broadcast, greater, lane_of, load, store
from reprosum.cpu.runtime.words import invoke

TOLERANCE = SOFTMAX_TOLERANCE
_BLOCK = 64 * LANES

_exp_of_difference, _less_both = layers.exp_of_difference.function, layers.less_both.function
_scaled_difference = arithmetic.scaled_difference.function


class Form(NamedTuple):
    is_log: bool
    masked: float  # what a row of -inf gives
    tolerance: float


@portable
def _peak(x: Result, length: int) -> float:
    """Return the greatest element that is not NaN."""
    size, peak = item_size(x), -math.inf
    even = odd = broadcast(peak)
    for i in range(0, length & -2 * LANES, 2 * LANES):
        even = greater(read_lanes(x, i * size), even)
        odd = greater(read_lanes(x, (i + LANES) * size), odd)
    for i in range(LANES):
        peak = max(peak, lane_of(greater(even, odd), i))
    for i in range(length & -2 * LANES, length):
        peak = read(x, i * size) if read(x, i * size) > peak else peak
    return peak


@portable
def _settled(sums: lanes.Sums) -> tuple[float, bool]:
    high, low, slack = lanes.merged(sums)
    bits, proved = estimate.settle(high, low, slack, FLOAT64)
    return bits_float(bits), proved


@kernel("result")
def precise_row(
    x: Result, out: Result, length: int, peak: float, is_log: bool, terms: Floats
) -> int:
    """Take the recipe's own steps. Return 1 if the sum is open."""
    size, sums = item_size(x), lanes.no_sums()
    store(terms, length, broadcast(0.0))
    for i in range(length):
        terms[i] = _exp_of_difference(read(x, i * size), peak)
    for i in range(0, length, LANES):
        sums = lanes.absorb(sums, load(terms, i))
    total, proved = _settled(sums)
    if is_log:
        logarithm = log(total)[0]
        for i in range(length):
            write_rounded(out, i * size, _less_both(read(x, i * size), peak, logarithm))
    else:
        for i in range(length):
            write_rounded(out, i * size, _scaled_difference(terms[i], 0.0, 1.0, total))
    return 0 if proved else 1


@portable
def _rough_total(x: Result, length: int, peak: float, terms: Floats) -> float:
    high = low = 0.0
    store(terms, length, broadcast(0.0))
    for i in range(length):
        terms[i] = rough_exp(read(x, i * item_size(x)) - peak)
    for start in range(0, length, _BLOCK):
        block = broadcast(0.0)
        for i in range(start, min(start + _BLOCK, length), LANES):
            block += load(terms, i)
        high, error = estimate.two_sum(high, add_lanes(block))
        low += error
    return high + low


@kernel("result")
def softmax_rows(
    room: Room, x: Result, out: Result, length: int, form: Form, precise: int, start: int, stop: int
) -> int:
    """precise is the address of precise_row. Return how many rows are open."""
    size, fmt, left_open = item_size(x), format_of(x), 0
    terms = as_floats(scratch(room, length + LANES))
    for row in range(start, stop):
        own, results = skip(x, row * length * size), skip(out, row * length * size)
        peak = _peak(own, length)
        total, differences = _rough_total(own, length, peak, terms), 0
        if not is_finite(total):
            value = form.masked
            for i in range(length):
                value = value if read(own, i * size) == -math.inf else math.nan
            for i in range(length):
                write_rounded(results, i * size, value)
        elif form.is_log:
            logarithm = log(total)[0]
            below, above = logarithm - form.tolerance, logarithm + form.tolerance
            for i in range(length):
                bits = round_float(_less_both(read(own, i * size), peak, below), fmt)
                differences |= bits ^ round_float(_less_both(read(own, i * size), peak, above), fmt)
                write_bits(results, i * size, bits)
        else:
            below, above = (1 - form.tolerance) / total, (1 + form.tolerance) / total
            for i in range(length):
                bits = round_float(terms[i] * below, fmt)
                differences |= bits ^ round_float(terms[i] * above, fmt)
                write_bits(results, i * size, bits)
        if differences:
            left_open += invoke(precise, (own, results, length, peak, form.is_log, terms))
    return left_open


@kernel("result")
def softmax_slopes(
    grad: Result, shares: Result, out: Result, length: int, start: int, stop: int
) -> int:
    """Return how many rows are open."""
    size, left_open = item_size(out), 0
    for first in range(start * length, stop * length, length):
        sums = lanes.no_sums()
        for i in range(first, first + length, LANES):
            rest = first + length - i
            sums = lanes.absorb(sums, read_some(grad, i, rest) * read_some(shares, i, rest))
        mean, proved = _settled(sums)
        left_open += not proved
        for i in range(first, first + length):
            slope = _scaled_difference(read(grad, i * size), mean, read(shares, i * size), 1.0)
            write_rounded(out, i * size, slope)
    return left_open


def softmax(x: Array, out: Array, is_log: bool, masked: float) -> bool:
    """Both are contiguous, and of one dtype narrower than float64. Say whether it could."""
    encoding, length, form = encoding_of(x.dtype), x.shape[-1], (is_log, masked, TOLERANCE)
    given = x, out, length, form, precise_row[encoding].address
    return not teams.run_over(softmax_rows[encoding], given, x.size // length, x.size)


def slopes(grad: Array, shares: Array, out: Array) -> bool:
    """The arrays are as for softmax. Say whether it could."""
    compiled, length = softmax_slopes[encoding_of(out.dtype)], out.shape[-1]
    return not teams.run_over(compiled, (grad, shares, out, length), out.size // length, out.size)
