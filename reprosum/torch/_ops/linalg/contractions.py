"""Chains of products, whose order torch would pick by size, by layout or by what is installed."""

import functools
from typing import Any

import torch
from torch import Tensor

from reprosum.torch._ops.table import composite, has_floats, require


@composite("einsum", when=lambda equation, tensors, path=None: path is not None)
def einsum(equation: str, tensors: list[Tensor], path: list[int]) -> Any:
    """Drop opt_einsum's path, so that torch works from left to right."""
    return torch.ops.aten.einsum(equation, tensors)


def _is_chain(tensors: list[Tensor]) -> bool:
    return len(tensors) > 2 and has_floats(tensors)


@composite("linalg_multi_dot", when=_is_chain)
def multi_dot(tensors: list[Tensor]) -> Tensor:
    """Multiply from left to right. Only the ends may be vectors."""
    first, *middle, last = tensors
    require(first.ndim in (1, 2) and last.ndim in (1, 2))
    ends = first[None] if first.ndim == 1 else first, last[:, None] if last.ndim == 1 else last
    out = functools.reduce(torch.mm, [ends[0], *middle, ends[1]])
    return out.view((*first.shape[:-1], *last.shape[1:]))


@composite("chain_matmul", when=_is_chain)
def chain_matmul(matrices: list[Tensor]) -> Tensor:
    return functools.reduce(torch.mm, matrices)


def _arranged(a: Tensor, b: Tensor, of_a: list[int], of_b: list[int]) -> tuple[Tensor, Tensor]:
    """Move the contracted axes to the end of a and the start of b."""
    ahead = list(range(len(of_a)))
    return a.movedim(of_a, [axis - len(ahead) for axis in ahead]), b.movedim(of_b, ahead)


def _rounds_products(a: Tensor, b: Tensor, of_a: list[int], of_b: list[int]) -> bool:
    """Say whether torch would round each product before it adds them.

    For a single output, it uses dot only if both factors happen to be contiguous.
    """
    if not (has_floats(a, b) and 0 < len(of_a) == len(of_b) <= min(a.ndim, b.ndim)):
        return False
    a, b = _arranged(a, b, of_a, of_b)
    is_single = all(size == 1 for size in (*a.shape[: -len(of_a)], *b.shape[len(of_b) :]))
    return is_single and not (a.is_contiguous() and b.is_contiguous())


@composite("tensordot", when=_rounds_products)
def tensordot(a: Tensor, b: Tensor, of_a: list[int], of_b: list[int]) -> Any:
    a, b = _arranged(a, b, of_a, of_b)
    return torch.tensordot(a.contiguous(), b.contiguous(), len(of_a))
