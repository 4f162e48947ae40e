"""Remembers which part of a DTensor a plain tensor is, after to_local() and the ops that follow.

Tensor parallelism runs attention on such tensors. Their random numbers must still follow global
positions, and an uneven one must get its true size back in from_local().
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Placement, Shard
from torch.utils.weak import WeakIdKeyDictionary

from reprosum._libraries.torch import compat
from reprosum._libraries.torch.compat import Arguments, Op
from reprosum.torch._host.bookkeeping import tensors_in
from reprosum.torch._host.patches import Function, Patch
from reprosum.torch._mode import dispatch
from reprosum.torch._ops import keys
from reprosum.torch._sharded import labels, layouts
from reprosum.torch._sharded.layouts import ShardRange

Ranges = tuple[ShardRange, ...] | None  # None if we have lost track

_RESHAPES = {"view", "_unsafe_view", "reshape", "_reshape_alias", "unsqueeze", "squeeze"}
_DRAWING = {*labels.ELEMENTWISE_DRAWS, "dropout", "scaled_dot_product_attention"}


def _reshaped(
    held: ShardRange, old: Sequence[int], new: Sequence[int], is_unsqueezed_at: int | None
) -> ShardRange | None:
    """Return a range after a reshape, or None unless it stays the outermost factor of an axis."""
    if is_unsqueezed_at is not None:
        return held._replace(axis=held.axis + (is_unsqueezed_at <= held.axis))
    before, size = math.prod(old[: held.axis]), old[held.axis]
    found = [at for at in range(len(new)) if math.prod(new[:at]) == before]
    if held.axis in found and old[: held.axis] == new[: held.axis]:
        found = [held.axis]
    for axis in [at for at in found if new[at] == size] or [at for at in found if new[at] > 1]:
        if new[axis] == size:
            return held._replace(axis=axis)
        if size and not (held.start * new[axis] % size or held.total * new[axis] % size):
            return ShardRange(axis, held.start * new[axis] // size, held.total * new[axis] // size)
    return None


def _moved(
    held: ShardRange, name: str, x: Tensor, out: Tensor, arguments: Arguments
) -> ShardRange | None:
    if name in _RESHAPES:
        at = arguments[1] % out.ndim if name == "unsqueeze" else None
        return _reshaped(held, x.shape, out.shape, at)
    axis = held.axis + out.ndim - x.ndim
    if name in ("t", "transpose"):
        first, second = (each % x.ndim for each in arguments[1:] or (0, -1))
        axis = {first: second, second: first}.get(held.axis, held.axis)
    elif name == "permute":
        axis = [each % x.ndim for each in arguments[1]].index(held.axis)
    elif name in ("select", "unbind"):
        gone = (*arguments, 0)[1] % x.ndim
        axis = -1 if gone == held.axis else held.axis - (gone < held.axis)
    elif name == "stack":
        axis = held.axis + ((*arguments, 0)[1] % out.ndim <= held.axis)
    elif name in ("matmul", "mm", "bmm", "linear"):
        is_inner = held.axis == x.ndim - (1 if x is arguments[0] or name == "linear" else 2)
        axis = -1 if is_inner else axis
    elif out.ndim < x.ndim:
        axis = -1
    is_kept = 0 <= axis < out.ndim and out.shape[axis] == x.shape[held.axis]
    return held._replace(axis=axis) if is_kept else None


class Shards:
    def __init__(self) -> None:
        self.ranges: Any = WeakIdKeyDictionary()

    def _after(self, name: str, x: Tensor, out: Tensor, arguments: Arguments) -> Ranges:
        moved = [_moved(held, name, x, out, arguments) for held in self.ranges[x] or []]
        return None if None in moved or not moved else tuple(sorted(filter(None, moved)))

    def _window(self, op: Op, x: Tensor) -> tuple[ShardRange, ...]:
        ranges: Ranges = self.ranges[x]
        if ranges is None or labels.name_of(op) not in _DRAWING:
            raise NotImplementedError(
                f"{op.overloadpacket} has no reproducible form on this local shard of a DTensor "
                "with the placement Shard, since its global positions are not known; keep the "
                "DTensor, with use_local_output=False"
            )
        return ranges

    def follow(self, op: Op, run: Callable[[], Any], arguments: Arguments) -> Any:
        known = [x for x in tensors_in(*arguments) if x in self.ranges]
        if not known or op.namespace not in ("aten", "reprosum"):
            for x in known if "reduce" in op.name() else ():  # a sum over ranks is no shard
                self.ranges.pop(x, None)
            return run()
        name = labels.name_of(op)
        draws = torch.Tag.nondeterministic_seeded in op.tags
        if name == "scaled_dot_product_attention":
            draws = len(arguments) > 4 and arguments[4] > 0
        with keys.window(self._window(op, known[0]) if draws else ()):
            out = run()
        for result in tensors_in(out):
            if result.ndim and not any(result is x for x in tensors_in(*arguments)):
                found = (self._after(name, x, result, arguments) for x in known)
                self.ranges[result] = next(filter(None, found), None)
        return out


def _to_local(original: Function, x: Any, **options: Any) -> Tensor:
    out: Tensor = original(x, **options)
    mode, ranges = dispatch.current(), layouts.ranges_of(x.shape, x.device_mesh, x.placements)
    if mode is not None and ranges != ():
        mode.shards = shards = mode.shards if isinstance(mode.shards, Shards) else Shards()
        shards.ranges[out] = ranges
    return out


def _from_local(
    original: Function,
    local_tensor: Tensor,
    device_mesh: DeviceMesh | None = None,
    placements: Sequence[Placement] | None = None,
    **options: Any,
) -> Any:
    """Call from_local() with the true shape, since torch takes all shards to be of one size."""
    x, mesh = local_tensor, device_mesh
    shards = getattr(dispatch.current(), "shards", None)
    ranges = None if shards is None else shards.ranges.get(x)
    axes = sorted({each.dim % x.ndim for each in placements or () if type(each) is Shard})
    if (
        ranges
        and mesh is not None
        and options.get("shape") is None
        and axes == [held.axis for held in ranges]
    ):
        totals = {held.axis: held.total for held in ranges}
        shape = torch.Size(totals.get(axis, size) for axis, size in enumerate(x.shape))
        options |= {"shape": shape, "stride": layouts.contiguous_strides(shape)}
        x = x.contiguous()
    return original(x, mesh, placements, **options)


@functools.cache
def install() -> None:
    dispatch.wrap_for_good(Patch.TO_LOCAL, _to_local)
    dispatch.wrap_for_good(Patch.FROM_LOCAL, _from_local)
    # A collective's result is waited for at once, so that our rules get plain tensors.
    wait = compat.lazily(compat.WAIT_FOR_A_COLLECTIVE)
    dispatch.wrap_for_good(Patch.COLLECTIVE_RESULT, lambda _, x: wait(x))
