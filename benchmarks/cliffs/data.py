"""The core calls on many kinds of data, against the same call on normal data."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

import reprosum as rs
from benchmarks.cliffs.rows import Row, print_table, race
from benchmarks.harness import draw

SIDE = 640


def _softmax(x: np.ndarray) -> np.ndarray:
    return torch.from_numpy(x).softmax(1).numpy()


def _rbf(x: np.ndarray) -> np.ndarray:
    points = torch.from_numpy(x[:, :2] * 2)
    return torch.exp(-(torch.cdist(points, points) ** 2)).numpy()


def _with(value: float, where: Any) -> Callable[[np.ndarray], np.ndarray]:
    def make(x: np.ndarray) -> np.ndarray:
        x[where(x) if callable(where) else where] = value
        return x

    return make


def _places(x: np.ndarray) -> np.ndarray:
    return np.indices(x.shape)


# Each makes a square matrix from one of normal float64. A product multiplies it by its transpose.
KINDS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "positive": np.abs,
    "ReLU": lambda x: np.maximum(x, 0),
    "small integers": lambda x: np.round(3 * x),
    "float32 values": lambda x: x.astype("f4").astype("f8"),
    "bfloat16 values": lambda x: torch.from_numpy(x).bfloat16().double().numpy(),
    "two decimals": lambda x: np.round(x, 2),
    "zeros": np.zeros_like,
    "one-hot": lambda x: 1.0 * (x == x.max(1, keepdims=True)),
    "constant rows": lambda x: x[:, :1] + 0 * x,
    "a large mean": lambda x: x + 1e4,
    "centred": lambda x: x - x.mean(1, keepdims=True),
    "triangular": lambda x: np.tril(x),
    "block-diagonal": _with(0, lambda x: np.not_equal(*_places(x) // 40)),
    "banded": _with(0, lambda x: abs(np.subtract(*_places(x))) > 8),
    "5% dense": _with(0, lambda x: abs(x) < 1.96),
    "orthogonal": lambda x: np.linalg.qr(x)[0],
    "an RBF kernel": _rbf,
    "a sharp softmax": lambda x: _softmax(20 * x),
    "lognormal": lambda x: draw("lognormal", x.shape, "f8") * 1e-4,
    "rows of many scales": lambda x: x * np.exp(5 * x[:, :1]),
    "an infinite column": _with(np.inf, np.s_[:, 3]),
    "a -inf mask": _with(-np.inf, lambda x: np.less(*_places(x))),
    "some NaN": _with(np.nan, lambda x: x > 3),
}
_ZEROS, _INFINITIES = ["triangular", "block-diagonal", "banded", "5% dense"], list(KINDS)[-3:]
_TARGETS = {
    **{("matmul", kind): 2 for kind in _ZEROS + _INFINITIES},
    ("matmul", "orthogonal"): 4,
    ("matmul", "an RBF kernel"): 8,
    ("matmul", "a sharp softmax"): 8,
    **{("var of rows", kind): 2 for kind in ["constant rows", *_INFINITIES]},
}

_INDEX = torch.randint(SIDE // 8, (SIDE,), generator=torch.Generator().manual_seed(0))
CALLS: dict[str, Callable[[torch.Tensor, torch.Tensor], Any]] = {
    "matmul": rs.matmul,
    "matrix-vector": lambda x, transposed: rs.matmul(x, x[-1]),
    "dot": lambda x, _: rs.dot(x.view(-1), x.view(-1)),
    "sum": lambda x, _: rs.sum(x),
    "sum of rows": lambda x, _: rs.sum(x, 1),
    "sum of columns": lambda _, transposed: rs.sum(transposed, 0),
    "scatter": lambda _, transposed: rs.scatter(transposed, _INDEX, 0, SIDE // 8),
    "cumsum": lambda x, _: rs.cumsum(x, 1),
    "var of rows": lambda x, _: rs.var(x, 1),
    "var of columns": lambda _, transposed: rs.var(transposed, 0),
    "norm of rows": lambda x, _: rs.norm(x, axis=1),
}


def _call(name: str, kind: Callable[[np.ndarray], np.ndarray], dtype: str) -> Any:
    x = torch.from_numpy(kind(draw("normal", (SIDE, SIDE), "f8")).astype(dtype))
    return partial(CALLS[name], x.contiguous(), x.T.contiguous())


def _row(name: str, kind: str, dtype: str) -> Row:
    hard, tame = _call(name, KINDS[kind], dtype), _call(name, np.asarray, dtype)
    label = f"{name}, {dtype}, {kind}"
    return Row(label, *race(hard, tame, 0.03, False), _TARGETS.get((name, kind)))


def run(pattern: str) -> None:
    cases = [(x, kind, dtype) for x in CALLS for kind in KINDS for dtype in ("float32", "float64")]
    chosen = [case for case in cases if re.search(pattern, "data {0}, {2}, {1}".format(*case))]
    print_table(
        ("Call and data", "Its time", "On normal data", "Ratio", "Target"),
        [_row(*case) for case in chosen],
    )
