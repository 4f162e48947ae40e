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


def citations(kind: str, hidden: int, **options: Any) -> Built:
    words, edges = (torch.rand(2700, 1433) < 0.013).float(), torch.randint(2700, (2, 10**4))
    model = getattr(graph_models, kind)(1433, hidden, 2, 7, dropout=0.5, **options)
    return _classifier(model, 2700, words / words.sum(1, keepdim=True).clamp(min=1), edges)


def mlp() -> Built:
    layers = nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 10)
    return _classifier(nn.Sequential(*layers), 128, torch.randn(128, 784))


def _llama_model(width: int, inner: int) -> Any:
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_attention_heads": 4}
    return LlamaForCausalLM(LlamaConfig(vocab_size=8000, num_hidden_layers=4, **sizes))


def llama() -> Built:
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


def _denoiser() -> Changing:
    def block(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
        layers = nn.Conv2d(inputs, outputs, 3, stride, 1), nn.GroupNorm(8, outputs), nn.SiLU()
        return nn.Sequential(*layers)

    up = nn.Sequential(block(64, 64), nn.Upsample(scale_factor=2, mode="bilinear"))
    model = nn.ModuleList([block(3, 32), block(32, 64, 2), up, block(96, 32), nn.Conv2d(32, 3, 1)])

    def loss(images: torch.Tensor, noise: torch.Tensor) -> torch.Tensor:
        fine = model[0](images + noise)
        joined = torch.cat([fine, model[2](model[1](fine))], 1)
        return functional.mse_loss(model[4](model[3](joined)), noise)

    return model, lambda: partial(
        loss, *torch.randn(2, 4, 3, *(2 * torch.randint(12, 25, (2,))).tolist())
    )


def _recommender() -> Changing:
    tables = nn.ModuleList(nn.EmbeddingBag(5000, 32, mode="sum") for _ in range(8))
    top = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 1))

    def loss(bags: list[tuple[torch.Tensor, ...]], clicks: torch.Tensor) -> torch.Tensor:
        rows = torch.stack([table(*bag) for table, bag in zip(tables, bags, strict=True)], 1)
        scores = top((rows @ rows.mT).flatten(1))
        return functional.binary_cross_entropy_with_logits(scores, clicks)

    def batch() -> Loss:
        sizes = torch.randint(1, 20, (8, 256))
        bags = [(torch.randint(5000, (int(n.sum()),)), n.cumsum(0) - n) for n in sizes]
        return partial(loss, bags, torch.rand(256, 1).round())

    return nn.ModuleList([tables, top]), batch


def _speech() -> Changing:
    front, recurrent, head = nn.Conv1d(40, 96, 5, 2), nn.GRU(96, 96), nn.Linear(96, 30)

    def loss(sound: torch.Tensor, letters: torch.Tensor) -> torch.Tensor:
        scores = head(recurrent(front(sound).relu().permute(2, 0, 1))[0]).log_softmax(2)
        return functional.ctc_loss(scores, letters, (len(scores),) * 8, (12,) * 8)

    return nn.ModuleList([front, recurrent, head]), lambda: partial(
        loss, torch.randn(8, 40, int(torch.randint(80, 160, ()))), torch.randint(1, 30, (8, 12))
    )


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
    ("U-Net step, 4 images of 24 to 48 pixels a side", 2.5, _denoiser),
    ("recommender step, 8 tables, 256 bags of 1 to 19 rows", 2.5, _recommender),
    ("speech step, GRU and CTC, 8 x 80 to 160 frames", 2.5, _speech),
]
_FIXED: list[tuple[str, float, Callable[[], Built]]] = [
    ("GCN step, the size of Cora", 1, partial(citations, "GCN", 16)),
    ("GAT step, the size of Cora", 1, partial(citations, "GAT", 64, heads=8)),
    ("MLP step, 784-256-128-10, batch 128", 2, mlp),
    ("Llama step, 4 layers, 256 wide, batch 8 x 128", 2, llama),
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
