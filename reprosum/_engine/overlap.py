"""Checks that an array can be updated in place."""

import numpy as np

from reprosum._engine.backends import backend_of
from reprosum._jobs.dtypes import AnyArray, Array


def _overlaps_itself(x: Array) -> bool:
    if x.flags.forc or x.size == 0:
        return False
    # Shift any two overlapping elements back until one has index 0 on the first axis where they
    # differ, and both have index 0 on the axes before it.
    while x.ndim:
        if np.shares_memory(x[:1], x[1:]):
            return True
        x = x[0, ...]
    return False


def shared_memory_error(name: str) -> ValueError:
    return ValueError(f"input shares memory with {name}; pass a copy of {name}")


def require_updatable(target: AnyArray, **others: AnyArray) -> None:
    memory_of = backend_of(target).memory_of
    target = memory_of(target)
    if not target.flags.writeable:
        raise ValueError("input is read-only, so it cannot be updated in place")
    if _overlaps_itself(target):
        raise ValueError(
            f"input overlaps itself (shape {target.shape}, strides {target.strides} bytes), "
            "so it cannot be updated in place; pass a copy"
        )
    for name, other in others.items():
        if np.shares_memory(target, memory_of(other)):
            raise shared_memory_error(name)
