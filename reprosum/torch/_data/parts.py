"""Deals each batch out to the ranks as parts, and reads them."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, Dataset, IterableDataset

from reprosum.torch._batch.independence import FollowsTheSplit
from reprosum.torch._data import collation, generators, nests
from reprosum.torch._data.collation import Sample
from reprosum.torch._mode.block import reproducible
from reprosum.torch._mode.dispatch import Policy, current
from reprosum.torch._samples import seeded_by_rows

# An epoch's first batches, and then one in this many, are read twice to find hidden state.
_FIRST_EXAMINED, _EXAMINED_EVERY = 3, 100


class Share(NamedTuple):
    """What one rank gets, at a time when every rank gets something."""

    start: int  # in the batch
    length: int
    is_filler: bool = (
        False  # it repeats another rank's sample, so that all ranks make the same calls
    )
    real: int = 0  # the samples of all ranks together
    ends_round: bool = True


class Split(NamedTuple):
    """How a batch is dealt out: in each round, every rank takes a part of `size` samples."""

    batch: int
    size: int
    rank: int
    ranks: int
    is_even: bool  # whether a short round goes as two, in each of which all parts are of one size

    def shares(self, count: int) -> Iterator[Share]:
        for start in range(0, count, self.size * self.ranks):
            end = min(start + self.size * self.ranks, count)
            size = max((end - start) // self.ranks, 1) if self.is_even else self.size
            while start < end:
                stop, own = min(start + size * self.ranks, end), start + size * self.rank
                taken = (own, min(size, stop - own), False) if own < stop else (start, 1, True)
                yield Share(*taken, stop - start, stop == end)
                start, size = stop, 1


class Ticket(NamedTuple):
    epoch: int
    number: int  # of the batch in its epoch
    share: Share
    indices: list[Any]


class Part(NamedTuple):
    ticket: Ticket
    inputs: Any
    extremes: list[tuple[int, Sample]]  # its smallest and its largest sample, after their sizes
    digest: str = ""  # of a stream's whole batch


def _batched(items: Iterable[Any], size: int) -> Iterator[list[Any]]:
    rest = iter(items)
    return iter(lambda: list(itertools.islice(rest, size)), [])


def tickets(split: Split, epoch: int, number: int, indices: list[Any]) -> Iterator[Ticket]:
    for share in split.shares(len(indices)):
        yield Ticket(epoch, number, share, indices[share.start : share.start + share.length])


def tickets_of_epoch(split: Split, epoch: int, order: list[Any], skipped: int) -> Iterator[Ticket]:
    for number, indices in itertools.islice(enumerate(_batched(order, split.batch)), skipped, None):
        yield from tickets(split, epoch, number, indices)


def current_policy() -> Policy:
    return mode.policy if (mode := current()) else Policy("raise", frozenset(), set())


@contextlib.contextmanager
def as_samples(ids: Iterable[int], step: int, seed: int, rows: Any = ()) -> Iterator[None]:
    """Enter samples(), and seed Python and NumPy alike for each part of a step."""
    with generators.kept():
        generators.reseed("model", seed, step)
        with seeded_by_rows(ids, step, seed, True, rows):
            yield


def _as_it_is(part: Part) -> Part:
    return part


def data_loader(dataset: Dataset[Part], **options: Any) -> Any:
    """Return a DataLoader of whole parts."""
    return DataLoader(dataset, None, collate_fn=_as_it_is, **options)  # type: ignore[arg-type]


@dataclasses.dataclass
class Source:
    """A dataset and its collator. A worker gets a copy."""

    dataset: Any
    collate: Callable[..., Any]
    seed: int
    policy: Policy
    keeps_extremes: bool = False
    epoch: int | None = None

    @contextlib.contextmanager
    def reading(self, epoch: int) -> Iterator[None]:
        """Set the dataset's epoch and enter the mode, and restore the generators afterwards.

        A spawned worker does not start in the mode, where torch draws other numbers.
        """
        with contextlib.ExitStack() as stack:
            if current() is None:
                stack.enter_context(
                    reproducible(self.policy.unsupported, allow=self.policy.allowed)
                )
            stack.enter_context(generators.kept())
            if epoch != self.epoch and hasattr(self.dataset, "set_epoch"):
                generators.reseed("epoch", self.seed, epoch)
                self.dataset.set_epoch(epoch)
            self.epoch = epoch
            yield

    def sample(self, epoch: int, index: Any, read: Callable[[Any], Any]) -> Sample:
        generators.reseed("dataset", self.seed, epoch, index)
        return Sample((self.seed, epoch, index), read(index))

    def part(self, ticket: Ticket, samples: list[Sample]) -> Part:
        if _is_examined(ticket):
            collation.examine(self.collate, samples)
        measured = samples if self.keeps_extremes else []
        sized = sorted(((nests.size(x.value), x) for x in measured), key=lambda x: x[0])
        ends = sized[:: max(len(sized) - 1, 1)]
        extremes = [(size, Sample(x.key, nests.copied(x.value))) for size, x in ends]
        return Part(ticket, collation.collated(self.collate, samples), extremes)


def _is_examined(ticket: Ticket) -> bool:
    return ticket.number < _FIRST_EXAMINED or not ticket.number % _EXAMINED_EVERY


class IndexedParts(Dataset[Part]):
    def __init__(self, source: Source) -> None:
        self.source = source

    def __getitem__(self, ticket: Ticket) -> Part:
        source = self.source

        def read() -> list[Sample]:
            get = source.dataset.__getitem__
            return [source.sample(ticket.epoch, index, get) for index in ticket.indices]

        with source.reading(ticket.epoch):
            samples = read()
            if _is_examined(ticket) and nests.digest(samples) != nests.digest(read()):
                raise FollowsTheSplit(f"the dataset {collation.OWN_GENERATOR}")
            return source.part(ticket, samples)


class StreamedParts(IterableDataset[Part]):
    """The parts of an iterable dataset.

    Every rank reads the whole stream, in at most one worker, and keeps its own samples.
    """

    def __init__(self, source: Source, split: Split, epoch: int, skipped: int) -> None:
        self.source, self.split, self.epoch, self.skipped = source, split, epoch, skipped

    def _batches(self, epoch: int) -> Iterator[list[Sample]]:
        def values() -> Iterator[Any]:  # so that the dataset's __iter__ is seeded too
            yield from self.source.dataset

        stream, places = values(), itertools.count()
        while True:
            batch = []
            with self.source.reading(epoch), contextlib.suppress(StopIteration):
                for place in itertools.islice(places, self.split.batch):
                    batch.append(self.source.sample(epoch, place, lambda _: next(stream)))
            if not batch:
                return
            yield batch

    def __iter__(self) -> Iterator[Part]:
        """Yield an epoch's parts. A stream may have no length, so a skip may span epochs."""
        skipped = self.skipped
        for epoch in itertools.count(self.epoch):
            count = 0
            for count, batch in enumerate(self._batches(epoch), 1):
                if count > skipped:
                    yield from self._parts(epoch, count - 1, batch)
            if count > skipped or not count:
                return
            skipped -= count

    def _parts(self, epoch: int, number: int, batch: list[Sample]) -> Iterator[Part]:
        digest = nests.digest(batch) if self.split.ranks > 1 else ""
        for ticket in tickets(self.split, epoch, number, [x.key[-1] for x in batch]):
            start, count = ticket.share[:2]
            with self.source.reading(epoch):
                part = self.source.part(ticket, batch[start : start + count])
            yield part._replace(digest=digest)
