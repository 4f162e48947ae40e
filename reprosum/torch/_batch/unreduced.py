"""Recovers the unreduced losses of a model that only returns their mean."""

import contextlib
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from reprosum._libraries.torch.compat import Arguments
from reprosum.torch._batch.origins import Node

_BY_CLASS = functional.cross_entropy, functional.nll_loss
_BY_ELEMENT = (
    *(functional.mse_loss, functional.l1_loss, functional.smooth_l1_loss, functional.huber_loss),
    *(functional.binary_cross_entropy, functional.binary_cross_entropy_with_logits),
)
_SUMS = {"AddBackward0", "AddBackward1", "SubBackward0", "CloneBackward0", "ToCopyBackward0"}
_SCALINGS = {"MulBackward0", "MulBackward1", "DivBackward0", "DivBackward1", "NegBackward0"}


class _Mean(NamedTuple):
    edge: GradientEdge
    terms: Tensor
    divisor: int
    value: Tensor


class Means(TorchFunctionMode):
    """Notes each mean that is taken inside it. Under no_grad, the means alone get a graph."""

    def __init__(self) -> None:
        super().__init__()
        self._by_node: dict[Node, _Mean] = {}
        self._is_alone = not torch.is_grad_enabled()

    def __torch_function__(
        self, func: Any, types: object, args: Arguments = (), kwargs: Any = None
    ) -> Any:
        options = kwargs or {}
        is_mean = options.get("reduction") == "mean" and options.get("weight") is None
        if is_mean and func in (*_BY_CLASS, *_BY_ELEMENT):
            terms = func(*args, **{**options, "reduction": "none"})
            has_labels = func in _BY_CLASS and not args[1].is_floating_point()
            count = int((args[1] != options["ignore_index"]).sum()) if has_labels else terms.numel()
            out = terms.sum() / max(count, 1)
        elif func in (torch.mean, Tensor.mean) and len(args) == 1 and not options:
            out, terms, count = func(*args), args[0], args[0].numel()
        else:
            given = [x for x in args if isinstance(x, Tensor)] if self._is_alone else []
            is_traced = any(x.grad_fn for x in given) and not any(x.ndim for x in given)
            with torch.enable_grad() if is_traced else contextlib.nullcontext():
                return func(*args, **options)
        if self._is_alone and out.is_floating_point():
            with torch.enable_grad():
                out = out.detach().requires_grad_().clone()
        if out.grad_fn is not None:
            edge = GradientEdge(out.grad_fn, 0)
            self._by_node[out.grad_fn] = _Mean(edge, terms, count, out.detach().clone())
        return out

    def _found_in(self, node: Node) -> list[_Mean] | None:
        """Return the means of which a node is a weighted sum, if it is one."""
        if node in self._by_node:
            return [self._by_node[node]]
        children = [child for child, _ in node.next_functions if child is not None]
        is_scaling = node.name() in _SCALINGS and len(children) == 1
        is_reciprocal = node.name().startswith("Div") and node.next_functions[0][0] is None
        if is_reciprocal or not (is_scaling or node.name() in _SUMS):
            return None
        found = [self._found_in(child) for child in children]
        return None if None in found else [x for each in found for x in each or ()]

    def unreduced(self, loss: Tensor) -> tuple[Tensor, int, list[float]] | None:
        """Return the terms and their count, and the factor that each mean had in the loss."""
        found = None if loss.grad_fn is None else self._found_in(loss.grad_fn)
        means = list({id(mean): mean for mean in found or ()}.values())
        if len({mean.divisor for mean in means}) != 1:
            return None
        slopes = torch.autograd.grad(loss, [mean.edge for mean in means], retain_graph=True)
        factors = [float(slope) for slope in slopes]
        if self._is_alone:  # any other term then passes for a constant, and would be lost
            shares = [float(x.value) * factor for x, factor in zip(means, factors, strict=True)]
            roundings = 4 * len(shares) * max(torch.finfo(x.value.dtype).eps for x in means)
            if abs(float(loss.detach()) - sum(shares)) > roundings * sum(map(abs, shares)):
                return None
        scaled = [(x.terms * factor).flatten() for x, factor in zip(means, factors, strict=True)]
        return torch.cat(scaled), means[0].divisor, factors
