"""Copies a block of one output's terms, wherever they lie, into a buffer of float64."""

from reprosum._core.machine import portable
from reprosum._core.summation.bins import BLOCK
from reprosum.cpu.common.layout import (
    Factors,
    Source,
    Terms,
    locate,
    offset_of,
    origin_of,
    term_offset,
)
from reprosum.cpu.runtime.elements import is_long_integer, is_signed, item_size, read, read_integer
from reprosum.cpu.runtime.jit import kernel
from reprosum.cpu.runtime.primitives import Floats, is_given, prefetch
from reprosum.cpu.runtime.words import invoke

# A term can take two places in a buffer of BLOCK.
STAGED_TERMS = BLOCK // 2
GATHER_AHEAD = 24


@portable
def _copy(source: Source, offset: int, buffer: Floats, i: int, count: int) -> None:
    if is_long_integer(source):
        value = read_integer(source, offset)
        upper = value >> 32 if is_signed(source) else (value >> 32) & 0xFFFFFFFF
        buffer[i], buffer[count + i] = float(value & 0xFFFFFFFF), float(upper) * 2.0**32
    else:
        buffer[i] = read(source, offset)


@kernel("source", "position")
def stage(terms: Terms, origin: int, start: int, count: int, buffer: Floats) -> int:
    """Copy count <= STAGED_TERMS terms, and return how many floats hold them exactly."""
    source, along, size = terms.source, terms.layout.along, item_size(terms.source)
    if is_given(terms.order):
        for i in range(count):
            ahead = min(start + i + GATHER_AHEAD, terms.layout.positions - 1)
            prefetch(source, origin + term_offset(terms, ahead))
            _copy(source, origin + term_offset(terms, start + i), buffer, i, count)
    else:
        done = 0
        while done < count:
            run, offset = count - done, origin + offset_of(along, start + done)
            if is_given(along.earlier):
                run = min(run, along.size - (start + done) % along.size)
            if along.stride == size:
                for i in range(run):
                    _copy(source, offset + i * size, buffer, done + i, count)
            else:
                for i in range(run):
                    prefetch(source, offset + (i + GATHER_AHEAD) * along.stride)
                    _copy(source, offset + i * along.stride, buffer, done + i, count)
            done += run
    return 2 * count if is_long_integer(source) else count


@portable
def stage_factors(
    terms: Terms, factors: Factors, output: int, start: int, count: int, buffer: Floats
) -> int:
    """Do as stage() for the factors of an output's terms."""
    outer, _, column = locate(factors.layout, output)
    as_terms = factors.source, factors.layout, terms.offsets, terms.order
    origin = origin_of(factors.layout, outer, column)
    return int(invoke(factors.stage, (as_terms, origin, start, count, buffer)))
