"""Takes a few thousand terms, to place a table's bins and to find its hubs. The host never asks.

A sample decides only the speed: a term that does not fit the bins is still added exactly.
"""

from typing import NamedTuple

from numba import cuda

from reprosum._core.formats import exponent_field, is_finite, power_of_two
from reprosum._core.machine import float_bits, portable
from reprosum._core.summation.limbs import LOWEST_BIT
from reprosum.cuda.common.layout import Shape, View, at, locate
from reprosum.cuda.runtime.elements import read
from reprosum.cuda.runtime.jit import THREADS, Address, Kernel
from reprosum.cuda.runtime.primitives import (
    atomic_max,
    block_number,
    is_below,
    load,
    load_shared,
    store,
    store_float,
    store_shared,
    thread_in_block,
    thread_number,
)
from reprosum.cuda.runtime.teams import team_max
from reprosum.cuda.scatter.slots import scramble
from reprosum.cuda.scatter.surveys import entry_at

# The words of a table's notes, which start as zeros.
LOWEST = 0  # the exponent of the first bin's unit
HIGH_ANCHOR, LOW_ANCHOR, LIMIT = 1, 2, 3  # floats, for the top two bins; a limit of 0 bars them
COUNTS = 4  # whether each output's terms are counted
MARKED = 5  # whether any term was not finite, or did not fit the bins
HUBS = 6  # for each slot, its hub plus 1 in the low half of a word
HUB_SLOTS = 64
NOTES = HUBS + HUB_SLOTS

# A cell is a hub if this many of a block's samples name it: about one term in fifty.
HUB_SAMPLES = 5
# The bins reach this many binary places above the largest term of the sample.
GUARD_BITS = 3
_SAMPLES_A_THREAD = 8
# Blocks 0 and 1 take the samples, and the rest look at the base.
SAMPLERS = 2 * THREADS

_MINUS_ZERO = -(1 << 63)


class Wanted(NamedTuple):
    bins: int  # how many to place, or 0
    width: int
    hubs: bool
    counts: bool  # whatever the base holds
    base_threads: int


@portable
def slot_of(entry: int) -> int:
    return entry & (HUB_SLOTS - 1)


@portable
def _place_bins(shape: Shape, source: View, wanted: Wanted, notes: int) -> None:
    top = 0
    for turn in range(_SAMPLES_A_THREAD):
        number = turn * THREADS + thread_in_block()
        if shape.size > _SAMPLES_A_THREAD * THREADS:
            number = scramble(number, shape.size)
        x = read(at(source, locate(shape, min(number, shape.size - 1))), source.code)
        top = max(top, exponent_field(x) if is_finite(x) else 0)
    top = min(team_max(top, THREADS) - 1022 + GUARD_BITS, 1024)
    lowest = max(top - wanted.bins * wanted.width, LOWEST_BIT)
    unit = lowest + (wanted.bins - 1) * wanted.width
    if thread_in_block() == 0:
        store(notes + 8 * LOWEST, lowest)
        if unit + 53 < 1024:
            store_float(notes + 8 * HIGH_ANCHOR, 1.5 * power_of_two(unit + 52))
            store_float(notes + 8 * LOW_ANCHOR, 1.5 * power_of_two(unit - wanted.width + 52))
            store_float(notes + 8 * LIMIT, power_of_two(unit + wanted.width))


@portable
def _find_hubs(shape: Shape, entries: View, notes: int) -> None:
    """Note the cells that many samples name. If two hubs want one slot, the busier has it."""
    entry, count = entry_at(shape, entries, scramble(thread_in_block(), shape.size)), 0
    store_shared(thread_in_block(), entry)
    cuda.syncthreads()
    for other in range(THREADS):
        count += load_shared(other) == entry
    if count >= HUB_SAMPLES and is_below(entry, 1 << 31):
        atomic_max(notes + 8 * (HUBS + slot_of(entry)), count << 32 | entry + 1)


@portable
def _look_at_base(shape: Shape, base: View, threads: int, notes: int) -> None:
    """Ask for terms to be counted if the base holds a -0.0 or a NaN.

    Adding zero changes those, so such a cell must know whether it has terms.
    """
    for number in range(thread_number() - SAMPLERS, shape.size, threads):
        x = read(at(base, locate(shape, number)), base.code)
        if (x != x or float_bits(x) == _MINUS_ZERO) and not load(notes + 8 * COUNTS):
            store(notes + 8 * COUNTS, 1)


@Kernel
def sample(
    shape: Shape,
    entries: View,
    source: View,
    base_shape: Shape,
    base: View,
    wanted: Wanted,
    notes: Address,
) -> None:
    if thread_number() == 0 and wanted.counts:
        store(notes + 8 * COUNTS, 1)
    if block_number() == 0 and wanted.bins:
        _place_bins(shape, source, wanted, notes)
    elif block_number() == 1 and wanted.hubs:
        _find_hubs(shape, entries, notes)
    elif block_number() > 1:
        _look_at_base(base_shape, base, wanted.base_threads, notes)
