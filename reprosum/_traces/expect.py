"""Checks a run against a stored trace as it goes."""

import json
import math
import threading
from collections.abc import Iterator

from reprosum._traces import diff
from reprosum._traces.file import Reader, Record, StepRecord, op_line
from reprosum._traces.steps import StepCheck


class Expectation:
    """It takes the place of a Writer. After one difference it compares no more."""

    def __init__(self, stored: Reader) -> None:
        self._stored, self._steps = stored, StepCheck(stored)
        self._threads: dict[int, Iterator[diff.Placed]] = {}
        self._count, self._lock = 0, threading.Lock()
        self._problem: str | None = None

    def _fail_for(self, problem: str | None) -> None:
        if problem is not None:
            self._problem = f"This run is not the one in {self._stored.path}. {problem}"
            raise AssertionError(self._problem)

    def _next_of(self, thread: int) -> Record | None:
        if thread not in self._threads:
            self._threads[thread] = diff.of_thread(self._stored, thread)
        return next(self._threads[thread], (math.inf, None))[1]

    def add(self, thread: int, head: str, settings: str, inputs: str, outputs: str) -> None:
        ours = Record(*json.loads(op_line(thread, head, settings, inputs, outputs))[1:])
        with self._lock:
            if self._problem is None:
                self._compare(ours, self._next_of(thread))

    def _compare(self, ours: Record | None, theirs: Record | None) -> None:
        if ours is None or theirs is None:
            start = f"They agree for {self._count} ops. There"
            ended = "the run ends" if ours is None else f"the trace {self._stored.ending()}"
            if goes_on := ours or theirs:
                self._fail_for("\n".join([f"{start} {ended}, before:", *diff.where(goes_on)]))
        elif not diff.are_equal(ours, theirs):
            self._fail_for("\n".join(diff.parting(self._count, ours, theirs)))
        self._count += ours is not None

    def add_step(self, record: StepRecord) -> None:
        with self._lock:
            if self._problem is None:
                self._fail_for(self._steps.difference(record))

    def finish(self) -> None:
        """Raise unless the run agreed. A difference may have been caught, or in another thread."""
        if self._problem is not None:
            raise AssertionError(self._problem)
        if self._stored.every == "step":
            self._fail_for(self._steps.unfinished())
            return
        self._fail_for(None if self._count else "No op was compared.")
        for thread in {thread for thread, _ in self._stored.records()}:
            self._compare(None, self._next_of(thread))
