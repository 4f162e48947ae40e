"""Losses over the whole batch, in the memory of one part.

Every rank gathers the encoded rows, and computes the losses and their gradients by ordinary
autograd, which sees the same tensors for any split. Each part is then encoded again, with a graph,
and gets its own rows' gradients.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor

from reprosum._libraries.torch.memory import PLAIN_TYPES
from reprosum.torch._batch import batch_norm
from reprosum.torch._batch.origins import leaves_behind
from reprosum.torch._batch.recorder import Recorder
from reprosum.torch._batch.state import State
from reprosum.torch._batch.transforms import without_hooks
from reprosum.torch._exact import cells
from reprosum.torch._exact.summands import Terms
from reprosum.torch._host.bookkeeping import bookkeeping, bookkeeping_on
from reprosum.torch._host.dispatch_keys import untraced
from reprosum.torch._sharded.presence import whole

Encoded = list[Tensor]


@runtime_checkable
class Step(Protocol):
    """One of a Loader's."""

    ids: list[int]

    def __iter__(self) -> Iterator[Any]: ...
    def _positions(self) -> list[range]: ...
    def _as_a_whole(self) -> contextlib.AbstractContextManager[None]: ...


def _encoded(encode: Callable[[Any], Any], part: Any, samples: int) -> Encoded:
    torch.clear_autocast_cache()  # a cast that was made with no gradient would be used again
    out = encode(part)
    outs = list(out) if isinstance(out, tuple | list) else [out]
    for x in outs or [out]:
        if type(x) not in PLAIN_TYPES or x.layout is not torch.strided:
            raise TypeError(f"encode gave a {type(x).__name__}, but must give dense tensors")
        if x.shape[:1] != (samples,):
            raise ValueError(
                f"encode gave a tensor of shape {tuple(x.shape)} for {samples} samples, but must "
                "give one row for each"
            )
    return outs


def _on_the_host(outs: Encoded) -> Encoded:
    """Copy them, since a slice would keep all of an activation alive."""
    with bookkeeping():
        return [
            x.detach().to("cpu", copy=True, memory_format=torch.contiguous_format) for x in outs
        ]


def _gathered(state: State, step: Step, own: list[Encoded]) -> Encoded:
    """Return each of encode's results for the whole batch, in the order of its ids."""
    ranks, positions = state.ranks, step._positions()
    with bookkeeping():
        ranks.wait_for_all(bool(own), state.serve)
        said = ranks.gather("the encoded rows", (step.ids, [*zip(positions, own, strict=True)]))
        parts = sorted((part for _, theirs in said for part in theirs), key=lambda x: x[0].start)
        covered = [at for where, _ in parts for at in where]
        if any(ids != step.ids for ids, _ in said) or covered != list(range(len(step.ids))):
            message = "the ranks' parts do not make up one step; give Loader global_batch's group"
            ranks.fail(ValueError(message))
        forms = {tuple((tuple(x.shape[1:]), x.dtype) for x in outs): None for _, outs in parts}
        if len(forms) > 1:
            message = (
                "encode gave rows of {} for one part and of {} for another; pool each sample, or "
                "pad to a fixed length"
            )
            ranks.fail(ValueError(message.format(*forms)))
        device = state.gradients.parameters[0].device
        return [torch.cat(x).to(device) for x in zip(*(outs for _, outs in parts), strict=True)]


def _add_gradient(state: State, leaf: Tensor, grad: Tensor) -> None:
    """Make a parameter's gradient from the losses one term of its sum."""
    number, terms = state.origins.numbers[id(leaf)], whole(grad)
    if state.ranks.rank == 0:
        with bookkeeping():
            where, terms = cells.whole(terms.shape), terms.to_dense()
        state.gradients.add_terms(((number, where),), lambda at: [Terms(at, terms)])


def _differentiated(state: State, losses: Tensor, rows: Encoded) -> list[Tensor | None]:
    """Return the rows' gradients, and hand over those of the parameters that the losses use."""
    leaves = [] if losses.grad_fn is None else leaves_behind(losses.grad_fn)
    ours = [x for x in leaves if id(x) in state.origins.numbers]
    with bookkeeping_on(losses):
        ones = torch.ones_like(losses)
    held = [x.grad for x in ours]
    try:
        for x in ours:
            x.grad = None
        with without_hooks(ours):
            if losses.requires_grad:
                losses.backward(ones)
        grads = [x.grad for x in ours]
    finally:
        for x, grad in zip(ours, held, strict=True):
            x.grad = grad
    for x, grad in zip(ours, grads, strict=True):
        if grad is not None:
            _add_gradient(state, x, grad)
    return [x.grad for x in rows]


def _require_repeated(outs: Encoded, first: Encoded) -> None:
    with bookkeeping(), untraced():
        pairs = zip(_on_the_host(outs), first, strict=False)
        is_same = all(
            a.shape == b.shape and ((a == b) | (a != a) & (b != b)).all() for a, b in pairs
        )
    if len(outs) != len(first) or not is_same:
        raise RuntimeError(
            "encode gave other rows when it was run again for the gradient, so it must not change "
            "its part or the model, or draw from a generator of its own"
        )


def backward(
    recorder: Recorder,
    step: Step,
    encode: Callable[[Any], Any],
    losses_of: Callable[..., tuple[Tensor, int]],
) -> None:
    """losses_of(*rows) gives the losses and their count."""
    state, positions = recorder.state, step._positions()
    is_kept = len(positions) == 1 and not state.sharding.fsdp  # then one pass is enough
    with torch.set_grad_enabled(is_kept):
        own = []
        for at, part in enumerate(step):
            own.append(_on_the_host(outs := _encoded(encode, part, len(positions[at]))))
            if state.has_batch_norm and not is_kept:
                raise RuntimeError(batch_norm.ONE_PART)
    rows = _gathered(state, step, own)
    with (
        state.unwatched(),
        state.sharding.roots_gathered(),
        step._as_a_whole(),
        torch.enable_grad(),
    ):
        torch.clear_autocast_cache()
        for x in rows:
            x.requires_grad_(x.is_floating_point() or x.is_complex())
        losses, count = losses_of(*rows)
        grads = _differentiated(state, losses, rows)
    recorder.add_joint_losses(losses, count)
    for at, part in enumerate(step):
        if not is_kept:
            _require_repeated(outs := _encoded(encode, part, len(positions[at])), own[at])
        mine = slice(positions[at].start, positions[at].stop)
        pairs = [
            (x, y) for x, y in zip(outs, grads, strict=True) if x.requires_grad and y is not None
        ]
        with bookkeeping():
            given = [y[mine].to(x.device) for x, y in pairs]
        recorder.backward_rows([x for x, _ in pairs], given)
