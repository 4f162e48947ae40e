"""fan_out."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from reprosum._api import arguments
from reprosum._jobs.kinds import Reduce
from reprosum._libraries.torch import reductions, tensors


class _FanOut(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, *devices: torch.device) -> tuple[Tensor, ...]:
        return tuple([x.to(device, copy=True) for device in devices])

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.home, ctx.copies = inputs[0].device, len(inputs) - 1

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        terms = torch.stack([grad.to_dense().to(ctx.home) for grad in grads])
        total = reductions.reduce(terms, None, (0,), terms.dtype, Reduce.SUM, 0)
        return total, *[None] * ctx.copies


def fan_out(x: Tensor, n_or_devices: int | Sequence[Any]) -> tuple[Tensor, ...]:
    """Return copies of `x` whose gradients reach it as one exact sum, whichever is ready first.

    Args:
        x: A tensor that several branches use. Autograd would add their gradients pairwise.
        n_or_devices: How many copies to make beside `x`, or a device for each.

    >>> x = torch.ones((), requires_grad=True)
    >>> a, b, c = rt.fan_out(x, 3)
    >>> (1e8 * a + b - 1e8 * c).backward()
    >>> x.grad
    tensor(1.)
    """
    if not isinstance(x, Tensor):
        raise TypeError(f"x has type {type(x).__name__}, but must be a tensor")
    if isinstance(n_or_devices, Sequence) and not isinstance(n_or_devices, str):
        devices = [torch.device(device) for device in n_or_devices]
    else:
        devices = [x.device] * arguments.integer(n_or_devices, "n_or_devices")
    if not devices:
        raise ValueError(f"n_or_devices is {n_or_devices}, but must ask for at least one copy")
    return _FanOut.apply(tensors.operand(x, "x"), *devices)  # type: ignore
