"""Notes the kernels that one call launches, so that plans.py can repeat them without Python.

A pass may use `launch` only if what it launches follows from shapes, strides and dtypes alone, for
as long as every kernel returns 0. One that looks at values in any other way calls `spoil`.
"""

import math
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from reprosum._jobs.dtypes import Array
from reprosum.cpu.runtime import pool
from reprosum.cpu.runtime.jit import Compiled

Task = TypeVar("Task")
Result = TypeVar("Result")

CACHE_LINE = 64


class Launch(NamedTuple):
    kernel: Compiled
    arguments: tuple[Any, ...]
    tolerated: int  # it may leave this many outputs open, for the next launch to try again


class Recording:
    def __init__(self) -> None:
        # Stages run in turn. A stage's chains run at once, and a chain's launches in turn.
        self.stages: list[list[list[Launch]]] = []
        self.scratch: list[Array] = []
        self.chain: list[Launch] | None = None
        self.is_sound = True


# By thread. It is nearly always empty, which is quicker to see than a thread's own attribute.
under_way: dict[int, Recording] = {}
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=under_way.clear)


def current() -> Recording | None:
    return under_way.get(threading.get_ident()) if under_way else None


def is_wanted() -> bool:
    """Say whether a plan may come of this call, which must then launch what other data needs."""
    return (recording := current()) is not None and recording.is_sound


def spoil() -> None:
    if recording := current():
        recording.is_sound = False


def scratch(shape: tuple[int, ...], dtype: Any = np.int64) -> Array:
    """Return uninitialised memory that starts on a cache line, for kernels alone to use."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory: Array = np.empty(size + CACHE_LINE, np.uint8)
    memory = memory[-memory.ctypes.data % CACHE_LINE :][:size]
    if recording := current():
        recording.scratch.append(memory)
    return np.ndarray(shape, dtype, memory)


def each(work: Callable[[Task], Result], tasks: Sequence[Task]) -> list[Result]:
    """Do as pool.run_all, for work that launches kernels."""
    recording = current()
    if recording is None:
        return pool.run_all(work, tasks)
    if recording.chain is not None:
        return [work(task) for task in tasks]
    recording.stages.append([[] for _ in tasks])
    results = []
    for recording.chain, task in zip(recording.stages[-1], tasks, strict=True):  # noqa: B020
        results.append(work(task))
    recording.chain = None
    return results


def launch(kernel: Compiled, tasks: Sequence[tuple[Any, ...]], tolerated: int = 0) -> int:
    """Run a kernel on each tuple of arguments. Return their total, or any fault (below 0)."""
    recording = current()

    def noted(arguments: tuple[Any, ...]) -> int:
        assert recording is not None and recording.chain is not None
        count = kernel.run(arguments)
        recording.chain.append(Launch(kernel, arguments, tolerated))
        recording.is_sound &= 0 <= count <= tolerated
        return count

    if recording is None and len(tasks) == 1:
        return kernel.run(tasks[0])
    counts = pool.run_all(kernel.run, tasks) if recording is None else each(noted, tasks)
    return least if (least := min(counts)) < 0 else sum(counts)
