"""Rung 3: recomputes each open output in full-width accumulators, one a thread."""

from numba import cuda, types

from reprosum._core.formats import NOT_A_NUMBER, is_finite, special_flags
from reprosum._core.machine import portable
from reprosum._core.summation import moments, wide
from reprosum._core.summation.moments import Moment
from reprosum._core.summation.wide import WORDS
from reprosum.cuda.common import finish
from reprosum.cuda.common.layout import (
    Share,
    Target,
    Task,
    Terms,
    Where,
    at,
    leads,
    locate,
    own_task,
)
from reprosum.cuda.runtime.elements import count_parts, format_of, is_open, read_part, write_bits
from reprosum.cuda.runtime.jit import Kernel
from reprosum.cuda.runtime.primitives import add_to, opaque, set_flags, thread_number, words_at
from reprosum.cuda.runtime.teams import team_flags, team_sum
from reprosum.cuda.sums.estimates import apply_nan_rule

STATE_BYTES = 8 * WORDS

# A term makes up to eight deposits.
_TERMS_BETWEEN_CARRIES = wide.DEPOSITS_BETWEEN_CARRIES // 16


@portable
def clear(state: wide.State) -> None:
    for word in range(opaque(WORDS)):
        state[word] = 0


@portable
def carry(state: wide.State) -> None:
    wide.carry(state, 0, opaque(wide.LIMBS - 1))


@portable
def carry_if_due(state: wide.State, terms: int) -> None:
    if terms & (_TERMS_BETWEEN_CARRIES - 1) == 0:
        carry(state)


@portable
def _read_nearest(address: int, code: int) -> float:
    rest = read_part(address, code, 1) if count_parts(code) == 2 else 0.0
    return read_part(address, code, 0) + rest


@portable
def product_flags(first: int, second: int, code: int, other_code: int) -> int:
    """Return the flags of a product of two elements, or 0 if both are finite.

    A long integer's parts will not do for this: one of them may be zero, or of the other sign.
    """
    x, y = _read_nearest(first, code), _read_nearest(second, other_code)
    return 0 if is_finite(x) and is_finite(y) else special_flags(x * y)


@portable
def add_terms(state: wide.State, terms: Terms, where: Where, task: Task, alpha: float) -> None:
    """Add each of this thread's terms times its factor, or else alpha."""
    source, factor = at(terms.source, where), at(terms.factor, where)
    position, added, codes = task.start, 0, (terms.source.code, terms.factor.code)
    has_long_integer = factor != 0 and count_parts(codes[0]) + count_parts(codes[1]) > 2
    while position < terms.positions.size and state[wide.FLAGS] != NOT_A_NUMBER:
        along = locate(terms.positions, position)
        address, other = source + at(terms.source_along, along), at(terms.factor_along, along)
        flags = product_flags(address, factor + other, *codes) if has_long_integer else 0
        state[wide.FLAGS] |= flags
        for part in range(0 if flags else count_parts(terms.source.code)):
            x = apply_nan_rule(terms, address, read_part(address, terms.source.code, part))
            if not factor and alpha == 1:
                wide.add(state, x)
                continue
            for other_part in range(count_parts(terms.factor.code) if factor else 1):
                y = read_part(factor + other, terms.factor.code, other_part) if factor else alpha
                wide.add_product(state, x, y)
        position, added = position + task.step, added + 1
        carry_if_due(state, added)


@portable
def merge_team(state: wide.State, team: int) -> None:
    if team > 1:
        carry(state)
        for limb in range(opaque(wide.LIMBS)):
            state[limb] = team_sum(state[limb], team)
        state[wide.FLAGS] = team_flags(state[wide.FLAGS], team)


@Kernel
def sum_exactly(terms: Terms, target: Target, share: Share) -> None:
    """Write each open output or, given states that start as zeros, add its sum to them."""
    state, task = cuda.local.array(WORDS, types.int64), own_task(share, terms.positions.size)
    output, own = finish.elect(finish.own_open_output(target, share, task), share.team)
    while output >= 0:
        number = share.first + output
        clear(state)
        # (a + bi)(c + di) has the terms ac, -bd and ad, bc: the second comes from the other part.
        for other in range(2 if target.complex_alpha else 1):
            cross = target.alpha_imag if number & 1 else -target.alpha_imag
            where = locate(target.shape, number ^ other)
            add_terms(state, terms, where, task, cross if other else target.alpha)
        merge_team(state, share.team)
        if leads(share, task) and share.states:
            carry(state)
            shared = share.states + output * STATE_BYTES
            for limb in range(opaque(wide.LIMBS)):
                add_to(shared + 8 * limb, state[limb])
            set_flags(shared + 8 * wide.FLAGS, state[wide.FLAGS])
        elif leads(share, task):
            finish.write_exact(finish.output_at(target, locate(target.shape, number)), state)
        output, own = finish.elect(own, share.team)


@portable
def write_moment(output: finish.Output, moment: Moment, states: int, stride: int) -> None:
    """Write a variance or a norm from its exact sums.

    The states are the sum of squares, then zeros to work in, then the sum of each part.
    """
    spread = words_at(states + stride)
    for part in range(moment.parts if moment.terms else 0):
        wide.subtract_square(spread, words_at(states + (2 + part) * stride), moment.shift)
    bits = moments.result(moment, words_at(states), spread, format_of(output.code))
    write_bits(output.address, output.code, bits)


@Kernel
def finish_exactly(target: Target, share: Share, moment: Moment) -> None:
    """Write each open output from its state, or from several if the moment has parts."""
    if thread_number() >= share.outputs:
        return
    output = finish.output_at(target, locate(target.shape, share.first + thread_number()))
    if not is_open(output.address, output.code):
        return
    own = share.states + thread_number() * STATE_BYTES
    if moment.parts:
        write_moment(output, moment, own, share.outputs * STATE_BYTES)
    else:
        finish.write_exact(output, words_at(own))
