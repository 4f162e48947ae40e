"""Layer, batch and group norm and their gradients, each in one call and with no large temporary."""

from typing import NamedTuple

from reprosum._core.elementwise import pooled
from reprosum._core.machine import portable
from reprosum._core.summation.moments import Moment
from reprosum._jobs.dtypes import Array
from reprosum._jobs.layers import Norm, Sharing
from reprosum.cpu.common.layout import Axes
from reprosum.cpu.elementwise import load_block, store_block
from reprosum.cpu.layers import norm_rows
from reprosum.cpu.layers.norm_rows import Estimates, NormInputs, Parts, Values, WantedSums
from reprosum.cpu.runtime.elements import NATIVE_FLOAT64, as_encoded
from reprosum.cpu.runtime.jit import find, kernel
from reprosum.cpu.runtime.pool import THREADS
from reprosum.cpu.runtime.primitives import (
    Floats,
    Words,
    as_floats,
    no_floats,
    skip,
    stack_words,
    words_at,
)
from reprosum.cpu.runtime.room import Room, scratch
from reprosum.cpu.runtime.teams import ANYONE, count_tasks, spread
from reprosum.cpu.runtime.vectors import LANES
from reprosum.cpu.runtime.views import CODES, View, count_of, size_of
from reprosum.cpu.runtime.words import MAX_WORDS, invoke, pack
from reprosum.cpu.statistics import moments
from reprosum.cpu.sums import strategy as sums

# Adding up a row's lanes costs as much as this many of its elements.
_LONG_ROW = 64
_OUTER_AXES = 0b101
_FLOAT64 = CODES[NATIVE_FLOAT64]


class _Forward(NamedTuple):
    weight: View
    bias: View
    out: View
    mean: View
    inverse: View
    running_mean: View
    running_variance: View


class _Given(NamedTuple):
    mean: View
    inverse: View
    weight: View
    first_mean: View
    second_mean: View


class _Gradients(NamedTuple):
    x: View
    weight: View
    bias: View


@portable
def _suits(length: int, sharing: Sharing) -> bool:
    """Say whether a row of this length has one value, or else each of them."""
    repeats, period = sharing
    return repeats % length == 0 or repeats * period == length


@portable
def _row_length(norm: Norm) -> int:
    ours, theirs = norm.statistics, norm.parameters
    by_rows = min(ours.repeats, theirs.repeats)
    by_columns = min(ours.repeats * ours.period, theirs.repeats * theirs.period)
    if by_rows < _LONG_ROW and _suits(by_columns, ours) and _suits(by_columns, theirs):
        return by_columns
    return by_rows


@portable
def _as_view(values: Floats, count: int, shape: Words) -> View:
    pack(shape, (count, 8))
    return View(as_encoded(values), _FLOAT64, 1, shape, skip(shape, 1))


@portable
def _loaded(room: Room, x: View, count: int) -> Floats:
    """Return room for that many values, which starts with x's, if it is given."""
    values, own = as_floats(scratch(room, count)), count_of(x)
    if x.code:
        along = Axes(own, size_of(x.code), words_at(0))
        invoke(find(load_block, x.code, 0), (x.data, along, 0, own, values))
    return values


@portable
def _store(out: View, values: Floats) -> None:
    if out.code:
        invoke(find(store_block, out.code, 0), (out.data, 0, count_of(out), values))


@portable
def _constant(place: Words, value: float) -> Values:
    as_floats(place)[0] = value
    return Values(as_floats(place), 1, 1)


@portable
def _values(room: Room, given: View, sharing: Sharing, length: int, default: float) -> Values:
    repeats, period = sharing
    if not given.code:
        return _constant(scratch(room, 1), default)
    if repeats % length == 0:
        return Values(_loaded(room, given, period), repeats // length, period)
    values = _loaded(room, given, length)
    for column in range(length - 1 if repeats > 1 else 0, 0, -1):
        values[column] = values[column // repeats]
    return Values(values, 0, period)


@portable
def _in_groups(x: View, norm: Norm, words: Words) -> View:
    """View x with three axes, of which the middle one picks a statistic."""
    (repeats, period), size = norm.statistics, size_of(x.code)
    pack(words, (norm.size // (repeats * period), period, repeats))
    pack(skip(words, 3), (period * repeats * size, repeats * size, size))
    return View(x.data, x.code, 3, words, skip(words, 3))


@portable
def _means(room: Room, groups: View, shape: Words) -> View:
    out = _as_view(as_floats(scratch(room, groups.shape[1])), groups.shape[1], shape)
    options, terms = sums.Options(1.0, 0.0, 0, no_floats(), 1, 1, 0), count_of(groups) // shape[0]
    invoke(find(sums.reduce, 0, 0), (room, groups, 0, _OUTER_AXES, out, float(terms), options))
    return out


@kernel()
def _update(
    room: Room, arrays: _Forward, means: Floats, variances: Floats, terms: float, momentum: float
) -> int:
    count = count_of(arrays.mean)
    mean = _loaded(room, arrays.running_mean, count)
    variance = _loaded(room, arrays.running_variance, count)
    for i in range(count):
        old = mean[i], variance[i]
        mean[i], variance[i] = pooled.running_moments(old, means[i], variances[i], terms, momentum)
    _store(arrays.running_mean, mean)
    _store(arrays.running_variance, variance)
    return 0


@kernel()
def forward(
    room: Room, norm: Norm, x: View, arrays: _Forward, epsilon: float, momentum: float
) -> int:
    (ours, theirs, size), groups = norm, _in_groups(x, norm, stack_words(6))
    length, shape, words = _row_length(norm), stack_words(2), stack_words(MAX_WORDS)
    means, count, terms = _means(room, groups, shape), ours.period, size // ours.period
    variances, inverses = as_floats(scratch(room, count)), as_floats(scratch(room, count))
    out, moment = _as_view(variances, count, shape), Moment(1, 0, terms, terms, 0, 0)
    invoke(find(moments.compute, 0, 0), (room, groups, _OUTER_AXES, out, moment))
    for i in range(count):
        inverses[i] = pooled.inverse_deviation(variances[i], epsilon)
    _store(arrays.mean, as_floats(means.data))
    _store(arrays.inverse, inverses)
    mean = _values(room, means, ours, length, 0.0)
    inverse = _values(room, _as_view(inverses, count, shape), ours, length, 0.0)
    weights = _values(room, arrays.weight, theirs, length, 1.0)
    rows = NormInputs(x.data, x.data, size // length, length, mean, inverse, weights)
    biases = _values(room, arrays.bias, theirs, length, 0.0)
    used = pack(words, (rows, biases, find(store_block, x.code, 0), arrays.out.data))
    address = find(norm_rows.write_normalised, x.code, 0)
    spread(address, words, used, rows.height, count_tasks(size), ANYONE)
    if arrays.running_mean.code | arrays.running_variance.code:
        invoke(find(_update, 0, 0), (room, arrays, means.data, variances, float(terms), momentum))
    return 0


@kernel()
def _sum_into(
    room: Room,
    rows: NormInputs,
    code: int,
    sharing: Sharing,
    divisor: int,
    first: View,
    second: View,
) -> int:
    """Write the two sums of norm_terms, divided."""
    (repeats, period), words = sharing, stack_words(MAX_WORDS)
    pieces = min(count_tasks(rows.height * rows.length), THREADS.value, rows.height)
    by_column, run = repeats % rows.length != 0, repeats // rows.length
    if by_column:
        states, pitch = pieces, (rows.length // LANES + 1 | 1) * LANES
        parts = Parts(pieces, 6 * pitch, repeats)
    else:
        states, pitch = 1, rows.height
        parts = Parts(rows.height // (run * period), run * period, run)
    planes = as_floats(scratch(room, 6 * pitch * states))
    used = pack(words, (rows, by_column, Estimates(planes, pitch), pieces))
    spread(find(norm_rows.add_slopes, code, 0), words, used, pieces, pieces, ANYONE)
    tasks = count_tasks(LANES * parts.layers * parts.run * period)
    for which in range(2):
        out, own = second if which else first, Estimates(skip(planes, 3 * pitch * which), pitch)
        if out.code:
            wanted = WantedSums(rows, code, sharing, which == 1, divisor)
            used = pack(words, (wanted, own, parts, out.data, out.code))
            spread(find(norm_rows.finish_sums, out.code, 0), words, used, period, tasks, ANYONE)
    return 0


@kernel()
def backward(room: Room, norm: Norm, grad: View, x: View, given: _Given, outs: _Gradients) -> int:
    (ours, theirs, size), groups = norm, _in_groups(x, norm, stack_words(6))
    length, shape, words = _row_length(norm), stack_words(2), stack_words(MAX_WORDS)
    means = given.mean if given.mean.code else _means(room, groups, shape)
    mean, count = _values(room, means, ours, length, 0.0), ours.period
    inverse, height = _values(room, given.inverse, ours, length, 0.0), size // length
    rows = NormInputs(
        grad.data, x.data, height, length, mean, inverse, _constant(stack_words(1), 1.0)
    )
    if outs.weight.code | outs.bias.code:
        invoke(find(_sum_into, 0, 0), (room, rows, x.code, theirs, 1, outs.bias, outs.weight))
    if not outs.x.code:
        return 0
    weights = _values(room, given.weight, theirs, length, 1.0)
    rows = NormInputs(grad.data, x.data, height, length, mean, inverse, weights)
    first, second = given.first_mean, given.second_mean
    if not first.code:
        first = _as_view(as_floats(scratch(room, count)), count, shape)
        second = _as_view(as_floats(scratch(room, count)), count, shape)
        invoke(find(_sum_into, 0, 0), (room, rows, x.code, ours, size // count, first, second))
    both = _values(room, first, ours, length, 0.0), _values(room, second, ours, length, 0.0)
    used = pack(words, (rows, both, find(store_block, x.code, 0), outs.x.data))
    address = find(norm_rows.write_slopes, x.code, 0)
    return spread(address, words, used, height, count_tasks(size), ANYONE)


def normalise(*arguments: Norm | Array | tuple[Array | None, ...] | float) -> None:
    forward[()].run(arguments)


def norm_gradients(*arguments: Norm | Array | tuple[Array | None, ...]) -> None:
    backward[()].run(arguments)
