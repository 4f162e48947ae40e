"""Adds terms to the slots of a table, as estimates or as K-fold states.

Only the loads and stores of the slots are scalar. The rest is done for a vector of terms at a
time, in the same loop, where it hides behind the cache misses.
"""

from reprosum._core.machine import portable
from reprosum._core.summation import estimate, fold
from reprosum.cpu.common.finish import TABLE_HEADER
from reprosum.cpu.common.layout import Index, Source
from reprosum.cpu.runtime import inexact
from reprosum.cpu.runtime.elements import gather_lanes, item_size, read, read_integer, read_lanes
from reprosum.cpu.runtime.jit import kernel
from reprosum.cpu.runtime.primitives import (
    Words,
    as_floats,
    in_range,
    prefetch,
    rarely,
    skip,
    stack_words,
)
from reprosum.cpu.runtime.vectors import (
    LANES,
    Vector,
    add_words,
    all_below,
    any_nonzero,
    broadcast,
    lane_of,
    load,
    store,
    subtract_bits,
    with_lane,
)
from reprosum.cpu.scatter.table_feed import AHEAD, BAD_INDEX, ROUNDED, Slots

_STREAM_AHEAD = 256
# Up to this K, terms are cut into digits a vector at a time.
_MAX_VECTOR_FOLD = 8


@portable
def _look_ahead(source: Source, indices: Index, i: int, count: int) -> Index:
    """Prefetch the streams, and return the indices whose slots are to be prefetched."""
    prefetch(source, (i + _STREAM_AHEAD) * item_size(source))
    prefetch(indices, (i + _STREAM_AHEAD) * item_size(indices))
    return skip(indices, min(i + AHEAD, count - LANES) * item_size(indices))


@portable
def _note_slack(slots: Slots, cells: Words, dropped: Vector, width: int) -> None:
    slack = as_floats(skip(slots.table, TABLE_HEADER + slots.sum_words * slots.outputs))
    if slots.table[0] == 0:
        slots.table[0] = 1
        for i in range(slots.outputs):
            slack[i] = 0.0
    for j in range(width):
        slack[slots.first + cells[j]] += abs(lane_of(dropped, j))


@portable
def _add_vector(
    terms: Vector,
    indices: Index,
    later: Index,
    width: int,
    slots: Slots,
    sum_words: int,
    cells: Words,
) -> bool:
    """Add the first `width` lanes; the others are zero. Say whether their indices are in range."""
    sums = as_floats(skip(slots.table, TABLE_HEADER + sum_words * slots.first))
    before = broadcast(0.0)
    terms += before  # so that a term of -0.0 clears NO_TERMS too
    for j in range(width):
        prefetch(sums, 8 * sum_words * read_integer(later, j * item_size(later)))
        cells[j] = cell = read_integer(indices, j * item_size(indices))
        if rarely(not in_range(cell, slots.size)):
            return False
        before = with_lane(before, j, sums[sum_words * cell])
        sums[sum_words * cell] += lane_of(terms, j)
    dropped = estimate.two_sum(before, terms)[1]
    if sum_words == 2:
        for j in range(width):
            before = with_lane(before, j, sums[2 * cells[j] + 1])
            sums[2 * cells[j] + 1] += lane_of(dropped, j)
        dropped = estimate.two_sum(before, dropped)[1]
    # A non-finite term or an overflow drops a NaN.
    if rarely(any_nonzero(dropped)):
        _note_slack(slots, cells, dropped, width)
    return True


@portable
def _add_all(source: Source, indices: Index, count: int, slots: Slots, sum_words: int) -> int:
    size, index_size, cells = item_size(source), item_size(indices), stack_words(LANES)
    for i in range(0, count & -LANES, LANES):
        terms, later = read_lanes(source, i * size), _look_ahead(source, indices, i, count)
        if not _add_vector(
            terms, skip(indices, i * index_size), later, LANES, slots, sum_words, cells
        ):
            return BAD_INDEX
    for i in range(count & -LANES, count):
        terms, index = gather_lanes(source, i * size, 0, 1), skip(indices, i * index_size)
        if not _add_vector(terms, index, index, 1, slots, sum_words, cells):
            return BAD_INDEX
    return 0


@portable
def _add_naively(source: Source, indices: Index, count: int, slots: Slots) -> int:
    sums = as_floats(skip(slots.table, TABLE_HEADER + slots.first))
    inexact.watch()
    for i in range(count):
        cell = read_integer(indices, i * item_size(indices))
        if rarely(not in_range(cell, slots.size)):
            return BAD_INDEX
        sums[cell] += read(source, i * item_size(source)) + 0.0
    return 0 if inexact.was_exact(as_floats(slots.table)) else ROUNDED


@kernel("source", "index")
def add_estimates(source: Source, indices: Index, count: int, slots: Slots) -> int:
    """Add adjacent terms. Return 0, BAD_INDEX or ROUNDED."""
    if slots.is_naive:
        return _add_naively(source, indices, count, slots)
    if slots.sum_words == 1:
        return _add_all(source, indices, count, slots, 1)
    return _add_all(source, indices, count, slots, 2)


@portable
def _add_all_folds(source: Source, indices: Index, count: int, slots: Slots, folds: int) -> int:
    """Split each vector for a likely top bin; a cell whose top is another gets its own deposit."""
    size, index_size, sum_words = item_size(source), item_size(indices), folds + 1
    states = skip(slots.table, TABLE_HEADER + sum_words * slots.first)
    digits = stack_words(_MAX_VECTOR_FOLD * LANES)
    i, likely = 0, fold.LAST_BIN
    while i < count:
        whole = count - i >= LANES and folds <= _MAX_VECTOR_FOLD and likely > 0
        top, rest = likely, read_lanes(source, i * size) if whole else broadcast(0.0)
        if whole and all_below(abs(rest), broadcast(fold.limit(top))):
            later = _look_ahead(source, indices, i, count)
            for k in range(folds):
                anchor = broadcast(fold.anchor(top + k))
                on_grid, rest = fold.split(rest, anchor)
                store(as_floats(digits), k * LANES, subtract_bits(on_grid + anchor, anchor))
            planes = as_floats(digits)
            three = load(planes, 0), load(planes, LANES), load(planes, 2 * LANES)
            for j in range(LANES):
                prefetch(states, 8 * sum_words * read_integer(later, j * index_size))
                cell = read_integer(indices, i * index_size)
                if rarely(not in_range(cell, slots.size) or states[sum_words * cell] != top):
                    break
                if folds == 3:
                    add_words(skip(states, sum_words * cell), three, j)
                else:
                    for k in range(folds):
                        states[sum_words * cell + 1 + k] += digits[k * LANES + j]
                i += 1
            else:
                continue
        prefetch(
            states, 8 * sum_words * read_integer(indices, min(i + AHEAD, count - 1) * index_size)
        )
        cell = read_integer(indices, i * index_size)
        if not in_range(cell, slots.size):
            return BAD_INDEX
        fold.deposit(skip(states, sum_words * cell), folds, read(source, i * size), False)
        i, likely = i + 1, states[sum_words * cell]
    return 0


@kernel("source", "index")
def add_folds(source: Source, indices: Index, count: int, slots: Slots) -> int:
    """Do as add_estimates, for states without carries."""
    if slots.sum_words == 4:  # ReproBLAS's default, K = 3, gets its loops unrolled
        return _add_all_folds(source, indices, count, slots, 3)
    return _add_all_folds(source, indices, count, slots, slots.sum_words - 1)
