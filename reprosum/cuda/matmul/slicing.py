"""Packs the lines of a matrix as float64, measures them, and cuts them into slices.

Each chunk of the inner dimension is a matrix of its own, with its own facts and grids.
"""

from typing import NamedTuple

from reprosum._core.formats import decompose, exponent_field, power_of_two
from reprosum._core.machine import fma, portable
from reprosum._core.summation import slices
from reprosum.cuda.common.layout import Shape, View, at, locate
from reprosum.cuda.runtime.elements import read
from reprosum.cuda.runtime.jit import Address, Kernel
from reprosum.cuda.runtime.primitives import load_float, quotient, store_float, thread_number
from reprosum.cuda.runtime.teams import member_of, team_float_sum, team_max


class Planes(NamedTuple):
    values: Address  # (plane, item, chunk, line, chunk length), padded with zeros
    facts: Address  # (fact, item, chunk, line)
    lines: int  # of all items and chunks
    length: int  # of a chunk


class Line(NamedTuple):
    planes: Planes
    source: int
    code: int
    stride: int
    terms: int
    number: int
    first: int  # this member's first element; past the end for a thread that has no line
    team: int


@portable
def fact_at(planes: Planes, fact: int, line: int) -> int:
    return planes.facts + 8 * (fact * planes.lines + line)


@portable
def _note(line: Line, fact: int, value: float) -> None:
    if line.first == 0:
        store_float(fact_at(line.planes, fact, line.number), value)


@portable
def _note_facts(line: Line, facts: slices.Facts) -> None:
    for fact in range(len(facts)):
        _note(line, fact, facts[fact])


@portable
def _value_at(line: Line, plane: int, i: int) -> int:
    planes = line.planes
    return planes.values + 8 * ((plane * planes.lines + line.number) * planes.length + i)


@portable
def _element(line: Line, i: int) -> float:
    return read(line.source + i * line.stride, line.code) if i < line.terms else 0.0


@portable
def _pack(line: Line) -> None:
    """Fill plane 0 from a line whose squares cannot overflow or underflow."""
    squares, bottom = 0.0, 2047
    for i in range(line.first, line.planes.length, line.team):
        x = _element(line, i)
        store_float(_value_at(line, 0, i), x)
        squares, (significand, exponent) = fma(x, x, squares), decompose(x)
        if x != 0:
            bottom = min(bottom, exponent + exponent_field(float(significand & -significand)))
    squares = team_float_sum(squares, line.team)
    _note_facts(line, slices.plain_facts(squares, -team_max(-bottom, line.team)))


def _scale(line: Line, plane: int) -> float:
    """Bring a line's largest element near 1, drop what is far below it, and return its norm."""
    top, bottom, squares = 0, 2047, 0.0
    for i in range(line.first, line.planes.length, line.team):
        x = _element(line, i)
        top, bottom = max(top, exponent_field(x)), min(bottom, exponent_field(x) if x else 2047)
    exponent = slices.scale_exponent(team_max(top, line.team))
    for i in range(line.first, line.planes.length, line.team):
        x = _element(line, i) * power_of_two(-exponent)
        x = 0.0 if abs(x) < slices.SMALLEST else x
        store_float(_value_at(line, plane, i), x)
        squares = fma(x, x, squares)
    norm = slices.norm_bound(team_float_sum(squares, line.team))
    _note_facts(line, slices.scaled_facts(norm, exponent, -team_max(-bottom, line.team)))
    return norm


_slice = slices.slicer(
    scale=_scale,
    note=lambda line, fact, value: _note(line, fact, value),
    places=lambda line: (line.first, line.planes.length, line.team),
    load=lambda line, plane, i: load_float(_value_at(line, plane, i)),
    store=lambda line, plane, i, x: store_float(_value_at(line, plane, i), x),
    spread=lambda x: x,
    add_square=lambda x, total: fma(x, x, total),
    total=lambda line, x: team_float_sum(x, line.team),
)


@Kernel
def prepare(
    shape: Shape, source: View, length: int, planes: Planes, team: int, level: int, is_right: bool
) -> None:
    """Fill the planes and facts of each line.

    The source's axes are (line, chunk, item, element); its lines have that length.
    """
    number = quotient(thread_number(), team)
    where = locate(shape, number)
    first = member_of(team) if number < shape.size else planes.length
    terms = length - where[1] * planes.length
    line = Line(planes, at(source, where), source.code, source.fourth, terms, number, first, team)
    if level:
        _slice(line, level, is_right)
    else:
        _pack(line)
