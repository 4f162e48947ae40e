"""The checks that need only NumPy."""

import hashlib
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

import reprosum as rs
from reprosum._core.elementwise import functions, philox
from reprosum._core.elementwise.formula import Formula
from reprosum._jobs.dtypes import Array
from reprosum.cpu import backend as cpu

HASH_DIGITS = 16

_SIDE = 96


def _terms(dtype: str, spread: int) -> Array:
    """Return a matrix made by exact steps alone, whose exponents are within spread of zero."""
    counters: Any = np.arange(_SIDE**2, dtype=np.int64)
    high, low, exponent, _ = np.array(philox.philox((counters, 0, 0, 0), spread, 0))
    digits = np.finfo(dtype).nmant + 1
    significands = (high << 32 | low) >> (64 - digits)
    x = np.ldexp(
        significands.astype(np.float64),
        (exponent % (2 * spread) - spread - digits).astype(np.int32),
    )
    return x.astype(dtype).reshape(_SIDE, _SIDE)  # type: ignore[no-any-return]


def _formula(formula: Formula) -> Callable[[Array], Array]:
    def evaluate(x: Array) -> Array:
        out, count = np.empty_like(x), len(inspect.signature(formula.function).parameters)
        cpu.evaluate(formula, out, [x, x.T][:count])
        return out

    return evaluate


def _normal(x: Array) -> Array:
    out = np.empty(x.size, x.dtype)
    cpu.evaluate(philox.normal, out, [np.arange(x.size), 2.0**32 - 9, 1.0, 2.0, 0.0, 1.0])
    return out


_INDEX = np.arange(_SIDE) ** 2 % 7
_CHECKS: dict[str, Callable[[Array], Any]] = {
    "sum": lambda x: [rs.sum(x), rs.sum(x, 0), rs.mean(x, 1)],
    "fold": lambda x: [rs.sum(x, 1, fold=2), rs.dot(x[0], x[1], fold=3)],
    "scatter": lambda x: [rs.scatter(x, _INDEX), rs.index_add(x[0], 0, _INDEX, x[1], alpha=0.1)],
    "matmul": lambda x: [rs.matmul(x, x), rs.dot(x[0], x[1])],
    "statistics": lambda x: [rs.cumsum(x), rs.var(x, 1), rs.norm(x, axis=0)],
    "accumulator": lambda x: np.frombuffer(rs.Accumulator(_SIDE).add(x).to_bytes(), np.uint8),
    "philox": _normal,
    **{
        name: _formula(getattr(functions, name))
        for name in ("exp", "log", "tanh", "erf", "expm1", "log1p", "sin", "cos", "power")
    },
}


def hashes() -> dict[str, str]:
    inputs, found = [_terms("f4", 3), _terms("f4", 60), _terms("f8", 5), _terms("f8", 400)], {}
    for name, check in _CHECKS.items():
        digest = hashlib.sha256()
        for results in map(check, inputs):
            for x in results if isinstance(results, list) else [results]:
                digest.update(np.asarray(x, x.dtype.newbyteorder("<")).tobytes())
        found[f"core {name}"] = digest.hexdigest()[:HASH_DIGITS]
    return found
