"""GradAccumulator."""

import hashlib
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from reprosum._api import arguments
from reprosum._engine.accumulator import BufferedSums, Change, Sums, survey_together
from reprosum._engine.totals import ExactTotals, Layout
from reprosum._jobs.dtypes import AnyArray
from reprosum._libraries.torch import tensors
from reprosum._libraries.torch.adapter import LIBRARY
from reprosum._libraries.torch.memory import NUMPY_DTYPES
from reprosum.torch._collectives import Group, disagreement, gather
from reprosum.torch._exact import merging


def distinct_parameters(parameters: Iterable[Tensor]) -> list[Tensor]:
    given = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    for number, parameter in enumerate(given):
        if not isinstance(parameter, Tensor):
            kind = type(parameter).__name__
            raise TypeError(f"parameters[{number}] has type {kind}, but must be a tensor")
    if not given:
        raise ValueError("parameters is empty; a generator of them can be used only once")
    return list({id(parameter): parameter for parameter in given}.values())


def describe(parameters: list[Tensor]) -> str:
    """Return what the ranks must agree on."""
    layout = repr([(tuple(p.shape), p.dtype) for p in parameters]).encode()
    digest = hashlib.sha256(layout).hexdigest()[:16]
    return f"{len(parameters)} parameters, whose shapes and dtypes hash to {digest}"


def gradient_dtype(parameter: Tensor) -> torch.dtype:
    return getattr(parameter, "grad_dtype", None) or parameter.dtype


def laid_out_like(grad: Tensor, parameter: Tensor) -> Tensor:
    """Give a gradient the parameter's strides, which fused optimisers need."""
    if grad.stride() == parameter.stride():
        return grad
    return torch.empty_like(parameter, dtype=grad.dtype).copy_(grad)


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
        self._parameters = distinct_parameters(parameters)
        self._sums: dict[int, BufferedSums] = {}
        self._change = Change()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"_change": Change(), **state})  # older pickles lack it

    def _sums_of(self, number: int, like: AnyArray = None) -> BufferedSums:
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
        found = survey_together(views)
        with self._change:
            for number in list(views):
                view = views.pop(number)
                self._sums_of(number, view).add(view, found.get(number))
                self._parameters[number].grad = None

    def all_reduce(self, group: Group = None) -> None:
        """Give every rank of a process group the sums of all of them, still unrounded.

        Every rank must call it, even one that had no micro-batch.
        """
        if dist.get_rank(group) < 0:
            return
        ranks = dist.get_world_size(group)
        with self._change:
            own = {at: self._parts(at) for at in self._sums}
            layouts = {at: [x.layout_for(ranks) for x in parts] for at, parts in own.items()}
        said = gather((describe(self._parameters), layouts), group, self._parameters[0].device)
        if differs := disagreement([description for description, _ in said]):
            raise ValueError(differs)
        parts, everyones = [], list[Sequence[Layout]]()
        with self._change:
            for number in sorted({number for _, theirs in said for number in theirs}):
                parts += self._parts(number)
                everyones += zip(*(x[number] for _, x in said if number in x), strict=True)
            merging.merge_ranks(parts, everyones, group)

    def _parts(self, number: int) -> list[ExactTotals]:
        return self._sums_of(number).flushed().parts

    def finish(self, divide_by: int = 1) -> None:
        """Write each `.grad` as its sum over a positive integer, rounded once, and start afresh.

        A parameter that never had a gradient gets None, so that optimisers pass it over.
        """
        divisor = arguments.divisor(divide_by)
        sums = {number: self._sums_of(number) for number in self._sums}
        with self._change:
            grads = {number: self._gradient(number, sums[number], divisor) for number in sums}
        for number, parameter in enumerate(self._parameters):
            parameter.grad = grads.get(number)
        self._sums = {}

    def _gradient(self, number: int, sums: BufferedSums, divisor: int) -> Tensor:
        parameter = self._parameters[number]
        dtype = NUMPY_DTYPES[gradient_dtype(parameter)]
        grad = tensors.from_view(sums.result(dtype, divisor))
        return laid_out_like(grad, parameter)
