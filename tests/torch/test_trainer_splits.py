"""Whatever the data and the options, Trainer gives one set of weights for any split, or refuses."""

import dataclasses
import random
from unittest import mock

import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.utils import data

import reprosum.torch as rt
from reprosum.transformers import Trainer, _options, _rehearsal
from tests import tiny_runs
from tests.batches import transformers
from tests.launcher import launch
from tests.tiny_runs import Augmenting, Normed, Stream, bert, llama, padding, rows, trainer, weights

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:This process.*multi-threaded")]


def counting_collator(samples):
    """Its draws follow the number of tokens in the whole part, and come from NumPy."""
    part = padding()(samples)
    is_real = part["attention_mask"].bool()
    noise = np.random.randint(3, 40, int(is_real.sum()))  # noqa: NPY002
    part["input_ids"][is_real] = torch.from_numpy(noise)
    return part


def unseeded():
    return {"accelerator_config": {"use_seedable_sampler": False}}


# The arguments of a run, and what the second of two runs changes besides the split.
SAME = {
    "masking": ((bert, None, padding(True)), {}, {"dataloader_num_workers": 2}),
    "masking with a seed": ((bert, None, padding(True, seed=3)), {}, {}),
    "a counting collator": ((llama, None, counting_collator), {}, {}),
    "augmentation": ((llama, Augmenting()), {}, {"dataloader_num_workers": 2}),
    "a stream": ((llama, Stream()), {}, {"dataloader_num_workers": 2}),
    "grouped keys in bf16": ((), {"bf16": True}, {}),
    "no seedable sampler": ((), unseeded(), {}),
    "out of order": ((), {}, {"dataloader_num_workers": 2, "dataloader_in_order": False}),
}


@pytest.mark.parametrize("name", SAME)
def test_one_set_of_weights(tmp_path, name):
    parts, settings, changed = SAME[name]
    wanted = weights(tmp_path, 1, *parts, **settings)
    assert weights(tmp_path, 4, *parts, **settings | changed) == wanted


def test_the_usual_trainer_masks_other_tokens_in_another_split(tmp_path):
    def labels(kind, size):
        seen = set()

        def note(_, labels, **__):
            seen.update(tuple(x[:5].tolist()) for x in labels)
            return functional.cross_entropy(_.logits.mT, labels)

        weights(tmp_path, size, bert, rows(8), padding(True), kind=kind, compute_loss_func=note)
        return seen

    assert labels(transformers.Trainer, 8) != labels(transformers.Trainer, 4)
    assert labels(Trainer, 8) == labels(Trainer, 4)
    assert len(labels(Trainer, 8)) > 16  # each epoch has masks of its own


@pytest.mark.parametrize("step", [1, 2, 3, 4])
@pytest.mark.parametrize("dataset", [Augmenting, Stream])
def test_resuming_at_any_step_with_other_workers(tmp_path, dataset, step):
    saving = {"save_strategy": "steps", "save_steps": step, "max_steps": 6}
    wanted = weights(tmp_path, 4, llama, dataset(), **saving)
    again = {"resume": str(tmp_path / f"checkpoint-{step}"), "dataloader_num_workers": step % 2}
    assert weights(tmp_path / "again", 2, llama, dataset(), max_steps=6, **again) == wanted


def test_a_streams_short_batch_fills_its_accumulation_and_adds_no_token(tmp_path):
    counting, seen = {"include_num_input_tokens_seen": "non_padding", "max_steps": 3}, set()
    for size in 8, 2:
        run = tiny_runs.trainer(tmp_path, size, llama, Stream(), **counting)
        with mock.patch.object(run, "training_step", wraps=run.training_step) as step:
            run.train()
        assert step.call_count == 3 * run.args.gradient_accumulation_steps
        seen.add(run.state.num_input_tokens_seen)
    assert len(seen) == 1


def test_a_spawned_worker_draws_the_same_numbers(tmp_path):
    spawned = {"dataloader_num_workers": 1, "dataloader_multiprocessing_context": "spawn"}
    parts = llama, Augmenting()
    assert weights(tmp_path, 4, *parts, max_steps=2, **spawned) == weights(
        tmp_path, 4, *parts, max_steps=2
    )


def test_two_ranks():
    assert launch("tests.tiny_runs:results", 2) == [tiny_runs.results(4)] * 2


def token_losses(out, labels, **_):
    return functional.cross_entropy(out.logits[:, :-1].mT, labels[:, 1:], reduction="none")


def counted(out, labels, **_):
    return token_losses(out, labels), (labels[:, 1:] >= 0).sum()


def test_the_evaluations_loss_is_the_mean_over_all_tokens(tmp_path):
    found = [
        trainer(tmp_path, size, compute_loss_func=loss).evaluate(rows())["eval_loss"]
        for size, loss in [(1, None), (8, None), (4, counted)]
    ]
    whole = padding()(rows())
    with torch.no_grad():
        assert found[0] == pytest.approx(float(trainer(tmp_path, 1).model(**whole).loss), 1e-6)
    assert len(set(found)) == 1
    assert trainer(tmp_path, 4).predict(rows()).metrics["test_loss"] == found[0]
    usual = [trainer(tmp_path, n, kind=transformers.Trainer).evaluate(rows()) for n in (1, 8)]
    assert usual[0]["eval_loss"] != usual[1]["eval_loss"]


def test_each_sample_has_its_own_loss_for_the_metrics(tmp_path):
    settings = {
        "include_for_metrics": ["loss"],
        "compute_metrics": lambda x: {"all": str(x.losses)},
    }
    a, b = (trainer(tmp_path, n, **settings).evaluate(rows(5))["eval_all"] for n in (2, 4))
    assert a == b and len(set(a.split())) >= 5


def test_evaluating_on_the_way_changes_no_weight(tmp_path):
    settings = {"eval_strategy": "steps", "eval_steps": 1, "eval_dataset": Augmenting()}
    assert weights(tmp_path, 4, llama, Augmenting(), **settings) == weights(
        tmp_path, 2, llama, Augmenting()
    )


def contrastive(out, labels, **_):
    firsts = out.logits[:, 0]
    return functional.cross_entropy(firsts @ firsts.T, torch.arange(len(firsts)))


def centred_without_gradient(out, labels, **_):
    firsts = out.logits[:, 0]
    return (firsts - firsts.detach().mean(0)).exp().mean()


def mixup(samples):
    part = padding(pad_to_multiple_of=16)(samples)
    part["input_ids"] = part["input_ids"].roll(1, 0) if random.random() < 2 else None
    return part


class OwnGenerator(Augmenting):
    rng = np.random.default_rng(0)

    def __getitem__(self, index):
        return {"input_ids": self.rng.integers(3, 40, 6).tolist()}


def equal_at_first():
    return [{"input_ids": x["input_ids"][:5]} for x in rows(16)] + rows(8)


IN_ORDER = {"train_sampling_strategy": "sequential"}
REFUSED = {
    "contrastive": ({"compute_loss_func": contrastive}, "depend on each other"),
    "detached": ({"compute_loss_func": centred_without_gradient}, "other gradients"),
    "noise": ({"neftune_noise_alpha": 5}, "other gradients, the first being model.embed_tokens"),
    "left": ({"collator": padding(side="left")}, "padding on the left"),
    "left, later": (
        {"collator": padding(side="left"), "dataset": equal_at_first(), **IN_ORDER},
        "step 2",
    ),
    "no count": ({"compute_loss_func": token_losses}, r"divided by \d+ and by \d+"),
    "padding in batch norm": ({"model": lambda: Normed(False)}, "statistics take in the padding"),
    "mixup": ({"collator": mixup}, "mixes the samples"),
    "own generator": ({"dataset": OwnGenerator()}, "the dataset gave two results"),
}


@pytest.mark.parametrize("size", [1, 8])
@pytest.mark.parametrize("name", REFUSED)
def test_what_follows_the_split_is_refused_in_any_split(tmp_path, name, size):
    with pytest.raises(NotImplementedError, match=REFUSED[name][1]):
        weights(tmp_path, size, **REFUSED[name][0])


def test_rehearsals_recur(tmp_path, monkeypatch):
    monkeypatch.setattr(_rehearsal, "EVERY", 3)

    def later_detached(out, labels, **_):
        return (centred_without_gradient if run.state.global_step else counted)(out, labels)

    run = trainer(tmp_path, 4, compute_loss_func=later_detached)
    with pytest.raises(NotImplementedError, match="At step 3"):
        run.train()


def test_rows_of_one_length_need_no_count_and_may_have_noise(tmp_path):
    settings = {"compute_loss_func": token_losses, "neftune_noise_alpha": 5}
    settings["dataset"] = equal_at_first()[:16]
    assert weights(tmp_path, 1, **settings) == weights(tmp_path, 4, **settings)


class Stateful(Normed):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))
        self.history, self.generator = [], torch.Generator().manual_seed(0)
        self.table.weight.register_post_accumulate_grad_hook(lambda _: self.history.append("hook"))

    def forward(self, input_ids, attention_mask, labels):
        self.calls += 1
        self.history.append(float(torch.rand((), generator=self.generator)))
        return super().forward(input_ids, attention_mask, labels)


def test_a_rehearsal_changes_nothing_and_is_rare(tmp_path, monkeypatch):
    def outcome():
        run = trainer(tmp_path, 8, Stateful, rows(16), max_steps=20)
        run.train()
        drawn = random.random(), np.random.rand(), float(torch.rand(()))  # noqa: NPY002
        return rt.fingerprint(run.model), run.model.history, drawn

    held, real = [], _rehearsal._outcome
    monkeypatch.setattr(_rehearsal, "_outcome", lambda *x: held.append(real(*x)) or held[-1])
    wanted = outcome()
    assert len(held) == 2 and held[0].gradients
    monkeypatch.setattr(_rehearsal.Rehearsals, "hold_if_due", lambda *_: None)
    assert outcome() == wanted


def test_a_collator_that_cannot_pad_still_trains_one_sample_at_a_time(tmp_path):
    dataset = [{**x, "labels": x["input_ids"]} for x in rows()]
    assert weights(tmp_path, 1, llama, dataset, transformers.default_data_collator) == weights(
        tmp_path, 4
    )


def test_a_subclasss_own_loader_and_sampler(tmp_path):
    class Weighted(Trainer):
        def get_train_dataloader(self):
            own = torch.Generator().manual_seed(1)
            sampler = data.WeightedRandomSampler(range(1, 18), 12, generator=own)
            size, collate = self.args.train_batch_size, self.data_collator
            plain = data.DataLoader(self.train_dataset, size, sampler=sampler, collate_fn=collate)
            return self.accelerator.prepare(plain)

    wanted = weights(tmp_path, 4, kind=Weighted, save_strategy="steps", save_steps=3)
    assert weights(tmp_path, 1, kind=Weighted, resume=str(tmp_path / "checkpoint-3")) == wanted


def test_every_option_is_known():
    kinds = transformers.TrainingArguments, transformers.trainer_pt_utils.AcceleratorConfig
    assert {x.name for kind in kinds for x in dataclasses.fields(kind)} - _options.KNOWN == set()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("optim", "lomo"),
        ("optim", "adamw_bnb_8bit"),
        ("use_liger_kernel", True),
        ("parallelism_config", object()),
        ("auto_find_batch_size", True),
        ("train_sampling_strategy", "batch_rebalance"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_an_option_is_refused_by_name(tmp_path, name, value):
    run = trainer(tmp_path, 4)
    setattr(run.args, name, value)
    with pytest.raises(NotImplementedError, match=name):
        run.train()


def test_an_option_that_is_not_known_is_refused_only_if_it_is_set(tmp_path, monkeypatch):
    monkeypatch.setattr(_options, "KNOWN", _options.KNOWN - {"adam_beta1"})
    trainer(tmp_path, 8, max_steps=1).train()
    with pytest.raises(NotImplementedError, match="adam_beta1, an option that is newer"):
        trainer(tmp_path, 8, adam_beta1=0.5).train()
