"""var and norm, from the estimates of a sum of squares and of a sum, or else exactly."""

from numba import cuda, types

from reprosum._core.summation import moments
from reprosum._core.summation.moments import Moment
from reprosum._core.summation.wide import WORDS
from reprosum.cuda.common import finish
from reprosum.cuda.common.layout import Share, Target, Terms, View, at, leads, locate, own_task
from reprosum.cuda.runtime.elements import read_estimate
from reprosum.cuda.runtime.jit import Address, Kernel
from reprosum.cuda.runtime.primitives import load, opaque, quotient, store, thread_number
from reprosum.cuda.sums import exact
from reprosum.cuda.sums.exact import STATE_BYTES

# The sum of squares, room to work in, and the sum of each part.
STATES = 4


@Kernel
def finish_moments(
    target: Target, moment: Moment, squares: View, real: View, imag: View, any_open: Address
) -> None:
    """Write each output, or mark it open and set the word at any_open."""
    if thread_number() < target.shape.size:
        where = locate(target.shape, thread_number())
        value = moments.combine(
            moment,
            read_estimate(at(squares, where)),
            read_estimate(at(real, where)),
            read_estimate(at(imag, where)),
        )
        if finish.write_estimated(
            finish.output_at(target, where), moments.finished(moment, value), False
        ):
            store(any_open, 1)


@Kernel
def resolve_moments(
    squares: Terms,
    real: Terms,
    imag: Terms,
    target: Target,
    share: Share,
    moment: Moment,
    any_open: Address,
) -> None:
    """Write each open output, in one piece. The share moves on until it has covered them all.

    Each team has STATES of the share's states to itself, which hold anything.
    """
    state, task = cuda.local.array(WORDS, types.int64), own_task(share, squares.positions.size)
    states = share.states + quotient(thread_number(), share.team) * STATES * STATE_BYTES
    for first in range(0, target.shape.size if load(any_open) else 0, share.outputs):
        count = min(share.outputs, target.shape.size - first)
        part = Share(first, count, 1, share.team, share.group, 0)
        output, own = finish.elect(finish.own_open_output(target, part, task), share.team)
        while output >= 0:
            where = locate(target.shape, first + output)
            for number in range(opaque(2 + moment.parts if moment.terms else 2)):
                exact.clear(state)
                if number != 1:
                    terms = squares if number == 0 else real if number == 2 else imag
                    exact.add_terms(state, terms, where, task, 1.0)
                    exact.merge_team(state, share.team)
                for word in range(opaque(WORDS) if leads(share, task) else 0):
                    store(states + number * STATE_BYTES + 8 * word, state[word])
            if leads(share, task):
                exact.write_moment(finish.output_at(target, where), moment, states, STATE_BYTES)
            output, own = finish.elect(own, share.team)
