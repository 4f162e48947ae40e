"""Applies taps that are given for each of the last few axes, alike in every sample and channel."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from reprosum.torch._ops.captures import is_captured
from reprosum.torch._ops.common import formatted_like
from reprosum.torch._ops.weighted import Taps, gather_sums


def _joined(axes: Sequence[Taps], sizes: Sequence[int], source_sizes: Sequence[int]) -> Taps:
    """Return every combination of one tap an axis. Their weights multiply in float64."""
    cells, sources, weights = axes[0]
    for taps, size, source_size in zip(axes[1:], sizes[1:], source_sizes[1:], strict=True):
        cells = (cells[:, None] * size + taps.cells).view(-1)
        sources = (sources[:, None] * source_size + taps.sources).view(-1)
        if weights is not None and taps.weights is not None:
            weights = (weights[:, None] * taps.weights).view(-1)
    return Taps(cells, sources, weights)


def resample(
    x: Tensor,
    axes: Sequence[Taps],
    sizes: Sequence[int],
    divisors: Tensor | None = None,
    source_divisors: Tensor | None = None,
) -> Tensor:
    """Give the last axes these sizes. Taps without weights may have divisors of either kind."""
    leading, source_sizes = x.shape[: -len(axes)], x.shape[-len(axes) :]
    device = torch.device("cpu") if is_captured(x) else x.device  # grouping taps reads them
    taps = _joined([each.to(device) for each in axes], sizes, source_sizes)
    if source_divisors is not None:
        taps = taps._replace(weights=source_divisors.to(device).double().reciprocal()[taps.sources])
    rows = x.reshape(math.prod(leading), math.prod(source_sizes)).T
    out = gather_sums(
        rows, taps, math.prod(sizes), None if divisors is None else divisors.to(device)
    )
    return formatted_like(out.T.reshape(*leading, *sizes), x)


def resample_backward(grad: Tensor, axes: Sequence[Taps], sizes: Sequence[int]) -> Tensor:
    return resample(grad, [taps.reversed() for taps in axes], sizes)


def copying(sources: Tensor) -> Taps:
    """Return taps that copy each source to a cell of its own."""
    return Taps(torch.arange(len(sources)), sources)


def windows(starts: Tensor, stops: Tensor) -> Taps:
    """Return taps from each start up to its stop."""
    sources = starts[:, None] + torch.arange(
        max(int((stops - starts).max()), 0) if len(starts) else 0
    )
    return Taps(torch.arange(len(starts))[:, None], sources).where(sources < stops[:, None])
