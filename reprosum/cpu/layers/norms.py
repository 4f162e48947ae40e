"""Layer, batch and group norm and their gradients, each in one call and with no large temporary.

In both kernels, `summed` has a bit for each axis that the statistics are taken over, and `own` for
each that the weight follows. Whatever has a value for each statistic or weight is 1-D, or None.
Results of x's size are laid out as x is. Each kernel returns 0 if it has done the work.
"""

from typing import NamedTuple

from reprosum._core.elementwise import arithmetic, layers
from reprosum._core.machine import portable
from reprosum._core.summation.moments import Moment
from reprosum.cpu.common.axes import innermost
from reprosum.cpu.common.layout import Axes
from reprosum.cpu.elementwise import load_block, store_block
from reprosum.cpu.layers import norm_rows
from reprosum.cpu.layers.norm_rows import Parts, Planes, Rows, Values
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
from reprosum.cpu.runtime.shared import Setting
from reprosum.cpu.runtime.teams import ANYONE, count_tasks, spread
from reprosum.cpu.runtime.vectors import LANES
from reprosum.cpu.runtime.views import CODES, View, count_of, size_of
from reprosum.cpu.runtime.words import MAX_WORDS, invoke, pack
from reprosum.cpu.statistics import moments
from reprosum.cpu.sums import strategy as sums

# Adding up a row's lanes costs as much as this many of its elements.
_LONG_ROW = 64
MIN_ROW = Setting("least row of a fused norm", LANES)
_FLOAT64 = CODES[NATIVE_FLOAT64]

_inverse_deviation, _lerp = layers.inverse_deviation.function, arithmetic.lerp.function
_scaled_difference = arithmetic.scaled_difference.function


class _Sharing(NamedTuple):
    """Element i of the input has value number i // repeats % period."""

    repeats: int
    period: int


class Running(NamedTuple):
    """A batch norm's statistics, which are contiguous and are updated in place."""

    mean: View
    variance: View
    momentum: float


@portable
def _sharing(x: View, own: int) -> _Sharing:
    """The period is 0 unless x has no gaps, and these axes lie together and in order in it."""
    among, repeats, period, last, is_past, stride = -1, 1, 1, x.ndim, False, size_of(x.code)
    for _ in range(x.ndim):
        axis = innermost(x, among)
        among, size = among ^ 1 << axis, x.shape[axis]
        if size != 1:
            period, stride = period * (x.strides[axis] == stride), stride * size
            if own >> axis & 1:
                period, last = period * size * (axis < last and not is_past), axis
            else:
                is_past = last < x.ndim
                repeats *= 1 if is_past else size
    return _Sharing(repeats, period)


@portable
def _suits(length: int, sharing: _Sharing) -> bool:
    repeats, period = sharing
    return length >= MIN_ROW.value and (repeats % length == 0 or repeats * period == length)


@portable
def _row_length(ours: _Sharing, theirs: _Sharing) -> int:
    """Return 0 if none suits."""
    by_rows = min(ours.repeats, theirs.repeats)
    by_columns = min(ours.repeats * ours.period, theirs.repeats * theirs.period)
    for length in (by_rows, by_columns) if by_rows >= _LONG_ROW else (by_columns, by_rows):
        if by_columns and _suits(length, ours) and _suits(length, theirs):
            return length
    return 0


@portable
def _as_view(values: Floats, count: int, shape: Words) -> View:
    pack(shape, (count, 8))
    return View(as_encoded(values), _FLOAT64, 1, shape, skip(shape, 1))


@portable
def _loaded(room: Room, x: View, count: int) -> Floats:
    values = as_floats(scratch(room, count))
    along = Axes(x.shape[0], x.strides[0], words_at(0))
    invoke(find(load_block, x.code, 0), (x.data, along, 0, x.shape[0], values))
    return values


@portable
def _store(out: View, values: Floats) -> None:
    invoke(find(store_block, out.code, 0), (out.data, 0, out.shape[0], values))


@portable
def _constant(place: Words, value: float) -> Values:
    as_floats(place)[0] = value
    return Values(as_floats(place), 1, 1)


@portable
def _values(room: Room, given: View, sharing: _Sharing, length: int, default: float) -> Values:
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
def _means(room: Room, x: View, summed: int, sharing: _Sharing, shape: Words) -> View:
    out = _as_view(as_floats(scratch(room, sharing.period)), sharing.period, shape)
    options = sums.Options(1.0, 0.0, 0, no_floats(), 1, 1, 0)
    divisor = float(count_of(x) // sharing.period)
    invoke(find(sums.reduce, 0, 0), (room, x, 0, summed, out, divisor, options))
    return out


@kernel()
def _update(room: Room, running: Running, means: Floats, variances: Floats, terms: float) -> int:
    count = running.mean.shape[0]
    mean, variance = _loaded(room, running.mean, count), _loaded(room, running.variance, count)
    for i in range(count):
        unbiased = _scaled_difference(variances[i], 0.0, terms, terms - 1)
        mean[i] = _lerp(mean[i], means[i], running.momentum)
        variance[i] = _lerp(variance[i], unbiased, running.momentum)
    _store(running.mean, mean)
    _store(running.variance, variance)
    return 0


@kernel()
def normalise(
    room: Room,
    x: View,
    summed: int,
    own: int,
    weight: View,
    bias: View,
    epsilon: float,
    out: View,
    saved_mean: View,
    saved_inverse: View,
    running: Running,
) -> int:
    ours, theirs, size = _sharing(x, ~summed), _sharing(x, own), count_of(x)
    length, shape, words = _row_length(ours, theirs), stack_words(2), stack_words(MAX_WORDS)
    if not (length and size):
        return 1
    means, count, terms = _means(room, x, summed, ours, shape), ours.period, size // ours.period
    variances, inverses = as_floats(scratch(room, count)), as_floats(scratch(room, count))
    moment = Moment(1, 0, terms, terms, 0, 0)
    invoke(
        find(moments.compute, 0, 0), (room, x, summed, _as_view(variances, count, shape), moment)
    )
    for i in range(count):
        inverses[i] = _inverse_deviation(variances[i], epsilon)
    _store(saved_mean, as_floats(means.data))
    _store(saved_inverse, inverses)
    mean = _values(room, means, ours, length, 0.0)
    inverse = _values(room, _as_view(inverses, count, shape), ours, length, 0.0)
    weights = _values(room, weight, theirs, length, 1.0)
    rows = Rows(x.data, x.data, size // length, length, mean, inverse, weights)
    biases = _values(room, bias, theirs, length, 0.0)
    used = pack(words, (rows, biases, find(store_block, x.code, 0), out.data))
    address = find(norm_rows.write_normalised, x.code, 0)
    spread(address, words, used, rows.height, count_tasks(size), ANYONE)
    if running.mean.code:
        invoke(find(_update, 0, 0), (room, running, means.data, variances, float(terms)))
    return 0


@kernel()
def _sum_into(
    room: Room, rows: Rows, code: int, sharing: _Sharing, divisor: float, first: View, second: View
) -> int:
    """Write the two sums of add_slopes, divided. Return how many are open."""
    (repeats, period), words, left_open = sharing, stack_words(MAX_WORDS), 0
    pieces = min(count_tasks(rows.height * rows.length), THREADS.value, rows.height)
    by_column, states, pitch, run = (
        repeats % rows.length != 0,
        1,
        rows.height,
        repeats // rows.length,
    )
    if by_column:
        states, pitch = pieces, (rows.length // LANES + 1 | 1) * LANES
        parts = Parts(pieces, 6 * pitch, repeats)
    else:
        parts = Parts(rows.height // (run * period), run * period, run)
    planes = as_floats(scratch(room, 6 * pitch * states))
    used = pack(words, (rows, by_column, Planes(planes, pitch), pieces))
    spread(find(norm_rows.add_slopes, code, 0), words, used, pieces, pieces, ANYONE)
    tasks = count_tasks(LANES * parts.layers * parts.run * period)
    for out in first, second:
        if out.code:
            used = pack(words, (Planes(planes, pitch), parts, divisor, out.data))
            finish = find(norm_rows.finish_sums, out.code, 0)
            left_open += spread(finish, words, used, period, tasks, ANYONE)
        planes = skip(planes, 3 * pitch)
    return left_open


@kernel()
def gradients(
    room: Room,
    grad: View,
    x: View,
    summed: int,
    own: int,
    inverses: View,
    weight: View,
    to_x: View,
    to_weight: View,
    to_bias: View,
) -> int:
    """grad is laid out as x is. It gives up if a sum stays open."""
    ours, theirs, size = _sharing(x, ~summed), _sharing(x, own), count_of(x)
    length, shape, words = _row_length(ours, theirs), stack_words(2), stack_words(MAX_WORDS)
    if not (length and size):
        return 1
    mean = _values(room, _means(room, x, summed, ours, shape), ours, length, 0.0)
    inverse, height = _values(room, inverses, ours, length, 0.0), size // length
    rows = Rows(grad.data, x.data, height, length, mean, inverse, _constant(stack_words(1), 1.0))
    sum_into, count = find(_sum_into, 0, 0), ours.period
    is_wanted = to_weight.code | to_bias.code
    if is_wanted and invoke(sum_into, (room, rows, x.code, theirs, 1.0, to_bias, to_weight)):
        return 1
    if not to_x.code:
        return 0
    weights = _values(room, weight, theirs, length, 1.0)
    rows = Rows(grad.data, x.data, height, length, mean, inverse, weights)
    plain = _as_view(as_floats(scratch(room, count)), count, shape)
    along = _as_view(as_floats(scratch(room, count)), count, shape)
    if invoke(sum_into, (room, rows, x.code, ours, float(size // count), plain, along)):
        return 1
    means = _values(room, plain, ours, length, 0.0), _values(room, along, ours, length, 0.0)
    used = pack(words, (rows, means, find(store_block, x.code, 0), to_x.data))
    address = find(norm_rows.write_slopes, x.code, 0)
    return spread(address, words, used, height, count_tasks(size), ANYONE)
