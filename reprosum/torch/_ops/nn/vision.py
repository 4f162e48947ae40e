"""torchvision's nms, roi_align and deform_conv2d. A bilinear sample is a bag of weighted pixels."""

import sys
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from reprosum.torch._ops.nn.composites import at_least_float32
from reprosum.torch._ops.table import foreign

# The most overlaps that nms holds at a time.
_MOST_PAIRS = 1 << 20


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise RuntimeError(problem)


def _overlap_too_much(ours: Tensor, theirs: Tensor, threshold: float) -> Tensor:
    """Compare each pair's intersection over union, in the steps of torchvision's CPU kernel."""
    a, b = ours.T[:, :, None], theirs.T[:, None]
    sides = (torch.minimum(a[2:], b[2:]) - torch.maximum(a[:2], b[:2])).clamp(min=0)
    common, areas = sides[0] * sides[1], [(x[2] - x[0]) * (x[3] - x[1]) for x in (a, b)]
    return (common / (areas[0] + areas[1] - common)).double() > threshold


@foreign("torchvision::nms")
def nms(boxes: Tensor, scores: Tensor, threshold: float) -> Tensor:
    """Of equal scores, the box with the lower index comes first."""
    _require(
        boxes.shape[1:] == (4,) and scores.shape == boxes.shape[:1],
        f"nms needs n boxes of 4 and n scores, not {tuple(boxes.shape)} and {tuple(scores.shape)}",
    )
    waiting = scores.detach().sort(descending=True, stable=True).indices
    boxes, kept = at_least_float32(boxes.detach()), [waiting[:0]]
    while len(waiting):
        first = waiting[: max(_MOST_PAIRS // len(waiting), 1)]
        hides = _overlap_too_much(boxes[first], boxes[waiting], threshold).cpu().numpy()
        is_hidden = np.zeros(len(waiting), bool)
        for at, row in enumerate(hides):
            if not is_hidden[at]:
                is_hidden[at + 1 :] |= row[at + 1 :]
        is_left = torch.from_numpy(~is_hidden).to(waiting.device)
        kept.append(first[is_left[: len(first)]])
        waiting = waiting[len(first) :][is_left[len(first) :]]
    return torch.cat(kept)


def _sums_of_pixels(pixels: Tensor, taps: Tensor, weights: Tensor, starts: Tensor) -> Tensor:
    """Return each bag's exact sum of rows times weights. The tap -1 stands for zeros."""
    table, rows = functional.pad(pixels, (0, 0, 1, 0)), taps.flatten() + 1
    return functional.embedding_bag(
        rows, table, starts, mode="sum", per_sample_weights=weights.flatten()
    )


def _neighbours(place: Tensor) -> tuple[Tensor, Tensor]:
    """Return the two whole numbers around each place, and their weights, along a new last axis."""
    below = place.detach().floor()
    beyond, first = place - below, below.nan_to_num(-2).clamp(-2, 2**31).long()
    return torch.stack([first, first + 1], -1), torch.stack([1 - beyond, beyond], -1)


def _corners(image: Tensor, y: Tensor, x: Tensor, height: int, width: int) -> tuple[Tensor, Tensor]:
    """Return the four taps of each point in these images, and their weights."""
    (rows, down), (columns, across) = _neighbours(y), _neighbours(x)
    rows, columns = rows[..., None], columns[..., None, :]
    is_inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
    taps = (image[..., None, None] * height + rows) * width + columns
    return taps.masked_fill(~is_inside, -1), down[..., None] * across[..., None, :]


@foreign("torchvision::roi_align")
def roi_align(
    x: Tensor, rois: Tensor, scale: float, height: int, width: int, ratio: int, is_aligned: bool
) -> Tensor:
    """Each result is the exact sum of its points' weighted pixels, divided by their number."""
    _require(
        x.ndim == 4 and rois.shape[1:] == (5,), "roi_align needs images, and rois of 5 numbers"
    )
    _require(x.dtype == rois.dtype, f"roi_align has {x.dtype} images, but {rois.dtype} rois")
    rois, (images, channels, *sides) = at_least_float32(rois.detach()), x.shape
    owners, shape = rois[:, 0].long(), (len(rois), height, width, channels)
    _require(bool(rois.isfinite().all()), "roi_align has a roi that is not finite")
    _require(bool(((owners >= 0) & (owners < images)).all()), "a roi names no image of the batch")
    # Each of these is (roi, axis), with y first.
    start, stop = (rois[:, [at + 1, at]] * scale - 0.5 * is_aligned for at in (1, 3))
    size = stop - start if is_aligned else (stop - start).clamp(min=1)
    step = size / size.new_tensor([height, width])
    grid = step.ceil().clamp(min=0).long() if ratio <= 0 else torch.full_like(size, ratio).long()
    counts = (grid[:, 0] * grid[:, 1]).repeat_interleave(height * width)
    bag, firsts = torch.repeat_interleave(counts), counts.cumsum(0) - counts
    roi, point = bag // (height * width), torch.arange(len(bag), device=x.device) - firsts[bag]
    cell = torch.stack([bag // width % height, bag % width], 1)
    within = torch.stack([point // grid[roi, 1], point % grid[roi, 1]], 1).to(rois.dtype) + 0.5
    places = start[roi] + cell * step[roi] + within * step[roi] / grid[roi]
    limits = places.new_tensor(sides)
    is_near = ((places >= -1) & (places <= limits)).all(1)
    places = torch.minimum(places.clamp(min=0), limits - 1)
    taps, weights = _corners(owners[roi], places[:, 0], places[:, 1], *sides)
    pixels = at_least_float32(x).permute(0, 2, 3, 1).flatten(0, 2)
    sums = _sums_of_pixels(
        pixels, taps.masked_fill(~is_near[:, None, None], -1), weights, 4 * firsts
    )
    return (
        (sums / counts.clamp(min=1)[:, None])
        .view(shape)
        .permute(0, 3, 1, 2)
        .contiguous()
        .to(x.dtype)
    )


@foreign("torchvision::deform_conv2d")
def deform_conv2d(
    x: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, bias: Tensor, *options: Any
) -> Tensor:
    """Each sample is an exact sum of four weighted pixels, and a 1 x 1 convolution follows."""
    (stride, padding, dilation), (groups, shifts, has_mask) = (
        zip(options[:6:2], options[1:6:2], strict=True),
        options[6:],
    )
    _require(
        x.ndim == weight.ndim == offset.ndim == 4, "deform_conv2d needs tensors of 4 dimensions"
    )
    (images, channels, *sides), kernel = x.shape, weight.shape[2:]
    _require(
        min(*stride, *dilation, groups, shifts) > 0 and channels % shifts == 0,
        "deform_conv2d has a stride, dilation or number of groups that does not fit",
    )
    reach = [d * (k - 1) + 1 - 2 * p for d, k, p in zip(dilation, kernel, padding, strict=True)]
    out = [(side - r) // s + 1 for side, r, s in zip(sides, reach, stride, strict=True)]
    shape = images, shifts, *kernel, *out
    for name, given, each in ("offset", offset, 2), *[("mask", mask, 1)] * has_mask:
        wanted = images, each * shifts * kernel.numel(), *out
        _require(given.shape == wanted, f"{name} has shape {tuple(given.shape)}, not {wanted}")

    def counting(axis: int) -> Tensor:
        return torch.arange(shape[axis], device=x.device).view(-1, *[1] * (5 - axis))

    moves = at_least_float32(offset).reshape(*shape[:4], 2, *out).unbind(4)
    y, across = (
        counting(4 + at) * stride[at] - padding[at] + counting(2 + at) * dilation[at] + moves[at]
        for at in range(2)
    )
    taps, weights = _corners(counting(0) * shifts + counting(1), y, across, *sides)
    if has_mask:
        weights = weights * at_least_float32(mask).reshape(*shape, 1, 1)
    pixels = at_least_float32(x).unflatten(1, (shifts, -1)).movedim(2, -1).flatten(0, 3)
    starts = torch.arange(0, taps.numel(), 4, device=x.device)
    samples = _sums_of_pixels(pixels, taps, weights, starts).view(*shape, channels // shifts)
    columns = samples.movedim(-1, 2).flatten(1, 4).to(x.dtype)
    return functional.conv2d(columns, weight.flatten(1)[..., None, None], bias, groups=groups)


def nms_as_on_the_cpu(original: Any, boxes: Tensor, *rest: Any) -> Any:
    """Stand in for batched_nms's way with offsets, which a GPU takes for more boxes than a CPU."""
    by_class = vars(sys.modules["torchvision.ops.boxes"])["_batched_nms_vanilla"]
    return (by_class if boxes.numel() > 4000 else original)(boxes, *rest)
