"""Carries a setting into each thread that is started later.

Python's own hooks for a new thread belong to profilers and debuggers, so Thread.start is wrapped.
"""

import contextlib
import functools
import threading
from collections.abc import Callable

from reprosum.torch._host import patches

# Called by a thread that starts another, which then runs inside the context that it returns.
Follower = Callable[[], contextlib.AbstractContextManager[object]]

_followers: list[Follower] = []


def _with_followers(original: patches.Function) -> patches.Function:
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

    return start


def follow(follower: Follower) -> None:
    patches.wrap(patches.Patch.THREAD_START, _with_followers)
    _followers.append(follower)


def unfollow(follower: Follower) -> None:
    _followers.remove(follower)
