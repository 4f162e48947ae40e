"""The cases of dot, matmul, cumsum, var and norm."""

from collections.abc import Callable
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np
import torch

import reprosum as rs
from benchmarks.harness import Case, Race, draw, require_same_bits, tensor
from benchmarks.sums import exact_total
from tests import oracle

Operands = Callable[[], tuple[np.ndarray, np.ndarray]]


def _exact_dot(x: np.ndarray, y: np.ndarray) -> Any:
    """Split ordinary factors in halves of 26 bits, whose products a float64 holds."""
    halves = []
    for factor in x.astype(np.float64), y.astype(np.float64):
        spread = factor * (2**27 + 1)
        high = spread - (spread - factor)
        halves.append((high, factor - high))
    return sum(exact_total(a * b) for a in halves[0] for b in halves[1])


def multiply(operands: Operands) -> Race:
    a, b = operands()

    def check(out: Any) -> None:
        rng = np.random.default_rng(0)
        for _ in range(30 if np.ndim(out) else 1):
            at = tuple(rng.integers(n) for n in np.shape(out))
            row, column = a[at[: a.ndim - 1]], b if b.ndim == 1 else b[at[:-2]][:, at[-1]]
            require_same_bits(out[at], oracle.scalar(_exact_dot(row, column), a.dtype))

    peers = {"NumPy": lambda: a @ b, "torch": partial(torch.matmul, tensor(a), tensor(b))}
    return Race(lambda: rs.dot(a, b) if a.ndim == 1 else rs.matmul(a, b), peers, check)


def normal(left: tuple[int, ...], right: tuple[int, ...], dtype: Any, order: Any = "C") -> Operands:
    return lambda: (
        np.asarray(draw("normal", left, dtype), order=order),
        draw("normal", right, dtype, 1),
    )


def shaped(first: Callable[[Any], Any], second: Callable[[Any], Any] | None = None) -> Operands:
    def operands() -> tuple[np.ndarray, np.ndarray]:
        a, b = normal(SQUARE, SQUARE, np.float32)()
        return first(a).astype(np.float32), (second or first)(b).astype(np.float32)

    return operands


def shortened(side: int, shorten: Callable[[Any], Any]) -> tuple[np.ndarray, np.ndarray]:
    a, b = normal((side, side), (side, side), np.float64)()
    return shorten(a).astype(np.float64), shorten(b).astype(np.float64)


def inverse(dtype: Any) -> tuple[np.ndarray, np.ndarray]:
    a = draw("normal", SQUARE, dtype)
    return a, np.linalg.inv(a)


def statistic(name: str, dtype: Any) -> Race:
    x = draw("normal", 10**7, dtype)

    def check(out: Any) -> None:
        if name == "cumsum":
            for n in 1000, len(x) // 2 + 7, len(x):
                require_same_bits(out[n - 1], oracle.scalar(exact_total(x[:n]), dtype))
        elif name == "var":
            variance = (_exact_dot(x, x) - exact_total(x) ** 2 / len(x)) / len(x)
            require_same_bits(out, oracle.scalar(variance, dtype))
        else:
            require_same_bits(out, oracle.scalar(oracle.root(_exact_dot(x, x)), dtype))

    ordinary, on_tensors = {
        "cumsum": (np.cumsum, partial(torch.cumsum, dim=0)),
        "var": (np.var, torch.var),
        "norm": (np.linalg.norm, torch.linalg.vector_norm),
    }[name]
    peers = {"NumPy": partial(ordinary, x), "torch": partial(on_tensors, tensor(x))}
    return Race(partial(getattr(rs, name), x), peers, check)


SQUARE, BOTH = (1024, 1024), ("float32", "float64")
_MANTISSAS: dict[str, Callable[[Any], Any]] = {
    "full precision": np.asarray,
    "float32 values": np.float32,
    "bfloat16 values": lambda x: x.astype(ml_dtypes.bfloat16),
    "small integers": lambda x: np.round(3 * x),
    "two decimals": lambda x: np.round(x, 2),
}
_PRODUCTS: list[tuple[str, float, Operands]] = [
    *((f"dot {d}, 2e7", 1.5, normal((2 * 10**7,), (2 * 10**7,), d)) for d in BOTH),
    ("matmul float32, 1024^3", 3.5, normal(SQUARE, SQUARE, "f4")),
    ("matmul float32, 4096 x 256 x 256", 5, normal((4096, 256), (256, 256), "f4")),
    ("matmul float32, 128 x 16384 x 128", 5, normal((128, 16384), (16384, 128), "f4")),
    ("matmul float32, 1024^3, ReLU-sparse", 5, shaped(lambda x: np.maximum(x, 0), lambda x: x)),
    (
        "matmul float32, 1024^3, one-hot",
        5,
        shaped(lambda x: x == x.max(1, keepdims=True), lambda x: x),
    ),
    ("matmul float32, 1024^3, small integers", 5, shaped(lambda x: np.trunc(x / 2))),
    ("matmul float32, 1024^3, bfloat16 values", 5, shaped(lambda x: x.astype(ml_dtypes.bfloat16))),
    ("matmul float32, 256 of 64^3", 6, normal((256, 64, 64), (256, 64, 64), "f4")),
    ("matmul float32, 1 x 768 x 3072", 2, normal((1, 768), (768, 3072), "f4")),
    *(
        (f"matmul float64, {side}^3, {name}", 5, partial(shortened, side, shorten))
        for side in (128, 512)
        for name, shorten in _MANTISSAS.items()
    ),
    ("matmul float64, 1024^3", 9, normal(SQUARE, SQUARE, "f8")),
    *(
        (f"matrix-vector {d}, 4096^2, order {order}", 2, normal((4096, 4096), (4096,), d, order))
        for d in BOTH
        for order in "CF"
    ),
    *((f"matmul {d}, 1024^3, by its inverse", 30, partial(inverse, d)) for d in BOTH),
]
CASES = [
    *(Case(name, target, partial(multiply, operands)) for name, target, operands in _PRODUCTS),
    *(
        Case(f"{f} {d}, 1e7", 3, partial(statistic, f, d))
        for f in ("cumsum", "var", "norm")
        for d in BOTH
    ),
]
