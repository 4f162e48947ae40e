"""Where a random op's values come from: one key an op, and within samples(), one a row."""

import contextlib
import dataclasses
import math
import os
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from reprosum._core.elementwise.formula import Formula
from reprosum._core.elementwise.philox import WORD, philox
from reprosum.torch._ops.common import WIDE, apply
from reprosum.torch._scopes import Scopes


@dataclasses.dataclass(eq=False)
class Batch:
    ids: NDArray[np.int64]
    salt: tuple[int, int]  # two words of the seed and step; torch's generator keeps only 32 bits


class Batches(Scopes[Batch]):
    """The samples() blocks that a thread is in, which autograd's threads must see too."""

    def __init__(self) -> None:
        super().__init__()
        self.modes_entered = 0


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.own = self.in_force = Batches()  # the second is that of the mode whose rule is running

    def innermost(self, of: Batches) -> Batch | None:
        return next(reversed(of.of_this_task() if of is self.own else of.open), None)


class _SharedGenerator:
    """torch has one CPU generator. Blocks that overlap, in threads or tasks, take turns with it."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.holder: Batch | None = None  # None stands for all code outside samples()
        self.waiting: dict[Batch | None, Tensor] = {}

    def hand_to(self, batch: Batch | None) -> None:
        if batch is not self.holder:
            self.waiting[self.holder] = torch.default_generator.get_state()
            self.holder = batch
            if batch in self.waiting:
                torch.default_generator.set_state(self.waiting.pop(batch))

    @contextlib.contextmanager
    def seeded_for(self, batch: Batch, seed: int) -> Iterator[None]:
        own = batches.own
        with self.lock:
            self.hand_to(batch)
            torch.default_generator.manual_seed(seed)
        own.enter(batch)
        try:
            yield
        finally:
            own.open.remove(batch)
            with self.lock:
                self.hand_to(batches.innermost(own))
                del self.waiting[batch]


batches, shared_generator = _PerThread(), _SharedGenerator()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: setattr(shared_generator, "lock", threading.RLock()))


def _next_key(generator: torch.Generator | None, batch: Batch | None) -> tuple[int, int]:
    if generator is None or generator.device.type == "cpu":
        with shared_generator.lock:
            shared_generator.hand_to(batch)
            key = torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator)
        return int(key) & WORD, int(key) >> 32
    seed, offset = generator.initial_seed(), generator.get_offset()
    generator.set_offset(offset + 4)
    return philox((offset, offset >> 32, 0, 0), seed, seed >> 32)[:2]


class Stream:
    """One op's draws. Element i of a row, in C order, has the counter i under the row's key."""

    def __init__(
        self, shape: Sequence[int], device: Any, generator: Any, has_rows: bool = True
    ) -> None:
        innermost = batches.innermost(batches.in_force)
        batch = innermost if has_rows and shape else None
        rows = len(batch.ids) if batch else 1
        if batch and (shape[0] % rows if rows else shape[0]):
            raise ValueError(
                f"a random op has shape {tuple(shape)}, but inside samples() its leading dimension "
                f"must be a multiple of len(ids), which is {rows}"
            )
        keys: Any = _next_key(generator, innermost)
        width, row_size = shape[-1] if shape else 1, max(math.prod(shape) // max(rows, 1), 1)
        places = torch.arange(width, device=device).view(tuple(shape[-1:]))
        starts = (
            torch.arange(math.prod(shape[:-1]), device=device).view((*shape[:-1], 1)[: len(shape)])
            * width
        )
        if batch:
            ids, salt = batch.ids, batch.salt
            counter: Any = ids, ids >> 32, *(np.full_like(ids, word) for word in salt)
            words = np.array(philox(counter, *keys)[:2]).repeat(shape[0] // max(rows, 1), 1)
            keys = (
                torch.from_numpy(words)
                .to(starts.device, WIDE)
                .view(2, shape[0], *[1] * (len(shape) - 1))
            )
            starts, places = starts % row_size, places % row_size
        self.operands = starts.to(WIDE), places.to(WIDE), *keys

    def draw(self, formula: Formula, dtype: torch.dtype, *parameters: Any) -> Tensor:
        return apply(formula, *self.operands, *parameters, dtype=dtype)
