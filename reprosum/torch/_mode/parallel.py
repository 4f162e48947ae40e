"""What the mode changes in DistributedDataParallel and SyncBatchNorm."""

import contextlib
import inspect
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.distributed import GradBucket  # type: ignore[attr-defined]
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from reprosum._libraries.torch import compat
from reprosum._libraries.torch.compat import Arguments
from reprosum.torch._collectives import ddp_hook
from reprosum.torch._exact.ranks import Ranks
from reprosum.torch._exact.synced_norm import AcrossRanks
from reprosum.torch._host.patches import Function
from reprosum.torch._mode.dispatch import current, open_batch

_hooked: weakref.WeakSet[Any] = weakref.WeakSet()


def _exact_in_the_mode(group: Any, bucket: GradBucket) -> torch.futures.Future[torch.Tensor]:
    """Average a bucket exactly in the mode, and as DDP does outside: no hook can be removed."""
    return (allreduce_hook if current() is None else ddp_hook)(group, bucket)


def ddp_forward(original: Function, ddp: Any, /, *inputs: Any, **options: Any) -> Any:
    if open_batch() is not None:
        # The batch sums over the ranks itself, and some of them may have no part.
        if ddp.device_ids:
            given = inputs, options
            inputs, options = compat.tree_map_only(Tensor, lambda x: x.to(ddp.device), given)
        return ddp.module(*inputs, **options)
    if ddp not in _hooked:  # DDP would round each rank's share before the sum
        _hooked.add(ddp)
        with contextlib.suppress(RuntimeError):  # it has a hook of the user's
            if not ddp._comm_hooks:
                ddp.register_comm_hook(ddp.process_group, _exact_in_the_mode)
    return original(ddp, *inputs, **options)


def refuse_replicas(original: Function, /, *arguments: Any, **options: Any) -> Any:
    if mode := current():
        mode.refuse("nn.DataParallel", "for its sum over devices")
    return original(*arguments, **options)


class _Synced(TorchFunctionMode):
    def __init__(self, ranks: Ranks) -> None:
        super().__init__()
        self._ranks = ranks

    def __torch_function__(
        self, func: Any, types: object, args: Arguments = (), kwargs: Any = None
    ) -> Any:
        if func is not functional.batch_norm:
            return func(*args, **kwargs or {})
        x, mean, variance, *affine, is_training, momentum, epsilon = (
            inspect.signature(func).bind(*args, **kwargs).args
        )
        given = x, *affine, mean, variance, is_training, momentum, epsilon
        return AcrossRanks.apply(self._ranks, *given)[0]


def sync_batch_norm(_: object, module: Any, x: Tensor) -> Any:
    """Run SyncBatchNorm exactly. Inside global_batch(), any batch norm spans the ranks already."""
    is_synced = module.training and open_batch() is None
    ranks = Ranks(module.process_group, x.device) if is_synced else None
    with _Synced(ranks) if ranks and ranks.size > 1 else contextlib.nullcontext():
        return super(torch.nn.SyncBatchNorm, module).forward(x)
