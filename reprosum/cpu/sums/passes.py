"""The passes over terms that are grouped by output: each picks a kernel and shares out the work."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from reprosum._core.encoding import Encoding
from reprosum._core.formats import FLOAT32
from reprosum._core.summation import wide
from reprosum._core.summation.bins import BLOCK
from reprosum.cpu.common import schedule
from reprosum.cpu.common.finish import (
    TILE,
    Finisher,
    Tables,
    finish_tables,
    finish_tile,
    store_tile,
    table_words,
)
from reprosum.cpu.common.layout import Factors, Layout, Share, Target, Terms
from reprosum.cpu.common.staging import stage
from reprosum.cpu.runtime import recording, tiers
from reprosum.cpu.runtime.jit import Compiled, Kernel
from reprosum.cpu.runtime.vectors import LANES
from reprosum.cpu.scatter.grouping import position_dtype
from reprosum.cpu.sums import plain_rows
from reprosum.cpu.sums.across_outputs import MAX_BATCH, Pace, sum_rows
from reprosum.cpu.sums.along_terms import sum_runs
from reprosum.cpu.sums.dot_products import dot_run, multiply_rows, multiply_runs
from reprosum.cpu.sums.exact import finish_exactly, sum_exactly
from reprosum.cpu.sums.folds import add_run, finish_folds, sum_folds

# Runs shorter than this are summed across outputs, even when that means strided loads.
LONG_RUN = 48


# The result of a pass whose outputs are its estimates, unrounded, in an array of ESTIMATE.
UNROUNDED = Encoding("estimate", 3 * 64, 2 * 53)
ESTIMATE = np.dtype([("high", "f8"), ("low", "f8"), ("slack", "f8")])


class Encodings(NamedTuple):
    source: Encoding
    result: Encoding
    factor: Encoding | None = None

    @property
    def stay_in_range(self) -> bool:
        """Say whether no sum of these terms or products can overflow or underflow a float64."""
        return max(self.source.bits, (self.factor or self.source).bits) < 64


@functools.cache
def make_finisher(encodings: Encodings, sum_words: int = 0) -> Finisher:
    source, result, _ = encodings
    sum_words = sum_words or (
        2 if max(source.precision, result.precision) > FLOAT32.precision else 1
    )
    finish = store_tile[()] if result == UNROUNDED else finish_tile[result]
    return Finisher(finish.address, sum_words, encodings.stay_in_range)


def position_type(terms: Terms) -> np.dtype[Any]:
    return position_dtype(0) if terms.offsets is None else terms.offsets.dtype


def _run(
    terms: Terms,
    target: Target,
    kernel: Compiled,
    arguments: tuple[Any, ...],
    words: int,
    merge: Callable[[Tables], int],
) -> int:
    """Run a kernel whose last parameter is a Share, and whose states take that many words each."""
    outputs = target.out.size
    cuts = schedule.cut(terms.layout, terms.offsets, outputs, words)
    if cuts is None:
        return recording.launch(
            kernel, [(terms, target, *arguments, Share(0, outputs, 0, 1, None))]
        )
    tasks, to_merge = [], []
    for first, last, pieces in cuts:
        if pieces == 1:
            tasks.append((terms, target, *arguments, Share(first, last, 0, 1, None)))
            continue
        states = recording.scratch((pieces, table_words(last - first, words - 1)))
        to_merge.append(Tables(states, states.shape[1], pieces, first, last - first))
        for piece, state in enumerate(states):
            tasks.append((terms, target, *arguments, Share(first, last, piece, pieces, state)))
    return recording.launch(kernel, tasks) + sum(map(merge, to_merge))


def _sums_across(layout: Layout, is_ordered: bool) -> bool:
    """Say whether to vectorise across outputs rather than along each one's terms."""
    if is_ordered:
        return layout.columns > 1
    if layout.columns < LANES // 2:
        return False
    if abs(layout.column_stride) < abs(layout.along.stride):
        return True
    return layout.along.size < LONG_RUN * layout.cells


def _pace(layout: Layout, size: int) -> Pace:
    """Keep a few kilobytes in flight, and too few wide rows to fill one set of the cache."""
    if abs(layout.column_stride) > abs(layout.along.stride):
        return Pace(MAX_BATCH, 0)
    rows = min(max(4096 // (min(layout.columns, TILE) * size), 4), MAX_BATCH)
    return Pace(rows, rows)


def _is_alike(target: Target, encodings: Encodings) -> bool:
    return encodings.source == encodings.result and target.alpha == 1 and target.divisors is None


def _sum_kernel(
    terms: Terms, target: Target, encodings: Encodings
) -> tuple[Compiled, tuple[Any, ...]]:
    source = encodings.source
    layout, size, key = terms.layout, source.bits // 8, (source, position_type(terms))
    count = target.out.size * layout.positions // max(layout.cells, 1)
    if _sums_across(layout, terms.order is not None) or not tiers.is_due(sum_runs, key, count):
        careful, pace = sum_rows[key], _pace(layout, size)
        is_narrow = source.precision <= FLOAT32.precision and layout.column_stride == size
        is_short = layout.positions <= plain_rows.MAX_TERMS * layout.cells
        if not (is_narrow and is_short and tiers.is_due(plain_rows.sum_rows_plainly, key, count)):
            return careful, (pace,)
        is_alike = _is_alike(target, encodings)
        return plain_rows.sum_rows_plainly[key], (
            plain_rows.Careful(careful.address, pace),
            is_alike,
        )
    adjacent = terms.order is None and (layout.along.stride == size or layout.positions < 2)
    long_enough = layout.along.earlier is None or layout.along.size >= LONG_RUN
    return sum_runs[key], (0 if adjacent and long_enough else stage[key].address,)


def _product_kernel(terms: Terms, encodings: Encodings) -> tuple[Compiled, Any]:
    key = encodings.source, encodings.factor
    if _sums_across(terms.layout, False):
        pace = _pace(terms.layout, encodings.source.bits // 8)
        return multiply_rows[key], pace._replace(ahead=2 * pace.ahead)
    return multiply_runs[()], dot_run[key].address


def estimate_sums(
    terms: Terms,
    target: Target,
    encodings: Encodings,
    factors: Factors | None = None,
    is_quick: bool = False,
) -> int:
    """Rungs 1 and 2: write every output or mark it open. Return 0 if none is open.

    A quick pass over products does not find out which sums are exact.
    """
    if factors is None:
        kernel, how = _sum_kernel(terms, target, encodings)
    else:
        kernel, detail = _product_kernel(terms, encodings)
        how = factors, is_quick, detail

    def merge(tables: Tables) -> int:
        finisher = make_finisher(encodings, 2)
        return recording.launch(finish_tables[()], [(tables, target, finisher, 0, tables.outputs)])

    return _run(terms, target, kernel, (make_finisher(encodings), *how), 3, merge)


def staging_for(terms: Terms, encodings: Encodings, factors: Factors | None) -> tuple[int, Factors]:
    """Return the address of the terms' staging kernel, and the factors with that of theirs."""
    address = stage[encodings.source, position_type(terms)].address
    if factors is None:
        return address, Factors(None, terms.layout, 0)
    return address, factors._replace(stage=stage[encodings.factor, position_type(terms)].address)


def staged_kernel(
    terms: Terms, target: Target, encodings: Encodings, factors: Factors | None
) -> tuple[Compiled, tuple[Any, ...]]:
    """Return the kernel of rung 3, or of a K-fold sum, and its arguments after the target."""
    key, staging = (encodings.result, position_type(terms)), staging_for(terms, encodings, factors)
    if not target.fold:
        return sum_exactly[key], staging
    along = terms.layout.along
    is_run = (
        terms.order is None and along.earlier is None and 8 * along.stride == encodings.source.bits
    )
    is_plain = factors is None and target.alpha == 1 and target.fold <= 3
    is_long = terms.layout.positions > BLOCK
    run = add_run[encodings.source].address if is_run and is_plain and is_long else 0
    return sum_folds[key], (*staging, run)


def _run_staged(
    finish: Kernel,
    words: int,
    terms: Terms,
    target: Target,
    encodings: Encodings,
    factors: Factors | None,
) -> None:
    def merge(tables: Tables) -> int:
        finisher = Finisher(0, words, False)
        return finish[encodings.result].run((tables, target, finisher, 0, tables.outputs))

    recording.spoil()
    _run(terms, target, *staged_kernel(terms, target, encodings, factors), words, merge)


def resolve_open(
    terms: Terms, target: Target, encodings: Encodings, factors: Factors | None = None
) -> None:
    """Rung 3: write every output that is marked open."""
    _run_staged(finish_exactly, wide.WORDS, terms, target, encodings, factors)


def fold_sums(
    terms: Terms, target: Target, encodings: Encodings, factors: Factors | None = None
) -> None:
    """Write every output's K-fold sum."""
    _run_staged(finish_folds, 1 + 2 * target.fold, terms, target, encodings, factors)
