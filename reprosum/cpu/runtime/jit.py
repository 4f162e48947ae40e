"""Compiles each kernel when it is first called, and caches it on disk where it can."""

import contextlib
import functools
import hashlib
import inspect
import os
from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import Any, get_args, get_type_hints

import llvmlite.binding
import numba
from numba import types
from numba.core import event
from numba.core.caching import FunctionCache
from numba.core.compiler_lock import global_compiler_lock

from reprosum._core.encoding import Encoding
from reprosum._jobs.sources import source_digest
from reprosum.cpu.runtime import notice
from reprosum.cpu.runtime.elements import NATIVE_FLOAT64, Encoded
from reprosum.cpu.runtime.linking import linking_only
from reprosum.cpu.runtime.primitives import IEEE_MODE, Pointer, swap_float_mode
from reprosum.cpu.runtime.words import ENDING, export_second_entry

# Helpers inherit these. Without the runtime a kernel cannot allocate, and counts no references.
_OPTIONS = {
    "nogil": True,
    "_nrt": False,
    "error_model": "numpy",
    "forceinline": True,
    "fastmath": False,
    "no_cfunc_wrapper": True,
}
_SCALARS = {int: types.int64, float: types.float64, bool: types.boolean}

# A child forked while another thread compiles would wait for that thread for ever.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=global_compiler_lock.release,
    )


def _numba_type(annotation: Any, slots: dict[str, Any]) -> Any:
    """Translate a scalar, a NamedTuple, or an Annotated that holds a type or a slot's name."""
    if annotation in _SCALARS:
        return _SCALARS[annotation]
    if inspect.isclass(annotation) and issubclass(annotation, tuple):
        hints = get_type_hints(annotation, include_extras=True).values()
        return types.BaseTuple.from_types([_numba_type(h, slots) for h in hints], annotation)
    declared = get_args(annotation)[1]
    if not isinstance(declared, str):
        return declared
    # A kernel only passes on the pointers whose slots it does not name, so any type will do.
    element = slots.get(declared, NATIVE_FLOAT64)
    return Encoded(element) if isinstance(element, Encoding) else Pointer(numba.from_dtype(element))


@functools.cache
def _build_key() -> str:
    """Identify all that a cached kernel depends on; Numba itself watches one source file."""
    cpu = os.environ.get("NUMBA_CPU_NAME") or llvmlite.binding.get_host_cpu_name()
    return f"{source_digest('cpu').hex()} {cpu} {numba.__version__}"


body: Any = None  # each copy of _entry has its own, in its own globals


def _entry(arguments: tuple[Any, ...]) -> Any:
    export_second_entry(arguments)
    saved = swap_float_mode(IEEE_MODE)
    count = body(*arguments)
    swap_float_mode(saved)
    return count


def _file_name(function: Callable[..., int], slots: dict[str, Any]) -> str:
    """Give each variant a cache file of its own.

    When two processes add variants to one file at once, Numba can file one's code under the other's
    signature.
    """
    identity = f"{_build_key()} {function.__module__} {slots}"
    return f"{function.__name__}_{hashlib.sha256(identity.encode()).hexdigest()[:16]}"


def _cached_files(name: str) -> list[Path]:
    try:
        return [*Path(FunctionCache(_entry).cache_path).glob(f"*.{name}-*.nb[ic]")]
    except RuntimeError:  # there is no writable directory
        return []


def _compile(function: Callable[..., int], slots: dict[str, Any]) -> Any:
    hints = get_type_hints(function, include_extras=True)
    parameters = [
        _numba_type(hints[name], slots) for name in inspect.signature(function).parameters
    ]
    signature = types.int64(types.Tuple(parameters))

    inlined = numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function)
    entry = FunctionType(_entry.__code__, {**globals(), "body": inlined})
    entry.__qualname__ = _file_name(function, slots)
    options = {**_OPTIONS, "forceinline": False}  # or its wrapper would hold a second copy
    with linking_only(function.__qualname__), event.install_listener("numba:compile", notice.WAIT):
        with contextlib.suppress(Exception):  # a damaged file, a full disk; real faults recur
            return numba.njit(signature, cache=True, **options)(entry)
        if damaged := _cached_files(entry.__qualname__):
            with contextlib.suppress(Exception):
                for path in damaged:
                    path.unlink(missing_ok=True)
                return numba.njit(signature, cache=True, **options)(entry)
        return numba.njit(signature, **options)(entry)


class Compiled:
    """One variant of a kernel. `run` takes a tuple of arguments, and checks nothing."""

    def __init__(self, dispatcher: Any) -> None:
        (result,) = dispatcher.overloads.values()
        self.dispatcher = dispatcher  # owns the machine code
        self.run: Callable[[tuple[Any, ...]], int] = result.entry_point
        find, name = result.library.get_pointer_to_function, result.fndesc.llvm_func_name
        self.address: int = find(name)
        self.second_entry: int = find(name + ENDING)
        (self.parameters,) = result.signature.args


class Kernel(dict[Any, Compiled]):
    """A kernel's variants, indexed by the element types of its slots."""

    def __init__(self, function: Callable[..., int], slots: tuple[str, ...]) -> None:
        self.function, self.slots = function, slots

    def _elements(self, key: Any) -> dict[str, Any]:
        return dict(zip(self.slots, key if len(self.slots) != 1 else (key,), strict=True))

    def __missing__(self, key: Any) -> Compiled:
        with global_compiler_lock:
            if key not in self:
                self[key] = Compiled(_compile(self.function, self._elements(key)))
            return self[key]

    def is_on_disk(self, key: Any) -> bool:
        return bool(_cached_files(_file_name(self.function, self._elements(key))))


def kernel(*slots: str) -> Callable[[Callable[..., int]], Kernel]:
    """Declare a kernel. It runs without the GIL and with IEEE rounding, whatever the thread's mode.

    Its parameters' annotations give its signature. A pointer annotated with a slot's name gets
    its element type, an Encoding or a NumPy dtype, from the key: `kernel[key].run(arguments)`.
    """
    return lambda function: Kernel(function, slots)
