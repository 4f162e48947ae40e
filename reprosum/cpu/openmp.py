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
    """A forked child would wait for ever for its parent's team. Some sandboxes report no flags."""
    flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
    return flags != 0 and not flags & _FORKED_WITHOUT_EXEC


class Team:
    def __init__(self, library: ctypes.CDLL) -> None:
        self.size: Callable[[], int] = library.omp_get_max_threads
        self._parallel = library.GOMP_parallel
        self._parallel.argtypes = _Function, ctypes.py_object, ctypes.c_uint, ctypes.c_uint
        self._parallel.restype = None

    def run(self, function: Callable[[], None]) -> None:
        """Call a function that raises nothing on each thread, this one included, and wait."""
        self._parallel(_call, function, 0, 0)


def team_of(path: str) -> Team | None:
    """Return the team of a shared library that is loaded, if it has one that is safe to use."""
    try:
        return Team(ctypes.CDLL(path)) if _is_surely_not_a_fork() else None
    except (OSError, AttributeError):
        return None
