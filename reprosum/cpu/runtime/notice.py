"""Tells whoever is kept waiting by the compiler why, once."""

import contextlib
import os
import sys
import threading
import time

from reprosum._core.numba_internals import event

PATIENCE = 2.0  # seconds of compiling, in all
SILENCER = "REPROSUM_QUIET"
_MESSAGE = (
    "reprosum is compiling its kernels, which it then caches. "
    f"`python -m reprosum compile` does that ahead of time, and {SILENCER}=1 hides this line."
)


class _Wait(event.Listener):
    """Hears of each function that Numba compiles, under its lock, and of none that it loads."""

    def __init__(self) -> None:
        self.seconds, self.nesting, self.is_told = 0.0, 0, False

    def tell(self) -> None:
        if not self.is_told and sys.stderr is not None:
            self.is_told = True
            print(_MESSAGE, file=sys.stderr, flush=True)

    def on_start(self, _: event.Event) -> None:
        self.nesting += 1
        if self.nesting == 1:
            self.start = time.monotonic()
            self.timer = threading.Timer(PATIENCE - self.seconds, self.tell)
            if not (self.is_told or os.environ.get(SILENCER)):
                with contextlib.suppress(RuntimeError):  # no thread is to be had
                    self.timer.start()

    def on_end(self, _: event.Event) -> None:
        self.nesting -= 1
        if self.nesting == 0:
            self.timer.cancel()
            self.seconds += time.monotonic() - self.start


WAIT = _Wait()
