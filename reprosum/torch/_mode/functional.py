"""torch.func inside global_batch, whose transforms would hide the weights' uses from it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from reprosum._libraries.torch import compat
from reprosum.torch._host.patches import Function
from reprosum.torch._mode.dispatch import open_batch


def grad_and_value(
    original: Function,
    function: Callable[..., Any],
    argnums: int | tuple[int, ...],
    has_aux: bool,
    arguments: tuple[Any, ...],
    options: dict[str, Any],
) -> Any:
    """Take torch.func.grad by ordinary autograd."""
    if open_batch() is None or compat.has_transforms():
        return original(function, argnums, has_aux, arguments, options)
    given, keeps_graph = list(arguments), torch.is_grad_enabled()
    places = [argnums] if isinstance(argnums, int) else argnums

    def apart(x: Tensor) -> Tensor:
        return x.view_as(x) if x.requires_grad else x.detach().requires_grad_()

    with torch.enable_grad():
        for at in places:
            given[at] = compat.tree_map_only(Tensor, apart, given[at])
        chosen = given[argnums] if isinstance(argnums, int) else tuple(given[at] for at in places)
        out = function(*given, **options)
        value, leaves = out[0] if has_aux else out, compat.tree_leaves(chosen)
        grads = iter(
            torch.autograd.grad(value, leaves, create_graph=keeps_graph, materialize_grads=True)
        )
    out = out if keeps_graph else compat.tree_map_only(Tensor, Tensor.detach, out)
    return compat.tree_map_only(Tensor, lambda _: next(grads), chosen), out
