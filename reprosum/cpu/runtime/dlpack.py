"""Views another library's array as NumPy's, through DLPack's C interface.

Each of the ways that Python offers takes longer than a small sum.
"""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types
from numpy._core import _multiarray_umath  # type: ignore[attr-defined]

from reprosum.cpu.runtime import compiling
from reprosum.cpu.runtime.entry import NONE, return_if_raised
from reprosum.cpu.runtime.primitives import Words, pointer_like, stack_words, words_at
from reprosum.cpu.runtime.shared import PyObject, Setting, python_function, python_object
from reprosum.cpu.runtime.words import call_c

# Places in DLPack's table of functions, and in its description of an array, in words.
_DESCRIBE = 5
_DATA, _DEVICE, _FORM, _SHAPE, _STRIDES, _OFFSET, _WORDS = range(7)
_CPU, _HALF, _MOST_AXES, _WRITEABLE = 1, (1 << 32) - 1, 64, 0x400

_open = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _function(table: object, name: bytes | None, number: int) -> int:
    return ctypes.c_int64.from_address(_open(table, name) + 8 * number).value


# NumPy's ABI fixes these numbers.
_new_array = Setting("PyArray_NewFromDescr", _function(_multiarray_umath._ARRAY_API, None, 94))
_set_owner = Setting("PyArray_SetBaseObject", _function(_multiarray_umath._ARRAY_API, None, 282))
_ARRAY = python_object("ndarray", np.ndarray)
_hold, _forget_error = python_function("Py_IncRef"), python_function("PyErr_Clear")


def _view(describe: int, x: Words, dtype: Words) -> Words:
    found, strides = stack_words(_WORDS), stack_words(_MOST_AXES)
    has_failed = call_c(describe, (x, found)) & _HALF
    ndim, size = found[_FORM] & _HALF, found[_FORM] >> 43 & 31
    if has_failed or not found[_DATA] or found[_DEVICE] & _HALF != _CPU or ndim > _MOST_AXES:
        call_c(_forget_error.value, ())
        call_c(_hold.value, (NONE.value,))
        return pointer_like(words_at(NONE.value), x)
    for axis in range(ndim):
        strides[axis] = words_at(found[_STRIDES])[axis] * size
    call_c(_hold.value, (dtype,))
    shape, data = found[_SHAPE], found[_DATA] + found[_OFFSET]
    array = call_c(
        _new_array.value, (_ARRAY.value, dtype, ndim, shape, strides, data, _WRITEABLE, 0)
    )
    return_if_raised(array == 0)
    call_c(_hold.value, (x,))
    call_c(_set_owner.value, (array, x))
    return pointer_like(words_at(array), x)


@functools.cache
def viewer(table: object) -> Callable[[Any, Any], Any]:
    """Return view(x, dtype), which gives None unless x has memory on the CPU.

    table is the `__dlpack_c_exchange_api__` of x's type.
    """
    signature = PyObject()(types.int64, PyObject(), PyObject())
    with compiling.compiler_held():
        name = compiling.file_name(_view, "")
        built = compiling.built(_view, name, signature, no_cpython_wrapper=False)
    (result,) = built.overloads.values()
    return functools.partial(
        result.entry_point, _function(table, b"dlpack_exchange_api", _DESCRIBE)
    )
