"""Where a random op's values come from: one key an op, and within samples(), one a row."""

import math
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from reprosum._core.formula import Formula
from reprosum._core.philox import WORD, philox
from reprosum.torch._ops.common import WIDE, apply


class Batch(NamedTuple):
    ids: NDArray[np.int64]
    salt: tuple[int, int]  # two words of the seed and step; torch's generator keeps only 32 bits


class Batches:
    """The samples() blocks that a thread is in, which autograd's threads must see too."""

    def __init__(self) -> None:
        self.open: list[Batch] = []
        self.modes_entered = 0


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.own = self.in_force = Batches()  # the second is that of the mode whose rule is running


batches = _PerThread()


def _next_key(generator: torch.Generator | None) -> tuple[int, int]:
    if generator is None or generator.device.type == "cpu":
        bits = int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator))
        return bits & WORD, bits >> 32
    seed, offset = generator.initial_seed(), generator.get_offset()
    generator.set_offset(offset + 4)
    return philox((offset, offset >> 32, 0, 0), seed, seed >> 32)[:2]


class Stream:
    """One op's draws. Element i of a row, in C order, has the counter i under the row's key."""

    def __init__(
        self, shape: Sequence[int], device: Any, generator: Any, has_rows: bool = True
    ) -> None:
        open_batches = batches.in_force.open if has_rows and shape else []
        rows = len(open_batches[-1].ids) if open_batches else 1
        if open_batches and (shape[0] % rows if rows else shape[0]):
            raise ValueError(
                f"a random op has shape {tuple(shape)}, but inside samples() its leading dimension "
                f"must be a multiple of len(ids), which is {rows}"
            )
        keys: Any = _next_key(generator)
        width, row_size = shape[-1] if shape else 1, max(math.prod(shape) // max(rows, 1), 1)
        places = torch.arange(width, device=device).view(tuple(shape[-1:]))
        starts = (
            torch.arange(math.prod(shape[:-1]), device=device).view((*shape[:-1], 1)[: len(shape)])
            * width
        )
        if open_batches:
            ids, salt = open_batches[-1]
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
