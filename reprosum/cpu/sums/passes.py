"""The passes over terms that are grouped by output: each picks a kernel and shares out the work."""

from reprosum._core.formats import FLOAT32
from reprosum._core.machine import portable
from reprosum._core.summation import wide
from reprosum._core.summation.bins import BLOCK
from reprosum.cpu.common import schedule
from reprosum.cpu.common.finish import TILE, Finisher, finish_tables, finisher_for
from reprosum.cpu.common.layout import Factors, Layout, Work
from reprosum.cpu.common.schedule import Pass
from reprosum.cpu.common.staging import stage
from reprosum.cpu.runtime.jit import find, kernel
from reprosum.cpu.runtime.primitives import Words, is_given, skip, stack_words
from reprosum.cpu.runtime.shared import Setting
from reprosum.cpu.runtime.tiers import is_due
from reprosum.cpu.runtime.vectors import LANES
from reprosum.cpu.runtime.views import precision_of, size_of
from reprosum.cpu.runtime.words import MAX_WORDS, pack
from reprosum.cpu.sums.across_outputs import MAX_BATCH, Pace, sum_rows
from reprosum.cpu.sums.along_terms import sum_runs
from reprosum.cpu.sums.dot_products import dot_run, multiply_rows, multiply_runs
from reprosum.cpu.sums.exact import finish_exactly, sum_exactly
from reprosum.cpu.sums.folds import add_run, finish_folds, sum_folds
from reprosum.cpu.sums.plain_rows import MAX_TERMS, sum_rows_naively

# Runs shorter than this are summed across outputs, even when that means strided loads.
LONG_RUN = 48
# With fewer columns than this, a vector across them would be mostly empty.
MIN_COLUMNS = Setting("least columns to sum across", LANES // 2)
ARE_PLAIN_SUMS_TRIED = Setting("plain sums", 1)
# From this many terms, a K-fold sum reads adjacent ones where they lie.
UNSTAGED_FROM = Setting("unstaged runs", BLOCK + 1)


@portable
def _sums_across(layout: Layout) -> bool:
    """Say whether to vectorise across outputs rather than along each one's terms."""
    is_interleaved = abs(layout.column_stride) < abs(layout.along.stride)
    is_short = layout.along.size < LONG_RUN * layout.cells
    return (layout.columns >= MIN_COLUMNS.value) & (is_interleaved | is_short)


@portable
def _pace(layout: Layout, size: int) -> Pace:
    """Return a pace with a few kilobytes in flight, and too few long rows to fill a cache set."""
    if abs(layout.column_stride) > abs(layout.along.stride):
        return Pace(MAX_BATCH, 0)
    rows = min(max(4096 // (min(layout.columns, TILE) * size), 4), MAX_BATCH)
    return Pace(rows, rows)


@portable
def _estimate(work: Work, address: int, words: Words, count: int, finisher: Finisher) -> int:
    merged = Finisher(finisher.address, 2, finisher.overflow_free)
    return schedule.run(work, Pass(address, words, count, 3, finish_tables, 0, merged))


@kernel()
def estimate_sums(work: Work) -> int:
    """Rungs 1 and 2: write every output or mark it open. Return how many are open."""
    terms, target, (source, result, _, position) = work.terms, work.target, work.codes
    layout, size, finisher = terms.layout, size_of(source), finisher_for(work.codes)
    words, in_all = stack_words(MAX_WORDS), work.outputs // layout.cells * layout.positions
    count, is_ordered = pack(words, (terms, target, finisher)), is_given(terms.order)
    rest, is_across = skip(words, count), layout.columns > 1 if is_ordered else _sums_across(layout)
    if is_across or not is_due(sum_runs, source, position, in_all):
        address, pace = find(sum_rows, source, position), _pace(layout, size)
        is_narrow = (precision_of(source) <= FLOAT32.precision) & (layout.column_stride == size)
        is_short = layout.positions <= MAX_TERMS * layout.cells * ARE_PLAIN_SUMS_TRIED.value
        if is_narrow & is_short and is_due(sum_rows_naively, source, position, in_all):
            is_alike = (source == result) & (target.alpha == 1) & (not is_given(target.divisors))
            count += pack(rest, (address, pace, is_alike))
            address = find(sum_rows_naively, source, position)
        else:
            count += pack(rest, pace)
    else:
        is_adjacent = (not is_ordered) & ((layout.along.stride == size) | (layout.positions < 2))
        is_long = (not is_given(layout.along.earlier)) | (layout.along.size >= LONG_RUN)
        rest[0] = 0 if is_adjacent & is_long else find(stage, source, position)
        address, count = find(sum_runs, source, position), count + 1
    return _estimate(work, address, words, count, finisher)


@kernel()
def estimate_products(work: Work, is_quick: bool) -> int:
    """Do as estimate_sums. A quick pass does not find out which sums are exact."""
    layout, (source, _, factor, _) = work.terms.layout, work.codes
    words, finisher = stack_words(MAX_WORDS), finisher_for(work.codes)
    count = pack(words, (work.terms, work.target, finisher, work.factors, is_quick))
    if _sums_across(layout):
        batch, ahead = _pace(layout, size_of(source))
        address = find(multiply_rows, source, factor)
        count += pack(skip(words, count), (batch, 2 * ahead))
    else:
        address, words[count] = find(multiply_runs, 0, 0), find(dot_run, source, factor)
        count += 1
    return _estimate(work, address, words, count, finisher)


@portable
def staged_pass(work: Work, words: Words) -> Pass:
    """Return the pass of rung 3, or of a K-fold sum."""
    terms, target, (source, result, factor, position) = work.terms, work.target, work.codes
    stager, along = find(stage, factor, position) if factor else 0, terms.layout.along
    factors = Factors(work.factors.source, work.factors.layout, stager)
    count = pack(words, (terms, target, find(stage, source, position), factors))
    add, merge, state_words = sum_exactly, finish_exactly, wide.WORDS
    if target.fold:
        is_run = not (is_given(terms.order) | is_given(along.earlier))
        is_run &= (along.stride == size_of(source)) & (along.size >= UNSTAGED_FROM.value)
        suits_add_run = (factor == 0) & (target.alpha == 1) & (target.fold <= 3)
        words[count] = find(add_run, source, 0) if is_run & suits_add_run else 0
        add, merge, state_words, count = sum_folds, finish_folds, 1 + 2 * target.fold, count + 1
    address, finisher = find(add, result, position), Finisher(0, state_words, False)
    return Pass(address, words, count, state_words, merge, result, finisher)


@kernel()
def resolve(work: Work) -> int:
    """Write every output that is marked open, on rung 3; or with a fold, every K-fold sum."""
    return schedule.run(work, staged_pass(work, stack_words(MAX_WORDS)))
