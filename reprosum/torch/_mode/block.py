"""reproducible."""

import collections
import contextlib
import functools
import inspect
import threading
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any, Self

import torch

from reprosum._libraries.torch import compat, late_faults
from reprosum.torch._host import interrupts
from reprosum.torch._host.dispatch_keys import ABOVE_AUTOGRAD
from reprosum.torch._host.interrupts import Function
from reprosum.torch._mode import threads
from reprosum.torch._mode.dispatch import Block, Dispatcher, Policy, current, on_this_thread

_KINDS = "replaced", "safe", "unsupported"


def _policy(unsupported: object, allow: object) -> Policy:
    if not isinstance(unsupported, str) or unsupported not in ("raise", "warn"):
        raise ValueError(f'unsupported must be "raise" or "warn", but is {unsupported!r}')
    if not isinstance(allow, Iterable):
        raise TypeError(f"allow has type {type(allow).__name__}, but must be a list of op names")
    names = [allow] if isinstance(allow, str) else list(allow)
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f'allow holds {name!r}, but an op\'s name is text, as in "aten.i0"')
        if name.count(".") != 1:
            raise ValueError(
                f'allow holds {name!r}, but ops are named as in report(), such as "aten.i0"'
            )
    return Policy(unsupported, frozenset(names), set())


class Session:
    """One policy, the blocks in which it is in force, and the count of their ops."""

    def __init__(self, unsupported: str, allow: Iterable[str]) -> None:
        self._policy = _policy(unsupported, allow)
        self._blocks: dict[Block, Dispatcher] = {}
        self._calls: collections.Counter[tuple[str, str]] = collections.Counter()
        self._starts: dict[Dispatcher, collections.Counter[tuple[str, str]]] = {}
        self._lock = threading.RLock()

    def _open(self, mode: Dispatcher, block: Block | None = None) -> Block:
        with self._lock:
            block = block or Block(self._policy)
            self._blocks[block] = mode
            self._starts.setdefault(mode, mode.calls.copy())
            return block

    def _close(self, block: Block) -> None:
        with self._lock:
            if (mode := self._blocks.get(block)) is None:
                return
            mode.blocks.leave(block)
            del self._blocks[block]
            if mode not in self._blocks.values():
                self._calls += mode.calls.copy() - self._starts.pop(mode, mode.calls)

    def report(self) -> dict[str, dict[str, int]]:
        """Return how often each op has been met, under "replaced", "safe" and "unsupported"."""
        with self._lock:
            calls = self._calls.copy()
            for mode, start in self._starts.items():
                calls += mode.calls.copy() - start
        counts = sorted(calls.items())
        return {kind: {name: n for (of, name), n in counts if of == kind} for kind in _KINDS}


class reproducible(Session):
    """Inside this block, torch gives the same bits for any order, thread count and machine.

    Each op is replaced by an exact form or a fixed recipe, or is safe as it stands, or is
    unsupported. Run the backward pass inside the block too. Other threads are not affected; for
    those, see `enable`. It also decorates a function, a generator or a coroutine.

    Args:
        unsupported: "raise" for a NotImplementedError that names such an op, or "warn" to warn
            once for each and run torch's own.
        allow: Names of unsupported ops, as in `report()`, that torch runs with no warning. Their
            bits can differ.

    >>> with rt.reproducible() as mode:
    ...     total = torch.tensor([1e8, 1.0, -1e8]).sum()
    >>> total, mode.report()["replaced"]
    (tensor(1.), {'aten.sum': 1})
    """

    def __init__(self, unsupported: str = "raise", *, allow: Iterable[str] = ()) -> None:
        super().__init__(unsupported, allow)

    def __reduce__(self) -> tuple[Any, ...]:
        """Copy or save a block, which a module may hold. The copy is not open."""
        state = {"_warns": self._policy.unsupported == "warn", "_allowed": self._policy.allowed}
        return reproducible, (), {**state, "_calls": self._calls}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__init__("warn" if state["_warns"] else "raise", state.get("_allowed", ()))
        self._calls += state["_calls"]

    def __enter__(self) -> Self:
        block = Block(self._policy, torch.is_grad_enabled())
        try:
            mode = threads.join()
            block.batch = mode.batch
            mode.blocks.enter(self._open(mode, block))
            return self
        except BaseException:
            self._close(block)
            threads.leave_if_idle()
            raise

    def _block_to_end(self) -> Block:
        """Return the task's own block if we can tell: a generator may end on another thread."""
        here = on_this_thread()
        nearer = [] if here is None else [*here.blocks.open, *here.blocks.of_this_task()]
        with self._lock:
            return [x for x in (*self._blocks, *nearer) if x in self._blocks][-1]

    def _end(self, block: Block, error: BaseException | None) -> None:
        mode = self._blocks.get(block)
        if isinstance(error, KeyboardInterrupt) and mode is not None and mode is on_this_thread():
            # It may have cut short the end of a block inside this one, torch's own included.
            interrupts.end_abandoned_blocks(error)
            torch.set_grad_enabled(block.had_grad)
            if mode.batch is not None and mode.batch is not block.batch:
                mode.batch.close()
        self._close(block)
        threads.leave_if_idle()

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        try:
            block = self._block_to_end()
            was_dropped = self._blocks[block] is on_this_thread() and not ABOVE_AUTOGRAD.is_on()
            self._end(block, error)
        except KeyboardInterrupt as interrupt:
            self._end(locals().get("block") or self._block_to_end(), interrupt)
            raise
        if late_faults.unsettled and error is None and current() is None:
            late_faults.raise_any(waits=True)
        if was_dropped and error is None:
            raise RuntimeError(
                "part of this reproducible() block ran plain torch: an inference_mode that began "
                "before it ended inside it, perhaps in another task. Enter reproducible() first."
            )

    def __call__(self, function: Function) -> Function:
        if inspect.isasyncgenfunction(function):
            raise TypeError(
                f"{function.__name__} is an asynchronous generator, which reproducible() cannot "
                "decorate; write `with reproducible():` inside it"
            )
        if not inspect.iscoroutinefunction(function):
            return compat.decorated_with(lambda: self, function)  # type: ignore[no-any-return]

        @functools.wraps(function)
        async def awaited(*arguments: Any, **options: Any) -> Any:
            with self:
                return await function(*arguments, **options)

        return awaited  # type: ignore[return-value]


def ensured() -> AbstractContextManager[object]:
    """Return a block that turns the mode on, or keeps the caller's policy if it is on already."""
    return contextlib.nullcontext() if current() else reproducible()
