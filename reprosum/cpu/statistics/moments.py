"""var and norm, from the estimates of a sum and of a sum of squares, or else exactly."""

import math

from reprosum._core.formats import (
    FLOAT32,
    NOT_A_NUMBER,
    is_finite,
    power_of_two,
    special_bits,
    special_flags,
)
from reprosum._core.machine import portable
from reprosum._core.summation import estimate, moments, wide
from reprosum._core.summation.bins import BLOCK
from reprosum._core.summation.moments import Moment
from reprosum.cpu.common.axes import TABLE_WORDS, terms_of
from reprosum.cpu.common.finish import PLANE, TILE, UNROUNDED, finish_tile, put, stored
from reprosum.cpu.common.layout import (
    SHORT_POSITIONS,
    Codes,
    Factors,
    Share,
    Target,
    Terms,
    Work,
    locate,
    origin_of,
    unscaled_target,
    work_on,
)
from reprosum.cpu.common.staging import STAGED_TERMS, stage
from reprosum.cpu.runtime.elements import encoded_at, format_of, item_size, write_bits
from reprosum.cpu.runtime.jit import find, kernel
from reprosum.cpu.runtime.primitives import (
    Floats,
    address_of,
    as_floats,
    skip,
    stack_words,
    words_at,
)
from reprosum.cpu.runtime.room import Room, scratch
from reprosum.cpu.runtime.shared import Setting
from reprosum.cpu.runtime.teams import ANYONE, count_tasks, spread
from reprosum.cpu.runtime.views import View, count_of, is_float, precision_of
from reprosum.cpu.runtime.words import MAX_WORDS, invoke, pack
from reprosum.cpu.sums.exact import add_terms, is_open
from reprosum.cpu.sums.passes import estimate_products, estimate_sums

_CONSTANT = -1
SCREENS = Setting("screen of moments", 1)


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
    start: int,
    stop: int,
) -> int:
    """Write some outputs from their estimates, and return how many are open.

    gap is as for must_be_zero. Unless it is 0, the terms are too narrow to overflow.
    """
    tile, left_open = as_floats(stack_words(3 * PLANE)), 0
    for first in range(start, stop, TILE):
        count = min(TILE, stop - first)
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
    terms: Terms, target: Target, stage: int, is_variance: bool, start: int, stop: int
) -> int:
    """Write the open outputs whose terms are constant or not finite. Return how many others."""
    buffer, fmt, left_open = as_floats(stack_words(BLOCK)), format_of(target.out), 0
    for output in range(start, stop):
        if is_open(target.out, output):
            known = _screen(terms, stage, output, is_variance, buffer)
            bits = special_bits(known, fmt) if known > 0 else 0 if known else estimate.OPEN
            write_bits(target.out, output * item_size(target.out), bits)
            left_open += known == 0
    return left_open


@kernel("result", "position")
def resolve_moments(
    terms: Terms, target: Target, stage: int, moment: Moment, start: int, stop: int
) -> int:
    """Rung 3: write every output that is marked open."""
    squares, share = stack_words(wide.WORDS), Share(start, stop, 0, 1, words_at(0))
    total = stack_words(wide.WORDS)
    spread = stack_words(wide.WORDS)
    buffer, fmt = as_floats(stack_words(2 * BLOCK)), format_of(target.out)
    for output in range(start, stop):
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


@kernel()
def _finish_open(work: Work, moment: Moment, may_screen: bool) -> int:
    (source, result, _, position), words = work.codes, stack_words(MAX_WORDS)
    count = pack(words, (work.terms, work.target, find(stage, source, position)))
    tasks, left_open = count_tasks(work.outputs * work.terms.layout.positions), 1
    if may_screen:
        words[count], screen = moment.terms > 0, find(_finish_screened, result, position)
        left_open = spread(screen, words, count + 1, work.outputs, tasks, ANYONE)
    if left_open:
        count += pack(skip(words, count), moment)
        spread(find(resolve_moments, result, position), words, count, work.outputs, tasks, ANYONE)
    return 0


@kernel()
def compute(room: Room, x: View, summed: int, out: View, moment: Moment) -> int:
    """Write the moments. x is the real part of complex terms. summed has a bit for each axis."""
    outputs, terms = count_of(out), terms_of(x, summed, stack_words(2 * TABLE_WORDS))
    plane, words, none = 3 * outputs * moment.parts, stack_words(MAX_WORDS), encoded_at(0)
    squares, codes = scratch(room, 2 * plane), Codes(x.code, UNROUNDED, x.code, SHORT_POSITIONS)
    for part in range(moment.parts):
        own = Terms(skip(terms.source, part * moment.part_stride), terms.layout, none, none)
        for is_sum in range(2 if moment.terms else 1):
            estimates = encoded_at(address_of(skip(squares, is_sum * plane + 3 * part * outputs)))
            work = work_on(room, own, unscaled_target(estimates, none, 0), codes, outputs)
            invoke(find(estimate_sums if is_sum else estimate_products, 0, 0), (work, False))
    is_narrow = is_float(x.code) & (precision_of(x.code) <= FLOAT32.precision)
    gap, target = (
        power_of_two(-precision_of(x.code)) * is_narrow,
        unscaled_target(out.data, none, 0),
    )
    finish, sums = find(finish_tile, out.code, 0), skip(squares, plane)
    count = pack(words, (target, finish, moment, gap, squares, sums, outputs))
    if spread(find(_finish, 0, 0), words, count, outputs, count_tasks(16 * outputs), ANYONE):
        work = work_on(room, terms, target, Codes(x.code, out.code, 0, SHORT_POSITIONS), outputs)
        invoke(
            find(_finish_open, 0, 0),
            (work, moment, (not is_narrow) & (moment.parts == 1) & (SCREENS.value != 0)),
        )
    return 0
