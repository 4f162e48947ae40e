"""In-place updates of a few cells of a large tensor, at a cost that follows the update.

Each gathers the cells that are named, applies the op's ordinary rule to those, and puts them back.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from reprosum._api import functions as rs
from reprosum._api.usual import add_few_rows
from reprosum._core.summation import estimate
from reprosum.torch._ops.captures import is_captured
from reprosum.torch._ops.common import Operand
from reprosum.torch._ops.indexing import assignment, scatters
from reprosum.torch._ops.indexing.scatters import INDEX_DTYPES
from reprosum.torch._ops.table import require, update
from reprosum.torch._sparse import entries, positions

# A target with no more than this many elements for each term is computed whole.
SPARSE_RATIO = 4


def _suits(x: Tensor, terms: int) -> bool:
    """Say whether x is dense, and has many more elements than there are terms.

    It never suits while a graph is captured, when the number of cells named cannot be asked.
    """
    is_dense = x.layout is torch.strided and not x.is_nested and not is_captured(x)
    return is_dense and x.numel() > SPARSE_RATIO * terms > 0 and 0 not in x.stride()


def _in_rows(x: Tensor, axes: int, flat: Tensor, change: Callable[..., Tensor]) -> None:
    """Apply change(rows, 0, index), where flat has positions in x's first few axes as one."""
    distinct, slots = flat.long().unique(return_inverse=True)
    if axes == 1:
        x.index_copy_(0, distinct, change(x.index_select(0, distinct), 0, slots))
    else:
        where = torch.unravel_index(distinct, x.shape[:axes])
        x[where] = change(x[where], 0, slots)


def _add_rows(x: Tensor, axes: int, flat: Tensor, terms: Tensor, alpha: float = 1) -> None:
    if axes == 1 and estimate.can_scale(alpha) and add_few_rows(x, flat, terms, float(alpha)):
        return
    if x.is_contiguous() and x.untyped_storage().data_ptr() != terms.untyped_storage().data_ptr():
        rs.index_add_(x.flatten(0, axes - 1), 0, flat, terms, alpha=alpha)
    else:
        _in_rows(x, axes, flat, functools.partial(rs.index_add, source=terms, alpha=alpha))


@update("index_put", "_index_put_impl")
def index_put(
    x: Tensor,
    indices: assignment.Indices,
    values: Tensor,
    accumulate: bool = False,
    unsafe: bool = False,
) -> bool:
    if not _suits(x, values.numel()):
        return False
    names_rows = len(indices) == 1 and getattr(indices[0], "dtype", None) in INDEX_DTYPES
    if accumulate and names_rows and add_few_rows(x, indices[0], values):
        return True
    moved, axes, flat, terms = assignment.as_rows(x, indices, values)
    if not (axes and _suits(x, terms.numel())):
        return False
    if accumulate:
        _add_rows(moved, axes, flat, terms)
    else:
        _in_rows(moved, axes, flat, functools.partial(assignment.index_copy, source=terms))
    return True


@update("put")
def put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> bool:
    if not (_suits(x, index.numel()) and x.ndim and index.dtype == torch.int64):
        return False
    require(index.numel() == source.numel() and ((index >= -x.numel()) & (index < x.numel())).all())
    where = torch.unravel_index(index.reshape(-1) % x.numel(), x.shape)
    return index_put(x, where, source.reshape(-1), accumulate)


@update("add")
def add(x: Tensor, y: Operand, alpha: float = 1) -> bool:
    if not (isinstance(y, Tensor) and y.layout is not torch.strided and x.shape == y.shape):
        return False
    coordinates, values = entries(y)
    if not (len(coordinates) and _suits(x, values.numel())):
        return False
    _add_rows(x, len(coordinates), positions(coordinates, x.shape), values.to(x.dtype), alpha)
    return True


@update("sub")
def subtract(x: Tensor, y: Operand, alpha: float = 1) -> bool:
    return add(x, y, -alpha)


def _by_slices(
    rule: Callable[..., Tensor], x: Tensor, dim: int, index: Tensor, *rest: Any, **options: Any
) -> bool:
    """Update x by a rule whose index has an entry for each slice of the source."""
    if not (_suits(x, rest[0].numel()) and index.ndim == 1 and index.dtype in INDEX_DTYPES):
        return False
    source, others = rest[0].movedim(dim, 0), rest[1:]
    _in_rows(x.movedim(dim, 0), 1, index, lambda *y: rule(*y, source, *others, **options))
    return True


update("index_copy")(functools.partial(_by_slices, assignment.index_copy))
update("index_reduce")(functools.partial(_by_slices, scatters.index_reduce))


def _by_elements(
    rule: Callable[..., Tensor], x: Tensor, dim: int, index: Tensor, *rest: Any, **options: Any
) -> bool:
    """Update x by a rule whose index is of torch.scatter's kind.

    Each line of the index is sorted, but a repeated line once.
    """
    if not (_suits(x, index.numel()) and index.ndim == x.ndim and index.dtype in INDEX_DTYPES):
        return False
    lines = assignment.stored_lines(index, dim).contiguous()
    named = lines.long().sort().values
    cells, slots = (
        y.movedim(-1, dim).expand(index.shape) for y in (named, torch.searchsorted(named, lines))
    )
    results = rule(x.gather(dim, cells), dim, slots, *rest, **options)
    x.scatter_(dim, index, results.gather(dim, slots))
    return True


update("scatter")(functools.partial(_by_elements, assignment.scatter))


@update("scatter_reduce")
def scatter_reduce(
    x: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
) -> bool:
    is_alike = x.dtype == src.dtype and index.dtype in INDEX_DTYPES and index.shape == src.shape
    is_by_rows = is_alike and dim == 0 < index.ndim and not any(index.stride()[1:])
    if is_by_rows and x.shape[1:] == src.shape[1:] and _suits(x, src.numel()):
        rows = index.as_strided(index.shape[:1], index.stride()[:1]).contiguous()
        if reduce == "sum" and include_self and add_few_rows(x, rows, src):
            return True
        return _by_slices(scatters.index_reduce, x, 0, rows, src, reduce, include_self=include_self)
    only_adds = reduce == "sum" and include_self and x.dtype == src.dtype
    is_apart = x.untyped_storage().data_ptr() != src.untyped_storage().data_ptr()
    if only_adds and is_apart and _suits(x, index.numel()):
        rs.scatter_add_(x, dim, index, src)
        return True
    rule = scatters.scatter_reduce
    return _by_elements(rule, x, dim, index, src, reduce, include_self=include_self)
