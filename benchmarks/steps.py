"""Training steps and decoding of the sizes that most programs have."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks import mode
from benchmarks.harness import Call
from tests import models
from tests.models import graph_models

Loss = Callable[[], torch.Tensor]
Built = tuple[nn.Module, Loss]
Changing = tuple[nn.Module, Callable[[], Loss]]  # the second draws a batch
STEPS = 12


def _classifier(model: nn.Module, rows: int, *given: torch.Tensor) -> Built:
    labels = torch.randint(7, (rows,))
    return model, lambda: functional.cross_entropy(model(*given), labels)


def _citations(kind: str, hidden: int, **options: Any) -> Built:
    words, edges = (torch.rand(2700, 1433) < 0.013).float(), torch.randint(2700, (2, 10**4))
    model = getattr(graph_models, kind)(1433, hidden, 2, 7, dropout=0.5, **options)
    return _classifier(model, 2700, words / words.sum(1, keepdim=True).clamp(min=1), edges)


def mlp() -> Built:
    layers = nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 10)
    return _classifier(nn.Sequential(*layers), 128, torch.randn(128, 784))


def _llama_model(width: int, inner: int) -> Any:
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_attention_heads": 4}
    return LlamaForCausalLM(LlamaConfig(vocab_size=8000, num_hidden_layers=4, **sizes))


def _llama() -> Built:
    model = _llama_model(256, 688)
    tokens = torch.randint(8000, (8, 128))
    return model, lambda: model(tokens, labels=tokens).loss


def _molecules() -> Changing:
    model = graph_models.GIN(16, 96, 4, 7, norm="batch_norm")

    def batch() -> Loss:
        sizes, labels = torch.randint(9, 31, (32,)), torch.randint(7, (32,))
        molecule = torch.arange(32).repeat_interleave(sizes)
        atoms, owner = torch.randn(len(molecule), 16), molecule.repeat(2)
        bonds = torch.randint(1000, (2, len(owner))) % sizes[owner]
        bonds += (sizes.cumsum(0) - sizes)[owner]
        return lambda: functional.cross_entropy(
            torch.zeros(32, 7).index_add(0, molecule, model(atoms, bonds)), labels
        )

    return model, batch


def _subgraphs() -> Changing:
    model = graph_models.GAT(100, 64, 3, 7, heads=4, dropout=0.5)

    def batch() -> Loss:
        nodes = int(torch.randint(2300, 2900, ()))
        edges = torch.randint(nodes, (2, 3 * nodes))
        return _classifier(model, nodes, torch.randn(nodes, 100), edges)[1]

    return model, batch


def _sentences() -> Changing:
    model = models.bert_model(96, 3, 2000)

    def batch() -> Loss:
        given = models.bert_batch(8, int(torch.randint(12, 51, ())), 2000)
        return lambda: model(**given).loss

    return model, batch


def changing_steps(build: Callable[[], Changing]) -> Call:
    """Return a call that takes STEPS steps, each on a batch of its own."""
    torch.manual_seed(0)
    model, batch = build()
    losses, optimiser = [batch() for _ in range(STEPS)], torch.optim.AdamW(model.parameters())
    return lambda: [models.step(model, loss, optimiser) for loss in losses]


def decoding() -> Call:
    """Return a call that generates STEPS tokens."""
    torch.manual_seed(0)
    model, prompt = _llama_model(320, 864).eval(), torch.randint(8000, (1, 8))
    lengths = {"min_new_tokens": STEPS, "max_new_tokens": STEPS}
    return partial(model.generate, prompt, do_sample=False, pad_token_id=0, **lengths)


def _normed(inputs: int, outputs: int, side: int, stride: int = 1, groups: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, side, stride, side // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class _Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        first, second = _normed(inputs, outputs, 3, stride), _normed(outputs, outputs, 3)
        self.long = nn.Sequential(first, nn.ReLU(), second)
        self.short = _normed(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (self.long(x) + self.short(x)).relu()


def _on_images(layers: list[nn.Module], width: int) -> Built:
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10))
    return _classifier(model, 16, torch.randn(16, 3, 64, 64))


def _resnet() -> Built:
    widths = 64, 64, 64, 128, 128, 256, 256, 512, 512
    stem = _normed(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    return _on_images([*stem, *map(_Residual, widths, widths[1:])], 512)


def _separable() -> Built:
    layers = [_normed(3, 32, 3, 2), nn.ReLU()]
    for width, stride in (32, 1), (64, 2), (128, 2):
        depthwise, pointwise = _normed(width, width, 3, stride, width), _normed(width, 2 * width, 1)
        layers += depthwise, nn.ReLU(), pointwise, nn.ReLU()
    return _on_images(layers, 256)


def _lstm() -> Built:
    model, x = nn.LSTM(256, 256, 2), torch.randn(50, 32, 256)
    return model, lambda: model(x)[0].square().mean()


_CHANGING: list[tuple[str, float, Callable[[], Changing]]] = [
    ("GIN step, batch norm, 32 molecules of 9 to 30 atoms", 1.8, _molecules),
    ("GAT step, subgraphs of about 2,600 nodes", 1.3, _subgraphs),
    ("BERT step, 3 layers, 96 wide, 8 x 12 to 50 tokens", 1.8, _sentences),
]
_FIXED: list[tuple[str, float, Callable[[], Built]]] = [
    ("GCN step, the size of Cora", 1, partial(_citations, "GCN", 16)),
    ("GAT step, the size of Cora", 1, partial(_citations, "GAT", 64, heads=8)),
    ("MLP step, 784-256-128-10, batch 128", 2, mlp),
    ("Llama step, 4 layers, 256 wide, batch 8 x 128", 2, _llama),
    ("ResNet-18 step, 16 images of 64 x 64", 3, _resnet),
    ("depthwise-separable step, the same images", 2.5, _separable),
    ("LSTM step, 2 layers, 256 wide, batch 32 x 50", 2.5, _lstm),
]
# Each row's name, its target, what builds its call, and how many steps that takes.
ROWS: list[tuple[str, float, Callable[[], Call], int]] = [
    *((name, target, partial(changing_steps, x), STEPS) for name, target, x in _CHANGING),
    ("a token from a Llama, 4 layers, 320 wide", 1.6, decoding, STEPS),
    *((name, target, partial(mode.training_step, x), 1) for name, target, x in _FIXED),
]


def _run(name: str, target: float, build: Callable[[], Call], steps: int) -> None:
    mode.race(name, build(), target, steps)


RUNS = {f"steps: {row[0]}": partial(_run, *row) for row in ROWS}
