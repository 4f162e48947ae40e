"""Puts the calling thread in the mode, and takes it out."""

import torch
from torch._C._dynamo import eval_frame
from torch._C._dynamo.guards import set_is_in_mode_without_ignore_compile_internals
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from reprosum.torch._dispatch_keys import ABOVE_AUTOGRAD
from reprosum.torch._mode import above_autograd, overrides  # noqa: F401
from reprosum.torch._mode.dispatch import Dispatcher, on_this_thread


def _restack(leaving: Dispatcher | None, entering: Dispatcher | None) -> None:
    """Ours goes below the user's other modes, so that they see torch's ops and not our rules'."""
    modes = [x for x in _get_current_dispatch_mode_stack() if not x.is_infra_mode()]
    for _ in modes:
        torch._C._pop_torch_dispatch_stack(None)
    staying = [x for x in (entering, *modes) if x is not None and x is not leaving]
    for mode in staying:
        torch._C._push_on_torch_dispatch_stack(mode)
    ABOVE_AUTOGRAD.turn(entering is not None)
    # Code that was compiled earlier is passed over while this is set.
    set_is_in_mode_without_ignore_compile_internals(
        not all(mode.ignore_compile_internals() for mode in staying)
    )
    # From torch 2.12, fullgraph=True raises if nothing was compiled, unless a count is under way.
    if count_frames := getattr(eval_frame, "set_fullgraph_compiled_frame_count", None):
        count_frames(-1 if entering is None else 0)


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
