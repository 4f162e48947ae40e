"""trace."""

import contextlib
import itertools
import os
import threading
from collections.abc import Iterator

import torch

from reprosum._api.version import __version__
from reprosum._traces.file import Writer
from reprosum.torch._host import followers

_registering = threading.Lock()


@contextlib.contextmanager
def trace(path: str | os.PathLike[str]) -> Iterator[None]:
    """Write a hash of each op's inputs and outputs to a file, with its module and source line.

    `python -m reprosum diff A B` then finds the first op at which two runs part. It works in the
    mode or out of it, forward and backward, and changes no result. Threads that are started inside
    the block are traced too. The file is replaced, and never holds a tensor's values.
    """
    from reprosum.torch._trace import recorder  # loads xxhash

    with _registering:
        recorder.catch_all_ops()
    writer = Writer(
        path,
        reprosum=__version__,
        torch=str(torch.__version__),
        cpu=torch.backends.cpu.get_cpu_capability(),
        threads=torch.get_num_threads(),
    )
    numbers = itertools.count()

    @contextlib.contextmanager
    def watched(number: int) -> Iterator[None]:
        recorder.watch(writer, number)
        try:
            yield
        finally:
            recorder.unwatch(writer)

    def follow() -> contextlib.AbstractContextManager[None]:
        starter = recorder.watcher()
        is_traced = starter is not None and writer in starter.traces
        return watched(next(numbers)) if is_traced else contextlib.nullcontext()

    with contextlib.closing(writer), watched(next(numbers)):
        followers.follow(follow)
        try:
            yield
        finally:
            followers.unfollow(follow)
