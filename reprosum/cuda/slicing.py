"""Packs the lines of a matrix as float64, measures them, and cuts them into slices.

Each chunk of the inner dimension is a matrix of its own, with its own facts and grids.
"""

from typing import NamedTuple

from reprosum._core import bins, slices
from reprosum._core.formats import decompose, exponent_field, is_finite, power_of_two
from reprosum._core.machine import fma, portable
from reprosum._core.slices import DROPPED, NORM, PLANE_NORMS, UNIT
from reprosum.cuda.elements import read
from reprosum.cuda.jit import Kernel
from reprosum.cuda.layout import Shape, View, at, locate
from reprosum.cuda.primitives import load_float, quotient, store_float, thread_number
from reprosum.cuda.teams import member_of, team_float_sum, team_max


class Planes(NamedTuple):
    values: int  # (plane, item, chunk, line, chunk length), padded with zeros
    facts: int  # (fact, item, chunk, line)
    lines: int  # of all items and chunks
    length: int  # of a chunk


class Line(NamedTuple):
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
def _note(planes: Planes, line: Line, fact: int, value: float) -> None:
    if line.first == 0:
        store_float(fact_at(planes, fact, line.number), value)


@portable
def _value_at(planes: Planes, line: Line, plane: int, i: int) -> int:
    return planes.values + 8 * ((plane * planes.lines + line.number) * planes.length + i)


@portable
def _element(line: Line, i: int) -> float:
    return read(line.source + i * line.stride, line.code) if i < line.terms else 0.0


@portable
def _norm(squares: float, line: Line) -> float:
    return slices.norm_bound(team_float_sum(squares, line.team))


@portable
def _pack(planes: Planes, line: Line) -> None:
    """Fill plane 0 from a line whose squares cannot overflow or underflow."""
    squares, bottom = 0.0, 2047
    for i in range(line.first, planes.length, line.team):
        x = _element(line, i)
        store_float(_value_at(planes, line, 0, i), x)
        squares, (significand, exponent) = fma(x, x, squares), decompose(x)
        if x != 0:
            bottom = min(bottom, exponent + exponent_field(float(significand & -significand)))
    norm = _norm(squares, line)
    _note(planes, line, UNIT, slices.plain_unit(-team_max(-bottom, line.team)))
    _note(planes, line, NORM, norm)
    _note(planes, line, DROPPED, 0.0 if is_finite(norm) else norm)


@portable
def _scale(planes: Planes, line: Line, plane: int) -> float:
    """Bring a line's largest element near 1, drop what is far below it, and return its norm."""
    top, bottom, squares = 0, 2047, 0.0
    for i in range(line.first, planes.length, line.team):
        x = _element(line, i)
        top, bottom = max(top, exponent_field(x)), min(bottom, exponent_field(x) if x else 2047)
    exponent = slices.scale_exponent(team_max(top, line.team))
    dropped = slices.dropped_norm(-team_max(-bottom, line.team), exponent)
    for i in range(line.first, planes.length, line.team):
        x = _element(line, i) * power_of_two(-exponent)
        x = 0.0 if abs(x) < slices.SMALLEST else x
        store_float(_value_at(planes, line, plane, i), x)
        squares = fma(x, x, squares)
    norm = _norm(squares, line)
    _note(planes, line, UNIT, power_of_two(exponent))
    _note(planes, line, NORM, norm + dropped)
    _note(planes, line, DROPPED, dropped if is_finite(norm) else norm)
    return norm


@portable
def _slice(planes: Planes, line: Line, level: int, is_right: bool) -> None:
    rest = 2 * level + 1 if is_right else level + 1
    norm = _scale(planes, line, rest)
    _note(planes, line, PLANE_NORMS + rest, norm)
    for plane in range(1, level + 1):
        anchor, next_rest = slices.slice_anchor(norm), rest - 1 if is_right else rest
        taken = left = 0.0
        for i in range(line.first, planes.length, line.team):
            on_grid, remainder = bins.split(load_float(_value_at(planes, line, rest, i)), anchor)
            store_float(_value_at(planes, line, plane, i), on_grid)
            store_float(_value_at(planes, line, next_rest, i), remainder)
            taken, left = fma(on_grid, on_grid, taken), fma(remainder, remainder, left)
        rest, norm = next_rest, _norm(left, line)
        _note(planes, line, PLANE_NORMS + plane, _norm(taken, line))
        _note(planes, line, PLANE_NORMS + rest, norm)


@Kernel
def prepare(
    shape: Shape, source: View, length: int, planes: Planes, team: int, level: int, is_right: bool
) -> None:
    """The source's axes are (line, chunk, item, element); its lines have that length."""
    number = quotient(thread_number(), team)
    where = locate(shape, number)
    first = member_of(team) if number < shape.size else planes.length
    terms = length - where[1] * planes.length
    line = Line(at(source, where), source.code, source.fourth, terms, number, first, team)
    if level:
        _slice(planes, line, level, is_right)
    else:
        _pack(planes, line)
