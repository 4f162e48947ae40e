"""Gather with weights: each cell is an exact sum of rows times weights.

Resampling, pooling, bags and sparse products supply only the taps. The backward pass of each is
the same sum with the taps reversed.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from reprosum._api import functions as rs
from reprosum._core.elementwise import arithmetic
from reprosum._libraries.torch.tensors import view_of
from reprosum.cpu import backend as cpu
from reprosum.torch._ops.captures import may_hold
from reprosum.torch._ops.common import DOUBLE, FLOATS, apply, beside, can_fuse, total
from reprosum.torch._ops.table import require

# Fewer terms than this do not repay compiling the CPU's kernel.
FUSED_FROM = 1 << 12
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

    def masked(self, kept: Tensor) -> "Taps":
        """Do as where(), for gather_sums alone. On a GPU the others stay, with the cell -1."""
        if not kept.is_cuda:
            return self.where(kept)
        taps = self._replace(cells=self.cells.expand(kept.shape).masked_fill(~kept, -1))
        return Taps._make(None if x is None else x.expand(kept.shape).flatten() for x in taps)

    def to(self, device: torch.device) -> "Taps":
        return Taps._make(None if x is None else x.to(device) for x in self)


def _ending_with(x: Tensor, value: int) -> Tensor:
    return torch.cat([x, x.new_full((1, *x.shape[1:]), value)])


def suits_kernel(rows: Tensor, sources: Tensor, weights: Tensor | None) -> bool:
    """Say whether the CPU's kernel can take these sums, and would repay it."""
    is_vast = rows.stride(1) != 1 and len(rows) > len(sources)  # and would be copied
    return len(sources) * rows.shape[1] >= FUSED_FROM and not is_vast and can_fuse(rows, weights)


def sum_runs(rows: Tensor, offsets: Tensor, taps: Taps, divisors: Tensor | None) -> Tensor:
    """Do as gather_sums by the CPU's kernel. The taps are in range, and in order of their cells."""
    rows = rows if rows.stride(1) == 1 else rows.clone(memory_format=torch.contiguous_format)
    out = rows.new_empty(len(offsets) - 1, rows.shape[1])
    starts, sources = (view_of(x.long().contiguous()) for x in (offsets, taps.sources))
    given = taps.weights, None if divisors is None else divisors.clamp(min=1)
    weights, counts = (None if x is None else view_of(x.to(DOUBLE).contiguous()) for x in given)
    if cpu.bags.add_rows(view_of(rows), starts, sources, weights, counts, view_of(out)):
        is_open = torch.from_numpy(cpu.open_outputs(view_of(out)).any(1))
        left = taps.where(is_open[taps.cells])
        left = left._replace(cells=(is_open.cumsum(0) - 1)[left.cells])
        divisors = None if divisors is None else divisors[is_open]
        out[is_open] = _by_padding(rows, left, int(is_open.sum()), divisors)
    return out


def _on_a_gpu(rows: Tensor, taps: Taps, cells: int, divisors: Tensor | None) -> Tensor:
    """Do as gather_sums without waiting. The taps and the divisors may be on the host."""
    from reprosum.cuda import backend as cuda

    keys, order = taps.cells.long().sort()
    offsets = torch.searchsorted(keys, torch.arange(cells + 1, device=keys.device))
    weights = None if taps.weights is None else taps.weights[order].to(DOUBLE)
    given = (
        offsets,
        taps.sources[order].long(),
        weights,
        None if divisors is None else divisors.long(),
    )
    views: Any = [None if x is None else view_of(beside(x, rows).contiguous()) for x in given]
    cuda.taps.add_rows(view_of(rows), *views, view_of(out := rows.new_empty(cells, rows.shape[1])))  # type: ignore[call-arg]
    return out


def gather_sums(rows: Tensor, taps: Taps, cells: int, divisors: Tensor | None = None) -> Tensor:
    """Return (cell, column) from (row, column). Sums without weights may have a divisor a cell."""
    if rows.is_cuda and all(x is None or x.dtype in FLOATS for x in (rows, taps.weights)):
        return _on_a_gpu(rows, taps, cells, divisors)
    if not suits_kernel(rows, taps.sources, taps.weights):
        return _by_padding(rows, taps, cells, divisors)
    (least, most), counts = taps.sources.aminmax(), torch.bincount(taps.cells, minlength=cells)
    require(least >= 0 and most < len(rows) and len(counts) == cells)
    if (taps.cells.diff() < 0).any():
        order = torch.from_numpy(cpu.sort_by_cell(view_of(taps.cells), cells)[2]).long()
        taps = Taps._make(None if x is None else x.index_select(0, order) for x in taps)
    return sum_runs(rows, functional.pad(counts.cumsum(0), (1, 0)), taps, divisors)


def _by_padding(rows: Tensor, taps: Taps, cells: int, divisors: Tensor | None) -> Tensor:
    """Do as gather_sums by tensor ops.

    The taps and the divisors may be on the host. Cells with about as many taps are padded alike,
    with a row of zeros, and summed together.
    """
    if len(taps.sources) < len(rows):  # the table may be vast
        used, sources = taps.sources.unique(return_inverse=True)
        rows, taps = rows.index_select(0, beside(used, rows)), taps._replace(sources=sources)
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
        steps = torch.arange(width, device=order.device)
        tile = TILE_TERMS // (width * rows.shape[1])
        for members in (widths == width).nonzero()[:, 0].split(max(tile, 1)):
            at = (starts[members, None] + steps).masked_fill(
                steps >= counts[members, None], len(order)
            )
            terms = rows.index_select(0, beside(sources[at].view(-1), rows)).view(*at.shape, -1)
            if weights is None:
                own = None if divisors is None else beside(divisors[members, None], rows)
                sums = total(terms, [1], out.dtype, own)
            else:
                sums = rs.matmul(beside(weights[at], rows)[:, None], terms, dtype=out.dtype)
            out.index_copy_(0, beside(members, rows), sums[:, 0])
    return out


def _split_product(x: Tensor, factor: float) -> list[Tensor]:
    """Return float64 tensors that add up to x * factor, if that neither overflows nor underflows.

    Both have the product's sign, and are zero only if it is, so that infinities behave.
    """
    high, low = (
        apply(f, x, factor, *one, dtype=DOUBLE)
        for f, one in ((arithmetic.times, [1]), (arithmetic.product_error, []))
    )
    is_finite = high.isfinite()
    if not may_hold(low.masked_fill(~is_finite, 0)):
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
