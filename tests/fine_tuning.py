"""TRL's trainers, Accelerate and Lightning, each of which returns a hash of its weights.

With `python -m tests.fine_tuning SIZE NAME...` it prints those, as under torchrun.
"""

import os
import sys
import tempfile

import accelerate
import datasets
import lightning
import peft
import tokenizers
import torch
import transformers
import trl

import reprosum.torch as rt
from reprosum.transformers import Trainer
from tests import runs

BATCH, WORDS = 4, ["<pad>", "<end>", *"abcdefgh"]
TEXTS = [" ".join(WORDS[2 + (at * n) % 8] for n in range(1 + at * 5 % 7)) for at in range(1, 25)]


def tokenizer():
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({x: at for at, x in enumerate(WORDS)}, "<pad>")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token=" <end>".strip()
    )


def language_model():
    with rt.reproducible():
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
        config = transformers.LlamaConfig(
            **sizes,
            vocab_size=len(WORDS),
            num_hidden_layers=1,
            attention_dropout=0.1,
            pad_token_id=0,
            eos_token_id=1,
            bos_token_id=None,
        )
        return transformers.LlamaForCausalLM(config)


def length_and_letters(completions, **_):
    return [x.count("a") - len(x) / 10 for x in completions]


def trl_trainer(name, size, ours=True, extra=None, **options):
    columns, given = {"prompt": [f"{x} " for x in TEXTS[:8]]}, {"processing_class": tokenizer()}
    if name == "SFT":
        columns["completion"] = TEXTS[8:16]
    elif name == "DPO":
        columns |= {"chosen": TEXTS[8:16], "rejected": TEXTS[16:]}
        given["ref_model"] = language_model()
    else:
        given["reward_funcs"] = length_and_letters
        options = {"num_generations": 2, "max_completion_length": 5, **options}
    steps = BATCH // size // int(os.environ.get("WORLD_SIZE", 1))
    settings = {
        "max_steps": 2,
        "learning_rate": 0.01,
        "bf16": False,
        "disable_tqdm": True,
    } | options
    args = getattr(trl, f"{name}Config")(
        tempfile.gettempdir(),
        per_device_train_batch_size=size,
        per_device_eval_batch_size=size,
        gradient_accumulation_steps=steps,
        use_cpu=True,
        save_strategy="no",
        **settings,
    )
    kind, data = getattr(trl, f"{name}Trainer"), datasets.Dataset.from_dict(columns)
    kind = type(name, (Trainer, kind), {}) if ours else kind
    with rt.reproducible():
        data = {"train_dataset": data} | ({} if name == "GRPO" else {"eval_dataset": data})
        return kind(model=language_model(), args=args, **data, **given | (extra or {}))


def by_trl(name, size, **options):
    (trainer := trl_trainer(name, size, **options)).train()
    assert rt.fingerprint(trainer.model) != rt.fingerprint(language_model())
    rest = list(trainer._logs["completion"]) if name == "GRPO" else trainer.evaluate()["eval_loss"]
    return rt.fingerprint([trainer.model, rest])


def with_lora():
    return {"peft_config": peft.LoraConfig(r=2, lora_dropout=0.1, task_type="CAUSAL_LM")}


def loader_of(model, size):
    return rt.Loader(model.data, 6, seed=5, part_size=size, **model.options)


@rt.reproducible()
def by_accelerate(size):
    accelerator, own = accelerate.Accelerator(cpu=True), runs.built(runs.Text)
    model, optimiser = accelerator.prepare(own, torch.optim.AdamW(own.parameters(), 0.01))
    for step in loader_of(own, size).steps(0, 4):
        with rt.global_batch(model) as batch:
            runs.Text.add_terms(model, batch, step)
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
    return rt.fingerprint(own)


class Module(lightning.LightningModule):
    def __init__(self, is_automatic=False):
        super().__init__()
        self.model, self.automatic_optimization = runs.built(runs.Text), is_automatic

    def training_step(self, step):
        with rt.global_batch(self) as batch:
            self.model.add_terms(batch, step)
        if not self.automatic_optimization:
            torch.nn.utils.clip_grad_norm_(self.parameters(), 1.0)
            self.optimizers().step()
        self.log("loss", batch.loss)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.01)


@rt.reproducible()
def by_lightning(size, steps=4, start=None, end=None, is_automatic=False):
    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    ranks, module = int(os.environ.get("WORLD_SIZE", 1)), Module(is_automatic)
    trainer = lightning.Trainer(accelerator="cpu", devices=ranks, max_steps=steps, **quiet)
    trainer.fit(module, loader_of(module.model, size), ckpt_path=start)
    if end:
        trainer.save_checkpoint(end)
    return rt.fingerprint(module.model)


def hash_of(name, size):
    loops = {"Accelerate": by_accelerate, "Lightning": by_lightning}
    return loops[name](size) if name in loops else by_trl(name, size)


if __name__ == "__main__":
    found = [hash_of(name, int(sys.argv[1])) for name in sys.argv[2:]]
    if os.environ.get("RANK", "0") == "0":
        print("\n", *found)
    torch.distributed.barrier()
