"""Attention and its gradients, with only a block of the scores in memory at a time.

Every sum is still taken whole: over the keys in a block of queries, and over the queries in a
block of keys. So the bits are those of the separate ops. This runs outside the mode.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from reprosum._core.elementwise import arithmetic, layers, philox
from reprosum._jobs.tiling import tiles_within
from reprosum._libraries.torch.matmul import matmul
from reprosum.torch._ops.captures import is_captured
from reprosum.torch._ops.common import DOUBLE, Operand, apply, total
from reprosum.torch._ops.nn.softmax import safe_softmax, softmax_backward

# A block has about this many scores, and from the first to the second number of queries or keys.
BLOCK, MIN_SIDE, MAX_SIDE = 1 << 20, 64, 256
# A head with no more scores than this keeps them for its keys' gradients; others compute them anew.
MOST_KEPT = 1 << 23
_ALL = slice(None)


class Form(NamedTuple):
    scale: float
    is_causal: bool
    dropout: float


class Heads(NamedTuple):
    """The operands of some heads. The mask and the draws' tensors are expanded to the scores."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None
    draws: tuple[Operand, ...]  # the operands of a Stream, if there is dropout
    form: Form

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.q.shape[:-1], self.k.shape[-2]))

    def part(self, at: tuple[slice, ...]) -> "Heads":
        given = (x[at] if isinstance(x, Tensor) else x for x in (*self[:4], *self.draws))
        q, k, v, mask, *draws = given
        return Heads(q, k, v, mask, tuple(draws), self.form)  # type: ignore[arg-type]


def times(a: Tensor, b: Tensor) -> Tensor:
    return matmul(a, b, None, a.dtype, 0)


def _side(heads: Heads) -> int:
    return min(max(BLOCK // max(heads.shape[-2:]), MIN_SIDE), MAX_SIDE)


def _groups(heads: Heads, scores_each: int) -> Iterator[tuple[slice, ...]]:
    return tiles_within(heads.shape[:-2], BLOCK // scores_each)


def _blocks(heads: Heads, axis: int, may_skip: bool) -> Iterator[tuple[slice, slice]]:
    """Split the queries (-2) or the keys (-1). Yield (queries, keys), less what is all masked."""
    side, size, other = _side(heads), heads.shape[axis], heads.shape[-3 - axis]
    for start in range(0, size, side):
        own, first, last = slice(start, min(start + side, size)), 0, other
        if may_skip and heads.form.is_causal:
            first, last = (
                (0, min(start + side, other)) if axis == -2 else (min(start, other), other)
            )
        elif (
            may_skip
            and heads.mask is not None
            and heads.mask.dtype == torch.bool
            and not is_captured(heads.mask)
        ):
            mask = heads.mask[
                tuple(_ALL if step else slice(1) for step in heads.mask.stride()[:-2])
            ]
            seen = mask.movedim(axis, 0)[own].flatten(0, -2).view(torch.uint8).amax(0).nonzero()
            first, last = (int(seen[0]), int(seen[-1]) + 1) if len(seen) else (0, 1)
        yield (own, slice(first, last)) if axis == -2 else (slice(first, last), own)


def _hide(heads: Heads, block: Tensor, rows: slice, columns: slice, value: float) -> Tensor:
    """Fill the masked places of a block with value, in place."""
    if heads.form.is_causal:
        left = max(rows.start - columns.start, 0)
        corner = block[..., : max(columns.stop - rows.start, 0), left:]
        above = torch.ones(corner.shape[-2:], dtype=torch.bool, device=block.device)
        corner.masked_fill_(above.triu(rows.start - columns.start - left + 1), value)
    elif heads.mask is not None and heads.mask.dtype == torch.bool:
        block.masked_fill_(~heads.mask[..., rows, columns], value)
    return block


def _scores(heads: Heads, rows: slice, columns: slice) -> Tensor:
    scores = times(heads.q[..., rows, :], heads.k[..., columns, :].mT).mul_(heads.form.scale)
    if heads.mask is not None and heads.mask.dtype != torch.bool:
        return scores.add_(heads.mask[..., rows, columns])
    return _hide(heads, scores, rows, columns, -math.inf)


def _coins(heads: Heads, rows: slice, columns: slice) -> Tensor | None:
    """Return 1 where dropout keeps a weight and 0 elsewhere, or None without dropout."""
    if not heads.draws:
        return None
    draws = [x[..., rows, columns] if isinstance(x, Tensor) else x for x in heads.draws]
    return apply(philox.bernoulli, *draws, 1 - heads.form.dropout, dtype=torch.float32)


def _dropped(heads: Heads, x: Tensor, coins: Tensor | None) -> Tensor:
    return x if coins is None else apply(arithmetic.times, x, coins, 1 / (1 - heads.form.dropout))


def all_weights(heads: Heads) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return the softmax, what dropout leaves of it, and where."""
    rows, columns = (slice(0, size) for size in heads.shape[-2:])
    shares, coins = safe_softmax(_scores(heads, rows, columns), -1), _coins(heads, rows, columns)
    return shares, _dropped(heads, shares, coins), None if coins is None else coins.bool()


def _largest(x: Tensor) -> float:
    return float(torch.stack(x.aminmax()).abs().max())


def forward(every: Heads) -> Tensor:
    out = every.q.new_empty(*every.shape[:-1], every.v.shape[-1])
    may_skip = math.isfinite(_largest(every.v))  # a weight of zero times an infinity counts
    for at in _groups(every, min(_side(every), every.shape[-2]) * every.shape[-1]):
        heads = every.part(at)
        for rows, columns in _blocks(heads, -2, may_skip):
            shares = safe_softmax(_scores(heads, rows, columns), -1)
            weights = _dropped(heads, shares, _coins(heads, rows, columns))
            out[at][..., rows, :] = times(weights, heads.v[..., columns, :])
    return out


def _stays_finite(heads: Heads, grad: Tensor) -> bool:
    """Say whether no step can overflow. If so, a masked score adds nothing to any gradient."""
    q, k, v, g = map(_largest, (*heads[:3], grad))
    most = q * k * heads.q.shape[-1] + g * v * grad.shape[-1] / (1 - heads.form.dropout)
    return 4 * most * (abs(heads.form.scale) + 1) < torch.finfo(grad.dtype).max


class _Slopes:
    """Gives the weights and the scores' gradient of a block of queries, and later one of keys."""

    def __init__(self, heads: Heads, grad: Tensor, is_finite: bool) -> None:
        self.heads, self.grad, self.is_finite = heads, grad, is_finite
        self.is_kept = heads.shape.numel() <= MOST_KEPT
        if self.is_kept:  # what a mask lets the first pass skip, the second may read
            new = grad.new_empty if heads.mask is None else grad.new_zeros
            self.weights, self.slopes = new(heads.shape), new(heads.shape)
        else:
            self.peaks, self.totals, self.means = grad.new_empty(
                3, *heads.shape[:-1], 1, dtype=DOUBLE
            )

    def _to_shares(self, rows: slice, columns: slice, coins: Tensor | None) -> Tensor:
        to_weights = times(self.grad[..., rows, :], self.heads.v[..., columns, :].mT)
        return _dropped(self.heads, to_weights, coins)

    def _to_scores(self, slopes: Tensor, rows: slice, columns: slice) -> Tensor:
        slopes = slopes if self.is_finite else _hide(self.heads, slopes, rows, columns, 0)
        return slopes.mul_(self.heads.form.scale)

    def of_queries(self, rows: slice, columns: slice) -> Tensor:
        scores, coins = _scores(self.heads, rows, columns), _coins(self.heads, rows, columns)
        to_shares = self._to_shares(rows, columns, coins)
        if self.is_kept:
            shares = safe_softmax(scores, -1)
            slopes = self._to_scores(
                softmax_backward(to_shares, shares, -1, shares.dtype), rows, columns
            )
            self.weights[..., rows, columns] = _dropped(self.heads, shares, coins)
            self.slopes[..., rows, columns] = slopes
            return slopes
        peaks, axes = scores.amax(-1, True), [scores.ndim - 1]
        is_masked = peaks == -math.inf
        terms = apply(
            layers.exp_of_difference, scores, peaks.masked_fill_(is_masked, 0), dtype=DOUBLE
        )
        totals = total(terms, axes, DOUBLE).masked_fill_(is_masked, 1)
        shares = apply(arithmetic.scaled_difference, terms, 0, 1, totals, dtype=scores.dtype)
        means = total(apply(arithmetic.times, to_shares, shares, 1, dtype=DOUBLE), axes, DOUBLE)
        for kept, own in (self.peaks, peaks), (self.totals, totals), (self.means, means):
            kept[..., rows, :] = own
        slopes = apply(arithmetic.scaled_difference, to_shares, means, shares, 1)
        return self._to_scores(slopes, rows, columns)

    def of_keys(self, rows: slice, columns: slice) -> tuple[Tensor, Tensor]:
        if self.is_kept:
            return self.weights[..., rows, columns], self.slopes[..., rows, columns]
        peaks, totals, means = (x[..., rows, :] for x in (self.peaks, self.totals, self.means))
        shares = apply(layers.share, _scores(self.heads, rows, columns), peaks, totals)
        coins = _coins(self.heads, rows, columns)
        to_shares = self._to_shares(rows, columns, coins)
        slopes = apply(arithmetic.scaled_difference, to_shares, means, shares, 1)
        return _dropped(self.heads, shares, coins), self._to_scores(slopes, rows, columns)


def backward(every: Heads, grad: Tensor) -> list[Tensor]:
    """Return the gradients of q, k and v."""
    found, is_finite = [x.new_empty(x.shape) for x in every[:3]], _stays_finite(every, grad)
    for at in _groups(every, every.shape[-2:].numel()):
        heads, (to_q, to_k, to_v) = every.part(at), (x[at] for x in found)
        slopes = _Slopes(heads, grad[at], is_finite)
        for rows, columns in _blocks(heads, -2, is_finite):
            to_q[..., rows, :] = times(slopes.of_queries(rows, columns), heads.k[..., columns, :])
        for rows, columns in _blocks(heads, -1, is_finite):
            weights, to_scores = slopes.of_keys(rows, columns)
            to_v[..., columns, :] = times(grad[at][..., rows, :].mT, weights).mT
            to_k[..., columns, :] = times(heads.q[..., rows, :].mT, to_scores).mT
    return found
