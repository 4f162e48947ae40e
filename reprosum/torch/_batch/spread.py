"""Between parts, each of FSDP's ranks keeps only its share of every parameter's unrounded sums."""

import torch
import torch.distributed as dist
from torch import Tensor

from reprosum._engine.totals import ExactTotals
from reprosum._libraries.torch.tensors import NUMPY_DTYPES, from_view, view_of
from reprosum.torch._batch import bins
from reprosum.torch._batch.ranks import Ranks
from reprosum.torch._batch.tally import Tally


class Spread:
    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self.shares: dict[int, ExactTotals] = {}

    def _length(self, tally: Tally) -> int:
        return -(-tally.totals.cells // self._ranks.size)

    def take(self, number: int, tally: Tally) -> None:
        """Every rank gives its tally of one parameter, which is left empty."""
        tally.fold()
        totals, length = tally.totals, self._length(tally)
        self._ranks.merge([totals])
        own = slice(self._ranks.rank * length, (self._ranks.rank + 1) * length)
        share = self.shares.setdefault(number, bins.no_totals(length, tally.device))
        if totals.nbytes and own.start < totals.cells:
            flags = None if totals.flags is None else view_of(from_view(totals.flags)[own])
            part = ExactTotals(
                view_of(from_view(totals.words)[:, own].contiguous()), totals.first, flags
            )
            part.load = totals.load
            share.merge(part)
        tally.clear()

    def rounded(self, number: int, tally: Tally, count: int) -> Tensor:
        self.take(number, tally)
        own = from_view(self.shares.pop(number).result(NUMPY_DTYPES[tally.dtype], count))
        every = own.new_empty(self._ranks.size, len(own))
        dist.all_gather([*every.view(torch.uint8)], own.view(torch.uint8), self._ranks.group)
        return every.view(-1)[: tally.totals.cells].view(tally.shape)
