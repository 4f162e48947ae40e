"""trace."""

import contextlib
import itertools
import os
import threading
from collections.abc import Iterator

import torch

from reprosum._api.version import __version__
from reprosum._traces.expect import Expectation
from reprosum._traces.file import NotATrace, Reader, StepRecord, Writer
from reprosum.torch._host import followers
from reprosum.torch._trace import steps

Path = str | os.PathLike[str]

_registering = threading.Lock()


@contextlib.contextmanager
def _ops_sent_to(sink: Writer | Expectation) -> Iterator[None]:
    from reprosum.torch._trace import recorder  # loads xxhash

    with _registering:
        recorder.catch_all_ops()
    numbers = itertools.count()

    @contextlib.contextmanager
    def watched(number: int) -> Iterator[None]:
        recorder.watch(sink, number)
        try:
            yield
        finally:
            recorder.unwatch(sink)

    def follow() -> contextlib.AbstractContextManager[None]:
        starter = recorder.watcher()
        is_traced = starter is not None and sink in starter.traces
        return watched(next(numbers)) if is_traced else contextlib.nullcontext()

    with watched(next(numbers)):
        followers.follow(follow)
        try:
            yield
        finally:
            followers.unfollow(follow)


def _expectation(expect: Path, path: Path | None, every: str) -> Expectation:
    try:
        stored = Reader(os.fspath(expect))
    except NotATrace as error:
        raise ValueError(str(error)) from None
    if stored.every != every:
        raise ValueError(
            f'every is "{every}", but {stored.path} has a line for every {stored.every}'
        )
    if path is not None and os.path.exists(path) and os.path.samefile(path, expect):
        raise ValueError(f"path and expect are both {stored.path}, which would be overwritten")
    return Expectation(stored)


@contextlib.contextmanager
def trace(path: Path | None, *, every: str = "op", expect: Path | None = None) -> Iterator[None]:
    """Record hashes of a run, or check it against a stored record as it goes.

    `python -m reprosum diff A B` finds where two traces part. A trace works in the mode or out of
    it, changes no result, and never holds a tensor's values.

    Args:
        path: The file to write, which is replaced, or None.
        every: "op" for each op's inputs and outputs, forward and backward, with its module and
            source line, also in threads that are started inside the block. "step" for the
            parameters after each optimiser's step, which is cheap enough to leave on.
        expect: A stored trace of the same kind. The first line that differs raises
            AssertionError, and so does a block that compares nothing.
    """
    if every not in ("op", "step"):
        raise ValueError(f'every must be "op" or "step", but is {every!r}')
    expected = None if expect is None else _expectation(expect, path, every)
    sinks: list[Writer | Expectation] = [] if expected is None else [expected]

    def record_step(record: StepRecord) -> None:
        for sink in sinks:
            sink.add_step(record)

    with contextlib.ExitStack() as stack:
        if path is not None:
            about = {"reprosum": __version__, "torch": str(torch.__version__)}
            cpu, threads = torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()
            writer = Writer(path, every, **about, cpu=cpu, threads=threads)
            sinks.insert(0, stack.enter_context(contextlib.closing(writer)))
        for block in [steps.recorded(record_step)] if every == "step" else map(_ops_sent_to, sinks):
            stack.enter_context(block)
        yield
    if expected is not None:
        expected.finish()
