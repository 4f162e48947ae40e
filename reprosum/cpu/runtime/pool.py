"""A small thread pool that survives fork and serves many Python threads at once."""

import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

from reprosum._core.machine import portable
from reprosum.cpu.runtime import openmp
from reprosum.cpu.runtime.shared import Setting, python_function
from reprosum.cpu.runtime.words import call_c

Task = TypeVar("Task")
Result = TypeVar("Result")


def _default_threads() -> int:
    """Follow OMP_NUM_THREADS, which launchers set for each rank; else use every allowed CPU."""
    requested = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if requested.isdecimal() and int(requested) > 0:
        return int(requested)
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


THREADS = Setting("threads", _default_threads())
# The addresses of GOMP_parallel and omp_get_max_threads, if we may share another library's threads.
PARALLEL, _SHARED_SIZE = Setting("GOMP_parallel"), Setting("omp_get_max_threads")
_MAIN_THREAD, _this_thread = Setting("main thread"), python_function("PyThread_get_thread_ident")


class _Batch(Generic[Task, Result]):
    """Tasks that the caller and any idle worker take one by one."""

    def __init__(self, work: Callable[[Task], Result], tasks: Sequence[Task]) -> None:
        self.work, self.caller = work, threading.get_ident()
        self.waiting = deque(enumerate(tasks))
        self.done: SimpleQueue[tuple[int, Any, BaseException | None]] = SimpleQueue()

    def drain(self) -> None:
        """Work until no task waits. A failure, or a Ctrl-C, cancels those that do."""
        try:
            while True:
                try:
                    number, task = self.waiting.popleft()
                except IndexError:
                    return
                self.done.put((number, self.work(task), None))
        except BaseException as error:
            self.waiting.clear()
            self.done.put((0, None, error))
            if threading.get_ident() == self.caller:
                raise


class _Pool:
    def __init__(self) -> None:
        self.forget_workers()

    def forget_workers(self) -> None:
        self.shared: openmp.SharedThreads | None = None
        self.workers = PARALLEL.value = 0
        _MAIN_THREAD.value = threading.main_thread().ident or 0
        self.hiring = threading.Lock()
        self.batches: SimpleQueue[_Batch[Any, Any]] = SimpleQueue()

    def serve(self) -> None:
        while True:
            self.batches.get().drain()

    def ask(self, batch: _Batch[Any, Any], helpers: int) -> None:
        with self.hiring:
            while self.workers < helpers:
                try:
                    threading.Thread(target=self.serve, name="reprosum", daemon=True).start()
                except RuntimeError:  # no more threads to be had: the caller does the work
                    break
                self.workers += 1
        for _ in range(min(helpers, self.workers)):
            self.batches.put(batch)


_pool = _Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.forget_workers)


def share_threads_with(library: str) -> None:
    """From now on, give work to this shared library's OpenMP threads where they suit."""
    _pool.shared = shared = openmp.threads_of(library)
    _SHARED_SIZE.value, PARALLEL.value = (shared.size, shared.parallel) if shared else (0, 0)


@portable
def _shared_count(most: int) -> int:
    """Return how many shared threads there are, or 1 if they are not to be used.

    Each other Python thread would get threads of its own, and so would another count.
    """
    if not PARALLEL.value or call_c(_this_thread.value, ()) != _MAIN_THREAD.value:
        return 1
    size = call_c(_SHARED_SIZE.value, ()) & 0xFFFFFFFF
    return size if size <= most else 1


@portable
def has_native_threads() -> bool:
    """Say whether a kernel may call GOMP_parallel to use all our threads."""
    return _shared_count(THREADS.value) == THREADS.value > 1


def run_all(
    work: Callable[[Task], Result], tasks: Sequence[Task], may_share: bool = True
) -> list[Result]:
    """Return work(task) for each task. The caller works too, so it never waits for a busy pool.

    Without may_share, no thread is left spinning afterwards.
    """
    threads = min(THREADS.value, len(tasks))
    if threads <= 1:
        return [work(task) for task in tasks]
    batch, shared = _Batch(work, tasks), _shared_count(threads) if may_share else 1
    results: list[Any] = [None] * len(tasks)
    try:
        _pool.ask(batch, threads - shared)
        if _pool.shared and shared > 1:
            _pool.shared.run(batch.drain)
        batch.drain()
        for _ in tasks:
            number, results[number], error = batch.done.get()
            if error is not None:
                raise error
    finally:
        # After an interrupt a running task keeps its own arrays alive; the others never start.
        batch.waiting.clear()
    return results
