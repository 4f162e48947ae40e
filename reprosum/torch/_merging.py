"""Adds up the ranks' unrounded totals."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from reprosum._core.formats import MINUS_INFINITY, PLUS_INFINITY
from reprosum._core.summation import limbs
from reprosum._engine.totals import ExactTotals
from reprosum._libraries.torch import tensors

# Smaller tensors of bins are joined, to about this many words a collective.
BUCKET_WORDS = 1 << 20

NO_BIN = -(1 << 40)


def _buckets(planes: list[Tensor]) -> Iterator[list[Tensor]]:
    bucket: list[Tensor] = []
    words = 0
    for plane in planes:
        if bucket and (words + plane.numel() > BUCKET_WORDS or plane.device != bucket[0].device):
            yield bucket
            bucket, words = [], 0
        bucket.append(plane.view(-1))
        words += plane.numel()
    if bucket:
        yield bucket


def add_across_ranks(planes: list[Tensor], group: Any) -> None:
    for bucket in _buckets(planes):
        joined = bucket[0] if len(bucket) == 1 else torch.cat(bucket)
        dist.all_reduce(joined, group=group)
        if len(bucket) > 1:
            for plane, total in zip(bucket, joined.split([len(x) for x in bucket]), strict=True):
                plane.copy_(total)


def needs(totals: ExactTotals, ranks: int) -> list[int]:
    """Return what a rank's sums need of the common window, as numbers that merge by maximum."""
    if totals.load * ranks > limbs.MAX_LOAD:
        totals.carry()
    bins = len(totals.words)
    window = [-totals.first, totals.first + bins] if bins else [NO_BIN, NO_BIN]
    return [*window, totals.flags is not None, totals.load]


def merge_ranks(parts: list[ExactTotals], needs: list[list[int]], group: Any) -> None:
    for totals, (below, stop, has_flags, load) in zip(parts, needs, strict=True):
        totals.cover(-below, stop, bool(has_flags))
        totals.load = load * dist.get_world_size(group)
    flags = [tensors.from_view(totals.flags) for totals in parts if totals.flags is not None]
    # NCCL has no OR, so the ranks that have each flag are counted.
    counts = [torch.stack([each & PLUS_INFINITY, each & MINUS_INFINITY]) for each in flags]
    words = [tensors.from_view(totals.words) for totals in parts if totals.words.size]
    add_across_ranks([*words, *counts], group)
    for each, (plus, minus) in zip(flags, counts, strict=True):
        each.copy_(plus.clamp(max=PLUS_INFINITY) | minus.clamp(max=MINUS_INFINITY))
