"""The nodes that stand where a weight is used on samples, and collect its gradient's terms."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from reprosum._libraries.torch.compat import Options
from reprosum.torch._batch.origins import Origin
from reprosum.torch._batch.slopes import SLOPES
from reprosum.torch._batch.state import State
from reprosum.torch._batch.terms import RULES, Summands
from reprosum.torch._exact.summands import Terms
from reprosum.torch._host.bookkeeping import BATCH_KEY, bookkeeping, tensors_in, without_autocast
from reprosum.torch._host.dtensors import is_sharded
from reprosum.torch._ops.table import Unsupported
from reprosum.torch._sharded.presence import whole


@dataclasses.dataclass(eq=False)
class WeightUse:
    """One op's use of weights on samples."""

    state: State
    op: str
    origins: dict[int, Origin]  # by the weight's position among the op's arguments
    is_first: bool  # no other weight lies behind its samples
    keeps_shape: bool  # the result could be a weight still, under a mask or with noise

    def __post_init__(self) -> None:
        self.state.note_samples()

    def names(self) -> str:
        return self.state.gradients.names_in(sum(self.origins.values(), ()))

    def is_wanted(self) -> bool:
        """Say whether this backward pass is one that would write the parameters' gradients."""
        if not self.state.is_open:
            raise RuntimeError(
                f"this graph was made inside global_batch(), so the gradient of {self.names()} "
                "can only be taken there; call backward() before the block ends"
            )
        return self.state.gradients.is_collecting


class AsSample(torch.autograd.Function):
    """Makes a weight a sample's tensor. Each element's gradient is then one term."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, values: Tensor, use: WeightUse) -> Tensor:
        ctx.use = use
        ctx.set_materialize_grads(False)
        return values.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        if ctx.use.is_wanted() and grad is not None:
            (origin,) = ctx.use.origins.values()
            terms = whole(grad)
            ctx.use.state.gradients.add_terms(
                origin, lambda at: [Terms(at, terms.detach().to_dense())]
            )
        return None, None, None


@dataclasses.dataclass(eq=False)
class Call:
    """An op's call, less its samples, which autograd saves so that checkpoints may drop them."""

    run: Callable[..., Any]
    arguments: list[Any]
    options: Options
    positions: list[int]  # of the samples
    others: list[Tensor]  # the results after the first
    is_instance_norm: bool  # though the op is a batch norm

    def filled(self, samples: Sequence[Tensor]) -> list[Any]:
        given = dict(zip(self.positions, samples, strict=True))
        return [given.get(at, x) for at, x in enumerate(self.arguments)]


def _is_input(x: Tensor) -> bool:
    """Say whether x came from outside the graph. A loader may refill it before it is read."""
    return x.grad_fn is None or getattr(x._base, "grad_fn", True) is None


class GradientReader(torch.autograd.Function):
    """Sits on the result of an op that ran on detached weights, and reads its gradient."""

    @staticmethod
    def forward(
        ctx: Any, out: Tensor, anchor: Tensor, use: WeightUse, call: Call, *samples: Any
    ) -> Any:
        ctx.use, ctx.call = use, call
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*samples)
        return out.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        use, call = ctx.use, ctx.call
        nothing = [None] * (3 + len(call.positions))
        if grad is None:
            return None, *nothing
        if use.is_wanted():
            _hand_over_terms(use, call, grad, call.filled(samples := ctx.saved_tensors))
        elif torch.is_grad_enabled():
            samples = ctx.saved_tensors
        if torch.is_grad_enabled() and ctx.needs_input_grad[0]:
            return None, None, None, None, *_with_graph(use, call, grad, samples)
        return grad, *nothing


def _add_where_sharded(use: WeightUse, at: int, grad: Tensor, arguments: list[Any]) -> bool:
    """Take a parallel linear layer's terms where they lie, if it is one."""
    gradients, (source, where), *others = use.state.gradients, *use.origins[at]
    if others or use.op != "reprosum.matmul" or not isinstance(source, int):
        return False
    if (local_part := gradients.sharding.local_parts.get(source)) is None:
        return False
    if (found := local_part.product_operands(at, where, grad, arguments[0])) is None:
        return False
    where, grad, x = found
    with bookkeeping():
        x = x if x is None or not _is_input(arguments[0]) else x.clone()
    rule = RULES["matmul"].summands
    gradients.add_own_terms(
        source, where, lambda at_cells: rule(at, at_cells, grad, None, x, where)
    )
    return True


def _hand_over_terms(use: WeightUse, call: Call, grad: Tensor, arguments: list[Any]) -> None:
    left = [at for at in use.origins if not _add_where_sharded(use, at, grad, arguments)]
    if not left:
        return
    # A rule reads the values of a weight only if another weight is its factor.
    is_alone = any(at in call.positions for at in range(2)) and "add" not in use.op
    given = [x if is_alone and at in use.origins else whole(x) for at, x in enumerate(arguments)]
    grad, others = whole(grad), [*map(whole, call.others)]
    with bookkeeping():
        grad = grad.detach()
        for at, x in enumerate(arguments):
            if isinstance(x, Tensor) and not is_sharded(given[at]):
                is_copied = at in call.positions and _is_input(x)
                given[at] = given[at].clone() if is_copied else given[at].detach()
    rule = RULES[use.op.partition(".")[2]].summands

    def summands(at: int, where: Tensor) -> Summands:
        return rule(at, where, grad, others, *given, **call.options)

    for at in left:
        try:
            use.state.gradients.add_terms(use.origins[at], functools.partial(summands, at))
        except Unsupported:
            raise use.state.refusal(use.state.gradients.names_in(use.origins[at]), use.op) from None


def _with_graph(
    use: WeightUse, call: Call, grad: Tensor, samples: Sequence[Tensor]
) -> list[Tensor | None]:
    """Return the samples' gradients with their graph, by rerunning the op on attached weights."""
    name = "aten.instance_norm" if call.is_instance_norm else use.op
    at, slope = SLOPES.get(name, (None, None))
    if slope is not None and at in use.origins and call.positions[:1] == [0]:
        with without_autocast():
            x, *others = samples  # those are running statistics
            to_x = slope(use.state, grad, *call.filled([x.view_as(x), *others]))
            return [to_x, *[None] * len(others)]
    with BATCH_KEY.skipped(), without_autocast():
        aliases = [x.view_as(x) if x.requires_grad else x for x in samples]
        arguments = call.filled(aliases)
        if use.op == "aten.native_batch_norm" and arguments[5]:
            arguments[3:5] = None, None  # the running statistics have had this batch
        out = tensors_in(call.run(*arguments, **call.options))[0]
    wanted = [x for x in aliases if x.requires_grad]
    with use.state.watched(), without_autocast():
        found = iter(torch.autograd.grad(out, wanted, grad, create_graph=True, allow_unused=True))
    return [next(found) if x.requires_grad else None for x in aliases]
