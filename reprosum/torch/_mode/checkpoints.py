"""Activation checkpointing, which repeats a forward pass and must draw its numbers again.

It does that by restoring the generator's state, so a saved state also names the samples() block
that it was saved in. That block may have ended by the time of the backward pass.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from reprosum._libraries.torch import compat
from reprosum.torch._mode.dispatch import current
from reprosum.torch._ops.keys import batches, shared_generator

_saved_in = WeakIdKeyDictionary()


def get_state(original: Callable[[], Tensor]) -> Tensor:
    with shared_generator.lock:
        shared_generator.hand_to(batches.innermost(batches.own))
        state = original()
    _saved_in[state] = batches.of_rows(batches.own)
    return state


def set_state(original: Callable[[Tensor], None], new_state: Tensor) -> None:
    innermost = batches.innermost(batches.own)
    with shared_generator.lock:
        shared_generator.hand_to(innermost)
        original(new_state)
    if compat.running_node() is not None:
        batches.repeated = innermost, _saved_in.get(new_state, innermost)


def _only_in_the_mode(function: Callable[..., Any]) -> Callable[..., Any]:
    """Any node may set off the repeat by reading what it saved, even with our keys turned off."""
    excluded = compat.excluded_keys()

    def repeat(*arguments: Any, **options: Any) -> Any:
        if current() is None:
            raise RuntimeError(
                "activation checkpointing would repeat a forward pass of reproducible() in plain "
                "torch, with other values and dropout masks; call backward() inside the block"
            )
        with compat.with_keys(compat.included_keys(), excluded):
            return function(*arguments, **options)

    return repeat


def keep_function(
    original: Callable[..., Any],
    keeper: object,
    function: Callable[..., Any],
    /,
    *rest: Any,
    **options: Any,
) -> Any:
    return original(keeper, _only_in_the_mode(function), *rest, **options)
