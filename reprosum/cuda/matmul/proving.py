"""Puts the products of the planes together, bounds each entry, and settles those left open."""

import math
from typing import NamedTuple

from reprosum._core.machine import portable
from reprosum._core.summation import estimate, slices
from reprosum._core.summation.estimate import Estimate
from reprosum._core.summation.slices import DROPPED, NORM, PLANE_NORMS, UNIT
from reprosum.cuda.common import finish
from reprosum.cuda.common.layout import Target, Terms, Where, locate
from reprosum.cuda.matmul import residues
from reprosum.cuda.matmul.lines import Planes, fact_at
from reprosum.cuda.runtime.jit import Address, Kernel
from reprosum.cuda.runtime.primitives import load_float, quotient, thread_number
from reprosum.cuda.runtime.teams import member_of, team_max, team_merge
from reprosum.cuda.sums.settling import settle_open, stays_open


class Partials(NamedTuple):
    values: Address  # (product, item, chunk, row, column)
    number: int  # of products
    chunks: int
    level: int
    are_residues: bool
    overflow_free: bool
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


@portable
def _of_chunk(
    partials: Partials, left: Planes, right: Planes, where: Where, matrix: int
) -> Estimate:
    row, column = matrix * left.pitch + where[1], matrix * right.pitch + where[0]
    place, pitch = row * right.pitch + where[0], left.lines * right.pitch
    if partials.are_residues:
        value = residues.combined(partials.values + 4 * place, 4 * pitch, partials.number)
        return slices.finish_sliced(value, _facts(left, row), _facts(right, column))
    value = load_float(partials.values + 8 * place), 0.0, 0.0
    for product in range(1, partials.number):
        value = estimate.absorb(*value, load_float(partials.values + 8 * (place + product * pitch)))
    return _bound(value, partials.level, left, row, right, column)


@Kernel
def prove(
    target: Target,
    terms: Terms,
    partials: Partials,
    left: Planes,
    right: Planes,
    team: int,
    team_for_open: int,
) -> None:
    """Write each entry (column, row, item). One that the planes leave open is taken directly."""
    entry, total, has_nan, own = quotient(thread_number(), team), (0.0, 0.0, 0.0), 0, -1
    where, is_entry = locate(target.shape, entry), entry < target.shape.size
    for chunk in range(member_of(team), partials.chunks if is_entry else 0, team):
        matrix = where[2] * partials.chunks + chunk
        value = _of_chunk(partials, left, right, where, matrix)
        total = estimate.merge(*total, value)
        if value[2] != value[2]:
            ours = _fact(left, DROPPED, matrix * left.pitch + where[1])
            has_nan |= math.isnan(ours + _fact(right, DROPPED, matrix * right.pitch + where[0]))
    total, has_nan = team_merge(total, team), team_max(has_nan, team) & partials.holds_floats
    if is_entry and member_of(team) == 0:
        total = (math.nan, 0.0, 0.0) if has_nan else total
        own = entry if stays_open(finish.output_at(target, where), total, has_nan != 0) else -1
    settle_open(terms, target, own, team_for_open, partials.overflow_free, True)
