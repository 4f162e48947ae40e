"""Puts the calling thread in the mode, and takes it out."""

from reprosum._libraries.torch import compat
from reprosum.torch._dispatch_keys import ABOVE_AUTOGRAD
from reprosum.torch._mode import above_autograd, overrides  # noqa: F401
from reprosum.torch._mode.dispatch import Dispatcher, on_this_thread


def _restack(leaving: Dispatcher | None, entering: Dispatcher | None) -> None:
    """Ours goes below the user's other modes, so that they see torch's ops and not our rules'."""
    modes = [x for x in compat.mode_stack() if not x.is_infra_mode()]
    for _ in modes:
        compat.pop_mode(None)
    staying = [x for x in (entering, *modes) if x is not None and x is not leaving]
    for mode in staying:
        compat.push_mode(mode)
    ABOVE_AUTOGRAD.turn(entering is not None)
    # Code that was compiled earlier is passed over while this is set.
    compat.pass_over_compiled(not all(mode.ignore_compile_internals() for mode in staying))
    # fullgraph=True raises if nothing was compiled, unless a count is already under way.
    compat.count_compiled_frames(-1 if entering is None else 0)


def join() -> Dispatcher:
    """Return this thread's dispatcher, which does nothing until a block is open in it."""
    mode = on_this_thread()
    if mode is None:
        overrides.installed.acquire()
        _restack(None, mode := Dispatcher())
    return mode


def leave_if_idle(mode: Dispatcher) -> None:
    """Only a thread itself can drop its dispatcher."""
    if mode.blocks.open or mode is not on_this_thread():
        return
    mode.watch_newest()
    _restack(mode, None)
    overrides.installed.release()
