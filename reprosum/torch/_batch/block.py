"""global_batch."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from reprosum._api import arguments
from reprosum._libraries.torch.memory import PLAIN_TYPES
from reprosum.torch._batch import counts, interception, jointly, unused
from reprosum.torch._batch.recorder import Recorder
from reprosum.torch._batch.sharding import Sharding
from reprosum.torch._batch.state import State, open_state
from reprosum.torch._gradients import distinct_parameters, laid_out_like
from reprosum.torch._host.bookkeeping import bookkeeping, bookkeeping_on
from reprosum.torch._host.dtensors import is_sharded
from reprosum.torch._host.interrupts import end_abandoned_blocks, mended, undone
from reprosum.torch._mode import dispatch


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
        if x.requires_grad and type(x) not in PLAIN_TYPES and not is_sharded(x):
            raise TypeError(
                f"{name} is a {type(x).__name__}, but must be an ordinary tensor or a DTensor"
            )
        if x.grad_fn is not None:
            raise ValueError(f"{name} is computed from other tensors, but must be a leaf")
    return list(named.values()), list(named)


def _hand_over(parameters: list[Tensor], grads: dict[int, Tensor]) -> None:
    """Write each `.grad`. A parameter's hooks run once, on the gradient of the whole batch."""
    for number in grads:
        with bookkeeping_on(parameters[number]):
            grads[number] = Sharding.gradient(parameters[number], grads[number])
        for hook in (parameters[number]._backward_hooks or {}).values():
            changed = hook(grads[number])
            grads[number] = grads[number] if changed is None else changed
    for number, parameter in enumerate(parameters):
        with bookkeeping_on(parameter):
            grad = grads.pop(number, None)
            parameter.grad = (
                grad if grad is None or grad.is_sparse else laid_out_like(grad, parameter)
            )
    with torch.no_grad():
        for parameter in parameters:
            hooks = parameter.grad is not None and parameter._post_accumulate_grad_hooks
            for hook in (hooks or {}).values():
                hook(parameter)


def _require_losses(losses: Any) -> None:
    if not (isinstance(losses, Tensor) and losses.is_floating_point()):
        kind = losses.dtype if isinstance(losses, Tensor) else type(losses).__name__
        raise TypeError(f"losses must be a tensor of real floats, but is {kind}")


def _checked_count(count: Any) -> int:
    count = count.item() if isinstance(count, Tensor) else count
    count = int(count) if isinstance(count, float) and count.is_integer() else count
    if (number := arguments.integer(count, "count")) < 0:
        raise ValueError(f"count is {number}, but must not be negative")
    return number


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
        self._grads: list[Tensor | None] = []

    @property
    def loss(self) -> Tensor:
        """The exact sum of all losses over the total count, rounded once, or NaN for none."""
        if self._loss is None:
            raise RuntimeError("loss is known only after the global_batch() block has ended well")
        return self._loss

    @mended
    def backward(self, losses: Tensor | Sequence[Tensor], count: Any = None) -> None:
        """Add one part's terms.

        Args:
            losses: Unreduced, of any shape. Each element gets a gradient of 1. For a sum of means,
                as over molecules and over force components, give a list with a tensor for each.
            count: What this part adds to the divisor, such as its number of real tokens. By
                default it is the number of losses, unless they are reduced or hold padding. For a
                list of losses it is a list too.
        """
        recorder = self._open_recorder("backward")
        if not (isinstance(losses, list | tuple) and losses):
            losses, count = [losses], [count]  # type: ignore[list-item]
        given = [None] * len(losses) if count is None else count
        if not isinstance(given, list | tuple) or len(given) != len(losses):
            raise ValueError(
                f"there are {len(losses)} tensors of losses, so count must list as many"
            )
        means = []
        for each, number in zip(losses, given, strict=True):
            _require_losses(each)
            if number is None:
                number = counts.default_count(each, recorder.state.samples_of_this_part())
            means.append((each, _checked_count(number)))
        recorder.backward(means)

    @mended
    def backward_jointly(
        self,
        step: Any,
        encode: Callable[[Any], Any],
        losses: Callable[..., Tensor],
        count: Any = None,
    ) -> None:
        """Add the terms of losses in which the samples meet, such as contrastive ones.

        Every rank must make the call. It holds one part's activations at a time, and so runs
        `encode` twice on each if the rank has several.

        Args:
            step: One of a `Loader`'s.
            encode: It gets a part, and returns a tensor or a tuple of them, with a row a sample.
            losses: It gets those rows for the whole batch, in the order of `step.ids`, and returns
                the losses. It may use parameters.
            count: The divisor for the whole batch; by default the number of losses.
        """
        recorder = self._open_recorder("backward_jointly")
        if not isinstance(step, jointly.Step):
            raise TypeError(f"step has type {type(step).__name__}, but must come from a Loader")
        given = None if count is None else _checked_count(count)

        def counted(*rows: Tensor) -> tuple[Tensor, int]:
            _require_losses(found := losses(*rows))
            return found, found.numel() if given is None else given

        try:
            jointly.backward(recorder, step, encode, counted)
        except BaseException as error:
            recorder.failure = error
            raise

    def _open_recorder(self, method: str) -> Recorder:
        recorder = self._recorder
        if recorder is None or open_state() is not recorder.state:
            raise RuntimeError(f"{method}() must be called inside its global_batch() block")
        return recorder

    def __enter__(self) -> Self:
        mode = dispatch.current()
        if mode is None:
            raise RuntimeError("global_batch() needs the mode: enter reproducible() first")
        if mode.batch is not None:
            raise RuntimeError("a global_batch() block is open already, and they do not nest")
        unused.refuse_automatic_optimisation()
        recorder = self._begin(mode)
        try:
            recorder.open()
            self._recorder = recorder
            return self
        except BaseException:
            recorder.close()
            raise

    @contextlib.contextmanager
    def _filling_in(self) -> Iterator[None]:
        """Mark a forward pass that gets no backward one, and that batch norm must not count."""
        assert self._recorder is not None
        turn = functools.partial(setattr, self._recorder.state, "is_filling_in")
        return undone(lambda: turn(True), lambda: turn(False))

    @mended
    def _begin(self, mode: dispatch.Dispatcher) -> Recorder:
        interception.register()
        state = State(self._parameters, self._names, self._group)
        if self._model is not None:
            state.provenance.adopt(self._model)
        self._grads, self._loss = [x.grad for x in self._parameters], None
        return Recorder(state, self._model, mode)

    def _deliver(self, grads: dict[int, Tensor]) -> None:
        has_lost = unused.are_held_by(self._parameters, self._grads)
        _hand_over(self._parameters, grads)
        unused.note(self._parameters, has_lost)

    @mended
    def _end(self, recorder: Recorder) -> None:
        grads, loss = recorder.finish()
        recorder.close()
        self._deliver(grads)
        self._loss = loss

    @mended
    def _give_up(self, error: BaseException) -> None:
        if (recorder := self._recorder) is None:
            return
        end_abandoned_blocks(error)
        self._loss, has_ended = None, not recorder.state.is_open
        for parameter, grad in zip(self._parameters, self._grads, strict=True):
            parameter.grad = grad
        recorder.close()
        self._recorder, self._grads = None, []
        with bookkeeping():
            for ranks in () if has_ended else (recorder.state.ranks, recorder.state.sharding.peers):
                ranks.tell(error)

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        try:
            if error is None and self._recorder is not None:
                self._end(self._recorder)
                self._recorder, self._grads = None, []
            elif error is not None:
                self._give_up(error)
        except BaseException as failure:
            self._give_up(failure)
            raise
