"""Train GPT-2 with Hugging Face's Trainer to one hash, for a global batch of 12.

    python examples/trainer.py 12
    torchrun --nproc-per-node 2 examples/trainer.py 3

The argument is per_device_train_batch_size. Gradient accumulation makes up the rest.
"""

import os
import sys
import tempfile

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

import reprosum.torch as rt
from reprosum.transformers import Trainer  # in place of transformers.Trainer

BATCH, VOCABULARY = 12, 50


def collate(texts: list[torch.Tensor]) -> dict[str, torch.Tensor]:
    tokens = pad_sequence(texts, batch_first=True)
    labels = tokens.masked_fill(tokens == 0, -100)
    return {"input_ids": tokens, "attention_mask": (tokens != 0).long(), "labels": labels}


def main(per_device: int) -> None:
    sizes = {"n_embd": 32, "n_layer": 1, "n_head": 2, "n_positions": 16, "vocab_size": VOCABULARY}
    with rt.reproducible():  # so that the first weights are the same on any machine too
        torch.manual_seed(0)
        config = transformers.GPT2Config(**sizes, eos_token_id=0, bos_token_id=0)
        model = transformers.GPT2LMHeadModel(config)
        texts = [torch.randint(1, VOCABULARY, (n,)) for n in torch.randint(4, 17, (31,)).tolist()]
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=per_device,
            gradient_accumulation_steps=BATCH // per_device // int(os.getenv("WORLD_SIZE", "1")),
            num_train_epochs=2,
            learning_rate=0.01,
            use_cpu=True,
            save_strategy="no",
        )
        trainer = Trainer(model, arguments, collate, texts)
        trainer.train()
    trainer.accelerator.wait_for_everyone()
    if trainer.is_world_process_zero():
        print(f"weights {rt.fingerprint(model)}")


if __name__ == "__main__":
    main(int(sys.argv[1]))
