"""Between parts, each of FSDP's ranks keeps only its share of every parameter's unrounded sums."""

import torch
import torch.distributed as dist
from torch import Tensor

from reprosum._engine.totals import ExactTotals
from reprosum._libraries.torch.memory import NUMPY_DTYPES
from reprosum._libraries.torch.tensors import from_view
from reprosum.torch._collectives import carrier
from reprosum.torch._exact import bins
from reprosum.torch._exact.pending import PendingSum
from reprosum.torch._exact.ranks import Ranks


class RankShares:
    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self.shares: dict[int, ExactTotals] = {}

    def _length(self, pending: PendingSum) -> int:
        return -(-pending.totals.cells // self._ranks.size)

    def take(self, number: int, pending: PendingSum) -> None:
        """Add this rank's share of all ranks' sums for one parameter, which are left empty."""
        pending.move_to_bins()
        totals, length = pending.totals, self._length(pending)
        self._ranks.merge([totals])
        own = slice(self._ranks.rank * length, (self._ranks.rank + 1) * length)
        share = self.shares.setdefault(number, bins.no_totals(length, pending.device))
        if totals.nbytes and own.start < totals.cells:
            share.merge(bins.picked(totals, own))
        pending.clear()

    def rounded(self, number: int, pending: PendingSum, count: int) -> Tensor:
        self.take(number, pending)
        own = from_view(self.shares.pop(number).result(NUMPY_DTYPES[pending.dtype], count))
        own = own.to(carrier(self._ranks.group, own.device))
        every = own.new_empty(self._ranks.size, len(own))
        dist.all_gather([*every.view(torch.uint8)], own.view(torch.uint8), self._ranks.group)
        return every.view(-1)[: pending.totals.cells].view(pending.shape).to(pending.device)
