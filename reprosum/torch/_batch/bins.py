"""Adds terms, and products unrounded, to exact totals at any cells."""

import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from reprosum._core.elementwise import arithmetic
from reprosum._core.formats import MINUS_INFINITY, PLUS_INFINITY
from reprosum._core.summation import limbs
from reprosum._engine.backends import backend_of
from reprosum._engine.rationals import Exact, values_of
from reprosum._engine.totals import WORD, ExactTotals
from reprosum._jobs.tiling import tiles_within
from reprosum._libraries.torch.tensors import from_view, view_of
from reprosum.torch._batch import cells
from reprosum.torch._ops.common import WIDE, apply

# The most elements of a `where` at once. Were all of one cell, their words would still fit.
TILE = limbs.MAX_LOAD // 2
# Float64 factors are scaled, by whole bins, into a band where no product leaves the range.
_BAND_BINS = 17
_BAND_BITS = _BAND_BINS * limbs.WIDTH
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


def _trim(totals: ExactTotals) -> None:
    """A window is laid out for a term's full precision, which many terms do not use."""
    while len(totals.words) and not from_view(totals.words[0]).any():
        totals.words, totals.first = totals.words[1:], totals.first + 1
    while len(totals.words) and not from_view(totals.words[-1]).any():
        totals.words = totals.words[:-1]


def merge_at(totals: ExactTotals, where: Tensor, other: ExactTotals, shift: int = 0) -> None:
    """Add, and use up, sums with a cell for each element of `where`, times 2 ** (WIDTH * shift)."""
    _trim(other)
    if len(other.words):
        times = cells.repeats(where, from_view(other.words).device)
        if other.load * times > TILE:
            other.carry()
        if totals.load + other.load * times > limbs.MAX_LOAD:
            totals.carry()
        first, planes = other.first + shift, len(other.words)
        totals.cover(first, first + planes)
        window = from_view(totals.words)[first - totals.first :][:planes]
        cells.add_at(window, where, from_view(other.words))
        totals.load += other.load * times
    if other.flags is not None:
        totals.cover(0, 0, has_flags=True)
        flags = from_view(totals.flags)
        for flag in PLUS_INFINITY, MINUS_INFINITY:
            counts = torch.zeros_like(flags)[None]
            cells.add_at(counts, where, from_view(other.flags)[None] & flag)
            flags |= counts[0].clamp(max=flag)


def add_terms(totals: ExactTotals, where: Tensor, terms: Tensor, shift: int = 0) -> None:
    """`where` has the terms' dimensions, and size 1 along those that are summed."""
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


def _is_finite(x: Tensor) -> bool:
    return all(math.isfinite(each) for each in x.aminmax())


def _bands(x: Tensor) -> list[tuple[Tensor, int]]:
    """Return finite x as scaled parts, each with the bins by which it is to be shifted back."""
    if x.dtype != WIDE:
        return [(x.to(WIDE), 0)]
    exponents = x.frexp().exponent
    lowest, highest = ((int(end) + _BAND_BITS // 2) // _BAND_BITS for end in exponents.aminmax())
    if lowest == highest == 0:
        return [(x, 0)]
    bands, parts = (exponents + _BAND_BITS // 2) // _BAND_BITS, []
    for band in range(lowest, highest + 1):
        root = 2.0 ** (-band * _BAND_BITS // 2)
        parts.append((x.where(bands == band, 0) * root * root, band * _BAND_BINS))
    return parts


def _finite_pairs(
    totals: ExactTotals, where: Tensor, x: Tensor, y: Tensor, multiply: Callable[..., Tensor]
) -> Iterator[tuple[Tensor, Tensor, int]]:
    """Add what infinities and NaN give, and yield the rest as float64 factors and a shift."""
    if not (_is_finite(x) and _is_finite(y)):
        signs = multiply(*(each.sign().where(each.isfinite(), each).to(WIDE) for each in (x, y)))
        add_terms(totals, where, signs.masked_fill_(signs.isfinite(), 0))
        x, y = (each.nan_to_num(0, 0, 0) for each in (x, y))
    of_y = _bands(y)
    for part, shift in _bands(x):
        for other, more in of_y:
            yield part, other, shift + more


def _exact_products(x: Tensor, y: Tensor, are_long: bool) -> Iterator[Tensor]:
    yield x * y
    if are_long:
        yield apply(arithmetic.product_error, x, y)


def add_products(totals: ExactTotals, where: Tensor, x: Tensor, y: Tensor) -> None:
    """Like add_terms for x * y. The factors have one shape."""
    for tile in tiles_within(x.shape, TILE):
        pairs = zip(tile, where.shape, strict=True)
        at = where[tuple(slice(None) if size == 1 else each for each, size in pairs)]
        for a, b, shift in _finite_pairs(totals, at, x[tile], y[tile], torch.mul):
            for terms in _exact_products(a, b, WIDE in (x.dtype, y.dtype)):
                add_terms(totals, at, terms, shift)


def _slices(lines: Tensor, width: int) -> tuple[list[Tensor], Tensor]:
    """Cut lines into slices, each of integers up to 2 ** width times a unit, and a sparse rest."""
    slices = []
    while int(lines.count_nonzero()) > _SPARSE * lines.numel():
        tops = torch.maximum(lines.amax(-1, keepdim=True), -lines.amin(-1, keepdim=True))
        powers = (tops.view(torch.int64) & _EXPONENT_BITS).view(WIDE)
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
            for rows in _exact_products(*factors, are_long):
                add_rows(totals, rows, item * sparse.shape[1] + line)


def require_true_float64(x: Tensor) -> None:
    """Call this before relying on torch's own float64 product."""
    if x.is_cuda:
        from reprosum.cuda.runtime.gpu import require_classical_products  # loads numba-cuda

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

    def multiply(x: Tensor, y: Tensor) -> Tensor:
        return (x @ y.mT).view(where.shape)

    for x, y, shift in _finite_pairs(totals, where, left, right, multiply):
        own, turned = no_totals(where.numel(), device), no_totals(where.numel(), device)
        (of_x, rest_of_x), (of_y, rest_of_y) = _slices(x, width), _slices(y, width)
        products = x.new_empty(len(of_y), *shape)
        for each in of_x if of_y else []:
            for out, other in zip(products, of_y, strict=True):
                torch.bmm(each, other.mT, out=out)
            add_rows(own, products.flatten(1))
        _add_sparse(own, rest_of_x, y, is_long)
        _add_sparse(turned, rest_of_y, x - rest_of_x, is_long)
        merge_at(own, cells.whole(shape).mT, turned)
        merge_at(totals, where, own, shift)


def sums_along(x: Tensor, factors: Tensor | None, shape: Sequence[int]) -> list[Exact]:
    """Return the sums of x * factors over the axes that have size 1 in this shape."""
    count = math.prod(shape)
    totals = no_totals(count, x.device)
    if x.numel() and factors is None:
        add_terms(totals, cells.whole(shape), x)
    elif x.numel() and factors is not None:
        add_products(totals, cells.whole(shape), x, factors)
    return values_of(totals)
