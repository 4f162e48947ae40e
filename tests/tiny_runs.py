"""Tiny runs of Trainer on rows of unequal length, for one process or several."""

import os
import random
import tempfile
import warnings

import numpy as np
import tokenizers
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.utils import data

import reprosum.torch as rt
from reprosum.transformers import Trainer
from tests import batches
from tests.batches import transformers

BATCH, WORDS = 8, 40
SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "vocab_size": WORDS}


def tokenizer(**options):
    words = ["[PAD]", "[MASK]", "[UNK]", *map(str, range(3, WORDS))]
    table = tokenizers.models.WordLevel({x: at for at, x in enumerate(words)}, "[UNK]")
    special = {"pad_token": "[PAD]", "mask_token": "[MASK]", "unk_token": "[UNK]"}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(table), **special, **options
    )


def rows(count=17):
    rng = np.random.default_rng(0)
    return [{"input_ids": rng.integers(3, WORDS, n).tolist()} for n in rng.integers(5, 16, count)]


def padding(mlm=False, side="right", **options):
    own = tokenizer(padding_side=side)
    return transformers.DataCollatorForLanguageModeling(own, mlm, mlm_probability=0.4, **options)


def llama():
    config = transformers.LlamaConfig(**SIZES, num_attention_heads=4, num_key_value_heads=2)
    return transformers.LlamaForCausalLM(config)


def bert():
    return transformers.BertForMaskedLM(transformers.BertConfig(**SIZES, num_attention_heads=2))


class Normed(nn.Module):
    """It pools the tokens before its batch norm, or after it."""

    def __init__(self, pools_first=True):
        super().__init__()
        self.table, self.norm = nn.Embedding(WORDS, 4), nn.BatchNorm1d(4)
        self.pools_first = pools_first

    def forward(self, input_ids, attention_mask, labels):
        x, mask = self.table(input_ids).mT, attention_mask[:, None]
        x = self.norm((x * mask).sum(2)) if self.pools_first else (self.norm(x) * mask).sum(2)
        return {"loss": functional.cross_entropy(x, input_ids[:, 0] % 4), "logits": x}


def augmented(row):
    draws = [int(torch.randint(3, WORDS, ())), random.randrange(3, WORDS)]
    draws.append(int(np.random.randint(3, WORDS)))  # noqa: NPY002
    return {"input_ids": draws + row["input_ids"][: random.randrange(3, 9)]}


class Augmenting(data.Dataset):
    def __init__(self):
        self.rows = rows()

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return augmented(self.rows[index])


class Stream(data.IterableDataset):
    """Nine rows, which it shares out among the workers."""

    def __iter__(self):
        worker = data.get_worker_info()
        return map(augmented, rows(9)[worker.id :: worker.num_workers] if worker else rows(9))


def trainer(folder, size, model=llama, dataset=None, collator=None, kind=Trainer, **settings):
    """The settings are TrainingArguments', but for those that Trainer itself takes."""
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    own = {
        x: settings.pop(x, None) for x in ("eval_dataset", "compute_loss_func", "compute_metrics")
    }
    usual = {"max_steps": 4, "learning_rate": 0.01, "use_cpu": True, "save_strategy": "no"}
    usual |= {"per_device_train_batch_size": size, "per_device_eval_batch_size": size}
    usual |= {"gradient_accumulation_steps": BATCH // size // ranks, "disable_tqdm": True}
    arguments = transformers.TrainingArguments(
        folder, dataloader_pin_memory=False, **usual | settings
    )
    dataset = rows() if dataset is None else dataset
    return kind(batches.built(model), arguments, collator or padding(), dataset, **own)


def weights(folder, size, *parts, resume=None, **settings):
    run = trainer(folder, size, *parts, **settings)
    with rt.reproducible():  # for the usual Trainer
        run.train(resume)
    return rt.fingerprint(run.model)


class Gathering(Trainer):
    """It logs something of each sample over all ranks, as TRL's trainers do."""

    def compute_loss(self, model, inputs, *arguments, **options):
        self.accelerator.gather_for_metrics(inputs["attention_mask"].sum(1))
        return super().compute_loss(model, inputs, *arguments, **options)


def first_labels(predictions):
    return {"firsts": str(predictions.label_ids[:, 0].tolist())}


def results(size=None):
    """What must not depend on the number of ranks."""
    if dist.is_initialized():
        rank, ranks = str(dist.get_rank()), str(dist.get_world_size())
        os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=ranks, LOCAL_WORLD_SIZE=ranks)
    size, own_batches = size or 2, {"accelerator_config": {"dispatch_batches": False}}
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        evaluator = trainer(folder, size, bert, None, padding(True), compute_metrics=first_labels)
        metrics = evaluator.evaluate(rows(11))
        return {
            "evaluation": (metrics["eval_loss"], metrics["eval_firsts"]),
            "stream": weights(folder, size, llama, Stream(), **own_batches),
            "lengths": weights(folder, size, train_sampling_strategy="group_by_length"),
            "collective": [weights(folder, size, llama, rows(n), kind=Gathering) for n in (9, 11)],
            "batch norm": weights(
                folder,
                BATCH // dist.get_world_size() if dist.is_initialized() else BATCH,
                Normed,
                rows(11),
            ),
        }
