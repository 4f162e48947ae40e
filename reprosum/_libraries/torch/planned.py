"""Makes a repeated call on CPU tensors a lookup and one kernel.

The third call with the same shapes, strides, dtypes and options is recorded, on copies. Later ones
replay that, and take the ordinary route if it leaves an output open.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from reprosum._libraries.torch import tensors as views
from reprosum._libraries.torch.signatures import (
    addresses_of,
    allocator_like,
    extent,
    is_dense,
    is_immutable,
)
from reprosum.cpu.runtime import plans, pool, recording

CALLS_BEFORE_PLANNING = 2
# Larger calls gain nothing, and their results are better off in NumPy's huge pages.
MAX_OPERAND_BYTES, MAX_RESULT_BYTES = 64 << 20, 16 << 20
_MAX_ENTRIES = 4096
# A result this small is kept as a model, since empty_like is the quickest way to allocate.
_MAX_MODEL_BYTES = 16 << 10
_MAX_WAIT, _RECORD_AGAIN_FROM = 1 << 10, 15


class _Entry:
    """After a failure it waits twice as long as the last time, so hard data costs little more."""

    __slots__ = "allocate", "is_single", "patience", "plan", "wait"

    def __init__(self) -> None:
        self.plan: plans.Plan | None = None
        self.allocate: Callable[[], Any]
        self.wait, self.patience, self.is_single = CALLS_BEFORE_PLANNING, 0, True

    def fail(self) -> None:
        self.wait, self.patience = self.patience, min(2 * self.patience + 1, _MAX_WAIT)
        if self.wait >= _RECORD_AGAIN_FROM:  # this data may have a plan of its own
            self.plan = None


entries: dict[Any, _Entry] = {}
pool.on_change.append(entries.clear)


def _copy(x: Tensor) -> Tensor:
    flat = x.detach().as_strided((extent(x),), (1,)).clone()
    return flat.as_strided(x.shape, x.stride())


def _can_be_a_result(x: Tensor) -> bool:
    return is_dense(x) and x.nbytes <= MAX_RESULT_BYTES


def _bytes_of(x: Tensor) -> Any:
    return views.to_numpy(x.as_strided((x.numel(),), (1,))).view(np.uint8)


def _allocator(x: Tensor | None) -> Callable[[], Tensor | None]:
    if x is None:
        return type(None)
    if x.nbytes <= _MAX_MODEL_BYTES:
        return functools.partial(torch.empty_like, x)
    return allocator_like(x)


def _record(entry: _Entry, function: Callable[..., Any], given: Any, options: Any) -> None:
    tensors = [x for x in given if isinstance(x, Tensor)]
    is_plain = all(x.numel() and x.data_ptr() and not x.is_complex() for x in tensors)
    if not is_plain or sum(extent(x) * x.itemsize for x in tensors) > MAX_OPERAND_BYTES:
        entry.wait = 1 << 62
        return
    numbers = iter(plans.PLACEHOLDERS)
    copies = [
        _copy(x) if isinstance(x, Tensor) else x if x is None else next(numbers) for x in given
    ]

    def call() -> Any:
        out = function(*copies, *options)
        entry.is_single = isinstance(out, Tensor)
        results = [out] if entry.is_single else out or []
        if not all(x is None or _can_be_a_result(x) for x in results):
            return []
        each = [_allocator(x) for x in results]
        entry.allocate = each[0] if entry.is_single else lambda: tuple(map(operator.call, each))
        return [_bytes_of(x) for x in results if x is not None]

    entry.plan = plans.record(call, [addresses_of(x) for x in copies if isinstance(x, Tensor)])


def _run_as_a_step(function: Callable[..., Any], given: Any, options: Any) -> Any:
    """While a larger call is recorded, this one's result may be that one's scratch."""
    out, recorded = function(*given, *options), recording.current()
    if recorded is not None and isinstance(out, Tensor) and _can_be_a_result(out):
        recorded.scratch.append(_bytes_of(out))
    return out


@functools.cache
def _on_a_gpu() -> Callable[..., Any]:
    from reprosum._libraries.torch import cuda_plans  # loads numba-cuda

    return cuda_plans.run


def run(function: Callable[..., Any], given: tuple[Any, ...], options: tuple[Any, ...]) -> Any:
    """Return function(*given, *options): a new tensor, or a tuple of those and of None.

    given holds plain tensors, None, and real numbers that the function only passes to a kernel.
    The function may take views and call `run`, but no op of torch's may write to what that gives.
    """
    if getattr(given[0] if given[0] is not None else given[1], "is_cuda", False):
        return _on_a_gpu()(function, given, options)
    key, addresses, numbers = [function, options, *map(type, options)], [], []
    try:
        for x in given:
            if isinstance(x, Tensor):
                if not x.is_cpu or x.is_neg():
                    raise TypeError
                key += x.shape, x.stride(), x.dtype
                addresses.append(x.data_ptr())
            elif x is None:
                key.append(None)
            else:
                key.append(float)
                numbers.append(float(x))
        entry = entries.get(signature := tuple(key))
    except (RuntimeError, TypeError):  # sparse or nested, a complex number, an unhashable option
        signature, entry = (), None
    if not signature:
        return function(*given, *options)
    if recording.under_way:
        return _run_as_a_step(function, given, options)
    if entry is None:
        if not is_immutable(options):
            return function(*given, *options)
        if len(entries) >= _MAX_ENTRIES:
            entries.clear()
        entry = entries[signature] = _Entry()
    if entry.wait > 0:
        entry.wait -= 1
        return function(*given, *options)
    if entry.plan is None:
        out = function(*given, *options)  # any error is about the caller's own operands
        _record(entry, function, given, options)
        if entry.plan is None and entry.wait <= 0:
            entry.patience = 4 * entry.patience + 4
            entry.wait = entry.patience
        return out
    out, known = entry.allocate(), plans.PLACEHOLDERS
    if entry.is_single:
        addresses.append(out.data_ptr())
    else:
        addresses += [x.data_ptr() for x in out if x is not None]
    is_done = entry.plan.run(addresses, (*numbers, *known[len(numbers) :]) if numbers else known)
    if is_done:
        entry.patience >>= 1
        return out
    if is_done is not None:
        entry.fail()
    return function(*given, *options)
