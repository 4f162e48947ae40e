"""Ops in which torch would add a sparse tensor's duplicate entries, in the order given."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from reprosum._libraries.torch import compat
from reprosum.torch._ops.table import exact
from reprosum.torch._sparse import may_have_duplicates, merged

# Ops with a sparse kernel that carries duplicates through apart, or whose own rule adds them.
# Any other may add them inside.
KEEP_DUPLICATES = frozenset(
    """add addmm any bmm cat clone _coalesce _coalesced copy copy_sparse_to_sparse dense_dim empty
    empty_like index_select is_coalesced is_pinned mm mv narrow_copy neg _nnz _pin_memory
    resize_as_sparse _sparse_coo_tensor_with_dims _sparse_coo_tensor_with_dims_and_tensors
    sparse_dim sparse_resize sparse_resize_and_clear _sparse_sparse_matmul sub sum _to_dense
    _to_sparse _to_sparse_csc _to_sparse_csr zero""".split()  # noqa: SIM905
)
# Views in name, which add up a cell when they remove the last sparse axis.
SELECTIONS = frozenset(["select", "unbind"])


@exact("_coalesce", when=may_have_duplicates)
def coalesce(x: Tensor) -> Tensor:
    return merged(x)


def _after_coalescing(op: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, *rest, **options: op(coalesce(x), *rest, **options)


exact("_to_dense", when=may_have_duplicates)(_after_coalescing(torch.ops.aten._to_dense))
for _name in "to_sparse", "to_sparse_csr", "to_sparse_csc":
    exact(f"_{_name}", when=may_have_duplicates)(_after_coalescing(getattr(torch.ops.aten, _name)))


def _is_broadcast(x: Tensor, factor: object) -> bool:
    """Say whether a dense factor adds axes to x, in which case torch coalesces x."""
    return isinstance(factor, Tensor) and factor.layout is torch.strided and factor.ndim > x.ndim


def _adds_inside(name: str, x: Tensor, rest: compat.Arguments, options: compat.Options) -> bool:
    """Say whether torch's kernel for this op would add x's duplicates."""
    if name in SELECTIONS:
        return x.sparse_dim() == 1 and (rest[0] if rest else 0) % x.ndim == 0
    if name == "sparse_mask":
        return may_have_duplicates(rest[0])
    if name == "mul":
        return _is_broadcast(x, rest[0])
    if name in ("div", "div_"):
        return options.get("rounding_mode") is not None
    return name == "floor_divide_" or not name.endswith("_")  # torch refuses the others in place


def with_duplicates_added(
    name: str, arguments: compat.Arguments, options: compat.Options
) -> compat.Arguments:
    """Return an op's arguments, with those that torch would add up already added exactly."""
    x, *rest = arguments
    if not (isinstance(x, Tensor) and x.is_sparse and not x.is_meta):
        return arguments
    name = name.removeprefix("aten.")
    if not _adds_inside(name, x, rest, options):
        return arguments
    x, *rest = (
        merged(y, True) if may_have_duplicates(y) and (y is x or name != "sparse_mask") else y
        for y in arguments
    )
    return arguments[0].copy_(x) if name.endswith("_") else x, *rest


def multiply(x: Any, y: Tensor) -> Tensor:
    """Return x * y, where y has duplicates.

    If x has too, torch adds up the one with more entries, in float64.
    """
    if y.is_sparse and _is_broadcast(y, x):
        return torch.mul(x, merged(y, True))
    if not (may_have_duplicates(x) and x.is_sparse and y.is_sparse):
        return torch.mul(x, y)
    dtype = torch.result_type(x, y)
    promoted = [z.to(torch.promote_types(dtype, torch.float64)) for z in (x, y)]
    larger, smaller = promoted if x._nnz() >= y._nnz() else promoted[::-1]
    return (coalesce(larger) * smaller).to(dtype)
