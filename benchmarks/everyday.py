"""Calls of everyday sizes, in which each call of a round has a shape of its own."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

import reprosum as rs
from benchmarks.harness import Case, Race, array, draw, require_same_bits, tensor
from tests import oracle

CALLS = 100
Operands = Callable[[int], tuple[Any, ...]]


def _each(function: Any, rounds: list[Any]) -> Any:
    for given in rounds:
        out = function(*given)
    return out


def _race(
    size: int, operands: Operands, ours: Any, wanted: Any, peers: dict[str, Any], kind: str
) -> Race:
    """operands gives views of one array for a size. A peer's name says which arrays it takes."""
    step = max(size // (4 * CALLS), 1)
    sizes = np.random.default_rng(0).permutation(np.arange(CALLS) - CALLS // 2) * step + size
    arrays = [operands(max(n, 1)) for n in sizes.tolist()]
    tensors = [[tensor(x) if isinstance(x, np.ndarray) else x for x in each] for each in arrays]
    if kind == "with gradient":
        for each in tensors:
            next(
                x for x in reversed(each) if getattr(x, "dtype", 0) == torch.float32
            ).requires_grad_()
        peers = {name: peer for name, peer in peers.items() if "torch" in name}

    def check(out: Any) -> None:
        require_same_bits(array(out if kind == "NumPy" else out.detach()), wanted(*arrays[-1]))

    runners = {
        name: partial(_each, peer, tensors if "torch" in name else arrays)
        for name, peer in peers.items()
    }
    return Race(
        partial(_each, ours, arrays if kind == "NumPy" else tensors), runners, check, {}, CALLS
    )


def _scatter(rows: int, lanes: tuple[int, ...], cells: int, dtype: str, kind: str) -> Race:
    rng, src = np.random.default_rng(0), draw("normal", (2 * rows, *lanes), dtype)
    zeros = np.zeros((2 * cells, *lanes), dtype)

    def operands(n: int) -> tuple[Any, ...]:
        count = n * cells // rows
        return zeros[:count], 0, rng.integers(0, count, n), src[:n]

    def expanded(base: Any, dim: int, index: Any, terms: Any) -> Any:
        return base.scatter_add(dim, index[:, None].expand_as(terms), terms)

    peers = {"torch index_add": torch.index_add}
    peers["torch scatter_add"] = expanded if lanes else torch.scatter_add
    return _race(rows, operands, rs.index_add, oracle.scatter, peers, kind)


def _bincount(count: int, cells: int, dtype: str, kind: str) -> Race:
    index, weights = np.arange(2 * count) * 7919 % cells, draw("normal", 2 * count, dtype)
    np.random.default_rng(0).shuffle(index[cells:])
    peers = {"np.bincount": np.bincount, "torch.bincount": torch.bincount}

    def wanted(x: Any, terms: Any) -> Any:
        return oracle.scatter(np.zeros(cells, dtype), 0, x, terms)

    return _race(count, lambda n: (index[:n], weights[:n]), rs.bincount, wanted, peers, kind)


def _reduction(name: str, shape: tuple[int, ...], dtype: str, kind: str) -> Race:
    x, axis = draw("normal", (2 * shape[0], *shape[1:]), dtype), (0,) * (len(shape) > 1)
    wanted = {
        "sum": oracle.reduce,
        "mean": partial(oracle.reduce, mean=True),
        "var": lambda y: oracle.moment(y, None, y.dtype, 0),
    }
    peers = {f"np.{name}": getattr(np, name), f"torch.{name}": getattr(torch, name)}
    return _race(shape[0], lambda n: (x[:n], *axis), getattr(rs, name), wanted[name], peers, kind)


def _product(left: tuple[int, ...], right: tuple[int, ...], dtype: str, kind: str) -> Race:
    a, b = (draw("normal", (2 * s[0], *s[1:]), dtype, n) for n, s in enumerate((left, right)))

    def operands(n: int) -> tuple[Any, ...]:
        n = n if left[0] > CALLS // 2 else left[0]
        return a[:n], b[: n if len(left) == 1 else right[0]]

    def wanted(x: Any, y: Any) -> Any:
        return oracle.matmul(np.atleast_2d(x), y.reshape(len(y), -1), x.dtype)

    peers = {"NumPy": np.dot, "np.matmul": np.matmul, "torch": torch.matmul}
    return _race(left[0], operands, rs.dot if len(left) == 1 else rs.matmul, wanted, peers, kind)


_ON_TENSORS: list[tuple[str, float, Any]] = [
    ("scatter 11,000 x 16 into 3,000", 1, partial(_scatter, 11000, (16,), 3000)),
    ("scatter 1,500 x 96 into 700", 1.2, partial(_scatter, 1500, (96,), 700)),
    ("scatter 11,000 into 3,000", 1.8, partial(_scatter, 11000, (), 3000)),
    ("scatter 100,000 into 10,000", 1, partial(_scatter, 10**5, (), 10**4)),
    ("sum of 1,000", 3, partial(_reduction, "sum", (1000,))),
    ("sum of 800 x 96, axis 0", 2, partial(_reduction, "sum", (800, 96))),
    ("matmul 600 x 96 x 96", 2.6, partial(_product, (600, 96), (96, 96))),
    ("matmul 128 x 256 x 256", 3, partial(_product, (128, 256), (256, 256))),
]
_ON_ARRAYS: list[tuple[str, float, Any]] = [
    ("sum of 100", 1.5, partial(_reduction, "sum", (100,))),
    ("sum of 10,000", 1.5, partial(_reduction, "sum", (10000,))),
    ("mean of 1,000", 1.2, partial(_reduction, "mean", (1000,))),
    ("var of 1,000", 1, partial(_reduction, "var", (1000,))),
    ("dot of 1,000", 4, partial(_product, (1000,), (1000,))),
    ("matmul 3 x 3 x 3", 4, partial(_product, (3, 3), (3, 3))),
    ("100 x 100 times a vector", 4, partial(_product, (100, 100), (100,))),
    ("weighted bincount of 10,000", 1.2, partial(_bincount, 10000, 1000)),
]
CASES = [
    Case(f"everyday {name}{label}", target, partial(build, dtype, kind))
    for rows, dtype, kind, label in (
        (_ON_TENSORS, "f4", "tensors", ""),
        (_ON_TENSORS, "f4", "with gradient", ", with a gradient"),
        (_ON_ARRAYS, "f8", "NumPy", ", NumPy float64"),
    )
    for name, target, build in rows
]
