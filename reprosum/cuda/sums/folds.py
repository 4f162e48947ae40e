"""The K-fold binned sum and dot product.

Pieces meet in a shared state: a rank, flags, then both halves of every bin that there can be.
A term's digit in a bin does not depend on which bin is the top one, so pieces need not agree.
"""

from numba import cuda, types

from reprosum._core.machine import portable, product
from reprosum._core.summation import fold
from reprosum._core.summation.fold import MAX_WORDS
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
from reprosum.cuda.runtime.elements import read
from reprosum.cuda.runtime.jit import Address, Kernel
from reprosum.cuda.runtime.primitives import add_to, load, raise_to, set_flags, thread_number
from reprosum.cuda.runtime.teams import team_flags, team_max, team_sum
from reprosum.cuda.sums.estimates import apply_nan_rule

STATE_BYTES = 16 * (1 + fold.LAST_BIN + fold.MAX_FOLD)

_TERMS_BETWEEN_CARRIES = 1 << 20


@portable
def rank_of(top: int) -> int:
    """Turn a top bin into a number that is 0 for no terms and merges by maximum, or back."""
    return fold.EMPTY - top


@portable
def start_state(state: fold.State, folds: int, rank: int, flags: int) -> None:
    fold.clear(state, 1 + 2 * folds)
    state[0] = rank_of(rank)
    if flags:
        fold.note_special(state, flags)


@portable
def _add_terms(state: fold.State, folds: int, terms: Terms, where: Where, task: Task) -> None:
    source, factor = at(terms.source, where), at(terms.factor, where)
    for added, position in enumerate(range(task.start, terms.positions.size, task.step), 1):
        along = locate(terms.positions, position)
        address = source + at(terms.source_along, along)
        x = apply_nan_rule(terms, address, read(address, terms.source.code))
        if factor:
            x = product(x, read(factor + at(terms.factor_along, along), terms.factor.code))
        fold.deposit(state, folds, x, True)
        if added & (_TERMS_BETWEEN_CARRIES - 1) == 0:
            fold.carry(state, folds)


@Kernel
def sum_folds(terms: Terms, target: Target, share: Share, folds: int) -> None:
    """Write each output or, given states that start as zeros, add its sum to them."""
    state = cuda.local.array(MAX_WORDS, types.int64)
    task = own_task(share, terms.positions.size)
    where, shared = locate(target.shape, task.output), share.states + task.output * STATE_BYTES
    fold.clear(state, 1 + 2 * folds)
    _add_terms(state, folds, terms, where, task)
    flags = team_flags(state[0] & ~fold.SPECIAL if state[0] < 0 else 0, share.team)
    top = rank_of(team_max(rank_of(max(state[0], 0)), share.team))
    fold.raise_top(state, folds, top, True)
    for k in range(folds):
        low, high = fold.halves(state[1 + k], state[1 + folds + k])
        low, high = team_sum(low, share.team), team_sum(high, share.team)
        fold.set_bin(state, folds, k, low, high)
        if leads(share, task) and share.states:
            add_to(shared + 16 * (1 + top + k), low)
            add_to(shared + 16 * (1 + top + k) + 8, high)
    if leads(share, task) and share.states:
        raise_to(shared, rank_of(top))
        set_flags(shared + 8, flags)
    elif leads(share, task):
        if flags:
            fold.note_special(state, flags)
        finish.write_folded(finish.output_at(target, where), state, folds)


@Kernel
def finish_folds(target: Target, states: Address, folds: int) -> None:
    """Write each output from its shared state. It has terms."""
    state = cuda.local.array(MAX_WORDS, types.int64)
    if thread_number() < target.shape.size:
        shared = states + thread_number() * STATE_BYTES
        start_state(state, folds, load(shared), load(shared + 8))
        for k in range(folds):
            halves = shared + 16 * (1 + rank_of(load(shared)) + k)
            fold.set_bin(state, folds, k, load(halves), load(halves + 8))
        output = finish.output_at(target, locate(target.shape, thread_number()))
        finish.write_folded(output, state, folds)
