"""Batch norm under global_batch."""

import functools
from collections.abc import Callable
from typing import Any

from reprosum._libraries.torch import compat
from reprosum._libraries.torch.compat import Arguments, Op
from reprosum.torch._batch.state import State
from reprosum.torch._exact.synced_norm import AcrossRanks
from reprosum.torch._host.bookkeeping import tensors_in

ONE_PART = (
    "batch norm in training needs the whole batch at once, since each sample's result depends on "
    "all the others, but this rank has more than one part. Give each rank one part, or put the "
    "layer in eval(), or use group or layer norm"
)


def _without_rows(state: State, x: Any, *rest: Any) -> Any:
    _, *statistics = AcrossRanks.apply(state.ranks, x[:0], *rest)
    return x.clone(), *statistics


def runner(state: State, op: Op, arguments: Arguments) -> Callable[..., Any]:
    """Return what runs this call of native_batch_norm."""
    x, is_training = arguments[0], arguments[5]
    if not is_training or state.is_in_instance_norm or state.provenance.is_shared(x):
        return op  # type: ignore[no-any-return]
    if state.is_filling_in:
        return functools.partial(_without_rows, state)
    if state.parts and compat.running_node() is None:  # a checkpoint's second run is no new part
        raise RuntimeError(ONE_PART)
    state.has_batch_norm = True
    state.running_statistics += tensors_in(arguments[3:5])
    return op if state.ranks.size == 1 else functools.partial(AcrossRanks.apply, state.ranks)
