"""Whole training runs on a Loader, each of which returns a hash."""

# ruff: noqa: NPY002
import random

import numpy as np
import torch
import torch_geometric.data as graphs
from torch import nn
from torch.nn import functional
from torch_geometric import nn as graph_layers

import reprosum.torch as rt


class Noisy:
    """Each sample draws from all three global generators."""

    def __init__(self, count=13):
        self.count, self.read = count, []

    def __len__(self):
        return self.count

    def __getitem__(self, at):
        self.read.append(at)
        noise = torch.rand(()).item(), random.random(), np.random.random()
        return torch.tensor([at, *noise], dtype=torch.float64)


def _texts():
    return [torch.randint(1, 20, (int(n),)) for n in torch.randint(3, 9, (13,))]


def _masked(texts):
    """It draws for each sample, as a masking collator does."""
    tokens = [x.masked_fill(torch.rand(len(x)) < 0.3, 20) for x in texts]
    return [nn.utils.rnn.pad_sequence(x, batch_first=True) for x in (tokens, texts)]


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.last = nn.Embedding(21, 8), nn.Linear(8, 21)
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.2, batch_first=True)
        self.data, self.options = _texts(), {"collate_fn": _masked}

    def forward(self, tokens):
        return self.last(self.layer(self.words(tokens), src_key_padding_mask=tokens == 0))

    def add_terms(self, batch, step):
        for tokens, labels in step:
            losses = functional.cross_entropy(
                self(tokens).mT, labels, ignore_index=0, reduction="none"
            )
            batch.backward(losses, count=(labels != 0).sum())


class Graphs(nn.Module):
    """GATConv adds a loop to each node, and drops some of the edges' weights."""

    def __init__(self):
        super().__init__()
        self.layer, self.last = graph_layers.GATConv(3, 4, 2, dropout=0.3), nn.Linear(8, 3)
        self.options, self.data = (
            {},
            [
                graphs.Data(
                    torch.randn(n, 3), torch.randint(n, (2, 3 * n)), y=torch.randint(3, (1,))
                )
                for n in torch.randint(9, 15, (13,)).tolist()
            ],
        )

    def forward(self, part):
        x = functional.dropout(self.layer(part.x, part.edge_index), 0.3)
        return self.last(graph_layers.global_mean_pool(x, part.batch))

    def add_terms(self, batch, step):
        for part in step:
            batch.backward(functional.cross_entropy(self(part), part.y, reduction="none"))


class Contrastive(nn.Module):
    def __init__(self, norm=nn.LayerNorm):
        super().__init__()
        self.images = nn.Sequential(nn.Linear(6, 8), norm(8), nn.Dropout(0.2), nn.Linear(8, 4))
        self.texts, self.log_scale = nn.Linear(5, 4), nn.Parameter(torch.tensor(1.0))
        self.options, self.data = {}, [(torch.randn(6), torch.randn(5)) for _ in range(13)]

    def forward(self, part):
        return self.images(part[0]), self.texts(part[1])

    def losses(self, images, texts):
        logits = self.log_scale.exp() * functional.normalize(images) @ functional.normalize(texts).T
        own = torch.arange(len(logits))
        return sum(functional.cross_entropy(x, own, reduction="none") for x in (logits, logits.T))

    def add_terms(self, batch, step):
        batch.backward_jointly(step, self, self.losses)


class Experts(nn.Module):
    """Each token goes to one expert, and a loss over the whole batch balances their loads."""

    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(4, 3), nn.ModuleList(nn.Linear(4, 4) for _ in "abc")
        self.options, self.data = {}, [(torch.randn(5, 4), torch.randn(5, 4)) for _ in range(13)]

    def forward(self, part):
        tokens, chances = part[0].flatten(0, 1), self.router(part[0]).softmax(-1)
        gates, choices = chances.flatten(0, 1).max(-1)
        out = torch.zeros_like(tokens)
        for number, expert in enumerate(self.experts):
            own = (choices == number).nonzero()[:, 0]
            out = out.index_add(0, own, expert(tokens[own]) * gates[own, None])
        errors = (out.view_as(part[1]) - part[1]).square().mean((1, 2))
        return errors, chances.mean(1), functional.one_hot(choices, 3).view(-1, 5, 3).sum(1)

    @staticmethod
    def losses(errors, chances, loads):
        return errors + 3 * (chances.mean(0) * loads.sum(0) / loads.sum()).sum()

    def add_terms(self, batch, step):
        batch.backward_jointly(step, self, self.losses)


MODELS = Text, Graphs, Contrastive, Experts


def built(kind):
    with rt.reproducible():
        torch.manual_seed(0)
        return kind()


def train(model, optimiser, steps=(0, 3), group=None, **options):
    """The third step is the short one at the end of the epoch."""
    loader = rt.Loader(model.data, 6, seed=5, group=group, **model.options, **options)
    with rt.reproducible():
        for step in loader.steps(*steps):
            with rt.global_batch(model, group) as batch:
                model.add_terms(batch, step)
            optimiser.step()
    return rt.fingerprint([model, batch.loss])


def trained(kind, prepare=lambda _: None, **options):
    prepare(model := built(kind))
    return train(model, torch.optim.AdamW(model.parameters(), 0.01), **options)
