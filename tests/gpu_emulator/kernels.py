"""Builds translated kernels with the host's C++ compiler, and runs them."""

import ctypes
import functools
import hashlib
import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from tests.gpu_emulator import ptx
from tests.gpu_emulator.translate import Translator

HERE = Path(__file__).parent
COUNTED = "bytes_read", "bytes_written", "atomic_bytes", "atomics", "most_on_one_word"

_FLAGS = "-std=c++20 -O1 -w -fwrapv -fno-strict-aliasing -ffp-contract=off -shared -fPIC"
_EXITED = 3
_FAULTS = {
    4: "an access was out of bounds or misaligned",
    5: "deadlock: not every thread reached the same barrier or shuffle",
    6: "a shuffle was not one butterfly of a whole warp",
}
_COUNTERS = 1 << 20


class KernelFault(RuntimeError):
    pass


class _Launch(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_uint64)
        for name in (
            *("parameters", "allocations", "allocation_count", "blocks", "threads", "seed"),
            *(*COUNTED, "atomics_by_word", "shared_size", "local_size"),
        )
    ]


def build(source, flags=_FLAGS, language="c++"):
    """Return a library, from the cache beside this file if it is there."""
    key = hashlib.sha256((source + (HERE / "runtime.h").read_text() + flags).encode())
    path = HERE / "__pycache__" / f"{key.hexdigest()[:24]}.so"
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder) / path.name
            command = [os.environ.get("CXX", "g++"), *flags.split(), "-I", HERE, "-o", draft]
            subprocess.run([*command, f"-x{language}", "-"], input=source.encode(), check=True)
            draft.replace(path)
    return ctypes.CDLL(path)


@functools.cache
def _scheduler():
    return build((HERE / "scheduler.cpp").read_text())


class EmulatedKernel:
    def __init__(self, text):
        self.program = ptx.parse(text)
        self.library = build(Translator(self.program).source())

    def run(self, blocks, threads, parameters, allocations, seed):
        """Return the counts. allocations is a sorted array of (start, end)."""
        if not (0 < blocks < 2**31 and 0 < threads <= 1024 and threads % 32 == 0):
            raise KernelFault(f"a launch of {blocks} blocks of {threads} threads")
        if len(parameters) != 8 * len(self.program.parameters):
            raise KernelFault(f"{len(parameters)} bytes of parameters")
        words, counters = np.frombuffer(parameters, np.uint64), np.zeros(_COUNTERS, np.uint32)
        launch = _Launch(
            words.ctypes.data, allocations.ctypes.data, len(allocations), blocks, threads, seed
        )
        launch.atomics_by_word = counters.ctypes.data
        state = _scheduler().run(self.library.program, ctypes.byref(launch))
        if state != _EXITED:
            raise KernelFault(f"{_FAULTS[state]}, in {self.program.entry[:60]}")
        return {name: getattr(launch, name) for name in COUNTED}


@functools.cache
def load(text):
    return EmulatedKernel(text)
