"""Turns what compute_loss returns into unreduced losses and their count."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn import functional

from reprosum.torch._batch.independence import FollowsTheSplit
from reprosum.torch._batch.unreduced import Means


class Smoothing:
    """Smooths labels by cross_entropy, since Trainer's own smoother takes its two means by hand."""

    def __init__(self, epsilon: float) -> None:
        self.epsilon = epsilon

    def __call__(self, out: Any, labels: Tensor, shift_labels: bool = False, **_: Any) -> Tensor:
        logits = out["logits"] if isinstance(out, dict) else out[0]
        if shift_labels:
            logits, labels = logits[..., :-1, :], labels[..., 1:]
        flat = logits.float().flatten(0, -2), labels.flatten()
        return functional.cross_entropy(*flat, label_smoothing=self.epsilon)


def _is_count(x: Any) -> bool:
    return x is None or isinstance(x, int | float) or getattr(x, "ndim", None) == 0


class Unreducer:
    """Recovers unreduced losses. One serves a whole run, in which each mean keeps its factor."""

    def __init__(self) -> None:
        self._factors: list[float] | None = None

    def __call__(self, compute_loss: Callable[[], Any]) -> tuple[Tensor, Any, Any]:
        """Return the losses, their count, and the model's outputs if they came along."""
        with Means() as means:
            loss, outputs = compute_loss(), {}
        if isinstance(loss, tuple) and not _is_count(loss[1]):
            loss, outputs = loss
        losses, count = loss if isinstance(loss, tuple) else (loss, None)
        if losses.ndim or count is not None:
            return losses, losses.numel() if count is None else count, outputs
        found = means.unreduced(losses)
        if found is None or self._factors not in (None, found[2]):
            raise FollowsTheSplit(
                "this loss is not a fixed sum of unweighted means over equally many terms, so its "
                "parts do not add up to the whole batch's. Have compute_loss or compute_loss_func "
                "return (losses, count): the losses unreduced, and how many of them are not padding"
            )
        self._factors = found[2]
        return found[0], found[1], outputs
