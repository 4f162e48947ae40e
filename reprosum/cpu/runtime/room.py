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
    swap_if,
    words_at,
)
from reprosum.cpu.runtime.shared import Setting, Shared, callback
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

# The rooms that users' compiled code may borrow, and the word of a dict that holds its length.
_MOST_LOANS, _DICT_LENGTH = 1024, object.__basicsize__ // 8
_LOANS: Any = Shared()
_LOANS.share("rooms on loan", (ctypes.c_int64 * _MOST_LOANS)())

_arenas: list[Array] = []
_dicts: list[dict[int, Array]] = []


def aligned(shape: tuple[int, ...], dtype: DTypeLike = np.int64) -> Array:
    """Return uninitialised memory that starts on a cache line."""
    memory: Array = np.empty(math.prod(shape) * np.dtype(dtype).itemsize + CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % CACHE_LINE)


def _new_arena() -> Array:
    _arenas.append(memory := aligned((HEADER + _ARENA_WORDS,)))
    memory[:HEADER] = 0
    return memory


@callback
def new_room() -> int:
    return _new_arena().ctypes.data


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


@callback
def _new_loan() -> int:
    """Return a room that keeps its dict for good."""
    memory, held = _new_arena(), dict[int, Array]()
    memory[HELD] = id(held)
    _dicts.append(held)
    return memory.ctypes.data


@callback
def _empty(held: int) -> int:
    _held(held).clear()
    return 0


@portable
def borrow_room() -> Room:
    """Return a room for a caller that does not hold the GIL. It must give that to return_room."""
    for at in range(_MOST_LOANS):
        room = _LOANS[at]
        if room and swap_if(skip(_LOANS, at), room, 0) == room:
            return words_at(room)
    return words_at(invoke(ASK.value, (_new_loan.value, 0)))


@portable
def return_room(room: Room) -> None:
    if words_at(room[HELD])[_DICT_LENGTH]:
        invoke(ASK.value, (_empty.value, 1, room[HELD]))
    room[USED] = 0
    for at in range(_MOST_LOANS):
        if _LOANS[at] == 0 and swap_if(skip(_LOANS, at), 0, address_of(room)) == 0:
            return
