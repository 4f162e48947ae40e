"""The terms that one use of a tensor gives its gradient, held as their factors.

A summand can add itself exactly to bins, or roughly to an estimate. An estimate is two planes: the
sum in float64, and a bound on the sum of the terms' magnitudes.
"""

import dataclasses
import math
from collections.abc import Hashable, Iterator
from typing import Any, Self

import torch
from torch import Tensor

from reprosum._engine.totals import ExactTotals
from reprosum._jobs.tiling import tiles_within
from reprosum.torch._exact import bins, cells
from reprosum.torch._ops.common import DOUBLE

# A tile has at most this many terms a cell, and this many lines a side.
LONGEST_SUM, _MOST_LINES = 1024, 512
# An estimate's gemms are this short. Its error grows with that, and so do the cells left open.
DEPTH = 256
# One cell by itself costs about as much as this many in a gemm of slices.
_COST_OF_A_CELL = 64

Pair = tuple[Tensor, Tensor]


@dataclasses.dataclass(eq=False)
class Terms:
    """values * factors, unrounded. `where` has their dimensions, and may have size 1 in some."""

    where: Tensor
    values: Tensor
    factors: Tensor | None = None

    def __post_init__(self) -> None:
        if self.factors is not None:
            self.values, self.factors = torch.broadcast_tensors(self.values, self.factors)
            self.factors = self.factors[None]
        # With one more axis, no tensor is 0-d.
        self.values = self.values[None]
        self.where = cells.compact(self.where.expand(self.values.shape), range(self.values.ndim))

    def to(self, device: torch.device) -> Self:
        self.values = self.values.to(device)
        self.factors = None if self.factors is None else self.factors.to(device)
        return self

    def tensors(self) -> list[Tensor]:
        return [self.values] if self.where.is_meta else [self.values, self.where]

    def worth_keeping(self, shape: tuple[int, ...]) -> "TableRows | None":
        """Return the terms as a few rows of a large table, if they are: that is less than bins."""
        where, width = self.where, shape[-1] if len(shape) > 1 else 1
        if self.factors is not None or where.shape != self.values.shape:
            return None
        if where.is_meta or 2 * where.numel() > math.prod(shape) or where.numel() % width:
            return None
        where, values = where.reshape(-1, width), self.values.reshape(-1, width)
        is_used, rows = where.amax(1) != cells.NOWHERE, where[:, 0] // width
        if not is_used.all():
            where, values, rows = where[is_used], values[is_used], rows[is_used]
        whole = rows[:, None] * width + torch.arange(width, device=where.device)
        return TableRows(rows.to(values.device), values) if torch.equal(where, whole) else None

    def add_exactly(self, totals: ExactTotals) -> None:
        if self.factors is None:
            bins.add_terms(totals, self.where, self.values)
        else:
            bins.add_products(totals, self.where, self.values, self.factors)


@dataclasses.dataclass(eq=False)
class TableRows:
    """Terms that fill whole rows of a table."""

    rows: Tensor
    values: Tensor

    def tensors(self) -> list[Tensor]:
        return [self.rows, self.values]

    def add_exactly(self, totals: ExactTotals) -> None:
        if len(self.rows):
            bins.add_rows(totals, self.values, self.rows)

    def add_roughly(self, estimate: Tensor) -> int:
        """Add to an estimate, and return the most additions that this made to one cell."""
        for plane, terms in zip(estimate, (self.values, self.values.abs()), strict=True):
            plane.view(-1, terms.shape[1]).index_add_(0, self.rows, terms.to(DOUBLE))
        return int(self.rows.bincount(minlength=1).max())

    def add_chosen(self, totals: ExactTotals, is_chosen: Tensor, chosen: Tensor) -> bool:
        """Add to the totals of the chosen cells alone. Say whether that was worth doing."""
        width = self.values.shape[1]
        at, columns = is_chosen.view(-1, width)[self.rows].nonzero(as_tuple=True)
        if len(at):
            slots = torch.searchsorted(chosen, self.rows[at] * width + columns)
            bins.add_rows(totals, self.values[at, columns][:, None], slots)
        return True


def _joined(parts: list[Tensor]) -> Tensor:
    """Concatenate lines in float64, laid out as the first are."""
    (items, lines, _), length = parts[0].shape, sum(part.shape[-1] for part in parts)
    if parts[0].stride(1) == 1:
        out = parts[0].new_empty(items, length, lines, dtype=DOUBLE).mT
    else:
        out = parts[0].new_empty(items, lines, length, dtype=DOUBLE)
    for run, part in zip(out.split([x.shape[-1] for x in parts], -1), parts, strict=True):
        run.copy_(part)
    return out


@dataclasses.dataclass(eq=False)
class Matmuls:
    """The sum of left @ right.mT over some pairs. Each of the four kinds of axis may be several.

    `where` is (*items, *rows, *columns), left (*items, *rows, *inner), right (*items, *columns,
    *inner).
    """

    where: Tensor
    pairs: list[Pair]
    item_axes: int
    row_axes: int

    def to(self, device: torch.device) -> Self:
        self.pairs = [(left.to(device), right.to(device)) for left, right in self.pairs]
        return self

    def tensors(self) -> list[Tensor]:
        held = [x for pair in self.pairs for x in pair]
        return held if self.where.is_meta else [*held, self.where]

    def worth_keeping(self, shape: tuple[int, ...]) -> Self:
        return self

    def layout(self) -> Hashable:
        """Return a key for the products that can be joined, such as a recurrent layer's many."""
        where = self.where
        cells = (where.shape, where.stride(), where.storage_offset()) if where.is_meta else id(self)
        return cells, self.item_axes, self.row_axes

    def _sides(self, per_axis: Any) -> tuple[Any, Any]:
        """Split something that has an entry for each axis of `where` between left and right."""
        stop = self.item_axes + self.row_axes
        return tuple(per_axis[:stop]), (*per_axis[: self.item_axes], *per_axis[stop:])

    def _runs(self) -> list[list[Pair]]:
        runs: list[list[Pair]] = []
        outer, length = self.item_axes + self.row_axes, LONGEST_SUM
        for left, right in self.pairs:
            for tile in tiles_within(left.shape[outer:], LONGEST_SUM):
                inner: Any = ..., *tile
                pair = left[inner], right[inner]
                more = math.prod(pair[0].shape[outer:])
                if length + more > LONGEST_SUM:
                    runs.append([])
                    length = 0
                runs[-1].append(pair)
                length += more
        return runs

    def _tiles(self, runs: list[list[Pair]]) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yield tiles of `where`, each with 3-D float64 factors."""
        shape, stop = self.where.shape, self.item_axes + self.row_axes
        rows, columns = shape[self.item_axes : stop], shape[stop:]
        widest = max(math.prod(rows), math.prod(columns))
        for items in tiles_within(shape[: self.item_axes], max(_MOST_LINES // widest, 1)):
            count = math.prod(self.where[items].shape[: self.item_axes])

            def lines(run: list[Pair], side: int, tile: Any, count: int = count) -> Tensor:
                parts = [pair[side][tile] for pair in run]
                height = math.prod(parts[0].shape[self.item_axes : len(tile)])
                return _joined([part.reshape(count, height, -1) for part in parts])

            for run in runs:
                for across in tiles_within(columns, _MOST_LINES):
                    right = lines(run, 1, (*items, *across))
                    for down in tiles_within(rows, _MOST_LINES):
                        left = lines(run, 0, (*items, *down))
                        yield self.where[*items, *down, *across], left, right

    def add_exactly(self, totals: ExactTotals) -> None:
        is_long = any(x.dtype == DOUBLE for x in self.tensors())
        for where, left, right in self._tiles(self._runs()):
            bins.add_matmul(totals, where, left, right, is_long)

    def add_roughly(self, estimate: Tensor) -> int:
        runs, measured = self._runs(), None
        bins.require_true_float64(estimate)
        for where, left, right in self._tiles(runs):
            both = left.new_empty(2, len(left), left.shape[1], right.shape[1])
            both[0] = 0
            for x, y in zip(left.split(DEPTH, -1), right.split(DEPTH, -1), strict=True):
                both[0] += torch.bmm(x, y.mT, out=both[1])
            if right is not measured:  # it serves several tiles
                measured, of_right = right, right.square().sum(-1).sqrt_()
            # Cauchy and Schwarz bound the magnitudes.
            torch.mul(left.square_().sum(-1).sqrt_()[..., None], of_right[:, None], out=both[1])
            cells.add_at(estimate, where, both)
        return LONGEST_SUM // DEPTH + len(runs) * cells.repeats(self.where, estimate.device)

    def add_chosen(self, totals: ExactTotals, is_chosen: Tensor, chosen: Tensor) -> bool:
        found, at = cells.find(self.where, is_chosen)
        if len(at) * _COST_OF_A_CELL > max(self.where.numel(), 1 << 12):
            return False
        slots, runs = torch.searchsorted(chosen, at), self._runs()
        for tile in tiles_within(at.shape, bins.TILE // LONGEST_SUM):
            of_left, of_right = self._sides([each[tile] for each in found])
            for run in runs:
                products = [(x[of_left].to(DOUBLE) * y[of_right]).flatten(1) for x, y in run]
                bins.add_terms(totals, slots[tile][:, None], torch.cat(products, 1))
        return True


Summand = Terms | Matmuls
Kept = TableRows | Matmuls
