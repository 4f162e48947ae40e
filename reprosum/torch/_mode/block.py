"""reproducible."""

import collections
import contextlib
import threading
from collections.abc import Iterator
from typing import Any, Self

import torch

from reprosum.torch._mode import dispatch

_KINDS = "replaced", "safe", "unsupported"


class _FastPath:
    """Turns off the transformer layers' fused inference, in threads that are in the mode."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.blocks = 0
        self.original = torch.backends.mha.get_fastpath_enabled

    def is_enabled(self) -> bool:
        return dispatch.current() is None and self.original()

    @contextlib.contextmanager
    def turned_off(self) -> Iterator[None]:
        with self.lock:
            self.blocks += 1
            torch.backends.mha.get_fastpath_enabled = self.is_enabled
        try:
            yield
        finally:
            with self.lock:
                self.blocks -= 1
                if not self.blocks:
                    torch.backends.mha.get_fastpath_enabled = self.original


_fast_path = _FastPath()


class reproducible:
    """Inside this block, torch gives the same bits for any order, thread count and machine.

    Each op is replaced by an exact form or a fixed recipe, or is safe as it stands, or is
    unsupported. Run the backward pass inside the block too. Other threads are not affected.

    Args:
        unsupported: "raise" for a NotImplementedError that names such an op, or "warn" to warn
            once for each and run torch's own.

    >>> with rt.reproducible() as mode:
    ...     total = torch.tensor([1e8, 1.0, -1e8]).sum()
    >>> total, mode.report()["replaced"]
    (tensor(1.), {'aten.sum': 1})
    """

    def __init__(self, unsupported: str = "raise") -> None:
        if not isinstance(unsupported, str) or unsupported not in ("raise", "warn"):
            raise ValueError(f'unsupported must be "raise" or "warn", but is {unsupported!r}')
        self._warns, self._warned = unsupported == "warn", set[str]()
        self._calls: collections.Counter[tuple[str, str]] = collections.Counter()
        self._open: list[tuple[contextlib.ExitStack, dispatch.Dispatcher, Any]] = []

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            mode = dispatch.current()
            if mode is None:
                stack.enter_context(_fast_path.turned_off())
                stack.enter_context(torch._C._IncludeDispatchKeyGuard(dispatch.KEY))
                mode = stack.enter_context(dispatch.Dispatcher())
                stack.callback(mode.watch_newest)
            stack.callback(vars(mode).update, warns=mode.warns, warned=mode.warned)
            mode.warns, mode.warned = self._warns, self._warned
            self._open.append((stack.pop_all(), mode, mode.calls.copy()))
        return self

    def __exit__(self, *_: Any) -> None:
        stack, mode, before = self._open.pop()
        stack.close()
        if not self._open:
            self._calls += mode.calls - before

    def report(self) -> dict[str, dict[str, int]]:
        """Return how often each op has been met, under "replaced", "safe" and "unsupported"."""
        calls = self._calls.copy()
        for _, mode, before in self._open[:1]:
            calls += mode.calls - before
        counts = sorted(calls.items())
        return {kind: {name: n for (of, name), n in counts if of == kind} for kind in _KINDS}
