"""Scatters one set of messages in several orders, with the ordinary routine and with ours."""

import importlib.util
import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from reprosum._api.scatters import scatter_add
from reprosum._api.threads import get_num_threads
from reprosum._jobs.dtypes import Array

MESSAGES, NODES, ORDERS = 1_000_000, 10_000, 8

Scatter = Callable[[Any, int, Any, Any], Any]


def _numpy_scatter(zeros: Array, dim: int, index: Array, src: Array) -> Array:
    out = zeros.copy()
    np.add.at(out, index, src)
    return out


def _ordinary_routine() -> tuple[str, Scatter, Callable[[Array], Any]]:
    """Return its name, the routine, and how to make its arguments from NumPy arrays."""
    if importlib.util.find_spec("torch") is None:
        return "np.add.at", _numpy_scatter, np.asarray
    import torch

    return "torch.scatter_add", torch.scatter_add, torch.from_numpy


def _reference(index: Array, src: Array) -> Array:
    """Return each node's sum from math.fsum, to 29 more bits than a float32 has."""
    groups = np.split(src[np.argsort(index)], np.cumsum(np.bincount(index, minlength=NODES))[:-1])
    return np.array([math.fsum(group.tolist()) for group in groups])


def _measure(scatter: Scatter, orders: list[tuple[Any, Any, Any]], exact: Array) -> str:
    results, times = [], []
    for zeros, index, src in orders * 3:
        start = time.perf_counter()
        out = scatter(zeros, 0, index, src)
        times.append(time.perf_counter() - start)
        results.append(np.asarray(out))
    distinct = len({result.tobytes() for result in results})
    ulps = np.abs(np.array(results) - exact) / np.spacing(np.abs(exact).astype(np.float32))
    return (
        f"{distinct:>18}{ulps.mean():>12.2f}{ulps.max():>12.2f}{np.median(times) * 1e3:>10.2f} ms"
    )


def run() -> None:
    rng = np.random.default_rng(0)
    index, src = rng.integers(0, NODES, MESSAGES), rng.standard_normal(MESSAGES, np.float32)
    name, ordinary, convert = _ordinary_routine()
    orders = []
    for _ in range(ORDERS):
        order = rng.permutation(MESSAGES)
        orders.append(
            (convert(np.zeros(NODES, np.float32)), convert(index[order]), convert(src[order]))
        )
    exact = _reference(index, src)
    print(
        f"{MESSAGES:,} float32 messages into {NODES:,} nodes, in {ORDERS} orders, on "
        f"{get_num_threads()} threads.\nThe first run compiles the kernels, in a few seconds.\n\n"
        f"{'':22}{'distinct results':>18}{'mean ulps':>12}{'worst ulps':>12}{'median time':>13}"
    )
    for label, scatter in (name, ordinary), ("reprosum.scatter_add", scatter_add):
        print(f"{label:22}{_measure(scatter, orders, exact)}")
    print("\nErrors are against math.fsum. A correctly rounded result is within 0.5 ulps.")
