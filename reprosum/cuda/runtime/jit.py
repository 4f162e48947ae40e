"""Compiles each kernel when it is first launched, and caches it on disk where it can.

Most kernels are compiled once, for every dtype: an encoding is an argument, on which all threads
branch alike. A kernel's PTX is the same on every GPU from Turing on.
"""

import contextlib
import functools
import hashlib
import inspect
import os
import re
import struct
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, get_type_hints

import numba_cuda
import numpy as np
from cuda.bindings import nvjitlink
from cuda.core import Linker, LinkerOptions, ObjectCode
from numba import cuda, types

from reprosum._core.numba_internals import AppDirs, global_compiler_lock
from reprosum._jobs.sources import source_digest
from reprosum.cuda.runtime.driver import SIZE_OFFSET, Context, Function, load, outside_capture

Capability = tuple[int, int]

THREADS = 256  # in every block
PTX_CAPABILITY = (7, 5)

Address = int  # in device memory. 0 means "none"

_SCALARS: dict[object, tuple[types.Type, str]] = {
    int: (types.int64, "q"),
    bool: (types.int64, "q"),
    float: (types.float64, "d"),
}


@functools.cache
def _build_key() -> bytes:
    return f"{numba_cuda.__version__} {nvjitlink.version()}".encode()


def cache_folders() -> list[Path]:
    chosen = os.environ.get("NUMBA_CACHE_DIR")
    if chosen:
        return [Path(chosen) / "reprosum"]
    return [Path(__file__).with_name("__pycache__"), Path(AppDirs("reprosum").user_cache_dir)]


def cached(name: str, key: bytes, build: Callable[[], bytes]) -> bytes:
    """Return what was stored under this name and key, or else build it and try to store it."""
    paths = [folder / name for folder in cache_folders()]
    for path in paths:
        with contextlib.suppress(OSError):
            stored = path.read_bytes()
            if stored[:32] == hashlib.sha256(key + stored[32:]).digest():
                return stored[32:]
    data = build()
    for path in paths:
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=path.parent) as folder:
                draft = Path(folder) / name
                draft.write_bytes(hashlib.sha256(key + data).digest() + data)
                draft.replace(path)
            break
    return data


def lower(ltoir: bytes, capability: Capability, *options: str) -> bytes:
    """Turn LTO-IR into PTX. cuda.core's linker cannot turn fusing off before its release 1.3."""
    flags = ["-arch=sm_{}{}".format(*capability), "-lto", "-ptx", *options]
    handle = nvjitlink.create(len(flags), flags)
    try:
        nvjitlink.add_data(handle, nvjitlink.InputType.LTOIR, ltoir, len(ltoir), "reprosum")
        nvjitlink.complete(handle)
        ptx = bytearray(nvjitlink.get_linked_ptx_size(handle))
        nvjitlink.get_linked_ptx(handle, ptx)
        return bytes(ptx)
    finally:
        nvjitlink.destroy(handle)


def link(ptx: bytes, capability: Capability, **options: object) -> tuple[bytes, str]:
    """Return machine code, and the linker's log."""
    settings = LinkerOptions(arch="sm_{}{}".format(*capability), **options)
    linker = Linker(ObjectCode.from_ptx(ptx), options=settings)
    return bytes(linker.link("cubin").code), linker.get_info_log()


def assemble(name: str, ptx: bytes, capability: Capability) -> bytes:
    """Return machine code, since the driver may be too old to read the compiler's PTX.

    For a GPU that is newer than the linker, return the PTX: its driver must be newer too.
    """
    file = "{}.sm_{}{}.cubin".format(name, *capability)
    try:
        return cached(file, _build_key() + ptx, lambda: link(ptx, capability)[0])
    except nvjitlink.nvJitLinkError as error:
        if error.status != nvjitlink.Result.ERROR_UNRECOGNIZED_ARCH:
            raise
        return ptx.rstrip(b"\0") + b"\0"


def _describe(name: str, annotation: Any) -> tuple[types.Type, str, str]:
    """Describe a parameter that is a scalar or a NamedTuple.

    Return its Numba type, the struct codes of its scalars, and the source that lists those.
    """
    if annotation in _SCALARS:
        return *_SCALARS[annotation], name
    hints = get_type_hints(annotation).values()
    described = [_describe(f"{name}[{at}]", hint) for at, hint in enumerate(hints)]
    fields, codes, members = zip(*described, strict=True)
    listed = f"*{name}" if all(hint in _SCALARS for hint in hints) else ", ".join(members)
    return types.BaseTuple.from_types(fields, annotation), "".join(codes), listed


class Kernel:
    """A function whose parameters are annotated as scalars or NamedTuples of them.

    A launch may give a plain tuple for a NamedTuple. Only the number of scalars is checked.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self.function = function
        self.name = f"{function.__module__.removeprefix('reprosum.cuda.')}.{function.__name__}"
        hints, names = get_type_hints(function), list(inspect.signature(function).parameters)
        kinds, codes, listed = zip(*[_describe(name, hints[name]) for name in names], strict=True)
        self.signature, layout = types.void(*kinds), struct.Struct("q" + "".join(codes))
        self.parameter_bytes = layout.size - 8
        # A loop over the nested tuples would take three times as long as this one expression.
        scalars = f"{SIZE_OFFSET}, {self.parameter_bytes}, {', '.join(listed)}"
        source = f"lambda _buffer, {', '.join(names)}: _pack(_buffer, {scalars})"
        self.pack: Callable[..., None] = eval(source, {"_pack": layout.pack_into})

    def compile(self, capability: Capability) -> bytes:
        """Return PTX in which every multiplication is rounded: ptxas may not fuse those."""
        vars(np).setdefault("row_stack", np.vstack)  # numba-cuda 0.30 needs it; NumPy 2.5 has none
        code, _ = cuda.compile(
            self.function,
            self.signature,
            device=False,
            abi="numba",
            cc=capability,
            output="ltoir",
            debug=False,
            opt=True,
            launch_bounds=THREADS,
        )
        return lower(bytes(code), capability, "-fma=0")

    def ptx(self, capability: Capability) -> bytes:
        capability = min(capability, PTX_CAPABILITY)
        file = "{}.compute_{}{}.ptx".format(self.name, *capability)
        key = _build_key() + source_digest(self.function, __name__)
        return cached(file, key, lambda: self.compile(capability))

    def loaded_in(self, context: Context) -> Function:
        if self.name not in context.functions:
            # numba-cuda asks the current context for its device.
            with global_compiler_lock, context, outside_capture():
                ptx = self.ptx(context.capability)
                (entry,) = re.findall(rb"\.entry\s+([\w$]+)", ptx)
                image = assemble(self.name, ptx, context.capability)
                context.functions[self.name] = load(image, entry.decode())
        return context.functions[self.name]
