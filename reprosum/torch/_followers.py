"""Carries a setting into each thread that is started later.

Python's own hooks for a new thread belong to profilers and debuggers, so Thread.start is wrapped.
"""

import contextlib
import functools
import threading
from collections.abc import Callable

# Called by a thread that starts another, which then runs inside the context that it returns.
Follower = Callable[[], contextlib.AbstractContextManager[object]]

_followers: list[Follower] = []


@functools.cache
def _wrap_start() -> None:
    """It is never unwrapped, which would undo any wrapper that was put on since."""
    original = threading.Thread.start

    @functools.wraps(original)
    def start(thread: threading.Thread) -> None:
        contexts, run = [follower() for follower in _followers], thread.run

        def run_inside() -> None:
            del thread.run  # this closure would keep the thread alive
            with contextlib.ExitStack() as stack:
                for context in contexts:
                    stack.enter_context(context)
                run()

        if contexts and thread.ident is None:
            thread.run = run_inside  # type: ignore[method-assign]
        original(thread)

    threading.Thread.start = start  # type: ignore[method-assign, assignment]


def follow(follower: Follower) -> None:
    _wrap_start()
    _followers.append(follower)


def unfollow(follower: Follower) -> None:
    _followers.remove(follower)
