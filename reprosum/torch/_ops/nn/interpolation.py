"""The taps of interpolate, and of reflection and replication padding."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from reprosum._api import functions as rs
from reprosum.torch._ops.common import DOUBLE, beside, formatted_like
from reprosum.torch._ops.nn.spatial import copying, resample, resample_backward, windows
from reprosum.torch._ops.table import exact, has_floats, recipe, require
from reprosum.torch._ops.weighted import Taps

# (source size, size, the scale factor that was asked for, align_corners) -> one axis's taps
Axis = Callable[[int, int, float | None, bool], Taps]


def _step(source: int, size: int, scale: float | None, is_aligned: bool) -> float:
    if is_aligned:
        return (source - 1) / (size - 1) if size > 1 else 0.0
    return 1 / scale if scale else source / size


def _nearest(offset: float, source: int, size: int, scale: float | None, _: bool) -> Taps:
    """Return taps that copy the nearest pixel, as torch's float32 arithmetic finds it."""
    step = torch.tensor(_step(source, size, scale, False), dtype=torch.float32)
    places = (torch.arange(size).float() + offset) * step
    return copying(places.long().clamp(max=source - 1))


def _places(source: int, size: int, scale: float | None, is_aligned: bool) -> Tensor:
    half = 0.0 if is_aligned else 0.5
    return (torch.arange(size).to(DOUBLE) + half) * _step(source, size, scale, is_aligned) - half


def triangle(distance: Tensor) -> Tensor:
    return (1 - distance.abs()).clamp(min=0)


def cubic(distance: Tensor, a: float = -0.75) -> Tensor:
    """Evaluate Keys's cubic kernel."""
    t = distance.abs()
    near, far = ((a + 2) * t - (a + 3)) * t * t + 1, (((t - 5) * t + 8) * t - 4) * a
    return torch.where(t < 1, near, far.masked_fill(t >= 2, 0))


def _around(places: Tensor, radius: int, kernel: Callable[[Tensor], Tensor], source: int) -> Taps:
    sources = places.floor()[:, None] + torch.arange(1 - radius, 1 + radius)
    weights = kernel(places[:, None] - sources)
    cells = torch.arange(len(places))[:, None]
    return Taps(cells, sources.long().clamp(0, source - 1), weights).where(weights != 0)


def _linear(source: int, size: int, scale: float | None, is_aligned: bool) -> Taps:
    places = _places(source, size, None if source == size else scale, is_aligned)
    return _around(places.clamp(0, source - 1), 1, triangle, source)


def _cubic(source: int, size: int, scale: float | None, is_aligned: bool) -> Taps:
    return _around(_places(source, size, scale, is_aligned), 2, cubic, source)


def _smoothed(
    radius: int,
    kernel: Callable[[Tensor], Tensor],
    source: int,
    size: int,
    scale: float | None,
    is_aligned: bool,
) -> Taps:
    """Return antialiasing taps: the kernel is stretched by the step, and its weights normalised."""
    step = _step(source, size, None if source == size else scale, is_aligned)
    centres, stretch = (torch.arange(size).to(DOUBLE) + 0.5) * step, max(step, 1)
    ends = [(centres + side * radius * stretch + 0.5).long().clamp(0, source) for side in (-1, 1)]
    cells, sources, _ = windows(*ends)
    weights = kernel((sources - centres[cells] + 0.5) / stretch)
    totals = rs.scatter(weights, cells, dim_size=size)[cells]
    return Taps(cells, sources, weights / totals).where(weights != 0)


def _declare(name: str, count: int, axis: Axis, copies: bool = False) -> None:
    """Enter the rules of an interpolation along count axes, and of its backward pass."""

    def taps(source_sizes: Sequence[int], sizes: list[int], options: tuple[Any, ...]) -> list[Taps]:
        require(len(sizes) == count == len(source_sizes) and min(*sizes, *source_sizes) > 0)
        is_aligned, *scales = (False, *options) if copies else options
        scales += [None] * (count - len(scales))
        return [axis(*each, is_aligned) for each in zip(source_sizes, sizes, scales, strict=True)]

    def forward(x: Tensor, sizes: list[int], *options: Any) -> Tensor:
        out, axes = x, taps(x.shape[2:], sizes, options)
        if not copies and x.dtype == torch.uint8:  # torch's own fixed-point weights follow the CPU
            return resample(x.to(DOUBLE), axes, sizes).round_().clamp_(0, 255).to(x.dtype)
        if not copies:
            return resample(x, axes, sizes)
        for dim, each in enumerate(axes, 2):
            out = out.index_select(dim, beside(each.sources, x))
        return formatted_like(out, x)

    def backward(grad: Tensor, sizes: list[int], shape: list[int], *options: Any) -> Tensor:
        return resample_backward(grad, taps(shape[2:], sizes, options), shape[2:])

    declare = exact if copies else recipe
    declare(name, when=lambda x, *_: has_floats(x) or x.dtype == torch.uint8)(forward)
    declare(f"{name}_backward")(backward)


for _count, _name in enumerate(["linear", "bilinear", "trilinear"], 1):
    _declare(f"upsample_{_name}{_count}d", _count, _linear)
    _declare(f"upsample_nearest{_count}d", _count, functools.partial(_nearest, 0.0), copies=True)
    _declare(
        f"_upsample_nearest_exact{_count}d", _count, functools.partial(_nearest, 0.5), copies=True
    )
_declare("upsample_bicubic2d", 2, _cubic)
_declare("_upsample_bilinear2d_aa", 2, functools.partial(_smoothed, 1, triangle))
_declare(
    "_upsample_bicubic2d_aa", 2, functools.partial(_smoothed, 2, functools.partial(cubic, a=-0.5))
)


def _pad_backward(reflects: bool, grad: Tensor, x: Tensor, padding: list[int]) -> Tensor:
    sizes, axes = x.shape[-(len(padding) // 2) :], []
    for source, before, after in zip(sizes, padding[-2::-2], padding[::-2], strict=True):
        places, last = torch.arange(-before, source + after), source - 1
        axes.append(
            copying(last - (last - places.abs()).abs() if reflects else places.clamp(0, last))
        )
    return formatted_like(resample_backward(grad, axes, sizes), x)


for _name in "reflection", "replication":
    exact(*(f"{_name}_pad{count}d_backward" for count in (1, 2, 3)))(
        functools.partial(_pad_backward, _name == "reflection")
    )
