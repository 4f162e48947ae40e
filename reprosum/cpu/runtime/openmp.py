"""Runs Python on another library's OpenMP threads.

Those spin for milliseconds after each of its ops, and would take cores from threads of our own.
"""

import ctypes
from collections.abc import Callable
from pathlib import Path

_FORKED_WITHOUT_EXEC = 0x40  # Linux's PF_FORKNOEXEC
_Function = ctypes.CFUNCTYPE(None, ctypes.py_object)
_call = _Function(lambda function: function())


def _is_surely_not_a_fork() -> bool:
    """Say whether this process is known not to be a forked child.

    A forked child would wait for ever for its parent's threads. Some sandboxes report no flags.
    """
    flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
    return flags != 0 and not flags & _FORKED_WITHOUT_EXEC


class SharedThreads:
    def __init__(self, library: ctypes.CDLL) -> None:
        self.size, self.parallel = (
            ctypes.cast(function, ctypes.c_void_p).value or 0
            for function in (library.omp_get_max_threads, library.GOMP_parallel)
        )
        self._start, self._wait = library.GOMP_parallel_start, library.GOMP_parallel_end
        self._start.argtypes = _Function, ctypes.py_object, ctypes.c_uint
        self._start.restype = self._wait.restype = None

    def run(self, function: Callable[[], None]) -> None:
        """Call a function on each thread, and wait. It may raise on this thread alone.

        This thread must not run inside a callback, where ctypes would swallow a Ctrl-C. Python
        looks for signals only after a call, so none can part the start from the wait.
        """
        try:
            self._start(_call, function, 0)
            function()
        finally:
            self._wait()


def threads_of(path: str) -> SharedThreads | None:
    """Return the threads of a loaded library, if it has some that are safe to use."""
    try:
        return SharedThreads(ctypes.CDLL(path)) if _is_surely_not_a_fork() else None
    except (OSError, AttributeError):
        return None
