"""Gives optimisers with fused=True the steps, and so the bits, of their unfused default."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def step(
    original: Callable[..., None],
    *lists: list[Tensor],
    grad_scale: Tensor | None,
    found_inf: Tensor | None,
    **options: Any,
) -> None:
    """Take an unfused step, but unscale and skip as GradScaler expects a fused optimiser to."""
    if found_inf is not None and found_inf.item():
        return
    if grad_scale is not None:
        inverse = grad_scale.double().reciprocal().float()
        for grad in lists[1]:
            given = (x.to(grad.device) for x in (torch.zeros_like(inverse), inverse))
            torch.ops.aten._amp_foreach_non_finite_check_and_unscale_([grad], *given)
    if "capturable" in options:
        options["capturable"] = False
    name = original.__name__.replace("_fused", "_single_tensor")
    getattr(sys.modules[original.__module__], name)(
        *lists, grad_scale=None, found_inf=None, **options
    )
