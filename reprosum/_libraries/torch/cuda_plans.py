"""Lets a repeated call on CUDA tensors skip its Python."""

import functools
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from reprosum._core.elementwise.formula import Formula
from reprosum._core.elementwise.pooled import RowFormula
from reprosum._libraries.torch import compat
from reprosum._libraries.torch.cuda_tensors import TorchGpu
from reprosum.cuda.backend import plans, recording

_ALLOCATORS = {"empty", "empty_like", "empty_strided", "new_empty"}
_ALIASES = {"set_", "_unsafe_view"}
_IMMUTABLE = int, float, str, torch.dtype, Formula, RowFormula, FunctionType, type(None)


def _is_immutable(option: object) -> bool:
    if isinstance(option, _IMMUTABLE):
        return True
    return isinstance(option, tuple) and all(map(_is_immutable, option))


def _extent(x: Tensor) -> int:
    """Return how many elements' worth of memory x spans, gaps included."""
    return 1 + sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True))


def _addresses_of(x: Tensor) -> range:
    return range(x.data_ptr(), x.data_ptr() + _extent(x) * x.itemsize)


def _allocator_like(x: Tensor) -> Callable[[], Tensor]:
    """Return what allocates a tensor of x's form. It does not keep x alive."""
    form = tuple(x.shape), x.stride()
    return functools.partial(torch.empty_strided, *form, dtype=x.dtype, device=x.device)


def _is_view(out: Tensor | list[Tensor], x: Tensor) -> bool:
    """Say whether an op's result shares x's storage.

    By their schemas `to` and `reshape` give views, but they may copy.
    """
    first: Tensor = out[0] if isinstance(out, list) else out
    return first.untyped_storage().data_ptr() == x.untyped_storage().data_ptr()


class _Watcher(compat.DispatchMode):
    """Spoils a recording if an op of torch's reads or writes values.

    A plan repeats our launches alone. Whatever torch allocates becomes scratch, unless it is a
    result.
    """

    def __torch_dispatch__(
        self, op: compat.Op, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, recorded = op.overloadpacket.__name__, recording.current.recording
        assert recorded
        if op.namespace != "reprosum":
            if not (name in _ALLOCATORS or name in _ALIASES or op.is_view):
                recorded.spoil()
            out = op(*args, **kwargs)
            if name in _ALLOCATORS and out.is_cuda and out.numel():
                recorded.note_allocation(
                    out.untyped_storage(), out.data_ptr(), _extent(out) * out.itemsize
                )
            elif op.is_view and not _is_view(out, args[0]):
                recorded.spoil()
            return out
        compat.push_mode(self)
        try:
            return op._op_dk(compat.Key.CUDA, *args, **kwargs)
        finally:
            compat.pop_mode(None)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def _stand_ins(given: Sequence[Any]) -> tuple[list[Any], list[range]]:
    """Return operands to record with, which lie apart, and the addresses of each tensor.

    An address must tell which operand it is in. No value is read, so any memory will do.
    """
    regions: list[range] = []
    numbers, chosen = 0, list(given)
    for at, x in enumerate(given):
        if isinstance(x, Tensor):
            if any(plans.overlap(_addresses_of(x), region) for region in regions):
                chosen[at] = torch.empty_strided(
                    x.shape, x.stride(), dtype=x.dtype, device=x.device
                )
            regions.append(_addresses_of(chosen[at]))
        elif x is not None:
            chosen[at], numbers = plans.placeholder(numbers), numbers + 1
    return chosen, regions


def _prepare(
    gpu: TorchGpu, function: Callable[..., Any], given: tuple[Any, ...], options: tuple[Any, ...]
) -> Any:
    """Return the plan, whether the result is a tuple, and what allocates each of its members."""
    tensors, outs = [x for x in given if isinstance(x, Tensor)], []
    if not _is_immutable(options) or any(x.is_complex() or not x.numel() for x in tensors):
        return None
    chosen, regions = _stand_ins(given)

    def call() -> list[range]:
        compat.push_mode(_Watcher())
        try:
            outs.append(function(*chosen, *options))
        finally:
            compat.pop_mode(None)
        results = [x for x in members() if x is not None]
        if not all(0 < x.numel() == _extent(x) for x in results):
            raise recording.Unplannable
        return list(map(_addresses_of, results))

    def members() -> Sequence[Tensor | None]:
        return outs[0] if isinstance(outs[0], tuple) else outs

    plan = plans.record(gpu, call, regions, sum(x is not None for x in given) - len(tensors))
    if plan is None:
        return None
    allocators = [None if x is None else _allocator_like(x) for x in members()]
    return plan, isinstance(outs[0], tuple), allocators


def run(function: Callable[..., Any], given: tuple[Any, ...], options: tuple[Any, ...]) -> Any:
    """Do as gpu_route.run, from a plan if the call has been seen before."""
    key, starts, numbers, found = [function, options, *map(type, options)], [], [], None
    try:
        for x in given:
            if isinstance(x, Tensor):
                if not x.is_cuda or x.is_neg():
                    raise TypeError
                key += x.shape, x.stride(), x.dtype, x.device
                starts.append((tensor := x).data_ptr())
            elif x is None:
                key.append(None)
            else:
                key.append(float)
                numbers.append(float(x))
    except (RuntimeError, TypeError):  # sparse or nested, or a complex number
        starts = [0]
    if 0 not in starts and not recording.current.recording:
        gpu = TorchGpu(tensor)
        found = plans.known(gpu, tuple(key), _prepare, function, given, options)
    if found is None:
        return function(*given, *options)
    (plan, is_tuple, allocators), outs = found, []
    for allocate in allocators:
        outs.append(out := allocate and allocate())
        if allocate:
            starts.append(out.data_ptr())
    if not plan.run(gpu, starts, numbers):
        return function(*given, *options)
    return tuple(outs) if is_tuple else out
