"""Now and then, runs two samples together and apart, and compares the gradients' bits."""

import collections
import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from reprosum._libraries.torch import compat
from reprosum.torch._batch.block import global_batch
from reprosum.torch._batch.independence import FollowsTheSplit
from reprosum.torch._batch.recorder import Recorder
from reprosum.torch._data import collation, generators, nests
from reprosum.torch._data.collation import Sample
from reprosum.torch._data.parts import Part, Source
from reprosum.torch._exact.ranks import NO_GROUP, Ranks
from reprosum.torch._fingerprint import fingerprint
from reprosum.torch._host.interrupts import undone

# A rehearsal takes at most about two steps' time.
EVERY = 128
# A split that raises shows nothing, so we try other samples this often.
_RETRIES = 3

_CONTAINERS = dict, collections.OrderedDict, list

RunPart = Callable[[global_batch, range, Any], None]


class _Outcome(NamedTuple):
    divisor: int
    normalised: int  # the number of values that batch norms were given
    gradients: dict[str, str]


class _Rehearsed(global_batch):
    """A batch that runs on this rank alone, and touches no `.grad` and no parameter's hook."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__(model, NO_GROUP)

    def _end(self, recorder: Recorder) -> None:
        self.divisor = recorder.means[0].count
        super()._end(recorder)

    def _deliver(self, grads: dict[int, Tensor]) -> None:
        self.gradients = {self._names[at]: fingerprint(grads[at]) for at in sorted(grads)}


def batch_norms(model: Any) -> list[torch.nn.Module]:
    return [x for x in model.modules() if isinstance(x, compat.BatchNorm)]


@contextlib.contextmanager
def _left_unchanged(model: torch.nn.Module) -> Iterator[None]:
    held = [vars(module) for module in model.modules()]
    held += [x for each in held for x in each.values() if type(x) in _CONTAINERS]
    containers = [(x, copy.copy(x)) for x in held]
    values = [y for x in held for y in (x.values() if isinstance(x, dict) else x)]
    own = [(x, x.get_state()) for x in values if isinstance(x, torch.Generator)]
    # Weights are too large to copy, and global_batch refuses a forward pass that changes them.
    tensors = [x for x in values if type(x) is Tensor and not (x.requires_grad or x.is_inference())]
    tensors = [x for x in tensors if x.layout is torch.strided and 0 not in x.stride()]
    copies = [(x, x.clone()) for x in tensors]

    def restore() -> None:
        for container, contents in containers:
            container.clear()
            (container.update if isinstance(container, dict) else container.extend)(contents)
        for generator, state in own:
            generator.set_state(state)
        for x, before in copies:
            if x.shape != before.shape:
                x.data = before
            elif not torch.equal(x, before):
                x.data.copy_(before)

    return undone(lambda: None, restore)


def _outcome(
    model: torch.nn.Module, run: RunPart, source: Source, split: list[list[Sample]]
) -> _Outcome:
    sizes: list[int] = []
    with _left_unchanged(model), generators.kept():
        for norm in batch_norms(model):  # it spans the ranks exactly, but takes only one part
            if norm.training:
                norm.eval().register_forward_pre_hook(lambda _, x: sizes.append(x[0].numel()))
        with _Rehearsed(model) as batch:
            for at, samples in enumerate(split):
                ids = range(at, at + len(samples))
                run(batch, ids, collation.collated(source.collate, samples))
    return _Outcome(batch.divisor, sum(sizes), batch.gradients)


def _difference(together: _Outcome, apart: _Outcome) -> str:
    if together.divisor != apart.divisor:
        return (
            f"the loss is divided by {together.divisor} and by {apart.divisor}. The usual causes "
            "are padding on the left, and losses that hold zeros for padding: return (losses, "
            "count) with the number of real ones"
        )
    if together.normalised != apart.normalised:
        return "batch norm is given other numbers of values, so its statistics take in the padding"
    names = together.gradients | apart.gradients
    others = [x for x in names if together.gradients.get(x) != apart.gradients.get(x)]
    return (
        f"{len(others)} of {len(names)} parameters get other gradients, the first being "
        f"{others[0]}. The usual causes are padding on the left, padding that is not masked, "
        "neftune_noise_alpha, NumPy's or Python's random numbers in the model, and a loss that "
        "compares samples"
    )


class Rehearsals:
    """Holds each rehearsal when it is due.

    All ranks rehearse the same samples at the same time, since a loss may hold a collective.
    """

    def __init__(self, part_size: int) -> None:
        self._part_size, self._ranks = part_size, Ranks(None)
        self._steps_left, self._retries = 0, _RETRIES
        # Until padding has been met, samples whose sizes are this far apart call for a rehearsal.
        self._spread: int | None = 0

    def _is_due(self, own: list[tuple[int, Sample]]) -> bool:
        self._steps_left -= 1
        if self._steps_left < 0 or self._spread is None:
            return self._steps_left < 0
        sizes = [x for each in self._ranks.gather("sizes", [x for x, _ in own]) for x in each]
        return bool(max(sizes) - min(sizes) > self._spread)

    def _chosen(self, own: list[tuple[int, Sample]]) -> list[Sample]:
        """Return two samples, of different sizes if there are any.

        Where memory allows only parts of one sample, two large ones might not fit.
        """
        everyones = (x for each in self._ranks.gather("samples", own) for x in each)
        own = sorted(everyones, key=lambda x: x[0])
        larger = [x for x in own if x[0] > own[0][0]] or own[1:]
        if self._spread is not None:
            self._spread = max(2 * (own[-1][0] - own[0][0]), self._spread)
        return [own[0][1], larger[-1 if self._part_size > 1 else 0][1]] if larger else []

    def _compare(
        self, model: torch.nn.Module, samples: list[Sample], source: Source, run: RunPart, step: int
    ) -> bool:
        """Raise unless the samples agree together and apart. Say whether padding took part."""
        collate = source.collate
        with generators.kept():
            collation.examine(collate, samples)
            shapes = [nests.shapes(collation.collated(collate, [x])) for x in samples]
        splits = [samples], [samples[:1], samples[1:]]
        together, apart = (_outcome(model, run, source, split) for split in splits)
        if together != apart:
            raise FollowsTheSplit(
                f"the weights would depend on how the batch is split. At step {step}, Trainer ran "
                f"two samples together and apart: {_difference(together, apart)}"
            )
        return bool(shapes[0] != shapes[1])

    def hold_if_due(
        self, model: torch.nn.Module, parts: list[Part], source: Source, run: RunPart, step: int
    ) -> None:
        own = [x for part in parts if not part.ticket.share.is_filler for x in part.extremes]
        is_lazy = self._steps_left <= 0 and any(map(torch.nn.parameter.is_lazy, model.parameters()))
        if is_lazy or not self._is_due(own):
            return
        self._steps_left, samples = EVERY - 1, self._chosen(own)
        try:
            was_padded = bool(samples) and self._compare(model, samples, source, run, step)
        except FollowsTheSplit:
            raise
        except Exception:  # a split that raises does not differ in silence; real faults recur
            was_padded = None
        if None in self._ranks.gather("the rehearsal", was_padded):
            self._retries -= 1
            self._steps_left *= self._retries < 0
        elif was_padded:
            self._spread = None
