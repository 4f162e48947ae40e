"""Bounds checking for kernels. Numba's own covers tuples and arrays, but not our bare pointers.

So each array that the package allocates, and each buffer on a kernel's stack, is put against a page
that faults when it is touched, and starts out as rubbish.
"""

import ctypes
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import llvmlite.binding
import numpy as np
from llvmlite import ir
from numba import types

from reprosum.cpu.runtime import primitives, room
from reprosum.cpu.runtime.primitives import BYTE, INT64, Emit, Pointer, call_llvm, primitive
from tests.helpers import fenced

at_end = True  # whether the fence comes after an array, or before it

_RUBBISH = 0x7B
_stacks: dict[tuple[int, int, bool], np.ndarray] = {}


@ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)
def _buffer_of(place: int, words: int) -> int:
    key = place, words, at_end
    if key not in _stacks:
        _stacks[key] = fenced(np.empty(8 * words, np.uint8), at_end)
    _stacks[key].fill(_RUBBISH)
    return _stacks[key].ctypes.data


@primitive
def fenced_words(count: Any) -> tuple[Any, Emit]:
    """Stand in for stack_words. A byte of the real stack tells live buffers apart."""

    def emit(context: Any, builder: Any, n: Any) -> Any:
        return call_llvm(builder, "fenced_buffer", ir.PointerType(INT64), builder.alloca(BYTE), n)

    return Pointer(types.int64), emit


def _fencing(create: Callable[..., np.ndarray]) -> Callable[..., np.ndarray]:
    def create_fenced(*arguments: Any, **options: Any) -> np.ndarray:
        made = create(*arguments, **options)
        if create is np.empty:
            made.reshape(-1).view(np.uint8).fill(_RUBBISH)
        return fenced(made, at_end) if made.size else made

    return create_fenced


def _fenced_numpy() -> ModuleType:
    """Return what stands in for the name `np` in the package's modules."""
    module = ModuleType("numpy")
    vars(module).update(vars(np))
    for name in "empty", "zeros", "full", "ascontiguousarray":
        setattr(module, name, _fencing(getattr(np, name)))
    return module


def install() -> None:
    """Call it before any kernel is compiled, in a process that has a kernel cache of its own."""
    llvmlite.binding.add_symbol("fenced_buffer", ctypes.cast(_buffer_of, ctypes.c_void_p).value)
    room.USABLE_WORDS.value = 0  # so that all scratch comes from NumPy
    stand_ins = [("np", np, _fenced_numpy()), ("stack_words", primitives.stack_words, fenced_words)]
    for name, module in list(sys.modules.items()):
        for attribute, original, stand_in in stand_ins if name.startswith("reprosum.") else ():
            if getattr(module, attribute, None) is original:
                setattr(module, attribute, stand_in)
