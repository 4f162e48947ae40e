"""Stockham's fast Fourier transform in float64, and Bluestein's for large prime factors.

Several lines are interleaved, and each meets the same IEEE operations whatever its company.
"""

from typing import NamedTuple

import numpy as np

from reprosum._core.machine import fma, portable
from reprosum._jobs.dtypes import Array, encoding_of
from reprosum.cpu.common.layout import Result, Source
from reprosum.cpu.runtime import pool, teams
from reprosum.cpu.runtime.elements import item_size, read, write_rounded
from reprosum.cpu.runtime.jit import find, kernel
from reprosum.cpu.runtime.primitives import Floats, Words, as_floats, skip, stack_words
from reprosum.cpu.runtime.vectors import LANES, broadcast, load, store
from reprosum.cpu.runtime.words import invoke

MAX_RADIX = 64
# Lines are interleaved as long as they hold no more points than this together.
_MOST_POINTS = 1 << 15
_IMAGINARY = MAX_RADIX * LANES
_ROOM = 2 * _IMAGINARY


class _Plan(NamedTuple):
    length: int
    turns: Floats  # the cosine of each 2 pi k / length, and then its sine
    radices: Words
    passes: int
    plane: int  # from a real part in scratch to its imaginary one


class Chirp(NamedTuple):
    """Bluestein's tables. Each array has its real parts, and then its imaginary ones."""

    points: int
    factors: Floats
    spectrum: Floats  # of the kernel that a line is convolved with


class _Shape(NamedTuple):
    lines: int
    points: int
    parts: int


@portable
def _butterfly(x: Floats, apart: int, out: Floats, pairs: Floats, radix: int, plan: _Plan) -> None:
    """Transform `radix` points. Points j and radix - j meet the same cosine, and opposite sines."""
    half, plane, zero = (radix - 1) // 2, plan.plane, broadcast(0.0)
    for j in range(1, half + 1):
        for part in range(2):
            a, b = load(x, part * plane + j * apart), load(x, part * plane + (radix - j) * apart)
            store(pairs, part * _IMAGINARY + j * LANES, a + b)
            store(pairs, part * _IMAGINARY + (radix - j) * LANES, a - b)
    for k in range(radix // 2 + 1):
        real, imag, real_odd, imag_odd = load(x, 0), load(x, plane), zero, zero
        if radix % 2 == 0:
            a, b = load(x, radix // 2 * apart), load(x, plane + radix // 2 * apart)
            real, imag = (real - a, imag - b) if k % 2 else (real + a, imag + b)
        is_paired = 0 < k <= half
        for j in range(1, half + 1):
            angle = j * k % radix * (plan.length // radix)
            cosine, sine = broadcast(plan.turns[angle]), broadcast(plan.turns[plan.length + angle])
            real = fma(cosine, load(pairs, j * LANES), real)
            imag = fma(cosine, load(pairs, _IMAGINARY + j * LANES), imag)
            if is_paired:
                real_odd = fma(sine, load(pairs, _IMAGINARY + (radix - j) * LANES), real_odd)
                imag_odd = fma(sine, load(pairs, (radix - j) * LANES), imag_odd)
        store(out, k * LANES, real + real_odd)
        store(out, _IMAGINARY + k * LANES, imag - imag_odd)
        if is_paired:
            store(out, (radix - k) * LANES, real - real_odd)
            store(out, _IMAGINARY + (radix - k) * LANES, imag + imag_odd)


@portable
def _pass(x: Floats, y: Floats, radix: int, done: int, run: int, plan: _Plan) -> None:
    """Do one radix's step. A short run spills past its end, onto what is written later."""
    groups = plan.length // (done * radix)
    out, pairs = as_floats(stack_words(_ROOM)), as_floats(stack_words(_ROOM))
    for group in range(groups):
        for start in range(0, run, LANES):
            at = min(start, max(run - LANES, 0))
            _butterfly(skip(x, group * run + at), groups * run, out, pairs, radix, plan)
            for k in range(radix):
                real, imag = load(out, k * LANES), load(out, _IMAGINARY + k * LANES)
                if k:
                    turn = skip(plan.turns, group * k * done)
                    cosine, sine = broadcast(turn[0]), broadcast(turn[plan.length])
                    real, imag = fma(cosine, real, sine * imag), fma(cosine, imag, -(sine * real))
                store(y, (group * radix + k) * run + at, real)
                store(y, plan.plane + (group * radix + k) * run + at, imag)


@kernel()
def transform_interleaved(room: Floats, width: int, plan: _Plan) -> int:
    """Transform `width` lines.

    Return where in the room the result lies. The usual radices are unrolled.
    """
    done, x, y = 1, room, skip(room, 2 * plan.plane)
    for number in range(plan.passes):
        radix = plan.radices[number]
        if radix == 4:
            _pass(x, y, 4, done, done * width, plan)
        elif radix == 3:
            _pass(x, y, 3, done, done * width, plan)
        elif radix == 5:
            _pass(x, y, 5, done, done * width, plan)
        else:
            _pass(x, y, radix, done, done * width, plan)
        done, x, y = done * radix, y, x
    return plan.passes % 2 * 2 * plan.plane


@portable
def _multiply(
    x: Floats, y: Floats, count: int, width: int, plane: int, out: tuple[Floats, Floats]
) -> None:
    """Multiply that many points of each line by y's. out is where the two parts go."""
    for point in range(count):
        c, d = y[point], y[count + point]
        for i in range(point * width, (point + 1) * width):
            a, b = x[i], x[plane + i]
            out[0][i], out[1][i] = a * c - b * d, a * d + b * c


@kernel()
def convolve_interleaved(room: Floats, width: int, plan: _Plan, chirp: Chirp) -> int:
    """Do as transform_interleaved for lines of chirp.points, by two of the plan's length."""
    plane, points, transform = plan.plane, chirp.points, find(transform_interleaved, 0, 0)
    real, imag = room, skip(room, plane)
    _multiply(room, chirp.factors, points, width, plane, (real, imag))
    for i in range(points * width, plan.length * width):
        real[i] = imag[i] = 0.0
    found = skip(room, invoke(transform, (room, width, plan)))
    _multiply(found, chirp.spectrum, plan.length, width, plane, (imag, real))
    found = skip(room, invoke(transform, (room, width, plan)))
    for i in range(points * width):
        real[i], imag[i] = found[plane + i] / plan.length, found[i] / plan.length
    _multiply(room, chirp.factors, points, width, plane, (real, imag))
    return 0


class _Steps(NamedTuple):
    transform: int  # the address of either kernel above
    chirp: Chirp
    width: int
    is_inverse: bool
    divisor: float


@kernel("source", "result")
def transform_lines(
    x: Source, given: _Shape, out: Result, kept: _Shape, steps: _Steps, plan: _Plan, room: Floats
) -> int:
    """Transform x's lines into out. Exchanging the parts, before and after, gives the inverse."""
    for first in range(0, given.lines, steps.width):
        width = min(steps.width, given.lines - first)
        for part in range(2):
            plane = skip(room, (part ^ steps.is_inverse) * plan.plane)
            for i in range(0 if part < given.parts else width * plan.length):
                plane[i] = 0.0
            for line in range(width if part < given.parts else 0):
                start = (first + line) * given.points * given.parts + part
                for i in range(given.points):
                    plane[i * width + line] = read(x, (start + i * given.parts) * item_size(x))
        found = skip(room, invoke(steps.transform, (room, width, plan, steps.chirp)))
        for part in range(kept.parts):
            plane = skip(found, (part ^ steps.is_inverse) * plan.plane)
            for i in range(0 if steps.divisor == 1 else width * kept.points):
                plane[i] /= steps.divisor
            for line in range(width):
                start = (first + line) * kept.points * kept.parts + part
                for i in range(kept.points):
                    at = (start + i * kept.parts) * item_size(out)
                    write_rounded(out, at, plane[i * width + line])
    return 0


def radices_of(length: int) -> list[int] | None:
    """Return fours, and then the other factors in rising order, unless one is too large."""
    found = []
    for radix in 4, *range(2, MAX_RADIX):
        while length % radix == 0:
            found.append(radix)
            length //= radix
    return found if length == 1 else None


def transform(
    x: Array, out: Array, turns: Array, is_inverse: bool, divisor: float, chirp: Chirp | None
) -> None:
    """Write the transform of x's lines to out.

    Both are (line, point, part) and contiguous. out may keep only the first points or part. A chirp
    gives the direction itself, and the turns are then those of its spectrum's length.
    """
    lines, length = len(x), len(turns) // 2
    radices = np.array(radices_of(length), np.int64)
    width = max(min(LANES, _MOST_POINTS // length), 1)
    plan = _Plan(length, turns, radices, len(radices), length * width + LANES)
    address = (convolve_interleaved if chirp else transform_interleaved)[()].address
    steps = _Steps(address, chirp or Chirp(0, None, None), width, is_inverse and not chirp, divisor)
    ranges = teams.task_ranges(lines, x.size * len(radices), pool.THREADS.value)
    shares = [(x[a:b], out[a:b]) for a, b in ranges]
    arguments = [
        (a, _Shape(*a.shape), b, _Shape(*b.shape), steps, plan, np.zeros(4 * plan.plane))
        for a, b in shares
    ]
    teams.launch(transform_lines[encoding_of(x.dtype), encoding_of(out.dtype)], arguments)
