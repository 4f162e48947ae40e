"""Adds up the float64 products of slices, and bounds each entry."""

import math
from typing import NamedTuple

from reprosum._core.machine import portable
from reprosum._core.summation import estimate, slices
from reprosum._core.summation.estimate import Estimate
from reprosum._core.summation.slices import DROPPED, NORM, PLANE_NORMS, UNIT
from reprosum.cuda.common import finish
from reprosum.cuda.common.layout import Target, locate
from reprosum.cuda.matmul.slicing import Planes, fact_at
from reprosum.cuda.runtime.jit import Address, Kernel
from reprosum.cuda.runtime.primitives import load_float, quotient, thread_number
from reprosum.cuda.runtime.teams import member_of, team_max, team_merge


class Partials(NamedTuple):
    values: Address  # (product, item, chunk, row, column)
    number: int  # of products
    chunks: int
    level: int
    holds_floats: bool  # else a NaN in a line stands for a long integer


@portable
def _fact(planes: Planes, fact: int, line: int) -> float:
    return load_float(fact_at(planes, fact, line))


@portable
def _facts(planes: Planes, line: int) -> slices.Facts:
    return _fact(planes, UNIT, line), _fact(planes, NORM, line), _fact(planes, DROPPED, line)


@portable
def _bound(
    value: Estimate, level: int, left: Planes, row: int, right: Planes, column: int
) -> Estimate:
    """Add the slack of one chunk's inexact products, and undo its scaling."""
    (high, low, slack), rate = value, slices.slack_per_norm(left.length)
    if level == 0:
        norms = _fact(left, NORM, row) * _fact(right, NORM, column)
        units = _fact(left, UNIT, row) * _fact(right, UNIT, column)
        return high, low, slices.plain_slack(norms, units, rate)
    for plane in range(PLANE_NORMS + 1, PLANE_NORMS + level + 2):
        slack += rate * _fact(left, plane, row) * _fact(right, level + plane, column)
    return slices.finish_sliced((high, low, slack), _facts(left, row), _facts(right, column))


@Kernel
def prove(target: Target, partials: Partials, left: Planes, right: Planes, team: int) -> None:
    """Write each entry (column, row, item), or mark it open."""
    entry, columns, rows = quotient(thread_number(), team), target.shape.first, target.shape.second
    where, is_entry = locate(target.shape, entry), entry < target.shape.size
    total, has_nan = (0.0, 0.0, 0.0), 0
    for chunk in range(member_of(team), partials.chunks if is_entry else 0, team):
        matrix = where[2] * partials.chunks + chunk
        row, column = matrix * rows + where[1], matrix * columns + where[0]
        address = partials.values + 8 * (row * columns + where[0])
        value = load_float(address), 0.0, 0.0
        for product in range(1, partials.number):
            value = estimate.absorb(
                *value, load_float(address + 8 * product * left.lines * columns)
            )
        value = _bound(value, partials.level, left, row, right, column)
        total = estimate.merge(*total, value)
        if value[2] != value[2]:
            has_nan |= math.isnan(_fact(left, DROPPED, row) + _fact(right, DROPPED, column))
    total, has_nan = team_merge(total, team), team_max(has_nan, team) & partials.holds_floats
    if is_entry and member_of(team) == 0:
        total = (math.nan, 0.0, 0.0) if has_nan else total
        finish.write_estimated(finish.output_at(target, where), total, has_nan != 0)
