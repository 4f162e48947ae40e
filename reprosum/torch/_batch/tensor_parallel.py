"""Which cells of a DTensor parameter this rank sums. Its peers have the same samples."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import Replicate, Shard

from reprosum.torch._exact import cells
from reprosum.torch._sharded import layouts


class LocalPart:
    """This rank's part of a DTensor parameter.

    The first `skipped` dimensions of the mesh are FSDP's, and are whole during a step.
    """

    def __init__(self, parameter: Any, name: str, skipped: int) -> None:
        self.mesh, self.full = parameter.device_mesh, tuple(parameter.shape)
        self.placements = (*[Replicate()] * skipped, *parameter.placements[skipped:])
        if any(type(each) not in (Shard, Replicate) for each in self.placements):
            raise NotImplementedError(
                f"global_batch() has no exact sum for {name}, whose placements are "
                f"{parameter.placements}; each must be Shard or Replicate"
            )
        self._box = layouts.box(self.full, self.mesh, self.placements)
        self.shape = tuple(map(len, self._box))
        self.peers = tuple(
            self.mesh.mesh[tuple(self.mesh.get_coordinate()[:skipped])].flatten().tolist()
        )

    def own_cells(self, where: Tensor, device: torch.device) -> Tensor:
        """Turn cells of the whole parameter into this rank's."""
        if self.shape == self.full:
            return where
        rest = cells.listed(where, device)
        out, is_own, step = torch.zeros_like(rest), rest != cells.NOWHERE, 1
        for size, own in zip(self.full[::-1], self._box[::-1], strict=True):
            position, rest = rest % size, rest // size
            is_own &= (position >= own.start) & (position < own.stop)
            out += (position - own.start) * step
            step *= len(own)
        return out.masked_fill_(~is_own, cells.NOWHERE)

    def product_operands(self, at: int, where: Tensor, grad: Any, a: Any) -> Any:
        """Return the cells, the gradient and the input for our part of a linear layer's weight.

        A layer that is parallel by rows or by columns has both at hand. Other uses give None.
        """
        strides = layouts.contiguous_strides(self.full)
        is_whole = where.is_meta and where.numel() == math.prod(self.full) > 0
        if not (is_whole and at and where.ndim == len(self.full) == 3 - at):
            return None
        if where.stride() not in (strides, strides[::-1]) or min(self.full) == 1:
            return None
        own, is_turned = cells.whole(self.shape), where.stride() != strides
        mesh = getattr(grad, "device_mesh", None)
        if mesh is None or tuple(mesh.mesh.flatten().tolist()) != self.peers:
            return None

        def shard(x: Tensor, axis: int) -> Tensor:
            """The last axis of x goes with this axis of the parameter."""
            ours = self.placements[-mesh.ndim :]
            wanted = tuple(
                Shard(x.ndim - 1) if each == Shard(axis) else Replicate() for each in ours
            )
            with layouts.unobserved():
                return layouts.local_as(x, mesh, wanted).detach()

        if at == 2:
            return own, shard(grad, 0), None
        return own.T if is_turned else own, shard(grad, 1 - is_turned), shard(a, is_turned)
