"""Average pooling, and the backward pass of max pooling."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from reprosum._api import functions as rs
from reprosum.torch._ops.common import as_meta, each_axis, formatted_like
from reprosum.torch._ops.indexing import assignment
from reprosum.torch._ops.nn.spatial import resample, windows
from reprosum.torch._ops.table import exact, ordered, recipe, require
from reprosum.torch._ops.weighted import Taps

# Each axis's taps, and each window's divisor.
Windows = tuple[list[Taps], Tensor]


def _outer(lengths: list[Tensor]) -> Tensor:
    return functools.reduce(lambda a, b: (a[:, None] * b).view(-1), lengths)


def _fixed_windows(
    source_sizes: Sequence[int],
    sizes: Sequence[int],
    kernel: list[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> Windows:
    axes, lengths = [], []
    parameters = [each_axis(each, len(sizes)) for each in (kernel, stride or kernel, padding)]
    for source, size, k, s, p in zip(source_sizes, sizes, *parameters, strict=True):
        starts = torch.arange(size) * s - p
        stops = (starts + k).clamp(max=source + p)
        first, last = starts.clamp(min=0), stops.clamp(max=source)
        axes.append(windows(first, last))
        lengths.append(stops - starts if counts_padding else last - first)
    counts = _outer(lengths)
    return axes, counts if divisor is None else torch.full_like(counts, divisor)


def _adaptive_windows(source_sizes: Sequence[int], sizes: Sequence[int], *_: object) -> Windows:
    axes, lengths = [], []
    for source, size in zip(source_sizes, sizes, strict=True):
        edges = torch.arange(size + 1) * source
        starts, stops = edges[:-1] // max(size, 1), -(-edges[1:] // max(size, 1))
        axes.append(windows(starts, stops))
        lengths.append(stops - starts)
    return axes, _outer(lengths)


def _declare(name: str, count: int, find: Callable[..., Windows]) -> None:
    """Enter the rules of an average pooling along count axes, and of its backward pass."""

    def forward(x: Tensor, *options: Any) -> Tensor:
        sizes = getattr(torch.ops.aten, name)(as_meta(x), *options).shape[-count:]
        axes, divisors = find(x.shape[-count:], sizes, *options)
        return resample(-x if (divisors < 0).any() else x, axes, sizes, divisors.abs())

    def backward(grad: Tensor, x: Tensor, *options: Any) -> Tensor:
        """Share out each window's gradient.

        It is exact if the windows share a divisor. Otherwise those become float64 weights.
        """
        sizes = x.shape[-count:]
        axes, divisors = find(sizes, grad.shape[-count:], *options)
        axes, distinct = [taps.reversed() for taps in axes], divisors.unique()
        if len(distinct) == 1 and distinct > 0:
            return formatted_like(resample(grad, axes, sizes, distinct.expand(sizes.numel())), x)
        return formatted_like(resample(grad, axes, sizes, source_divisors=divisors), x)

    exact(name)(forward)
    recipe(f"{name}_backward")(backward)


def _max_backward(count: int, grad: Tensor, x: Tensor, *options: Any) -> Tensor:
    """Add each gradient at its maximum's place in the plane, which the last option gives."""
    terms, places = grad.flatten(-count), options[-1].flatten(-count)
    zeros = grad.new_zeros(x.shape).flatten(-count)
    return formatted_like(rs.scatter_add(zeros, -1, places, terms).view(x.shape), x)


def _unpool(x: Tensor, places: Tensor, sizes: list[int], *_: object) -> Tensor:
    require(
        x.shape == places.shape and x.ndim - len(sizes) in (1, 2) and places.dtype == torch.int64
    )
    zeros, count = x.new_zeros(*x.shape[: -len(sizes)], *sizes), len(sizes)
    out = assignment.scatter(zeros.flatten(-count), -1, places.flatten(-count), x.flatten(-count))
    return formatted_like(out.view(zeros.shape), x)


for _count in 2, 3:
    _declare(f"avg_pool{_count}d", _count, _fixed_windows)
    _declare(f"_adaptive_avg_pool{_count}d", _count, _adaptive_windows)
    _names = f"max_pool{_count}d_with_indices", f"adaptive_max_pool{_count}d"
    exact(*(f"{name}_backward" for name in _names))(functools.partial(_max_backward, _count))
    ordered(f"max_unpool{_count}d")(_unpool)
