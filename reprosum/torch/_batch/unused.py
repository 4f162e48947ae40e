"""Notices a training loop in which a block's gradients would never reach the optimiser."""

import functools
import sys
import weakref
from collections.abc import Iterable
from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from reprosum.torch._host.bookkeeping import bookkeeping
from reprosum.torch._host.dtensors import local

_AUTOMATIC = "loops.optimization.automatic"  # a module of Lightning's


class _Delivery(NamedTuple):
    """A block's gradients, which no optimiser has stepped on."""

    grads: dict[int, weakref.ref[Tensor]]  # by their parameters' ids
    changes: int  # that the parameters had had
    replaced_others: bool  # of an earlier block, which were unused too

    def held_by(self, pairs: Iterable[tuple[Tensor, Any]]) -> list[Tensor]:
        known = [(y, self.grads[id(x)]()) for x, y in pairs if id(x) in self.grads]
        return [ours for theirs, ours in known if ours is not None and ours is theirs]


# By the id of each block's first parameter.
_deliveries: dict[int, _Delivery] = {}


def _changes(parameters: list[Tensor]) -> int:
    return sum(x._version + local(x)._version for x in parameters if not x.is_inference())


def are_held_by(parameters: list[Tensor], grads: list[Tensor | None]) -> bool:
    """Say whether these are an earlier block's gradients, neither used nor cleared."""
    last = _deliveries.get(id(parameters[0]))
    if last is None or last.changes != _changes(parameters):
        return False
    held = last.held_by(zip(parameters, grads, strict=True))
    with bookkeeping():
        return any(local(x).to_dense().any() for x in held)


def note(parameters: list[Tensor], replaced_others: bool) -> None:
    _watch_optimisers()
    for key in [
        key for key, x in _deliveries.items() if all(y() is None for y in x.grads.values())
    ]:
        del _deliveries[key]
    grads = {id(x): weakref.ref(x.grad) for x in parameters if x.grad is not None}
    _deliveries[id(parameters[0])] = _Delivery(grads, _changes(parameters), replaced_others)


def _use_up(is_checked: bool, optimiser: Optimizer, *_: Any) -> None:
    for key, delivery in list(_deliveries.items()):
        pairs = ((x, x.grad) for group in optimiser.param_groups for x in group["params"])
        if delivery.held_by(pairs) and _deliveries.pop(key).replaced_others and is_checked:
            raise RuntimeError(
                "several global_batch() blocks have run since the last step, but each replaces the "
                "gradients, so only the last would count. Put all of a step's parts in one block, "
                "or call zero_grad() to drop a block's gradients"
            )


@functools.cache
def _watch_optimisers() -> None:
    register_optimizer_step_pre_hook(functools.partial(_use_up, True))
    register_optimizer_step_post_hook(functools.partial(_use_up, False))  # a closure's


def refuse_automatic_optimisation() -> None:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        is_step = frame.f_code.co_name == "_training_step"
        if is_step and frame.f_globals.get("__name__", "").endswith(_AUTOMATIC):
            raise RuntimeError(
                "Lightning's automatic optimisation clears the gradients after training_step, so "
                "those of global_batch() would be lost. Set self.automatic_optimization = False, "
                "and step the optimiser after the block"
            )
        frame = frame.f_back
