"""Sparse tensors: their sums, and their products with dense ones."""

import math
from typing import Any

import torch
from torch import Tensor

import reprosum as rs
from reprosum.torch._ops.table import Unsupported, call, exact, recipe, require
from reprosum.torch._ops.weighted import TILE_TERMS, Taps, gather_sums, scaled_parts
from reprosum.torch._sparse import entries, positions


def add(x: Tensor, y: Tensor, alpha: complex) -> Tensor:
    """y is sparse. A sparse result holds the entries of both, still apart."""
    coordinates, values = entries(y)
    require(x.shape == y.shape)
    if x.is_sparse:
        (ours, own), values = entries(x), values if alpha == 1 else call("mul", values, alpha)
        joined = torch.cat([ours, coordinates], 1), torch.cat([own, values])
        return torch.sparse_coo_tensor(*joined, x.shape, check_invariants=False)
    if x.layout is not torch.strided:
        raise Unsupported(f"for two tensors in layout {x.layout}")
    rows = x.reshape(math.prod(x.shape[: len(coordinates)]), *values.shape[1:])
    cells = positions(coordinates, x.shape)
    return rs.index_add(rows, 0, cells, values.to(x.dtype), alpha=alpha).view(x.shape)  # type: ignore[no-any-return]


def product(a: Tensor, b: Tensor, alpha: complex, base: Tensor | None, beta: complex) -> Tensor:
    """Return alpha * a @ b + beta * base, where one factor is sparse."""
    layouts = [x.layout for x in (a, b, base) if x is not None and x.layout is not torch.strided]
    if len(layouts) > 1 or a.ndim != 2 or (base is not None and base.layout is not torch.strided):
        raise Unsupported("unless one matrix alone is sparse")
    if a.layout is torch.strided:
        return product(b.mT, a.mT, alpha, None if base is None else base.mT, beta).mT.contiguous()
    (cells, sources), values = entries(a)
    parts = scaled_parts(values, alpha)
    taps = [Taps(cells, sources, part) for part in parts]
    if base is not None:
        own = torch.arange(len(base), device=b.device)
        weights = values.new_ones(len(base))
        taps += [Taps(own, own + len(b), part) for part in scaled_parts(weights, beta)]
        b = torch.cat([b, base])
    return gather_sums(b, Taps._make(map(torch.cat, zip(*taps, strict=True))), a.shape[0])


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


def _with_values(x: Tensor, values: Tensor) -> Tensor:
    out = x.clone()
    out.values().copy_(values)
    return out


@exact("sparse_sampled_addmm")
def sampled_product(x: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    """This is how torch finds the gradient of a CSR factor."""
    if x.ndim != 2 or a.ndim != 2 or x.layout is not torch.sparse_csr:
        raise Unsupported("except for one matrix in CSR")
    require(x.dtype == a.dtype == b.dtype and (len(a), b.shape[1]) == x.shape)
    (cells, sources), values = entries(x)
    parts = scaled_parts(a, alpha)
    left, right = torch.cat(parts, 1), torch.cat([b] * len(parts)).mT
    added = [] if beta == 0 else scaled_parts(values[:, None], beta)
    return _with_values(x, _sampled_dots(cells, sources, left, right, *added))


def _row_counts(a: Tensor, reduce: str) -> Tensor | None:
    if reduce not in ("sum", "mean"):
        raise Unsupported(f'for reduce="{reduce}"')
    return a.crow_indices().diff().clamp(min=1)[:, None] if reduce == "mean" else None


@recipe("_sparse_mm_reduce_impl")
def reduced_product(a: Tensor, b: Tensor, reduce: str) -> tuple[Tensor, Tensor]:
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
    counts, ((cells, sources), values) = _row_counts(a, reduce), entries(a)
    grad = grad if counts is None else grad / counts
    to_a = _with_values(a, _sampled_dots(cells, sources, grad, b)) if wanted[0] else None
    return to_a, gather_sums(grad, Taps(sources, cells, values), len(b)) if wanted[1] else None
