"""Stands in for accelerate's loader, whose samples follow the ranks and the workers."""

import copy
import itertools
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from accelerate.data_loader import SeedableRandomSampler
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, RandomSampler
from transformers.trainer_pt_utils import LengthGroupedSampler
from transformers.trainer_utils import RemoveColumnsCollator, has_length

from reprosum.torch._batch.independence import FollowsTheSplit
from reprosum.torch._data import generators, nests, parts
from reprosum.torch._data.parts import Part, Split
from reprosum.torch._exact.ranks import Ranks
from reprosum.transformers._options import refusal

_WORKERS_OPTIONS = "prefetch_factor", "multiprocessing_context", "timeout", "worker_init_fn"


def _on_global_generators(collate: Any) -> tuple[Any, int]:
    """Return a collator that draws from the global generators, and the seed that it had.

    Given a seed, the masking collator would draw from a generator of its own.
    """
    if isinstance(collate, RemoveColumnsCollator):
        collate = copy.copy(collate)
        collate.data_collator, seed = _on_global_generators(collate.data_collator)
        return collate, seed
    if isinstance(collate, transformers.DataCollatorForLanguageModeling):
        collate, seed = copy.copy(collate), collate.seed or 0
        collate.seed = collate.generator = None
        return collate, seed
    return collate, 0


class Loader:
    """Yields this rank's parts of the samples that a plain DataLoader, for one rank, would."""

    def __init__(self, plain: Any, split: Split, data_seed: int | None, seed: int) -> None:
        if not isinstance(plain, DataLoader) or type(plain.batch_sampler) is not BatchSampler:
            raise refusal(
                "a loader that forms its own batches; give a DataLoader a sampler instead"
            )
        self.dataset, self.split, self.batch_size = plain.dataset, split, split.size
        self._plain, self._ranks = plain, Ranks(None)
        self._seed = seed if data_seed is None else data_seed
        collate, collators_seed = _on_global_generators(plain.collate_fn)
        seed, policy = self._seed + collators_seed, parts.current_policy()
        self.source = parts.Source(self.dataset, collate, seed, policy, keeps_extremes=True)
        self._epoch = self._orders = self._skipped = 0
        self._tickets: list[parts.Ticket] = []
        self._indexed: Any = None
        self.sampler: Any = None
        if not isinstance(self.dataset, IterableDataset):
            self.sampler = self._seedable(plain.batch_sampler.sampler, data_seed)
            self._indexed = self._data_loader(
                parts.IndexedParts(self.source),
                plain.num_workers,
                sampler=self._tickets,
                persistent_workers=plain.persistent_workers,
            )

    @staticmethod
    def _seedable(sampler: Any, data_seed: int | None) -> Any:
        """Give a random sampler accelerate's order, which follows the seed and the epoch."""
        if not isinstance(sampler, RandomSampler):
            return sampler
        settings = sampler.data_source, sampler.replacement, sampler.num_samples
        return SeedableRandomSampler(*settings, sampler.generator, data_seed=data_seed)

    def _data_loader(self, dataset: Any, workers: int, **options: Any) -> Any:
        options |= {name: getattr(self._plain, name) for name in _WORKERS_OPTIONS}
        options |= {"num_workers": workers, "pin_memory": self._plain.pin_memory}
        return parts.data_loader(dataset, **options)

    def group_by_whole_batches(self) -> None:
        if isinstance(self.sampler, LengthGroupedSampler):
            self.sampler.batch_size = self.split.batch

    def count(self) -> int:
        return len(self.dataset if self.sampler is None else self.sampler)  # type: ignore[arg-type]

    def __len__(self) -> int:
        """Return the number of rounds in an epoch."""
        return -(-self.count() // (self.split.size * self.split.ranks))

    def set_epoch(self, epoch: int) -> None:
        if has_length(self):  # or else a resumed Trainer does not know the epoch
            self._epoch = epoch

    def skip(self, rounds: int) -> "Loader":
        self._skipped = rounds * self.split.size * self.split.ranks // self.split.batch
        return self

    def _require_alike(self, digest: str, what: str) -> None:
        if len(set(self._ranks.gather(what, digest))) > 1:
            raise FollowsTheSplit(
                f"the ranks disagree on {what}. Trainer deals the samples out itself, so every "
                "rank must be given the same ones, in the same order"
            )

    def _order(self) -> list[Any]:
        """Return this epoch's indices.

        A sampler that has a generator of its own is first run through the epochs before.
        """
        can_jump = hasattr(self.sampler, "set_epoch")
        is_replayed = not can_jump and isinstance(
            getattr(self.sampler, "generator", None), torch.Generator
        )
        with self.source.reading(self._epoch):
            for _ in range(self._orders, self._epoch) if is_replayed else ():
                list(self.sampler)
            if can_jump:
                self.sampler.set_epoch(self._epoch)
            generators.reseed("sampler", self._seed, self._epoch)
            order = [int(x) if isinstance(x, torch.Tensor) else x for x in self.sampler]
        self._orders = self._epoch + 1
        if self.split.ranks > 1:
            self._require_alike(nests.digest(order), "the order of the samples")
        return order

    def _streamed(self, loaded: Iterator[Part]) -> Iterator[Part]:
        checked = None
        for part in loaded:
            if checked != (checked := part.ticket[:2]):
                self._require_alike(part.digest, "the samples of the iterable dataset")
            self._epoch = part.ticket.epoch + 1
            yield part

    def __iter__(self) -> Iterator[Part]:
        skipped, self._skipped = self._skipped, 0
        if self.sampler is None:
            stream = parts.StreamedParts(self.source, self.split, self._epoch, skipped)
            return self._streamed(iter(self._data_loader(stream, min(self._plain.num_workers, 1))))
        self._tickets[:] = parts.tickets_of_epoch(self.split, self._epoch, self._order(), skipped)
        return iter(self._indexed)  # type: ignore[no-any-return]


class Evaluated:
    """Yields the inputs alone, and tells accelerate which rows of a gather are real."""

    def __init__(self, loader: Loader, gradient_state: Any) -> None:
        self._loader, self._state = loader, gradient_state
        self.dataset, self.batch_size = loader.dataset, loader.batch_size
        self.end_of_dataloader, self.remainder = False, -1

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        self._state._add_dataloader(self)
        try:
            ahead: Any = itertools.chain(self._loader, [None])
            for part, following in itertools.pairwise(ahead):
                self.ticket, self.end_of_dataloader = part.ticket, following is None
                self.remainder = part.ticket.share.real % self._loader.split.ranks
                yield part.inputs
        finally:
            self._state._remove_dataloader(self)
