"""Compiles a function to machine code, and caches that on disk where it can."""

import contextlib
import functools
import hashlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FunctionType
from typing import Any

import llvmlite.binding
import numba
from numba import types

from reprosum._core.numba_internals import FunctionCache, event, global_compiler_lock
from reprosum._core.pipeline import CPU_OPTIONS
from reprosum._jobs.sources import source_digest
from reprosum.cpu.runtime import notice
from reprosum.cpu.runtime.interrupts import interrupts_held
from reprosum.cpu.runtime.linking import linking_only
from reprosum.cpu.runtime.primitives import Pointer, primitive
from reprosum.cpu.runtime.words import emit_unpack

# Helpers inherit these. Without the runtime a kernel cannot allocate, and counts no references.
_OPTIONS = {
    "_nrt": False,
    "error_model": "numpy",
    "forceinline": True,
    "fastmath": False,
    **CPU_OPTIONS,
    "no_cpython_wrapper": True,
}

# A child forked while another thread compiles would wait for that thread for ever.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=global_compiler_lock.release,
    )


@functools.cache
def _build_key() -> str:
    """Identify what a cached kernel depends on, besides our source."""
    cpu = os.environ.get("NUMBA_CPU_NAME") or llvmlite.binding.get_host_cpu_name()
    return f"{cpu} {numba.__version__}"


def file_name(function: Callable[..., int], variant: object) -> str:
    """Return the name under which a variant is cached. Each variant has a file of its own.

    When two processes add variants to one file at once, Numba can file one's code under the other's
    signature.
    """
    source = source_digest(function, f"{__package__}.jit")  # Numba itself watches only one file
    identity = f"{_build_key()} {source.hex()} {function.__module__} {variant}"
    return f"{function.__name__}_{hashlib.sha256(identity.encode()).hexdigest()[:16]}"


def cached_files(name: str) -> list[Path]:
    try:
        return [*Path(FunctionCache(_from_words).cache_path).glob(f"*.{name}-*.nb[ic]")]
    except RuntimeError:  # there is no writable directory
        return []


@contextlib.contextmanager
def compiler_held() -> Iterator[None]:
    """Bracket every use of the compiler, which then works even if the user has turned it off.

    A Ctrl-C waits: LLVM's callbacks would swallow it, and its finalisers could free a thing twice.
    """
    with interrupts_held(), global_compiler_lock:
        was_disabled, numba.config.DISABLE_JIT = numba.config.DISABLE_JIT, False
        try:
            yield
        finally:
            numba.config.DISABLE_JIT = was_disabled


def built(function: Any, name: str, signature: Any, body: str = "", **options: Any) -> Any:
    """Return Numba's dispatcher, which owns the machine code. body names a function to inline."""
    function.__qualname__ = name
    jit = functools.partial(numba.njit, signature, **_OPTIONS | {"forceinline": False} | options)
    with (
        linking_only(body),
        event.install_listener("numba:compile", notice.WAIT),
    ):
        with contextlib.suppress(Exception):  # a damaged file, a full disk; real faults recur
            return jit(cache=True)(function)
        if damaged := cached_files(name):
            with contextlib.suppress(Exception):
                for path in damaged:
                    path.unlink(missing_ok=True)
                return jit(cache=True)(function)
        return jit()(function)


body: Any = None  # each copy of _from_words has its own, in its own globals
arguments_in: Any = None


def _from_words(words: Any) -> Any:
    return body(*arguments_in(words))


def built_on_words(function: Callable[..., int], name: str, parameters: list[Any]) -> Any:
    """Do as built(), for a function whose arguments come as words."""
    kind = types.Tuple(parameters)
    own = {
        "body": numba.njit(**_OPTIONS)(function),
        "arguments_in": primitive(lambda _: (kind, lambda c, b, at: emit_unpack(c, b, kind, at))),
    }
    entry = FunctionType(_from_words.__code__, globals() | own)
    return built(entry, name, types.int64(Pointer(types.int64)), function.__qualname__)


def address_in(dispatcher: Any) -> int:
    (result,) = dispatcher.overloads.values()
    return int(result.library.get_pointer_to_function(result.fndesc.llvm_func_name))
