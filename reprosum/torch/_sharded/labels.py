"""Says along which axes an op's shards can be computed apart, as an einsum's subscripts would.

Axes with one label are sharded alike. An axis labelled None must be whole on every rank.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from reprosum._libraries.torch.compat import Arguments, Op, Options
from reprosum.torch._host.dispatch_keys import is_tagged_pointwise

Labels = tuple[Hashable, ...]


class Axes(NamedTuple):
    operands: list[Labels]  # for the op's tensors in their order; any later ones are whole
    result: Labels  # of each of its results


ELEMENTWISE_DRAWS = {
    *("uniform", "normal", "log_normal", "exponential", "bernoulli", "random", "geometric"),
    *("cauchy", "poisson", "native_dropout", "rand_like", "randn_like", "randint_like"),
}
_ELEMENTWISE = {
    *("clone", "_to_copy", "copy", "fill", "zero", "where", "masked_fill", "rsub", "lerp"),
    *("empty_like", "zeros_like", "ones_like", "full_like", "native_dropout_backward"),
    *("gelu_backward", "leaky_relu_backward", "elu_backward", "softplus_backward"),
    *ELEMENTWISE_DRAWS,
}
_RULES: dict[str, Callable[..., Axes | None]] = {}


def name_of(op: Op) -> str:
    name: str = op.overloadpacket.__name__
    return name.removeprefix("_foreach_").removesuffix("_")


def is_elementwise(name: str) -> bool:
    return name in _ELEMENTWISE or (
        is_tagged_pointwise(name) and name not in ("equal", "max", "min")
    )


def _broadcast(shape: Sequence[int], full: Sequence[int]) -> Labels:
    """Label the axes of a shape that broadcasts to `full`. One that is repeated is whole."""
    first = len(full) - len(shape)
    return tuple(at if size == full[at] else None for at, size in enumerate(shape, first))


def axes_of(op: Op, tensors: list[Tensor], arguments: Arguments, options: Options) -> Axes:
    """Label an op's axes. With no rule, every rank computes the whole result."""
    name = name_of(op)
    if is_elementwise(name):
        full = torch.broadcast_shapes(*(x.shape for x in tensors))
        return Axes([_broadcast(x.shape, full) for x in tensors], tuple(range(len(full))))
    has_rule = name in _RULES and not op._schema.is_mutable
    return (_RULES[name](*arguments, **options) if has_rule else None) or Axes([], ())


def _rule(*names: str) -> Callable[[Any], Any]:
    def enter(function: Any) -> Any:
        _RULES.update(dict.fromkeys(names, function))
        return function

    return enter


@_rule("matmul", "mm", "bmm")
def _matmul(a: Tensor, b: Tensor, bias: Tensor | None = None, *_: Any) -> Axes | None:
    if min(a.ndim, b.ndim) < 2 or not isinstance(bias, Tensor | None):
        return None
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    full, rows, columns = (*batch, a.shape[-2], b.shape[-1]), len(batch), len(batch) + 1
    of_a, of_b = (_broadcast(x.shape[:-2], batch) for x in (a, b))
    operands = [(*of_a, rows, None), (*of_b, None, columns)]
    added = [] if bias is None else [_broadcast(bias.shape, full)]
    return Axes(operands + added, tuple(range(len(full))))


@_rule("addmm", "baddbmm")
def _addmm(base: Tensor, a: Tensor, b: Tensor, *_: Any, **__: Any) -> Axes:
    found = _matmul(a, b, base)
    return Axes([found.operands[2], *found.operands[:2]], found.result)


def reduced_axes(x: Tensor, dim: int | Sequence[int] | None) -> list[int]:
    listed = [dim] if isinstance(dim, int) else dim or range(x.ndim)
    return sorted({axis % x.ndim for axis in listed}) if x.ndim else []


def _without(x: Tensor, axes: Sequence[int], keeps_them: bool = True) -> Axes:
    labels = tuple(None if axis in axes else axis for axis in range(x.ndim))
    return Axes([labels], labels if keeps_them else tuple(x for x in labels if x is not None))


@_rule("sum", "nansum", "mean", "amax", "amin", "logsumexp")
def _reduction(
    x: Tensor, dim: int | Sequence[int] | None = None, keepdim: bool = False, **_: Any
) -> Axes:
    return _without(x, reduced_axes(x, dim), keepdim)


@_rule("reduce")
def _our_reduction(x: Tensor, divisor: Tensor | None, axes: list[int], *_: Any) -> Axes | None:
    return _without(x, axes, False) if divisor is None else None


@_rule("_softmax", "_log_softmax", "_safe_softmax", "cumsum")
def _along(x: Tensor, dim: int, *_: Any, **__: Any) -> Axes:
    return _without(x, reduced_axes(x, dim))


@_rule("_softmax_backward_data", "_log_softmax_backward_data")
def _both_along(grad: Tensor, out: Tensor, dim: int, *_: Any) -> Axes:
    labels = _along(grad, dim).result
    return Axes([labels, labels], labels)


@_rule("native_layer_norm")
def _layer_norm(x: Tensor, shape: list[int], *_: Any) -> Axes:
    return _without(x, range(x.ndim - len(shape), x.ndim))


@_rule("embedding")
def _embedding(table: Tensor, indices: Tensor, *_: Any) -> Axes:
    return Axes([(None, "width"), tuple(range(indices.ndim))], (*range(indices.ndim), "width"))


@_rule("embedding_dense_backward")
def _embedding_backward(grad: Tensor, *_: Any) -> Axes:
    return Axes([(*[None] * (grad.ndim - 1), "width")], (None, "width"))
