"""Memory that Python and the kernels both see. Numba would freeze a global into the cached code."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from llvmlite.ir import IRBuilder, Value
from numba import types
from numba.extending import (
    NativeValue,
    box,
    lower_getattr,
    models,
    register_model,
    typeof_impl,
    unbox,
)

from reprosum._core.numba_internals import AttributeTemplate, infer_getattr, lower_constant
from reprosum.cpu.runtime.primitives import INT64, NumbaType, Pointer

_everything: list[object] = []  # machine code may point to it


class Shared:
    """A kernel that names such an object gets a pointer to its words. Its name must be unique."""

    def share(self, name: str, words: Any) -> None:
        self.symbol = f"reprosum {name}"
        _everything.append((self, words))
        binding.add_symbol(self.symbol, ctypes.addressof(words))


class Setting(ctypes.c_int64, Shared):
    """An integer whose `value` is read at each use, so that it can be changed."""

    def __init__(self, name: str, value: int = 0) -> None:
        self.value = value
        self.share(name, self)


@functools.cache
def python_function(name: str) -> Setting:
    """Return the address of a function, or of an object, of Python's C API."""
    return Setting(name, ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value or 0)


def python_object(name: str, value: object) -> Setting:
    setting = Setting(name, id(value))
    vars(setting)["kept"] = value
    return setting


def callback(function: Callable[..., int]) -> Setting:
    """Let kernels `ask` this function of integers."""

    def answer(words: bytes) -> int:
        return function(*memoryview(words).cast("q"))

    return python_object(f"{function.__module__}.{function.__name__}", answer)


class PyObject(Pointer):
    """A Python object, seen as words. An argument is borrowed, and a result is given away."""

    def __init__(self) -> None:
        super().__init__(types.int64)
        self.name = "python_object"


register_model(PyObject)(models.PointerModel)
unbox(PyObject)(lambda _, x, c: NativeValue(c.builder.bitcast(x, INT64.as_pointer())))
box(PyObject)(lambda _, x, c: c.builder.bitcast(x, c.pyapi.pyobj))

typeof_impl.register(Shared)(lambda *_: Pointer(types.int64))


def emit_shared(builder: IRBuilder, shared: Shared) -> Value:
    """Return a pointer to the object's words, by its symbol."""
    found = builder.module.globals.get(shared.symbol)
    if found is None:  # of no size, so that LLVM assumes nothing about how many words there are
        found = ir.GlobalVariable(builder.module, ir.ArrayType(INT64, 0), shared.symbol)
    return builder.bitcast(found, INT64.as_pointer())


lower_constant(Pointer)(lambda context, builder, kind, shared: emit_shared(builder, shared))


@infer_getattr
class _Value(AttributeTemplate):
    key = Pointer

    def resolve_value(self, pointer: NumbaType) -> NumbaType:
        return pointer.dtype


lower_getattr(Pointer, "value")(lambda context, builder, kind, pointer: builder.load(pointer))
