"""Turns one output's sum into its result, or marks it open for rung 3."""

from typing import NamedTuple

from reprosum._core.formats import is_finite, special_bits, special_flags
from reprosum._core.machine import portable
from reprosum._core.summation import estimate, fold, wide
from reprosum._core.summation.estimate import OPEN, Estimate
from reprosum.cuda.common.layout import Share, Target, Task, Where, at, locate
from reprosum.cuda.runtime import elements
from reprosum.cuda.runtime.elements import ESTIMATE, format_of, read, write_bits
from reprosum.cuda.runtime.teams import member_of, team_max


class Output(NamedTuple):
    address: int
    code: int
    base: int  # an address, or 0. It has the same code
    divisor: int
    alpha: float


@portable
def output_at(target: Target, where: Where) -> Output:
    divisor = target.divisor
    if target.divisors.address:
        divisor = int(read(at(target.divisors, where), target.divisors.code))
    return Output(
        at(target.out, where), target.out.code, at(target.base, where), divisor, target.alpha
    )


@portable
def prove(output: Output, value: Estimate, overflow_free: bool) -> tuple[int, bool]:
    """Return an output's bits from an estimate of its sum, and whether they are proved.

    overflow_free says that a non-finite high can only come from a non-finite term.
    """
    if output.alpha != 1:
        value = estimate.scale(*value, output.alpha)
    if output.base:
        value = estimate.absorb(*value, read(output.base, output.code))
    if overflow_free and output.alpha == 1 and not is_finite(value[0]):
        return special_bits(special_flags(value[0]), format_of(output.code)), True
    if output.divisor != 1:
        value = estimate.divide(*value, float(output.divisor))
    return estimate.settle_closely(*value, format_of(output.code))


@portable
def write_estimated(output: Output, value: Estimate, overflow_free: bool) -> int:
    """Write an output or mark it open. Return 1 if it is left open."""
    if output.code == ESTIMATE:
        elements.write_estimate(output.address, value)
        return 0
    bits, proved = prove(output, value, overflow_free)
    write_bits(output.address, output.code, bits if proved else OPEN)
    return 0 if proved else 1


@portable
def write_exact(output: Output, state: wide.State) -> None:
    """Round and write an output. The state already includes alpha, and is spent."""
    base = read(output.base, output.code) if output.base else 0.0
    bits = wide.finish(state, base, output.divisor, format_of(output.code))
    write_bits(output.address, output.code, bits)


@portable
def write_folded(output: Output, state: fold.State, folds: int) -> None:
    if output.base:
        fold.deposit(state, folds, read(output.base, output.code), True)
    bits = 0 if state[0] == fold.EMPTY else fold.result(state, folds, format_of(output.code))
    write_bits(output.address, output.code, bits)


@portable
def write_wrapped(output: Output, total: int) -> None:
    if output.base:
        total += elements.read_integer(output.base, output.code)
    elements.write_integer(output.address, output.code, total)


@portable
def own_open_output(target: Target, share: Share, task: Task) -> int:
    """Return the output that this member looks at, if it is open; else -1."""
    output = task.output + member_of(share.team)
    if task.piece >= share.pieces or output >= min(task.output + share.group, share.outputs):
        return -1
    address = at(target.out, locate(target.shape, share.first + output))
    return output if elements.is_open(address, target.out.code) else -1


@portable
def elect(own: int, team: int) -> tuple[int, int]:
    """Return the team's next open output, or -1, and what this member has left to offer.

    Teams finish at different times, so one of several threads must be at least a warp.
    """
    chosen = team_max(own, team)
    return chosen, -1 if own == chosen else own
