"""Collates a part so that a collator's random numbers follow each sample alone."""

import copy
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from reprosum.torch._batch.independence import FollowsTheSplit
from reprosum.torch._data import generators, nests

OWN_GENERATOR = (
    "gave two results for the same samples and seeds, so they would follow the workers and the "
    "split. Have it draw from the global generator of torch, Python or NumPy, not from its own"
)


class Sample(NamedTuple):
    key: tuple[int, ...]  # the seed, the epoch and its index
    value: Any


def _refusal(why: str) -> FollowsTheSplit:
    return FollowsTheSplit(
        f"the collator draws random numbers and {why}, so they cannot follow each sample alone. "
        "Make the random choices in the dataset instead"
    )


def _pasted(whole: Any, singles: list[Any]) -> Any:
    """Put each sample's own result in its rows of the whole, which supplies the padding."""
    if isinstance(whole, Tensor) and whole.ndim:
        shapes = {x.shape for x in singles}
        if len(shapes) == 1 and len(whole) == len(singles) * len(singles[0]):
            return torch.cat(singles)
        widest = [max(sizes) for sizes in zip(*shapes, strict=True)]
        if [sum(map(len, singles)), *widest[1:]] != list(whole.shape):
            raise _refusal(f"gives a tensor of shape {tuple(whole.shape)} that is not padded rows")
        whole = whole.clone()
        for rows, single in zip(whole.split([len(x) for x in singles]), singles, strict=True):
            rows[tuple(map(slice, single.shape))] = single
        return whole
    if isinstance(whole, MutableMapping):
        out = copy.copy(whole)
        out.update({key: _pasted(whole[key], [x[key] for x in singles]) for key in whole})
        return out
    if isinstance(whole, list | tuple):
        if len(whole) == len(singles) == sum(map(len, singles)):
            return [x[0] for x in singles]
        each = [_pasted(x, own) for x, *own in zip(whole, *singles, strict=True)]
        return getattr(type(whole), "_make", type(whole))(each)
    if isinstance(whole, int | str | None) or all(whole is x for x in singles):
        return whole
    raise _refusal(f"gives a {type(whole).__name__} that has no row for each sample")


def _run(collate: Callable[..., Any], samples: list[Sample]) -> tuple[Any, Any, Any]:
    """Return the result, and the generators' positions before and after."""
    values = [nests.copied(x.value) for x in samples]  # some collators use theirs up
    generators.reseed("collator", *samples[0].key)
    before = generators.position()
    return collate(values), before, generators.position()


def collated(collate: Callable[..., Any], samples: list[Sample]) -> Any:
    """Collate samples, each with random numbers of its own. It moves the global generators."""
    whole, before, after = _run(collate, samples)
    if before == after or len(samples) == 1:
        return whole
    return _pasted(whole, [_run(collate, [x])[0] for x in samples])


def _rows_before_the_last(part: Any, count: int) -> list[Any]:
    values = part.values() if isinstance(part, Mapping) else nests.leaves(part)
    return [x[:-1] for x in values if isinstance(x, Tensor) and x.shape[:1] == (count,)]


def examine(collate: Callable[..., Any], samples: list[Sample]) -> None:
    """Refuse a collator that has state of its own, or that mixes samples as mixup does."""
    (whole, before, after), again = _run(collate, samples), _run(collate, samples)[0]
    if nests.digest(whole) != nests.digest(again):
        raise FollowsTheSplit(f"the collator {OWN_GENERATOR}")
    if before == after or len(samples) == 1:
        return
    other, _, position = _run(collate, [*samples[:-1], samples[0]])
    rows = [_rows_before_the_last(part, len(samples)) for part in (whole, other)]
    has_same_draws = position == after and nests.shapes(whole) == nests.shapes(other)
    if has_same_draws and nests.digest(rows[0]) != nests.digest(rows[1]):
        raise _refusal("mixes the samples of a part")
