"""An LSTM's gates as one node of the graph, where the separate ops would make ten.

The bits are theirs, in derivatives of any order. To that end the node returns what they would save,
and its backward pass takes their steps in autograd's order.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from reprosum._core.elementwise import activations, functions
from reprosum._libraries.torch import compat, registry
from reprosum.torch._ops.common import apply, can_fuse

Binary = Callable[[Tensor, Tensor], Tensor]


class _Steps(NamedTuple):
    sigmoid_slope: Binary
    tanh_slope: Binary


_OPS = _Steps(torch.ops.aten.sigmoid_backward, torch.ops.aten.tanh_backward)
_KERNELS = _Steps(
    functools.partial(apply, activations.sigmoid_slope),
    functools.partial(apply, activations.tanh_slope),
)


def _forward(gates: Tensor, previous: Tensor) -> tuple[Tensor, ...]:
    enter, forget, candidate, leave = gates.chunk(4, -1)
    enter, forget, leave = (apply(activations.sigmoid, x, 1) for x in (enter, forget, leave))
    candidate = apply(functions.tanh, candidate)
    memory = forget * previous + enter * candidate
    squashed = apply(functions.tanh, memory)
    return leave * squashed, memory, enter, forget, candidate, leave, squashed


def _backward(steps: _Steps, saved: Any, grads: Any) -> tuple[Tensor | None, ...]:
    """Return the gradients of the four gates and of the previous memory. None is no gradient."""
    previous, enter, forget, candidate, leave, squashed = saved
    to_hidden, to_memory, to_enter, to_forget, to_candidate, to_leave, to_squashed = grads

    def passed(step: Binary, grad: Any, other: Tensor, earlier: Any = None) -> Any:
        if grad is None:
            return earlier
        return step(grad, other) if earlier is None else earlier + step(grad, other)

    to_squashed = passed(torch.mul, to_hidden, leave, to_squashed)
    to_leave = passed(torch.mul, to_hidden, squashed, to_leave)
    to_memory = passed(steps.tanh_slope, to_squashed, squashed, to_memory)
    to_leave = passed(steps.sigmoid_slope, to_leave, leave)
    to_candidate = passed(torch.mul, to_memory, enter, to_candidate)
    to_enter = passed(torch.mul, to_memory, candidate, to_enter)
    to_candidate = passed(steps.tanh_slope, to_candidate, candidate)
    to_enter = passed(steps.sigmoid_slope, to_enter, enter)
    to_previous = passed(torch.mul, to_memory, forget)
    to_forget = passed(torch.mul, to_memory, previous, to_forget)
    to_forget = passed(steps.sigmoid_slope, to_forget, forget)
    return to_enter, to_forget, to_candidate, to_leave, to_previous


def _joined(found: tuple[Any, ...], like: Tensor) -> tuple[Tensor | None, Tensor | None]:
    *gates, to_previous = found
    if all(x is None for x in gates):
        return None, to_previous
    return torch.cat([torch.zeros_like(like) if x is None else x for x in gates], -1), to_previous


class _Cell(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gates: Tensor, previous: Tensor) -> Any:
        out = _forward(gates, previous)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(previous, *out[2:])
        return out

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        is_first_order = not torch.is_grad_enabled() and all(x is None for x in grads[2:])
        if is_first_order and registry.is_only_our_mode_on():
            with compat.without_python_dispatch():
                if can_fuse(*grads[:2]):
                    saved = ctx.saved_tensors
                    return _joined(_backward(_KERNELS, saved, grads), saved[1])
        saved = ctx.saved_tensors
        return _joined(_backward(_OPS, saved, grads), saved[1])


def try_fused(given: Tensor, recalled: Tensor, previous: Tensor) -> list[Tensor] | None:
    """Return the hidden state and the memory, unless the separate ops must run."""
    tensors = given, recalled, previous
    if not (registry.is_only_our_mode_on() and all(type(x) is Tensor for x in tensors)):
        return None
    is_alike = given.dtype == recalled.dtype == previous.dtype and previous.itemsize >= 4
    fits = given.shape == recalled.shape == (len(previous), 4 * previous.shape[-1])
    with compat.without_python_dispatch():
        if not (is_alike and fits and previous.ndim == 2 and can_fuse(*tensors)):
            return None
        return list(_Cell.apply(given + recalled, previous)[:2])
