"""Lets the mode's rules check values on a GPU without waiting for it.

A kernel leaves its fault in the GPU's mailbox. The mode looks there after each op, and so before
any result that was fetched is used. It waits when a backward pass or a block ends.
"""

import threading

import torch


class _PerThread(threading.local):
    is_in_rule = False


thread = _PerThread()
unsettled: set[int] = set()  # the GPUs with checks that may not have run yet


def raise_any(waits: bool) -> None:
    """Call this only if some GPU is unsettled."""
    from reprosum.cuda import backend as cuda

    if torch.cuda.is_current_stream_capturing():
        return
    for ordinal in list(unsettled):
        if waits:
            unsettled.discard(ordinal)
        (cuda.wait_for_faults if waits else cuda.raise_posted_fault)(ordinal)
