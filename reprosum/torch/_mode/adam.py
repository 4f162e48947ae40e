"""Sends ordinary parameters of Adam and AdamW through one kernel instead of nine ops."""

import collections
import functools
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from reprosum._core.elementwise import chains
from reprosum._engine.backends import backend_of
from reprosum._libraries.torch import compat, registry
from reprosum._libraries.torch.memory import PLAIN_TYPES
from reprosum._libraries.torch.tensors import view_of
from reprosum.torch._host.dtensors import is_sharded, local
from reprosum.torch._mode import dispatch, hooks

# A weight, its gradient, mean and square; its step counter.
_Group = tuple[Sequence[Tensor], Tensor]

_DTYPES = torch.float32, torch.float64
_TESTED = "2.13.", "2.14."
_VARIANTS = "amsgrad", "maximize", "capturable", "differentiable", "has_complex"
_NUMBERS = "lr", "beta1", "beta2", "eps", "weight_decay"
_KNOWN = {*_VARIANTS, *_NUMBERS, "decoupled_weight_decay", "grad_scale", "found_inf"}
_REPLACED = "aten.lerp_", "aten.addcmul_", "aten.sqrt", "aten.div", "aten.addcdiv_"


def _are_usual(options: dict[str, Any]) -> bool:
    return (
        options.keys() == _KNOWN
        and not any(options[name] for name in _VARIANTS)
        and options["grad_scale"] is options["found_inf"] is None
        and all(isinstance(options[name], int | float) for name in _NUMBERS)
    )


def _fits(tensors: Sequence[Tensor]) -> bool:
    """Say whether the kernel can take these tensors."""
    first = tensors[0]
    for x in tensors:
        if type(x) not in PLAIN_TYPES or x.layout is not torch.strided or x.is_nested:
            return False
        if not (x.is_cpu or x.is_cuda) or x.is_inference() or x.is_neg() or not x.is_contiguous():
            return False
        if x.shape != first.shape or x.dtype is not first.dtype:
            return False
        if x.get_device() != first.get_device():
            return False
    a, b, c, d = sorted([x.data_ptr() for x in tensors])
    return a > 0 < x.nbytes <= min(b - a, c - b, d - c) and x.dtype in _DTYPES


def _shards(tensors: Any) -> Any:
    """Return the shards of DTensors of one layout, which will do as Adam is elementwise."""
    if not all(map(is_sharded, tensors)) or len({x.placements for x in tensors}) > 1:
        return tensors
    return tuple(map(local, tensors))


def _numbers(step: float, options: dict[str, Any]) -> chains.Numbers:
    lr, beta1, beta2, eps, decay = (options[name] for name in _NUMBERS)
    decays = (1 - lr * decay, 0) if options["decoupled_weight_decay"] else (1, decay)
    numbers = *decays, beta1, beta2, (1 - beta2**step) ** 0.5, eps, lr / (1 - beta1**step)
    return chains.Numbers(*map(float, numbers))


def _counted(counters: list[Tensor]) -> list[float]:
    """Add one to each. With fused=True they are on the GPU, where one wait does for all."""
    if len(counters) == 1 or any(x.is_cpu or x.device != counters[0].device for x in counters):
        return [x.add_(1).item() for x in counters]
    torch.ops.aten._foreach_add_(counters, 1)
    return torch.stack(counters).tolist()


def _fused(groups: Sequence[_Group], options: dict[str, Any]) -> None:
    alike = collections.defaultdict(list)
    with compat.without_python_dispatch():
        for (tensors, _), step in zip(groups, _counted([x for _, x in groups]), strict=True):
            alike[step, tensors[0].dtype, tensors[0].get_device()].append([*map(view_of, tensors)])
            torch.autograd.graph.increment_version([tensors[0], *tensors[2:]])
        for (step, *_), lists in alike.items():
            numbers, backend = _numbers(step, options), backend_of(lists[0][0])
            backend.run_chain_on_each(chains.adam, lists, numbers)


@functools.cache
def _agrees(original: Callable[..., None]) -> bool:
    """Say whether this release of torch takes the steps that the kernel does."""
    if original.__module__ == "torch.optim.adam" and torch.__version__.startswith(_TESTED):
        return True  # which spares the first step compiling the separate ops
    mode = dispatch.current()
    assert mode is not None
    calls, results = mode.calls.copy(), []
    options: dict[str, Any] = dict.fromkeys(_KNOWN) | dict.fromkeys(_VARIANTS, False)
    options.update(zip(_NUMBERS, (0.3, 0.9, 0.7, 0.1, 0.3), strict=True))
    for options["decoupled_weight_decay"] in False, True:
        values = torch.arange(1, 1025, dtype=torch.float32, device="cpu").reshape(4, -1) / 777
        ours, theirs, two = values.clone(), values.clone(), values.new_full((), 2)
        _fused([(tuple(ours), two.clone())], options)
        original(*[[x] for x in theirs], [], [two], **options)
        results.append(torch.equal(ours, theirs))
    mode.calls = calls
    return all(results)


def step(original: Callable[..., None], *lists: list[Tensor], **options: Any) -> None:
    """Take a step of Adam, by the kernel where it can.

    The lists are of weights, gradients, means, squares, greatest squares and step counters.
    """
    is_unwatched = registry.is_only_our_mode_on() and not compat.has_function_mode()
    is_unwatched &= not (hooks.observers or torch.is_grad_enabled())
    mode = dispatch.current()
    if not (
        mode and is_unwatched and len(lists) == 6 and _are_usual(options) and _agrees(original)
    ):
        original(*lists, **options)
        return
    groups = zip(map(_shards, zip(*lists[:4], strict=True)), lists[5], strict=True)
    for fits, run in groupby(groups, lambda group: _fits(group[0])):
        if fits:
            _fused(taken := list(run), options)
            mode.calls.update({("replaced", name): len(taken) for name in _REPLACED})
        else:
            for tensors, counter in run:
                original(*[[x] for x in tensors], [], [counter], **options)
