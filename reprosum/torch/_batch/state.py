"""What the ops and the backward passes of one open global_batch() share."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from reprosum._libraries.torch import registry
from reprosum.torch._batch.ledger import Ledger
from reprosum.torch._batch.places import Place, Places
from reprosum.torch._batch.plain import plain
from reprosum.torch._batch.provenance import Provenance
from reprosum.torch._batch.ranks import Ranks


def _always() -> bool:
    return True


class State:
    def __init__(self, parameters: list[Tensor], names: list[str], group: Any) -> None:
        self.ranks = Ranks(group)
        self.ledger = Ledger(parameters, names)
        self.places = Places(parameters)
        self.provenance = Provenance(parameters)
        self.is_open = True
        self.parts = 0
        self.has_batch_norm = self.is_in_instance_norm = False
        self.running_statistics: list[Tensor] = []
        with plain():  # every cut leads here, so that its result needs a gradient
            self.anchor = torch.zeros((), device="cpu", requires_grad=True)

    def close(self) -> None:
        """A graph may outlive the block, and should not keep the tallies alive."""
        self.is_open, self.ledger = False, Ledger(self.ledger.parameters, self.ledger.names)

    def place_of(self, x: Tensor) -> Place | None:
        return self.places.of(x) if x.requires_grad and self.provenance.is_shared(x) else None

    @staticmethod
    @contextlib.contextmanager
    def watched() -> Iterator[None]:
        """Keep our own ops from going round the dispatcher."""
        registry.watchers.append(_always)
        try:
            yield
        finally:
            registry.watchers.remove(_always)

    @staticmethod
    def refusal(names: str, op: str, why: str = "") -> NotImplementedError:
        why = why or "whose sum over the samples it cannot take exactly"
        return NotImplementedError(
            f"in global_batch(), a gradient reaches {names} through {op}, {why}"
        )
