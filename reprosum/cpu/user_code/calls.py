"""The one kernel through which a user's compiled code calls our functions, without the GIL.

It enters the job's strategy for ordinary floats. Whatever that cannot finish, Python does.
"""

import ctypes
import enum
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from reprosum._core.machine import portable
from reprosum._core.summation.moments import Moment
from reprosum._jobs.dtypes import Array
from reprosum.cpu.matmul import ladder
from reprosum.cpu.runtime import entry
from reprosum.cpu.runtime.elements import encoded_at
from reprosum.cpu.runtime.jit import find, kernel
from reprosum.cpu.runtime.primitives import (
    IEEE_MODE,
    Words,
    address_of,
    copy_bytes,
    no_floats,
    pointer_like,
    skip,
    stack_words,
    swap_float_mode,
    words_at,
)
from reprosum.cpu.runtime.room import ASK, Room, borrow_room, return_room, scratch
from reprosum.cpu.runtime.shared import Setting, callback
from reprosum.cpu.runtime.views import CODES, View, count_of, is_float, size_of
from reprosum.cpu.runtime.words import FAILED, Following, attempt, fail, invoke, pack, unpack
from reprosum.cpu.scatter import dense
from reprosum.cpu.scatter.strategy import SPARSE_FROM, SPARSE_RATIO
from reprosum.cpu.statistics import moments, prefixes
from reprosum.cpu.statistics.strategy import MAX_OUTPUTS
from reprosum.cpu.sums import strategy as sums


class Job(enum.IntEnum):
    """Each is named as its public function."""

    sum, mean, var, std, norm, cumsum, dot, matmul, bincount, add_at = range(10)


_SUM, _MEAN, _VAR, _STD, _NORM, _CUMSUM, _DOT, _MATMUL, _BINCOUNT, _ADD_AT = map(int, Job)
NO_AXIS = -(1 << 63)
_VIEW_WORDS = len(View._fields)
_DECLINED, _BOOL = 1, CODES[np.dtype(bool)]

# The address of `enter`, once prepare() has run.
ENTRY = Setting("entry of users' calls")


class Call(NamedTuple):
    """The Views of the result and of the operands follow it."""

    job: int
    axis: int
    number: float  # ddof, or minlength
    operands: int


InPython = Callable[[Call, list[Array]], None]
_in_python: list[InPython] = []
_DTYPES = {CODES[x]: x for x in map(np.dtype, "?bhiqBHIQefd")}
_DTYPES |= {-x.itemsize: x for x in map(np.dtype, "FD")}


def code_of(dtype: np.dtype[np.generic]) -> int:
    """Return the code of a View. A complex one is only for Python."""
    return -dtype.itemsize if dtype.kind == "c" else CODES[dtype]


def _words(address: int, count: int) -> list[int]:
    return list((ctypes.c_int64 * count).from_address(address))


class _Memory:
    """Shows a View to NumPy."""

    def __init__(self, data: int, code: int, ndim: int, shape: int, strides: int) -> None:
        self.__array_interface__ = {
            "version": 3,
            "data": (data or ctypes.addressof(ENTRY), False),  # an empty array may have none
            "typestr": _DTYPES[code].str,
            "shape": tuple(_words(shape, ndim)),
            "strides": tuple(_words(strides, ndim)),
        }


@callback
def _finish_in_python(job: int, axis: int, number: int, operands: int, views: int) -> int:
    places = range(views, views + 8 * _VIEW_WORDS * (operands + 1), 8 * _VIEW_WORDS)
    arrays = [np.asarray(_Memory(*_words(at, _VIEW_WORDS))) for at in places]
    _in_python[-1](Call(job, axis, np.int64(number).view(float).item(), operands), arrays)
    return 0


@portable
def _holds_floats(x: View) -> bool:
    return (x.code > 0) & is_float(x.code) & (count_of(x) > 0)


@portable
def _is_contiguous(x: View) -> bool:
    stride, is_so = size_of(x.code), True
    for axis in range(x.ndim - 1, -1, -1):
        is_so &= (x.shape[axis] == 1) | (x.strides[axis] == stride)
        stride *= x.shape[axis]
    return is_so


@portable
def _reduce(room: Room, call: Call, out: View, x: View) -> int:
    summed = (1 << x.ndim) - 1 if call.axis == NO_AXIS else 1 << call.axis % x.ndim
    job, terms, ddof = call.job, count_of(x) // count_of(out), int(call.number)
    if job <= _MEAN:
        options, divisor = sums.Options(1.0, 0.0, 0, no_floats(), 1, 1, 0), float(terms)
        invoke(
            find(sums.reduce, 0, 0), (room, x, 0, summed, out, divisor if job else -1.0, options)
        )
        return 0
    if not 0 <= ddof < terms or ddof != call.number or count_of(out) > MAX_OUTPUTS:
        return _DECLINED
    moment = Moment(1, 0, terms, terms - ddof, 0, int(job == _STD))
    moment = Moment(1, 0, 0, 1, 0, 0) if job == _NORM else moment
    return invoke(find(moments.compute, 0, 0), (room, x, summed, out, moment))


@portable
def _scan(room: Room, call: Call, out: View, x: View, words: Words) -> int:
    if x.ndim > 1 and not _is_contiguous(x):
        return _DECLINED
    outers, rows, step = 1, count_of(x), x.strides[0] if x.ndim == 1 else size_of(x.code)
    if call.axis != NO_AXIS:
        rows = x.shape[call.axis % x.ndim]
        for axis in range(call.axis % x.ndim):
            outers *= x.shape[axis]
    columns = count_of(x) // (outers * rows)
    pack(words, (outers, rows, columns, rows * columns * step, columns * step, step))
    terms = View(x.data, x.code, 3, words, skip(words, 3))
    return invoke(find(prefixes.scan, 0, 0), (room, terms, out))


@portable
def _multiply(room: Room, out: View, a: View, b: View) -> int:
    if a.shape[a.ndim - 1] != b.shape[max(b.ndim - 2, 0)]:
        return _DECLINED
    no_bias, step = (0, 0, 0, 0, 0), ladder.Step(ladder.CHOSEN, False, True, 0)
    return invoke(find(ladder.multiply, 0, 0), (room, a, b, no_bias, out, 0, step))


@portable
def _scatter(room: Room, out: View, base: int, terms: View, index: View) -> int:
    """Fill out with the sums of the rows, and of the array at `base` if that is not 0."""
    is_fit = (index.ndim == 1) & (terms.ndim == out.ndim > 0) & (
        index.code != _BOOL
    ) and index.shape[0] == terms.shape[0]
    for axis in range(1, out.ndim if is_fit else 0):
        is_fit &= terms.shape[axis] == out.shape[axis]
    if not is_fit or (count_of(out) > SPARSE_FROM and out.shape[0] > SPARSE_RATIO * terms.shape[0]):
        return _DECLINED
    given = room, out, base, terms, index, 0, 0, dense.BY_ROWS, dense.Options(1.0, 0.0, 0, 0, False)
    return invoke(find(dense.scatter, 0, 0), given)


@portable
def _add_at(room: Room, target: View, index: View, terms: View) -> int:
    """The target is written only once the whole result is known."""
    if terms.code != target.code or not _is_contiguous(target):
        return _DECLINED
    length = count_of(target) * size_of(target.code)
    if count_of(target) > SPARSE_FROM + SPARSE_RATIO * count_of(terms):
        return _DECLINED
    sums = pointer_like(scratch(room, length // 8 + 1), target.data)
    out = View(sums, target.code, target.ndim, target.shape, target.strides)
    if _scatter(room, out, address_of(target.data), terms, index):
        return _DECLINED
    copy_bytes(target.data, sums, length)
    return 0


@kernel()
def _try_compiled(room: Room, call: Call, views: Words, out: View) -> int:
    """Return 0 if the job is done."""
    job, x = call.job, unpack(skip(views, _VIEW_WORDS), out)
    y = unpack(skip(views, _VIEW_WORDS * min(call.operands, 2)), out)
    if not (_holds_floats(out) and _holds_floats(y if job >= _BINCOUNT else x)):
        return _DECLINED
    if job <= _CUMSUM and not (call.axis == NO_AXIS or -x.ndim <= call.axis < x.ndim):
        return _DECLINED
    if job <= _NORM:
        return _reduce(room, call, out, x)
    if job == _CUMSUM:
        return _scan(room, call, out, x, stack_words(6))
    if job <= _MATMUL:
        return _multiply(room, out, x, y) if _holds_floats(y) else _DECLINED
    if call.operands != 2 or call.number < 0 or call.axis != NO_AXIS:
        return _DECLINED
    return _scatter(room, out, 0, y, x) if job == _BINCOUNT else _add_at(room, out, x, y)


@kernel()
def _run(call: Call, views: Following) -> int:
    room, error, mode = borrow_room(), stack_words(1), swap_float_mode(IEEE_MODE)
    out = unpack(views, View(encoded_at(0), 0, 0, words_at(0), words_at(0)))
    verdict = attempt(find(_try_compiled, 0, 0), (room, call, views, out), error)
    swap_float_mode(mode)
    return_room(room)
    if verdict == FAILED:
        fail(error[0])
    return verdict and invoke(ASK.value, (_finish_in_python.value, 5, call, views))


@kernel()
def enter(words: Following) -> int:
    """The words are a Call and its Views. Return 1 if Python's exception is now set, or else 0."""
    error = stack_words(1)
    if attempt(find(_run, 0, 0), words, error) != FAILED:
        return 0
    entry.set_exception(error[0])
    return 1


def prepare(in_python: InPython) -> None:
    """in_python(call, arrays) must write the first array, or raise."""
    _in_python.append(in_python)
    _run.publish(0, 0)
    _try_compiled.publish(0, 0)
    ENTRY.value = enter[()].address
