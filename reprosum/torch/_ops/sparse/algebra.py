"""Sparse tensors: sums of two, and products."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from reprosum._api import functions as rs
from reprosum.torch._ops.table import Unsupported, call, exact, recipe, require
from reprosum.torch._ops.weighted import TILE_TERMS, Taps, gather_sums, scaled_parts
from reprosum.torch._sparse import (
    entries,
    from_entries,
    in_layout,
    merged,
    positions,
    with_values,
)

_EXTREMES = {"max": "amax", "amax": "amax", "min": "amin", "amin": "amin"}


def require_supported_layouts(*given: Tensor) -> None:
    for x in given:
        is_matrix = x.layout in (torch.sparse_csr, torch.sparse_csc) and x.ndim == 2
        if not (is_matrix or x.is_sparse or x.layout is torch.strided):
            raise Unsupported(f"for {x.ndim} axes in layout {x.layout}")


def add(x: Tensor, y: Tensor, alpha: complex) -> Tensor:
    """Return x + alpha * y for a sparse y.

    A result in COO holds the entries of both, still apart.
    """
    coordinates, values = entries(y)
    require(x.shape == y.shape)
    if x.layout is not torch.strided:
        require_supported_layouts(x)
        (ours, own), values = entries(x), values if alpha == 1 else call("mul", values, alpha)
        out = from_entries(torch.cat([ours, coordinates], 1), torch.cat([own, values]), x.shape)
        return out if x.is_sparse else in_layout(merged(out), x.layout)
    rows = x.reshape(math.prod(x.shape[: len(coordinates)]), *values.shape[1:])
    cells = positions(coordinates, x.shape)
    return rs.index_add(rows, 0, cells, values.to(x.dtype), alpha=alpha).view(x.shape)  # type: ignore[no-any-return]


def _meetings(taps: Taps, starts: Tensor, counts: Tensor) -> Iterator[Taps]:
    """Pair each tap with the entries of the row that it names, for whole cells at a time."""
    sizes = counts[taps.sources]
    before = sizes.cumsum(0) - sizes
    tiles = before[torch.searchsorted(taps.cells, taps.cells)] // TILE_TERMS
    places = torch.arange(len(sizes), device=sizes.device)
    for own in places.split(tiles.unique_consecutive(return_counts=True)[1].tolist() or [0]):
        each = own.repeat_interleave(sizes[own])
        ranks = torch.arange(len(each), device=each.device) - (before[each] - before[own[:1]])
        assert taps.weights is not None
        yield Taps(taps.cells[each], starts[taps.sources[each]] + ranks, taps.weights[each])


def _sparse_product(taps: Taps, right: list[Tensor], shape: tuple[int, int]) -> Tensor:
    """Return the coalesced product of the taps and a stack of sparse matrices."""
    factor = torch.cat([from_entries(*entries(x), x.shape) for x in right])
    (rows, columns), values = entries(factor)
    order, counts = rows.argsort(stable=True), torch.bincount(rows, minlength=len(factor))
    columns, values, order = columns[order], values[order, None], taps.cells.argsort(stable=True)
    cells, sums = [], []
    for met in _meetings(Taps._make(x[order] for x in taps), counts.cumsum(0) - counts, counts):  # type: ignore[index]
        distinct, slots = (met.cells * shape[1] + columns[met.sources]).unique(return_inverse=True)
        cells.append(torch.stack([distinct // shape[1], distinct % shape[1]]))
        sums.append(gather_sums(values, met._replace(cells=slots), len(distinct))[:, 0])
    return from_entries(torch.cat(cells, 1), torch.cat(sums), shape)._coalesced_(True)


def product(a: Tensor, b: Tensor, alpha: complex, base: Tensor | None, beta: complex) -> Tensor:
    """Return alpha * a @ b + beta * base, where a factor is sparse."""
    is_sparse = [x is not None and x.layout is not torch.strided for x in (a, b, base)]
    if a.ndim != 2 or (is_sparse[2] and not all(is_sparse)):
        raise Unsupported(
            "for a batch of sparse matrices, or a dense product added to a sparse one"
        )
    if a.layout is torch.strided:
        return product(b.mT, a.mT, alpha, None if base is None else base.mT, beta).mT.contiguous()
    (cells, sources), values = entries(a)
    parts = scaled_parts(values, alpha)
    taps = [Taps(cells, sources, part) for part in parts]
    if base is not None:
        own = torch.arange(len(base), device=b.device)
        weights = values.new_ones(len(base))
        taps += [Taps(own, own + len(b), part) for part in scaled_parts(weights, beta)]
    joined = Taps._make(map(torch.cat, zip(*taps, strict=True)))
    if not is_sparse[1]:
        return gather_sums(b if base is None else torch.cat([b, base]), joined, a.shape[0])
    require_supported_layouts(a, b)
    return _sparse_product(joined, [b] if base is None else [b, base], (len(a), b.shape[1]))


def _sampled_dots(
    cells: Tensor, sources: Tensor, left: Tensor, right: Tensor, *added: Tensor
) -> Tensor:
    """Return each entry's dot product of left[cell] and right[source], plus its added terms."""
    step, found = max(TILE_TERMS // max(left.shape[1], 1), 1), []
    for rows, columns, *terms in zip(
        *(x.split(step) for x in (cells, sources, *added)), strict=True
    ):
        ours = torch.cat([left[rows], *terms], 1)
        theirs = torch.cat([right[columns], right.new_ones(len(rows), len(terms))], 1)
        found.append(rs.matmul(ours[:, None], theirs[..., None], dtype=right.dtype).view(-1))
    return torch.cat(found)


@exact("sparse_sampled_addmm")
def sampled_product(
    x: Tensor, a: Tensor, b: Tensor, *, beta: complex = 1, alpha: complex = 1
) -> Tensor:
    """Return beta * x + alpha * a @ b at x's entries.

    This is how torch finds the gradient of a CSR factor.
    """
    if x.ndim != 2 or a.ndim != 2 or x.layout is not torch.sparse_csr:
        raise Unsupported("except for one matrix in CSR")
    require(x.dtype == a.dtype == b.dtype and (len(a), b.shape[1]) == x.shape)
    (cells, sources), values = entries(x)
    parts = scaled_parts(a, alpha)
    left, right = torch.cat(parts, 1), torch.cat([b] * len(parts)).mT
    added = [] if beta == 0 else scaled_parts(values[:, None], beta)
    return with_values(x, _sampled_dots(cells, sources, left, right, *added))


def _row_counts(a: Tensor, reduce: str) -> Tensor | None:
    require(reduce in ("sum", "mean"))
    return a.crow_indices().diff().clamp(min=1)[:, None] if reduce == "mean" else None


def _extremes(a: Tensor, b: Tensor, reduce: str) -> tuple[Tensor, Tensor]:
    """Return the greatest or least product of each row and column, and the entry that gave it.

    Of equal ones, that is the entry of the lowest column.
    """
    (cells, sources), values = entries(a)
    count, found = len(values), []
    keys = (sources * count + torch.arange(count, device=b.device))[:, None]
    for part in b.split(max(TILE_TERMS // max(count, 1), 1), 1):
        terms = values[:, None] * part[sources]
        at, out = cells[:, None].expand_as(terms), terms.new_zeros(len(a), part.shape[1])
        out = call("scatter_reduce", out, 0, at, terms, reduce, include_self=False)
        winners = keys.where((terms == out[cells]) | terms.isnan(), len(b) * count)
        least = keys.new_full(out.shape, -1).scatter_reduce_(
            0, at, winners, "amin", include_self=False
        )
        found.append((out, (least % max(count, 1)).masked_fill_(least < 0, count)))
    outs, chosen = zip(*found, strict=True)
    return torch.cat(outs, 1), torch.cat(chosen, 1).to(a.col_indices().dtype)


def _through_extremes(a: Tensor, grad: Tensor, b: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor]:
    (_, sources), values = entries(a)
    (places,) = (chosen.reshape(-1) < len(values)).nonzero(as_tuple=True)
    winners, grad = chosen.reshape(-1)[places].long(), grad.reshape(-1, 1)
    of_b = sources[winners] * b.shape[1] + places % b.shape[1]
    to_a = gather_sums(grad, Taps(winners, places, b.reshape(-1)[of_b]), len(values))
    to_b = gather_sums(grad, Taps(of_b, places, values[winners]), b.numel())
    return with_values(a, to_a[:, 0]), to_b.view(b.shape)


@recipe("_sparse_mm_reduce_impl")
def reduced_product(a: Tensor, b: Tensor, reduce: str) -> tuple[Tensor, Tensor]:
    require(a.layout is torch.sparse_csr and a.ndim == b.ndim == 2 and a.shape[1] == len(b))
    if reduce in _EXTREMES:
        return _extremes(a, b, _EXTREMES[reduce])
    counts = _row_counts(a, reduce)
    out = (
        product(a, b, 1, None, 0)
        if counts is None
        else product(a.double(), b.double(), 1, None, 0) / counts
    )
    return call("_to_copy", out, dtype=b.dtype), a.col_indices().new_empty(0)


@recipe("_sparse_mm_reduce_impl_backward")
def reduced_product_backward(
    a: Tensor, grad: Tensor, b: Tensor, reduce: str, chosen: Tensor, wanted: list[bool]
) -> tuple[Tensor | None, Tensor | None]:
    if reduce in _EXTREMES:
        return _through_extremes(a, grad, b, chosen)
    counts, ((cells, sources), values) = _row_counts(a, reduce), entries(a)
    grad = grad if counts is None else grad / counts
    to_a = with_values(a, _sampled_dots(cells, sources, grad, b)) if wanted[0] else None
    return to_a, gather_sums(grad, Taps(sources, cells, values), len(b)) if wanted[1] else None
