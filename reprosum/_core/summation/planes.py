"""Sums that any thread of either device adds to with integer atomics, in any order.

The words are a header and then planes, each with an int64 for every cell. A term adds one digit of
32 bits to each of two or three adjacent planes. Planes 0 and 1 count the infinities of each sign,
and a NaN is one of each.
"""

from typing import Any, NamedTuple

from llvmlite import ir
from numba import types

from reprosum._core.formats import (
    MINUS_INFINITY,
    PLUS_INFINITY,
    decompose,
    is_finite,
    special_flags,
)
from reprosum._core.machine import define, fma, portable, product

WIDTH = 32
FIRST_FINITE = 2
MAX_AXES = 16
# The header's words. Threads that find a fault race to write them, and any winner will do.
HAS_OVERFLOWED, BAD_AXIS, BAD_INDICES = 0, 1, 2
HEADER_WORDS = 32

_DIGIT = (1 << WIDTH) - 1
_WORD = ir.IntType(64)


class Span(NamedTuple):
    """The exponent of the first finite plane, and the number of planes."""

    lowest: int
    planes: int


def _span(least_bit: int, limit: int) -> Span:
    """Cover products, whose least bit may be the first of a float64's 53."""
    lowest = (2 * least_bit - 52) // WIDTH * WIDTH
    return Span(lowest, FIRST_FINITE + (2 * limit - 53 - lowest) // WIDTH + 3)


SINGLE, DOUBLE = _span(-149, 128), _span(-1074, 1024)


class Planes(NamedTuple):
    header: int  # its address
    first: int  # that of plane 0
    cells: int
    lowest: int


def _add_word(address: int, amount: int) -> int:
    """Add atomically, and return what the word was."""
    raise TypeError("only a kernel can add atomically")


def _store_word(address: int, value: int) -> int:
    raise TypeError("only a kernel can store by address")


def _pointer(builder: ir.IRBuilder, address: Any) -> Any:
    """Space 1 is a GPU's global memory. A CPU has no other."""
    return builder.inttoptr(address, _WORD.as_pointer(1))


def _emit_store(builder: ir.IRBuilder, address: Any, value: Any) -> Any:
    builder.store(value, _pointer(builder, address), align=8)
    return value


_OF_TWO_WORDS = types.int64(types.int64, types.int64)
define(
    _add_word, _OF_TWO_WORDS, lambda b, at, x: b.atomic_rmw("add", _pointer(b, at), x, "monotonic")
)
define(_store_word, _OF_TWO_WORDS, _emit_store)


@portable
def note_bad_index(header: int, axis: int, index: int) -> None:
    _store_word(header + 8 * (BAD_INDICES + axis), index)
    _store_word(header + 8 * BAD_AXIS, axis + 1)


@portable
def _add_digit(address: int, digit: int) -> int:
    """Return a number that is negative if the word was beyond 2**62 either way.

    A word cannot wrap without passing that, which takes at least 2**30 digits.
    """
    held = _add_word(address, digit)
    return held ^ held << 1


@portable
def _deposit(target: Planes, cell: int, significand: int, position: int, is_short: bool) -> int:
    """Add significand * 2**position, counted from plane 0. Return the first plane that changed.

    A short significand has at most 32 bits.
    """
    plane, shift, pitch = position >> 5, position & 31, 8 * target.cells
    address, rest = target.first + plane * pitch + 8 * cell, significand >> (WIDTH - shift)
    danger = _add_digit(address, (significand << shift) & _DIGIT)
    danger |= _add_digit(address + pitch, rest if is_short else rest & _DIGIT)
    if not is_short:
        danger |= _add_digit(address + 2 * pitch, rest >> WIDTH)
    if danger < 0:
        _store_word(target.header + 8 * HAS_OVERFLOWED, 1)
    return plane


@portable
def _position(target: Planes, exponent: int) -> int:
    return exponent - target.lowest + FIRST_FINITE * WIDTH


@portable
def add(target: Planes, cell: int, x: float, scale: int, is_single: bool) -> int:
    """Add x * 2**scale. Return the first of the three planes that may have changed, or -1.

    is_single says that x is a float32's value, for which two planes are enough.
    """
    (significand, exponent), flags = decompose(x), special_flags(x)
    if significand == 0:
        return -1
    if is_single:
        significand, exponent = significand >> 29, exponent + 29
    position = _position(target, exponent + scale)
    if not is_finite(x):
        is_plus, is_minus = flags & PLUS_INFINITY != 0, flags & MINUS_INFINITY != 0
        significand, position = int(is_plus) | int(is_minus) << WIDTH, 0
    return _deposit(target, cell, significand, position, is_single)


@portable
def split_product(x: float, y: float) -> tuple[float, float, int]:
    """Return (a, b, scale) with x * y = (a + b) * 2**scale exactly, whatever its size."""
    (m, e), (n, f) = decompose(x), decompose(y)
    rounded = product(float(m), float(n))
    if is_finite(x) and is_finite(y):
        return rounded, fma(float(m), float(n), -rounded), e + f
    return x * y, 0.0, 0
