"""reprosum's Trainer, and the examples of whole batches."""

import pytest
import torch
from torch.nn import functional

import reprosum.torch as rt
from reprosum.transformers import Trainer
from tests import batches
from tests.batches import transformers
from tests.helpers import ROOT, run_script
from tests.launcher import torchrun

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*pin_memory")]


@pytest.mark.parametrize(("script", "processes", "size"), [("any_split", 3, 7), ("trainer", 2, 3)])
def test_an_example_prints_one_hash_for_any_processes(script, processes, size):
    path = f"examples/{script}.py"
    alone, shared = (
        run_script(path, "12", PYTHONPATH=str(ROOT)),
        torchrun(processes, path, str(size)),
    )
    assert "weights" in alone.splitlines()[-1]
    assert shared.splitlines()[-1] == alone.splitlines()[-1]


def causal():
    texts = torch.randint(60, (29, 7))
    labels = texts.index_fill(1, torch.tensor(0), -100)  # or the usual Trainer would count it
    rows = [{"input_ids": x, "labels": y} for x, y in zip(texts, labels, strict=True)]
    return batches.language_model()[0], rows


def classifier(labels=lambda: torch.randint(2, ()), **config):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=60, num_hidden_layers=1, **sizes, **config)
    model = transformers.BertForSequenceClassification(config)
    return model, [{"input_ids": x, "labels": labels()} for x in torch.randint(60, (29, 7))]


def answerer():
    model, rows = classifier()
    spans = [{"input_ids": x["input_ids"], "start_positions": 1, "end_positions": 4} for x in rows]
    return transformers.BertForQuestionAnswering(model.config), spans


def trained(folder, builder, size, kind=Trainer, resume=None, loss=None, **settings):
    model, rows = batches.built(builder)
    usual = {"num_train_epochs": 2, "learning_rate": 0.01, "use_cpu": True, "save_strategy": "no"}
    split = {"per_device_train_batch_size": size, "gradient_accumulation_steps": 12 // size}
    arguments = transformers.TrainingArguments(folder, **usual | split | settings)
    with rt.reproducible():
        kind(model, arguments, train_dataset=rows, compute_loss_func=loss).train(resume)
    return model


def own_losses(out, labels, **_):
    return functional.cross_entropy(out.logits, labels, reduction="none").square()


CASES = {
    "language model": (causal, {}),
    "bf16 and checkpoints": (causal, {"bf16": True, "activation_checkpointing": True}),
    "label smoothing": (causal, {"label_smoothing_factor": 0.1}),
    "classes": (classifier, {}),
    "regression": (lambda: classifier(lambda: torch.randn(()), num_labels=1), {}),
    "two means": (answerer, {}),
    "own losses": (classifier, {"loss": own_losses}),
}


@pytest.mark.parametrize("name", CASES)
def test_the_weights_do_not_depend_on_the_batch_size_per_device(tmp_path, name):
    builder, settings = CASES[name]
    hashes = {rt.fingerprint(trained(tmp_path, builder, size, **settings)) for size in (12, 4, 1)}
    assert len(hashes) == 1 and rt.fingerprint(batches.built(builder)[0]) not in hashes


@pytest.mark.parametrize("name", ["language model", "label smoothing", "two means"])
def test_the_usual_trainer_agrees_roughly_but_depends_on_the_split(tmp_path, name):
    def without_dropout():
        model, rows = CASES[name][0]()
        for module in model.modules():
            module.p = 0.0
        return model, rows[:24]

    settings = {"optim": "sgd", "learning_rate": 0.5, **CASES[name][1]}
    ours = trained(tmp_path, without_dropout, 4, **settings)
    whole, split = (
        trained(tmp_path, without_dropout, n, transformers.Trainer, **settings) for n in (12, 4)
    )
    torch.testing.assert_close(ours.state_dict(), whole.state_dict(), atol=1e-4, rtol=1e-4)
    assert rt.fingerprint(whole) != rt.fingerprint(split)


def test_a_checkpoint_resumes_with_another_split(tmp_path):
    wanted = trained(tmp_path, causal, 6, save_strategy="steps", save_steps=4)
    resumed = trained(tmp_path / "again", causal, 2, resume=str(tmp_path / "checkpoint-4"))
    assert rt.fingerprint(resumed) == rt.fingerprint(wanted)


def weighted(out, labels, **_):
    return functional.cross_entropy(out.logits, labels, torch.tensor([1.0, 2.0]))


@pytest.mark.parametrize(
    ("settings", "text"),
    [
        ({"loss": weighted}, "not a fixed sum of unweighted means"),
        ({"loss": lambda out, *_, **__: out.logits.mean().square()}, "not a fixed sum"),
        ({"loss": lambda out, *_, **__: out.logits.mean() * len(out.logits)}, "not a fixed sum"),
        ({"dataloader_drop_last": True}, "multiple of 12"),
    ],
)
def test_what_would_depend_on_the_split_is_refused(tmp_path, settings, text):
    with pytest.raises(NotImplementedError, match=text):
        trained(tmp_path, classifier, 4, **settings)
