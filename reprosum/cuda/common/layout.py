"""What a kernel is told: where elements lie, what to do with each sum, and how to share the work.

Strides are in bytes, and the first axis is the fastest. An address of 0 means "none".
"""

from typing import NamedTuple

from reprosum._core.encoding import NanRule
from reprosum._core.machine import portable
from reprosum.cuda.runtime.jit import Address
from reprosum.cuda.runtime.primitives import divide, quotient, thread_number
from reprosum.cuda.runtime.teams import member_of

AXES = 4
KEEP_NAN, SKIP_NAN, COUNT_NUMBERS = map(int, NanRule)

Where = tuple[int, int, int, int]


class Shape(NamedTuple):
    size: int  # of all axes together
    first: int
    second: int
    third: int


class View(NamedTuple):
    address: Address
    code: int
    first: int
    second: int
    third: int
    fourth: int


NOTHING = View(0, 0, 0, 0, 0, 0)


class Terms(NamedTuple):
    """Each output's terms, each of which may have a factor."""

    positions: Shape
    source: View  # across the outputs
    source_along: View  # along the positions; its address is 0
    factor: View
    factor_along: View
    nan: int
    partner: int  # the offset of a complex number's other part, whose NaN counts too; or 0


class Target(NamedTuple):
    """Each output is (base + alpha * sum) / divisor."""

    shape: Shape
    out: View
    base: View
    divisors: View  # whole numbers
    divisor: int  # for all outputs, if there are no divisors
    alpha: float
    alpha_imag: float
    complex_alpha: bool  # if so, outputs alternate between real and imaginary parts


class Share(NamedTuple):
    """Outputs first to first + outputs - 1, each split into pieces that take a team each."""

    first: int
    outputs: int
    pieces: int
    team: int
    group: int  # how many outputs a team is given; above 1 only to look for open ones
    states: Address  # where unrounded sums go


class Task(NamedTuple):
    output: int  # the first of the team's, counted from the share's first
    piece: int  # from share.pieces on for the threads that only fill the last block
    start: int  # this thread's first position
    step: int


@portable
def locate(shape: Shape, number: int) -> Where:
    """Return the coordinates of the element of this number."""
    if number < shape.first:
        return number, 0, 0, 0
    number, first = divide(number, shape.first)
    if number < shape.second:
        return first, number, 0, 0
    number, second = divide(number, shape.second)
    fourth, third = divide(number, shape.third)
    return first, second, third, fourth


@portable
def at(view: View, where: Where) -> int:
    near = where[0] * view.first + where[1] * view.second
    return view.address + near + where[2] * view.third + where[3] * view.fourth


@portable
def own_task(share: Share, terms: int) -> Task:
    """Return this thread's output and positions.

    Pieces interleave, so that neighbouring threads read neighbouring terms or outputs.
    """
    groups = quotient(share.outputs - 1, share.group) + 1
    piece, group = divide(quotient(thread_number(), share.team), groups)
    start = piece * share.team + member_of(share.team) if piece < share.pieces else terms
    return Task(group * share.group, piece, start, share.pieces * share.team)


@portable
def leads(share: Share, task: Task) -> bool:
    """Say whether this thread is the first of a team that has work."""
    return task.piece < share.pieces and member_of(share.team) == 0
