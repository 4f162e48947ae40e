"""What TRL's trainers need of ours."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

import torch
import transformers
from accelerate.utils import gather_object
from torch import Tensor
from torch.nn import functional
from torch.utils.data import DataLoader, default_collate

from reprosum.torch._batch.independence import FollowsTheSplit
from reprosum.torch._data import generators
from reprosum.torch._data.collation import Sample
from reprosum.torch._data.parts import Part, Share, Source, Ticket, as_samples, current_policy
from reprosum.transformers._options import refusal

_HEAD = "_ChunkedLogProbFunction"
# Each of these attributes is refused unless it is off.
_REFUSED = {
    "precompute_ref_logps": "precompute_ref_log_probs, which runs before the mode is on",
    "use_vllm": "use_vllm, whose samples the mode cannot see",
    "use_transformers_continuous_batching": "continuous batching, which follows the split",
    "rollout_func": "a rollout_func",
    "tools": "tools",
    "environment_factories": "environments",
    "_entropy_bonus_enabled": "an entropy bonus, which is a mean over each part",
}
# DPO's losses in which each pair stands alone. The others sort a part, or average over its tokens.
_BY_PAIRS = {
    *("sigmoid", "sigmoid_norm", "hinge", "ipo", "exo_pair", "nca_pair", "robust", "bco_pair"),
    *("sppo_hard", "apo_zero", "apo_down", "discopop", "udpo"),
}
_BY_TOKENS = "dapo", "cispo", "vespo"


class _PlainHead:
    """Stands in for TRL's fused head, which sums its weight's gradient out of our sight."""

    @staticmethod
    def apply(hidden: Tensor, weight: Tensor, bias: Any, labels: Tensor, *rest: Any) -> Any:
        if len(rest) != 8 or rest[5] is not None or rest[6] is not None:
            raise refusal("this call of TRL's fused head")
        temperature, _, cap, scale, wanted, _, _, size = rest
        weight, bias = weight.to(hidden.dtype), bias if bias is None else bias.to(hidden.dtype)
        logits = functional.linear(hidden, weight, bias)[:, :size].float() * scale
        logits = (cap * (logits / cap).tanh() if cap else logits) / temperature
        logs = logits.log_softmax(-1)
        others: dict[str, Callable[[], Tensor]] = {
            "entropy": lambda: -(logs.exp() * logs).sum(-1),
            "log_sum_sq_probs": lambda: (2 * logs.detach()).logsumexp(-1),
            "mean_logits": lambda: logits.detach().mean(-1),
            "is_top1": lambda: logits.argmax(-1) == labels,
        }
        found = [compute() if name in wanted else None for name, compute in others.items()]
        return logs.gather(1, labels[:, None])[:, 0], *found, None


def _is_a(trainer: Any, name: str) -> bool:
    return any(x.__name__ == name and x.__module__.startswith("trl.") for x in type(trainer).mro())


def _paired(count: int) -> list[Tensor]:
    """DPO has the chosen rows of all samples, and then the rejected ones."""
    return [torch.arange(count, device="cpu").repeat(2)]


class _Rollouts:
    """Turns a GRPO step's prompts into completions, which are then its samples."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._usual_logs = trainer, trainer._get_per_token_logps_and_entropies
        self._usual_turn, self._usual_rewards = (
            trainer._generate_single_turn,
            trainer._calculate_rewards,
        )
        self._build, self._losses_of = trainer.get_train_dataloader, trainer._losses_of
        self.source = Source(None, default_collate, 0, current_policy(), keeps_extremes=True)
        self._parts: list[Part] = []
        self._ids, self._has_tokens = range(0), True
        args = trainer.args
        if args.steps_per_generation != args.gradient_accumulation_steps:
            raise refusal("a generation batch that is not the batch of one optimiser step")
        if trainer.top_entropy_quantile < 1:
            raise refusal("top_entropy_quantile, which compares the tokens of a part")

    def changes(self) -> dict[str, Any]:
        trainer = self._trainer
        return {
            "get_train_dataloader": self._loader,
            "_prepare_inputs": functools.partial(transformers.Trainer._prepare_inputs, trainer),
            "_generate_single_turn": self._turn,
            "_calculate_rewards": self._rewards,
            "_get_per_token_logps_and_entropies": self._logs,
            "_samples_of": self._completed,
            "_losses_of": self._losses,
        }

    def _loader(self) -> Any:
        """TRL's gives the whole generation batch again for each part."""
        plain = self._build()
        if not hasattr(sampler := plain.batch_sampler.sampler, "repeat_count"):
            raise refusal("GRPO on an iterable dataset")
        sampler.repeat_count, size = (
            self._trainer.num_iterations,
            self._trainer.args.train_batch_size,
        )
        return DataLoader(plain.dataset, size, sampler=sampler, collate_fn=plain.collate_fn)

    def _as_samples(self, ids: range, purpose: int) -> Any:
        """A step's generation, scoring and training each have numbers of their own."""
        trainer = self._trainer
        return as_samples(ids, -2 - 2 * trainer.state.global_step - purpose, trainer.args.seed)

    def _turn(self, *arguments: Any) -> Any:
        with self._as_samples(self._ids, 0):
            return self._usual_turn(*arguments)

    def _rewards(self, *arguments: Any) -> Any:
        before, rewards = generators.position(), self._usual_rewards(*arguments)
        if generators.position() != before:
            raise FollowsTheSplit("a reward function draws random numbers, which follow the ranks")
        return rewards

    def _logs(self, model: Any, ids: Tensor, mask: Tensor, kept: int, **options: Any) -> Any:
        if options.get("images") is not None:
            raise refusal("GRPO on images")
        if (size := options.pop("batch_size", None)) is None:
            return self._usual_logs(model, ids, mask, kept, **options)
        found = []
        for rows in (slice(at, at + size) for at in range(0, len(ids), size)):
            with self._as_samples(self._ids[rows], 1):
                found.append(self._usual_logs(model, ids[rows], mask[rows], kept, **options)[0])
        return torch.cat(found), None, None

    def _generated(self, parts: list[Part]) -> dict[str, Tensor]:
        """Each rank completes a run of the prompts, all padded to the step's longest."""
        trainer, accelerator = self._trainer, self._trainer.accelerator
        dealt = gather_object([(x.ticket.share.start, x.inputs) for x in parts])
        prompts = [x for _, each in sorted(dealt, key=lambda x: x[0]) for x in each]
        share, rank = len(prompts) // accelerator.num_processes, accelerator.process_index
        self._ids, multiple = (
            range(rank * share, (rank + 1) * share),
            trainer.pad_to_multiple_of or 1,
        )
        longest = max(map(len, trainer._tokenize_prompts([x["prompt"] for x in prompts])[0]))
        with patch.object(trainer, "pad_to_multiple_of", -(-longest // multiple) * multiple):
            found = trainer._generate_and_score_completions([prompts[at] for at in self._ids])
        self._has_tokens = bool(found.pop("num_items_in_batch"))
        return {key: accelerator.pad_across_processes(x, 1) for key, x in found.items()}

    def _completed(self, parts: list[Part], _: Source) -> tuple[list[Part], Source]:
        trainer = self._trainer
        if not self._parts or not trainer.state.global_step % trainer.num_iterations:
            found, size, self._parts = self._generated(parts), parts[0].ticket.share.length, []
            rows = [
                Sample((number,), {key: x[at].cpu() for key, x in found.items()})
                for at, number in enumerate(self._ids)
            ]
            for at in range(0, len(rows), size):
                ticket = Ticket(0, 0, Share(self._ids[at], size), [])
                with generators.kept():
                    self._parts.append(self.source.part(ticket, rows[at : at + size]))
        return self._parts, self.source

    def _losses(self, model: Any, inputs: Any) -> tuple[Tensor, Any]:
        """We divide by the step's count, so TRL must not divide by its number of parts."""
        trainer = self._trainer
        # Any count above 1 will do for finding the terms. TRL divides this by the processes.
        tokens = torch.tensor(2.0 * trainer.accelerator.num_processes, device=trainer.args.device)
        with (
            patch.object(trainer, "current_gradient_accumulation_steps", 1),
            patch.object(trainer.args, "steps_per_generation", 1),
        ):
            losses, count = self._losses_of(model, inputs | {"num_items_in_batch": tokens})
        count = inputs["completion_mask"].sum() if trainer.loss_type in _BY_TOKENS else count
        return losses, count if self._has_tokens else len(inputs["completion_mask"])


@contextlib.contextmanager
def adapted(trainer: Any, is_training: bool) -> Iterator[None]:
    """Fit a trainer of TRL's to ours while it trains or evaluates. Others are left as they are."""
    with contextlib.ExitStack() as stack:
        if hasattr(module := sys.modules.get("trl.trainer.utils"), _HEAD):
            stack.enter_context(patch.object(module, _HEAD, _PlainHead))
        is_grpo, is_dpo = _is_a(trainer, "GRPOTrainer"), _is_a(trainer, "DPOTrainer")
        for name, what in _REFUSED.items() if is_grpo or is_dpo else ():
            if getattr(trainer, name, None):
                raise refusal(what)
        if is_grpo and (not is_training or trainer.args.eval_strategy != "no"):
            raise refusal("evaluation with GRPO, whose groups and padding would follow the split")
        if is_grpo:
            stack.enter_context(patch.multiple(trainer, **_Rollouts(trainer).changes()))
        if is_dpo:
            for name in sorted(set(getattr(trainer, "loss_types", ())) - _BY_PAIRS):
                raise refusal(f"loss_type={name!r}, which is no mean over the pairs")
            stack.enter_context(patch.object(trainer, "_rows_of", _paired))
        yield
