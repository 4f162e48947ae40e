"""Convolutions and their gradients, as products of windows: each element is one exact sum."""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from reprosum._jobs.tiling import tiles_within
from reprosum._libraries.torch import compat
from reprosum._libraries.torch.matmul import matmul
from reprosum._libraries.torch.tensors import view_of
from reprosum.cpu import backend as cpu
from reprosum.torch._ops.common import as_meta, can_fuse, each_axis, require_alike, total
from reprosum.torch._ops.table import exact, require

# Windows are copied out this many elements at a time.
TILE_ELEMENTS = 1 << 23
# Fewer elements than this do not repay compiling a kernel.
DEPTHWISE_FROM = 1 << 12

Tile = tuple[slice, ...]


class Geometry(NamedTuple):
    stride: list[int]
    padding: list[int]  # before each axis; it may be negative
    dilation: list[int]
    groups: int


def windows_of(
    x: Tensor, kernel: list[int], sizes: list[int], geometry: Geometry, is_last: bool
) -> Tensor:
    """View x, padded, as (group, channel, *kernel, sample, *sizes), channels last or not."""
    stride, padding, dilation, groups = geometry
    extents = [
        (n - 1) * s + (k - 1) * d + 1
        for n, k, s, d in zip(sizes, kernel, stride, dilation, strict=True)
    ]
    if not (is_last or any(padding)) and x.is_contiguous() and extents == list(x.shape[2:]):
        padded = x
    else:
        padded = _padded(x, padding, extents, is_last)
    (sample, channel, *steps), channels = padded.stride(), x.shape[1] // groups
    within, between = ([a * b for a, b in zip(steps, by, strict=True)] for by in (dilation, stride))
    shape = groups, channels, *kernel, len(x), *sizes
    return padded.as_strided(shape, (channel * channels, channel, *within, sample, *between))


def _padded(x: Tensor, padding: list[int], extents: list[int], is_last: bool) -> Tensor:
    padded = (
        x.new_zeros(len(x), *extents, x.shape[1]).movedim(-1, 1)
        if is_last
        else x.new_zeros(*x.shape[:2], *extents)
    )
    inside = [
        range(max(p, 0), min(p + n, extent))
        for p, n, extent in zip(padding, x.shape[2:], extents, strict=True)
    ]
    if all(inside):
        taken = [
            slice(part.start - p, part.stop - p) for part, p in zip(inside, padding, strict=True)
        ]
        padded[:, :, *[slice(part.start, part.stop) for part in inside]] = x[:, :, *taken]
    return padded


def _contiguous(windows: Tensor, tiles: Iterable[Tile]) -> Iterator[tuple[Tile, Tensor]]:
    """Yield each tile and its elements. Copies share a buffer: new pages cost more than they do."""
    buffer = None
    for tile in tiles:  # none is larger than the first
        part = windows[tile]
        if not part.is_contiguous():
            buffer = part.new_empty(part.numel()) if buffer is None else buffer
            part = buffer[: part.numel()].view(part.shape).copy_(part)
        yield tile, part


def _has_longer_rows(out: Tensor, x: Tensor, weight: Tensor) -> bool:
    """Say whether windows are copied in longer runs along the image than across its channels."""
    is_pointwise = math.prod(weight.shape[3:]) == 1 and out.shape[2:] == x.shape[2:]
    run = math.prod(out.shape[2:]) if is_pointwise else out.shape[-1]
    return weight.shape[2] == 1 or (x.stride(-1) == 1 and run > weight.shape[2] * weight.shape[-1])


def _correlate_by_rows(
    out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry
) -> None:
    groups, length, inner = geometry.groups, math.prod(weight.shape[2:]), weight.ndim - 1
    windows = windows_of(x, list(weight.shape[3:]), list(out.shape[2:]), geometry, False)
    added = None if bias is None else bias.view(groups, -1, 1)
    results = out.unflatten(1, (groups, -1)).movedim(0, 2)
    tiles = tiles_within(results.shape[2:], TILE_ELEMENTS // max(groups * length, 1))
    for tile, copy in _contiguous(windows, [(*[slice(None)] * inner, *tile) for tile in tiles]):
        part = results[:, :, *tile[inner:]]
        lines = copy.view(groups, length, math.prod(part.shape[2:]))
        part.copy_(matmul(weight.flatten(2), lines, added, out.dtype, 0).view(part.shape))


def _depthwise_axes(
    x: Tensor, weight: Tensor, geometry: Geometry, *others: Any
) -> list[cpu.depthwise.Axis] | None:
    """Return the two axes for the CPU's own kernels, or None. weight ends with the kernel."""
    is_depthwise = x.shape[1] == others[0].shape[1] == geometry.groups and x.ndim <= 4
    is_narrow = x.itemsize < 8 and all(y is None or y.dtype == x.dtype for y in (weight, *others))
    is_large = min(x.numel(), others[0].numel()) >= DEPTHWISE_FROM and weight.numel()
    if not (is_depthwise and is_narrow and is_large and can_fuse(x, weight, *others)):
        return None
    axes = map(cpu.depthwise.Axis, weight.shape[2 - x.ndim :], *geometry[:3])
    return [cpu.depthwise.Axis(1, 1, 0, 1), *axes][-2:]


def _images(x: Tensor) -> Any:
    return view_of(x if x.ndim == 4 else x[:, :, None])


def _correlate(
    out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry
) -> None:
    """Fill out with the correlation of x and weight, which is (group, output, input, *kernel)."""
    if sides := _depthwise_axes(x, weight, geometry, out, bias):
        given = view_of(weight.contiguous()), None if bias is None else view_of(bias)
        if cpu.depthwise.correlate(_images(x), *given, _images(out), *sides):
            return
    axes, groups, length = x.ndim - 2, geometry.groups, math.prod(weight.shape[2:])
    if groups > 1 and _has_longer_rows(out, x, weight):
        _correlate_by_rows(out, x, weight, bias, geometry)
        return
    windows = windows_of(x, list(weight.shape[3:]), list(out.shape[2:]), geometry, True)
    windows = windows.permute(0, *range(2 + axes, 3 + 2 * axes), *range(2, 2 + axes), 1)
    filters = weight.movedim(2, -1).flatten(2).mT
    added = None if bias is None else bias.view(groups, 1, -1)
    results = out.unflatten(1, (groups, -1)).movedim((1, 2), (0, -1))
    tiles = tiles_within(results.shape[1:-1], TILE_ELEMENTS // max(groups * length, 1))
    for tile, copy in _contiguous(windows, [(slice(None), *tile) for tile in tiles]):
        part = results[tile]
        lines = copy.view(groups, math.prod(part.shape[1:-1]), length)
        part.copy_(matmul(lines, filters, added, out.dtype, 0).view(part.shape))


def _correlate_transposed(
    out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry
) -> None:
    """Fill out with a transposed convolution, as one correlation for each phase.

    The outputs whose positions are alike modulo the stride meet every few taps, backwards.
    """
    stride, _, dilation, groups = geometry
    spacing = [d // math.gcd(s, d) for s, d in zip(stride, dilation, strict=True)]
    for phase in itertools.product(*map(range, map(min, stride, out.shape[2:]))):
        part = out[:, :, *[slice(r, None, s) for r, s in zip(phase, stride, strict=True)]]
        chosen, before = [], []
        for r, s, p, d, size in zip(phase, *geometry[:3], weight.shape[3:], strict=True):
            taps = [k for k in range(size) if (r + p - k * d) % s == 0]
            chosen.append(slice(taps[0] if taps else size, None, s // math.gcd(s, d)))
            before.append((taps[-1] * d - r - p) // s if taps else 0)
        filters = weight[:, :, :, *chosen].transpose(1, 2).flip(list(range(3, weight.ndim)))
        if filters.numel():
            _correlate(part, x, filters, bias, Geometry([1] * len(stride), before, spacing, groups))
        else:
            part.copy_(x.new_zeros(()) if bias is None else bias.view(-1, *[1] * len(stride)) + 0.0)


def _weight_gradient(out: Tensor, x: Tensor, grad: Tensor, geometry: Geometry) -> None:
    """Fill out with the weight's gradient.

    Each element's terms, from every sample and position, are in one product.
    """
    sides = out.is_contiguous() and _depthwise_axes(x, out, geometry, grad)
    if sides and cpu.depthwise.filter_slopes(_images(x), _images(grad), view_of(out), *sides):
        return
    groups, length = geometry.groups, len(grad) * math.prod(grad.shape[2:])
    results = out.unflatten(0, (groups, -1))
    windows = windows_of(x, list(out.shape[2:]), list(grad.shape[2:]), geometry, False)
    grads = grad.transpose(0, 1).reshape(groups, results.shape[1], length)
    tiles = tiles_within(windows.shape[: out.ndim], 2 * TILE_ELEMENTS // length)
    for tile, copy in _contiguous(windows, tiles):
        part = results[tile[0], :, *tile[1:]]
        lines = copy.view(len(part), -1, length)
        part.copy_(matmul(grads[tile[0]], lines.mT, None, out.dtype, 0).view(part.shape))


def _new_result(shape: torch.Size, x: Tensor, weight: Tensor) -> Tensor:
    formats = {compat.suggest_memory_format(y) for y in (x, weight)} - {torch.contiguous_format}
    layout = formats.pop() if formats else torch.contiguous_format
    return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=layout)


def geometry_of(x: Tensor, groups: int, *parameters: list[int]) -> Geometry:
    return Geometry._make([*(each_axis(values, x.ndim - 2) for values in parameters), groups])


@exact("convolution")
def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
) -> Tensor:
    require_alike(x, weight, bias)
    require(x.ndim == weight.ndim and groups > 0 and min(*stride, *dilation) > 0 <= min(padding))
    require(x.shape[1] == (len(weight) if transposed else weight.shape[1] * groups))
    options = stride, padding, dilation, transposed, output_padding, groups
    out = _new_result(
        torch.ops.aten.convolution(*map(as_meta, (x, weight, bias)), *options).shape, x, weight
    )
    require(0 not in out.shape[2:] and (bias is None or bias.shape == out.shape[1:2]))
    if out.numel():
        compute = _correlate_transposed if transposed else _correlate
        geometry = geometry_of(x, groups, stride, padding, dilation)
        compute(
            out,
            x,
            weight.unflatten(0, (groups, -1)),
            None if bias is None else bias.contiguous(),
            geometry,
        )
    return out


@exact("convolution_backward")
def convolution_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    bias_shape: list[int] | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
    wanted: list[bool],
) -> tuple[Tensor | None, ...]:
    geometry = geometry_of(x, groups, stride, padding, dilation)
    to_x = None
    to_weight = None
    to_bias = None
    if wanted[0]:
        to_x = _new_result(x.shape, x, weight)
        compute = _correlate if transposed else _correlate_transposed
        if x.numel() and grad.numel():
            compute(to_x, grad, weight.unflatten(0, (groups, -1)), None, geometry)
        else:
            to_x.zero_()
    if wanted[1]:
        to_weight = _new_result(weight.shape, x, weight).zero_()
        if x.numel() and grad.numel():
            _weight_gradient(
                to_weight, grad if transposed else x, x if transposed else grad, geometry
            )
    if wanted[2]:
        to_bias = total(grad, [0, *range(2, grad.ndim)], grad.dtype).view(-1)
    return to_x, to_weight, to_bias
