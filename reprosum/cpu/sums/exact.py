"""Rung 3: recomputes each open output in a full-width accumulator."""

from reprosum._core.formats import NOT_A_NUMBER, is_finite, special_flags
from reprosum._core.machine import portable
from reprosum._core.summation import wide
from reprosum._core.summation.bins import BLOCK
from reprosum._core.summation.estimate import OPEN
from reprosum.cpu.common.finish import Finisher, Tables
from reprosum.cpu.common.layout import (
    Factors,
    Result,
    Share,
    Target,
    Terms,
    locate,
    origin_of,
    positions_of,
)
from reprosum.cpu.common.staging import STAGED_TERMS, stage_factors
from reprosum.cpu.runtime.elements import format_of, item_size, read, read_integer, write_bits
from reprosum.cpu.runtime.jit import kernel
from reprosum.cpu.runtime.primitives import Floats, Words, as_floats, is_given, skip, stack_words
from reprosum.cpu.runtime.words import invoke

# A term makes up to eight deposits, and a state may be merged before its next carry.
_TERMS_BETWEEN_CARRIES = wide.DEPOSITS_BETWEEN_CARRIES // 32
# The lowest limbs that a float64 can have, and enough terms to repay clearing and emptying those.
_FIRST_LIMB = (-1074 - wide.LOWEST) >> 5
_BUCKETS = ((1023 - wide.LOWEST) >> 5) - _FIRST_LIMB + 1
_BUCKETS_FROM = 128


@portable
def is_open(out: Result, output: int) -> bool:
    unused = 64 - 8 * item_size(out)
    return read_integer(out, output * item_size(out)) << unused >> unused == OPEN  # type: ignore


@portable
def _add_by_buckets(state: Words, terms: Floats, count: int) -> bool:
    """Add up to BLOCK terms, unless one is not finite. No bucket can pass 2**62.

    The first loop vectorises, and leaves the second one addition of a pair for each term.
    """
    places, pairs, buckets = stack_words(BLOCK), stack_words(2 * BLOCK), stack_words(2 * _BUCKETS)
    all_finite = True
    for i in range(count):
        limb, pairs[2 * i], pairs[2 * i + 1] = wide.align(terms[i], 0)
        places[i] = 2 * (limb - _FIRST_LIMB)
        all_finite &= is_finite(terms[i])
    if not all_finite:
        return False
    for i in range(2 * _BUCKETS):
        buckets[i] = 0
    for i in range(count):
        bucket = skip(buckets, places[i])
        bucket[0], bucket[1] = bucket[0] + pairs[2 * i], bucket[1] + pairs[2 * i + 1]
    for i in range(_BUCKETS):
        wide.add_word(state, _FIRST_LIMB + i, buckets[2 * i])
        wide.add_word(state, _FIRST_LIMB + i + 1, buckets[2 * i + 1])
    return True


@portable
def _flags_of(terms: Floats, factors: Floats, count: int) -> int:
    flags = 0
    for i in range(count):
        is_tame = is_finite(terms[i]) & is_finite(factors[i])
        flags |= 0 if is_tame else special_flags(terms[i] * factors[i])
    return flags


@portable
def _specials(
    terms: Terms,
    stage: int,
    factors: Factors,
    output: int,
    alpha: float,
    share: Share,
    buffer: Floats,
) -> int:
    """Return the flags of what add_terms would add, at a small part of its cost."""
    outer, cell, column = locate(terms.layout, output)
    origin, others, flags = origin_of(terms.layout, outer, column), skip(buffer, BLOCK), 0
    start, stop = positions_of(terms, cell, share)
    for i in range(0 if factors.stage else min(stop - start, STAGED_TERMS)):
        others[i] = alpha
    for position in range(start, stop, STAGED_TERMS):
        count = min(STAGED_TERMS, stop - position)
        staged = invoke(stage, (terms, origin, position, count, buffer))
        if factors.stage:
            staged = max(staged, stage_factors(terms, factors, output, position, count, others))
        if staged > count:  # a long integer, in two parts
            return 0
        flags |= _flags_of(buffer, others, count)
        if flags == NOT_A_NUMBER:
            break
    return flags


@portable
def add_terms(
    state: Words,
    terms: Terms,
    stage: int,
    factors: Factors,
    output: int,
    alpha: float,
    share: Share,
    buffer: Floats,
) -> int:
    """Add each of an output's terms times its factor, or else alpha. Return how many there were.

    The buffer holds two blocks.
    """
    outer, cell, column = locate(terms.layout, output)
    origin, others = origin_of(terms.layout, outer, column), skip(buffer, BLOCK)
    start, stop = positions_of(terms, cell, share)
    for position in range(start, stop, STAGED_TERMS):
        count = min(STAGED_TERMS, stop - position)
        staged = invoke(stage, (terms, origin, position, count, buffer))
        if factors.stage:  # a long integer is staged in two parts
            staged_factors = stage_factors(terms, factors, output, position, count, others)
            for other in range(0, staged_factors, count):
                for part in range(0, staged, count):
                    for i in range(count):
                        wide.add_product(state, buffer[part + i], others[other + i])
        elif alpha != 1:
            for i in range(staged):
                wide.add_product(state, buffer[i], alpha)
        elif staged < _BUCKETS_FROM or not _add_by_buckets(state, buffer, staged):
            for i in range(staged):
                wide.add(state, buffer[i])
        if state[wide.FLAGS] == NOT_A_NUMBER:
            break
        if (position - start + STAGED_TERMS) % _TERMS_BETWEEN_CARRIES == 0:
            wide.carry(state, 0, wide.LIMBS - 1)
    return stop - start


@portable
def _write(target: Target, output: int, state: Words) -> None:
    offset, fmt, divisor = output * item_size(target.out), format_of(target.out), 1
    base = read(target.base, offset) if is_given(target.base) else 0.0
    if is_given(target.divisors):
        divisor = int(target.divisors[output // target.repeats % target.period])
    write_bits(target.out, offset, wide.finish(state, base, divisor, fmt))


@portable
def write_untouched(target: Target, output: int) -> None:
    offset = output * item_size(target.out)
    write_bits(
        target.out, offset, read_integer(target.base, offset) if is_given(target.base) else 0
    )


@kernel("result", "position")
def sum_exactly(terms: Terms, target: Target, stage: int, factors: Factors, share: Share) -> int:
    """Write a share's open outputs, or leave their accumulators in its states."""
    own, buffer = stack_words(wide.WORDS), as_floats(stack_words(2 * BLOCK))
    for output in range(share.first, share.last):
        if not is_open(target.out, output):
            continue
        state = (
            own if share.pieces == 1 else skip(share.states, (output - share.first) * wide.WORDS)
        )
        wide.clear(state)
        # (a + bi)(c + di) has the terms ac, -bd and ad, bc: the second comes from the other part.
        for other in range(2 if target.complex_alpha else 1):
            cross = target.alpha_imag if output & 1 else -target.alpha_imag
            alpha = cross if other else target.alpha
            arguments = terms, stage, factors, output ^ other, alpha, share, buffer
            flags = _specials(*arguments)
            state[wide.FLAGS] |= flags
            count = 1 if flags else add_terms(state, *arguments)
        if share.pieces > 1:
            continue
        if count == 0 and is_given(target.base):
            write_untouched(target, output)
        else:
            _write(target, output, state)
    return 0


@kernel("result")
def finish_exactly(
    tables: Tables, target: Target, finisher: Finisher, start: int, stop: int
) -> int:
    """Merge the pieces' accumulators. Outputs that were cut into pieces always have terms."""
    for at in range(start, stop):
        if is_open(target.out, tables.first + at):
            state = skip(tables.states, at * wide.WORDS)
            for piece in range(1, tables.pieces):
                wide.merge(state, skip(state, piece * tables.words))
            _write(target, tables.first + at, state)
    return 0
