"""The passes over terms that are grouped by output: each picks a kernel and shares out the work."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from reprosum._core import wide
from reprosum._core.encoding import Encoding
from reprosum._core.formats import FLOAT32
from reprosum.cpu import pool, schedule
from reprosum.cpu.exact import finish_exactly, sum_exactly
from reprosum.cpu.finish import (
    TILE,
    Finisher,
    Tables,
    allocate_tables,
    finish_tables,
    finish_tile,
    table_words,
)
from reprosum.cpu.folds import finish_folds, sum_folds
from reprosum.cpu.grouping import position_dtype
from reprosum.cpu.jit import Compiled
from reprosum.cpu.lanes import LANES
from reprosum.cpu.layout import Layout, Share, Target, Terms
from reprosum.cpu.rows import MAX_BATCH, Pace, sum_rows
from reprosum.cpu.runs import sum_runs
from reprosum.cpu.staging import stage

# Runs shorter than this are summed across outputs, even when that means strided loads.
LONG_RUN = 48


class Encodings(NamedTuple):
    source: Encoding
    result: Encoding


@functools.cache
def make_finisher(encodings: Encodings, depth: int = 0) -> Finisher:
    source, result = encodings
    depth = depth or (2 if max(source.precision, result.precision) > FLOAT32.precision else 1)
    return Finisher(finish_tile[result].address, depth, source.bits < 64)


def _positions(terms: Terms) -> np.dtype[Any]:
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
    spans = schedule.cut(terms.layout, terms.offsets, outputs, words)
    if spans is None:
        return kernel.run((terms, target, *arguments, Share(0, outputs, 0, 1, None)))
    tasks, to_merge = [], []
    for first, last, pieces in spans:
        if pieces == 1:
            tasks.append((terms, target, *arguments, Share(first, last, 0, 1, None)))
            continue
        states = allocate_tables(pieces, table_words(last - first, words - 1))
        to_merge.append(Tables(states, states.shape[1], pieces, first, last - first))
        for piece, state in enumerate(states):
            tasks.append((terms, target, *arguments, Share(first, last, piece, pieces, state)))
    return sum(pool.run_all(kernel.run, tasks)) + sum(map(merge, to_merge))


def _sums_across(layout: Layout, is_ordered: bool) -> bool:
    """Say whether to vectorise across outputs rather than along each one's terms."""
    if is_ordered:
        return layout.lanes > 1
    if layout.lanes < LANES // 2:
        return False
    if abs(layout.lane_stride) < abs(layout.along.stride):
        return True
    return layout.along.size < LONG_RUN * layout.cells


def _pace(layout: Layout, size: int) -> Pace:
    """Keep a few kilobytes in flight, and too few wide rows to fill one set of the cache."""
    if abs(layout.lane_stride) > abs(layout.along.stride):
        return Pace(MAX_BATCH, 0)
    rows = min(max(4096 // (min(layout.lanes, TILE) * size), 4), MAX_BATCH)
    return Pace(rows, rows)


def estimate_sums(terms: Terms, target: Target, encodings: Encodings) -> int:
    """Rungs 1 and 2: write every output or mark it open. Return 0 if none is open."""
    layout, size = terms.layout, encodings.source.bits // 8
    key, finisher = (encodings.source, _positions(terms)), make_finisher(encodings)
    how: Any
    if _sums_across(layout, terms.order is not None):
        kernel, how = sum_rows[key], _pace(layout, size)
    else:
        adjacent = terms.order is None and (layout.along.stride == size or layout.positions < 2)
        long_enough = layout.along.earlier is None or layout.along.size >= LONG_RUN
        kernel, how = sum_runs[key], 0 if adjacent and long_enough else stage[key].address

    def merge(tables: Tables) -> int:
        return finish_tables[()].run(
            (tables, target, make_finisher(encodings, 2), 0, tables.outputs)
        )

    return _run(terms, target, kernel, (finisher, how), 3, merge)


def _run_staged(
    terms: Terms, target: Target, encodings: Encodings, summer: Any, merger: Any, words: int
) -> None:
    def merge(tables: Tables) -> int:
        arguments = tables, target, Finisher(0, words, False), 0, tables.outputs
        return int(merger[encodings.result].run(arguments))

    staging = stage[encodings.source, _positions(terms)].address
    _run(terms, target, summer[encodings.result, _positions(terms)], (staging,), words, merge)


def resolve_open(terms: Terms, target: Target, encodings: Encodings) -> None:
    """Rung 3: write every output that is marked open."""
    _run_staged(terms, target, encodings, sum_exactly, finish_exactly, wide.WORDS)


def fold_sums(terms: Terms, target: Target, encodings: Encodings) -> None:
    """Write every output's K-fold sum."""
    _run_staged(terms, target, encodings, sum_folds, finish_folds, 1 + 2 * target.fold)
