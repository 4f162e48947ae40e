"""Entries of a sparse tensor that share a cell, which torch adds in the order given."""

from typing import Any

import torch
from torch import Tensor

import reprosum as rs
from reprosum.torch._ops.table import exact, has_floats

# Ops with a sparse kernel that carries duplicates through apart, or whose own rule adds them.
# Any other may add them inside.
KEEP_DUPLICATES = frozenset(
    """add addmm any bmm cat clone _coalesce _coalesced copy copy_sparse_to_sparse dense_dim empty
    empty_like index_select is_coalesced is_pinned mm mv narrow_copy neg _nnz _pin_memory
    resize_as_sparse _sparse_coo_tensor_with_dims _sparse_coo_tensor_with_dims_and_tensors
    sparse_dim sparse_resize sparse_resize_and_clear sub sum _to_dense _to_sparse _to_sparse_csc
    _to_sparse_csr zero""".split()  # noqa: SIM905
)
# Views in name, which add up a cell when they remove the last sparse axis.
SELECTIONS = frozenset(["select", "unbind"])


def entries(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the coordinates (axis, entry) and the values, duplicates and all."""
    x = x if x.is_sparse else x.to_sparse()
    return x._indices(), x._values()


def positions(coordinates: Tensor, shape: Any) -> Tensor:
    flat = coordinates.new_zeros(coordinates.shape[1])
    for along, size in zip(coordinates, shape, strict=False):
        flat = flat * size + along
    return flat


def _repeats_a_cell(x: Tensor) -> bool:
    cells = positions(entries(x)[0], x.shape)
    return not (cells.diff() > 0).all() and len(cells.unique()) < len(cells)


def may_have_duplicates(x: Any, *_: Any, **__: Any) -> bool:
    """torch forbids them in compressed layouts, but does not check, and graphs bring them."""
    if not isinstance(x, Tensor) or x.layout is torch.strided or not has_floats(x):
        return False
    if x.is_sparse:
        return not x.is_coalesced()
    return x.layout in (torch.sparse_csr, torch.sparse_csc) and _repeats_a_cell(x)


def _merged(x: Tensor, keeps_minus_zero: bool) -> Tensor:
    coordinates, values = entries(x)
    distinct, slots = positions(coordinates, x.shape).unique(return_inverse=True)
    kept = coordinates.new_empty(len(coordinates), len(distinct)).index_copy_(1, slots, coordinates)
    sums = rs.scatter(values, slots, dim_size=len(distinct))
    if keeps_minus_zero and not x.is_complex():
        others = rs.scatter((values != 0) | ~values.signbit(), slots, dim_size=len(distinct))
        sums.masked_fill_(others == 0, -0.0)
    return torch.sparse_coo_tensor(kept, sums, x.shape, is_coalesced=True, check_invariants=False)


@exact("_coalesce", when=may_have_duplicates)
def coalesce(x: Tensor) -> Tensor:
    return _merged(x, False)


def _after_coalescing(op: Any) -> Any:
    return lambda x, *rest, **options: op(coalesce(x), *rest, **options)


exact("_to_dense", when=may_have_duplicates)(_after_coalescing(torch.ops.aten._to_dense))
for _name in "to_sparse", "to_sparse_csr", "to_sparse_csc":
    exact(f"_{_name}", when=may_have_duplicates)(_after_coalescing(getattr(torch.ops.aten, _name)))


def to_dense(x: Tensor) -> Tensor:
    return (coalesce(x) if may_have_duplicates(x) else x).to_dense()


def _is_broadcast(x: Tensor, factor: Any) -> bool:
    """torch coalesces a factor to which it adds axes."""
    return isinstance(factor, Tensor) and factor.layout is torch.strided and factor.ndim > x.ndim


def _adds_inside(name: str, x: Tensor, rest: Any, options: Any) -> bool:
    if name in SELECTIONS:
        return x.sparse_dim() == 1 and (rest[0] if rest else 0) % x.ndim == 0
    if name == "sparse_mask":
        return may_have_duplicates(rest[0])
    if name == "mul":
        return _is_broadcast(x, rest[0])
    if name in ("div", "div_"):
        return options.get("rounding_mode") is not None
    return name == "floor_divide_" or not name.endswith("_")  # torch refuses the others in place


def with_duplicates_added(name: str, arguments: Any, options: Any) -> Any:
    """Return an op's arguments, with those that torch would add up already added exactly."""
    x, *rest = arguments
    if not (isinstance(x, Tensor) and x.is_sparse and not x.is_meta):
        return arguments
    name = name.removeprefix("aten.")
    if not _adds_inside(name, x, rest, options):
        return arguments
    x, *rest = (
        _merged(y, True) if may_have_duplicates(y) and (y is x or name != "sparse_mask") else y
        for y in arguments
    )
    return arguments[0].copy_(x) if name.endswith("_") else x, *rest


def multiply(x: Any, y: Any) -> Any:
    """y has duplicates. If x has too, torch adds up the one with more entries, in float64."""
    if y.is_sparse and _is_broadcast(y, x):
        return torch.mul(x, _merged(y, True))
    if not (may_have_duplicates(x) and x.is_sparse and y.is_sparse):
        return torch.mul(x, y)
    dtype = torch.result_type(x, y)
    wide = [z.to(torch.promote_types(dtype, torch.float64)) for z in (x, y)]
    larger, smaller = wide if x._nnz() >= y._nnz() else wide[::-1]
    return (coalesce(larger) * smaller).to(dtype)
