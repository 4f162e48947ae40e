"""The gradients of layer, batch and group norm, with no temporaries of the input's size.

The input is read as rows in the order of its memory. Each statistic, and the weight, has one value
either for each row or for each column, and its sums are taken likewise.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from reprosum._core.elementwise import arithmetic, layers
from reprosum._core.machine import portable
from reprosum._core.summation import estimate
from reprosum._jobs.dtypes import Array, encoding_of
from reprosum.cpu import elementwise
from reprosum.cpu.common.layout import Result, Source
from reprosum.cpu.layers import lanes
from reprosum.cpu.runtime import pool, teams
from reprosum.cpu.runtime.elements import as_encoded, format_of, item_size, read_some, write_bits
from reprosum.cpu.runtime.jit import kernel
from reprosum.cpu.runtime.primitives import Floats, as_floats, skip, stack_words
from reprosum.cpu.runtime.room import aligned
from reprosum.cpu.runtime.vectors import LANES, broadcast, load, store
from reprosum.cpu.runtime.words import invoke

# Adding up a row's lanes costs as much as this many of its elements.
LONG_ROW = 64
MIN_ROW = LANES
_BLOCK = 512

_normalise, _normalise_slope = layers.normalise.function, layers.normalise_slope.function


class _Sharing(NamedTuple):
    """Element i of the input has value number i // repeats % period."""

    repeats: int
    period: int


class _Values(NamedTuple):
    """Row r has value number r // repeats % period, or if repeats is 0, each column has its own."""

    first: Floats
    repeats: int
    period: int


class _Rows(NamedTuple):
    grad: Source
    x: Source
    length: int
    mean: _Values
    inverse: _Values
    weight: _Values


class _Planes(NamedTuple):
    """Six planes of this pitch: the high, low and slack of two sums."""

    first: Floats
    pitch: int


@portable
def _of_row(values: _Values, row: int) -> float:
    return values.first[row // values.repeats % values.period if values.repeats else 0]  # type: ignore[no-any-return]


@portable
def _at(values: _Values, of_row: float, column: int, count: int) -> Any:
    if values.repeats:
        return broadcast(of_row)
    return read_some(as_encoded(values.first), column, count)


@portable
def _start_of(rows: _Rows, row: int) -> tuple[int, float, float, float]:
    means, inverses, weights = rows.mean, rows.inverse, rows.weight
    return row * rows.length, _of_row(means, row), _of_row(inverses, row), _of_row(weights, row)


@portable
def _scaled_and_unit(rows: _Rows, start: Any, column: int) -> tuple[Any, Any]:
    """Beyond the row's end the first is zero, and the second is finite if the row's are."""
    (first, mean, inverse, weight), count = start, rows.length - column
    grad, x = read_some(rows.grad, first + column, count), read_some(rows.x, first + column, count)
    means, inverses = _at(rows.mean, mean, column, count), _at(rows.inverse, inverse, column, count)
    unit = _normalise(x, means, inverses, broadcast(1.0), broadcast(0.0))
    return grad * _at(rows.weight, weight, column, count), unit


@portable
def _absorb_at(place: Floats, pitch: int, terms: Any) -> None:
    sums = load(place, 0), load(place, pitch), load(place, 2 * pitch)
    high, low, slack = lanes.absorb(sums, terms)
    store(place, 0, high)
    store(place, pitch, low)
    store(place, 2 * pitch, slack)


@kernel("source")
def add_slopes(rows: _Rows, by_column: bool, planes: _Planes, start: int, stop: int) -> int:
    """Estimate the sums of grad * weight, and of that times the normalised input."""
    out, pitch = planes
    for i in range(6 * pitch if by_column else 0):
        out[i] = 0.0
    for row in range(start, stop):
        own = _start_of(rows, row)
        plain = along = lanes.no_sums()
        for column in range(0, rows.length, LANES):
            scaled, unit = _scaled_and_unit(rows, own, column)
            if by_column:
                _absorb_at(skip(out, column), pitch, scaled)
                _absorb_at(skip(out, 3 * pitch + column), pitch, scaled * unit)
            else:
                plain, along = lanes.absorb(plain, scaled), lanes.absorb(along, scaled * unit)
        if not by_column:
            at = skip(out, row)
            at[0], at[pitch], at[2 * pitch] = lanes.merged(plain)
            at[3 * pitch], at[4 * pitch], at[5 * pitch] = lanes.merged(along)
    return 0


class _Parts(NamedTuple):
    """Sum j has the estimates at layer * step + j * run + i, for each layer and i below run."""

    layers: int
    step: int
    run: int


@kernel("result")
def finish_sums(
    planes: _Planes, parts: _Parts, divisor: float, out: Result, start: int, stop: int
) -> int:
    """Round the first of the planes' sums, divided. Return how many are open."""
    left_open, pitch = 0, planes.pitch
    for number in range(start, stop):
        high = low = slack = 0.0
        for layer in range(parts.layers):
            for i in range(parts.run):
                at = skip(planes.first, layer * parts.step + number * parts.run + i)
                high, low, slack = estimate.merge(
                    high, low, slack, (at[0], at[pitch], at[2 * pitch])
                )
        high, low, slack = estimate.divide(high, low, slack, divisor)
        bits, proved = estimate.settle_closely(high, low, slack, format_of(out))
        write_bits(out, number * item_size(out), bits)
        left_open += not proved
    return left_open


@kernel("source")
def write_slopes(
    rows: _Rows, plain: _Values, along: _Values, storer: int, out: Source, start: int, stop: int
) -> int:
    """storer is the address of store_block."""
    block, filled, written = as_floats(stack_words(_BLOCK + LANES)), 0, start * rows.length
    for row in range(start, stop):
        own, of_plain, of_along = _start_of(rows, row), _of_row(plain, row), _of_row(along, row)
        for column in range(0, rows.length, LANES):
            (scaled, unit), count = _scaled_and_unit(rows, own, column), rows.length - column
            mean, tilt = _at(plain, of_plain, column, count), _at(along, of_along, column, count)
            inverse = _at(rows.inverse, own[2], column, count)
            store(block, filled, _normalise_slope(scaled, unit, mean, tilt, inverse))
            filled += min(count, LANES)
            if filled >= _BLOCK:
                invoke(storer, (out, written, filled, block))
                filled, written = 0, written + filled
    return invoke(storer, (out, written, filled, block))


def _sharing(x: Array, shape: Sequence[int]) -> _Sharing | None:
    """Say how values of this shape are shared, if their axes lie together and in order in x."""
    order = [axis for axis in range(x.ndim) if x.shape[axis] > 1]
    order.sort(key=x.strides.__getitem__, reverse=True)
    own = [axis for axis in range(x.ndim) if shape[axis] > 1]
    first = order.index(own[0]) if own else 0
    if order[first : first + len(own)] != own:
        return None
    later = order[first + len(own) :]
    return _Sharing(math.prod(x.shape[axis] for axis in later), math.prod(shape))


def _row_length(*sharings: _Sharing) -> int | None:
    by_rows = min(each.repeats for each in sharings)
    by_columns = min(each.repeats * each.period for each in sharings)
    for length in (by_rows, by_columns) if by_rows >= LONG_ROW else (by_columns, by_rows):
        if length >= MIN_ROW and all(a % length == 0 or a * b == length for a, b in sharings):
            return length
    return None


def _copied(x: Array, out: Array) -> Array:
    elementwise.evaluate(arithmetic.times, out, [x, 1.0, 1.0])
    return out


def _values(given: Array | float, sharing: _Sharing, length: int) -> _Values:
    if isinstance(given, float):
        return _Values(np.array([given]), 1, 1)
    repeats, columns = (
        (0, sharing.repeats) if sharing.repeats % length else (sharing.repeats // length, 1)
    )
    listed = given.reshape(-1, 1)
    if columns > 1 or listed.dtype != np.float64 or not listed.flags.c_contiguous:
        listed = _copied(listed, np.empty((sharing.period, columns)))
    return _Values(listed, repeats, sharing.period)


def _cuts(rows: _Rows) -> list[tuple[int, int]]:
    return teams.cuts(rows.x.size // rows.length, rows.x.size, pool.THREADS.value)


def _sum_into(outs: Sequence[Array | None], rows: _Rows, sharing: _Sharing, divisor: int) -> bool:
    cuts, count = _cuts(rows), rows.x.size // rows.length
    by_column = sharing.repeats % rows.length != 0
    if by_column:
        pitch = (rows.length // LANES + 1 | 1) * LANES
        parts, states = _Parts(len(cuts), 6 * pitch, sharing.repeats), len(cuts)
    else:
        pitch, run = count, sharing.repeats // rows.length
        parts, states = _Parts(count // (run * sharing.period), run * sharing.period, run), 1
    planes = aligned((states, 2, 3, pitch), np.float64)
    tasks = [(rows, by_column, (planes[n % states], pitch), *cut) for n, cut in enumerate(cuts)]
    teams.launch(add_slopes[encoding_of(rows.x.dtype)], tasks)
    left_open, work = 0, LANES * parts.layers * parts.run * sharing.period
    for first, out in zip(planes[0], outs, strict=True):
        if out is not None:
            finish, given = (
                finish_sums[encoding_of(out.dtype)],
                ((first, pitch), parts, divisor, out),
            )
            left_open += teams.run_over(finish, given, sharing.period, work)
    return not left_open


def gradients(
    grad: Array,
    x: Array,
    statistics: tuple[Array, Array],
    weight: Array | None,
    shape: Sequence[int],
    outs: Sequence[Array | None],
) -> bool:
    """Fill the gradients of x, the weight and the bias that are wanted, or say that it could not.

    The statistics are the mean and the inverse deviation, with x's dimensions, and shape is the
    weight's. x has no gaps, and grad and the first of outs are laid out as it is.
    """
    ours, theirs = _sharing(x, statistics[0].shape), _sharing(x, shape)
    if ours is None or theirs is None or (length := _row_length(ours, theirs)) is None:
        return False
    mean, inverse, one = (_values(each, ours, length) for each in (*statistics, 1.0))
    rows, (to_x, to_weight, to_bias) = _Rows(grad, x, length, mean, inverse, one), outs
    are_parameters_wanted = to_weight is not None or to_bias is not None
    if are_parameters_wanted and not _sum_into([to_bias, to_weight], rows, theirs, 1):
        return False
    if to_x is None:
        return True
    rows = rows if weight is None else rows._replace(weight=_values(weight, theirs, length))
    means = np.empty((2, ours.period))
    if not _sum_into(list(means), rows, ours, x.size // ours.period):
        return False
    source = encoding_of(x.dtype)
    storer = elementwise.store_block[source].address
    arguments = rows, *(_values(each, ours, length) for each in means), storer, to_x
    teams.launch(write_slopes[source], [(*arguments, *cut) for cut in _cuts(rows)])
    return True
