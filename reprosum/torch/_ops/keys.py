"""Where a random op's values come from: one key an op, and within samples(), one a row."""

import contextlib
import dataclasses
import functools
import math
import os
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from reprosum._core.elementwise.formula import Formula
from reprosum._core.elementwise.philox import WORD, philox
from reprosum._libraries.torch import compat
from reprosum.torch._host.interrupts import undone
from reprosum.torch._host.scopes import Scopes
from reprosum.torch._ops.captures import is_captured
from reprosum.torch._ops.common import DOUBLE, Operand, apply
from reprosum.torch._ops.table import Unsupported, open_capture

Integers = NDArray[np.int64]
Ranges = Sequence[tuple[int, int, int]]  # see window()

# A ragged counter holds an element's last two coordinates, and stays exact in float64.
_MOST_LINES, _MOST_PLACES = 1 << 25, 1 << 26
_KEYS_A_SKIP = 1 << 20


def _ranks(owners: Integers) -> Integers:
    """Number each sample's rows from 0, in their order."""
    order = np.argsort(owners, kind="stable")
    ranks = np.empty_like(owners)
    ranks[order] = np.arange(len(owners)) - np.searchsorted(owners[order], owners[order])
    return ranks


@dataclasses.dataclass(eq=False)
class Batch:
    """One samples() block: the ids of its samples, and how rows belong to them."""

    ids: Integers
    salt: tuple[int, int]  # two words of the seed and step; torch's generator keeps only 32 bits
    is_ragged: bool = False
    rows: tuple[Integers, ...] = ()  # each gives, for every row, its sample's position in ids
    # Unless it is ragged, the sizes that the values drawn so far have followed.
    sizes_followed: set[tuple[int, ...]] = dataclasses.field(default_factory=set)

    def owners(self, shape: Sequence[int]) -> Integers:
        """Return the position in ids of the sample of each of a tensor's rows."""
        count, length = len(self.ids), shape[0]
        found = [vector for vector in self.rows if len(vector) == length]
        is_even = length % count == 0 if count else length == 0
        if is_even and (not self.rows or count == 1 or length in (0, count)):
            found.append(np.arange(count).repeat(length // max(count, 1)))
        if found and all(np.array_equal(each, found[0]) for each in found[1:]):
            return found[0]
        start = f"a random op has shape {tuple(shape)}, but inside samples()"
        if found:
            raise ValueError(
                f"{start} two different vectors among ids and rows have length {length}, so its "
                "rows could belong to either"
            )
        wanted = f"a multiple of len(ids), which is {count}"
        if self.rows:
            lengths = [len(vector) for vector in self.rows]
            wanted = f"len(ids), which is {count}, or the length of one of rows, {lengths}"
        raise ValueError(f"{start} its leading dimension must be {wanted}")

    def keys(self, owners: Integers, of_op: tuple[int, int]) -> Integers:
        """Return two words for each row."""
        ids = self.ids
        counter: Any = ids, ids >> 32, *(np.full_like(ids, word) for word in self.salt)
        return np.array(philox(counter, *of_op)[:2])[:, owners]


class Batches(Scopes[Batch]):
    """The samples() blocks that a thread is in, which autograd's threads must see too."""

    def __init__(self) -> None:
        super().__init__()
        self.modes_entered = 0
        self.draws_outside = 0


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.ranges: Ranges = ()
        self.own = self.in_force = Batches()  # the second is that of the mode whose rule is running
        # While a checkpoint repeats a forward pass: the block that is open, and the one that was.
        self.repeated: tuple[Batch | None, Batch | None] = None, None

    def innermost(self, of: Batches) -> Batch | None:
        scopes = of.of_this_task() if of.open and of is self.own else of.open
        return scopes[-1] if scopes else None

    def of_rows(self, of: Batches) -> Batch | None:
        """Return the block whose samples a tensor's rows are."""
        innermost = self.innermost(of)
        is_repeating = innermost is self.repeated[0] and compat.running_node() is not None
        return self.repeated[1] if is_repeating else innermost


class _SharedGenerator:
    """Lets blocks that overlap, in threads or tasks, take turns with torch's one CPU generator."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.holder: Batch | None = None  # None stands for all code outside samples()
        self.waiting: dict[Batch | None, Tensor] = {}

    def hand_to(self, batch: Batch | None) -> None:
        """Put the holder's state aside, and restore this block's.

        After an interrupt at any line, the next call still finds every state.
        """
        if batch is not self.holder:
            self.waiting.setdefault(self.holder, torch.default_generator.get_state())
            self.holder = batch
        if batch in self.waiting:
            torch.default_generator.set_state(self.waiting[batch])
            del self.waiting[batch]

    @contextlib.contextmanager
    def seeded_for(self, batch: Batch, seed: int) -> Iterator[None]:
        own = batches.own

        def enter() -> None:
            with self.lock:
                self.hand_to(batch)
                torch.default_generator.manual_seed(seed)
            own.enter(batch)

        def leave() -> None:
            own.leave(batch)
            with self.lock:
                self.hand_to(batches.innermost(own))
                self.waiting.pop(batch, None)

        return undone(enter, leave)


batches, shared_generator = _PerThread(), _SharedGenerator()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: setattr(shared_generator, "lock", threading.RLock()))


def _key_from(generator: torch.Generator | None) -> tuple[int, int]:
    bits = int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator))
    return bits & WORD, bits >> 32


@dataclasses.dataclass
class _Twin:
    """A CPU generator that follows a GPU's of the same seed."""

    generator: torch.Generator
    drawn: int = 0


@functools.lru_cache(64)
def _twin_of(seed: int) -> _Twin:
    return _Twin(torch.Generator().manual_seed(seed))


def _next_key(generator: torch.Generator | None, batch: Batch | None) -> tuple[int, int]:
    """Draw one op's key from a generator, or from torch's default one.

    A GPU's generator only counts: at offset 4 n it gives key n of the CPU's for its seed.
    """
    with shared_generator.lock:
        if generator is None or generator.device.type == "cpu":
            shared_generator.hand_to(batch)
            return _key_from(generator)
        seed, number = generator.initial_seed(), generator.get_offset() // 4
        twin = _twin_of(seed)
        drawn, twin.drawn = twin.drawn, sys.maxsize  # in case of an interrupt
        if drawn > number:
            drawn, twin.generator = 0, torch.Generator().manual_seed(seed)
        for start in range(drawn, number, _KEYS_A_SKIP):
            skipped = torch.empty(
                min(number - start, _KEYS_A_SKIP), dtype=torch.int64, device="cpu"
            )
            skipped.random_(generator=twin.generator)
        key, twin.drawn = _key_from(twin.generator), number + 1
        generator.set_offset(4 * twin.drawn)
        return key


def _key_of_each_replay(
    generator: torch.Generator | None, device: torch.device
) -> tuple[Tensor, ...]:
    """Return a key's two words as tensors, which each replay of the graph fills anew."""

    def draw() -> tuple[int, int]:
        return _next_key(generator, batches.innermost(batches.own))

    capture = open_capture("needs a new key at each replay")
    words = capture.key(draw, generator or torch.default_generator, device)
    if words is None:
        raise Unsupported(
            "in the backward pass of a CUDA graph, unless it repeats a draw of the same graph's"
        )
    return words.unbind()


def _by_position(shape: Sequence[int], device: torch.device | None, row_size: int) -> list[Tensor]:
    """Return the two parts of each element's counter.

    Element i of a row, in C order, has the counter i.
    """
    width = shape[-1] if shape else 1
    places = torch.arange(width, device=device).view(tuple(shape[-1:]))
    lines = torch.arange(math.prod(shape[:-1]), device=device).view((*shape[:-1], 1)[: len(shape)])
    counters = [lines * width, places]
    return [x % row_size for x in counters] if row_size else counters


def _by_coordinates(shape: Sequence[int], ranks: Integers, words: Integers) -> list[Any]:
    """Return the counters and keys of a ragged batch.

    The last two coordinates make the counter, and each other one is chained into the key. The first
    coordinate is the row's rank in its sample.
    """
    coordinates = list(np.ix_(ranks, *map(np.arange, shape[1:])))
    keys: Any = words.reshape(2, *coordinates[0].shape)
    for axis, coordinate in enumerate(coordinates[:-2]):
        counter: Any = coordinate, coordinate >> 32, axis, 1
        keys = philox(counter, *keys)[:2]
    if len(shape) == 1:
        return [np.zeros(1), coordinates[0], *keys]
    lines, places = coordinates[-2:]
    if lines.max(initial=0) >= _MOST_LINES or shape[-1] > _MOST_PLACES:
        raise ValueError(
            f"a random op has shape {tuple(shape)}, but with ragged=True a sample's last two "
            f"dimensions may be at most {_MOST_LINES} and {_MOST_PLACES}"
        )
    return [lines * _MOST_PLACES, places, *keys]


@contextlib.contextmanager
def window(ranges: Ranges) -> Iterator[None]:
    """Draw for a shard of a larger tensor. Each range is an axis, a start and a total length."""
    set_ranges = functools.partial(setattr, batches, "ranges")
    return undone(
        lambda: set_ranges(ranges or batches.ranges), functools.partial(set_ranges, batches.ranges)
    )


def key_for_positions() -> tuple[int, int] | None:
    """Draw the key that a Stream would on the CPU, if its counters would be the positions."""
    if batches.ranges or batches.of_rows(batches.in_force) is not None:
        return None
    batches.in_force.draws_outside += 1
    return _next_key(None, batches.innermost(batches.in_force))


class Stream:
    """One op's draws: for each element, a counter in two parts and a key in two words."""

    def __init__(
        self,
        shape: Sequence[int],
        device: torch.device | None,
        generator: torch.Generator | None,
        has_rows: bool = True,
    ) -> None:
        batch, ranges, whole = batches.of_rows(batches.in_force), batches.ranges, list(shape)
        batches.in_force.draws_outside += batch is None
        if ranges and batch is not None and shape[0] == len(batch.ids):
            ranges = [
                each for each in ranges if each[0]
            ]  # the ids already tell this rank's rows apart
        for axis, _, total in ranges:
            whole[axis] = total
        self.operands = self._operands(whole, device, generator, has_rows)
        for axis, start, total in ranges:
            at = axis - len(shape)
            self.operands = tuple(
                x.narrow(at, start, shape[at])
                if np.shape(x)[at:][:1] == (total,) and x.ndim >= -at
                else x
                for x in self.operands
            )

    @staticmethod
    def _operands(
        shape: Sequence[int],
        device: torch.device | None,
        generator: torch.Generator | None,
        has_rows: bool,
    ) -> tuple[Any, ...]:
        innermost = batches.innermost(batches.in_force)
        batch = batches.of_rows(batches.in_force) if has_rows and shape else None
        if innermost is not None and is_captured(torch.empty(0, device=device)):
            raise Unsupported(
                "inside samples() while a CUDA graph is captured, since each replay would have "
                "the same ids and step"
            )
        if batch is None:
            lines, places = (x.to(DOUBLE) for x in _by_position(shape, device, 0))
            if is_captured(places):
                return lines, places, *_key_of_each_replay(generator, places.device)
            return lines, places, *_next_key(generator, innermost)
        owners = batch.owners(shape)  # it may raise, so no key is drawn yet
        words = batch.keys(owners, _next_key(generator, innermost))
        if batch.is_ragged:
            operands = _by_coordinates(shape, _ranks(owners), words)
        else:
            batch.sizes_followed.add(tuple(shape[1 + (shape[0] == len(batch.ids)) :]))
            row_size = max(math.prod(shape) // max(len(batch.ids), 1), 1)
            keys = words.reshape(2, shape[0], *[1] * (len(shape) - 1))
            operands = [*_by_position(shape, device, row_size), *keys]
        return tuple(torch.as_tensor(x).to(device, DOUBLE, non_blocking=True) for x in operands)

    def draw(self, formula: Formula, dtype: torch.dtype, *parameters: Operand) -> Tensor:
        return apply(formula, *self.operands, *parameters, dtype=dtype)
