"""Moves a DTensor's elements between placements, without changing a bit."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from reprosum._libraries.torch import compat
from reprosum.torch._collectives import reduce_flat
from reprosum.torch._host.dtensors import local

Placements = tuple[Any, ...]


class ShardRange(NamedTuple):
    """Where a shard lies: it begins at `start`, along an axis of this total length."""

    axis: int
    start: int
    total: int


def chunk(length: int, number: int, count: int) -> range:
    """Return the positions that torch.chunk gives one of several ranks."""
    size = -(-length // count)
    return range(min(number * size, length), min((number + 1) * size, length))


def box(shape: Sequence[int], mesh: DeviceMesh, placements: Placements) -> list[range]:
    """Return this rank's positions along each axis."""
    ranges = [range(size) for size in shape]
    for at, placement in enumerate(placements):
        if type(placement) is Shard:
            held = ranges[placement.dim]
            part = chunk(len(held), mesh.get_local_rank(at), mesh.size(at))
            ranges[placement.dim] = held[part.start : part.stop]
    return ranges


def ranges_of(
    shape: Sequence[int], mesh: DeviceMesh, placements: Placements
) -> tuple[ShardRange, ...] | None:
    """Return where this rank's shard lies along each sharded axis, or None if it is not one box."""
    if any(type(each) not in (Shard, Replicate, Partial) for each in placements):
        return None
    axes = sorted({each.dim for each in placements if type(each) is Shard})
    ranges = box(shape, mesh, placements)
    return tuple(ShardRange(axis, ranges[axis].start, shape[axis]) for axis in axes)


def replicated(mesh: DeviceMesh) -> Placements:
    return tuple(Replicate() for _ in range(mesh.ndim))


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= max(size, 1)
    return tuple(reversed(strides))


def wrap(shard: Tensor, mesh: DeviceMesh, placements: Placements, shape: Sequence[int]) -> Any:
    """Make a DTensor from a shard. It is contiguous, so that all ranks agree on its strides."""
    meta = compat.lazily(compat.TENSOR_META)(
        torch.Size(shape), contiguous_strides(shape), shard.dtype
    )
    spec = compat.lazily(compat.SHARDING_SPEC)(mesh, tuple(placements), meta)
    make: Any = DTensor
    return make(shard.contiguous(), spec, requires_grad=False)


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    with compat.without_modes(), torch.no_grad():
        yield


def summed(x: Any, op: object = "a DTensor") -> Any:
    """Add up a DTensor with a Partial placement exactly."""
    partial = [(at, each) for at, each in enumerate(x.placements) if each.is_partial()]
    if not partial:
        return x
    placements = tuple(Replicate() if each.is_partial() else each for each in x.placements)
    (at, first), is_inexact = partial[0], x.is_floating_point() or x.is_complex()
    if not is_inexact or all(each.reduce_op in ("max", "min") for _, each in partial):
        return x.redistribute(placements=placements)
    if len(partial) > 1 or type(first) is not Partial or first.reduce_op not in ("sum", "avg"):
        raise NotImplementedError(
            f"{op} has no reproducible form for the placements {x.placements}: only a sum or a "
            "mean that is pending over one dimension of the mesh can be rounded once"
        )
    values = local(x).clone(memory_format=torch.contiguous_format)
    reduce_flat(values.view(-1), first.reduce_op == "avg", x.device_mesh.get_group(at))
    return wrap(values, x.device_mesh, placements, x.shape)


def local_as(x: Tensor, mesh: DeviceMesh, placements: Placements) -> Tensor:
    """Return this rank's elements under other placements. A plain tensor counts as replicated."""
    now, values = replicated(mesh), x
    if isinstance(x, DTensor):
        if x.placements == placements:
            return local(x)  # type: ignore[no-any-return]
        # gloo has no all-to-all that torch uses, so a change of axis goes by way of the whole.
        now = tuple(
            new
            if old == new or not (old.is_replicate() or mesh.device_type == "cpu")
            else Replicate()
            for old, new in zip(x.placements, placements, strict=True)
        )
        axes = [each.dim for each in placements if not each.is_replicate()]
        if len(set(axes)) < len(axes) or ranges_of(x.shape, mesh, placements) is None:
            now = placements
        values = local(x if now == x.placements else x.redistribute(placements=now))
    elif ranges_of(x.shape, mesh, placements) is None:
        return local_as(wrap(x, mesh, now, x.shape), mesh, placements)
    rest = tuple(
        Replicate() if old == new else new for old, new in zip(now, placements, strict=True)
    )
    for axis, part in enumerate(box(values.shape, mesh, rest)):
        if len(part) != values.shape[axis]:
            values = values.narrow(axis, part.start, len(part))
    return values


def whole(x: Any) -> Tensor:
    with unobserved():
        return local_as(summed(x), x.device_mesh, replicated(x.device_mesh)).detach()
