"""Sorting and selection. Of equal values, the one with the lower index comes first."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from reprosum.torch._ops.captures import is_captured
from reprosum.torch._ops.table import always, ordered, require

# Lines shorter than this are simply sorted.
SELECTION_FROM = 64
_SPARE = 16


@ordered("sort", when=lambda *_, stable=False, **__: not stable)
def sort(
    x: Tensor, dim: int = -1, descending: bool = False, stable: bool | None = None
) -> tuple[Tensor, ...]:
    return tuple(torch.sort(x, stable=True, dim=dim, descending=descending))


def _can_select(x: Tensor, dim: int) -> bool:
    is_long = x.ndim > 0 and x.numel() > 0 and x.shape[dim] >= SELECTION_FROM
    return is_long and x.dtype != torch.bool and not is_captured(x)


def _first_k(found: Iterable[Tensor], k: int, dim: int) -> tuple[Tensor, ...]:
    return tuple(y.narrow(dim, 0, k).contiguous() for y in found)


def _before(x: Tensor, y: Tensor, largest: bool = False) -> Tensor:
    """Say where x sorts before y. NaN is greater than any number."""
    x, y = (y, x) if largest else (x, y)
    return (x < y) | (y.isnan() & ~x.isnan()) if y.isnan().any() else x < y


def _equal(x: Tensor, y: Tensor) -> Tensor:
    return (x == y) | (x.isnan() & y.isnan()) if y.isnan().any() else x == y


def _best_places(x: Tensor, last: Tensor, k: int, dim: int, largest: bool) -> Tensor:
    """Return where the k best lie, in order of place, given the value of the last of them."""
    is_better, is_equal = _before(x, last, largest), _equal(x, last)
    is_kept = is_better | (is_equal & (is_equal.cumsum(dim) <= k - is_better.sum(dim, True)))
    lines = is_kept.movedim(dim, -1)
    return lines.nonzero()[:, -1].view(*lines.shape[:-1], k).movedim(-1, dim)


@ordered("topk", when=always)
def topk(
    x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Tensor, ...]:
    require(0 <= k <= (x.shape[dim] if x.ndim else 1))
    if not (k and _can_select(x, dim)) or 2 * k + _SPARE > x.shape[dim]:
        return _first_k(sort(x, dim, largest), k, dim) if x.ndim else sort(x)
    # torch's own choice stands if it has no ties, and is only put in order if it has them all.
    values, places = found = x.topk(k + k // 4 + _SPARE // 2, dim, largest)
    beats = torch.gt if largest else torch.lt
    if beats(values.narrow(dim, 0, k), values.narrow(dim, 1, k)).all():
        return _first_k(found, k, dim)
    last = values.narrow(dim, k - 1, 1)
    if beats(last, values.narrow(dim, -1, 1)).all():
        places = places.sort(dim).values
    else:
        places = _best_places(x, last, k, dim, largest)
    values, order = _first_k(sort(x.gather(dim, places), dim, largest), k, dim)
    return values, places.gather(dim, order)


def _ranked(
    x: Tensor,
    rank: Tensor | int,
    dim: int,
    keepdim: bool,
    select: Callable[[], tuple[Tensor, Tensor]],
) -> tuple[Tensor, ...]:
    """Return the value of this rank in a stable sort, and its place.

    select returns torch's own answer, which has the right value but any of its places.
    """
    if x.ndim == 0:
        return tuple(sort(x, dim))
    if _can_select(x, dim):
        value, at = select()
        if (is_equal := _equal(x, value)).count_nonzero() > value.numel():
            earlier = rank - _before(x, value).sum(dim, True)
            at = (is_equal.cumsum(dim) <= earlier).sum(dim, True)
        found = [x.gather(dim, at), at]
    else:
        at = torch.zeros_like(x.narrow(dim, 0, 1), dtype=torch.int64) + rank
        found = [y.gather(dim, at) for y in sort(x, dim)]
    return tuple(found if keepdim else [y.squeeze(dim) for y in found])


@ordered("kthvalue", when=always)
def kthvalue(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, ...]:
    require(1 <= k <= (x.shape[dim] if x.ndim else 1))
    return _ranked(x, k - 1, dim, keepdim, lambda: x.kthvalue(k, dim, True))


@ordered("median", when=lambda x, *_: x.numel() > 0)
def median(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor | tuple[Tensor, ...]:
    """Return the lower median. NaN sorts last, and if there are any, the first is the median."""
    if dim is None:
        return median(x.reshape(-1), 0)[0]
    size, missing = x.shape[dim] if x.ndim else 1, x.isnan().sum(dim, True)
    rank = torch.where(missing > 0, size - missing, (size - 1) // 2)
    return _ranked(x, rank, dim, keepdim, lambda: x.median(dim, True))


@ordered("nanmedian", when=lambda x, *_: x.numel() > 0)
def nanmedian(
    x: Tensor, dim: int | None = None, keepdim: bool = False
) -> Tensor | tuple[Tensor, ...]:
    if dim is None:
        return nanmedian(x.reshape(-1), 0)[0]
    rank = ((x == x).sum(dim, True) - 1).clamp(min=0) // 2
    return _ranked(x, rank, dim, keepdim, lambda: x.nanmedian(dim, True))


@ordered("mode", when=lambda x, *_: x.numel() > 0)
def mode(x: Tensor, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, ...]:
    """Return the least of the commonest values, and the last place that holds it."""
    if x.ndim == 0:
        return tuple(sort(x, dim))
    values, places = sort(x.movedim(dim, -1))
    steps = torch.arange(values.shape[-1], device=x.device)
    starts = (steps * (values != values.roll(1, -1))).cummax(-1).values
    at = (steps - starts).argmax(-1, True)
    found = [y.gather(-1, at).movedim(-1, dim).contiguous() for y in (values, places)]
    return tuple(found if keepdim else [y.squeeze(dim) for y in found])
