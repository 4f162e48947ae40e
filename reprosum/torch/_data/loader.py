"""Loader."""

import contextlib
import hashlib
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset

from reprosum._api import arguments
from reprosum._core.elementwise.philox import philox
from reprosum.torch._data import graphs, parts
from reprosum.torch._data.parts import Part, Share, Ticket
from reprosum.torch._exact.ranks import Ranks
from reprosum.torch._host.bookkeeping import bookkeeping
from reprosum.torch._ops.keys import Integers

# They would choose the samples, or their order.
_OURS = "sampler", "batch_sampler", "generator", "in_order"


class Step:
    """One global batch. Iterating it gives this rank's parts, each inside `samples`.

    Attributes:
        number: Of the step, from 0 and on across epochs.
        epoch: From 0.
        ids: The index in the dataset of each sample of the whole batch.
    """

    def __init__(self, number: int, epoch: int, ids: list[int], own: list[Part], seed: int) -> None:
        self.number, self.epoch, self.ids = number, epoch, ids
        self._parts, self._seed = own, seed

    def __repr__(self) -> str:
        return f"<step {self.number}, with {len(self)} parts of its {len(self.ids)} samples here>"

    def __len__(self) -> int:
        return len(self._parts)

    def __iter__(self) -> Iterator[Any]:
        for part in self._parts:
            with bookkeeping():
                rows = graphs.rows_of(part.inputs)
            with parts.as_samples(part.ticket.indices, self.number, self._seed, rows):
                yield part.inputs

    def _positions(self) -> list[range]:
        """Return where each of this rank's parts lies in `ids`."""
        shares = (part.ticket.share for part in self._parts)
        return [range(share.start, share.start + share.length) for share in shares]

    def _as_a_whole(self) -> contextlib.AbstractContextManager[None]:
        """Return the samples() block for the whole batch, whose numbers are not its parts'."""
        return parts.as_samples(self.ids, -1 - self.number, self._seed)


def _shuffled(count: int, seed: int, epoch: int) -> Integers:
    """Sort the indices by Philox's words, so that no library's generator has a say."""
    key = np.frombuffer(hashlib.sha256(f"order,{seed},{epoch}".encode()).digest(), "<u4").tolist()
    places = np.arange(count)
    counter: Any = places, places >> 32, np.full_like(places, key[2]), np.full_like(places, key[3])
    high, low = philox(counter, key[0], key[1])[:2]
    return np.argsort(high << 31 | low >> 1, kind="stable")


def _positive(value: Any, name: str) -> int:
    if (number := arguments.integer(value, name)) < 1:
        raise ValueError(f"{name} is {number}, but must be at least 1")
    return number


class Loader:
    """Loads batches whose samples and random numbers follow from the seed and the step alone.

    Any part size, number of workers and number of ranks gives the same, and a run resumes from
    its step's number without reading the data before it.

    Args:
        dataset: It has `len()` and `dataset[i]`. Random numbers from the global generators of
            torch, Python and NumPy, there and in the collator, follow the seed, the epoch and `i`.
        batch_size: That of the global batch, over all ranks.
        part_size: The most samples in a part; by default all of a rank's share.
        group: The ranks that share each batch. None is the default process group, if there is one.
        options: For torch's `DataLoader`, such as `collate_fn`, `num_workers` and `pin_memory`.

    >>> def parts(**options):
    ...     loader = rt.Loader(range(10, 16), 4, **options)
    ...     return [[part.tolist() for part in step] for step in loader.steps(1, 3)]
    >>> parts(shuffle=False, part_size=3)
    [[[14, 15]], [[10, 11, 12], [13]]]
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        *,
        part_size: int | None = None,
        seed: int = 0,
        shuffle: bool = True,
        drop_last: bool = False,
        group: Any = None,
        **options: Any,
    ) -> None:
        is_indexed = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
        if isinstance(dataset, IterableDataset) or not is_indexed:
            raise TypeError(f"dataset is a {type(dataset).__name__}, but must have len() and [i]")
        for name in options.keys() & _OURS:
            raise TypeError(f"Loader takes no {name}, since it chooses the samples and their order")
        self.dataset, self.batch_size = dataset, _positive(batch_size, "batch_size")
        self.part_size = None if part_size is None else _positive(part_size, "part_size")
        self.seed, self.shuffle, self.drop_last = (
            arguments.integer(seed, "seed"),
            shuffle,
            drop_last,
        )
        self._collate = options.pop("collate_fn", None) or graphs.collate
        self._group, self._options = group, options
        self._next_step = self._next_start = 0  # after the last step yielded; of the next iteration
        if not len(self):
            raise ValueError(
                f"the dataset has {len(dataset)} samples, which make no batch of {batch_size}"
            )
        self._data_loader(())  # torch checks the options

    def __len__(self) -> int:
        """Return the number of steps in an epoch."""
        whole, rest = divmod(len(self.dataset), self.batch_size)
        return whole + bool(rest and not self.drop_last)

    def __iter__(self) -> Iterator[Step]:
        """Yield the steps of the first epoch, and at each later call those of the next."""
        start = self._next_start
        self._next_start = (start // len(self) + 1) * len(self)
        yield from self.steps(start, self._next_start)

    def state_dict(self) -> dict[str, int]:
        """Return the next step's number. Lightning puts it in its checkpoints."""
        return {"step": self._next_step}

    def load_state_dict(self, state: dict[str, int]) -> None:
        """Have the next iteration begin at that step, and run to the end of its epoch."""
        self._next_step = self._next_start = arguments.size(state["step"], "step")

    def steps(self, start: int = 0, stop: int | None = None) -> Iterator[Step]:
        """Yield the steps with numbers from start up to stop, or for ever."""
        first = arguments.size(start, "start")
        count = None if stop is None else max(arguments.size(stop, "stop") - first, 0)
        return self._steps(itertools.islice(self._batches(first), count), Ranks(self._group))

    def _batches(self, start: int) -> Iterator[tuple[int, int, list[int]]]:
        """Yield each step's epoch, its number in that, and its samples."""
        (first, skipped), size, count = divmod(start, len(self)), self.batch_size, len(self.dataset)
        for epoch in itertools.count(first):
            order = _shuffled(count, self.seed, epoch) if self.shuffle else np.arange(count)
            for number in range(skipped if epoch == first else 0, len(self)):
                yield epoch, number, order[number * size : (number + 1) * size].tolist()

    def _tickets(self, ranks: Ranks, epoch: int, number: int, ids: list[int]) -> list[Ticket]:
        """Give each rank an even share, of which the first is never empty, and cut ours up."""
        start, stop = (-(-len(ids) * at // ranks.size) for at in (ranks.rank, ranks.rank + 1))
        size = self.part_size or self.batch_size
        shares = [Share(at, min(size, stop - at)) for at in range(start, stop, size)]
        return [Ticket(epoch, number, x, ids[x.start : x.start + x.length]) for x in shares]

    def _data_loader(self, tickets: Any) -> Any:
        source = parts.Source(self.dataset, self._collate, self.seed, parts.current_policy())
        # With no generator of its own, it would draw its workers' seed from the caller's.
        options = self._options | {"sampler": tickets, "generator": torch.Generator()}
        return parts.data_loader(parts.IndexedParts(source), **options)

    def _steps(self, batches: Iterator[tuple[int, int, list[int]]], ranks: Ranks) -> Iterator[Step]:
        """A step's parts are all read before it is yielded, and so outside its global_batch()."""
        ours, ahead = itertools.tee(batches)
        loaded: Iterator[Part] | None = None
        for epoch, number, ids in ours:
            count = len(self._tickets(ranks, epoch, number, ids))
            if count and loaded is None:  # a rank that never has a part would look ahead for ever
                tickets = (x for batch in ahead for x in self._tickets(ranks, *batch))
                loaded = iter(self._data_loader(tickets))
            own = [] if loaded is None else list(itertools.islice(loaded, count))
            self._next_step = epoch * len(self) + number + 1
            yield Step(self._next_step - 1, epoch, ids, own, self.seed)
