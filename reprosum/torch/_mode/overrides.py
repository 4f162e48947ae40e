"""Choices that torch makes in Python, by device or out of the dispatcher's sight.

Each is wrapped while any thread is in the mode, and stays torch's own for the threads that are not.
"""

import contextlib
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.optim.swa_utils
from torch.optim import optimizer

from reprosum._libraries.torch import compat
from reprosum.torch._mode import adam, parallel, unfused
from reprosum.torch._mode.dispatch import current, in_the_mode
from reprosum.torch._mode.routes import BUILT_FROM_OPS, route_of
from reprosum.torch._ops import captures

# Scripted functions whose cached plan of execution was made in the mode.
_unoptimised: weakref.WeakSet[Any] = weakref.WeakSet()


def _run_script(original: Any, function: Any, /, *arguments: Any, **options: Any) -> Any:
    """TorchScript's optimiser fuses ops into kernels below the mode, and has its own gradients."""
    if function not in _unoptimised:
        _forget_plan(function)
        _unoptimised.add(function)
    with torch.jit.optimized_execution(False):  # type: ignore[attr-defined]
        return original(function, *arguments, **options)


def _forget_plan(function: Any) -> None:
    with contextlib.suppress(RuntimeError):  # the legacy executor keeps its plans apart already
        function._debug_flush_compilation_cache()


def _decompose(_: Any, op: Any, /, *arguments: Any, **options: Any) -> Any:
    """Another mode, such as FlopCounterMode, must not swap our recipe for its pieces."""
    mode, route = current(), route_of(op)
    if mode is None or route.way not in BUILT_FROM_OPS:
        return NotImplemented
    return mode.decompose(op, route, arguments, options)


def _interpolate(_: Any, x: torch.Tensor, *options: Any) -> Any:
    name = {3: "linear1d", 4: "bilinear2d", 5: "trilinear3d"}[x.ndim]
    return getattr(torch.ops.aten, f"upsample_{name}").vec(x, *options)


def _max_pool(_: Any, *arguments: Any) -> Any:
    return torch.ops.aten.max_pool3d_with_indices(*arguments)


def _in_a_batch(replacement: Callable[..., Any]) -> Callable[..., Any]:
    """The replacement gets the open global_batch()'s recorder first."""

    def either(original: Any, /, *arguments: Any, **options: Any) -> Any:
        batch = getattr(current(), "batch", None)
        if batch is None:
            return original(*arguments, **options)
        return replacement(batch, original, *arguments, **options)

    return either


def _verify_batch_size(batch: Any, original: Any, size: Any) -> None:
    """One value per channel is enough if other ranks have more."""
    if batch.state.ranks.size == 1:
        original(size)


# (owner, name, what runs in the mode). That gets the original, and then its arguments.
_OVERRIDES: list[tuple[Any, str, Callable[..., Any]]] = [
    # The transformer layers' fused inference.
    (torch.backends.mha, "get_fastpath_enabled", lambda _: False),
    # With foreach left alone, optimisers and weight averaging take other formulas on a GPU.
    (optimizer, compat.FOREACH_DEVICES, lambda _: []),
    (torch.optim.swa_utils, compat.FOREACH_DEVICES, lambda _: []),
    # So do these, under torch.use_deterministic_algorithms.
    (compat.decompositions, "_upsample_linear_vec", _interpolate),
    (
        compat.decompositions,
        "_replication_pad",
        lambda _, x, pad: compat.plain_pad(x, pad, "replicate"),
    ),
    (compat.decompositions, "max_pool3d_with_indices", _max_pool),
    # It lays out the weights for cuDNN, which the mode does not use.
    (torch.nn.RNNBase, "flatten_parameters", lambda *_: None),
    (torch.cuda.CUDAGraph, "capture_begin", captures.begin),
    (torch.ScriptFunction, "__call__", _run_script),
    (torch.ScriptMethod, "__call__", _run_script),
    (compat.OpOverload, "decompose", _decompose),
    *((*each, unfused.step) for each in compat.FUSED_STEPS),
    (
        torch.autograd,
        "_engine_run_backward",
        _in_a_batch(lambda x, *a, **k: x.run_backward(*a, **k)),
    ),
    (torch.nn.parallel.DistributedDataParallel, "forward", parallel.ddp_forward),
    # That would refuse SyncBatchNorm on the CPU.
    (torch.nn.parallel.DistributedDataParallel, "_passing_sync_batchnorm_handle", lambda *_: None),
    (torch.nn.functional, "_verify_batch_size", _in_a_batch(_verify_batch_size)),
    (torch.nn.SyncBatchNorm, "forward", parallel.sync_batch_norm),
    # This one changes no bit. It only saves time.
    (*compat.ADAM, adam.step),
]


class _Installed:
    def __init__(self) -> None:
        self.lock, self.users = threading.Lock(), 0
        self.originals: list[tuple[Any, str, Any]] = []

    def acquire(self) -> None:
        with self.lock:
            self.users += 1
            if self.users > 1:
                return
            present = [each for each in _OVERRIDES if hasattr(*each[:2])]  # by torch's release
            # torch.compile runs eagerly while the flags are set. torch itself saves and restores
            # them block by block, which goes wrong when threads overlap.
            changes = [(compat.dispatch_modes, flag, True) for flag in compat.MODE_FLAGS]
            changes += [(x, name, in_the_mode(getattr(x, name), f)) for x, name, f in present]
            self.originals = [(owner, name, vars(owner)[name]) for owner, name, _ in changes]
            for change in changes:
                setattr(*change)

    def release(self) -> None:
        with self.lock:
            self.users -= 1
            if self.users:
                return
            for original in self.originals:
                setattr(*original)
            while _unoptimised:
                _forget_plan(_unoptimised.pop())


installed = _Installed()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: setattr(installed, "lock", threading.Lock()))
