"""How the ranks of one batch talk.

Every exchange starts with a round in which each rank says what it is doing. A rank that has failed
says so in its next round, and one that has no more parts keeps answering, so nobody waits in vain.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from reprosum._engine.totals import ExactTotals
from reprosum.torch._collectives import gather
from reprosum.torch._exact import merging

_FAILED, _DONE = "failed", "the end of the block"
NO_GROUP = object()
SERVICE = "gathering"


class Ranks:
    def __init__(self, group: Any, device: torch.device | None = None) -> None:
        """The device is that of this rank's tensors, by which NCCL sends its messages."""
        self.device = device
        has_default = dist.is_available() and dist.is_initialized()
        self.group, self.rank, self.size = group, 0, 1
        if group is not NO_GROUP and (group is not None or has_default):
            self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        if self.rank < 0:
            raise ValueError("this rank is not in the group that was given")
        self.failure: Exception | None = None  # all ranks know of it, so no more rounds follow

    @classmethod
    def alone(cls) -> "Ranks":
        return cls(NO_GROUP)

    def _round(self, topic: str, message: Any) -> list[tuple[str, Any]]:
        if self.failure is not None:
            raise self.failure
        said = [(topic, message)]
        if self.size > 1:
            try:
                said = gather(said[0], self.group, self.device)
            except RuntimeError as error:  # a rank has died, or is too late
                self.fail(error)
        for rank, (other, text) in enumerate(said):
            if other == _FAILED:
                self.fail(RuntimeError(f"rank {rank} failed inside global_batch(): {text}"))
        return said

    def fail(self, error: Exception) -> None:
        """Raise an error that every rank has found alike."""
        self.failure = error
        raise error

    def tell(self, error: BaseException) -> None:
        """Pass on an error of this rank's own."""
        if self.failure is None and self.size > 1:
            with contextlib.suppress(RuntimeError):  # the others then meet their own timeout
                gather((_FAILED, f"{type(error).__name__}: {error}"), self.group, self.device)

    def _require_one_topic(self, said: list[tuple[str, Any]]) -> None:
        """Raise unless the ranks are at the same exchange.

        A rank that is done may serve the others, but may not miss a batch norm of theirs.
        """
        is_served = any(topic.startswith(SERVICE) for topic, _ in said)
        busy = [
            (at, x)
            for at, (x, has_parts) in enumerate(said)
            if x != _DONE or (has_parts and not is_served)
        ]
        for rank, topic in busy:
            if topic != busy[0][1]:
                first = f"rank {busy[0][0]} is at {busy[0][1]}"
                self.fail(RuntimeError(f"in global_batch(), {first}, but rank {rank} at {topic}"))

    def gather(self, topic: str, message: Any) -> list[Any]:
        """Return the messages of the ranks that are not done, in their order."""
        said = self._round(topic, message)
        self._require_one_topic(said)
        return [message for other, message in said if other == topic]

    def wait_for_all(self, has_parts: bool, serve: Callable[[Any], None]) -> None:
        """Answer each round until all ranks are done.

        `serve` gets the message of each round whose topic begins with SERVICE.
        """
        while True:
            said = self._round(_DONE, has_parts)
            self._require_one_topic(said)
            topic, message = next((x for x in said if x[0] != _DONE), said[0])
            if topic == _DONE:
                return
            if topic.startswith(SERVICE):
                serve(message)

    def add(self, planes: list[Tensor]) -> None:
        """Sum contiguous tensors in place, in no fixed order."""
        if self.size > 1:
            self.gather("a sum", None)
            merging.add_across_ranks(planes, self.group)

    def merge(self, totals: list[ExactTotals]) -> None:
        if self.size > 1:
            said = self.gather("an exact sum", [each.layout_for(self.size) for each in totals])
            merging.merge_ranks(totals, zip(*said, strict=True), self.group)
