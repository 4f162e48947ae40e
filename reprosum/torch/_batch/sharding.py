"""How a batch's parameters and ranks are laid out. It is trivial for an unsharded model."""

import contextlib
import sys
import weakref
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from reprosum._libraries.torch import compat
from reprosum.torch._exact.ranks import Ranks
from reprosum.torch._host.bookkeeping import bookkeeping
from reprosum.torch._host.dtensors import is_sharded, local

# By the default group, so that they go when it is destroyed.
_groups: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()


def _new_group(members: list[int], timeout: Any) -> Any:
    """Make a group that only its members ask for.

    While the default group is bound to a device, torch would split that, for which NCCL waits on
    every rank.
    """
    world: Any = dist.group.WORLD
    bound = world.bound_device_id
    try:
        world.bound_device_id = None
        return dist.new_group(members, timeout, use_local_synchronization=True)
    finally:
        world.bound_device_id = bound


def _private_group(purpose: str, members: list[int], parent: Ranks, kind: torch.device) -> Ranks:
    """Give these ranks their own group, so that news of a failure is never taken for data."""
    if len(members) == 1:
        return Ranks.alone()
    known, key = _groups.setdefault(dist.group.WORLD, {}), (purpose, *sorted(members))
    if key not in known:
        group: Any = parent.group or dist.group.WORLD
        timeout = group._get_backend(kind).options._timeout
        known[key] = _new_group(sorted(members), timeout)
    return Ranks(known[key], parent.device)


class Sharding:
    """Sorts the ranks into two groups, and finds this rank's part of each parameter.

    `ranks` have other samples and the same cells. `peers` have the same samples.
    """

    def __init__(self, parameters: list[Tensor], names: list[str], group: Any) -> None:
        self.fsdp: Any = None
        self.local_parts: dict[int, Any] = {}
        self.ranks, self.peers = Ranks(group, parameters[0].device), Ranks.alone()
        if "torch.distributed.fsdp" in sys.modules and compat.lazily(compat.COMPOSED_MODULES):
            from reprosum.torch._batch.fully_sharded import FullySharded

            self.fsdp = found if (found := FullySharded(parameters)).groups else None
        if sharded := [number for number, x in enumerate(parameters) if is_sharded(x)]:
            from reprosum.torch._batch.tensor_parallel import LocalPart

            for number in sharded:
                shard = self.fsdp and self.fsdp.shards.get(number)
                skipped = shard.mesh_info.mesh.ndim if shard else 0
                self.local_parts[number] = LocalPart(parameters[number], names[number], skipped)
            with bookkeeping():
                device_type = self.local_parts[sharded[0]].mesh.device_type
                self._split(device_type)

    def _split(self, device_type: str) -> None:
        found = {x.peers for x in self.local_parts.values() if len(x.peers) > 1}
        if len(found) > 1:
            raise NotImplementedError(
                f"global_batch() needs one mesh for tensor parallelism, but has {sorted(found)}"
            )
        rank, device = dist.get_rank(), torch.device(device_type)
        peers = list(found.pop()) if found else [rank]
        said = self.ranks.gather("the mesh", (rank, peers.index(rank)))
        others = [other for other, position in said if position == peers.index(rank)]
        for each in self.fsdp.shards.values() if self.fsdp else ():
            if not set(each.mesh_info.mesh.mesh.flatten().tolist()) <= set(others):
                raise ValueError(
                    "the group of global_batch() must hold all the ranks of FSDP's mesh"
                )
        self.ranks, self.peers = (
            _private_group("samples", others, self.ranks, device),
            _private_group("peers", peers, self.ranks, device),
        )

    def shape_of(self, number: int, parameter: Tensor) -> tuple[int, ...]:
        return (
            self.local_parts[number].shape if number in self.local_parts else tuple(parameter.shape)
        )

    def unsharded(self, numbers: Iterable[int]) -> AbstractContextManager[None]:
        return self.fsdp.unsharded(numbers) if self.fsdp else contextlib.nullcontext()

    def roots_gathered(self) -> Any:
        """Return a block in which every rank has all of the weights of FSDP's root."""
        return self.fsdp.roots_gathered() if self.fsdp else contextlib.nullcontext()

    def own_part(self, number: int, grad: Tensor) -> Tensor:
        return (
            self.fsdp.own_part(number, grad) if self.fsdp and number in self.fsdp.shards else grad
        )

    @staticmethod
    def gradient(parameter: Any, own: Tensor) -> Tensor:
        """Give a DTensor's gradient its placements."""
        if not is_sharded(parameter):
            return own
        from reprosum.torch._sharded.layouts import wrap

        own = own.to_dense().to(local(parameter).device)
        grad: Tensor = wrap(own, parameter.device_mesh, parameter.placements, parameter.shape)
        return grad
