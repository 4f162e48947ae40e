"""Calls and training steps of the sizes that most programs have, on tensors."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

import reprosum as rs
from benchmarks import mode, products, scatters, sums
from benchmarks.harness import Case, Race, array, draw, tensor
from tests.models import graph_models

Built = tuple[nn.Module, Callable[[], torch.Tensor]]


def _on_tensors(race: Race, function: Any, operands: Any, *options: Any) -> Race:
    ours = partial(function, *map(tensor, operands), *options)
    return Race(ours, race.peers, lambda out: race.check(array(out)))


def _sum(shape: tuple[int, ...], axis: int | None = None) -> Race:
    race = sums.total(shape, axis, np.float32, "normal", None)
    return _on_tensors(race, rs.sum, [draw("normal", shape, np.float32)], axis)


def _matmul(rows: int, length: int, columns: int, dtype: str = "f4") -> Race:
    operands = products.normal((rows, length), (length, columns), dtype)
    return _on_tensors(products.multiply(operands), rs.matmul, operands())


_scatter = partial(scatters.scatter, dtype=np.float32)
_CALLS: list[tuple[str, float, Callable[[], Race]]] = [
    ("scatter 1e4 x 16 into 2,700", 1, partial(_scatter, 1e4, 16, 2700)),
    ("scatter 1e4 x 64 into 2,700", 1, partial(_scatter, 1e4, 64, 2700)),
    ("scatter 4,000 x 128 into 2,000", 1.3, partial(_scatter, 4000, 128, 2000)),
    ("scatter 2,000 x 128 into 128, sorted", 1.3, partial(_scatter, 2000, 128, 128, sort=True)),
    ("scatter 1e4 into 2,700", 1.5, partial(_scatter, 1e4, 1, 2700)),
    ("scatter 1e5 into 1e4", 1, partial(_scatter, 1e5, 1, 1e4)),
    ("scatter float64, 5e4 x 3 into 2,000", 1, partial(_scatter, 5e4, 3, 2000, dtype=np.float64)),
    ("scatter 4,096 x 256 into 30,000", 1.2, partial(_scatter, 4096, 256, 30000)),
    ("scatter in place, 1,000 into 1e6", 4, partial(scatters.update, 10**6, 1000)),
    ("sum of 1e3", 3, partial(_sum, (1000,))),
    ("sum of 1e6", 2, partial(_sum, (10**6,))),
    *((f"sum of 512 x 768, axis {axis}", 3, partial(_sum, (512, 768), axis)) for axis in (0, 1)),
    ("matmul 32 x 64 x 64", 4, partial(_matmul, 32, 64, 64)),
    ("matmul 128 x 256 x 256", 3, partial(_matmul, 128, 256, 256)),
    ("matmul 4096 x 3 x 64", 4, partial(_matmul, 4096, 3, 64)),
    ("matmul 1 x 768 x 3072", 1.5, partial(_matmul, 1, 768, 3072)),
    ("matmul 1024^3", 2.5, partial(_matmul, 1024, 1024, 1024)),
    ("matmul float64, 128^3", 8, partial(_matmul, 128, 128, 128, "f8")),
]
CASES = [Case(f"everyday {name}", target, build) for name, target, build in _CALLS]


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


def _llama() -> Built:
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 256, "intermediate_size": 688, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=8000, num_hidden_layers=4, **sizes))
    tokens = torch.randint(8000, (8, 128))
    return model, lambda: model(tokens, labels=tokens).loss


def _molecules() -> Built:
    model, atoms = graph_models.GIN(16, 64, 4, 7, norm="batch_norm"), torch.randn(2560, 16)
    molecule, labels = torch.arange(2560) // 20, torch.randint(7, (128,))
    bonds = torch.randint(20, (2, 5120)) + 20 * (torch.arange(5120) // 40)
    return model, lambda: functional.cross_entropy(
        torch.zeros(128, 7).index_add(0, molecule, model(atoms, bonds)), labels
    )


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


_STEPS: list[tuple[str, float, Callable[[], Built]]] = [
    ("GCN step, the size of Cora", 1, partial(_citations, "GCN", 16)),
    ("GAT step, the size of Cora", 1, partial(_citations, "GAT", 64, heads=8)),
    ("MLP step, 784-256-128-10, batch 128", 2, mlp),
    ("Llama step, 4 layers, 256 wide, batch 8 x 128", 2, _llama),
    ("GIN step, batch norm, 128 molecules of 20 atoms", 2.5, _molecules),
    ("ResNet-18 step, 16 images of 64 x 64", 3, _resnet),
    ("depthwise-separable step, the same images", 3, _separable),
    ("LSTM step, 2 layers, 256 wide, batch 32 x 50", 5, _lstm),
]
RUNS = {
    f"everyday {name}": partial(mode.race_training, f"everyday {name}", build, target)
    for name, target, build in _STEPS
}
