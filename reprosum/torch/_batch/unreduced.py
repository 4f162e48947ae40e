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
_NEGATIONS, _DIVISIONS = ("neg", "__neg__"), ("div", "__truediv__", "true_divide")
_AT_LEAST_ONE: Any = ((1,), {}), ((), {"min": 1})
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
        # By a number's id: the number itself, and the terms that it adds up or what it clamps.
        self._sums: dict[int, tuple[Tensor, Tensor]] = {}
        self._clamped: dict[int, tuple[Tensor, Tensor]] = {}

    def _note(self, name: str, args: Arguments, options: Any, out: Any) -> None:
        if not (args and isinstance(out, Tensor) and isinstance(args[0], Tensor)) or out.ndim:
            return
        if name == "sum" and len(args) == 1 and not options:
            self._sums[id(out)] = out, args[0]
        elif name in _NEGATIONS and id(args[0]) in self._sums:
            self._sums[id(out)] = out, -self._sums[id(args[0])][1]
        elif name in ("clamp", "clamp_min") and (args[1:], options) in _AT_LEAST_ONE:
            self._clamped[id(out)] = out, args[0]

    def _count_of(self, total: Any, divisor: Any) -> int | None:
        """Return the count if this is a sum over one. A guard against zero is seen through."""
        if id(total) not in self._sums or not total.is_floating_point():
            return None
        is_guarded = id(divisor) in self._clamped
        count = self._clamped[id(divisor)][1] if is_guarded else divisor
        if getattr(count, "ndim", 0) or getattr(count, "requires_grad", False):
            return None
        if not float(count).is_integer() or count < 0:
            return None
        may_hide_a_guard = count == 1 and not is_guarded and not self._sums[id(total)][1].any()
        return None if may_hide_a_guard else int(count)

    def __torch_function__(
        self, func: Any, types: object, args: Arguments = (), kwargs: Any = None
    ) -> Any:
        options, name = kwargs or {}, getattr(func, "__name__", "")
        is_quotient = name in _DIVISIONS and len(args) == 2 and not options
        is_mean = options.get("reduction") == "mean" and options.get("weight") is None
        if is_mean and func in (*_BY_CLASS, *_BY_ELEMENT):
            terms = func(*args, **{**options, "reduction": "none"})
            has_labels = func in _BY_CLASS and not args[1].is_floating_point()
            count = int((args[1] != options["ignore_index"]).sum()) if has_labels else terms.numel()
            out = terms.sum() / max(count, 1)
        elif func in (torch.mean, Tensor.mean) and len(args) == 1 and not options:
            out, terms, count = func(*args), args[0], args[0].numel()
        elif is_quotient and (divisor := self._count_of(*args)) is not None:
            out, terms, count = func(*args), self._sums[id(args[0])][1], divisor
        else:
            given = [x for x in args if isinstance(x, Tensor)] if self._is_alone else []
            is_traced = any(x.grad_fn for x in given) and not any(x.ndim for x in given)
            with torch.enable_grad() if is_traced else contextlib.nullcontext():
                self._note(name, args, options, out := func(*args, **options))
            return out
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
        scaled = [x.terms * factor for x, factor in zip(means, factors, strict=True)]
        if len(scaled) > 1 and len({x.shape for x in scaled}) == 1:  # a sample's stay together
            scaled = [torch.stack(scaled, -1)]
        return torch.cat([x.flatten() for x in scaled]), means[0].divisor, factors
