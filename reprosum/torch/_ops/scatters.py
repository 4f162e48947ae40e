"""Scatters. Where one overwrites, the last of the duplicate indices wins."""

import math
from typing import Any

import torch
from torch import Tensor

import reprosum as rs
from reprosum._autograd import scatters
from reprosum.torch._ops.common import rounded
from reprosum.torch._ops.ordering import choose
from reprosum.torch._ops.table import Unsupported, exact, has_floats, ordered, require

aten = torch.ops.aten

_INDEX_DTYPES = torch.int32, torch.int64


def _checked(function: Any) -> Any:
    def compute(x: Tensor, dim: int, index: Tensor, src: Tensor, **options: Any) -> Any:
        require(index.dtype in _INDEX_DTYPES or index.numel() == 0)
        return function(x, dim, index, src, **options)

    return compute


for _function in rs.scatter_add, rs.scatter_add_, rs.index_add, rs.index_add_:
    exact(_function.__name__)(_checked(_function))


def _numbered(x: Tensor) -> Tensor:
    return torch.arange(x.numel(), device=x.device).view(x.shape)


def _reached(src: Tensor, index: Tensor) -> Tensor:
    """Return the part of src that an index of torch.scatter's kind uses."""
    require(max(src.ndim, 1) == max(index.ndim, 1))
    return src[tuple(map(slice, index.shape or [1]))[: src.ndim]].reshape(index.shape)


def _products(terms: Tensor, cells: Tensor, count: int) -> Tensor:
    """A recipe: sort each cell's terms, then multiply in float64 with steps of 1, 2, 4..."""
    if terms.is_complex():
        raise Unsupported("for a product of complex numbers")
    order = terms.argsort(stable=True)
    order = order[cells[order].argsort(stable=True)]
    cells, wide, step = cells[order], terms[order].double(), 1
    while (is_same := cells[step:] == cells[:-step]).any():
        wide[:-step], step = wide[:-step] * wide[step:].masked_fill(~is_same, 1), 2 * step
    is_first = cells.diff(prepend=cells[:1] - 1) != 0
    return terms.new_ones(count).index_copy(
        0, cells[is_first], rounded(wide[is_first], terms.dtype)
    )


@exact("scatter_reduce")
def scatter_reduce(
    x: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
) -> Any:
    if reduce in ("amax", "amin", "max", "min"):
        return choose(aten.scatter_reduce, x, dim, index, src, reduce, include_self=include_self)
    require(reduce in ("sum", "mean", "prod") and x.dtype == src.dtype)
    if reduce == "sum" or index.numel() == 0:
        return rs.scatter_add(x if include_self else x.scatter(dim, index, 0), dim, index, src)
    cells, terms = _numbered(x).gather(dim, index).reshape(-1), _reached(src, index).reshape(-1)
    is_named = torch.bincount(cells, minlength=x.numel()).view(x.shape) > 0
    if include_self:
        cells, terms = torch.cat([cells, _numbered(x).view(-1)]), torch.cat([terms, x.reshape(-1)])
    if reduce == "prod":
        return torch.where(is_named, _products(terms, cells, x.numel()).view(x.shape), x)
    return torch.where(is_named, rs.scatter(terms, cells, 0, x.numel(), "mean").view(x.shape), x)


@exact("index_reduce")
def index_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, **options: Any
) -> Any:
    shape = [-1 if axis == dim % source.ndim else 1 for axis in range(source.ndim)]
    index = index.long().view(shape).expand(source.shape)
    return scatter_reduce(x, dim, index, source, reduce, **options)


def _repeats(index: Tensor, dim: int = 0) -> bool:
    return index.ndim > 0 and index.numel() > 1 and not index.sort(dim).values.diff(dim=dim).all()


def _scatter_differs(
    x: Tensor, dim: int, index: Tensor, src: Any, reduce: str | None = None
) -> bool:
    return has_floats(x) if reduce else isinstance(src, Tensor) and _repeats(index, dim)


@exact("scatter", when=_scatter_differs)
def scatter(x: Tensor, dim: int, index: Tensor, src: Any, reduce: str | None = None) -> Any:
    src = src if isinstance(src, Tensor) else x.new_full((), src).expand(index.shape)
    if reduce:
        return scatter_reduce(
            x, dim, index, src, {"add": "sum", "multiply": "prod"}.get(reduce, "")
        )
    places = torch.ones_like(index, dtype=torch.int64).cumsum(dim) - 1
    last = torch.zeros_like(x, dtype=torch.int64).scatter_reduce_(dim, index, places, "amax")
    return x.scatter(dim, index, _reached(src, index).gather(dim, last.gather(dim, index)))


@ordered("index_copy", when=lambda x, dim, index, source: _repeats(index))
def index_copy(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    require(source.shape[dim] == len(index))
    distinct, slots = index.unique(return_inverse=True)
    last = torch.zeros_like(distinct).scatter_reduce_(0, slots, _numbered(index), "amax")
    return x.index_copy(dim, distinct, source.index_select(dim, last))


def _flat_index(x: Tensor, indices: list[Tensor | None]) -> tuple[list[int], Tensor]:
    """Return the axes that advanced indices address, and positions in those axes as one."""
    axes, flat, axis = list[int](), x.new_zeros((), dtype=torch.int64), 0
    for index in indices:
        if index is None:
            axis += 1
            continue
        is_mask = index.dtype in (torch.bool, torch.uint8)
        require(
            index.shape == x.shape[axis : axis + index.ndim]
            if is_mask
            else index.dtype in _INDEX_DTYPES
        )
        for along in index.to(x.device).nonzero().T if is_mask else [index.to(x.device)]:
            size = x.shape[axis]
            require(((along >= -size) & (along < size)).all())
            flat = flat * size + torch.where(along < 0, along + size, along).long()
            axes, axis = [*axes, axis], axis + 1
    return axes, flat


def _put_differs(
    x: Tensor, indices: Any, values: Tensor, accumulate: bool = False, unsafe: bool = False
) -> bool:
    if accumulate:
        return has_floats(x)
    given = [index for index in indices if index is not None]
    may_repeat = any(index.dtype in _INDEX_DTYPES and index.numel() > 1 for index in given)
    return may_repeat and values.numel() > 1 and _repeats(_flat_index(x, indices)[1].view(-1))


@exact("index_put", "_index_put_impl", "_unsafe_index_put", when=_put_differs)
def index_put(
    x: Tensor, indices: Any, values: Tensor, accumulate: bool = False, unsafe: bool = False
) -> Tensor:
    require(x.dtype == values.dtype)
    (axes, flat), out = _flat_index(x, indices), x.clone()
    moved = out.movedim(axes, list(range(len(axes))))
    rest, flat = moved.shape[len(axes) :], flat.contiguous()
    # The index's axes stand where the addressed ones did if those are adjacent, and else first.
    at = axes[0] if axes and axes[-1] - axes[0] == len(axes) - 1 else 0
    values = values.to(x.device).expand((*rest[:at], *flat.shape, *rest[at:]))
    values = values.movedim(list(range(at, at + flat.ndim)), list(range(flat.ndim)))
    rows = moved.reshape(math.prod(moved.shape[: len(axes)]), *rest)
    update = rs.index_add if accumulate else index_copy
    moved.copy_(
        update(rows, 0, flat.view(-1), values.reshape(flat.numel(), *rest)).view(moved.shape)
    )
    return out


def _flat_put(
    x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False
) -> tuple[Any, ...]:
    require(index.numel() == source.numel() and index.dtype == torch.int64)
    return x.reshape(-1), [index.reshape(-1)], source.reshape(-1), accumulate


@exact("put", when=lambda *arguments: _put_differs(*_flat_put(*arguments)))
def put(x: Tensor, *rest: Any) -> Tensor:
    return index_put(*_flat_put(x, *rest)).view(x.shape)


@exact("bincount", when=lambda x, weights=None, minlength=0: weights is not None)
def bincount(x: Tensor, weights: Tensor, minlength: int = 0) -> Any:
    return rs.bincount(x, weights, minlength)


@exact("segment_reduce")
def segment_reduce(
    data: Tensor,
    reduce: str,
    *,
    lengths: Tensor | None = None,
    indices: Tensor | None = None,
    offsets: Any = None,
    axis: int = 0,
    unsafe: bool = False,
    initial: float | None = None,
) -> Tensor:
    require(indices is None and (offsets is not None or lengths is not None))
    axis, rows = axis % data.ndim, data.shape[axis]
    if offsets is None and lengths is not None:
        require(unsafe or (lengths.min() >= 0 and (lengths.sum(-1) == rows).all()))
        offsets = torch.nn.functional.pad(lengths.cumsum(-1), (1, 0))
    require(offsets.shape[:-1] == data.shape[:axis])
    outers, bounds = math.prod(data.shape[:axis]), offsets.shape[-1]
    places = torch.arange(rows, device=data.device).repeat(outers, 1)
    # Rows before the first offset and after the last get a cell each, which is then dropped.
    cells = torch.searchsorted(
        offsets.long().reshape(outers, bounds).contiguous(), places, right=True
    )
    cells = (cells + torch.arange(outers, device=data.device)[:, None] * (bounds + 1)).view(-1)
    terms, empty = (
        data.flatten(0, axis),
        {"mean": math.nan, "prod": 1, "max": -math.inf, "min": math.inf},
    )
    start = empty.get(reduce, 0) if initial is None else initial
    base = data.new_full((outers * (bounds + 1), *terms.shape[1:]), start)
    if reduce == "mean":
        base = base.index_fill(0, cells, 0) if initial is None else base
        out = scatters.scatter(base, terms, cells, data.dtype, "index_add", 0, None, 1, True, 0)
    else:
        out = index_reduce(base, 0, cells, terms, reduce)
    out = out.view(*data.shape[:axis], bounds + 1, *terms.shape[1:])
    return out.narrow(axis, 1, bounds - 1).contiguous()


@exact("unfold_backward")
def unfold_backward(grad: Tensor, shape: list[int], dim: int, size: int, step: int) -> Any:
    if not shape:
        return rs.sum(grad)
    dim %= len(shape)
    starts, steps = (torch.arange(n, device=grad.device) for n in (grad.shape[dim], size))
    terms = grad.movedim(-1, dim + 1).flatten(dim, dim + 1)
    return rs.scatter(terms, (starts[:, None] * step + steps).view(-1), dim, shape[dim])


@exact("col2im")
def col2im(columns: Tensor, size: list[int], *window: list[int]) -> Tensor:
    """im2col of the pixels' numbers says where each term goes; padding goes to cell 0."""
    numbers = torch.arange(1, math.prod(size) + 1, dtype=torch.float64, device=columns.device)
    cells = aten.im2col(numbers.view(1, *size), *window).long()
    require(columns.ndim in (2, 3) and columns.shape[-1] == cells.shape[-1])
    terms = columns.unflatten(-2, (-1, len(cells))).flatten(-2)
    sums = rs.scatter(terms, cells.view(-1), -1, len(numbers) + 1)
    return sums[..., 1:].unflatten(-1, size).contiguous()  # type: ignore[no-any-return]
