"""Cells on the CPU, where an atomic costs more than a whole term of most loops.

Each thread claims a copy of its own, in which a cell is a pair of float64. The pair holds a sum of
up to 106 bits exactly, and whatever it would drop goes to the planes that all threads share.
"""

import contextlib
import math
import mmap
import os
import sys
from typing import NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba import types

from reprosum._core.formats import is_finite, power_of_two
from reprosum._core.machine import float_bits, fma, portable, product
from reprosum._core.summation import planes
from reprosum._core.summation.estimate import two_sum
from reprosum._core.summation.planes import Planes, Span
from reprosum._jobs.dtypes import Array
from reprosum.cpu.runtime.jit import kernel
from reprosum.cpu.runtime.primitives import (
    INT64,
    Context,
    Definition,
    NumbaType,
    Words,
    address_of,
    as_floats,
    fetch_add,
    primitive,
    rarely,
    skip,
    swap_if,
    words_at,
)
from reprosum.cpu.runtime.shared import python_function
from reprosum.cpu.runtime.words import attempt, call_c, emit_call

# The words that follow the planes' header. The first two are the addresses of kernels.
_CLAIM, _SPILL = planes.HEADER_WORDS, planes.HEADER_WORDS + 1
_CELLS, _LOWEST, _PLANES_AT, _PITCH, _COPIES, _CLAIMED = range(_SPILL + 1, _SPILL + 7)
_LEAST = _CLAIMED + 1  # the least float64, where no compiler can see it
_UNUSED = _LEAST + 1
# Then come a mark for each plane in use, and a hash table of threads with their copies' addresses.
_MARKS, _OWNERS, _OWNER_BITS = 64, 256, 11
_FIRST_COPY = _OWNERS + (2 << _OWNER_BITS)
_GOLDEN = 0x1E3779B97F4A7C15

# Above this, a product's error is a float64 that is not subnormal.
_LEAST_PRODUCT = power_of_two(-800)
_NO_RESERVE, _HUGE_PAGE = 0x4000, 1 << 21

_this_thread = python_function("PyThread_get_thread_ident")


@kernel()
def _claim(words: Words) -> int:
    """Return the address of this thread's copy, or 0 if none was left or it cannot use one."""
    least = as_floats(words)[_LEAST]
    if float_bits(least + least) == 0 or 1 + least != 1 - least:
        return 0  # a pair is exact only if the thread keeps subnormals, and rounds to nearest
    thread, entries = call_c(_this_thread.value, ()), 1 << _OWNER_BITS
    start = thread * _GOLDEN >> 64 - _OWNER_BITS
    for tried in range(entries):
        entry = skip(words, _OWNERS + 2 * ((start + tried) & entries - 1))
        if entry[0] == thread:
            return entry[1]  # type: ignore[no-any-return]
        if entry[0] == 0 and swap_if(entry, 0, thread) == 0:
            number = fetch_add(skip(words, _CLAIMED), 1)
            copy = skip(words, _FIRST_COPY + number * words[_PITCH])
            entry[1] = address_of(copy) if number < words[_COPIES] else 0
            return entry[1]  # type: ignore[no-any-return]
    return 0


@primitive
def _own_copy(address: NumbaType) -> Definition:
    """Call _claim, so that LLVM may hoist the call: within a kernel its answer is constant."""

    def emit(context: Context, builder: ir.IRBuilder, at: ir.Value) -> ir.Value:
        function = builder.module.globals.get("reprosum_own_copy")
        if function is None:
            kind = ir.FunctionType(INT64, [INT64])
            function = ir.Function(builder.module, kind, "reprosum_own_copy")
            function.linkage, (given,) = "linkonce", function.args
            # llvmlite's own add() does not know the last two.
            promises = "noinline", "nounwind", "readnone", "speculatable", "willreturn"
            set.update(function.attributes, promises)
            inner = ir.IRBuilder(function.append_basic_block())
            claim = inner.load(
                inner.gep(inner.inttoptr(given, INT64.as_pointer()), [INT64(_CLAIM)])
            )
            one_word = inner.insert_value(ir.ArrayType(INT64, 1)(None), given, 0)
            inner.ret(emit_call(context, inner, claim, types.UniTuple(types.int64, 1), one_word)[1])
        return builder.call(function, [at])

    return types.int64, emit


@kernel()
def _spill(words: Words, cell: int, x: float, y: float) -> int:
    """Add x * y to the planes."""
    target = Planes(address_of(words), words[_PLANES_AT], words[_CELLS], words[_LOWEST])
    high, low, scale = planes.split_product(x, y)
    for term in high, low:
        plane = planes.add(target, cell, term, scale, False)
        if plane >= 0 and not words[_MARKS + plane]:
            words[_MARKS + plane] = 1
    return 0


@portable
def _call_spill(address: int, cell: int, x: float, y: float) -> None:
    """Call _spill, which cannot fail. With a way out, the user's loop would count references."""
    attempt(words_at(address)[_SPILL], (address, cell, x, y), skip(words_at(address), _UNUSED))


@portable
def add(address: int, cell: int, x: float) -> None:
    """Add a term to a cell of the words at this address."""
    own, left = _own_copy(address), x
    if not rarely(own == 0):
        pair = skip(as_floats(words_at(own)), 2 * cell)
        high, error = two_sum(pair[0], x)
        low, dropped = two_sum(pair[1], error)
        if not rarely(dropped != 0):
            pair[0], pair[1] = high, low
            return
        if is_finite(dropped):  # or else the term is not finite, or the pair would overflow
            pair[0], pair[1], left = high, low, dropped
    _call_spill(address, cell, left, 1.0)


@portable
def add_product(address: int, cell: int, x: float, y: float) -> None:
    rounded = product(x, y)
    if (abs(rounded) > _LEAST_PRODUCT) & (abs(rounded) < math.inf):
        add(address, cell, rounded)
        add(address, cell, fma(x, y, -rounded))
    else:
        _call_spill(address, cell, x, y)


@kernel()
def _add_from_python(words: Words, cell: int, x: float, y: float) -> int:
    add_product(address_of(words), cell, x, y)
    return 0


def add_from_python(words: Array, cell: int, x: float, y: float) -> None:
    _add_from_python[()].run((words, cell, x, y))


def _untouched_words(count: int, busy: int) -> Array:
    """Return zeros whose pages cost nothing until they are used. The first few will be."""
    if sys.platform != "linux":
        return np.zeros(count, np.int64)
    memory = mmap.mmap(-1, 8 * count, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE)
    if busy:
        with contextlib.suppress(OSError):  # the system has no huge pages
            memory.madvise(mmap.MADV_HUGEPAGE, 0, 8 * busy)
    return np.frombuffer(memory, np.int64)


def new_words(cells: int, span: Span) -> Array:
    """Return the memory of that many empty cells."""
    copies = 2 * max(os.cpu_count() or 1, numba.config.NUMBA_NUM_THREADS) + 2
    pitch = (2 * cells + 31) & -16  # no two threads share a cache line
    planes_from = _FIRST_COPY + copies * pitch
    is_large = 8 * pitch >= _HUGE_PAGE // 2
    words = _untouched_words(planes_from + span.planes * cells, planes_from * is_large)
    words[_CLAIM], words[_SPILL] = _claim[()].address, _spill[()].address
    words[_CELLS], words[_LOWEST], words[_PITCH], words[_COPIES] = cells, span.lowest, pitch, copies
    words[_PLANES_AT], words[_LEAST] = words.ctypes.data + 8 * planes_from, 1
    return words


class Contents(NamedTuple):
    pairs: Array  # (copy, cell, 2)
    planes: dict[int, Array]  # those that may not be zero, by their numbers


def contents_of(words: Array) -> Contents:
    cells, _, _, pitch, copies, claimed = words[_CELLS : _CLAIMED + 1].tolist()
    shape, strides = (min(claimed, copies), cells, 2), (8 * pitch, 16, 8)
    pairs: Array = np.ndarray(shape, np.float64, words, 8 * _FIRST_COPY, strides)
    marked, rest = (
        words[_MARKS:_OWNERS].nonzero()[0].tolist(),
        words[_FIRST_COPY + copies * pitch :],
    )
    used = sorted({first + more for first in marked for more in range(3)})
    return Contents(pairs, {plane: rest[plane * cells :][:cells] for plane in used})


def clear(words: Array) -> None:
    """Empty the cells. Threads keep their copies, unless some thread had to go without."""
    pairs, used = contents_of(words)
    for each in pairs, *used.values(), words[: planes.HEADER_WORDS], words[_MARKS:_OWNERS]:
        each[...] = 0
    if words[_CLAIMED] > words[_COPIES]:
        words[_OWNERS:_FIRST_COPY] = words[_CLAIMED] = 0
