"""The product of each row's sorted factors, and for each factor that of the others.

Scaling a factor by a power of two changes no rounding. So each is scaled to keep every run's
product far from overflow, and the powers are put back at the end.
"""

from collections.abc import Callable

import numpy as np

from reprosum._core.formats import FRACTION, exponent_field, is_finite, power_of_two
from reprosum._core.machine import bits_float, float_bits, portable
from reprosum._jobs.dtypes import Array, encoding_of
from reprosum.cpu.common.layout import Result, Source
from reprosum.cpu.layers.scans import multiply_running
from reprosum.cpu.runtime import pool, teams
from reprosum.cpu.runtime.elements import item_size, read, write_rounded
from reprosum.cpu.runtime.jit import Kernel, kernel
from reprosum.cpu.runtime.primitives import Floats, Words, as_floats, rarely, skip
from reprosum.cpu.runtime.room import Room, scratch

_LIFT = 256
_SMALL, _LARGE = power_of_two(-_LIFT), power_of_two(_LIFT)
# Sorting a factor costs as much as adding this many terms.
_COST = 8


@portable
def _is_ordinary(size: float) -> bool:
    return (size > 0) & is_finite(size)


@portable
def _split(size: float) -> tuple[float, int]:
    """Do as frexp. The exponent of zero, an infinity or NaN is 0."""
    lifted = size * _LARGE if size < _SMALL else size
    exponent = exponent_field(lifted) - 1022 - (_LIFT if size < _SMALL else 0)
    fraction = bits_float(float_bits(lifted) & FRACTION | 1022 << 52)
    return fraction if _is_ordinary(size) else size, exponent if _is_ordinary(size) else 0


@portable
def _joined(size: float, exponent: int) -> float:
    """Return size * 2**exponent. Only the last step can round, unless the result is zero."""
    fraction, own = _split(size)
    exponent = min(max(exponent + own, -1100), 1100)
    return fraction * power_of_two(exponent >> 1) * power_of_two(exponent - (exponent >> 1))


@portable
def _scale(x: Source, length: int, sizes: Floats, exponents: Words) -> int:
    """Split the factors into sizes and exponents.

    Keep the product of the first so many sizes from _SMALL to 1. Return the exponents' sum.
    """
    running, total = 1.0, 0
    for i in range(length):
        sizes[i], exponents[i] = _split(abs(read(x, i * item_size(x))))
        total += exponents[i]
    for i in range(length):
        running *= sizes[i] if _is_ordinary(sizes[i]) else 1.0
        if rarely(running < _SMALL):
            running, sizes[i] = running * _LARGE, sizes[i] * _LARGE
            exponents[i], total = exponents[i] - _LIFT, total - _LIFT
    return total


@portable
def _signs(x: Source, length: int) -> int:
    """Return a word whose sign is the product's. A sort may lose those of zeros."""
    signs = 0
    for i in range(length):
        signs ^= float_bits(read(x, i * item_size(x)))
    return signs


@kernel("source", "result")
def _products(room: Room, x: Source, ordered: Source, out: Result, rows: int, length: int) -> int:
    sizes, exponents = as_floats(scratch(room, length + 1)), scratch(room, length)
    for row in range(rows):
        first, left = row * length * item_size(x), length
        exponent = _scale(skip(ordered, first), length, sizes, exponents)
        while left > 1:
            sizes[left], left = 1.0, left + 1 >> 1
            for i in range(left):
                sizes[i] = sizes[2 * i] * sizes[2 * i + 1]
        size = _joined(sizes[0], exponent)
        is_negative = _signs(skip(x, first), length) < 0
        write_rounded(out, row * item_size(out), -size if is_negative else size)
    return 0


@portable
def _find_places(x: Source, ordered: Source, length: int, places: Words, words: Words) -> None:
    """Find the first of each factor's size. All search in step, so that none waits for a load."""
    wanted, keys, left = words, skip(words, length), length
    for i in range(length):
        wanted[i] = float_bits(abs(read(x, i * item_size(x))))
        keys[i], places[i] = float_bits(abs(read(ordered, i * item_size(x)))), 0
    while left > 1:
        half = left >> 1
        for i in range(length):
            places[i] += half & (keys[places[i] + half - 1] - wanted[i]) >> 63
        left -= half


@kernel("source", "result")
def _others(room: Room, x: Source, ordered: Source, out: Result, rows: int, length: int) -> int:
    words, exponents = scratch(room, 2 * length + 1), scratch(room, length)
    places, before, after = scratch(room, length), as_floats(words), as_floats(words)
    after = skip(after, length + 1)
    for row in range(rows):
        own, in_order = (
            skip(x, row * length * item_size(x)),
            skip(ordered, row * length * item_size(x)),
        )
        _find_places(own, in_order, length, places, words)
        total, signs = _scale(in_order, length, skip(before, 1), exponents), _signs(own, length)
        before[0] = after[0] = 1.0
        for i in range(1, length):
            after[i] = before[length + 1 - i]
        multiply_running(before, length)
        multiply_running(after, length)
        for i in range(length):
            before[i] = _joined(before[i] * after[length - 1 - i], total - exponents[i])
        for i in range(length):
            size, sign = before[places[i]], signs ^ float_bits(read(own, i * item_size(x)))
            write_rounded(out, (row * length + i) * item_size(out), -size if sign < 0 else size)
    return 0


def _run(which: Kernel, key: Callable[[Array], Array], x: Array, out: Array) -> None:
    compiled = which[encoding_of(x.dtype), encoding_of(out.dtype)]

    def work(rows: slice) -> int:
        ordered = key(x[rows])
        ordered.sort()
        return compiled.run((x[rows], ordered, out[rows], *ordered.shape))

    pool.run_all(work, [slice(*part) for part in teams.python_task_ranges(len(x), _COST * x.size)])


def multiply(x: Array, out: Array) -> None:
    """Write the product of each row.

    x is a contiguous matrix of float32 or float64, and not empty. out has an element a row.
    """
    _run(_products, np.copy, x, out)


def multiply_others(x: Array, out: Array) -> None:
    """Write, for each factor, the product of the others in its row.

    x is as for multiply, and out is contiguous and has its shape.
    """
    _run(_others, np.abs, x, out)
