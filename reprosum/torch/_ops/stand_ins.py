"""Lets a node of the graph that works in blocks keep the higher derivatives of the separate ops.

Those ops would save a large tensor, at which the gradients of several orders meet and are added.
The node returns a stand-in for it, which has no memory, and fills that in only when it must.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from reprosum._libraries.torch import compat, registry


def stand_in(shape: Sequence[int], like: Tensor) -> Tensor:
    """Return a tensor of this shape whose elements all share one place in memory."""
    return like.new_empty_strided(shape, [0] * len(shape))


class _Filled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, empty: Tensor, values: Tensor) -> Tensor:
        return values

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


class Filler:
    """Gives a stand-in its values. All graphs that are alive share them, as they would have."""

    def __init__(self) -> None:
        # A strong reference would make a cycle through the graph, which nothing collects.
        self._filled = weakref.WeakValueDictionary[bool, Tensor]()

    def __call__(self, empty: Tensor, values: Tensor) -> Tensor:
        filled: Tensor = _Filled.apply(empty, values)
        return self._filled.setdefault(filled.requires_grad, filled)


def plus(earlier: Tensor | None, grad: Tensor) -> Tensor:
    return grad if earlier is None else earlier + grad


def is_unwatched(*tensors: Tensor | None) -> bool:
    """Say whether these are plain, and nothing but our mode and backward() would see their ops."""
    if not registry.is_only_our_mode_on():
        return False
    given = [x for x in tensors if x is not None]
    if not all(x.layout is torch.strided for x in given):
        return False
    with compat.without_python_dispatch():
        return registry.is_eager(*given) and not any(x.is_nested for x in given)


def result_of(node: Any, *arguments: Any) -> Any:
    """Apply a node whose other results are stand-ins. The operands are unwatched."""
    compat.mode_at(0).watch(out := node.apply(*arguments)[0])
    return out
