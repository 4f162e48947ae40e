"""Registers ops under torch.ops.reprosum, and says when a call may go round the dispatcher."""

from collections.abc import Callable
from typing import Any

import torch

_library = torch.library.Library("reprosum", "DEF")
_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


def register(
    schema: str,
    compute: Callable[..., torch.Tensor],
    fake: Callable[..., torch.Tensor],
    save: Callable[..., None] | None = None,
    backward: Callable[..., Any] | None = None,
) -> Callable[..., torch.Tensor]:
    """Define an op whose result is new and contiguous, and return it."""
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, compute, "CPU")
    torch.library.register_fake(f"reprosum::{name}", fake, lib=_library)
    if backward is not None:
        torch.library.register_autograd(
            f"reprosum::{name}", backward, setup_context=save, lib=_library
        )
    return getattr(torch.ops.reprosum, name).default  # type: ignore[no-any-return]


def is_eager(*tensors: torch.Tensor | None) -> bool:
    """Say whether these are ordinary CPU tensors, and nothing but autograd could be watching."""
    if (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._is_tracing()
        or torch.autograd.forward_ad._current_level >= 0
    ):
        return False
    for tensor in tensors:
        if tensor is not None and not (type(tensor) in _PLAIN_TYPES and tensor.is_cpu):
            return False
    return True


def needs_grad(first: torch.Tensor | None, second: torch.Tensor) -> bool:
    wanted = second.requires_grad or (first is not None and first.requires_grad)
    return wanted and torch.is_grad_enabled()
