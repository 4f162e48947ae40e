"""Adds up the ranks' unrounded totals."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from reprosum._core.formats import MINUS_INFINITY, PLUS_INFINITY
from reprosum._engine.totals import ExactTotals, Layout
from reprosum._libraries.torch import tensors
from reprosum.torch._collectives import Group, carrier

# Smaller tensors of bins are joined, to about this many words a collective.
BUCKET_WORDS = 1 << 20

Item = TypeVar("Item")


def buckets(items: Iterable[Item], size_of: Callable[[Item], int]) -> Iterator[list[Item]]:
    """Group neighbours, up to BUCKET_WORDS a group unless one alone is larger."""
    bucket: list[Item] = []
    words = 0
    for item in items:
        if bucket and words + size_of(item) > BUCKET_WORDS:
            yield bucket
            bucket, words = [], 0
        bucket.append(item)
        words += size_of(item)
    if bucket:
        yield bucket


def add_across_ranks(planes: list[Tensor], group: Group) -> None:
    by_device = itertools.groupby([x.view(-1) for x in planes], lambda x: x.device)
    for bucket in (x for _, run in by_device for x in buckets(run, len)):
        joined = bucket[0] if len(bucket) == 1 else torch.cat(bucket)
        joined = joined.to(carrier(group, joined.device))
        dist.all_reduce(joined, group=group)
        if joined is not bucket[0]:
            for plane, total in zip(bucket, joined.split([len(x) for x in bucket]), strict=True):
                plane.copy_(total)


def flags_as_counts(flags: Tensor) -> Tensor:
    """Return a plane for each flag, so that they can be added: NCCL has no OR."""
    return torch.stack([flags & PLUS_INFINITY, flags & MINUS_INFINITY])


def counts_as_flags(counts: Tensor) -> Tensor:
    return counts[0].clamp(max=PLUS_INFINITY) | counts[1].clamp(max=MINUS_INFINITY)


def merge_ranks(
    parts: list[ExactTotals], layouts: Iterable[Sequence[Layout]], group: Group
) -> None:
    """Add up each of these totals over the ranks, given every rank's layout of it."""
    for totals, everyones in zip(parts, layouts, strict=True):
        totals.align_with(everyones)
    flags = [tensors.from_view(totals.flags) for totals in parts if totals.flags is not None]
    counts = [*map(flags_as_counts, flags)]
    words = [tensors.from_view(totals.words) for totals in parts if totals.words.size]
    add_across_ranks([*words, *counts], group)
    for each, summed in zip(flags, counts, strict=True):
        each.copy_(counts_as_flags(summed))
