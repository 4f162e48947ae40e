"""Packs the lines of both matrices: as float64, as slices of that, or as residues."""

from typing import NamedTuple

from reprosum._core.formats import decompose, exponent_field, power_of_two
from reprosum._core.machine import fma, portable
from reprosum._core.summation import slices
from reprosum.cuda.common.layout import Shape, View, at, locate
from reprosum.cuda.matmul import residues
from reprosum.cuda.matmul.lines import Line, Planes, element, note, note_facts, place_of
from reprosum.cuda.runtime.jit import Kernel
from reprosum.cuda.runtime.primitives import load_float, quotient, store_float, thread_number
from reprosum.cuda.runtime.teams import member_of, team_float_sum, team_max


class Side(NamedTuple):
    shape: Shape  # (line, chunk, item)
    source: View  # its fourth axis is that of the elements
    planes: Planes
    threads: int  # in whole blocks


@portable
def _value_at(line: Line, plane: int, i: int) -> int:
    return line.planes.values + 8 * place_of(line, plane, i)


@portable
def _pack(line: Line) -> None:
    """Fill plane 0 from a line whose squares cannot overflow or underflow."""
    squares, bottom = 0.0, 2047
    for i in range(line.first, line.planes.length, line.team):
        x = element(line, i)
        store_float(_value_at(line, 0, i), x)
        squares, (significand, exponent) = fma(x, x, squares), decompose(x)
        if x != 0:
            bottom = min(bottom, exponent + exponent_field(float(significand & -significand)))
    squares = team_float_sum(squares, line.team)
    note_facts(line, slices.plain_facts(squares, -team_max(-bottom, line.team)))


def _scale(line: Line, plane: int) -> float:
    """Bring a line's largest element near 1, drop what is far below it, and return its norm."""
    top, bottom, squares = 0, 2047, 0.0
    for i in range(line.first, line.planes.length, line.team):
        x = element(line, i)
        top, bottom = max(top, exponent_field(x)), min(bottom, exponent_field(x) if x else 2047)
    exponent = slices.scale_exponent(team_max(top, line.team))
    for i in range(line.first, line.planes.length, line.team):
        x = element(line, i) * power_of_two(-exponent)
        x = 0.0 if abs(x) < slices.SMALLEST else x
        store_float(_value_at(line, plane, i), x)
        squares = fma(x, x, squares)
    norm = slices.norm_bound(team_float_sum(squares, line.team))
    note_facts(line, slices.scaled_facts(norm, exponent, -team_max(-bottom, line.team)))
    return norm


_slice = slices.slicer(
    scale=_scale,
    note=lambda line, fact, value: note(line, fact, value),
    places=lambda line: (line.first, line.planes.length, line.team),
    load=lambda line, plane, i: load_float(_value_at(line, plane, i)),
    store=lambda line, plane, i, x: store_float(_value_at(line, plane, i), x),
    spread=lambda x: x,
    add_square=lambda x, total: fma(x, x, total),
    total=lambda line, x: team_float_sum(x, line.team),
)


@Kernel
def prepare(left: Side, right: Side, length: int, team: int, level: int, moduli: int) -> None:
    """Fill the planes and facts of each line, which has that length."""
    is_right = thread_number() >= left.threads
    (shape, source, planes, _) = right if is_right else left
    number = quotient(thread_number() - (left.threads if is_right else 0), team)
    where = locate(shape, number)
    first = member_of(team) if number < shape.size else planes.length
    terms = length - where[1] * planes.length
    place = (where[2] * shape.second + where[1]) * planes.pitch + where[0]
    line = Line(planes, at(source, where), source.code, source.fourth, terms, place, first, team)
    if moduli:
        residues.fill_planes(line, moduli)
    elif level:
        _slice(line, level, is_right)
    else:
        _pack(line)
