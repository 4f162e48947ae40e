"""An LSTM's gates as one node of the graph, where the separate ops would make ten.

The bits are theirs, in derivatives of any order. To that end the node returns what they would save,
and its backward pass takes their steps in autograd's order.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from reprosum._core.elementwise import chains
from reprosum._engine.backends import backend_of
from reprosum._libraries.torch import compat
from reprosum._libraries.torch.tensors import view_of
from reprosum.torch._ops.stand_ins import is_unwatched

aten = torch.ops.aten

Binary = Callable[[Tensor, Tensor], Tensor]

_DTYPES = torch.float32, torch.float64


def _run(chain: chains.Chain, width: int, tensors: list[Tensor]) -> None:
    """Run a chain, to which a tensor of all four gates is four arrays. Results are contiguous."""
    views = [view_of(x if x.stride(1) == 1 else x.contiguous()) for x in tensors]
    arrays = [x[:, at : at + width] for x in views for at in range(0, x.shape[1], width)]
    backend_of(arrays[0]).run_chain(chain, arrays, width, chains.Numbers())


def _slopes(
    saved: Sequence[Tensor], to_hidden: Tensor, to_memory: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return the gradients of the gates and of the previous memory, by one kernel."""
    rows, width = to_hidden.shape
    to_memory = torch.full_like(to_hidden, -0.0) if to_memory is None else to_memory
    outs = to_hidden.new_empty(rows, 4 * width), to_hidden.new_empty(rows, width)
    _run(chains.lstm_slopes, width, [to_hidden, to_memory, *saved, *outs])
    return outs


def _slopes_by_ops(
    saved: Sequence[Tensor], grads: Sequence[Tensor | None]
) -> tuple[Tensor | None, Tensor | None]:
    """Do as _slopes with ops that can be differentiated again. None is no gradient."""
    previous, enter, forget, candidate, leave, squashed = saved
    to_hidden, to_memory, to_enter, to_forget, to_candidate, to_leave, to_squashed = grads

    def passed(step: Binary, grad: Any, other: Tensor, earlier: Any = None) -> Any:
        if grad is None:
            return earlier
        return step(grad, other) if earlier is None else earlier + step(grad, other)

    to_squashed = passed(torch.mul, to_hidden, leave, to_squashed)
    to_leave = passed(torch.mul, to_hidden, squashed, to_leave)
    to_memory = passed(aten.tanh_backward, to_squashed, squashed, to_memory)
    to_leave = passed(aten.sigmoid_backward, to_leave, leave)
    to_candidate = passed(torch.mul, to_memory, enter, to_candidate)
    to_enter = passed(torch.mul, to_memory, candidate, to_enter)
    to_candidate = passed(aten.tanh_backward, to_candidate, candidate)
    to_enter = passed(aten.sigmoid_backward, to_enter, enter)
    to_previous = passed(torch.mul, to_memory, forget)
    to_forget = passed(torch.mul, to_memory, previous, to_forget)
    to_forget = passed(aten.sigmoid_backward, to_forget, forget)
    gates = to_enter, to_forget, to_candidate, to_leave
    if all(x is None for x in gates):
        return None, to_previous
    return torch.cat([torch.zeros_like(enter) if x is None else x for x in gates], -1), to_previous


class _Cell(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gates: Tensor, previous: Tensor) -> tuple[Tensor, ...]:
        outs = [previous.new_empty(previous.shape) for _ in chains.lstm_cell.targets]
        _run(chains.lstm_cell, previous.shape[1], [gates, previous, *outs])
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(previous, *outs[2:])
        return tuple(outs)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        saved = ctx.saved_tensors
        is_first_order = not torch.is_grad_enabled() and all(x is None for x in grads[2:])
        if not (is_first_order and grads[0] is not None and is_unwatched(*grads[:2])):
            return _slopes_by_ops(saved, grads)
        with compat.without_python_dispatch():
            return _slopes(saved, *grads[:2])


def try_fused(given: Tensor, recalled: Tensor, previous: Tensor) -> list[Tensor] | None:
    """Return the hidden state and the memory, unless the separate ops must run."""
    if not (is_unwatched(given, recalled, previous) and previous.ndim == 2 and previous.numel()):
        return None
    is_alike = given.dtype == recalled.dtype == previous.dtype and previous.dtype in _DTYPES
    fits = given.shape == recalled.shape == (len(previous), 4 * previous.shape[1])
    if not (is_alike and fits and given.device == previous.device):
        return None
    with compat.without_python_dispatch():
        return list(_Cell.apply(given + recalled, previous)[:2])
