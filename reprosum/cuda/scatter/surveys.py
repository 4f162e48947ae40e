"""What a scatter must learn before it can size its table, and the indices that it derives."""

from reprosum._core.formats import exponent_field, is_finite
from reprosum._core.machine import float_bits, portable
from reprosum.cuda.common.layout import Shape, View, at, locate
from reprosum.cuda.runtime.elements import read, read_integer
from reprosum.cuda.runtime.jit import THREADS, Kernel
from reprosum.cuda.runtime.primitives import (
    claim,
    divide,
    load,
    own_range,
    raise_to,
    store,
    thread_in_block,
    thread_number,
)
from reprosum.cuda.runtime.teams import team_max

# The words of a report, which start as zeros and merge by maximum. FAULT and DROP count back
# from the end to the first index out of range, and to the first that is below the one before it.
CELLS, FAULT, DROP, TOP, BOTTOM_GAP, SPECIAL, FRAGILE, SAMPLE = range(8)
SAMPLES = THREADS
REPORT_WORDS = SAMPLE + SAMPLES
# TOP is the greatest exponent field of a non-zero term, and this less BOTTOM_GAP is the least.
FIELDS = 2047

_MINUS_ZERO = -(1 << 63)
_GOLDEN = 0x1E3779B97F4A7C15
_POSITIVE = (1 << 63) - 1


@portable
def _scramble(number: int, limit: int) -> int:
    mixed = number * _GOLDEN & _POSITIVE
    return divide((mixed ^ mixed >> 29) * _GOLDEN >> 8 & _POSITIVE >> 8, limit)[1]


@portable
def _note(report: int, word: int, value: int) -> None:
    value = team_max(value, THREADS)
    if thread_in_block() == 0:
        raise_to(report + 8 * word, value)


@portable
def _entry(shape: Shape, index: View, number: int) -> int:
    return read_integer(at(index, locate(shape, number)), index.code)


@Kernel
def survey_index(shape: Shape, index: View, last: int, is_offsets: bool, report: int) -> None:
    """Check entries against the last valid one, and sample them: offsets at both ends alone."""
    (start, stop), cells, fault, drop = own_range(shape.size), 0, 0, 0
    for number in range(start, stop, THREADS):
        entry = _entry(shape, index, number)
        cells = max(cells, min(entry, _POSITIVE - 1) + 1)
        if entry < 0 or entry > last:
            fault = max(fault, shape.size - number)
        if is_offsets and number and entry < _entry(shape, index, number - 1):
            drop = max(drop, shape.size - number)
    _note(report, CELLS, cells)
    _note(report, FAULT, fault)
    _note(report, DROP, drop)
    sample = thread_number()
    if sample < SAMPLES:
        number = min(sample, 1) * (shape.size - 1) if is_offsets else _scramble(sample, shape.size)
        store(report + 8 * (SAMPLE + sample), _entry(shape, index, number))


@Kernel
def survey_terms(shape: Shape, terms: View, base_shape: Shape, base: View, report: int) -> None:
    """Find the terms' range, and whether the base has bits that adding nothing would change."""
    (start, stop), top, gap, special, fragile = own_range(shape.size), 0, 0, 0, 0
    for number in range(start, stop, THREADS):
        x = read(at(terms, locate(shape, number)), terms.code)
        if not is_finite(x):
            special = 1
        elif x != 0:
            top, gap = max(top, exponent_field(x)), max(gap, FIELDS - exponent_field(x))
    start, stop = own_range(base_shape.size)
    for number in range(start, stop, THREADS):
        x = read(at(base, locate(base_shape, number)), base.code)
        fragile |= x != x or float_bits(x) == _MINUS_ZERO
    _note(report, TOP, top)
    _note(report, BOTTOM_GAP, gap)
    _note(report, SPECIAL, special)
    _note(report, FRAGILE, fragile)


@Kernel
def assign_slots(
    shape: Shape, index: View, slots: View, keys: View, stride: int, size: int
) -> None:
    """Give each distinct entry a slot in its column's hash table, which is at most half full.

    A key is an entry plus 1, and starts as 0. A column's keys are that stride apart.
    """
    start, stop = own_range(shape.size)
    for number in range(start, stop, THREADS):
        where = locate(shape, number)
        key = read_integer(at(index, where), index.code) + 1
        slot = _scramble(key, size)
        while True:
            address = at(keys, where) + slot * stride
            held = load(address) or claim(address, key)
            if held == 0 or held == key:
                break
            slot = slot + 1 if slot + 1 < size else 0
        store(at(slots, where), slot)


@Kernel
def find_segments(offsets: View, segments: int, first: int, rows: int, index: int) -> None:
    """Write the segment of each of these rows, all of which have one, as int64."""
    start, stop = own_range(rows)
    for row in range(start, stop, THREADS):
        low, high = 0, segments
        while high - low > 1:
            middle = (low + high) >> 1
            if read_integer(offsets.address + middle * offsets.first, offsets.code) <= first + row:
                low = middle
            else:
                high = middle
        store(index + 8 * row, low)
