"""Puts the calling thread in the mode, and takes it out."""

from typing import Any

import torch

from reprosum._libraries.torch import compat
from reprosum.torch._host import interrupts
from reprosum.torch._host.dispatch_keys import ABOVE_AUTOGRAD
from reprosum.torch._mode import above_autograd, overrides  # noqa: F401
from reprosum.torch._mode.dispatch import Dispatcher, adapt_torchvision, on_this_thread


def _users_modes() -> list[Any]:
    return [x for x in compat.mode_stack() if not (x.is_infra_mode() or isinstance(x, Dispatcher))]


def _restack(ours: Dispatcher, is_on: bool, others: list[Any]) -> None:
    """Turn our mode on or off in this thread.

    Ours goes below the user's other modes, so that they see torch's ops and not our rules'.
    """
    overrides.installed.set_user(ours, is_on)
    for _ in [x for x in compat.mode_stack() if not x.is_infra_mode()]:
        compat.pop_mode(None)
    staying = [ours, *others] if is_on else others
    for mode in staying:
        compat.push_mode(mode)
    ABOVE_AUTOGRAD.turn(is_on)
    # With a thread for each device, gradients that meet would be added in the order of arrival.
    torch.autograd.set_multithreading_enabled(ours.had_autograd_threads and not is_on)
    # Code that was compiled earlier is passed over while this is set.
    compat.pass_over_compiled(not all(mode.ignore_compile_internals() for mode in staying))
    # fullgraph=True raises if nothing was compiled, unless a count is already under way.
    compat.count_compiled_frames(0 if is_on else -1)


def join() -> Dispatcher:
    """Return this thread's dispatcher, which does nothing until a block is open in it."""
    mode = on_this_thread()
    if mode is None:
        adapt_torchvision()
        interrupts.finish(_restack, mode := Dispatcher(), True, _users_modes())
    return mode


def leave_if_idle() -> None:
    """Drop this thread's dispatcher if no block is open. Only the thread itself can do that."""
    mode = on_this_thread()
    if mode is not None and not mode.blocks.open:
        mode.watch_newest()
        interrupts.finish(_restack, mode, False, _users_modes())
