"""var and norm, from the estimates of a sum and of a sum of squares, or else exactly."""

from reprosum._core.machine import portable
from reprosum._core.summation import estimate, moments, wide
from reprosum._core.summation.bins import BLOCK
from reprosum._core.summation.moments import Moment
from reprosum.cpu.common import schedule
from reprosum.cpu.common.finish import PLANE, TILE, finish_tile, put, stored
from reprosum.cpu.common.layout import Factors, Share, Target, Terms
from reprosum.cpu.runtime import pool, recording
from reprosum.cpu.runtime.elements import format_of, item_size, write_bits
from reprosum.cpu.runtime.jit import kernel
from reprosum.cpu.runtime.primitives import Floats, as_floats, invoke, skip, stack_words
from reprosum.cpu.sums import passes
from reprosum.cpu.sums.exact import add_terms, is_open


@portable
def _combine(
    moment: Moment, squares: Floats, sums: Floats, outputs: int, at: int
) -> estimate.Estimate:
    high, low, slack = stored(squares, at)
    if moment.parts == 2:
        high, low, slack = estimate.merge(high, low, slack, stored(squares, outputs + at))
    last = (moment.parts - 1) * outputs + at
    return moments.combine(moment, (high, low, slack), stored(sums, at), stored(sums, last))


@kernel()
def _finish(
    target: Target,
    finish: int,
    moment: Moment,
    squares: Floats,
    sums: Floats,
    outputs: int,
    share: Share,
) -> int:
    tile, left_open = as_floats(stack_words(3 * PLANE)), 0
    for first in range(share.first, share.last, TILE):
        count = min(TILE, share.last - first)
        for i in range(count):
            put(tile, i, _combine(moment, squares, sums, outputs, first + i))
        left_open += invoke(finish, (target, first, count, tile, False))
    return left_open


@kernel("result", "position")
def _resolve(terms: Terms, target: Target, stage: int, moment: Moment, share: Share) -> int:
    squares = stack_words(wide.WORDS)
    total = stack_words(wide.WORDS)
    spread = stack_words(wide.WORDS)
    buffer, fmt = as_floats(stack_words(2 * BLOCK)), format_of(target.out)
    for output in range(share.first, share.last):
        if not is_open(target.out, output):
            continue
        wide.clear(squares)
        wide.clear(spread)
        for part in range(moment.parts):
            source = skip(terms.source, part * moment.part_stride)
            one_part = Terms(source, terms.layout, terms.offsets, terms.order)
            wide.clear(total)
            for is_sum in range(2 if moment.terms else 1):
                factors = Factors(source, terms.layout, 0 if is_sum else stage)
                state = total if is_sum else squares
                add_terms(state, one_part, stage, factors, output, 1.0, share, buffer)
            wide.subtract_square(spread, total, moment.shift)
        bits = moments.result(moment, squares, spread, fmt)
        write_bits(target.out, output * item_size(target.out), bits)
    return 0


def _shares(outputs: int, work: int) -> list[Share]:
    cuts = schedule.even_cuts(0, outputs, min(schedule.count_tasks(work), outputs))
    return [Share(first, last, 0, 1, None) for first, last in cuts]


def finish_moments(
    target: Target, encodings: passes.Encodings, moment: Moment, squares: Floats, sums: Floats
) -> int:
    """Write every output from its estimates, one array a part, or mark it open. Return how many."""
    outputs, finish = target.out.size, finish_tile[encodings.result].address
    tasks = [
        (target, finish, moment, squares, sums, outputs, s) for s in _shares(outputs, 16 * outputs)
    ]
    return recording.launch(_finish[()], tasks)


def resolve_moments(
    terms: Terms, target: Target, encodings: passes.Encodings, moment: Moment
) -> None:
    """Rung 3: write every output that is marked open."""
    outputs, stage = target.out.size, passes.staging_for(terms, encodings, None)[0]
    tasks = [
        (terms, target, stage, moment, s)
        for s in _shares(outputs, outputs * terms.layout.positions)
    ]
    pool.run_all(_resolve[encodings.result, passes.position_type(terms)].run, tasks)
