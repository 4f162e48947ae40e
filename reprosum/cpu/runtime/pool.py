"""A small thread pool that survives fork and serves many Python threads at once."""

import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

from reprosum.cpu.runtime import openmp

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
        self.threads = _default_threads()
        self.forget_workers()

    def forget_workers(self) -> None:
        self.shared: openmp.SharedThreads | None = None
        self.workers, self.main_thread = 0, threading.main_thread().ident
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
# What to call when the number of threads changes.
on_change: list[Callable[[], None]] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.forget_workers)


def get_threads() -> int:
    return _pool.threads


def set_threads(count: int) -> None:
    if count != _pool.threads:
        _pool.threads = count
        for forget in on_change:
            forget()


def share_threads_with(library: str) -> None:
    """From now on, give work to this shared library's OpenMP threads where they suit."""
    _pool.shared = openmp.threads_of(library)


def _shared_count(most: int) -> int:
    """Return how many shared threads there are, or 1 if they are not to be used.

    Each other Python thread would get threads of its own, and so would another count.
    """
    if _pool.shared is None or threading.get_ident() != _pool.main_thread:
        return 1
    size = _pool.shared.size()
    return size if size <= most else 1


def native_threads() -> int | None:
    """Return the address of GOMP_parallel, if a kernel may call it to use all our threads."""
    is_usable = _pool.shared is not None and _shared_count(_pool.threads) == _pool.threads
    return _pool.shared.parallel if is_usable else None  # type: ignore[union-attr]


def run_all(
    work: Callable[[Task], Result], tasks: Sequence[Task], may_share: bool = True
) -> list[Result]:
    """Return work(task) for each task. The caller works too, so it never waits for a busy pool.

    Without may_share, no thread is left spinning afterwards.
    """
    threads = min(_pool.threads, len(tasks))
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
