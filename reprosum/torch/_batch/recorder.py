"""Runs the backward passes of one global_batch(), and rounds their sums at its end."""

import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.hooks import RemovableHandle

from reprosum._libraries.torch import compat
from reprosum._libraries.torch.compat import Arguments, Options
from reprosum.torch._batch import batch_norm, graph, independence, interception
from reprosum.torch._batch.buffers import Buffers
from reprosum.torch._batch.gradients import Gradients
from reprosum.torch._batch.origins import Node
from reprosum.torch._batch.state import Owner, State
from reprosum.torch._collectives import disagreement
from reprosum.torch._exact import cells
from reprosum.torch._exact.pending import PendingSum
from reprosum.torch._exact.rounding import rounded
from reprosum.torch._exact.summands import Terms
from reprosum.torch._gradients import describe
from reprosum.torch._host.bookkeeping import BATCH_KEY, bookkeeping, bookkeeping_on, tensors_in
from reprosum.torch._host.patches import Function
from reprosum.torch._mode import dispatch
from reprosum.torch._ops import keys
from reprosum.torch._sharded.presence import whole

_COUNTED, _PLAIN = "batch.backward()", "a plain backward()"
_MIXED = (
    f"global_batch() divides by the count after {_COUNTED} but not after {_PLAIN}; use only one"
)


class _RankSummary(NamedTuple):
    """What a rank did."""

    parameters: str
    parts: int
    totals: list[int]
    ways: set[str]
    dtypes: set[torch.dtype]
    buffers: list[str]
    draw_by_position: str | None
    sizes_followed: set[frozenset[tuple[int, ...]]]


@dataclasses.dataclass
class _Mean:
    """The losses that share a divisor, and their gradients."""

    gradients: Gradients
    count: int = 0
    losses: dict[torch.dtype, PendingSum] = dataclasses.field(default_factory=dict)


def _added(a: Tensor, b: Tensor) -> Tensor:
    return a + b if a.layout is b.layout is torch.strided else a.to_dense() + b.to_dense()


class Recorder(Owner):
    """One open block, as the mode sees it."""

    def __init__(
        self, state: State, model: torch.nn.Module | None, mode: dispatch.Dispatcher
    ) -> None:
        self.state, self.note = state, state.provenance.note
        self.means, self.ways = [_Mean(state.gradients)], set[str]()
        self._mean, self._is_continued, self._goes_on = self.means[0], False, False
        self.failure: BaseException | None = None
        self._buffers = Buffers(state, model)
        self._is_counted, self._mode = False, mode
        self._are_rows = False
        self._hook: RemovableHandle | None = None
        self._sizes_followed: set[frozenset[tuple[int, ...]]] = set()  # by each part's masks

    @property
    def spans_ranks(self) -> bool:
        return self.state.ranks.size > 1

    def _adopt(self, module: torch.nn.Module, _: object) -> None:
        if dispatch.open_batch() is self:
            self.state.provenance.adopt(module)

    def open(self) -> None:
        self._mode.batch = self
        BATCH_KEY.turn(True)
        torch.clear_autocast_cache()  # a cached cast belongs to the block that it was made in
        self._hook = register_module_forward_pre_hook(self._adopt)

    def close(self) -> None:
        """Undo open(). It may follow any part of that, or another close()."""
        if self._hook is not None:
            self._hook.remove()
        self.state.close()
        self._mean = _Mean(self.state.gradients)
        self.means = [self._mean]
        BATCH_KEY.turn(False)
        torch.clear_autocast_cache()
        self._mode.batch = None

    def compose(
        self, name: str, compute: Callable[..., Any], given: Arguments, options: Options
    ) -> Any:
        if not self.state.is_watching:
            return compute(*given, **options)
        return interception.compose(self.state, name, compute, given, options)

    def _turn_to(self, number: int) -> None:
        """Have the terms that follow go to this mean."""
        first = self.means[0].gradients
        while len(self.means) <= number:
            self.means.append(_Mean(Gradients(first.parameters, first.names, first.sharding)))
            self.means[-1].gradients.sparse = first.sparse
        self._mean = self.means[number]
        self.state.gradients = self._mean.gradients

    def backward(self, means: list[tuple[Tensor, int]]) -> None:
        """Run one part's backward pass for each of its kinds of losses, which have these counts."""
        if len(means) > 1 and self.state.sharding.fsdp:
            raise NotImplementedError("under FSDP, global_batch() takes only one tensor of losses")
        try:
            self._is_counted = True
            for number, (losses, count) in enumerate(means):
                self._turn_to(number)
                self._is_continued, self._goes_on = number > 0, number < len(means) - 1
                with bookkeeping_on(losses):
                    ones = torch.ones_like(losses)
                losses.backward(ones, retain_graph=self._goes_on)
                self._mean.count += count
        except BaseException as error:
            self.failure = error if self._is_continued else self.failure
            raise
        finally:
            self._is_counted = self._is_continued = self._goes_on = False
            self._turn_to(0)

    def backward_rows(self, rows: list[Tensor], grads: list[Tensor]) -> None:
        """Run one part's backward pass from its encoded rows, which are no losses."""
        self._is_counted = self._are_rows = True
        try:
            if rows:
                torch.autograd.backward(rows, grads)
            else:
                self._run_part(lambda: None, [], [])
        finally:
            self._is_counted = self._are_rows = False

    def add_joint_losses(self, losses: Tensor, count: int) -> None:
        """Count the losses of the whole batch, which every rank has, once."""
        losses = whole(losses)
        if self.state.ranks.rank == 0:
            self._add_losses([losses])
            self._mean.count += count

    def run_backward(self, engine: Function, roots: Any, *rest: Any, **options: Any) -> Any:
        """Stand in for autograd's engine. `rest` has the gradients, two flags and the inputs."""
        state, was_collecting = self.state, self.state.gradients.is_collecting
        if not state.is_watching:
            return engine(roots, *rest, **options)
        for x in tensors_in(rest[3]):
            if not compat.is_transforms_own(x) and (origin := state.origin_of(x)) is not None:
                raise NotImplementedError(
                    f"in global_batch(), the gradient of {state.gradients.names_in(origin)} exists "
                    "only after the block, so autograd.grad() and inputs= cannot ask for it"
                )
        try:
            if rest[3]:
                state.gradients.is_collecting = False
                return engine(roots, *rest, **options)
            entered = tuple(map(self._entered_root, roots))
            nodes = [x.node if isinstance(x, GradientEdge) else x.grad_fn for x in entered]
            nodes = [node for node in nodes if node is not None]
            if compat.running_node() is not None:  # a reentrant checkpoint
                graph.require_no_leak(state, nodes)
                return engine(entered, *rest, **options)
            return self._run_part(
                lambda: engine(entered, *rest, **options), tensors_in(entered), nodes
            )
        finally:
            state.gradients.is_collecting = was_collecting

    def _entered_root(self, root: Any) -> Any:
        origin = self.state.origin_of(root) if isinstance(root, Tensor) else None
        if origin is None:
            return root
        with torch.enable_grad():
            return interception.entered(self.state, root, origin, "the loss")

    def _run_part(self, run: Callable[[], Any], losses: list[Tensor], nodes: list[Node]) -> Any:
        state, way = self.state, _COUNTED if self._is_counted else _PLAIN
        if self.ways - {way}:
            raise RuntimeError(_MIXED)
        is_part = not self._is_continued and (any(x.numel() for x in losses) or not losses)
        if is_part and state.parts and state.has_batch_norm:
            raise RuntimeError(batch_norm.ONE_PART)
        batch = keys.batches.innermost(keys.batches.own)
        samples = (
            next((len(x) for x in losses if x.ndim), None) if batch is None else len(batch.ids)
        )
        every_node = graph.require_no_leak(state, nodes)
        graph.require_exact(state, every_node, samples)
        for roots in [losses] if self._are_rows else ([x] for x in losses):
            independence.check(state, roots, self._are_rows, every_node)
        state.gradients.is_collecting = True
        try:
            out = run()
            state.gradients.end_part()
        except BaseException as error:
            self.failure = error
            raise
        if not self._goes_on:
            state.provenance.mixing_ops.clear()
            followed = (each.sizes_followed for each in state.samples.values())
            self._sizes_followed.add(frozenset().union(*followed) - {()})
            state.samples.clear()
        state.parts += is_part
        self.ways.add(way)
        self._add_losses([] if self._are_rows else [*map(whole, losses)])
        return out

    def _add_losses(self, losses: list[Tensor]) -> None:
        with bookkeeping():
            for x in losses:
                pending = self._loss_sum(x.dtype)
                if x.numel():
                    Terms(cells.whole(()), x.to(pending.device)).add_exactly(pending.totals)

    def _loss_sum(self, dtype: torch.dtype) -> PendingSum:
        sums = self._mean.losses
        if dtype not in sums:
            sums[dtype] = PendingSum((), dtype, self.state.gradients.parameters[0].device)
        return sums[dtype]

    def _agree(self) -> list[_RankSummary]:
        """Gather what each rank did, and raise on all of them if it would follow the split."""
        state, ranks = self.state, self.state.ranks
        counts, dtypes = [x.count for x in self.means], {y for x in self.means for y in x.losses}
        own = describe(state.gradients.parameters), state.parts, counts, self.ways, dtypes
        draws = state.provenance.draw_by_position, self._sizes_followed
        said = ranks.gather(
            "the counts",
            _RankSummary(*own, self._buffers.holding_samples(), *draws),
        )
        is_split = sum(x.parts for x in said) > 1
        if differs := disagreement([each.parameters for each in said]):
            ranks.fail(ValueError(f"in global_batch(), {differs}"))
        for each in said:
            if each.buffers and is_split:
                message = (
                    f"each part wrote its own samples' statistics to {each.buffers[0]}, so "
                    "global_batch() cannot make that buffer the same for any split"
                )
                ranks.fail(NotImplementedError(message))
            if each.draw_by_position and is_split:
                message = (
                    f"in global_batch(), {each.draw_by_position} drew its numbers by position, so "
                    "they follow the split; run each part's forward pass inside samples()"
                )
                ranks.fail(RuntimeError(message))
        for a, b in itertools.combinations({x for each in said for x in each.sizes_followed}, 2):
            if a - b and b - a:
                message = (
                    f"in global_batch(), random numbers followed the sizes {min(a - b)} in one "
                    f"part and {min(b - a)} in another, so padding changes them; give samples() "
                    "ragged=True"
                )
                ranks.fail(ValueError(message))
        if len({way for each in said for way in each.ways}) > 1:
            ranks.fail(RuntimeError(_MIXED))
        return said

    def _rounded(
        self, number: int, count: int, dtype: torch.dtype
    ) -> tuple[dict[int, Tensor], Tensor]:
        """Return one mean's gradients, and its value in this dtype."""
        self._turn_to(number)
        mean, ranks = self._mean, self.state.ranks
        grads = mean.gradients.rounded(count or 1, ranks)
        with bookkeeping():
            total = PendingSum((), dtype, mean.gradients.parameters[0].device)
            for pending in mean.losses.values():
                total.totals.merge(pending.totals)
            return grads, rounded([total], count or 1, ranks)[0]

    def finish(self) -> tuple[dict[int, Tensor], Tensor]:
        """Return the gradients by their parameters' numbers, and the loss."""
        state, ranks = self.state, self.state.ranks
        if self.failure is not None:
            raise RuntimeError(
                "a backward pass failed inside global_batch(), and left only some of its terms"
            ) from self.failure
        with bookkeeping():
            ranks.wait_for_all(bool(state.parts), state.serve)
            state.is_finishing = True
            said = self._agree()
        parts = [each.parts for each in said]
        counts = [*map(sum, itertools.zip_longest(*(x.totals for x in said), fillvalue=0))]
        counts = counts if any(_COUNTED in x.ways for x in said) else [1]
        if any(parts) and not any(counts):
            ranks.fail(
                ValueError("the parts' counts add up to 0, so there is nothing to divide by")
            )
        dtypes = {x for each in said for x in each.dtypes} or {torch.get_default_dtype()}
        largest = max(dtypes, key=lambda x: (x.itemsize, str(x)))
        grads, loss = self._rounded(0, counts[0], largest)
        for number in range(1, len(counts)):
            others, other_loss = self._rounded(number, counts[number], largest)
            with bookkeeping():
                loss = loss + other_loss
                grads |= {
                    at: _added(grads[at], x) if at in grads else x for at, x in others.items()
                }
        with bookkeeping():
            self._buffers.hand_to_idle_ranks(parts)
            # No rank may step unless all have come this far.
            if len(set(state.sharding.peers.gather("the end", (*counts, float(loss).hex())))) > 1:
                message = "the ranks of one tensor-parallel group were given different samples"
                state.sharding.peers.fail(ValueError(message))
            ranks.gather("the end", None)
            return grads, loss if any(parts) else loss.fill_(math.nan)
