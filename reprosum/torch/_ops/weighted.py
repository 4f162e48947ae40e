"""Gather with weights: each cell is an exact sum of rows times weights.

Resampling, pooling, bags and sparse products supply only the taps. The backward pass of each is
the same sum with the taps reversed.
"""

from typing import NamedTuple

import torch
from torch import Tensor

import reprosum as rs
from reprosum._core.elementwise import arithmetic
from reprosum.torch._ops.common import WIDE, apply, total

# About this many terms are gathered at a time.
TILE_TERMS = 1 << 21
# Up to this many taps a cell, cells are grouped by their exact number; then by powers of two.
_FEW_TAPS = 16


class Taps(NamedTuple):
    """Tap i adds row sources[i], times weights[i], to cell cells[i]."""

    cells: Tensor
    sources: Tensor
    weights: Tensor | None = None

    def reversed(self) -> "Taps":
        return Taps(self.sources, self.cells, self.weights)

    def where(self, kept: Tensor) -> "Taps":
        return Taps._make(None if x is None else x.expand(kept.shape)[kept] for x in self)

    def to(self, device: torch.device) -> "Taps":
        return Taps._make(None if x is None else x.to(device) for x in self)


def _ending_with(x: Tensor, value: int) -> Tensor:
    return torch.cat([x, x.new_full((1, *x.shape[1:]), value)])


def gather_sums(rows: Tensor, taps: Taps, cells: int, divisors: Tensor | None = None) -> Tensor:
    """Return (cell, column) from (row, column). Only plain sums may have divisors, one a cell.

    Cells with about as many taps are padded alike, with a row of zeros, and summed together.
    """
    out, order = rows.new_zeros(cells, rows.shape[1]), taps.cells.argsort(stable=True)
    counts = torch.bincount(taps.cells, minlength=cells)
    starts, widths = counts.cumsum(0) - counts, counts.clone()
    for power in range(
        _FEW_TAPS.bit_length(), (int(counts.max()) if cells else 0).bit_length() + 1
    ):
        widths.masked_fill_((counts > 1 << (power - 1)) & (counts <= 1 << power), 1 << power)
    sources, rows = _ending_with(taps.sources[order], len(rows)), _ending_with(rows, 0)
    weights = None if taps.weights is None else _ending_with(taps.weights[order], 0)
    for width in widths[widths > 0].unique().tolist() if out.numel() else ():
        steps, tile = torch.arange(width, device=out.device), TILE_TERMS // (width * rows.shape[1])
        for members in (widths == width).nonzero()[:, 0].split(max(tile, 1)):
            at = (starts[members, None] + steps).masked_fill(
                steps >= counts[members, None], len(order)
            )
            terms = rows.index_select(0, sources[at].view(-1)).view(*at.shape, -1)
            if weights is None:
                sums = total(
                    terms, [1], out.dtype, None if divisors is None else divisors[members, None]
                )
            else:
                sums = rs.matmul(weights[at][:, None], terms, dtype=out.dtype)
            out.index_copy_(0, members, sums[:, 0])
    return out


def _split_product(x: Tensor, factor: float) -> list[Tensor]:
    """Return float64 tensors that add up to x * factor, if that neither overflows nor underflows.

    Both have the product's sign, and are zero only if it is, so that infinities behave.
    """
    high, low = (
        apply(f, x, factor, *one, dtype=WIDE)
        for f, one in ((arithmetic.times, [1]), (arithmetic.product_error, []))
    )
    is_finite = high.isfinite()
    if not low.masked_fill(~is_finite, 0).any():
        return [high]
    smaller = torch.where(low.sign() == high.sign(), high, high.nextafter(torch.zeros_like(high)))
    return [
        torch.where(is_finite, smaller, high),
        torch.where(is_finite, (high - smaller) + low, high),
    ]


def scaled_parts(x: Tensor, factor: complex) -> list[Tensor]:
    """Return tensors that add up to x * factor exactly."""
    if factor == 1:
        return [x]
    if not x.is_complex():
        return _split_product(x, factor.real)
    pairs = [(torch.stack([x.real, x.imag], -1), factor.real)]
    pairs += [(torch.stack([-x.imag, x.real], -1), factor.imag)] if factor.imag else []
    return [torch.view_as_complex(part) for pair in pairs for part in _split_product(*pair)]
