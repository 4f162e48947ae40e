"""Convolutions with one filter for each channel, which never copy out their windows.

Arrays are (sample, channel, row, column), of one dtype whose products a float64 holds exactly. Each
image is first widened and padded, with the columns that a stride skips set apart, so that a tap
meets adjacent elements. Both functions say whether they settled every sum.
"""

from typing import NamedTuple

import numpy as np

from reprosum._core.formats import is_finite, special_bits, special_flags
from reprosum._core.machine import multiply_add, portable
from reprosum._core.summation import drift, estimate, slices
from reprosum._jobs.dtypes import Array, encoding_of
from reprosum.cpu.common.layout import Result
from reprosum.cpu.runtime import teams
from reprosum.cpu.runtime.elements import (
    format_of,
    gather_lanes,
    item_size,
    read,
    read_some,
    write_bits,
)
from reprosum.cpu.runtime.jit import kernel
from reprosum.cpu.runtime.primitives import Floats, Words, as_floats, is_given, rarely, skip
from reprosum.cpu.runtime.room import Room, release, scratch
from reprosum.cpu.runtime.vectors import LANES, Vector, broadcast, load, store

_STATE = 3 * LANES


class Axis(NamedTuple):
    taps: int
    stride: int
    padding: int  # before the image; it may be negative
    dilation: int


class _Images(NamedTuple):
    first: Result
    channels: int
    rows: int
    columns: int
    sample_stride: int
    channel_stride: int
    row_stride: int
    stride: int


class _Frame(NamedTuple):
    """A padded image. Column i of row r is at (r * phases + i % phases) * pitch + i // phases."""

    rows: int
    phases: int
    pitch: int
    top: int
    left: int


class _Taps(NamedTuple):
    places: Words  # in the frame, for the first output
    number: int
    row_step: int


@portable
def _image(x: _Images, sample: int, channel: int) -> Result:
    return skip(x.first, sample * x.sample_stride + channel * x.channel_stride)


@portable
def _new_frame(room: Room, frame: _Frame) -> Words:
    size = frame.rows * frame.phases * frame.pitch + LANES
    words = scratch(room, size)
    for i in range(size):
        words[i] = 0
    return words


@portable
def _read_strided(line: Result, first: int, stride: int, count: int) -> Vector:
    if stride == item_size(line):
        return read_some(line, first, count)
    return gather_lanes(line, first * stride, stride, count)


@portable
def _fill(values: Floats, frame: _Frame, x: _Images, image: Result) -> None:
    """Copy an image into the frame. Zeros spill past a run's end, for which each pitch has room."""
    rows, phases, pitch, top, left = frame
    for phase in range(phases):
        start = max(-((phase - left) // phases), 0)
        count = min(-((phase - left - x.columns) // phases), pitch - LANES) - start
        first = skip(image, (start * phases + phase - left) * x.stride)
        for row in range(max(top, 0), min(top + x.rows, rows)):
            line, at = skip(first, (row - top) * x.row_stride), (row * phases + phase) * pitch
            for i in range(0, count, LANES):
                store(values, at + start + i, _read_strided(line, i, phases * x.stride, count - i))


@portable
def _sum_carefully(window: Floats, taps: _Taps, weights: Floats, like: Result) -> tuple[int, bool]:
    high, low, slack = weights[taps.number], 0.0, 0.0
    for tap in range(taps.number):
        high, low, slack = estimate.absorb(
            high, low, slack, window[taps.places[tap]] * weights[tap]
        )
    if not is_finite(high):  # nothing overflows here, so it is right
        return special_bits(special_flags(high), format_of(like)), True
    return estimate.settle_closely(high, low, slack, format_of(like))


@portable
def _add_row(
    window: Floats, taps: _Taps, weights: Floats, count: int, out: tuple[Floats, Floats]
) -> None:
    """Store each naive sum, and the sum of its terms' sizes. The bias follows the weights."""
    for column in range(0, count, LANES):
        total = broadcast(weights[taps.number])
        size = abs(total)
        for tap in range(taps.number):
            x, weight = load(window, taps.places[tap] + column), broadcast(weights[tap])
            total, size = multiply_add(x, weight, total), multiply_add(abs(x), abs(weight), size)
        store(out[0], column, total)
        store(out[1], column, size)


@kernel("result")
def _correlate(
    room: Room,
    x: _Images,
    filters: Result,
    bias: Result,
    out: _Images,
    frame: _Frame,
    taps: _Taps,
    start: int,
    stop: int,
) -> int:
    count, size, left_open = out.rows * out.columns, item_size(filters), 0
    framed, words = _new_frame(room, frame), scratch(room, 3 * (count + LANES) + taps.number + 1)
    values, sums = as_floats(framed), skip(as_floats(words), count + LANES)
    sizes, weights = skip(sums, count + LANES), skip(sums, 2 * (count + LANES))
    rate = slices.slack_per_norm(float(taps.number))
    for number in range(start, stop):
        sample, channel = divmod(number, x.channels)
        _fill(values, frame, x, _image(x, sample, channel))
        for tap in range(taps.number):
            weights[tap] = read(filters, (channel * taps.number + tap) * size)
        weights[taps.number] = read(bias, channel * size) if is_given(bias) else 0.0
        for row in range(out.rows):
            places = skip(sums, row * out.columns), skip(sizes, row * out.columns)
            _add_row(skip(values, row * taps.row_step), taps, weights, out.columns, places)
        doubts = 0
        for i in range(count):
            bits, proved = estimate.settle_sum(sums[i], 0.0, rate * sizes[i], format_of(filters))
            words[i], doubts = bits if proved else estimate.OPEN, doubts + (not proved)
        for i in range(count if doubts else 0):
            if rarely(words[i] == estimate.OPEN):
                window = skip(values, i // out.columns * taps.row_step + i % out.columns)
                words[i], proved = _sum_carefully(window, taps, weights, filters)
                left_open += not proved
        for row in range(out.rows):
            line = skip(_image(out, sample, channel), row * out.row_stride)
            for i in range(out.columns):
                write_bits(line, i * out.stride, words[row * out.columns + i])
    release(room, framed)
    release(room, words)
    return left_open


@portable
def _add_tap(
    state: Floats, window: Floats, step: int, slopes: Floats, rows: int, pitch: int
) -> None:
    high, low, doubt = load(state, 0), load(state, LANES), load(state, 2 * LANES)
    for row in range(rows):
        for i in range(0, pitch, LANES):
            x, y = load(window, row * step + i), load(slopes, row * pitch + i)
            high, low, doubt = drift.absorb_short(high, low, doubt, x, y)
    store(state, 0, high)
    store(state, LANES, low)
    store(state, 2 * LANES, doubt)


@kernel("result")
def _filter_slopes(
    room: Room,
    x: _Images,
    grad: _Images,
    samples: int,
    out: Result,
    frame: _Frame,
    taps: _Taps,
    start: int,
    stop: int,
) -> int:
    """Write the filters' gradients for channels start to stop - 1.

    A zero beyond the end of a row may meet an infinity, which only leaves a sum open.
    """
    pitch, left_open = grad.columns + LANES - 1 & -LANES, 0
    framed, words = _new_frame(room, frame), scratch(room, grad.rows * pitch + _STATE * taps.number)
    values, slopes = as_floats(framed), as_floats(words)
    states = skip(slopes, grad.rows * pitch)
    for channel in range(start, stop):
        for i in range(_STATE * taps.number):
            states[i] = 0.0
        for sample in range(samples):
            _fill(values, frame, x, _image(x, sample, channel))
            for row in range(grad.rows):
                line = skip(_image(grad, sample, channel), row * grad.row_stride)
                for i in range(0, pitch, LANES):
                    store(
                        slopes,
                        row * pitch + i,
                        _read_strided(line, i, grad.stride, grad.columns - i),
                    )
            for tap in range(taps.number):
                state, window = skip(states, _STATE * tap), skip(values, taps.places[tap])
                _add_tap(state, window, taps.row_step, slopes, grad.rows, pitch)
        for tap in range(taps.number):
            state, high, low, slack = skip(states, _STATE * tap), 0.0, 0.0, 0.0
            for i in range(LANES):
                lane = state[i], state[LANES + i], drift.slack_of(state[2 * LANES + i])
                high, low, slack = estimate.merge(high, low, slack, lane)
            bits, proved = estimate.settle_closely(high, low, slack, format_of(out))
            write_bits(out, (channel * taps.number + tap) * item_size(out), bits)
            left_open += not proved
    release(room, framed)
    release(room, words)
    return left_open


def _described(x: Array) -> _Images:
    return _Images(x, *x.shape[1:], *x.strides)


def _layout(outputs: Array, down: Axis, across: Axis) -> tuple[_Frame, _Taps]:
    rows, columns = outputs.shape[2:]
    pitch = columns + (across.taps - 1) * across.dilation // across.stride + LANES
    height = (rows - 1) * down.stride + (down.taps - 1) * down.dilation + 1
    shift, phase = np.divmod(np.arange(across.taps) * across.dilation, across.stride)
    lines = np.arange(down.taps)[:, None] * down.dilation * across.stride + phase
    taps = _Taps(lines * pitch + shift, lines.size, down.stride * across.stride * pitch)
    return _Frame(height, across.stride, pitch, down.padding, across.padding), taps


def correlate(x: Array, filters: Array, bias: Array | None, out: Array, *axes: Axis) -> bool:
    """Filter x into out. The filters and the bias are contiguous, and no array is empty."""
    given = _described(x), filters, bias, _described(out), *_layout(out, *axes)
    images, work = len(x) * x.shape[1], out.size * axes[0].taps * axes[1].taps
    return not teams.run_over(_correlate[encoding_of(x.dtype)], given, images, work)


def filter_slopes(x: Array, grad: Array, out: Array, *axes: Axis) -> bool:
    """Write the filters' gradients to out, which is contiguous. No array is empty."""
    given = _described(x), _described(grad), len(x), out, *_layout(grad, *axes)
    work = grad.size * axes[0].taps * axes[1].taps
    return not teams.run_over(_filter_slopes[encoding_of(x.dtype)], given, x.shape[1], work)
