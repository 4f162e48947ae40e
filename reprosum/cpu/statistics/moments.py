"""var and norm, from the estimates of a sum and of a sum of squares, or else exactly."""

import math

from reprosum._core.formats import FLOAT32, NOT_A_NUMBER, is_finite, special_bits, special_flags
from reprosum._core.machine import portable
from reprosum._core.summation import estimate, moments, wide
from reprosum._core.summation.bins import BLOCK
from reprosum._core.summation.moments import Moment
from reprosum.cpu.common import schedule
from reprosum.cpu.common.finish import PLANE, TILE, finish_tile, put, stored
from reprosum.cpu.common.layout import Factors, Share, Target, Terms, locate, origin_of
from reprosum.cpu.common.staging import STAGED_TERMS
from reprosum.cpu.runtime import pool, recording
from reprosum.cpu.runtime.elements import format_of, item_size, write_bits
from reprosum.cpu.runtime.jit import kernel
from reprosum.cpu.runtime.primitives import Floats, as_floats, invoke, skip, stack_words
from reprosum.cpu.sums import passes
from reprosum.cpu.sums.exact import add_terms, is_open

_CONSTANT = -1


@portable
def _combine(
    moment: Moment, gap: float, squares: Floats, sums: Floats, outputs: int, at: int
) -> estimate.Estimate:
    high, low, slack = stored(squares, at)
    if moment.parts == 2:
        high, low, slack = estimate.merge(high, low, slack, stored(squares, outputs + at))
    last = (moment.parts - 1) * outputs + at
    value = moments.combine(moment, (high, low, slack), stored(sums, at), stored(sums, last))
    if not is_finite(high):
        return math.nan if moment.terms else high, 0.0, math.inf
    is_zero = moments.must_be_zero(moment, value, high, gap)
    return (0.0, 0.0, 0.0) if is_zero else moments.finished(moment, value)


@kernel()
def _finish(
    target: Target,
    finish: int,
    moment: Moment,
    gap: float,
    squares: Floats,
    sums: Floats,
    outputs: int,
    share: Share,
) -> int:
    """gap is as for must_be_zero. Unless it is 0, the terms are too narrow to overflow."""
    tile, left_open = as_floats(stack_words(3 * PLANE)), 0
    for first in range(share.first, share.last, TILE):
        count = min(TILE, share.last - first)
        for i in range(count):
            put(tile, i, _combine(moment, gap, squares, sums, outputs, first + i))
        left_open += invoke(finish, (target, first, count, tile, gap > 0))
    return left_open


@portable
def _screen(terms: Terms, stage: int, output: int, is_variance: bool, buffer: Floats) -> int:
    """Return the flags of the squares of an output's terms, or else _CONSTANT, or else 0."""
    outer, _, column = locate(terms.layout, output)
    origin, flags, varies, first = origin_of(terms.layout, outer, column), 0, False, 0.0
    for position in range(0, terms.layout.positions, STAGED_TERMS):
        count = min(STAGED_TERMS, terms.layout.positions - position)
        if invoke(stage, (terms, origin, position, count, buffer)) > count:  # long integers
            return 0
        first = first if position else buffer[0]
        for i in range(count):
            flags |= 0 if is_finite(buffer[i]) else special_flags(abs(buffer[i]))
            varies |= buffer[i] != first
        if flags and is_variance:
            return NOT_A_NUMBER
    return flags if flags or varies or not is_variance else _CONSTANT


@kernel("result", "position")
def _finish_screened(
    terms: Terms, target: Target, stage: int, is_variance: bool, share: Share
) -> int:
    """Write the open outputs whose terms are constant or not finite. Return how many others."""
    buffer, fmt, left_open = as_floats(stack_words(BLOCK)), format_of(target.out), 0
    for output in range(share.first, share.last):
        if is_open(target.out, output):
            known = _screen(terms, stage, output, is_variance, buffer)
            bits = special_bits(known, fmt) if known > 0 else 0 if known else estimate.OPEN
            write_bits(target.out, output * item_size(target.out), bits)
            left_open += known == 0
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
    terms: Terms,
    target: Target,
    encodings: passes.Encodings,
    moment: Moment,
    squares: Floats,
    sums: Floats,
) -> int:
    """Write every output from its estimates, one array a part, or mark it open. Return how many."""
    outputs, finish = target.out.size, finish_tile[encodings.result].address
    is_narrow = encodings.source.kind == "f" and encodings.source.precision <= FLOAT32.precision
    gap, may_screen = (
        2.0**-encodings.source.precision * is_narrow,
        not is_narrow and moment.parts == 1,
    )

    def finish_share(share: Share) -> int:
        arguments = target, finish, moment, gap, squares, sums, outputs, share
        left_open = recording.launch(_finish[()], [arguments], outputs * may_screen)
        if not (may_screen and (left_open or recording.is_wanted())):
            return left_open
        screen = _finish_screened[encodings.result, passes.position_type(terms)]
        stage = passes.staging_for(terms, encodings, None)[0]
        return recording.launch(screen, [(terms, target, stage, moment.terms > 0, share)])

    work = outputs * max(16, terms.layout.positions // 8 * may_screen)
    return sum(recording.each(finish_share, _shares(outputs, work)))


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
