"""What the ops and the backward passes of one open global_batch() share."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from reprosum._libraries.torch import compat, registry
from reprosum.torch._batch.gradients import Gradients
from reprosum.torch._batch.origins import Origin, Origins
from reprosum.torch._batch.provenance import Provenance
from reprosum.torch._batch.sharding import Sharding
from reprosum.torch._exact.ranks import SERVICE
from reprosum.torch._host.bookkeeping import bookkeeping
from reprosum.torch._host.interrupts import undone
from reprosum.torch._mode.dispatch import open_batch
from reprosum.torch._ops.keys import Batch, batches


class State:
    def __init__(self, parameters: list[Tensor], names: list[str], group: Any) -> None:
        self.sharding = Sharding(parameters, names, group)
        self.ranks = self.sharding.ranks
        self.gradients = Gradients(parameters, names, self.sharding)
        self.origins = Origins(parameters)
        self.provenance = Provenance(parameters)
        self.is_open = True
        self.parts, self.is_finishing = 0, False
        self.is_filling_in = False  # whether this forward pass only keeps other ranks company
        self.is_watching = True  # except while the losses of the whole batch are computed
        self.samples: dict[bytes, Batch] = {}  # the blocks that this part's forward pass ran in
        self.has_batch_norm = self.is_in_instance_norm = False
        self.running_statistics: list[Tensor] = []
        with bookkeeping():  # every use's node leads here, so that its result needs a gradient
            self.anchor = torch.zeros((), device="cpu", requires_grad=True)

    def close(self) -> None:
        """Drop the sums, which a graph that outlives the block would keep alive."""
        empty = Gradients(self.gradients.parameters, self.gradients.names, self.sharding)
        self.is_open, self.gradients = False, empty

    def before_all_gather(self, shards: list[Any]) -> None:
        """Call in the ranks that have run out of parts, which must still send FSDP their shards."""
        number = self.sharding.fsdp and self.sharding.fsdp.number_of_group(shards)
        if number is None or self.is_finishing:
            return
        with bookkeeping():
            if self.gradients.holds_a_part and compat.running_node() is None:
                self.ranks.gather(f"{SERVICE} the last part's sums", None)
                self.gradients.share_out()
            self.ranks.gather(f"{SERVICE} the weights of FSDP's group {number}", number)

    def serve(self, group: int | None) -> None:
        if group is None:
            self.gradients.share_out()
        else:
            self.sharding.fsdp.serve(group)

    def after_all_gather(self, shard: Any, weight: Tensor) -> None:
        number = self.sharding.fsdp and self.sharding.fsdp.numbers.get(shard)
        if number is not None:
            self.origins.numbers[id(weight)] = number
        if number is not None or not weight.requires_grad:
            self.provenance.share(weight)

    def note_samples(self) -> None:
        if (batch := batches.innermost(batches.own)) is not None and not self.is_filling_in:
            self.samples[batch.ids.tobytes()] = batch

    def samples_of_this_part(self) -> Batch | None:
        """Return the part's samples() block, if it had just one. That may have ended by now."""
        self.note_samples()
        return next(iter(self.samples.values())) if len(self.samples) == 1 else None

    def origin_of(self, x: Tensor) -> Origin | None:
        return self.origins.of(x) if x.requires_grad and self.provenance.is_shared(x) else None

    @contextlib.contextmanager
    def unwatched(self) -> Iterator[None]:
        """Let ops and autograd run as they would outside the block."""
        turn = functools.partial(setattr, self, "is_watching")
        return undone(lambda: turn(False), lambda: turn(True))

    @staticmethod
    @contextlib.contextmanager
    def watched() -> Iterator[None]:
        """Keep our own ops from going round the dispatcher."""

        def always() -> bool:
            return True

        def stop() -> None:
            if always in registry.watchers:
                registry.watchers.remove(always)

        return undone(lambda: registry.watchers.append(always), stop)

    @staticmethod
    def refusal(names: str, op: str, why: str = "") -> NotImplementedError:
        why = why or "whose sum over the samples it cannot take exactly"
        return NotImplementedError(
            f"in global_batch(), a gradient reaches {names} through {op}, {why}"
        )


class Owner:
    """What the mode holds while a block is open."""

    state: State


def open_state() -> State | None:
    batch = open_batch()
    return batch.state if isinstance(batch, Owner) else None
