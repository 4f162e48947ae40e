"""GradAccumulator."""

import hashlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from reprosum._api import arguments
from reprosum._core.formats import MINUS_INFINITY, PLUS_INFINITY
from reprosum._core.summation import limbs
from reprosum._engine.accumulator import BufferedSums, Change, Sums
from reprosum._engine.totals import ExactTotals
from reprosum._libraries.torch import tensors
from reprosum._libraries.torch.adapter import LIBRARY
from reprosum.torch._collectives import require_agreement

# Smaller tensors of bins are joined, to about this many words a collective.
BUCKET_WORDS = 1 << 20

_NO_BIN = -(1 << 40)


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


def _add_across_ranks(planes: list[Tensor], group: Any) -> None:
    for bucket in _buckets(planes):
        joined = bucket[0] if len(bucket) == 1 else torch.cat(bucket)
        dist.all_reduce(joined, group=group)
        if len(bucket) > 1:
            for plane, total in zip(bucket, joined.split([len(x) for x in bucket]), strict=True):
                plane.copy_(total)


def _needs(totals: ExactTotals) -> list[int]:
    """Return what a rank's sums need of the common window, as numbers that merge by maximum."""
    bins = len(totals.words)
    window = [-totals.first, totals.first + bins] if bins else [_NO_BIN, _NO_BIN]
    return [*window, totals.flags is not None, totals.load]


def _merge_ranks(parts: list[ExactTotals], needs: list[list[int]], group: Any) -> None:
    for totals, (below, stop, has_flags, load) in zip(parts, needs, strict=True):
        totals.cover(-below, stop, bool(has_flags))
        totals.load = load * dist.get_world_size(group)
    flags = [tensors.from_view(totals.flags) for totals in parts if totals.flags is not None]
    # NCCL has no OR, so the ranks that have each flag are counted.
    counts = [torch.stack([each & PLUS_INFINITY, each & MINUS_INFINITY]) for each in flags]
    words = [tensors.from_view(totals.words) for totals in parts if totals.words.size]
    _add_across_ranks([*words, *counts], group)
    for each, (plus, minus) in zip(flags, counts, strict=True):
        each.copy_(plus.clamp(max=PLUS_INFINITY) | minus.clamp(max=MINUS_INFINITY))


class GradAccumulator:
    """Holds the sum of a step's gradients unrounded, across micro-batches and ranks.

    The result depends on the set of micro-batches, but not on their order or their ranks.

    >>> weight = torch.ones((), requires_grad=True)
    >>> grads = rt.GradAccumulator([weight])
    >>> for micro_batch in 1e8, 3.0, -1e8:
    ...     (weight * micro_batch).backward()
    ...     grads.add()
    >>> grads.finish(divide_by=3)
    >>> weight.grad
    tensor(1.)
    """

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        given = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        for number, parameter in enumerate(given):
            if not isinstance(parameter, Tensor):
                kind = type(parameter).__name__
                raise TypeError(f"parameters[{number}] has type {kind}, but must be a tensor")
        if not given:
            raise ValueError("parameters is empty; a generator of them can be used only once")
        self._parameters = list({id(parameter): parameter for parameter in given}.values())
        self._sums: dict[int, BufferedSums] = {}
        self._change = Change()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"_change": Change(), **state})  # older pickles lack it

    def _sums_of(self, number: int, like: Any = None) -> BufferedSums:
        parameter = self._parameters[number]
        like = LIBRARY.view_of(parameter, f"parameters[{number}]") if like is None else like
        if number not in self._sums:
            sums = Sums.of_nothing(like, tuple(parameter.shape), parameter.is_complex(), 0)
            self._sums[number] = BufferedSums(sums)
        elif parameter.is_cuda:
            self._sums[number].sums.use_gpu(like.gpu)
        return self._sums[number]

    def add(self) -> None:
        """Take each parameter's `.grad`, where it has one, and set it to None."""
        views = {}
        for number, parameter in enumerate(self._parameters):
            if parameter.grad is not None:
                name = f"the gradient of parameters[{number}]"
                views[number] = LIBRARY.view_of(tensors.operand(parameter.grad, name), name)
                held = self._sums[number].sums if number in self._sums else None
                if held and (held.shape, type(held.like)) != (parameter.shape, type(views[number])):
                    raise ValueError(f"parameters[{number}] changed its shape or device in a step")
        with self._change:
            for number in list(views):
                view = views.pop(number)
                self._sums_of(number, view).add(view)
                self._parameters[number].grad = None

    def all_reduce(self, group: Any = None) -> None:
        """Give every rank of a process group the sums of all of them, still unrounded.

        Every rank must call it, even one that had no micro-batch.
        """
        if dist.get_rank(group) < 0:
            return
        device, ranks = self._parameters[0].device, dist.get_world_size(group)
        layout = repr([(tuple(p.shape), p.dtype) for p in self._parameters]).encode()
        digest = hashlib.sha256(layout).hexdigest()[:16]
        statement = f"{len(self._parameters)} parameters, whose shapes and dtypes hash to {digest}"
        require_agreement(statement, None, device, group)
        with self._change:
            self._merge(device, ranks, group)

    def _merge(self, device: torch.device, ranks: int, group: Any) -> None:
        needs = [[[_NO_BIN] * 4] * 2 for _ in self._parameters]
        for number in self._sums:
            for part, totals in enumerate(self._sums_of(number).flushed().parts):
                if totals.load * ranks > limbs.MAX_LOAD:
                    totals.carry()
                needs[number][part] = _needs(totals)
        common = torch.tensor(needs, dtype=torch.int64, device=device)
        dist.all_reduce(common, dist.ReduceOp.MAX, group)
        used = [(number, rows) for number, rows in enumerate(common.tolist()) if rows[0][-1] > 0]
        parts = [totals for number, _ in used for totals in self._sums_of(number).flushed().parts]
        _merge_ranks(parts, [row for _, rows in used for row in rows if row[-1] > 0], group)

    def finish(self, divide_by: int = 1) -> None:
        """Write each `.grad` as its sum over a positive integer, rounded once, and start afresh.

        A parameter that never had a gradient gets None, so that optimisers pass it over.
        """
        divisor = arguments.divisor(divide_by)
        with self._change:
            grads = {number: self._gradient(number, divisor) for number in self._sums}
        for number, parameter in enumerate(self._parameters):
            parameter.grad = grads.get(number)
        self._sums = {}

    def _gradient(self, number: int, divisor: int) -> Tensor:
        parameter = self._parameters[number]
        dtype = getattr(parameter, "grad_dtype", None) or parameter.dtype
        grad = tensors.from_view(self._sums_of(number).result(tensors.NUMPY_DTYPES[dtype], divisor))
        is_alike = grad.stride() == parameter.stride()  # fused optimisers need that
        return grad if is_alike else torch.empty_like(parameter, dtype=dtype).copy_(grad)
