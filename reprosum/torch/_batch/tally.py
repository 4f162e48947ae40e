"""One tensor's unrounded gradient, and the memory that all of them share."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from reprosum._core.summation import limbs
from reprosum._engine.totals import ExactTotals
from reprosum._libraries.torch.tensors import NUMPY_DTYPES, from_view, view_of
from reprosum.torch._batch import bins
from reprosum.torch._batch.pieces import DEPTH, Kept, Piece, Product, Rows
from reprosum.torch._ops.common import WIDE

# Bins and kept factors together stay within this many bytes a parameter...
BYTES_A_PARAMETER = 20
# ...except that factors may always take this many, since folding a few at a time is slow.
LEAST_BYTES = 1 << 25

_LEAST_EXPONENT = -1074
# The margin covers errors of second order, and those of the bound itself, up to 2**45 additions.
_UNIT = 1.02 * 2.0**-53


class Tally:
    """The terms are either folded into bins, or kept as their factors, which is far quicker."""

    def __init__(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> None:
        self.shape, self.dtype, self.device = tuple(shape), dtype, device
        self.clear()

    def clear(self) -> None:
        self.totals = bins.no_totals(math.prod(self.shape), self.device)
        self.kept: dict[Any, Kept] = {}
        self.versions: list[tuple[Tensor, int]] = []
        self.storages: dict[int, int] = {}  # the bytes at each address that is kept alive

    def add(self, given: Piece) -> None:
        is_narrow = self.dtype != WIDE and all(x.dtype != WIDE for x in given.tensors())
        piece = given.worth_keeping(self.shape) if is_narrow else None
        if piece is None:
            given.add_exactly(self.totals)
            return
        for x in piece.tensors():
            self.versions.append((x, x._version))
            self.storages[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        held = self.kept.setdefault(piece.layout() if isinstance(piece, Product) else piece, piece)
        if held is not piece and isinstance(held, Product) and isinstance(piece, Product):
            held.pairs += piece.pairs

    def _pieces(self) -> list[Kept]:
        if any(x._version != version for x, version in self.versions):
            raise RuntimeError(
                "an activation or a gradient was changed in place after backward() had used it, "
                "but global_batch() reads it later; change a copy"
            )
        return list(self.kept.values())

    def fold(self) -> None:
        for piece in self._pieces():
            piece.add_exactly(self.totals)
        self.kept, self.versions, self.storages = {}, [], {}

    def rows_in_use(self) -> list[int] | None:
        """Return the table's rows that have terms, unless it has other terms too."""
        tables = [x.rows for x in self.kept.values() if isinstance(x, Rows)]
        if self.totals.nbytes or len(tables) < len(self.kept):
            return None
        return torch.cat(tables).unique().tolist() if tables else []

    def of_rows(self, rows: Tensor) -> ExactTotals:
        """Return the totals of these sorted rows, which include all that are in use."""
        width = self.shape[-1] if len(self.shape) > 1 else 1
        totals = bins.no_totals(len(rows) * width, self.device)
        for piece in self._pieces():
            if isinstance(piece, Rows):
                Rows(torch.searchsorted(rows, piece.rows), piece.values).add_exactly(totals)
        return totals

    def estimate(self, more_additions: int) -> Tensor:
        """Return each cell's sum in float64, and a bound on its error.

        A term that passes through n additions, in any order, errs by at most n / 2**53 of itself.
        """
        planes = torch.zeros(2, self.totals.cells, dtype=WIDE, device=self.device)
        if self.totals.nbytes:
            planes += from_view(self.totals.result(NUMPY_DTYPES[WIDE]))
            planes[1].abs_()
        additions = sum(piece.add_roughly(planes) for piece in self._pieces())
        planes[1] *= (DEPTH + additions + more_additions) * _UNIT
        if self.totals.first * limbs.WIDTH < _LEAST_EXPONENT:
            planes[1] += 2.0**-1022
        return planes

    def exactly(self, is_chosen: Tensor, chosen: Tensor) -> ExactTotals:
        """Return the totals of some cells. The tally is of no use afterwards."""
        totals = bins.no_totals(len(chosen), self.device)
        if not len(chosen):
            return totals
        for piece in self._pieces():
            if not piece.add_chosen(totals, is_chosen, chosen):
                piece.add_exactly(self.totals)
        if self.totals.nbytes:
            planes, flags = self.totals.words, self.totals.flags
            folded = ExactTotals(
                view_of(from_view(planes)[:, chosen]) if len(planes) else totals.words[:0],
                self.totals.first,
                None if flags is None else view_of(from_view(flags)[chosen]),
            )
            folded.load = self.totals.load
            totals.merge(folded)
        return totals


class Budget:
    """Folds the tallies that keep the most for their size, whenever too much is kept."""

    def __init__(self, parameters: int, may_fold: bool = True) -> None:
        self.most, self._may_fold = BYTES_A_PARAMETER * parameters, may_fold
        self.tallies: dict[Tally, None] = {}
        self._spare = 0  # at most what may yet be taken

    def _kept(self) -> int:
        return sum(
            {at: size for each in self.tallies for at, size in each.storages.items()}.values()
        )

    def _in_bins(self) -> int:
        return sum(each.totals.nbytes for each in self.tallies)

    def is_exceeded(self) -> bool:
        return self._kept() + self._in_bins() > max(self.most, LEAST_BYTES)

    def add(self, tally: Tally, piece: Piece) -> None:
        self.tallies[tally], before = None, tally.totals.nbytes
        self._spare -= sum(x.untyped_storage().nbytes() for x in piece.tensors())
        tally.add(piece)
        self._spare -= tally.totals.nbytes - before
        while self._may_fold and self._spare < 0:
            self._spare = max(self.most - self._in_bins(), LEAST_BYTES) - self._kept()
            if self._spare < 0:
                max(
                    self.tallies, key=lambda x: sum(x.storages.values()) / max(x.totals.cells, 1)
                ).fold()
