"""Where a matrix's lines are packed, and what a team knows of the line that it packs.

Each chunk of the inner dimension is a matrix of its own, with its own facts and grids.
"""

from typing import NamedTuple

from reprosum._core.machine import portable
from reprosum._core.summation import slices
from reprosum.cuda.runtime.elements import read
from reprosum.cuda.runtime.jit import Address
from reprosum.cuda.runtime.primitives import store_float


class Planes(NamedTuple):
    values: Address  # (plane, item, chunk, line, chunk length). A line is padded with zeros
    facts: Address  # (fact, item, chunk, line)
    lines: int  # of all items and chunks
    pitch: int  # the lines of one chunk, of which the last few may be padding that holds anything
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
def note(line: Line, fact: int, value: float) -> None:
    if line.first == 0:
        store_float(fact_at(line.planes, fact, line.number), value)


@portable
def note_facts(line: Line, facts: slices.Facts) -> None:
    for fact in range(len(facts)):
        note(line, fact, facts[fact])


@portable
def place_of(line: Line, plane: int, i: int) -> int:
    return (plane * line.planes.lines + line.number) * line.planes.length + i


@portable
def element(line: Line, i: int) -> float:
    return read(line.source + i * line.stride, line.code) if i < line.terms else 0.0
