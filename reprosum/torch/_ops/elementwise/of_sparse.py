"""Sums, softmax and elementwise functions of one sparse tensor."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from reprosum._api import functions as rs
from reprosum._core.elementwise import arithmetic, functions, layers
from reprosum.torch._ops.common import DOUBLE, Dims, Operand, apply, axes_of, converted
from reprosum.torch._ops.elementwise import (  # noqa: F401 - their rules grow here
    activations,
    complexes,
    special,
)
from reprosum.torch._ops.reductions import extremes, sums  # noqa: F401 - and theirs
from reprosum.torch._ops.sparse.algebra import require_supported_layouts
from reprosum.torch._ops.table import REPLACED, call, exact, extend, recipe, require
from reprosum.torch._sparse import (
    entries,
    from_entries,
    in_layout,
    may_have_duplicates,
    merged,
    positions,
    with_values,
)

_KEEP_ZERO = """abs asin asinh atan atanh deg2rad erf erfinv expm1 log1p rad2deg relu sgn sin sinh
    sqrt tan tanh""".split()  # noqa: SIM905


def _is_sparse(x: object, *_: object, **__: object) -> bool:
    return isinstance(x, Tensor) and x.layout is not torch.strided


def _coalesced(x: Tensor) -> Tensor:
    return merged(x, True) if may_have_duplicates(x) else x.coalesce()


def _on_values(name: str, x: Tensor, *others: Operand) -> Tensor:
    x = _coalesced(x) if x.is_sparse else x
    return with_values(x, REPLACED[name].compute(x.values(), *others))


for _name in _KEEP_ZERO:
    extend(_name, when=_is_sparse)(functools.partial(_on_values, _name))


@extend("pow", when=_is_sparse)
def power(x: Tensor, exponent: Operand) -> Tensor:
    require(x.is_sparse and not isinstance(exponent, Tensor) and exponent != 0)
    return _on_values("pow", x, exponent)


@extend("sum", when=_is_sparse)
def sparse_sum(
    x: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Any:
    """Sum along any axes. The result is dense if no sparse axis is left."""
    if dim is None and not keepdim:
        return rs.sum(converted(x._values() if x.is_sparse else x.values(), dtype))
    require_supported_layouts(x)
    require(x.is_sparse or keepdim)
    (coordinates, values), axes = entries(x), axes_of(x, dim)
    rank = len(coordinates)
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    kept = [axis for axis in range(x.ndim) if keepdim or axis not in axes]
    dense = [axis - rank + 1 for axis in axes if axis >= rank]
    # Each element along a summed dense axis becomes an entry.
    copies = math.prod(values.shape[axis] for axis in dense)
    values = converted(values, dtype).movedim(dense, list(range(1, len(dense) + 1)))
    values = values.reshape(len(values) * copies, *(shape[axis] for axis in kept if axis >= rank))
    summed, sizes = [axis for axis in axes if axis < rank], [shape[axis] for axis in kept]
    if x.is_sparse and len(summed) == rank:
        return rs.sum(values, 0).view(sizes)
    coordinates = coordinates.repeat_interleave(copies, 1)
    coordinates[summed] = 0
    out = from_entries(coordinates[[axis for axis in kept if axis < rank]], values, sizes)
    return in_layout(merged(out), x.layout)


exact("_sparse_sum", "_sparse_csr_sum", when=sums.gives_floats)(sparse_sum)


class _Lines:
    """The entries of a coalesced tensor, grouped by all their coordinates but one."""

    def __init__(self, x: Tensor, dim: int) -> None:
        others = x.indices().clone()
        others[dim] = 0
        distinct, self.slots = positions(others, x.shape).unique(return_inverse=True)
        self.count = len(distinct)

    def sums(self, terms: Tensor) -> Any:
        return rs.scatter(terms, self.slots, dim_size=self.count, dtype=DOUBLE)[self.slots]

    def peaks(self, terms: Tensor) -> Tensor:
        at = self.slots.view(-1, *[1] * (terms.ndim - 1)).expand_as(terms)
        start = terms.new_full((self.count, *terms.shape[1:]), -math.inf)
        return start.scatter_reduce_(0, at, terms, "amax")[self.slots]


def _softmax(name: str, x: Tensor, dim: int, widens: bool) -> Tensor:
    """Take the steps of the dense softmax or its logarithm. A missing entry counts as -inf."""
    require(x.is_sparse and x.ndim and not widens)
    x, (dim,) = _coalesced(x), axes_of(x, dim)
    if dim >= x.sparse_dim():
        return with_values(x, call(name, x.values(), dim - x.sparse_dim() + 1, False))
    lines, values = _Lines(x, dim), x.values()
    peaks = lines.peaks(values)
    terms = apply(layers.exp_of_difference, values, peaks, dtype=DOUBLE)
    if name == "_softmax":
        out = apply(arithmetic.scaled_difference, terms, 0, 1, lines.sums(terms), dtype=x.dtype)
    else:
        out = apply(layers.less_both, values, peaks, apply(functions.log, lines.sums(terms)))
    return with_values(x, out)


def _softmax_backward(name: str, grad: Tensor, out: Tensor, dim: int, _: Tensor) -> Tensor:
    require(grad.is_sparse and out.is_sparse and grad.shape == out.shape)
    out, (dim,) = _coalesced(out), axes_of(out, dim)
    values, slopes = out.values(), _coalesced(grad).sparse_mask(out).coalesce().values()
    if dim >= out.sparse_dim():
        along = dim - out.sparse_dim() + 1
        return with_values(out, call(f"{name}_backward_data", slopes, values, along, out.dtype))
    lines = _Lines(out, dim)
    if name == "_softmax":
        means = lines.sums(apply(arithmetic.times, slopes, values, 1, dtype=DOUBLE))
        return with_values(out, apply(arithmetic.scaled_difference, slopes, means, values, 1))
    return with_values(out, apply(layers.log_softmax_slope, slopes, values, lines.sums(slopes)))


for _name in "_softmax", "_log_softmax":
    recipe(f"_sparse{_name}")(functools.partial(_softmax, _name))
    recipe(f"_sparse{_name}_backward_data")(functools.partial(_softmax_backward, _name))
