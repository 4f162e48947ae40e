"""Cuts a pass into tasks of about equal work. No result depends on the cuts."""

from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from reprosum.cpu.common.layout import Layout
from reprosum.cpu.runtime import pool, recording

# Less work than this, in terms, is not worth waking a thread for.
MIN_TASK = 1 << 16
# A recorded call's threads start without Python, so they repay this many times less work.
_NATIVE_SPEEDUP = 8
# Several tasks a thread even out the load when one thread is held up.
_TASKS_A_THREAD = 4
# Cutting rows of outputs narrower than this would waste the memory that each row brings in.
_MIN_OUTPUTS = 1024
# A piece has enough terms an output to outweigh merging it.
MIN_PIECE = 256
_STATE_WORDS = 2 << 20

Cut = tuple[int, int, int]  # outputs first to last - 1, with their terms cut into that many pieces


def count_tasks(work: int) -> int:
    threads = pool.get_threads()
    if recording.current():
        return max(min(work * _NATIVE_SPEEDUP // MIN_TASK, threads), 1)
    if threads == 1 or work < 2 * MIN_TASK:
        return 1
    return min(work // MIN_TASK, threads * _TASKS_A_THREAD)


def even_cuts(start: int, stop: int, parts: int) -> list[tuple[int, int]]:
    if parts == 1:
        return [(start, stop)]
    return list(pairwise(start + (stop - start) * part // parts for part in range(parts + 1)))


def _cut_alike(
    layout: Layout, first: int, last: int, terms: int, tasks: int, words: int
) -> list[Cut]:
    """Cut outputs that have that many terms each, and states of that many words."""
    outputs = last - first
    pieces = min(tasks, terms // MIN_PIECE)
    interleaved = layout.columns > 1 and abs(layout.column_stride) < abs(layout.along.stride)
    shares = outputs // (_MIN_OUTPUTS if interleaved else 1)
    too_few = shares < (2 * pool.get_threads() if interleaved else 4 * tasks)
    if pieces > 1 and too_few and outputs * pieces * words <= _STATE_WORDS:
        return [(first, last, pieces)]
    if shares >= pool.get_threads():
        tasks = min(tasks, shares)
    return [(a, b, 1) for a, b in even_cuts(first, last, min(tasks, outputs))]


def _cut_cells(layout: Layout, offsets: NDArray[Any], tasks: int, words: int) -> list[Cut]:
    """Cut one outer's outputs so that a cell with many of the terms is shared out too."""
    begin, total = int(offsets[0]), int(offsets[-1]) - int(offsets[0])
    marks = np.array([start for start, _ in even_cuts(begin, begin + total, tasks)], offsets.dtype)
    marked = np.minimum(offsets.searchsorted(marks, "right"), layout.cells) - 1
    sizes = {cell: int(offsets[cell + 1]) - int(offsets[cell]) for cell in marked.tolist()}
    hubs = {cell: size for cell, size in sizes.items() if size * tasks > total}
    by_cells = (start for start, _ in even_cuts(0, layout.cells, tasks))
    cuts = []
    for a, b in pairwise(sorted({*sizes, *(hub + 1 for hub in hubs), *by_cells, layout.cells})):
        first, last = a * layout.columns, b * layout.columns
        if a in hubs:
            cuts += _cut_alike(layout, first, last, hubs[a], hubs[a] * tasks // total + 1, words)
        else:
            cuts.append((first, last, 1))
    return cuts


def cut(layout: Layout, offsets: NDArray[Any] | None, outputs: int, words: int) -> list[Cut] | None:
    """Cut a pass whose unrounded sums take that many words each, unless it is too small."""
    tasks = count_tasks(outputs + outputs // layout.cells * layout.positions)
    if tasks == 1:
        return None
    if offsets is None:
        return _cut_alike(layout, 0, outputs, layout.positions, tasks, words)
    slab = layout.cells * layout.columns
    if outputs >= tasks * slab:
        return [(a, b, 1) for a, b in even_cuts(0, outputs, tasks)]
    cuts = _cut_cells(layout, offsets, -(-tasks * slab // outputs), words)
    return [(at + a, at + b, pieces) for at in range(0, outputs, slab) for a, b, pieces in cuts]


def row_shares(*arrays: NDArray[Any]) -> list[list[NDArray[Any]]]:
    """Cut contiguous arrays of one shape into rows, for each thread."""
    rows = [x.reshape(-1, x.shape[-1]) for x in arrays]
    tasks = min(count_tasks(rows[0].size), len(rows[0]), pool.get_threads())
    return [[x[a:b] for x in rows] for a, b in even_cuts(0, len(rows[0]), tasks)]
