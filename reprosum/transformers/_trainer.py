"""Trainer."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

import torch
import transformers
from accelerate.utils import find_batch_size, gather_object
from torch import Tensor

import reprosum as rs
import reprosum.torch as rt
from reprosum.torch._data.parts import Part, Source, Split, as_samples
from reprosum.torch._mode.block import ensured
from reprosum.transformers import _options, _trl
from reprosum.transformers._loader import Evaluated, Loader
from reprosum.transformers._losses import Smoothing, Unreducer
from reprosum.transformers._rehearsal import Rehearsals, batch_norms

_EVALUATION = -1  # in place of a step's number


def _skip_first_batches(loader: Any, count: int, usual: Any) -> Any:
    return loader.skip(count) if isinstance(loader, Loader) else usual(loader, count)


class Trainer(transformers.Trainer):
    """Use it in place of `transformers.Trainer`. It trains and evaluates inside `reproducible()`.

    For one global batch size, the weights are the same for any `per_device_train_batch_size`,
    `gradient_accumulation_steps` and number of processes or workers. Otherwise it raises.
    """

    _evaluated: Evaluated | None = None

    def train(self, *arguments: Any, **options: Any) -> Any:
        _options.require_known(self)
        self._unreduce = Unreducer()
        usual = vars(transformers.trainer)["skip_first_batches"]
        skip = functools.partial(_skip_first_batches, usual=usual)
        with (
            ensured(),
            _trl.adapted(self, is_training=True),
            self._taking_over("get_train_dataloader", self._loader_to_train),
            patch.object(transformers.trainer, "skip_first_batches", skip),
        ):
            return super().train(*arguments, **options)

    def evaluate(self, *arguments: Any, **options: Any) -> Any:
        with (
            _trl.adapted(self, False),
            self._taking_over("get_eval_dataloader", self._loader_to_evaluate),
        ):
            return super().evaluate(*arguments, **options)

    def predict(self, *arguments: Any, **options: Any) -> Any:
        with (
            _trl.adapted(self, False),
            self._taking_over("get_test_dataloader", self._loader_to_evaluate),
        ):
            return super().predict(*arguments, **options)

    @contextlib.contextmanager
    def _taking_over(self, name: str, replace: Callable[[Any], Any]) -> Iterator[None]:
        """Replace the loader that a method builds, even a subclass's, before accelerate gets it."""
        build = getattr(self, name)

        def build_ours(*arguments: Any, **options: Any) -> Any:
            self._train_batch_size = self.args.train_batch_size  # 5.0 takes a checkpoint's
            with patch.object(self.accelerator, "prepare_data_loader", lambda x, **_: x):
                plain = build(*arguments, **options)
            return plain if isinstance(plain, Evaluated) else replace(plain)

        smoother = self.label_smoother and Smoothing(self.label_smoother.epsilon)
        with patch.object(self, name, build_ours), patch.object(self, "label_smoother", smoother):
            yield

    def _loader(self, plain: Any, size: int, rounds: int, is_even: bool) -> Loader:
        args, ranks = self.args, self.accelerator.num_processes
        size, left_over = divmod(size, ranks) if self.accelerator.split_batches else (size, 0)
        if left_over:
            raise ValueError(f"with split_batches, the batch size must be a multiple of {ranks}")
        split = Split(size * ranks * rounds, size, self.accelerator.process_index, ranks, is_even)
        return Loader(plain, split, args.data_seed, args.seed)

    def _loader_to_train(self, plain: Any) -> Loader:
        args, is_even = self.args, not batch_norms(self.model)  # which take only one part
        loader = self._loader(
            plain, args.train_batch_size, args.gradient_accumulation_steps, is_even
        )
        batch = loader.split.batch
        drops = args.dataloader_drop_last or plain.batch_sampler.drop_last
        if plain.batch_sampler.batch_size != args.train_batch_size:
            raise _options.refusal("a loader whose batch size is not per_device_train_batch_size")
        if drops and hasattr(plain.dataset, "__len__") and loader.count() % batch:
            raise _options.refusal(
                f"dataloader_drop_last, unless the number of samples is a multiple of {batch}"
            )
        loader.group_by_whole_batches()
        self._source, self._rehearsals = loader.source, Rehearsals(loader.split.size)
        return loader

    def _loader_to_evaluate(self, plain: Any) -> Evaluated:
        size = getattr(plain, "batch_size", None) or self.args.eval_batch_size
        if "loss" in self.args.include_for_metrics:  # Trainer gives each sample its part's mean
            size = self.accelerator.num_processes if self.accelerator.split_batches else 1
        return Evaluated(self._loader(plain, size, 1, True), self.accelerator.gradient_state)

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: Any
    ) -> Any:
        self._parts: list[Part] = []
        batches: list[Any] = []
        while len(batches) < num_batches and (part := next(epoch_iterator, None)) is not None:
            self._parts.append(part)
            batches += [part.inputs] * part.ticket.share.ends_round
        # transformers 5.0 takes no step for an accumulation that a stream cuts short.
        if 0 < len(batches) < num_batches:
            empty = {name: x[:0] for name, x in batches[0].items() if getattr(x, "ndim", 0)}
            batches += [empty] * (num_batches - len(batches))
        self._steps_left = len(batches)
        return batches, None

    def _samples_of(self, parts: list[Part], source: Source) -> tuple[list[Part], Source]:
        """Return the parts to train on, and what collates their samples."""
        return parts, source

    def _rows_of(self, count: int) -> list[Tensor]:
        """Return samples()'s `rows` for a part. By default a sample's rows are adjacent."""
        return []

    def _losses_of(self, model: torch.nn.Module, inputs: Any) -> tuple[Tensor, Any]:
        with self.compute_loss_context_manager():
            compute = functools.partial(self.compute_loss, model, inputs, num_items_in_batch=None)
            return self._unreduce(compute)[:2]

    def _run_part(self, model: torch.nn.Module, batch: Any, ids: range, inputs: Any) -> None:
        """Run one part's forward and backward passes.

        A sample's id is its position in the global batch. Without a batch, nothing is added.
        """
        if (rows := find_batch_size(inputs)) is None or rows % len(ids):
            raise NotImplementedError(
                "reprosum's Trainer needs as many rows for each sample, so it cannot pack them, "
                f"but the collator returned {rows} rows for {len(ids)} samples"
            )
        inputs = self._prepare_inputs(inputs)
        with as_samples(ids, self.state.global_step, self.args.seed, self._rows_of(len(ids))):
            losses, count = self._losses_of(model, inputs)
            if batch is not None:
                batch.backward(losses, count)

    def training_step(
        self, model: torch.nn.Module, inputs: Any, num_items_in_batch: Any = None
    ) -> Tensor:
        """Run all the parts of an accumulation at its last step, and nothing at the others."""
        self._steps_left -= 1
        if self._steps_left:
            return torch.zeros((), device=self.args.device)
        model.train()
        getattr(self.optimizer, "train", lambda: None)()
        run = functools.partial(self._run_part, model)
        parts, source = self._samples_of(self._parts, self._source)
        self._rehearsals.hold_if_due(model, parts, source, run, self.state.global_step)
        with rt.global_batch(model) as batch:
            for part in parts:
                start, length, is_filler = part.ticket.share[:3]
                with batch._filling_in() if is_filler else contextlib.nullcontext():
                    run(None if is_filler else batch, range(start, start + length), part.inputs)
        return batch.loss

    def evaluation_loop(self, dataloader: Any, *arguments: Any, **options: Any) -> Any:
        """Evaluate, with the loss as the exact sum over all samples divided by their count."""
        if not isinstance(dataloader, Evaluated):
            raise _options.refusal("evaluation_loop() by itself; call evaluate() or predict()")
        self._unreduce_evaluated, self._total, self._count = Unreducer(), _no_total(), 0
        with contextlib.ExitStack() as stack:
            stack.enter_context(patch.object(self, "_evaluated", dataloader))
            if "loss" in self.args.include_for_metrics:
                stack.enter_context(patch.object(self.args, "per_device_eval_batch_size", 1))
            out = super().evaluation_loop(dataloader, *arguments, **options)  # type: ignore[arg-type]
        totals, counts = zip(*gather_object([(self._total, self._count)]), strict=True)
        key = f"{options.get('metric_key_prefix', 'eval')}_loss"
        if out.metrics is not None and key in out.metrics and sum(counts):
            total = sum(totals, _no_total())
            out.metrics[key] = float(total.result(divide_by=sum(counts)))
        return out

    def prediction_step(
        self, model: torch.nn.Module, inputs: Any, *arguments: Any, **options: Any
    ) -> Any:
        if self._evaluated is None:
            return super().prediction_step(model, inputs, *arguments, **options)
        ticket, usual, found = self._evaluated.ticket, self.compute_loss, []

        def compute_loss(model: Any, inputs: Any, return_outputs: bool = False, **_: Any) -> Any:
            options: Any = {"return_outputs": return_outputs, "num_items_in_batch": None}
            losses, count, outputs = self._unreduce_evaluated(
                lambda: usual(model, inputs, **options)
            )
            found.append((losses.detach().double().flatten().cpu().numpy(), int(count)))
            mean = losses.detach().sum() / max(int(count), 1)
            return (mean, outputs) if return_outputs else mean

        rows = self._rows_of(len(ticket.indices))
        with ensured(), as_samples(ticket.indices, _EVALUATION, self.args.seed, rows):
            with patch.object(self, "compute_loss", compute_loss):
                out = super().prediction_step(model, inputs, *arguments, **options)
            if out[0] is not None and not found:  # Seq2SeqTrainer calls the model itself
                with torch.no_grad(), self.compute_loss_context_manager():
                    compute_loss(model, self._prepare_inputs(inputs))
        for losses, count in [] if ticket.share.is_filler else found[-1:]:
            self._total.add(losses)
            self._count += count
        return out


def _no_total() -> rs.Accumulator:
    return rs.Accumulator((), "float64")
