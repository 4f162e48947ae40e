"""Adds terms, and products unrounded, to exact totals at any cells."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from reprosum._core.summation import limbs
from reprosum._engine import products
from reprosum._engine.backends import backend_of
from reprosum._engine.rationals import Exact, values_of
from reprosum._engine.totals import WORD, ExactTotals
from reprosum._jobs.dtypes import AnyArray
from reprosum._jobs.tiling import tiles_within
from reprosum._libraries.torch.tensors import from_view, view_of
from reprosum.torch._exact import cells, merging
from reprosum.torch._ops.common import DOUBLE

# The most elements of a `where` at once. Were all of one cell, their words would still fit.
TILE = limbs.MAX_LOAD // 2
# A remainder with fewer entries than this share costs less term by term than as one more slice.
_SPARSE = 1 / 128
# So few cells may have more bins than they use, which spares the time to trim them.
_FEW_CELLS = 1 << 14
_EXPONENT_BITS = 0x7FF << 52


def no_totals(count: int, device: torch.device) -> ExactTotals:
    like = view_of(torch.empty(0, dtype=torch.int64, device=device))
    return ExactTotals(backend_of(like).empty(like, (0, count), WORD))


def add_rows(totals: ExactTotals, rows: Tensor, slots: Tensor | None = None) -> None:
    totals.ready_to_add(view_of(rows), None if slots is None else view_of(slots))()


def picked(totals: ExactTotals, cells: Tensor | slice) -> ExactTotals:
    """Return a copy of the totals of some cells."""
    return totals.mapped(
        lambda x: view_of(from_view(x)[..., cells].clone(memory_format=torch.contiguous_format))
    )


def merge_at(totals: ExactTotals, where: Tensor, other: ExactTotals, shift: int = 0) -> None:
    """Add, and use up, sums with a cell for each element of `where`, times 2 ** (WIDTH * shift)."""

    def add(ours: AnyArray, theirs: AnyArray) -> None:
        cells.add_at(from_view(ours), where, from_view(theirs))

    def flag(ours: AnyArray, theirs: AnyArray) -> None:
        counts = merging.flags_as_counts(from_view(ours))
        cells.add_at(counts, where, merging.flags_as_counts(from_view(theirs)))
        from_view(ours).copy_(merging.counts_as_flags(counts))

    other.shift(shift)
    totals.merge_through(other, add, flag, cells.repeats(where, from_view(other.words).device))


def add_terms(totals: ExactTotals, where: Tensor, terms: Tensor, shift: int = 0) -> None:
    """Add each term to its cell.

    `where` has the terms' dimensions, and size 1 along those that are summed.
    """
    summed = [axis for axis, size in enumerate(where.shape) if size == 1]
    order = [*summed, *(axis for axis in range(where.ndim) if axis not in summed)]
    is_whole = where.is_meta and where.is_contiguous() and where.numel() == totals.cells
    if is_whole and not shift and totals.cells <= _FEW_CELLS:
        add_rows(totals, terms.permute(order).reshape(-1, totals.cells))
        return
    for tile in tiles_within(where.shape, TILE):
        part = terms[tuple(slice(None) if at in summed else each for at, each in enumerate(tile))]
        own = no_totals(where[tile].numel(), terms.device)
        add_rows(own, part.permute(order).reshape(-1, own.cells))
        merge_at(totals, where[tile], own, shift)


def add_products(totals: ExactTotals, where: Tensor, x: Tensor, y: Tensor) -> None:
    """Like add_terms for x * y. The factors have one shape."""
    for tile in tiles_within(x.shape, TILE):
        pairs = zip(tile, where.shape, strict=True)
        at = where[tuple(slice(None) if size == 1 else each for each, size in pairs)]
        for terms, shift in products.product_terms(view_of(x[tile]), view_of(y[tile])):
            add_terms(totals, at, from_view(terms), shift)


def _finite_bands(x: Tensor) -> tuple[list[tuple[Tensor, int]], bool]:
    parts, has_specials = products.finite_bands(view := view_of(x))
    return [(x if part is view else from_view(part), shift) for part, shift in parts], has_specials


def _slices(lines: Tensor, width: int) -> tuple[list[Tensor], Tensor]:
    """Split lines into slices, of integers up to 2 ** width times a unit, and a sparse rest."""
    slices = []
    while int(lines.count_nonzero()) > _SPARSE * lines.numel():
        tops = torch.maximum(lines.amax(-1, keepdim=True), -lines.amin(-1, keepdim=True))
        powers = (tops.view(torch.int64) & _EXPONENT_BITS).view(DOUBLE)
        shifter = powers * (1.5 * 2.0 ** (53 - width))
        slices.append((lines + shifter).sub_(shifter))
        lines = lines - slices[-1]
    return slices, lines


def _add_sparse(totals: ExactTotals, sparse: Tensor, dense: Tensor, are_long: bool) -> None:
    """Add sparse @ dense.mT."""
    for entries in sparse.nonzero().split(max(TILE // dense.shape[1], 1)):
        item, line, at = entries.unbind(1)
        if len(item):
            factors = dense.mT[item, at], sparse[item, line, at][:, None]
            for rows in products.banded_terms(view_of(factors[0]), view_of(factors[1]), are_long):
                add_rows(totals, from_view(rows), item * sparse.shape[1] + line)


def require_true_float64(x: Tensor) -> None:
    """Raise unless torch's own float64 product, on this device, can be relied on."""
    if x.is_cuda:
        from reprosum.cuda.backend import require_classical_products  # loads numba-cuda

        require_classical_products()


def add_matmul(
    totals: ExactTotals, where: Tensor, left: Tensor, right: Tensor, is_long: bool
) -> None:
    """Add left @ right.mT, for 3-D float64 factors. Unless is_long, they hold float32 values.

    Products of slices are sums of integers below 2 ** 53, so any gemm gets them exactly.
    """
    require_true_float64(left)
    width, device = (53 - (left.shape[-1] - 1).bit_length()) // 2, left.device
    shape = len(left), left.shape[1], right.shape[1]

    (lefts, left_has_specials), (rights, right_has_specials) = map(_finite_bands, (left, right))
    if left_has_specials or right_has_specials:
        x, y = (each.sign().where(each.isfinite(), each) for each in (left, right))
        signs = (x @ y.mT).view(where.shape)
        add_terms(totals, where, signs.masked_fill_(signs.isfinite(), 0))
    for (x, shift), (y, more) in itertools.product(lefts, rights):
        own, turned = no_totals(where.numel(), device), no_totals(where.numel(), device)
        (of_x, rest_of_x), (of_y, rest_of_y) = _slices(x, width), _slices(y, width)
        outs = x.new_empty(len(of_y), *shape)
        for each in of_x if of_y else []:
            for out, other in zip(outs, of_y, strict=True):
                torch.bmm(each, other.mT, out=out)
            add_rows(own, outs.flatten(1))
        _add_sparse(own, rest_of_x, y, is_long)
        _add_sparse(turned, rest_of_y, x - rest_of_x, is_long)
        merge_at(own, cells.whole(shape).mT, turned)
        merge_at(totals, where, own, shift + more)


def sums_along(x: Tensor, factors: Tensor | None, shape: Sequence[int]) -> list[Exact]:
    """Return the sums of x * factors over the axes that have size 1 in this shape."""
    count = math.prod(shape)
    totals = no_totals(count, x.device)
    if x.numel() and factors is None:
        add_terms(totals, cells.whole(shape), x)
    elif x.numel() and factors is not None:
        add_products(totals, cells.whole(shape), x, factors)
    return values_of(totals)
