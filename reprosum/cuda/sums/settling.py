"""Every rung of the ladder in one launch, for work that is too small to repay several."""

from numba import cuda, types

from reprosum._core.machine import portable
from reprosum._core.summation.estimate import Estimate
from reprosum._core.summation.wide import WORDS
from reprosum.cuda.common import finish
from reprosum.cuda.common.layout import Share, Target, Task, Terms, at, leads, locate, own_task
from reprosum.cuda.runtime.elements import write_bits
from reprosum.cuda.runtime.jit import Kernel
from reprosum.cuda.runtime.teams import member_of, team_max, team_merge
from reprosum.cuda.sums import exact
from reprosum.cuda.sums.estimates import estimate_terms


@portable
def stays_open(output: finish.Output, value: Estimate, overflow_free: bool) -> bool:
    """Write an output if it is proved. An open one is not marked: another thread will write it."""
    bits, proved = finish.prove(output, value, overflow_free)
    if proved:
        write_bits(output.address, output.code, bits)
    return not proved


@portable
def settle_open(
    terms: Terms, target: Target, own: int, team: int, overflow_free: bool, is_retried: bool
) -> None:
    """Write the outputs that a team's threads have left open. own is this thread's, or -1.

    Every thread must make the call. The team is one thread, or at least a warp.
    """
    state, task = cuda.local.array(WORDS, types.int64), Task(0, 0, member_of(team), team)
    number, own = finish.elect(own, team)
    while number >= 0:
        where, is_open = locate(target.shape, number), 1
        output = finish.output_at(target, where)
        if is_retried:
            value = team_merge(estimate_terms(terms, where, task, at(terms.factor, where)), team)
            is_open = int(task.start == 0 and stays_open(output, value, overflow_free))
        if team_max(is_open, team):
            exact.clear(state)
            exact.add_terms(state, terms, where, task, target.alpha)
            exact.merge_team(state, team)
            if task.start == 0:
                finish.write_exact(output, state)
        number, own = finish.elect(own, team)


@Kernel
def sum_wholly(terms: Terms, target: Target, share: Share, overflow_free: bool, team: int) -> None:
    """Write every output, each in one piece. team is that of rung 3."""
    task, own = own_task(share, terms.positions.size), -1
    where = locate(target.shape, task.output)
    value = team_merge(estimate_terms(terms, where, task, at(terms.factor, where)), share.team)
    if leads(share, task) and stays_open(finish.output_at(target, where), value, overflow_free):
        own = task.output
    settle_open(terms, target, own, team, overflow_free, False)
