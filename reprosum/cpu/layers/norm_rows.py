"""The passes of layer, batch and group norm, which read the input as rows in its memory's order.

Each statistic, and the weight, has one value either for each row or for each column, and its sums
are taken likewise.
"""

from typing import NamedTuple

from reprosum._core.elementwise import pooled
from reprosum._core.formats import NOT_A_NUMBER
from reprosum._core.machine import portable
from reprosum._core.summation import estimate, wide
from reprosum._jobs.layers import Sharing
from reprosum.cpu.common.layout import Result, Source
from reprosum.cpu.layers import lanes
from reprosum.cpu.runtime.elements import as_encoded, format_of, item_size, read_some, write_bits
from reprosum.cpu.runtime.jit import find, kernel
from reprosum.cpu.runtime.primitives import Floats, Words, as_floats, skip, stack_words
from reprosum.cpu.runtime.teams import part_of
from reprosum.cpu.runtime.vectors import LANES, Vector, broadcast, lane_of, load, store
from reprosum.cpu.runtime.words import invoke

_BLOCK = 512


class Values(NamedTuple):
    """A statistic or a parameter, as the rows see it.

    Row r has value number r // repeats % period, or if repeats is 0, each column has its own.
    """

    first: Floats
    repeats: int
    period: int


class NormInputs(NamedTuple):
    grad: Source
    x: Source
    height: int
    length: int
    mean: Values
    inverse: Values
    weight: Values


class Estimates(NamedTuple):
    """Six planes of this pitch: the high, low and slack of two sums."""

    first: Floats
    pitch: int


@portable
def _of_row(values: Values, row: int) -> float:
    return values.first[row // values.repeats % values.period if values.repeats else 0]  # type: ignore[no-any-return]


@portable
def _at(values: Values, of_row: float, column: int, count: int) -> Vector:
    if values.repeats:
        return broadcast(of_row)
    return read_some(as_encoded(values.first), column, count)


@portable
def _start_of(rows: NormInputs, row: int) -> tuple[int, float, float, float]:
    means, inverses, weights = rows.mean, rows.inverse, rows.weight
    return row * rows.length, _of_row(means, row), _of_row(inverses, row), _of_row(weights, row)


@portable
def _operands(
    rows: NormInputs, start: tuple[int, float, float, float], column: int
) -> tuple[Vector, Vector, Vector, Vector, Vector]:
    """Return a vector of each operand of norm_terms.

    Beyond the row's end the gradient is zero, and the rest is finite if the row's is.
    """
    (first, mean, inverse, weight), count = start, rows.length - column
    grad, x = read_some(rows.grad, first + column, count), read_some(rows.x, first + column, count)
    means, inverses = _at(rows.mean, mean, column, count), _at(rows.inverse, inverse, column, count)
    return grad, x, means, inverses, _at(rows.weight, weight, column, count)


@portable
def _absorb_at(place: Floats, pitch: int, terms: Vector) -> None:
    sums = load(place, 0), load(place, pitch), load(place, 2 * pitch)
    high, low, slack = lanes.absorb(sums, terms)
    store(place, 0, high)
    store(place, pitch, low)
    store(place, 2 * pitch, slack)


@kernel("source")
def add_slopes(
    rows: NormInputs, by_column: bool, planes: Estimates, pieces: int, piece: int, _: int
) -> int:
    """Estimate the two sums of norm_terms.

    By column, each piece of the rows has planes of its own.
    """
    (start, stop), pitch = part_of(0, rows.height, piece, pieces), planes.pitch
    out = skip(planes.first, 6 * pitch * piece * by_column)
    for i in range(6 * pitch if by_column else 0):
        out[i] = 0.0
    for row in range(start, stop):
        own = _start_of(rows, row)
        alone = along = lanes.no_sums()
        for column in range(0, rows.length, LANES):
            first, second = pooled.norm_terms(*_operands(rows, own, column))
            if by_column:
                _absorb_at(skip(out, column), pitch, first)
                _absorb_at(skip(out, 3 * pitch + column), pitch, second)
            else:
                alone, along = lanes.absorb(alone, first), lanes.absorb(along, second)
        if not by_column:
            at = skip(out, row)
            at[0], at[pitch], at[2 * pitch] = lanes.merged(alone, rows.length)
            at[3 * pitch], at[4 * pitch], at[5 * pitch] = lanes.merged(along, rows.length)
    return 0


class Parts(NamedTuple):
    """Where the estimates that make up each sum lie.

    Sum j has the estimates at layer * step + j * run + i, for each layer and i below run.
    """

    layers: int
    step: int
    run: int


class WantedSums(NamedTuple):
    """One of the two sums of norm_terms, for each value of a sharing."""

    rows: NormInputs
    code: int  # of the rows
    sharing: Sharing
    is_second: bool
    divisor: int


@kernel("source")
def take_exactly(sums: WantedSums, number: int, state: Words) -> int:
    rows, (repeats, period) = sums.rows, sums.sharing
    wide.clear(state)
    for position in range(rows.height * rows.length // period):
        at = (position // repeats * period + number) * repeats + position % repeats
        operands = _operands(rows, _start_of(rows, at // rows.length), at % rows.length)
        first, second = pooled.norm_terms(*operands)
        lanes.add_exactly(state, lane_of(second if sums.is_second else first, 0), position)
        if state[wide.FLAGS] == NOT_A_NUMBER:
            break
    return 0


@kernel("result")
def round_exactly(sums: WantedSums, number: int, out: Result) -> int:
    state = stack_words(wide.WORDS)
    invoke(find(take_exactly, sums.code, 0), (sums, number, state))
    write_bits(out, number * item_size(out), wide.result(state, sums.divisor, format_of(out)))
    return 0


@kernel("result")
def finish_sums(
    sums: WantedSums, planes: Estimates, parts: Parts, out: Result, code: int, start: int, stop: int
) -> int:
    """Round the first of the planes' sums, divided. code is that of out."""
    pitch = planes.pitch
    for number in range(start, stop):
        high = low = slack = 0.0
        for layer in range(parts.layers):
            for i in range(parts.run):
                at = skip(planes.first, layer * parts.step + number * parts.run + i)
                high, low, slack = estimate.merge(
                    high, low, slack, (at[0], at[pitch], at[2 * pitch])
                )
        high, low, slack = estimate.divide(high, low, slack, float(sums.divisor))
        bits, proved = estimate.settle_closely(high, low, slack, format_of(out))
        write_bits(out, number * item_size(out), bits)
        if not proved:
            invoke(find(round_exactly, code, 0), (sums, number, out))
    return 0


@kernel("source")
def write_slopes(
    rows: NormInputs, alone: Values, along: Values, storer: int, out: Source, start: int, stop: int
) -> int:
    """Write the input's gradient for some rows. storer is the address of store_block."""
    block, filled, written = as_floats(stack_words(_BLOCK + LANES)), 0, start * rows.length
    for row in range(start, stop):
        own, of_alone, of_along = _start_of(rows, row), _of_row(alone, row), _of_row(along, row)
        for column in range(0, rows.length, LANES):
            operands, count = _operands(rows, own, column), rows.length - column
            means = _at(alone, of_alone, column, count), _at(along, of_along, column, count)
            store(block, filled, pooled.norm_slope(*operands, means, broadcast(0.0)))
            filled += min(count, LANES)
            if filled >= _BLOCK:
                invoke(storer, (out, written, filled, block))
                filled, written = 0, written + filled
    return invoke(storer, (out, written, filled, block))


@kernel("source")
def write_normalised(
    rows: NormInputs, biases: Values, storer: int, out: Source, start: int, stop: int
) -> int:
    """Write the result for some rows. storer is the address of store_block."""
    block, filled, written = as_floats(stack_words(_BLOCK + LANES)), 0, start * rows.length
    for row in range(start, stop):
        (first, mean, inverse, weight), bias = _start_of(rows, row), _of_row(biases, row)
        for column in range(0, rows.length, LANES):
            count = rows.length - column
            found = pooled.normalised(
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
