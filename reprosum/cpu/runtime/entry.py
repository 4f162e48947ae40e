"""The one way from Python into a kernel, and the one way back out to Python.

`enter(form, arguments)` turns the arguments into words as the form says, and calls the kernel
without the GIL and with IEEE rounding, whatever the thread's mode.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, get_type_hints

import numpy as np
from llvmlite.ir import IRBuilder, Value
from numba import types

from reprosum._core.machine import float_bits, portable
from reprosum._core.numba_internals import cgutils
from reprosum.cpu.runtime import compiling
from reprosum.cpu.runtime.primitives import (
    IEEE_MODE,
    Context,
    Definition,
    NumbaType,
    Pointer,
    Words,
    as_halves,
    primitive,
    skip,
    stack_words,
    swap_float_mode,
    words_at,
)
from reprosum.cpu.runtime.room import ASK, HELD, NEXT, USED, Room, new_room
from reprosum.cpu.runtime.shared import PyObject, Setting, python_function, python_object
from reprosum.cpu.runtime.views import CODES, View
from reprosum.cpu.runtime.words import FAILED, attempt, call_c, call_c_for_float, fail, pack

# Neither the words of one call, nor the objects that wait to be read, may be more.
MOST_WORDS = 4096

# A form is the kernel's address, how many steps follow, and those. A step below 0 is one of these,
# and any other opens a tuple of that length.
_INTEGER, _BOOL, _FLOAT, _POINTER, _VIEW, _ROOM = range(-6, 0)
_SCALARS = {int: _INTEGER, bool: _BOOL, float: _FLOAT}

# Where things lie in Python's objects, in words. NumPy's ABI fixes an array's fields.
_DATA = object.__basicsize__ // 8
_TYPE, _NDIM, _SHAPE, _STRIDES, _DTYPE = _DATA - 1, _DATA + 1, _DATA + 2, _DATA + 3, _DATA + 5
_ITEMS = tuple.__basicsize__ // 8

NONE, _CODES = python_object("None", None), python_object("codes", CODES)
_INT_TYPE, _FLOAT_TYPE = python_object("int", int), python_object("float", float)
_SPARE_ROOM: Words = Setting("spare room")  # the GIL guards it

_length_of = python_function("PyTuple_Size")
_integer_of = python_function("PyLong_AsUnsignedLongLongMask")
_truth_of, _float_of = python_function("PyObject_IsTrue"), python_function("PyFloat_AsDouble")
_get_item, _call = python_function("PyObject_GetItem"), python_function("PyObject_CallOneArg")
_new_dict, _new_bytes = python_function("PyDict_New"), python_function("PyBytes_FromStringAndSize")
_let_go, _has_error = python_function("Py_DecRef"), python_function("PyErr_Occurred")
_leave, _come_back = python_function("PyEval_SaveThread"), python_function("PyEval_RestoreThread")
_visit, _end_visit = python_function("PyGILState_Ensure"), python_function("PyGILState_Release")
_take_error, _raise = python_function("PyErr_Fetch"), python_function("PyErr_Restore")
_allocate, _free = python_function("PyMem_RawMalloc"), python_function("PyMem_RawFree")
_raise_misuse = python_function("PyErr_BadArgument")


@primitive
def return_if_raised(has_error: NumbaType) -> Definition:
    def emit(context: Context, builder: IRBuilder, error: Value) -> None:
        with cgutils.if_unlikely(builder, cgutils.is_not_null(builder, error)):
            context.call_conv.return_exc(builder)

    return types.none, emit


def steps_of(annotations: list[Any]) -> list[int]:
    """Return the steps that read a tuple of these."""
    steps = [sum(each != Room for each in annotations)]
    for each in annotations:
        if each is not View and inspect.isclass(each) and issubclass(each, tuple):
            steps += steps_of([*get_type_hints(each, include_extras=True).values()])
        else:
            steps.append((_SCALARS | {View: _VIEW, Room: _ROOM}).get(each, _POINTER))
    return steps


@portable
def _integer_in(result: int) -> int:
    """Return the integer in a result of Python's, and release it. It is null after an error."""
    value = call_c(_integer_of.value, (result,)) if result else 0
    call_c(_let_go.value, (result,))
    return value


@portable
def _answer(function: int, words: Words, count: int) -> int:
    given = call_c(_new_bytes.value, (words, 8 * count))
    result = call_c(_call.value, (function, given)) if given else 0
    call_c(_let_go.value, (given,))
    return _integer_in(result)


def _ask(words: Words) -> int:
    """Call back into Python.

    An exception travels as its three parts, since this may not be the caller's thread.
    """
    state, error = call_c(_visit.value, ()), 0
    value = _answer(words[0], skip(words, 2), words[1])
    if call_c(_has_error.value, ()):
        error = call_c(_allocate.value, (24,))
        call_c(_take_error.value, (error, error + 8, error + 16))
    call_c(_end_visit.value, (state,))
    if error:
        fail(error)
    return value


@portable
def set_exception(error: int) -> None:
    """Make what fail() was given this thread's exception, whether or not it holds the GIL."""
    state, parts = call_c(_visit.value, ()), words_at(error)
    call_c(_raise.value, (parts[0], parts[1], parts[2]))
    call_c(_free.value, (error,))
    call_c(_end_visit.value, (state,))


@portable
def _read_view(x: int, words: Words) -> None:
    fields = words_at(x)
    pack(words, (0, 0, 0, 0, 0))
    if fields[_TYPE] == _FLOAT_TYPE.value:
        words[0] = fields[_DATA]
    elif x != NONE.value:
        code = _integer_in(call_c(_get_item.value, (_CODES.value, fields[_DTYPE])))
        ndim = as_halves(skip(fields, _NDIM))[0]
        pack(words, (fields[_DATA], code, ndim, fields[_SHAPE], fields[_STRIDES]))


@portable
def _read_word(x: int, step: int) -> int:
    if step == _FLOAT:
        return float_bits(call_c_for_float(_float_of.value, (x,)))
    if step == _BOOL:
        return call_c(_truth_of.value, (x,)) & 1
    if step == _INTEGER or words_at(x)[_TYPE] == _INT_TYPE.value:
        return call_c(_integer_of.value, (x,))
    return 0 if x == NONE.value else words_at(x)[_DATA]


def _enter(form_array: Words, arguments: Words) -> int:
    form, words, waiting = (
        words_at(form_array[_DATA]),
        stack_words(MOST_WORDS),
        stack_words(MOST_WORDS),
    )
    filled, count, room_at = 0, pack(waiting, (arguments,)), -1
    for at in range(2, 2 + form[1]):
        step, x = form[at], waiting[max(count - 1, 0)]
        count -= step != _ROOM
        if step >= 0:
            if call_c(_length_of.value, (x,)) != step:
                call_c(_raise_misuse.value, ())
                break
            for i in range(step):
                waiting[count + step - 1 - i] = words_at(x)[_ITEMS + i]
            count += step
        elif step == _VIEW:
            _read_view(x, skip(words, filled))
            filled += 5
        elif step == _ROOM:
            room_at, filled = filled, filled + 1
        else:
            words[filled] = _read_word(x, step)
            filled += 1
    if room_at >= 0 and not _SPARE_ROOM.value and not call_c(_has_error.value, ()):
        _SPARE_ROOM[0] = _answer(new_room.value, words, 0)
    return_if_raised(call_c(_has_error.value, ()))
    room = words_at(_SPARE_ROOM.value)
    if room_at >= 0:
        words[room_at], _SPARE_ROOM[0] = _SPARE_ROOM.value, room[NEXT]
        room[USED], room[HELD] = 0, call_c(_new_dict.value, ())

    thread, mode = call_c(_leave.value, ()), swap_float_mode(IEEE_MODE)
    result = attempt(form[0], words, waiting)
    swap_float_mode(mode)
    call_c(_come_back.value, (thread,))

    if room_at >= 0:
        call_c(_let_go.value, (room[HELD],))
        room[NEXT], _SPARE_ROOM[0] = _SPARE_ROOM.value, words[room_at]
    if result == FAILED and waiting[0]:
        set_exception(waiting[0])
    return_if_raised(result == FAILED)
    return result  # type: ignore[no-any-return]


@functools.cache
def _built() -> tuple[Any, ...]:
    asker = compiling.built(_ask, compiling.file_name(_ask, ""), types.int64(Pointer(types.int64)))
    ASK.value = compiling.address_in(asker)
    signature, name = types.int64(PyObject(), PyObject()), compiling.file_name(_enter, "")
    return compiling.built(_enter, name, signature, no_cpython_wrapper=False), asker


def entry_for(address: int, steps: list[int]) -> Callable[[Any], int]:
    """Return what calls a kernel on a tuple of arguments. It checks nothing but their number."""
    (enter,) = _built()[0].overloads.values()
    return functools.partial(enter.entry_point, np.array([address, len(steps), *steps], np.int64))
