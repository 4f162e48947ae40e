"""The CTC loss, by Graves's forward and backward recursions on logarithms in float64."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from reprosum._api import functions as rs
from reprosum._core.elementwise import arithmetic, functions, layers
from reprosum.torch._ops.captures import is_captured
from reprosum.torch._ops.common import DOUBLE, MEAN, NONE, apply, beside, rounded
from reprosum.torch._ops.table import composite, recipe, require, require_later

Lengths = Tensor | Sequence[int]  # one for each sample


class Lattice(NamedTuple):
    """The states of each sample: its labels, with a blank before, between and after them."""

    labels: Tensor  # (sample, state)
    scores: Tensor  # (time, sample, state); -inf outside the sample's own
    times: Tensor
    states: Tensor


def _as_tensor(x: Lengths) -> Tensor:
    return x if isinstance(x, Tensor) else torch.tensor(x, dtype=torch.int64, device="cpu")


def _targets_by_sample(targets: Tensor, lengths: Tensor, longest: int) -> Tensor:
    """Return (sample, place). What lies beyond a sample's length is not to be used."""
    if targets.ndim == 2:
        require(len(targets) == len(lengths) and targets.shape[1] >= longest)
        return targets[:, :longest]
    require_later(lengths.sum() == len(targets))
    places = (lengths.cumsum(0) - lengths)[:, None] + torch.arange(longest, device=targets.device)
    return torch.nn.functional.pad(targets, (0, 1))[places.clamp(0, len(targets))]


def _lattice(
    log_probs: Tensor, targets: Tensor, times: Lengths, lengths: Lengths, blank: int
) -> Lattice:
    device, (steps, samples, classes) = log_probs.device, log_probs.shape
    times, lengths = (_as_tensor(x).long().view(-1) for x in (times, lengths))
    require(len(times) == len(lengths) == samples > 0 and 0 <= blank < classes)
    require(targets.ndim in (1, 2) and not targets.is_floating_point())
    longest = targets.shape[-1] if is_captured(lengths) else max(int(lengths.max()), 0)
    times, lengths, targets = (beside(x, log_probs).long() for x in (times, lengths, targets))
    is_padding = torch.arange(longest, device=device) >= lengths[:, None]
    labels = lengths.new_full((samples, 2 * longest + 1), blank)
    labels[:, 1::2] = _targets_by_sample(targets, lengths, longest).masked_fill(is_padding, blank)
    given = times, lengths, labels
    times, lengths, labels = map(Tensor.clamp, given, [0] * 3, (steps, longest, classes - 1))
    require_later(
        (times == given[0]).all() & (lengths == given[1]).all() & (labels == given[2]).all()
    )
    scores = log_probs.gather(2, labels.expand(steps, -1, -1)).to(DOUBLE)
    is_outside = torch.arange(labels.shape[1], device=device) > 2 * lengths[:, None]
    is_outside = is_outside | (torch.arange(steps, device=device)[:, None] >= times)[..., None]
    return Lattice(labels, scores.masked_fill(is_outside, -math.inf), times, 2 * lengths + 1)


def _shifted(x: Tensor, by: int, fill: float) -> Tensor:
    return torch.nn.functional.pad(x, (by, 0), value=fill)[..., : x.shape[-1]]


def _recursion(labels: Tensor, scores: Tensor) -> Tensor:
    """Return the log-probability of reaching each state at each time, before its own score."""
    cannot_skip, arrivals = labels == _shifted(labels, 2, -1), torch.full_like(scores, -math.inf)
    arrivals[:1, :, :2] = 0
    for time in range(1, len(scores)):
        last = arrivals[time - 1] + scores[time - 1]
        skipping = _shifted(last, 2, -math.inf).masked_fill(cannot_skip, -math.inf)
        nearer = apply(functions.logaddexp, last, _shifted(last, 1, -math.inf))
        arrivals[time] = apply(functions.logaddexp, nearer, skipping)
    return arrivals


def _forward(lattice: Lattice) -> tuple[Tensor, Tensor]:
    """Return each sample's log-likelihood, and the forward variables."""
    alphas = _recursion(lattice.labels, lattice.scores) + lattice.scores
    samples = torch.arange(len(lattice.times), device=alphas.device)
    final = alphas[lattice.times - 1, samples]
    ends = [x[samples, lattice.states - 1] for x in (final, _shifted(final, 1, -math.inf))]
    is_empty = (lattice.times == 0) & (lattice.states == 1)
    return apply(functions.logaddexp, *ends).masked_fill(is_empty, 0), alphas


@recipe("_ctc_loss")
def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    times: Lengths,
    lengths: Lengths,
    blank: int = 0,
    zeroes: bool = False,
) -> tuple[Tensor, ...]:
    likelihood, alphas = _forward(_lattice(log_probs, targets, times, lengths, blank))
    return tuple(
        rounded(x, log_probs.dtype).contiguous() for x in (-likelihood, alphas.transpose(0, 1))
    )


@recipe("_ctc_loss_backward")
def ctc_loss_backward(
    grad: Tensor,
    log_probs: Tensor,
    targets: Tensor,
    times: Lengths,
    lengths: Lengths,
    loss: Tensor,
    saved: Tensor,
    blank: int,
    zeroes: bool = False,
) -> Tensor:
    """Return the gradient of log_probs.

    The backward variables are the forward ones of each sample's lattice, turned round.
    """
    labels, scores, times, states = lattice = _lattice(log_probs, targets, times, lengths, blank)
    likelihood, alphas = _forward(lattice)
    steps, places = (torch.arange(size, device=grad.device) for size in scores.shape[::2])
    back_in_time = ((times - 1 - steps[:, None]) % len(steps))[..., None].expand(scores.shape)
    back_in_state = (states[:, None] - 1 - places) % len(places)

    def turned(x: Tensor) -> Tensor:
        return x.gather(0, back_in_time).gather(2, back_in_state.expand(scores.shape))

    betas = turned(_recursion(labels.gather(1, back_in_state), turned(scores)))
    shares = apply(layers.exp_of_difference, alphas + betas, likelihood[:, None])
    occupied = rs.scatter_add(
        shares.new_zeros(log_probs.shape), 2, labels.expand(scores.shape), shares
    )
    probabilities = apply(functions.exp, log_probs, dtype=DOUBLE)
    out = apply(
        arithmetic.scaled_difference,
        probabilities,
        occupied,
        grad[:, None],
        1,
        dtype=log_probs.dtype,
    )
    return out.masked_fill(
        ((steps[:, None] >= times) | (likelihood.isinf() & zeroes))[..., None], 0
    )


@composite("ctc_loss")
def without_cudnn(
    log_probs: Tensor,
    targets: Tensor,
    times: Any,
    lengths: Any,
    blank: int = 0,
    reduction: int = MEAN,
    zeroes: bool = False,
) -> Any:
    if isinstance(times, Tensor):
        times, lengths = times.view(-1), lengths.view(-1)
        if not (is_captured(times) or is_captured(lengths)):
            times, lengths = times.tolist(), lengths.tolist()
    batched = log_probs if log_probs.ndim == 3 else log_probs[:, None]
    op = getattr(torch.ops.aten._ctc_loss, "Tensor" if isinstance(times, Tensor) else "default")
    losses = op(batched, targets, times, lengths, blank, zeroes)[0]
    losses = losses.masked_fill(losses == math.inf, 0) if zeroes else losses
    if reduction == NONE:
        return losses if log_probs.ndim == 3 else losses[0]
    divisors = beside(_as_tensor(lengths), losses).to(DOUBLE).clamp(min=1)
    return (losses / divisors).mean().to(losses.dtype) if reduction == MEAN else losses.sum()
