"""Nodes that cut the graph where a weight meets samples, and hand its terms to the ledger."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from reprosum.torch._batch.pieces import Terms
from reprosum.torch._batch.places import Place
from reprosum.torch._batch.plain import KEY, plain, tensors_in, without_autocast
from reprosum.torch._batch.state import State
from reprosum.torch._batch.terms import RULES
from reprosum.torch._ops.table import Unsupported
from reprosum.torch._sharded.presence import is_sharded, whole


@dataclasses.dataclass(eq=False)
class Cut:
    state: State
    op: str
    places: dict[int, Place]  # by the weight's position among the op's arguments
    is_first: bool  # no other weight lies behind its samples
    keeps_shape: bool  # the result could be a weight still, under a mask or with noise

    def __post_init__(self) -> None:
        self.state.note_samples()

    def names(self) -> str:
        return self.state.ledger.names_in(sum(self.places.values(), ()))

    def is_wanted(self) -> bool:
        """Say whether this backward pass is one that would write the parameters' gradients."""
        if not self.state.is_open:
            raise RuntimeError(
                f"this graph was made inside global_batch(), so the gradient of {self.names()} "
                "can only be taken there; call backward() before the block ends"
            )
        return self.state.ledger.is_depositing


class Entry(torch.autograd.Function):
    """Makes a weight a sample's tensor. Each element's gradient is then one term."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, values: Tensor, cut: Cut) -> Tensor:
        ctx.cut = cut
        ctx.set_materialize_grads(False)
        return values.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        if ctx.cut.is_wanted() and grad is not None:
            (place,) = ctx.cut.places.values()
            terms = whole(grad)
            ctx.cut.state.ledger.deposit(place, lambda at: [Terms(at, terms.detach().to_dense())])
        return None, None, None


@dataclasses.dataclass(eq=False)
class Call:
    """An op's call, less its samples, which autograd saves so that checkpoints may drop them."""

    run: Callable[..., Any]
    arguments: list[Any]
    options: dict[str, Any]
    positions: list[int]  # of the samples
    others: list[Tensor]  # the results after the first

    def filled(self, samples: Any) -> list[Any]:
        given = dict(zip(self.positions, samples, strict=True))
        return [given.get(at, x) for at, x in enumerate(self.arguments)]


def _is_input(x: Tensor) -> bool:
    """A tally may read its factors much later, when a loader has refilled its buffers."""
    return x.grad_fn is None or getattr(x._base, "grad_fn", True) is None


class Tap(torch.autograd.Function):
    """Sits on the result of an op that ran on detached weights, and reads its gradient."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, anchor: Tensor, cut: Cut, call: Call, *samples: Any) -> Any:
        ctx.cut, ctx.call = cut, call
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*samples)
        return out.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        cut, call = ctx.cut, ctx.call
        nothing = [None] * (3 + len(call.positions))
        if grad is None:
            return None, *nothing
        if cut.is_wanted():
            _deposit(cut, call, grad, call.filled(samples := ctx.saved_tensors))
        elif torch.is_grad_enabled():
            samples = ctx.saved_tensors
        if torch.is_grad_enabled() and ctx.needs_input_grad[0]:
            return None, None, None, None, *_with_graph(cut, call, grad, samples)
        return grad, *nothing


def _deposit_slab(cut: Cut, at: int, grad: Tensor, arguments: list[Any]) -> bool:
    """Take a parallel linear layer's terms where they lie, if it is one."""
    ledger, (source, where), *others = cut.state.ledger, *cut.places[at]
    slab = ledger.sharding.slabs.get(source) if isinstance(source, int) and not others else None
    if slab is None or cut.op != "reprosum.matmul" or not isinstance(source, int):
        return False
    if (found := slab.product_operands(at, where, grad, arguments[0])) is None:
        return False
    where, grad, x = found
    with plain():
        x = x if x is None or not _is_input(arguments[0]) else x.clone()
    rule = RULES["matmul"].pieces
    ledger.deposit_own(source, where, lambda at_cells: rule(at, at_cells, grad, None, x, where))
    return True


def _deposit(cut: Cut, call: Call, grad: Tensor, arguments: list[Any]) -> None:
    left = [at for at in cut.places if not _deposit_slab(cut, at, grad, arguments)]
    if not left:
        return
    # A rule reads the values of a weight only if another weight is its factor.
    is_alone = any(at in call.positions for at in range(2)) and "add" not in cut.op
    given = [x if is_alone and at in cut.places else whole(x) for at, x in enumerate(arguments)]
    grad, others = whole(grad), [*map(whole, call.others)]
    with plain():
        grad = grad.detach()
        for at, x in enumerate(arguments):
            if isinstance(x, Tensor) and not is_sharded(given[at]):
                is_copied = at in call.positions and _is_input(x)
                given[at] = given[at].clone() if is_copied else given[at].detach()
    rule = RULES[cut.op.partition(".")[2]].pieces

    def pieces(at: int, where: Tensor) -> Any:
        return rule(at, where, grad, others, *given, **call.options)

    for at in left:
        try:
            cut.state.ledger.deposit(cut.places[at], functools.partial(pieces, at))
        except Unsupported:
            raise cut.state.refusal(cut.state.ledger.names_in(cut.places[at]), cut.op) from None


def _with_graph(cut: Cut, call: Call, grad: Tensor, samples: Any) -> list[Tensor | None]:
    """The samples' gradients depend on the weights, so the op is run again with those attached."""
    with KEY.skipped(), without_autocast():
        aliases = [x.view_as(x) if x.requires_grad else x for x in samples]
        arguments = call.filled(aliases)
        if cut.op == "aten.native_batch_norm" and arguments[5]:
            arguments[3:5] = None, None  # the running statistics have had this batch
        out = tensors_in(call.run(*arguments, **call.options))[0]
    wanted = [x for x in aliases if x.requires_grad]
    with cut.state.watched(), without_autocast():
        found = iter(torch.autograd.grad(out, wanted, grad, create_graph=True, allow_unused=True))
    return [next(found) if x.requires_grad else None for x in aliases]
