"""Turns estimates into results, and marks the outputs that they leave open for rung 3.

A tile is three planes of float64 on the stack: the high, low and slack of up to TILE outputs.
A high of -0.0, which no sum that starts from +0.0 can reach, means that there were no terms.

A table is a piece's unrounded sums in memory: a header, `sum_words` floats an output (high, then
low if there are 2), then a plane of slack, which holds nothing while the header is zero.
"""

from typing import NamedTuple

import numpy as np

from reprosum._core.encoding import Encoding
from reprosum._core.formats import FLOAT32, is_finite, round_float, special_bits, special_flags
from reprosum._core.machine import float_bits, portable
from reprosum._core.summation import estimate
from reprosum._core.summation.estimate import OPEN
from reprosum.cpu.common.layout import Codes, Result, Share, Target
from reprosum.cpu.runtime.elements import format_of, item_size, read, read_integer, write_bits
from reprosum.cpu.runtime.jit import find, kernel
from reprosum.cpu.runtime.primitives import Floats, Words, as_floats, is_given, skip, stack_words
from reprosum.cpu.runtime.views import CODES, precision_of, size_of
from reprosum.cpu.runtime.words import invoke

TILE = 1024
# Room for a vector that overhangs the tile; it also keeps the planes out of one cache set.
PLANE = TILE + 24
LOW, SLACK = PLANE, 2 * PLANE
NO_TERMS = -0.0
TABLE_HEADER = 8
# The result of a pass whose outputs are its estimates, unrounded, in an array of ESTIMATE.
UNROUNDED = CODES[Encoding("estimate", 3 * 64, 2 * 53)]
ESTIMATE = np.dtype([("high", "f8"), ("low", "f8"), ("slack", "f8")])

_NO_TERMS_BITS = float_bits(NO_TERMS)


class Finisher(NamedTuple):
    address: int  # of finish_tile, for the result's encoding
    sum_words: int  # 1 if a sum's errors may go straight to its slack, else 2
    overflow_free: bool  # whether a non-finite high can only come from a non-finite term


@portable
def table_words(outputs: int, sum_words: int) -> int:
    """Return a table's size, in whole cache lines so that threads share none."""
    return TABLE_HEADER + -(-outputs * (sum_words + 1) // 8) * 8


@portable
def get(tile: Floats, i: int) -> estimate.Estimate:
    return tile[i], tile[LOW + i], tile[SLACK + i]


@portable
def put(tile: Floats, i: int, value: estimate.Estimate) -> None:
    tile[i], tile[LOW + i], tile[SLACK + i] = value


@portable
def _divide(target: Target, first: int, count: int, tile: Floats) -> None:
    divisors = as_floats(stack_words(TILE))
    number, used, filled = first // target.repeats % target.period, first % target.repeats, 0
    while filled < count:
        run, divisor = min(target.repeats - used, count - filled), target.divisors[number]
        for i in range(run):
            divisors[filled + i] = divisor
        number, used, filled = number + 1 if number + 1 < target.period else 0, 0, filled + run
    for i in range(count):
        high, low, slack = get(tile, i)
        put(tile, i, estimate.divide(high, low, slack, divisors[i]))


@portable
def _settle(out: Result, count: int, tile: Floats) -> int:
    size, fmt, left_open = item_size(out), format_of(out), 0
    has_more = 1 if fmt.bits == 64 else 0
    for i in range(0 if has_more else count):
        has_more |= float_bits(tile[LOW + i]) | float_bits(tile[SLACK + i])
    for i in range(0 if has_more else count):  # most sums of narrow terms are their high alone
        write_bits(out, i * size, round_float(tile[i] + 0.0, fmt) if is_finite(tile[i]) else OPEN)
        left_open += not is_finite(tile[i])
    for i in range(count if has_more else 0):
        high, low, slack = get(tile, i)
        bits, proved = estimate.settle(high, low, slack, fmt)
        write_bits(out, i * size, bits if proved else OPEN)
        left_open += not proved
    return left_open


@kernel("result")
def finish_tile(target: Target, first: int, count: int, tile: Floats, overflow_free: bool) -> int:
    """Write outputs first to first + count - 1, and return how many are open."""
    size, fmt = item_size(target.out), format_of(target.out)
    out, base = skip(target.out, first * size), skip(target.base, first * size)
    highs, untouched, base_bits = stack_words(TILE), 0, 0
    if is_given(target.base):  # most bases are all +0.0, which is as good as none
        for i in range(count):
            base_bits |= read_integer(base, i * size)
    if base_bits:
        for i in range(count):
            highs[i] = float_bits(tile[i])
            untouched += highs[i] == _NO_TERMS_BITS
    if target.alpha != 1:
        for i in range(count):
            high, low, slack = get(tile, i)
            put(tile, i, estimate.scale(high, low, slack, target.alpha))
    if base_bits:
        for i in range(count):
            high, low, slack = get(tile, i)
            put(tile, i, estimate.absorb(high, low, slack, read(base, i * size)))
    if is_given(target.divisors):
        _divide(target, first, count, tile)

    left_open = _settle(out, count, tile)
    if left_open and overflow_free and target.alpha == 1:
        for i in range(count):
            if not is_finite(tile[i]):
                write_bits(out, i * size, special_bits(special_flags(tile[i]), fmt))
                left_open -= 1
    if untouched:
        for i in range(count):
            kept, summed = read_integer(base, i * size), read_integer(out, i * size)
            write_bits(out, i * size, kept if highs[i] == _NO_TERMS_BITS else summed)
    return left_open


@portable
def store_estimates(estimates: Floats, count: int, tile: Floats) -> None:
    for i in range(count):
        estimates[3 * i], estimates[3 * i + 1], estimates[3 * i + 2] = get(tile, i)


@kernel()
def store_tile(target: Target, first: int, count: int, tile: Floats, overflow_free: bool) -> int:
    """Stand in for finish_tile when the outputs are the estimates themselves."""
    store_estimates(skip(as_floats(target.out), 3 * first), count, tile)
    return 0


@portable
def stay_in_range(codes: Codes) -> bool:
    """Say whether no sum of these terms or products can overflow or underflow a float64."""
    return max(size_of(codes.source), size_of(codes.factor)) < 8


@portable
def finisher_for(codes: Codes) -> Finisher:
    is_long = max(precision_of(codes.source), precision_of(codes.result)) > FLOAT32.precision
    finish, code = (store_tile, 0) if codes.result == UNROUNDED else (finish_tile, codes.result)
    return Finisher(find(finish, code, 0), 1 + is_long, stay_in_range(codes))


@portable
def stored(estimates: Floats, i: int) -> estimate.Estimate:
    return estimates[3 * i], estimates[3 * i + 1], estimates[3 * i + 2]


@portable
def deliver(
    target: Target, finisher: Finisher, share: Share, first: int, count: int, tile: Floats
) -> int:
    """Finish a tile, or leave it in the share's table, whose sum_words is 2."""
    if share.pieces == 1:
        return invoke(finisher.address, (target, first, count, tile, finisher.overflow_free))
    share.states[0] = 1
    table = as_floats(skip(share.states, TABLE_HEADER))
    for i in range(count):
        at = first - share.first + i
        table[2 * at], table[2 * at + 1], table[2 * (share.last - share.first) + at] = get(tile, i)
    return 0


class Tables(NamedTuple):
    """The pieces' states for outputs first to first + outputs - 1."""

    states: Words
    words: int  # of each piece
    pieces: int
    first: int
    outputs: int


@portable
def _merge_table(tile: Floats, count: int, sums: Floats, sum_words: int, is_first: bool) -> None:
    if is_first and sum_words == 1:
        for i in range(count):
            put(tile, i, (sums[i], 0.0, 0.0))
    elif is_first:
        for i in range(count):
            put(tile, i, (sums[2 * i], sums[2 * i + 1], 0.0))
    elif sum_words == 1:
        for i in range(count):
            high, low, slack = get(tile, i)
            put(tile, i, estimate.absorb(high, low, slack, sums[i]))
    else:
        for i in range(count):
            high, low, slack = get(tile, i)
            put(tile, i, estimate.merge(high, low, slack, (sums[2 * i], sums[2 * i + 1], 0.0)))


@kernel()
def finish_tables(tables: Tables, target: Target, finisher: Finisher, start: int, stop: int) -> int:
    """Merge and finish the tables' entries start to stop - 1; return how many are open."""
    tile, sum_words, left_open = as_floats(stack_words(3 * PLANE)), finisher.sum_words, 0
    for at in range(start, stop, TILE):
        count = min(TILE, stop - at)
        for piece in range(tables.pieces):
            table = as_floats(skip(tables.states, piece * tables.words + TABLE_HEADER))
            _merge_table(tile, count, skip(table, sum_words * at), sum_words, piece == 0)
            if tables.states[piece * tables.words]:
                for i in range(count):
                    tile[SLACK + i] += table[sum_words * tables.outputs + at + i]
        arguments = target, tables.first + at, count, tile, finisher.overflow_free
        left_open += invoke(finisher.address, arguments)
    return left_open
