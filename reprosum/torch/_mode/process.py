"""enable and disable: the mode for a whole process, its later threads and its workers."""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from multiprocessing import spawn
from typing import Any

import torch

from reprosum.torch._host import followers, patches
from reprosum.torch._mode import threads
from reprosum.torch._mode.block import Session
from reprosum.torch._mode.dispatch import Dispatcher, on_this_thread


class _Process:
    def __init__(self) -> None:
        self.session: Session | None = None
        # The threads that follow the process, whether or not it is enabled just now.
        self.members: set[Dispatcher] = set()
        self.lock = threading.RLock()

    def _cover(self, mode: Dispatcher) -> None:
        """Open the process's block as the outermost, so that any `with` decides inside it."""
        if self.session is not None and mode not in self.session._starts:
            mode.blocks.open.insert(0, self.session._open(mode))

    def switch_to(self, session: Session | None) -> None:
        """Open the new blocks and then close the old ones, so that no thread drops out between."""
        with self.lock:
            old, self.session = self.session, session
            for mode in self.members:
                self._cover(mode)
            for block in [] if old is None else list(old._blocks):
                old._close(block)  # type: ignore[union-attr]

    def add_this_thread(self) -> None:
        with self.lock:
            self.members.add(mode := threads.join())
            self._cover(mode)

    def drop_this_thread(self) -> None:
        if (mode := on_this_thread()) is None:
            return
        with self.lock:
            self.members.discard(mode)
            for block in mode.blocks.open[:1]:
                if self.session is not None and block in self.session._blocks:
                    self.session._close(block)
        threads.leave_if_idle()

    @contextlib.contextmanager
    def in_new_thread(self) -> Iterator[None]:
        if self.session is not None:
            self.add_this_thread()
        try:
            yield
        finally:
            self.drop_this_thread()

    def in_forked_child(self) -> None:
        self.lock = threading.RLock()
        if self.session is not None:
            self.session._lock = threading.RLock()
            self.add_this_thread()


_process = _Process()


class _Call:
    """Unpickling this makes the call."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self.function, self.arguments = function, arguments

    def __reduce__(self) -> tuple[Any, Any]:
        return self.function, self.arguments


@functools.cache
def _follow_threads_and_children() -> None:
    followers.follow(_process.in_new_thread)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_process.in_forked_child)
    patches.wrap(patches.Patch.SPAWN, _with_the_mode)


def _with_the_mode(prepare: patches.Function) -> patches.Function:
    def prepare_with_the_mode(name: str) -> dict[str, Any]:
        """Add enable() to what a spawned child unpickles before it reruns the script."""
        data: dict[str, Any] = prepare(name)
        if _process.session is not None:
            policy = _process.session._policy
            enabled = functools.partial(enable, policy.unsupported, allow=sorted(policy.allowed))
            data["reprosum"] = _Call(spawn.prepare, {"sys_path": list(sys.path)}), _Call(enabled)
        return data

    return prepare_with_the_mode


def enable(unsupported: str = "raise", *, allow: Iterable[str] = ()) -> Session:
    """Turn the mode on for this thread, threads started later, and multiprocessing's children.

    Those include DataLoader workers, under every start method. Call it before the model is built.
    The arguments are those of `reproducible`, and a second call replaces the first's. The result
    has a `report()` of this process's ops.

    >>> mode = rt.enable()
    >>> torch.tensor([1e8, 1.0, -1e8]).sum().item()
    1.0
    >>> rt.disable()
    >>> mode.report()["replaced"]
    {'aten.sum': 1}
    """
    session = Session(unsupported, allow)
    if torch.is_inference_mode_enabled():
        raise RuntimeError("enable() is inside inference_mode, whose end would undo it")
    _follow_threads_and_children()
    threads.join()  # if torch lacks something, this raises before anything has changed
    _process.switch_to(session)
    _process.add_this_thread()
    return session


def disable() -> None:
    """Undo `enable`, in every thread. Open `with` blocks and running children stay in the mode."""
    _process.switch_to(None)
    if not torch.is_inference_mode_enabled():  # whose end would bring back our dispatch keys
        _process.drop_this_thread()
