"""The pass that scatters without sorting: it picks the tables' kernels and shares out the work."""

from reprosum._core.machine import portable
from reprosum._core.summation import fold
from reprosum.cpu.common.finish import (
    TILE,
    Finisher,
    Tables,
    finish_tables,
    finisher_for,
    table_words,
)
from reprosum.cpu.common.layout import LONG_POSITIONS, Codes, Target
from reprosum.cpu.runtime.elements import NATIVE_FLOAT64
from reprosum.cpu.runtime.jit import find, kernel
from reprosum.cpu.runtime.pool import THREADS
from reprosum.cpu.runtime.primitives import stack_words
from reprosum.cpu.runtime.room import Room, release, scratch
from reprosum.cpu.runtime.shared import Setting
from reprosum.cpu.runtime.teams import ANYONE, count_tasks, spread
from reprosum.cpu.runtime.views import CODES, size_of
from reprosum.cpu.runtime.words import MAX_WORDS, pack
from reprosum.cpu.scatter.table_adds import add_estimates, add_folds
from reprosum.cpu.scatter.table_feed import (
    BAD_INDEX,
    Method,
    Stream,
    copy_batch,
    fill_table,
    sweep_tables,
)
from reprosum.cpu.sums.folds import finish_folds

DECLINED = -2
# Tables may take this many bytes, and as many as the operands.
ALLOWANCE = Setting("bytes of tables", 48 << 20)
# More narrow terms than this would too often round, in a table too large to need no prefetching.
_NAIVE_TERMS = 1 << 18
_FLOAT64 = CODES[NATIVE_FLOAT64]


@portable
def _method(stream: Stream, codes: Codes, index: int, folds: int) -> tuple[Method, Finisher]:
    add, finish, code = add_folds, finish_folds, codes.result
    finisher, copy, source = Finisher(0, 1 + folds, False), 0, codes.source
    if not folds:
        add, finish, code, finisher = add_estimates, finish_tables, 0, finisher_for(codes)
    is_adjacent = (stream.columns == 1) & (stream.source_strides.row == size_of(source))
    if not is_adjacent & (stream.index_strides.row == size_of(index)):
        copy, source, index = find(copy_batch, source, index), _FLOAT64, LONG_POSITIONS
    kernels = copy, find(add, source, index), find(finish, code, 0)
    naive_terms = _NAIVE_TERMS if finisher.sum_words == 1 else -1
    return Method(*kernels, finisher.sum_words, folds > 0, naive_terms), finisher


@kernel()
def scatter_into_tables(
    room: Room, stream: Stream, target: Target, codes: Codes, index: int
) -> int:
    """Do as estimate_sums, or write each K-fold sum. index is the code of the stream's.

    Return BAD_INDEX if one is out of range, or DECLINED if the tables would take too much memory.
    """
    outers, rows, slab = stream.outers, stream.rows, stream.cells * stream.columns
    method, finisher = _method(stream, codes, index, target.fold)
    step = min(TILE // slab + 1, outers)
    size = table_words(step * slab, target.fold or method.sum_words)
    operands = rows * stream.columns * size_of(codes.source) + slab * size_of(codes.result)
    most = (ALLOWANCE.value + outers * operands + rows * size_of(index)) // (8 * size)
    least = -(-rows // fold.MAX_DEPOSITS) if target.fold else 1
    if most < least:
        return DECLINED
    threads = min(count_tasks(outers * (rows * stream.columns + slab)), THREADS.value, most)
    is_swept = (outers > 1) & (outers >= threads) & (least == 1)
    # A further table must save more than it costs to clear and merge.
    pieces = threads if is_swept else max(min(threads, 2 * rows // stream.cells), least)
    tables, words, left_open = scratch(room, pieces * size), stack_words(MAX_WORDS), 0
    filler = find(fill_table, 0, 0)
    if is_swept:
        count = pack(words, (stream, method, tables, size, pieces, filler, target, finisher, step))
        left_open = spread(find(sweep_tables, 0, 0), words, count, pieces, pieces, ANYONE)
    for outer in range(0 if is_swept else outers):
        count = pack(words, (stream, method, tables, size, pieces, outer, 1))
        if spread(filler, words, count, pieces, pieces, ANYONE):
            return BAD_INDEX
        count = pack(words, (Tables(tables, size, pieces, outer * slab, slab), target, finisher))
        left_open += spread(method.finish, words, count, slab, count_tasks(slab * pieces), ANYONE)
    release(room, tables)
    return left_open
