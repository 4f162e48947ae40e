"""The taps of grid_sample, and affine_grid. Coordinates and weights are float64."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from reprosum._api import functions as rs
from reprosum._core.elementwise import arithmetic
from reprosum.torch._ops.common import DOUBLE, apply, require_alike, total
from reprosum.torch._ops.nn.interpolation import cubic
from reprosum.torch._ops.table import composite, recipe, require
from reprosum.torch._ops.weighted import TILE_TERMS, Taps, gather_sums

_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)


class Neighbours(NamedTuple):
    """The pixels around each point of a grid. Each tensor is (point, tap)."""

    sources: Tensor
    is_inside: Tensor
    weights: Tensor
    slopes: list[Tensor]  # of the weights, by each coordinate


def _padded(places: Tensor, size: int, padding: int, is_aligned: bool) -> tuple[Tensor, Tensor]:
    """Bring places inside the axis, unless the padding is zeros. Return their slopes too."""
    slopes = torch.ones_like(places)
    low, extent = (0.0, size - 1) if is_aligned else (-0.5, size)
    if padding == _REFLECTION and extent:
        distance = (places - low).abs().fmod(2 * extent)
        slopes = torch.where((places < low) == (distance < extent), -slopes, slopes)
        places = torch.minimum(distance, 2 * extent - distance) + low
    if padding == _ZEROS:
        return places, slopes
    return places.nan_to_num(0).clamp(0, size - 1), slopes * ((places > 0) & (places < size - 1))


def _cubic_slope(distance: Tensor, a: float = -0.75) -> Tensor:
    t = distance.abs()
    near, far = (3 * (a + 2) * t - 2 * (a + 3)) * t, ((3 * t - 10) * t + 8) * a
    return torch.where(t < 1, near, far) * distance.sign()


def _along(coordinates: Tensor, size: int, mode: int, padding: int, is_aligned: bool) -> Neighbours:
    half = (size - 1 if is_aligned else size) / 2

    def placed(given: Tensor) -> tuple[Tensor, Tensor]:
        places = (given[:, None] + 1) * half - (0.0 if is_aligned else 0.5)
        return _padded(places, size, _ZEROS if mode == _CUBIC else padding, is_aligned)

    # At a kink, torch's float32 arithmetic decides which pixels and which slope apply.
    rough, slopes = placed(coordinates if coordinates.dtype == DOUBLE else coordinates.float())
    places, rough, slopes = placed(coordinates.to(DOUBLE))[0], rough.to(DOUBLE), slopes.to(DOUBLE)
    if mode == _NEAREST:
        sources, weights, slopes = rough.round(), torch.ones_like(places), slopes * 0
    elif mode == _LINEAR:
        steps = torch.arange(2, device=places.device)
        sources = rough.floor() + steps
        weights, slopes = 1 + (places - sources) * (2 * steps - 1), slopes * (2 * steps - 1)
    else:
        sources = places.floor() + torch.arange(-1, 3, device=places.device)
        weights, slopes = cubic(places - sources), _cubic_slope(places - sources)
        sources = _padded(sources, size, padding, is_aligned)[0]
    is_inside = (sources >= 0) & (sources < size)
    return Neighbours(
        sources.masked_fill(~is_inside, 0).long(), is_inside, weights, [slopes * half]
    )


def _crossed(first: Tensor, second: Tensor) -> Tensor:
    return (first[:, :, None] * second[:, None]).flatten(1)


def _neighbours(x: Tensor, grid: Tensor, *options: Any) -> Neighbours:
    """Return each point's neighbours along all axes.

    A source counts the pixels of all samples. The grid's last coordinate is the first axis's.
    """
    points = grid.reshape(-1, grid.shape[-1])
    samples = torch.arange(len(x), device=x.device).repeat_interleave(math.prod(grid.shape[1:-1]))[
        :, None
    ]
    found = Neighbours(samples, samples >= 0, torch.ones_like(samples, dtype=DOUBLE), [])
    for axis, size in enumerate(x.shape[2:]):
        new = _along(points[:, -1 - axis], size, *options)
        slopes = [
            _crossed(found.weights, new.slopes[0]),
            *(_crossed(s, new.weights) for s in found.slopes),
        ]
        sources = (found.sources[:, :, None] * size + new.sources[:, None]).flatten(1)
        is_inside = _crossed(found.is_inside, new.is_inside)
        found = Neighbours(sources, is_inside, _crossed(found.weights, new.weights), slopes)
    return found


def _taps(found: Neighbours, is_reversed: bool = False) -> Taps:
    points = torch.arange(len(found.sources), device=found.sources.device)[:, None]
    taps = Taps(points, found.sources, found.weights)
    return (taps.reversed() if is_reversed else taps).masked(found.is_inside)


def _as_rows(x: Tensor) -> Tensor:
    return x.movedim(1, -1).flatten(0, -2)


def _from_rows(rows: Tensor, samples: int, sizes: Sequence[int]) -> Tensor:
    return rows.view(samples, *sizes, rows.shape[1]).movedim(-1, 1).contiguous()


@recipe("grid_sampler_2d", "grid_sampler_3d")
def grid_sample(x: Tensor, grid: Tensor, mode: int, *options: Any) -> Tensor:
    require_alike(x, grid)
    require(x.ndim == grid.ndim == grid.shape[-1] + 2 and len(x) == len(grid) and all(x.shape[2:]))
    require(mode != _CUBIC or x.ndim == 4)
    found = _neighbours(x, grid, mode, *options)
    return _from_rows(
        gather_sums(_as_rows(x), _taps(found), len(found.sources)), len(x), grid.shape[1:-1]
    )


@recipe("grid_sampler_2d_backward", "grid_sampler_3d_backward")
def grid_sample_backward(
    grad: Tensor, x: Tensor, grid: Tensor, *options: Any
) -> tuple[Tensor | None, ...]:
    found = _neighbours(x, grid, *options[:-1])
    grads = _as_rows(grad)
    rows = _as_rows(x)
    to_x = None
    if options[-1][0]:
        to_x = _from_rows(gather_sums(grads, _taps(found, True), len(rows)), len(x), x.shape[2:])
    step = max(TILE_TERMS // max(found.sources.shape[1] * rows.shape[1], 1), 1)
    tiles = zip(found.sources.split(step), grads.split(step), strict=True)
    dots = torch.cat([rs.matmul(rows[at], g[:, :, None], dtype=DOUBLE)[..., 0] for at, g in tiles])
    terms = (torch.stack(found.slopes, 1) * dots[:, None]).masked_fill(~found.is_inside[:, None], 0)
    return to_x, total(terms, [2], grid.dtype).view(grid.shape)


@composite("grid_sampler")
def without_cudnn(x: Tensor, grid: Tensor, *options: Any) -> Any:
    return (torch.grid_sampler_2d if x.ndim == 4 else torch.grid_sampler_3d)(x, grid, *options)


@recipe("affine_grid_generator")
def affine_grid(theta: Tensor, shape: list[int], is_aligned: bool) -> Any:
    lines = []
    for size in shape[2:]:
        end = 1 if is_aligned and size > 1 else 1 - 1 / size
        places = torch.arange(size, device=theta.device)
        lines.append(apply(arithmetic.evenly_spaced, -end, end, places, size - 1, dtype=DOUBLE))
    axes = torch.meshgrid(*lines, indexing="ij")
    points = torch.stack([*axes[::-1], torch.ones_like(axes[0])], -1).flatten(0, -2)
    return rs.matmul(points, theta.mT, dtype=theta.dtype).view(shape[0], *shape[2:], len(lines))
