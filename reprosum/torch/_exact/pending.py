"""One tensor's unrounded gradient, and the memory that all of them share."""

import math
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from reprosum._core.summation import limbs
from reprosum._engine.totals import ExactTotals
from reprosum._libraries.torch.memory import NUMPY_DTYPES
from reprosum._libraries.torch.tensors import from_view
from reprosum.torch._exact import bins
from reprosum.torch._exact.summands import DEPTH, Kept, Matmuls, Summand, TableRows
from reprosum.torch._ops.common import DOUBLE

# Bins and kept factors together stay within this many bytes a parameter...
BYTES_A_PARAMETER = 20
# ...except that factors may always take this many, since moving a few at a time to bins is slow.
LEAST_BYTES = 1 << 25

_LEAST_EXPONENT = -1074
# The margin covers errors of second order, and those of the bound itself, up to 2**45 additions.
_UNIT = 1.02 * 2.0**-53


class PendingSum:
    """An unrounded sum. Its terms are in bins, or are kept as factors, which is far quicker."""

    def __init__(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> None:
        self.shape, self.dtype, self.device = tuple(shape), dtype, device
        self.clear()

    def clear(self) -> None:
        self.totals = bins.no_totals(math.prod(self.shape), self.device)
        self.kept: dict[Hashable, Kept] = {}
        self.versions: list[tuple[Tensor, int]] = []
        self.storages: dict[int, int] = {}  # the bytes at each address that is kept alive

    def add(self, given: Summand) -> None:
        is_narrow = self.dtype != DOUBLE and all(x.dtype != DOUBLE for x in given.tensors())
        summand = given.worth_keeping(self.shape) if is_narrow else None
        if summand is None:
            given.add_exactly(self.totals)
            return
        for x in summand.tensors():
            self.versions.append((x, x._version))
            self.storages[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        held = self.kept.setdefault(
            summand.layout() if isinstance(summand, Matmuls) else summand, summand
        )
        if held is not summand and isinstance(held, Matmuls) and isinstance(summand, Matmuls):
            held.pairs += summand.pairs

    def _summands(self) -> list[Kept]:
        if any(x._version != version for x, version in self.versions):
            raise RuntimeError(
                "an activation or a gradient was changed in place after backward() had used it, "
                "but global_batch() reads it later; change a copy"
            )
        return list(self.kept.values())

    def move_to_bins(self) -> None:
        for summand in self._summands():
            summand.add_exactly(self.totals)
        self.kept, self.versions, self.storages = {}, [], {}

    def rows_in_use(self) -> list[int] | None:
        """Return the table's rows that have terms, unless it has other terms too."""
        tables = [x.rows for x in self.kept.values() if isinstance(x, TableRows)]
        if self.totals.nbytes or len(tables) < len(self.kept):
            return None
        return torch.cat(tables).unique().tolist() if tables else []

    def of_rows(self, rows: Tensor) -> ExactTotals:
        """Return the totals of these sorted rows, which include all that are in use."""
        width = self.shape[-1] if len(self.shape) > 1 else 1
        totals = bins.no_totals(len(rows) * width, self.device)
        for summand in self._summands():
            if isinstance(summand, TableRows):
                slots = torch.searchsorted(rows, summand.rows)
                TableRows(slots, summand.values).add_exactly(totals)
        return totals

    def estimate(self, more_additions: int) -> Tensor:
        """Return each cell's sum in float64, and a bound on its error.

        A term that passes through n additions, in any order, errs by at most n / 2**53 of itself.
        """
        planes = torch.zeros(2, self.totals.cells, dtype=DOUBLE, device=self.device)
        if self.totals.nbytes:
            planes += from_view(self.totals.result(NUMPY_DTYPES[DOUBLE]))
            planes[1].abs_()
        additions = sum(summand.add_roughly(planes) for summand in self._summands())
        planes[1] *= (DEPTH + additions + more_additions) * _UNIT
        if self.totals.first * limbs.WIDTH < _LEAST_EXPONENT:
            planes[1] += 2.0**-1022
        return planes

    def exactly(self, is_chosen: Tensor, chosen: Tensor) -> ExactTotals:
        """Return the totals of some cells. This sum is of no use afterwards."""
        totals = bins.no_totals(len(chosen), self.device)
        if not len(chosen):
            return totals
        for summand in self._summands():
            if not summand.add_chosen(totals, is_chosen, chosen):
                summand.add_exactly(self.totals)
        if self.totals.nbytes:
            totals.merge(bins.picked(self.totals, chosen))
        return totals


class Budget:
    """Whenever too much is kept, moves to bins the sums that keep the most for their size."""

    def __init__(self, parameters: int, may_use_bins: bool = True) -> None:
        self.most, self._may_use_bins = BYTES_A_PARAMETER * parameters, may_use_bins
        self.sums: dict[PendingSum, None] = {}
        self._spare = 0  # at most what may yet be taken

    def _kept(self) -> int:
        return sum({at: size for each in self.sums for at, size in each.storages.items()}.values())

    def _in_bins(self) -> int:
        return sum(each.totals.nbytes for each in self.sums)

    def is_exceeded(self) -> bool:
        return self._kept() + self._in_bins() > max(self.most, LEAST_BYTES)

    def add(self, pending: PendingSum, summand: Summand) -> None:
        self.sums[pending], before = None, pending.totals.nbytes
        self._spare -= sum(x.untyped_storage().nbytes() for x in summand.tensors())
        pending.add(summand)
        self._spare -= pending.totals.nbytes - before
        while self._may_use_bins and self._spare < 0:
            self._spare = max(self.most - self._in_bins(), LEAST_BYTES) - self._kept()
            if self._spare < 0:
                max(
                    self.sums, key=lambda x: sum(x.storages.values()) / max(x.totals.cells, 1)
                ).move_to_bins()
