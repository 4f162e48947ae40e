"""The pass that scatters without sorting: it picks the tables' kernels and shares out the work."""

import functools
from collections.abc import Callable
from typing import Any

from reprosum._core.encoding import Encoding
from reprosum._core.summation import fold
from reprosum.cpu.common import schedule
from reprosum.cpu.common.finish import (
    TABLE_HEADER,
    TILE,
    Finisher,
    Tables,
    finish_tables,
    table_words,
)
from reprosum.cpu.common.layout import Target
from reprosum.cpu.runtime import pool, recording
from reprosum.cpu.runtime.elements import NATIVE_FLOAT64
from reprosum.cpu.runtime.jit import Compiled, kernel
from reprosum.cpu.runtime.primitives import invoke, stack_words
from reprosum.cpu.scatter.table_adds import add_estimates, add_folds
from reprosum.cpu.scatter.table_feed import (
    BAD_INDEX,
    Method,
    Part,
    Stream,
    copy_batch,
    fill_table,
    sweep_tables,
)
from reprosum.cpu.sums.folds import finish_folds
from reprosum.cpu.sums.passes import Encodings, make_finisher

# More narrow terms than this would too often round, in a table too large to need no prefetching.
PLAIN_TERMS = 1 << 18
_COPIED = NATIVE_FLOAT64, Encoding("i", 64, 53)


@functools.cache
def _kernels(
    encodings: Encodings, index: Encoding, folds: int, is_adjacent: bool
) -> tuple[Method, Finisher, Compiled, Compiled]:
    if folds:
        finisher = Finisher(0, 1 + folds, False)
        add = add_folds
        finish = finish_folds[encodings.result]
    else:
        finisher, add, finish = make_finisher(encodings), add_estimates, finish_tables[()]
    key, fill = (encodings.source, index), fill_table[()]
    copy, adder = (0, add[key]) if is_adjacent else (copy_batch[key].address, add[_COPIED])
    method = Method(
        copy,
        adder.address,
        fill.address,
        finish.address,
        finisher.sum_words,
        folds > 0,
        PLAIN_TERMS if finisher.sum_words == 1 else -1,
    )
    return method, finisher, fill, finish


@kernel()
def _scatter_on_stack(
    stream: Stream, part: Part, method: Method, target: Target, finisher: Finisher
) -> int:
    table, outputs = (
        stack_words(TABLE_HEADER + 3 * TILE),
        part.outers * stream.cells * stream.columns,
    )
    if invoke(method.fill, (stream, Part(0, part.outers, 0, part.stop, table), method)):
        return BAD_INDEX
    return int(
        invoke(method.finish, (Tables(table, 0, 1, 0, outputs), target, finisher, 0, outputs))
    )


def prepare_small(
    encoding: Encoding, index: Encoding, shape: tuple[int, int, int], cells: int, by_rows: bool
) -> Callable[[Any, Any, Any, Any], int]:
    """Return an exact scatter of contiguous (outer, row, column) terms into at most TILE outputs.

    It takes (out, base, source, indices), as arrays or addresses, and returns 0 if it is done.
    """
    (outers, rows, columns), size, index_size = shape, encoding.bits // 8, index.bits // 8
    strides = rows * columns * size, columns * size, size
    index_strides = (
        (0, index_size, 0) if by_rows else tuple(s // size * index_size for s in strides)
    )
    method, finisher = _kernels(Encodings(encoding, encoding), index, 0, columns == 1)[:2]
    part, run = Part(0, outers, 0, rows, None), _scatter_on_stack[()].run
    plain = Target(None, None, 1.0, 0.0, False, None, 1, 1, 0)[2:]

    def scatter(out: Any, base: Any, source: Any, indices: Any) -> int:
        # Plain tuples in the order of Stream and Target: they are several times quicker to build.
        stream = source, strides, indices, index_strides, cells, columns
        return run((stream, part, method, (out, base, *plain), finisher))

    return scatter


def scatter_into_tables(
    stream: Stream, rows: int, target: Target, encodings: Encodings, index: Encoding, budget: int
) -> int | None:
    """Do as estimate_sums or fold_sums. Return BAD_INDEX if one is out of range.

    Return None, with nothing done, if the tables would take more than budget bytes.
    """
    is_adjacent = (
        stream.columns == 1
        and 8 * stream.source_strides.row == encodings.source.bits
        and 8 * stream.index_strides.row == index.bits
    )
    method, finisher, fill, finish = _kernels(encodings, index, target.fold, is_adjacent)
    slab = stream.cells * stream.columns
    outers = target.out.size // slab
    step = 1 if outers == 1 else min(TILE // slab + 1, outers)
    words = table_words(step * slab, target.fold or method.sum_words)
    least, most = -(-rows // fold.MAX_DEPOSITS) if target.fold else 1, budget // (8 * words)
    if most < least:
        return None
    threads = schedule.count_tasks(outers * (rows * stream.columns + slab))
    threads = min(threads, pool.get_threads(), most)

    if outers > 1 and outers >= threads and least == 1:
        tables = recording.scratch((threads, words))
        sweeps = [
            (stream, Part(a, b - a, 0, rows, table), method, target, finisher, step)
            for (a, b), table in zip(schedule.even_cuts(0, outers, threads), tables, strict=True)
        ]
        return recording.launch(sweep_tables[()], sweeps)

    # A further table must save more than it costs to clear and merge.
    pieces = max(min(threads, 2 * rows // stream.cells), least)
    tables, left_open = recording.scratch((pieces, words)), 0
    for outer in range(outers):
        fills = [
            (stream, Part(outer, 1, a, b, table), method)
            for (a, b), table in zip(schedule.even_cuts(0, rows, pieces), tables, strict=True)
        ]
        if recording.launch(fill, fills):
            return BAD_INDEX
        filled = Tables(tables, words, pieces, outer * slab, slab)
        cuts = schedule.even_cuts(0, slab, schedule.count_tasks(slab * pieces))
        left_open += recording.launch(finish, [(filled, target, finisher, *cut) for cut in cuts])
    return left_open
