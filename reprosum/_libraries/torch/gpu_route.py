"""Sends a call on CUDA tensors to the GPU's plans."""

import functools
from collections.abc import Callable
from typing import Any


@functools.cache
def _by_plans() -> Callable[..., Any]:
    from reprosum._libraries.torch import cuda_plans  # loads numba-cuda

    return cuda_plans.run


def run(function: Callable[..., Any], given: tuple[Any, ...], options: tuple[Any, ...]) -> Any:
    """Return function(*given, *options): a new tensor, or a tuple of those and of None.

    given holds plain tensors, None, and real numbers that the function only passes to a kernel.
    The function may take views and call `run`, but no op of torch's may write to what that gives.
    """
    if getattr(given[0] if given[0] is not None else given[1], "is_cuda", False):
        return _by_plans()(function, given, options)
    return function(*given, *options)
