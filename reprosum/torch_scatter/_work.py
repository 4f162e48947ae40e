"""What torch_scatter's functions compute. Every step and every gradient is free of order."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import reprosum as rs
from reprosum._api import arguments
from reprosum._api.cells import ByCell
from reprosum._core.elementwise import arithmetic, functions
from reprosum._jobs.kinds import Call, Reduce
from reprosum._jobs.scatter import Scatter
from reprosum._libraries.torch import compat, scatters, tensors
from reprosum.torch._ops.common import HALVES, apply
from reprosum.torch._ops.indexing.scatters import products_of_cells

_TILE = 1 << 19


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, index: Tensor) -> Tensor:
        ctx.index, ctx.count = index, len(x)
        return x.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return rs.scatter(grad, ctx.index, 0, ctx.count), None


class _Recipe(torch.autograd.Function):
    """A function and its derivative. `slope` gets the gradient, the argument and the result."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, compute: Callable[[Tensor], Tensor], slope: Callable[..., Tensor]
    ) -> Tensor:
        with compat.without_python_dispatch():
            out = compute(x)
        ctx.slope = slope
        ctx.save_for_backward(x, out)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.slope(grad, *ctx.saved_tensors), None, None


_gather: Callable[..., Tensor] = _Gather.apply
_recipe: Callable[..., Tensor] = _Recipe.apply


def _sums(rows: ByCell, x: Tensor, reduce: str = "sum") -> Tensor:
    out: Tensor = rs.scatter(x, rows.index, 0, rows.cells, reduce)
    return out


def _counts(rows: ByCell) -> Tensor:
    return torch.bincount(rows.index, minlength=rows.cells)[:, None]


def _with_base(rows: ByCell, x: Tensor, base: Tensor | None) -> tuple[ByCell, Tensor]:
    """Make each cell's old value one more of its terms."""
    if base is None:
        return rows, x
    every = torch.arange(rows.cells, device=x.device)
    return rows._replace(index=torch.cat([every, rows.index])), torch.cat([base, x])


def _sum(rows: ByCell, x: Tensor, base: Tensor | None, _: bool) -> Tensor:
    return _sums(rows, x) if base is None else rs.index_add(base, 0, rows.index, x)


def _mean(rows: ByCell, x: Tensor, base: Tensor | None, rounds_down: bool) -> Tensor:
    if not (x.is_floating_point() or x.is_complex()):
        total, rounding = _sum(rows, x, base, False), "floor" if rounds_down else "trunc"
        return total.div(_counts(rows).clamp(min=1), rounding_mode=rounding).to(x.dtype)
    if base is None:
        return _sums(rows, x, "mean")
    job = Scatter(Call.INDEX_ADD, 0, reduce=Reduce.MEAN)  # it has no gradient for its base
    return _recipe(
        _sum(rows, x, base, False) / _counts(rows).clamp(min=1),
        lambda _: scatters.scatter(base, x, rows.index, x.dtype, *job),
        lambda grad, *_: grad,
    )


def _product(rows: ByCell, x: Tensor, base: Tensor | None, _: bool) -> Tensor:
    rows, x = _with_base(rows, x, base)
    shape = rows.cells, x.shape[1]
    if not x.is_floating_point():
        if x.is_complex():
            raise TypeError(f"src has dtype {x.dtype}, but a product must be real")
        return x.new_ones(shape).scatter_reduce_(0, rows.index[:, None].expand(x.shape), x, "prod")
    cells = rows.index[:, None] * shape[1] + torch.arange(shape[1], device=x.device)

    def multiply(y: Tensor) -> Tensor:
        return products_of_cells(y.reshape(-1), cells.view(-1), shape[0] * shape[1]).view(shape)

    def slope(grad: Tensor, y: Tensor, _: Tensor) -> Tensor:
        """Return each term's gradient, from the product of the others."""
        is_zero = y == 0
        factors = y.masked_fill(is_zero, 1).double()
        others = _gather(_product(rows, factors, None, False), rows.index) / factors
        has_other_zero = _sums(rows, is_zero.long())[rows.index] > is_zero
        return (_gather(grad, rows.index) * others.masked_fill(has_other_zero, 0)).to(y.dtype)

    return _recipe(x, multiply, slope)


def _promoted(x: Tensor) -> Tensor:
    if not x.is_floating_point():
        raise ValueError(f"src has dtype {x.dtype}, but must be of a floating-point type")
    return x.float() if x.dtype in HALVES else x


def _std(rows: ByCell, x: Tensor, _: Tensor | None, is_unbiased: bool) -> Tensor:
    promoted = _promoted(x).double()
    deviations = promoted - _gather(_sums(rows, promoted, "mean"), rows.index)
    squares = _sums(rows, deviations * deviations)
    variance = squares / (_counts(rows) - int(is_unbiased)).clamp(min=1)
    return _recipe(
        variance,
        lambda y: apply(arithmetic.sqrt, y),
        lambda grad, _, out: (grad / (out + out).masked_fill(out == 0, 1)).masked_fill(out == 0, 0),
    ).to(x.dtype)


def _peaks(rows: ByCell, x: Tensor) -> Tensor:
    flat = ByCell(rows.index, rows.cells, (0,), tuple(x.shape))
    peaks: Tensor = flat.extremes(x.detach(), True)[0]
    return peaks


def _exponentials(x: Tensor, peaks: Tensor) -> Tensor:
    return _recipe(x, lambda y: apply(functions.exp, y - peaks), lambda grad, _, out: grad * out)


def _log(x: Tensor) -> Tensor:
    return _recipe(
        x, lambda y: apply(functions.log, y), lambda grad, y, _: grad / y.masked_fill(y == 0, 1)
    )


def _logsumexp(rows: ByCell, x: Tensor, base: Tensor | None, _: bool) -> Tensor:
    is_empty = _counts(rows) == 0
    rows, promoted = _with_base(rows, _promoted(x), base)
    peaks = _peaks(rows, promoted)
    peaks = peaks.masked_fill(peaks.isinf(), 0)
    out = (_log(_sums(rows, _exponentials(promoted, peaks[rows.index]))) + peaks).to(x.dtype)
    return out.masked_fill(is_empty, 0) if base is None else out


def _tiled_softmax(rows: ByCell, x: Tensor) -> Tensor:
    """Return the softmax, in tiles whose gathered rows stay in the cache and take little memory."""
    out, peaks = torch.empty_like(x), _peaks(rows, x)
    step = max(_TILE // max(x.shape[1], 1), 1)
    tiles = [slice(at, at + step) for at in range(0, len(x), step)]
    for tile in tiles:
        out[tile] = apply(functions.exp, x[tile] - peaks.index_select(0, rows.index[tile]))
    totals = _sums(rows, out)
    for tile in tiles:
        out[tile].div_(totals.index_select(0, rows.index[tile]))
    return out


def _softmax(rows: ByCell, x: Tensor, is_logarithm: bool) -> Tensor:
    promoted = _promoted(x)
    if is_logarithm:
        peaks = _peaks(rows, promoted).index_select(0, rows.index)
        logarithms = _log(_sums(rows, _exponentials(promoted, peaks)))
        return ((promoted - peaks) - _gather(logarithms, rows.index)).to(x.dtype)

    def slope(grad: Tensor, _: Tensor, out: Tensor) -> Tensor:
        return out * (grad - _gather(_sums(rows, grad * out), rows.index))

    return _recipe(promoted, lambda y: _tiled_softmax(rows, y), slope).to(x.dtype)


_REDUCTIONS = {
    "sum": _sum,
    "add": _sum,
    "mean": _mean,
    "mul": _product,
    "std": _std,
    "logsumexp": _logsumexp,
}


def _extremes(rows: ByCell, src: Tensor, base: Tensor | None, is_max: bool) -> list[Tensor]:
    values, positions = rows.extremes(src, is_max)
    if base is not None:
        length = rows.shape[rows.axes[0]]
        is_better = (values > base if is_max else values < base) | (values != values)
        is_better &= positions < length
        values, positions = values.where(is_better, base), positions.where(is_better, length)
    return [rows.shaped(values), rows.shaped(positions)]


def _require_out(out: Tensor, shape: list[int], like: Tensor) -> None:
    if list(tensors.operand(out, "out").shape) != shape:
        raise ValueError(f"out has shape {tuple(out.shape)}, but the result's is {tuple(shape)}")
    if out.dtype != like.dtype:
        raise TypeError(f"out has dtype {out.dtype}, but src has dtype {like.dtype}")


def scatter(
    name: str,
    src: Tensor,
    index: Tensor,
    dim: int,
    out: Tensor | None,
    size: int | None,
    flag: bool,
) -> list[Tensor]:
    dim = arguments.one_axis(dim, tensors.operand(src, "src").ndim, "dim", "src")
    size = None if size is None else arguments.size(size, "dim_size")
    if out is not None:
        size = out.shape[dim] if out.ndim == src.ndim else 0
        _require_out(out, [*src.shape[:dim], size, *src.shape[dim + 1 :]], src)
    rows = ByCell.of(src, index, dim, size)
    base = None if out is None else rows.flat(out.clone())
    if name in ("softmax", "log_softmax"):
        return [rows.shaped(_softmax(rows, rows.flat(src), name != "softmax"), src.shape[dim])]
    if name in ("min", "max"):
        results = _extremes(rows, src, base, name == "max")
    else:
        results = [rows.shaped(_REDUCTIONS[name](rows, rows.flat(src), base, flag))]
    return results if out is None else [out.copy_(results[0]), *results[1:]]


def _segments(indptr: Tensor, leading: Sequence[int], length: int) -> Tensor:
    """Return each position's segment. One that lies in none gets their count."""
    if indptr.ndim > len(leading) + 1:
        raise ValueError(f"indptr has shape {tuple(indptr.shape)}, with more dimensions than src")
    if (indptr.diff() < 0).any():
        raise ValueError("indptr must not decrease")
    if indptr.numel() and (indptr.min() < 0 or indptr.max() > length):
        raise IndexError(f"indptr must lie between 0 and {length}")
    count = max(indptr.shape[-1] - 1, 0)
    positions = torch.arange(length, device=indptr.device).expand(*indptr.shape[:-1], -1)
    found = torch.searchsorted(indptr.long().contiguous(), positions.contiguous(), right=True) - 1
    return found.masked_fill_(found < 0, count)


def segment_csr(name: str, src: Tensor, indptr: Tensor, out: Tensor | None) -> list[Tensor]:
    dim, count = indptr.ndim - 1, max(indptr.shape[-1] - 1, 0)
    arguments.one_axis(dim, src.ndim, "the last axis of indptr", "src")
    if dim == 0 and count and src.is_floating_point() and name in ("sum", "add", "mean"):
        results = [rs.segment_csr(src, indptr, 0, "mean" if name == "mean" else "sum")]
    else:
        index = _segments(indptr, src.shape[:dim], src.shape[dim])
        padded = scatter(name, src, index, dim, None, count + 1, False)
        results = [each.narrow(dim, 0, count).contiguous() for each in padded]
    if out is not None:
        _require_out(out, list(results[0].shape), src)
        results[0] = out.copy_(results[0])
    return results


def gather_coo(src: Tensor, index: Tensor, out: Tensor | None) -> Tensor:
    dim = arguments.one_axis(index.ndim - 1, src.ndim, "the last axis of index", "src")
    shape = [*src.shape[:dim], index.shape[dim], *src.shape[dim + 1 :]]
    rows = ByCell.of(src.new_empty(()).expand(shape), index, dim, src.shape[dim])
    result: Tensor = rows.shaped(_gather(rows.flat(src), rows.index), shape[dim])
    if out is not None:
        _require_out(out, shape, src)
    return result if out is None else out.copy_(result)


def gather_csr(src: Tensor, indptr: Tensor, out: Tensor | None) -> Tensor:
    dim = arguments.one_axis(indptr.ndim - 1, src.ndim, "the last axis of indptr", "src")
    if src.shape[dim] != max(indptr.shape[-1] - 1, 0):
        raise ValueError(
            f"src has {src.shape[dim]} segments, but indptr has {indptr.shape[-1]} offsets"
        )
    length = out.shape[dim] if out is not None else int(indptr.max()) if indptr.numel() else 0
    index = _segments(indptr, src.shape[:dim], length)
    zeros = src.new_zeros(*src.shape[:dim], 1, *src.shape[dim + 1 :])
    result = gather_coo(torch.cat([src, zeros], dim), index, None)
    if out is None:
        return result
    _require_out(out, list(result.shape), src)
    is_inside = (index < src.shape[dim])[(..., *[None] * (src.ndim - 1 - dim))]
    written: Tensor = out.copy_(result.where(is_inside, out))
    return written


def call(
    name: str,
    src: Tensor,
    index: Tensor,
    dim: int,
    out: Tensor | None,
    size: int | None,
    flag: bool,
) -> list[Tensor]:
    kind, _, reduce = name.partition(" ")
    tensors.operand(src, "src")
    index = tensors.index(index, "index", src)
    if kind == "gather":
        return [(gather_coo if reduce == "coo" else gather_csr)(src, index, out)]
    known = ["sum", "add", "mean", "min", "max", *(["mul"] if kind == "scatter" else [])]
    if kind != "composite" and reduce not in known:
        raise ValueError(f"reduce must be one of {known}, but is {reduce!r}")
    if kind == "csr":
        return segment_csr(reduce, src, index, out)
    return scatter(reduce, src, index, dim, out, size, flag)


# TorchScript reaches all of this through one op.
_library = torch.library.Library("reprosum_scatter", "DEF")
_library.define(
    "call(str name, Tensor src, Tensor index, int dim, Tensor(a!)? out, int? size, bool flag)"
    " -> Tensor[]"
)
_library.impl("call", call, "CompositeImplicitAutograd")
