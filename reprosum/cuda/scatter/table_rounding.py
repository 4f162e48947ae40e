"""Rounds each cell of a scatter's table. With its lists of strays, the table is exact."""

from typing import NamedTuple

from numba import cuda, types

from reprosum._core.formats import MINUS_INFINITY, NOT_A_NUMBER, PLUS_INFINITY, power_of_two
from reprosum._core.machine import portable
from reprosum._core.summation import estimate, fold, limbs, wide
from reprosum._core.summation.estimate import Estimate
from reprosum._core.summation.fold import MAX_WORDS
from reprosum._core.summation.wide import WORDS
from reprosum.cuda.common import finish
from reprosum.cuda.common.layout import NOTHING, Shape, View, at, locate
from reprosum.cuda.runtime import elements
from reprosum.cuda.runtime.jit import Address, Kernel
from reprosum.cuda.runtime.primitives import load, load32, quotient
from reprosum.cuda.scatter.cells import Cells, own_cell, with_count, write_untouched
from reprosum.cuda.scatter.sampling import COUNTS, MARKED
from reprosum.cuda.scatter.table_adds import ABOVE, BELOW, ONE_TERM, Bins, lowest_of, truncated
from reprosum.cuda.sums import exact
from reprosum.cuda.sums.folds import start_state


class Strays(NamedTuple):
    shape: Shape  # of the terms
    source: View
    links: Address
    notes: Address  # none for an accumulator, whose flags are always read
    rows: int


NO_STRAYS = Strays(Shape(0, 0, 0, 0), NOTHING, 0, 0, 0)


@portable
def _follow(strays: Strays, link: int, kind: int, lowest: int) -> tuple[float, int]:
    """Return what the bins lack of a stray, and the link to the next."""
    x = elements.read(at(strays.source, locate(strays.shape, link - 1)), strays.source.code)
    return x - truncated(x, lowest) if kind == BELOW else x, load32(strays.links + 4 * (link - 1))


@portable
def _absorb_list(value: Estimate, strays: Strays, link: int, kind: int, lowest: int) -> Estimate:
    while link:
        x, link = _follow(strays, link, kind, lowest)
        value = estimate.absorb(*value, x)
    return value


@portable
def _add_list(
    state: wide.State, strays: Strays, link: int, kind: int, lowest: int, alpha: float
) -> None:
    added = 0
    while link:
        (x, link), added = _follow(strays, link, kind, lowest), added + 1
        wide.add_product(state, x, alpha)
        exact.carry_if_due(state, added)


@portable
def _estimate(word: int, bins: Bins, lowest: int) -> Estimate:
    value = 0.0, 0.0, 0.0
    for number in range(bins.number):
        total = load(word + number * bins.plane)
        if total:
            value = limbs.absorb(*value, total, lowest + number * bins.width)
    return value


@Kernel
def round_cells(
    cells: Cells, table: View, divisors: View, bins: Bins, strays: Strays, alpha: float
) -> None:
    """Write each output from its bins and strays. An estimate can be scaled by this alpha."""
    state = cuda.local.array(WORDS, types.int64)
    is_own, where, output = own_cell(cells, alpha)
    if not is_own:
        return
    word, notes = at(table, where), strays.notes
    is_marked = notes == 0 or load(notes + 8 * MARKED) != 0
    is_counted = notes != 0 and load(notes + 8 * COUNTS) != 0
    tally = load(word + bins.flags) if bins.flags and (is_marked or is_counted) else 0
    count, flags = quotient(tally, ONE_TERM) if is_counted else 1, tally & NOT_A_NUMBER
    if count == 0:
        write_untouched(output)
        return
    output = with_count(cells, output, load(at(divisors, where)) if divisors.address else count)
    lowest, above, below = lowest_of(bins, notes), 0, 0
    if is_marked and bins.heads and not flags:
        above, below = load32(word + bins.heads + ABOVE), load32(word + bins.heads + BELOW)
    value = _absorb_list(_estimate(word, bins, lowest), strays, above, ABOVE, lowest)
    # Each stray below lacks less than a unit, so that list is seldom needed.
    doubt = strays.rows * power_of_two(max(lowest, -1022)) if below else 0.0
    while not flags:
        bits, proved = finish.prove(output, (value[0], value[1], value[2] + doubt), False)
        if proved:
            elements.write_bits(output.address, output.code, bits)
            return
        if doubt == 0:
            break
        value, doubt = _absorb_list(value, strays, below, BELOW, lowest), 0.0
    exact.clear(state)
    is_turned = alpha < 0 and (flags == PLUS_INFINITY or flags == MINUS_INFINITY)  # noqa: SIM109
    state[wide.FLAGS] = flags ^ NOT_A_NUMBER if is_turned else flags
    for number in range(bins.number):
        wide.add_scaled(
            state, load(word + number * bins.plane), lowest + number * bins.width, alpha
        )
    for kind in range(ABOVE, BELOW + 1, BELOW - ABOVE):
        _add_list(state, strays, below if kind == BELOW else above, kind, lowest, alpha)
    finish.write_exact(output, state)


@Kernel
def wrap_cells(cells: Cells, table: View, alpha: int) -> None:
    is_own, where, output = own_cell(cells, 1.0)
    if is_own:
        finish.write_wrapped(output, load(at(table, where)) * alpha)


@portable
def load_folds(state: fold.State, word: int, bins: Bins) -> None:
    start_state(state, bins.number, load(word + bins.ranks), load(word + bins.flags))
    for k in range(bins.number):
        high = load(word + (bins.number + k) * bins.plane) if bins.halved else 0
        fold.set_bin(state, bins.number, k, load(word + k * bins.plane), high)


@Kernel
def round_folds(cells: Cells, table: View, bins: Bins) -> None:
    state = cuda.local.array(MAX_WORDS, types.int64)
    is_own, where, output = own_cell(cells, 1.0)
    if not is_own:
        return
    load_folds(state, at(table, where), bins)
    if state[0] == fold.EMPTY:
        write_untouched(output)
    else:
        finish.write_folded(output, state, bins.number)
