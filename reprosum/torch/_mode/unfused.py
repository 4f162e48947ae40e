"""Gives optimisers with fused=True the steps, and so the bits, of their unfused default."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from reprosum.torch._ops.captures import is_captured


def step(
    original: Callable[..., None],
    *lists: list[Tensor],
    grad_scale: Tensor | None,
    found_inf: Tensor | None,
    **options: Any,
) -> None:
    """Take an unfused step, but unscale and skip as GradScaler expects a fused optimiser to."""
    is_undone = found_inf is not None and is_captured(found_inf)  # since it cannot be asked
    if found_inf is not None and not is_undone and found_inf.item():
        return
    before = [(x, x.clone()) for each in lists if is_undone for x in each]
    if grad_scale is not None:
        inverse = grad_scale.double().reciprocal().float()
        for grad in lists[1]:
            given = (x.to(grad.device) for x in (torch.zeros_like(inverse), inverse))
            torch.ops.aten._amp_foreach_non_finite_check_and_unscale_([grad], *given)
    if "capturable" in options:
        options["capturable"] &= all(x.is_cuda for x in lists[0])
    name = original.__name__.replace("_fused", "_single_tensor")
    getattr(sys.modules[original.__module__], name)(
        *lists, grad_scale=None, found_inf=None, **options
    )
    for x, old in before:
        x.copy_(old.where(found_inf.to(x.device) != 0, x))  # type: ignore[union-attr]
