"""The mode's common ops on tiny tensors, which shows what a call costs apart from its work."""

from functools import partial
from typing import Any

import torch
from torch.nn import functional

from benchmarks import mode

CALLS = 200
_INDEX = torch.tensor([0, 2, 2, 1])
# Each takes a matrix of 4 x 16.
_OPS: dict[str, Any] = {
    "sum": torch.sum,
    "linear": lambda x: functional.linear(x, x),
    "layer_norm": lambda x: functional.layer_norm(x, (16,)),
    "softmax": lambda x: x.softmax(1),
    "gelu": functional.gelu,
    "dropout": functional.dropout,
    "embedding": partial(functional.embedding, _INDEX),
    "cross_entropy": lambda x: functional.cross_entropy(x, _INDEX),
    "index_add": lambda x: x.index_add(0, _INDEX, x),
}


def _forward(function: Any) -> Any:
    return partial(function, torch.randn(4, 16))


def _both_ways(function: Any) -> Any:
    x = torch.randn(4, 16, requires_grad=True)
    upstream = torch.randn_like(function(x))
    return lambda: torch.autograd.grad(function(x), x, upstream)


def _run(name: str, build: Any, function: Any) -> None:
    call = build(function)
    mode.race(name, lambda: [call() for _ in range(CALLS)], 3, CALLS, 0.1)


RUNS = {
    f"tiny {name}{label}": partial(_run, f"{name}{label}", build, function)
    for name, function in _OPS.items()
    for label, build in (("", _forward), (", forward and backward", _both_ways))
}
