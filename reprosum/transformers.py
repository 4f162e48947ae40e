"""Hugging Face's Trainer, with weights that do not depend on how its batch is split."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from accelerate.utils import find_batch_size, slice_tensors
from torch import Tensor
from torch.nn import functional

import reprosum.torch as _rt
from reprosum.torch._batch.unreduced import Means as _Means
from reprosum.torch._mode.dispatch import current as _current

__all__ = ["Trainer"]

_HOW_TO_UNREDUCE = (
    "Have compute_loss or compute_loss_func return the losses unreduced, or (losses, count)"
)


class _Smoothing:
    """Trainer's own smoother takes its two means by hand."""

    def __init__(self, epsilon: float) -> None:
        self.epsilon = epsilon

    def __call__(self, out: Any, labels: Tensor, shift_labels: bool = False, **_: Any) -> Tensor:
        logits = out["logits"] if isinstance(out, dict) else out[0]
        if shift_labels:
            logits, labels = logits[..., :-1, :], labels[..., 1:]
        flat = logits.float().flatten(0, -2), labels.flatten()
        return functional.cross_entropy(*flat, label_smoothing=self.epsilon)


class Trainer(transformers.Trainer):
    """Use it in place of `transformers.Trainer`. It trains inside `reproducible()`.

    For one global batch size and one order of samples, the weights are the same for any
    `per_device_train_batch_size`, `gradient_accumulation_steps` and number of processes.
    """

    def train(self, *arguments: Any, **options: Any) -> Any:
        self._require_one_global_batch()
        self._factors: list[float] | None = None
        smoother: Any = self.label_smoother
        with contextlib.ExitStack() as stack:
            if _current() is None:  # or else the caller's policy stays
                stack.enter_context(_rt.reproducible())
            if smoother is not None:
                stack.callback(setattr, self, "label_smoother", smoother)
                self.label_smoother: Any = _Smoothing(smoother.epsilon)
            return super().train(*arguments, **options)

    def _require_one_global_batch(self) -> None:
        args, accelerator = self.args, self.accelerator
        refused = {
            "fp16, whose loss scale can skip steps; use bf16": accelerator.scaler is not None,
            "DataParallel; start one process for each GPU": args.n_gpu > 1,
            "DeepSpeed or FSDP": self.is_deepspeed_enabled or self.is_fsdp_enabled,
            "even_batches=False": not accelerator.even_batches,
            "auto_find_batch_size, which changes the global batch": args.auto_find_batch_size,
        }
        if args.dataloader_drop_last and hasattr(self.train_dataset, "__len__"):
            size = self._round_size() * args.gradient_accumulation_steps
            reason = f"dataloader_drop_last, unless the number of samples is a multiple of {size}"
            refused[reason] = bool(len(self.train_dataset) % size)  # type: ignore[arg-type]
        for reason, applies in refused.items():
            if applies:
                raise NotImplementedError(f"reprosum's Trainer does not support {reason}")

    def _round_size(self) -> int:
        """Return how many samples all processes take in one step of accumulation."""
        processes = 1 if self.accelerator.split_batches else self.accelerator.num_processes
        return int(self.args.train_batch_size * processes)

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: Any
    ) -> Any:
        """A sample's id is its position in the global batch."""
        accelerator, batches = self.accelerator, []
        self._parts: list[tuple[range, Any]] = []
        for number, inputs in zip(range(num_batches), epoch_iterator, strict=False):
            size, loader = find_batch_size(inputs), accelerator.gradient_state
            if (
                size * accelerator.num_processes != self._round_size()
                and not loader.end_of_dataloader
            ):
                raise NotImplementedError(
                    "reprosum's Trainer needs one row for each sample, so it cannot pack them, but "
                    f"the collator returned {size} rows"
                )
            offset, real = accelerator.process_index * size, size
            # The loader fills its last round with samples from the first.
            if loader.end_of_dataloader and loader.remainder > 0:
                real = min(size, loader.remainder - offset)
            if real > 0:
                start = number * self._round_size() + offset
                kept = inputs if real == size else slice_tensors(inputs, slice(real))
                self._parts.append((range(start, start + real), kept))
            batches.append(inputs)
        self._steps_left = len(batches)
        return batches, None

    def _unreduced(self, model: Any, inputs: Any) -> tuple[Tensor, Any]:
        means = _Means()
        with self.compute_loss_context_manager(), means:
            loss: Any = self.compute_loss(
                model, self._prepare_inputs(inputs), num_items_in_batch=None
            )
        if isinstance(loss, tuple):
            return loss[0], loss[1]
        if loss.ndim:
            return loss, None
        found = means.unreduced(loss)
        if found is None or self._factors not in (None, found[2]):
            raise NotImplementedError(
                "this loss is not a fixed sum of unweighted means over equally many terms, so its "
                f"parts do not add up to the whole batch's. {_HOW_TO_UNREDUCE}"
            )
        self._factors = found[2]
        return found[0], found[1]

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        """The last step of an accumulation runs all of its parts."""
        self._steps_left -= 1
        if self._steps_left:
            return torch.zeros((), device=self.args.device)
        model.train()
        getattr(self.optimizer, "train", lambda: None)()
        with _rt.global_batch(model) as batch:
            for ids, part in self._parts:
                with _rt.samples(
                    ids, step=self.state.global_step, seed=self.args.seed, ragged=True
                ):
                    batch.backward(*self._unreduced(model, part))
        return batch.loss
