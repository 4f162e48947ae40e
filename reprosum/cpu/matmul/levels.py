"""Hard products: picks how many slices each tile needs, by trying a sample of its open entries."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from reprosum._core.summation.slices import plane_pairs
from reprosum._jobs.dtypes import Array
from reprosum._jobs.tiling import tiles_that_fit
from reprosum.cpu.common.layout import Codes
from reprosum.cpu.matmul import ladder
from reprosum.cpu.matmul.attempts import MAGNITUDES
from reprosum.cpu.matmul.ladder import LAST, RESOLVE_COST, Step
from reprosum.cpu.runtime.views import CODES
from reprosum.cpu.sums.ladder import open_outputs

MAX_LEVEL = 6
# Rung 3 costs so much that above this share of open entries another attempt is cheaper.
RESOLVE_SHARE = 0.03
# A glance at this many lines of each side costs about 2% of a product of that many terms.
_GLANCE, LOOK_AHEAD_FROM = 3, 1 << 26
_CANCELLED = 2.0**-20
_SAMPLE_LINES = 16
TILE_ENTRIES = 1 << 20


class Operands(NamedTuple):
    """A product's arrays, all with the result's batch shape."""

    a: Array
    b: Array
    bias: Array | None
    out: Array

    @classmethod
    def of(cls, a: Array, b: Array, bias: Array | None, out: Array) -> "Operands":
        a, b = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
        batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        out = out.reshape(*batch, a.shape[-2], b.shape[-1])
        bias = None if bias is None else np.broadcast_to(bias, out.shape)
        a, b = (np.broadcast_to(x, (*batch, *x.shape[-2:])) for x in (a, b))
        return cls(a, b, bias, out)

    def laid_out(self) -> "Operands":
        """Lay the bias out as the result, which an attempt at a given level needs."""
        return self if self.bias is None else self._replace(bias=np.ascontiguousarray(self.bias))

    def tile(self, where: tuple[slice, ...]) -> "Operands":
        (*batch, rows, columns), bias = where, None if self.bias is None else self.bias[where]
        a, b = self.a[(*batch, rows)], self.b[(*batch, slice(None), columns)]
        return Operands(a, b, bias, self.out[where])

    def first_level(self) -> int:
        codes = Codes(CODES[self.a.dtype], CODES[self.out.dtype], CODES[self.b.dtype], 0)
        return ladder.first_level(codes, self.a.shape[-1], self.uses_blas(1))

    def uses_blas(self, level: int) -> bool:
        (rows, columns), length = self.out.shape[-2:], self.a.shape[-1]
        return level != MAGNITUDES and ladder.needs_blas(rows, columns, length, level > 0)

    def run(self, step: Step) -> int:
        return ladder.multiply[()].run((*self, 0, step))


def _sample_of(found: Array) -> Array:
    return found[np.linspace(0, len(found) - 1, min(len(found), _SAMPLE_LINES), dtype=int)]


def _cheapest(
    levels: Iterable[int], given: Operands, item: int, rows: Array, columns: Array
) -> int | None:
    at = np.unravel_index(item, given.out.shape[:-2])
    out = np.empty((len(rows), len(columns)), given.out.dtype)
    bias = None if given.bias is None else given.bias[at][np.ix_(rows, columns)].copy()
    sample, best, least_cost = (
        Operands(given.a[at][rows], given.b[at][:, columns], bias, out),
        None,
        math.inf,
    )
    for level in levels:
        products = 2 if level == MAGNITUDES else len(plane_pairs(level))
        if products >= least_cost:
            break
        # BLAS is used as the tile will use it, since our own kernel has a tighter bound.
        share = sample.run(Step(level, given.uses_blas(level), may_retry=False)) / out.size
        if share <= RESOLVE_SHARE and products + RESOLVE_COST * share < least_cost:
            best, least_cost = level, products + RESOLVE_COST * share
    return best


def _level_for_sample(tile: Operands, failed: int) -> int | None:
    """Return the cheapest level that settles a sample of the open entries, if one does."""
    is_open = open_outputs(tile.out).reshape(-1, *tile.out.shape[-2:])
    item = int(is_open.sum(axis=(1, 2)).argmax())
    rows, columns = (_sample_of(is_open[item].any(axis).nonzero()[0]) for axis in (1, 0))
    levels = [MAGNITUDES] * (failed == 0) + list(range(max(failed, 0) + 1, MAX_LEVEL + 1))
    return _cheapest(levels, tile, item, rows, columns)


def _as_float64(x: Array) -> Array:
    if x.dtype.kind == "V":  # bfloat16, which is the top half of a float32
        x = (x.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return x.astype(np.float64)


def level_foreseen(given: Operands) -> int | None:
    """Look at a few entries of a large product, to spare one that cancels its first attempt."""
    left, right = (x[(0,) * (x.ndim - 2)] for x in (given.a, given.b.mT))
    if left.size * len(right) < LOOK_AHEAD_FROM or min(len(left), len(right)) < 16 * _GLANCE:
        return None
    ours, theirs = (x[len(x) // n :: len(x) // _GLANCE + 1] for x, n in ((left, 13), (right, 17)))
    with np.errstate(all="ignore"):
        terms = _as_float64(ours)[:, None] * _as_float64(theirs)
        if (abs(terms.sum(2)) < _CANCELLED * abs(terms).sum(2)).mean() < 0.5:
            return None
    rows, columns = (_sample_of(np.arange(len(x))) for x in (left, right))
    return _cheapest(range(given.first_level(), MAX_LEVEL + 1), given, 0, rows, columns)


def attempt(tile: Operands, level: int) -> int:
    return tile.run(Step(level, tile.uses_blas(level)))


def _axis_to_halve(*sizes: int) -> int:
    """Pick the axis along which to halve a tile.

    Batch axes go first, from the outermost, so that a tile's items are evenly spaced.
    """
    longer = [axis for axis, size in enumerate(sizes[:-2]) if size > 1]
    return longer[0] if longer else len(sizes) - 1 - (sizes[-2] >= sizes[-1])


def finish(given: Operands, failed: int) -> None:
    """Write what an attempt left open. A sample can mislead, so a tile may climb again."""
    left_open, shape = 0, given.out.shape
    for where in tiles_that_fit(shape, lambda *x: math.prod(x) <= TILE_ENTRIES, _axis_to_halve):
        tile, level = given.tile(where), failed
        count = int(np.count_nonzero(open_outputs(tile.out)))
        while count > RESOLVE_SHARE * tile.out.size:
            if (higher := _level_for_sample(tile, level)) is None:
                break
            count, level = attempt(tile, higher), higher
        left_open += count
    if left_open:
        given.run(Step(LAST, left_open=left_open))
