"""Scratch memory. A strategy takes it from a room, which lasts until its call returns.

A room is an arena that is kept between calls, and a dict that holds NumPy arrays for what does not
fit there. Several threads may take from one room.
"""

import ctypes
import math
from typing import Annotated, Any

import numpy as np
from numba import types
from numpy.typing import DTypeLike

from reprosum._core.machine import portable
from reprosum._jobs.dtypes import Array
from reprosum.cpu.runtime.primitives import (
    Pointer,
    Words,
    address_of,
    fetch_add,
    in_range,
    skip,
    words_at,
)
from reprosum.cpu.runtime.shared import Setting, callback
from reprosum.cpu.runtime.words import invoke

# Python's callers leave out a parameter of this kind.
Room = Annotated[Any, Pointer(types.int64), "room"]
# Its words. The arena follows them, and a room that is not in use leads to the next such.
USED, HELD, NEXT, HEADER = 0, 1, 2, 8

CACHE_LINE = 64
# Pages that no call touches cost nothing.
_ARENA_WORDS = 2 << 20
USABLE_WORDS = Setting("usable words of an arena", _ARENA_WORDS)
# The address of the kernel that asks a callback. Its arguments are that, a count, and integers.
ASK = Setting("ask")

_arenas: list[Array] = []


def aligned(shape: tuple[int, ...], dtype: DTypeLike = np.int64) -> Array:
    """Return uninitialised memory that starts on a cache line."""
    memory: Array = np.empty(math.prod(shape) * np.dtype(dtype).itemsize + CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % CACHE_LINE)


@callback
def new_room() -> int:
    _arenas.append(memory := aligned((HEADER + _ARENA_WORDS,)))
    memory[:HEADER] = 0
    return memory.ctypes.data


def _held(address: int) -> dict[int, Array]:
    held: dict[int, Array] = ctypes.cast(address, ctypes.py_object).value
    return held


@callback
def _take(held: int, words: int) -> int:
    memory = aligned((words,))
    _held(held)[memory.ctypes.data] = memory
    return memory.ctypes.data


@callback
def _drop(held: int, address: int) -> int:
    del _held(held)[address]
    return 0


@portable
def whole_lines(words: int) -> int:
    return (words + 7) & -8


@portable
def scratch(room: Room, words: int) -> Words:
    """Return that many uninitialised words, which start on a cache line."""
    size = whole_lines(words)
    if room[USED] + size < USABLE_WORDS.value:
        start = fetch_add(room, size)
        if start + size < USABLE_WORDS.value:
            return skip(room, HEADER + start)
    return words_at(invoke(ASK.value, (_take.value, 2, room[HELD], max(words, 1))))


@portable
def release(room: Room, memory: Words) -> None:
    """Give back early what scratch() had to allocate."""
    if not in_range(address_of(memory) - address_of(room), 8 * (HEADER + _ARENA_WORDS)):
        invoke(ASK.value, (_drop.value, 2, room[HELD], memory))
