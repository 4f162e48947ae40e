"""Choices that torch makes in Python, by device or out of the dispatcher's sight.

Each is wrapped while any thread is in the mode, and stays torch's own for the threads that are not.
"""

import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.optim.swa_utils
import torch.utils.checkpoint
from torch.optim import optimizer

from reprosum._libraries.torch import compat, late_faults
from reprosum._libraries.torch.compat import Op
from reprosum.torch._host.patches import Function
from reprosum.torch._mode import adam, checkpoints, functional, parallel, unfused
from reprosum.torch._mode.dispatch import current, in_the_mode, open_batch
from reprosum.torch._mode.routes import BUILT_FROM_OPS, route_of
from reprosum.torch._ops import captures

# Scripted functions whose cached plan of execution was made in the mode.
_unoptimised: weakref.WeakSet[Any] = weakref.WeakSet()


def _run_script(original: Function, function: Any, /, *arguments: Any, **options: Any) -> Any:
    """Run a scripted function unoptimised.

    TorchScript's optimiser fuses ops into kernels below the mode, and has its own gradients.
    """
    if function not in _unoptimised:
        _forget_plan(function)
        _unoptimised.add(function)
    with torch.jit.optimized_execution(False):  # type: ignore[attr-defined]
        return original(function, *arguments, **options)


def _forget_plan(function: Any) -> None:
    with contextlib.suppress(RuntimeError):  # the legacy executor keeps its plans apart already
        function._debug_flush_compilation_cache()


def _decompose(_: object, op: Op, /, *arguments: Any, **options: Any) -> Any:
    """Decompose an op as we do, so that a mode such as FlopCounterMode keeps our recipe."""
    mode, route = current(), route_of(op)
    if mode is None or route.way not in BUILT_FROM_OPS:
        return NotImplemented
    return mode.decompose(op, route, arguments, options)


def _interpolate(_: object, x: torch.Tensor, *options: Any) -> Any:
    name = {3: "linear1d", 4: "bilinear2d", 5: "trilinear3d"}[x.ndim]
    return getattr(torch.ops.aten, f"upsample_{name}").vec(x, *options)


def _max_pool(_: object, *arguments: Any) -> Any:
    return torch.ops.aten.max_pool3d_with_indices(*arguments)


def _run_backward(engine: Function, /, *arguments: Any, **options: Any) -> Any:
    """Run backward() on this thread, though the user may have turned autograd's on again."""
    batch = open_batch()
    run = engine if batch is None else functools.partial(batch.run_backward, engine)
    with torch.autograd.set_multithreading_enabled(False):
        out = run(*arguments, **options)
    if late_faults.unsettled and compat.running_node() is None:
        late_faults.raise_any(waits=True)  # before an optimiser can use the gradients
    return out


def _seed(original: Function, seed: int) -> None:
    """The mode draws from the CPU's generator on every device."""
    original(seed)
    torch.default_generator.manual_seed(int(seed))


def _verify_batch_size(original: Function, size: Sequence[int]) -> None:
    """Run torch's check, unless other ranks may have more values for each channel."""
    batch = open_batch()
    if batch is None or not batch.spans_ranks:
        original(size)


_SEEDERS = "manual_seed", "manual_seed_all"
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
    *((x, name, _seed) for x in (torch.cuda, torch.cuda.random) for name in _SEEDERS),
    (torch.ScriptFunction, "__call__", _run_script),
    (torch.ScriptMethod, "__call__", _run_script),
    (compat.OpOverload, "decompose", _decompose),
    *((*each, unfused.step) for each in compat.FUSED_STEPS),
    (*compat.FUNC_GRAD, functional.grad_and_value),
    (torch.autograd, "_engine_run_backward", _run_backward),
    *((owner, "get_rng_state", checkpoints.get_state) for owner in (torch, torch.random)),
    *((owner, "set_rng_state", checkpoints.set_state) for owner in (torch, torch.random)),
    (torch.utils.checkpoint.CheckpointFunction, "forward", checkpoints.keep_function),
    (compat.CheckpointFrame, "__init__", checkpoints.keep_function),
    # Copies of a model on several devices have their gradients added outside the dispatcher.
    (torch.nn.DataParallel, "forward", parallel.refuse_replicas),
    (torch.nn.parallel.comm, "reduce_add", parallel.refuse_replicas),
    (torch.nn.parallel.comm, "reduce_add_coalesced", parallel.refuse_replicas),
    (torch.nn.parallel.DistributedDataParallel, "forward", parallel.ddp_forward),
    # That would refuse SyncBatchNorm on the CPU.
    (torch.nn.parallel.DistributedDataParallel, "_passing_sync_batchnorm_handle", lambda *_: None),
    (torch.nn.functional, "_verify_batch_size", _verify_batch_size),
    (torch.nn.SyncBatchNorm, "forward", parallel.sync_batch_norm),
    # This one changes no bit. It only saves time.
    (*compat.ADAM, adam.step),
]
_TOO_NEW = ["max_pool3d_with_indices"] if torch.__version__ < "2.13" else []


def _changes() -> list[tuple[Any, str, Any]]:
    """Return each attribute to set, or raise if torch lacks one.

    A function that torch has renamed would go back to its own ways in silence.
    """
    wanted = [x for x in _OVERRIDES if x[1] not in _TOO_NEW]
    if lost := [f"{owner.__name__}.{name}" for owner, name, _ in wanted if name not in vars(owner)]:
        compat.refuse_without(lost)
    # torch.compile runs eagerly while the flags are set. torch itself saves and restores them
    # block by block, which goes wrong when threads overlap.
    flags = [(compat.dispatch_modes, flag, True) for flag in compat.MODE_FLAGS]
    return [*flags, *((x, name, in_the_mode(getattr(x, name), f)) for x, name, f in wanted)]


class _Installed:
    def __init__(self) -> None:
        self.lock, self.users = threading.RLock(), set[Any]()
        self.originals: dict[tuple[Any, str], Any] = {}

    def _restore(self) -> None:
        for (owner, name), original in self.originals.items():
            setattr(owner, name, original)
        self.originals = {}

    def set_user(self, user: object, is_using: bool) -> None:
        """Keep the overrides on while they have users. A repeat completes an interrupted call."""
        with self.lock:
            if is_using and not self.users:
                self._restore()
                for owner, name, changed in _changes():
                    self.originals[owner, name] = vars(owner)[name]
                    setattr(owner, name, changed)
            (self.users.add if is_using else self.users.discard)(user)
            if not self.users:
                self._restore()
                while _unoptimised:
                    _forget_plan(_unoptimised.pop())


installed = _Installed()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: setattr(installed, "lock", threading.RLock()))
