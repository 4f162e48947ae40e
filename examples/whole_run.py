"""Train a small masked language model for 20 steps, to one stored trace however it is run.

    CHECK="-m reprosum run --every step --expect examples/whole_run.trace examples/whole_run.py"
    python $CHECK
    torchrun --nproc-per-node 2 $CHECK --part-size 3 --workers 2
    python $CHECK --stop 7 --checkpoint saved.pt
    torchrun --nproc-per-node 3 $CHECK --checkpoint saved.pt

With --plain, it trains the same first weights on the same data by torch's own arithmetic.
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional

import reprosum.torch as rt

TEXT = (
    "Adding floats in another order gives another sum. So a run on two cards is not the run on "
    "one. An exact sum has no order, and is rounded once. Each step follows from its number."
)
PADDING, MASK, LETTERS, LONGEST = 0, 1, 128, 24


class MaskedText:
    """Each sample is a stretch of the text, of a random length and with some letters hidden."""

    def __len__(self) -> int:
        return len(TEXT) - LONGEST

    def __getitem__(self, start: int) -> tuple[Tensor, Tensor]:
        length = int(torch.randint(8, LONGEST + 1, ()))
        letters = torch.tensor(list(TEXT[start : start + length].encode()))
        is_hidden = torch.rand(length) < 0.3
        return letters.masked_fill(is_hidden, MASK), letters.masked_fill(~is_hidden, PADDING)


def padded(samples: list[tuple[Tensor, Tensor]]) -> list[Tensor]:
    columns = zip(*samples, strict=True)
    return [nn.utils.rnn.pad_sequence(list(x), batch_first=True) for x in columns]


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.letters, self.places = nn.Embedding(LETTERS, 32), nn.Embedding(LONGEST, 32)
        self.layer = nn.TransformerEncoderLayer(32, 4, 64, dropout=0.1, batch_first=True)
        self.guess = nn.Linear(32, LETTERS)

    def forward(self, letters: Tensor, hidden: Tensor) -> Tensor:
        """Return the loss of each hidden letter."""
        x = self.letters(letters) + self.places.weight[: letters.shape[1]]
        logits = self.guess(self.layer(x, src_key_padding_mask=letters == PADDING))
        is_hidden = hidden != PADDING
        return functional.cross_entropy(logits[is_hidden], hidden[is_hidden], reduction="none")


def main(given: argparse.Namespace) -> None:
    with rt.reproducible():
        torch.manual_seed(0)
        model = Model()
    optimiser, start = torch.optim.AdamW(model.parameters(), 0.01), 0
    if given.checkpoint and os.path.exists(given.checkpoint):
        start, weights, moments = torch.load(given.checkpoint)
        model.load_state_dict(weights)
        optimiser.load_state_dict(moments)
    loader = rt.Loader(
        MaskedText(), 16, part_size=given.part_size, collate_fn=padded, num_workers=given.workers
    )
    for step in loader.steps(start, given.stop):
        if given.plain:
            optimiser.zero_grad()
            (loss := torch.cat([model(*part) for part in step]).mean()).backward()
        else:
            with rt.global_batch(model) as batch:
                for part in step:
                    batch.backward(model(*part))
            loss = batch.loss
        optimiser.step()
    if not dist.is_initialized() or dist.get_rank() == 0:
        print(f"step {given.stop}: loss {loss:.6f}, weights {rt.fingerprint(model)}")
        if given.checkpoint:
            torch.save([given.stop, model.state_dict(), optimiser.state_dict()], given.checkpoint)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--part-size", type=int)
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--stop", type=int, default=20)
    parser.add_argument("--checkpoint", help="resume from this file if it exists, and save to it")
    parser.add_argument("--plain", action="store_true")
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    main(parser.parse_args())
    if dist.is_initialized():
        dist.barrier()  # gloo aborts if Python exits while its threads still hold a tensor
        dist.destroy_process_group()
