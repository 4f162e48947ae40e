"""Train a small language model to one hash, however its batch of 12 is split.

    python examples/any_split.py 12
    torchrun --nproc-per-node 3 examples/any_split.py 2

The argument is the most samples that a process takes at once.
"""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

import reprosum.torch as rt

BATCH, STEPS, VOCABULARY, PADDING = 12, 4, 50, 0


class LanguageModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words = nn.Embedding(VOCABULARY, 32)
        self.positions = nn.Parameter(torch.randn(16, 32))
        self.layer = nn.TransformerEncoderLayer(32, 4, 64, dropout=0.1, batch_first=True)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        length = tokens.shape[1]
        mask = nn.Transformer.generate_square_subsequent_mask(length)
        x = self.layer(self.words(tokens) + self.positions[:length], mask, is_causal=True)
        return x @ self.words.weight.T


def main(part_size: int) -> None:
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    with rt.reproducible():
        torch.manual_seed(0)
        lengths = torch.randint(4, 17, (STEPS * BATCH,)).tolist()
        texts = [torch.randint(1, VOCABULARY, (length,)) for length in lengths]
        model = LanguageModel()
        optimiser = torch.optim.AdamW(model.parameters(), 0.01)
        for step in range(STEPS):
            parts = torch.arange(step * BATCH, (step + 1) * BATCH).split(part_size)
            with rt.global_batch(model) as batch:
                for ids in parts[rank::ranks]:
                    tokens = nn.utils.rnn.pad_sequence([texts[at] for at in ids], batch_first=True)
                    labels = tokens[:, 1:]
                    with rt.samples(ids, step=step, ragged=True):
                        logits = model(tokens[:, :-1])
                    losses = functional.cross_entropy(
                        logits.mT, labels, ignore_index=PADDING, reduction="none"
                    )
                    batch.backward(losses, count=(labels != PADDING).sum())
            optimiser.step()
    if rank == 0:
        print(f"loss {batch.loss:.6f}, weights {rt.fingerprint(model)}")
    if dist.is_initialized():
        dist.barrier()  # gloo aborts if Python exits while its threads still hold a tensor
        dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]))
