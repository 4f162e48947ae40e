"""global_batch."""

import contextlib
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge
from torch.nn.modules.module import register_module_forward_pre_hook

from reprosum._api import arguments
from reprosum._libraries.torch import compat, registry
from reprosum.torch._batch import batch_norm, cells, graph, meetings
from reprosum.torch._batch.buffers import Buffers
from reprosum.torch._batch.pieces import Terms
from reprosum.torch._batch.plain import KEY, plain, plain_for, tensors_in
from reprosum.torch._batch.rounding import rounded
from reprosum.torch._batch.sharding import Sharding
from reprosum.torch._batch.state import State
from reprosum.torch._batch.tally import Tally
from reprosum.torch._gradients import describe, distinct_parameters, laid_out_like
from reprosum.torch._mode import dispatch
from reprosum.torch._ops import keys
from reprosum.torch._sharded.presence import is_sharded, whole

_COUNTED, _PLAIN = "batch.backward()", "a plain backward()"
_MIXED = (
    f"global_batch() divides by the count after {_COUNTED} but not after {_PLAIN}; use only one"
)


class _Summary(NamedTuple):
    """What a rank did."""

    parameters: str
    parts: int
    total: int
    ways: set[str]
    dtypes: set[torch.dtype]
    buffers: list[str]


def _named_parameters(given: Any) -> tuple[list[Tensor], list[str]]:
    if isinstance(given, torch.nn.Module):
        named: dict[str, Tensor] = dict(given.named_parameters())
        if not named:
            raise ValueError(f"the model, a {type(given).__name__}, has no parameters")
    elif isinstance(given, Iterable):
        named = {f"parameters[{at}]": x for at, x in enumerate(distinct_parameters(given))}
    else:
        raise TypeError(f"global_batch() takes a model or parameters, not {type(given).__name__}")
    for name, x in named.items():
        if x.requires_grad and type(x) not in registry.PLAIN_TYPES and not is_sharded(x):
            raise TypeError(
                f"{name} is a {type(x).__name__}, but must be an ordinary tensor or a DTensor"
            )
        if x.grad_fn is not None:
            raise ValueError(f"{name} is computed from other tensors, but must be a leaf")
    return list(named.values()), list(named)


class Recorder:
    """One open block, as the mode sees it."""

    def __init__(self, state: State, model: torch.nn.Module | None) -> None:
        self.state, self.note = state, state.provenance.note
        self.count, self.ways = 0, set[str]()
        self.failure: BaseException | None = None
        self.losses: dict[torch.dtype, Tally] = {}
        self._buffers = Buffers(state, model)
        self._is_counted = False

    def compose(self, name: str, compute: Callable[..., Any], given: Any, options: Any) -> Any:
        return meetings.compose(self.state, name, compute, given, options)

    def backward(self, losses: Tensor, count: int) -> None:
        with plain_for(losses):
            ones = torch.ones_like(losses)
        self._is_counted = True
        try:
            losses.backward(ones)
        finally:
            self._is_counted = False
        self.count += count

    def run_backward(self, engine: Any, roots: Any, *rest: Any, **options: Any) -> Any:
        """Stand in for autograd's engine. `rest` has the gradients, two flags and the inputs."""
        state, was_depositing = self.state, self.state.ledger.is_depositing
        for x in tensors_in(rest[3]):
            if (place := state.place_of(x)) is not None:
                raise NotImplementedError(
                    f"in global_batch(), the gradient of {state.ledger.names_in(place)} exists "
                    "only after the block, so autograd.grad() and inputs= cannot ask for it"
                )
        try:
            if rest[3]:
                state.ledger.is_depositing = False
                return engine(roots, *rest, **options)
            cut = tuple(map(self._cut, roots))
            nodes = [x.node if isinstance(x, GradientEdge) else x.grad_fn for x in cut]
            nodes = [node for node in nodes if node is not None]
            if compat.running_node() is not None:  # a reentrant checkpoint
                graph.require_no_leak(state, nodes)
                return engine(cut, *rest, **options)
            return self._run_part(lambda: engine(cut, *rest, **options), tensors_in(cut), nodes)
        finally:
            state.ledger.is_depositing = was_depositing

    def _cut(self, root: Any) -> Any:
        place = self.state.place_of(root) if isinstance(root, Tensor) else None
        if place is None:
            return root
        with torch.enable_grad():
            return meetings.entered(self.state, root, place, "the loss")

    def _run_part(self, run: Callable[[], Any], losses: list[Tensor], nodes: list[Any]) -> Any:
        state, way = self.state, _COUNTED if self._is_counted else _PLAIN
        if self.ways - {way}:
            raise RuntimeError(_MIXED)
        is_part = any(x.numel() for x in losses) or not losses
        if is_part and state.parts and state.has_batch_norm:
            raise RuntimeError(batch_norm.ONE_PART)
        batch = keys.batches.innermost(keys.batches.own)
        samples = (
            next((len(x) for x in losses if x.ndim), None) if batch is None else len(batch.ids)
        )
        graph.require_exact(state, nodes, samples)
        state.ledger.is_depositing = True
        try:
            out = run()
            state.ledger.end_part()
        except BaseException as error:
            self.failure = error
            raise
        state.provenance.meetings.clear()
        state.parts += is_part
        self.ways.add(way)
        losses = [*map(whole, losses)]
        with plain():
            for x in losses:
                tally = self._loss_tally(x.dtype)
                if x.numel():
                    Terms(cells.whole(()), x.to(tally.device)).add_exactly(tally.totals)
        return out

    def _loss_tally(self, dtype: torch.dtype) -> Tally:
        if dtype not in self.losses:
            self.losses[dtype] = Tally((), dtype, self.state.ledger.parameters[0].device)
        return self.losses[dtype]

    def _agree(self) -> list[_Summary]:
        state, ranks = self.state, self.state.ranks
        own = describe(state.ledger.parameters), state.parts, self.count, self.ways
        said = ranks.gather(
            "the counts", _Summary(*own, {*self.losses}, self._buffers.holding_samples())
        )
        for rank, each in enumerate(said):
            if each.parameters != said[0].parameters:
                theirs = f"rank 0 has {said[0].parameters}, but rank {rank} has {each.parameters}"
                ranks.fail(ValueError(f"in global_batch(), {theirs}"))
            if each.buffers and sum(x.parts for x in said) > 1:
                message = (
                    f"each part wrote its own samples' statistics to {each.buffers[0]}, so "
                    "global_batch() cannot make that buffer the same for any split"
                )
                ranks.fail(NotImplementedError(message))
        if len({way for each in said for way in each.ways}) > 1:
            ranks.fail(RuntimeError(_MIXED))
        return said

    def finish(self) -> tuple[dict[int, Tensor], Tensor]:
        """Return the gradients by their parameters' numbers, and the loss."""
        state, ranks = self.state, self.state.ranks
        if self.failure is not None:
            raise RuntimeError(
                "a backward pass failed inside global_batch(), and left only some of its terms"
            ) from self.failure
        with plain():
            ranks.wait_for_all(bool(state.parts), state.serve)
            state.is_finishing = True
            said = self._agree()
        parts = [each.parts for each in said]
        count = sum(x.total for x in said) if any(_COUNTED in x.ways for x in said) else 1
        if any(parts) and not count:
            ranks.fail(
                ValueError("the parts' counts add up to 0, so there is nothing to divide by")
            )
        grads = state.ledger.gradients(count or 1, ranks)
        with plain():
            self._buffers.hand_to_idle_ranks(parts)
            dtypes = {dtype for each in said for dtype in each.dtypes} or {
                torch.get_default_dtype()
            }
            total = Tally(
                (),
                max(dtypes, key=lambda x: (x.itemsize, str(x))),
                state.ledger.parameters[0].device,
            )
            for tally in self.losses.values():
                total.totals.merge(tally.totals)
            (loss,) = rounded([total], count or 1, ranks)
            # No rank may step unless all have come this far.
            if len(set(state.sharding.peers.gather("the end", (count, float(loss).hex())))) > 1:
                message = "the ranks of one tensor-parallel group were given different samples"
                state.sharding.peers.fail(ValueError(message))
            ranks.gather("the end", None)
            return grads, loss if any(parts) else loss.fill_(math.nan)


def _hand_over(parameters: list[Tensor], grads: dict[int, Tensor]) -> None:
    """A parameter's hooks run once, on the gradient of the whole batch."""
    for number in grads:
        with plain_for(parameters[number]):
            grads[number] = Sharding.gradient(parameters[number], grads[number])
        for hook in (parameters[number]._backward_hooks or {}).values():
            changed = hook(grads[number])
            grads[number] = grads[number] if changed is None else changed
    for number, parameter in enumerate(parameters):
        with plain_for(parameter):
            grad = grads.pop(number, None)
            parameter.grad = (
                grad if grad is None or grad.is_sparse else laid_out_like(grad, parameter)
            )
    with torch.no_grad():
        for parameter in parameters:
            hooks = parameter.grad is not None and parameter._post_accumulate_grad_hooks
            for hook in (hooks or {}).values():
                hook(parameter)


class global_batch:
    """Inside `reproducible()`, make the gradients the same however a batch is split.

    When the block ends, each `.grad` is replaced by the exact sum of its terms over all samples,
    parts and ranks, divided by the total count and rounded once. A parameter that no rank used gets
    None. After an exception every `.grad` is as it was, and the other ranks raise too.

    Args:
        model_or_parameters: A module, which may be wrapped for DDP, or its parameters.
        group: The ranks that share the batch, all of which must enter the block. None is the
            default process group, if there is one.

    >>> weight = torch.ones((), requires_grad=True)
    >>> with rt.reproducible(), rt.global_batch([weight]) as batch:
    ...     for part in [1e8, 3.0], [-1e8]:
    ...         batch.backward(weight * torch.tensor(part))
    >>> weight.grad, batch.loss
    (tensor(1.), tensor(1.))
    """

    def __init__(
        self, model_or_parameters: torch.nn.Module | Iterable[Tensor], group: Any = None
    ) -> None:
        is_model = isinstance(model_or_parameters, torch.nn.Module)
        self._model: Any = model_or_parameters if is_model else None
        self._parameters, self._names = _named_parameters(model_or_parameters)
        self._group = group
        self._recorder: Recorder | None = None
        self._loss: Tensor | None = None
        self._undo = contextlib.ExitStack()

    @property
    def loss(self) -> Tensor:
        """The exact sum of all losses over the total count, rounded once, or NaN for none."""
        if self._loss is None:
            raise RuntimeError("loss is known only after the global_batch() block has ended well")
        return self._loss

    def backward(self, losses: Tensor, count: Any = None) -> None:
        """Add one part's terms.

        Args:
            losses: Unreduced, of any shape. Each element gets a gradient of 1.
            count: What this part adds to the divisor, such as its number of real tokens. By
                default it is the number of losses.
        """
        mode = dispatch.current()
        if self._recorder is None or mode is None or mode.batch is not self._recorder:
            raise RuntimeError("backward() must be called inside its global_batch() block")
        if not (isinstance(losses, Tensor) and losses.is_floating_point()):
            kind = losses.dtype if isinstance(losses, Tensor) else type(losses).__name__
            raise TypeError(f"losses must be a tensor of real floats, but is {kind}")
        count = count.item() if isinstance(count, Tensor) else count
        count = int(count) if isinstance(count, float) and count.is_integer() else count
        count = losses.numel() if count is None else arguments.integer(count, "count")
        if count < 0:
            raise ValueError(f"count is {count}, but must not be negative")
        self._recorder.backward(losses, count)

    def __enter__(self) -> Self:
        mode = dispatch.current()
        if mode is None:
            raise RuntimeError("global_batch() needs the mode: enter reproducible() first")
        if mode.batch is not None:
            raise RuntimeError("a global_batch() block is open already, and they do not nest")
        meetings.register()
        state = State(self._parameters, self._names, self._group)
        if self._model is not None:
            state.provenance.adopt(self._model)

        def adopt(module: torch.nn.Module, _: Any) -> None:
            if dispatch.current() is mode:
                state.provenance.adopt(module)

        self._grads, self._loss = [x.grad for x in self._parameters], None
        self._recorder = mode.batch = Recorder(state, self._model)
        KEY.turn(True)
        torch.clear_autocast_cache()  # a cached cast belongs to the block that it was made in
        self._undo.callback(torch.clear_autocast_cache)
        self._undo.callback(KEY.turn, False)
        self._undo.callback(setattr, mode, "batch", None)
        self._undo.callback(state.close)
        self._undo.enter_context(register_module_forward_pre_hook(adopt))
        return self

    def _give_up(self, recorder: Recorder, error: BaseException) -> None:
        for parameter, grad in zip(self._parameters, self._grads, strict=True):
            parameter.grad = grad
        with plain():
            recorder.state.ranks.tell(error)
            recorder.state.sharding.peers.tell(error)

    def __exit__(self, _: Any, error: BaseException | None, __: Any) -> None:
        recorder, self._recorder = self._recorder, None
        assert recorder is not None
        with self._undo:
            self._undo.callback(delattr, self, "_grads")
            if error is not None:
                self._give_up(recorder, error)
                return
            try:
                grads, self._loss = recorder.finish()
            except BaseException as failure:
                self._give_up(recorder, failure)
                raise
        _hand_over(self._parameters, grads)
