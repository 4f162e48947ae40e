"""The passes of layer, batch and group norm, which read the input as rows in its memory's order.

Each statistic, and the weight, has one value either for each row or for each column, and its sums
are taken likewise.
"""

from typing import Any, NamedTuple

from reprosum._core.elementwise import layers
from reprosum._core.machine import portable
from reprosum._core.summation import estimate
from reprosum.cpu.common.layout import Result, Source
from reprosum.cpu.layers import lanes
from reprosum.cpu.runtime.elements import as_encoded, format_of, item_size, read_some, write_bits
from reprosum.cpu.runtime.jit import kernel
from reprosum.cpu.runtime.primitives import Floats, as_floats, skip, stack_words
from reprosum.cpu.runtime.teams import part_of
from reprosum.cpu.runtime.vectors import LANES, broadcast, load, store
from reprosum.cpu.runtime.words import invoke

_BLOCK = 512

_normalise, _normalise_slope = layers.normalise.function, layers.normalise_slope.function


class Values(NamedTuple):
    """Row r has value number r // repeats % period, or if repeats is 0, each column has its own."""

    first: Floats
    repeats: int
    period: int


class Rows(NamedTuple):
    grad: Source
    x: Source
    height: int
    length: int
    mean: Values
    inverse: Values
    weight: Values


class Planes(NamedTuple):
    """Six planes of this pitch: the high, low and slack of two sums."""

    first: Floats
    pitch: int


@portable
def _of_row(values: Values, row: int) -> float:
    return values.first[row // values.repeats % values.period if values.repeats else 0]  # type: ignore[no-any-return]


@portable
def _at(values: Values, of_row: float, column: int, count: int) -> Any:
    if values.repeats:
        return broadcast(of_row)
    return read_some(as_encoded(values.first), column, count)


@portable
def _start_of(rows: Rows, row: int) -> tuple[int, float, float, float]:
    means, inverses, weights = rows.mean, rows.inverse, rows.weight
    return row * rows.length, _of_row(means, row), _of_row(inverses, row), _of_row(weights, row)


@portable
def _scaled_and_unit(rows: Rows, start: Any, column: int) -> tuple[Any, Any]:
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
def add_slopes(rows: Rows, by_column: bool, planes: Planes, pieces: int, piece: int, _: int) -> int:
    """Estimate the sums of grad * weight, and of that times the normalised input.

    By column, each piece of the rows has planes of its own.
    """
    (start, stop), pitch = part_of(0, rows.height, piece, pieces), planes.pitch
    out = skip(planes.first, 6 * pitch * piece * by_column)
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


class Parts(NamedTuple):
    """Sum j has the estimates at layer * step + j * run + i, for each layer and i below run."""

    layers: int
    step: int
    run: int


@kernel("result")
def finish_sums(
    planes: Planes, parts: Parts, divisor: float, out: Result, start: int, stop: int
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
    rows: Rows, plain: Values, along: Values, storer: int, out: Source, start: int, stop: int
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


@kernel("source")
def write_normalised(
    rows: Rows, biases: Values, storer: int, out: Source, start: int, stop: int
) -> int:
    """storer is as for write_slopes."""
    block, filled, written = as_floats(stack_words(_BLOCK + LANES)), 0, start * rows.length
    for row in range(start, stop):
        (first, mean, inverse, weight), bias = _start_of(rows, row), _of_row(biases, row)
        for column in range(0, rows.length, LANES):
            count = rows.length - column
            found = _normalise(
                read_some(rows.x, first + column, count),
                _at(rows.mean, mean, column, count),
                _at(rows.inverse, inverse, column, count),
                _at(rows.weight, weight, column, count),
                _at(biases, bias, column, count),
            )
            store(block, filled, found)
            filled += min(count, LANES)
            if filled >= _BLOCK:
                invoke(storer, (out, written, filled, block))
                filled, written = 0, written + filled
    return invoke(storer, (out, written, filled, block))
