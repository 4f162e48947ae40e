"""Passes that only look: at an index, and at the terms of an accumulator."""

from reprosum._core.formats import exponent_field, is_finite
from reprosum._core.machine import portable
from reprosum.cuda.common.layout import Shape, View, at, locate
from reprosum.cuda.runtime.elements import read, read_integer
from reprosum.cuda.runtime.jit import THREADS, Address, Kernel
from reprosum.cuda.runtime.primitives import own_range, raise_to, store, thread_in_block
from reprosum.cuda.runtime.teams import team_max
from reprosum.cuda.scatter.faults import FAULT, VALUE

# The other words of a report, which merge by maximum. Here FAULT counts back from the end to the
# first entry that is at fault, and DROP to the first that is below the one before it.
CELLS, DROP, TOP, BOTTOM_GAP, SPECIAL, REPORT_WORDS = range(VALUE + 1, VALUE + 7)
# TOP is the greatest exponent field of a non-zero term, and this less BOTTOM_GAP is the least.
FIELDS = 2047

_POSITIVE = (1 << 63) - 1


@portable
def _note(report: int, word: int, value: int) -> None:
    value = team_max(value, THREADS)
    if thread_in_block() == 0:
        raise_to(report + 8 * word, value)


@portable
def entry_at(shape: Shape, index: View, number: int) -> int:
    return read_integer(at(index, locate(shape, number)), index.code)


@Kernel
def survey_index(shape: Shape, index: View, last: int, is_offsets: bool, report: Address) -> None:
    """Check entries against the last valid one."""
    (start, stop), cells, fault, drop = own_range(shape.size), 0, 0, 0
    for number in range(start, stop, THREADS):
        entry = entry_at(shape, index, number)
        cells = max(cells, min(entry, _POSITIVE - 1) + 1)
        drops = is_offsets != 0 and number > 0 and entry < entry_at(shape, index, number - 1)
        if drops or entry < 0 or entry > last:
            fault, drop = max(fault, shape.size - number), max(drop, drops * (shape.size - number))
            store(report + 8 * VALUE, entry)
    _note(report, CELLS, cells)
    _note(report, FAULT, fault)
    _note(report, DROP, drop)


@Kernel
def survey_terms(shape: Shape, terms: View, report: Address) -> None:
    (start, stop), top, gap, special = own_range(shape.size), 0, 0, 0
    for number in range(start, stop, THREADS):
        x = read(at(terms, locate(shape, number)), terms.code)
        if not is_finite(x):
            special = 1
        elif x != 0:
            top, gap = max(top, exponent_field(x)), max(gap, FIELDS - exponent_field(x))
    _note(report, TOP, top)
    _note(report, BOTTOM_GAP, gap)
    _note(report, SPECIAL, special)
