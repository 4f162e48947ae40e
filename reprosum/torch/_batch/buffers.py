"""A model's buffers must end a batch the same for any split, and on a rank that had no part."""

import torch
from torch import Tensor

from reprosum.torch._batch.state import State


class Buffers:
    """Finds the buffers that a batch changes, and copies them to the ranks that had no part."""

    def __init__(self, state: State, model: torch.nn.Module | None) -> None:
        self._state, self._model = state, model
        self._before = {name: (x, x._version) for name, x in self._named().items()}

    def _named(self) -> dict[str, Tensor]:
        named = () if self._model is None else self._model.named_buffers()
        return {name: x for name, x in named if not x.is_inference()}

    def holding_samples(self) -> list[str]:
        provenance = self._state.provenance
        return [
            name
            for name, x in provenance.buffers
            if not (x.requires_grad or provenance.is_shared(x))
        ]

    def _changed(self) -> dict[str, Tensor]:
        running = set(map(id, self._state.running_statistics))
        return {
            name: x.cpu()
            for name, x in self._named().items()
            if name in self._before and self._before[name][0] is x
            if id(x) in running or x._version != self._before[name][1]
        }

    def hand_to_idle_ranks(self, parts: list[int]) -> None:
        if all(parts) or not any(parts):
            return
        ranks = self._state.ranks
        source = next(rank for rank, count in enumerate(parts) if count)
        own = self._changed() if ranks.rank == source else {}
        is_lost = self._model is None and bool(self._state.running_statistics)
        changed, is_lost = ranks.gather("the buffers", (own, is_lost))[source]
        if is_lost:
            message = (
                "a rank that has no part needs batch norm's new running statistics, so "
                "global_batch() must be given the model instead of its parameters"
            )
            ranks.fail(ValueError(message))
        named = self._named()
        for name, values in changed.items() if not parts[ranks.rank] else ():
            named[name].copy_(values)
