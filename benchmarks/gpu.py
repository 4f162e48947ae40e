"""Times a GPU with device events. Usage: python -m benchmarks.gpu [REGEX]"""

import contextlib
import math
import os
import re
import statistics
import sys
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch.nn import functional

import reprosum as rs
import reprosum.torch as rt
from benchmarks.harness import Call, require_same_bits, show

TERMS, DEVICE = 1 << 27, "cuda"


@dataclass
class Race:
    name: str
    ours: Call
    theirs: Call
    target: float | None = None  # the most for our time over torch's default
    deterministic_target: float | None = None  # and over its deterministic mode
    is_replay: bool = False  # then that mode could change nothing


def scatters(dtype: torch.dtype) -> Iterator[Race]:
    src = torch.randn(TERMS, dtype=dtype, device=DEVICE)
    for terms in TERMS >> 13, TERMS >> 7, TERMS:
        for width, share, hub in (1, 128, 0), (1, 4, 0), (1, 128, 0.5), (4, 16, 0), (64, 16, 0):
            rows = src[:terms].view(-1, width)
            cells = max(len(rows) // share, 1)
            index = torch.randint(cells, (len(rows), 1), device=DEVICE)
            index[: int(hub * len(rows))] = 0
            index = index[torch.randperm(len(rows), device=DEVICE)].expand(rows.shape)
            operands = rows.new_zeros(cells, width), 0, index, rows
            name = f"scatter {len(rows)} x {width} into {cells}{', half on a hub' if hub else ''}"
            ours, theirs = (partial(library.scatter_add, *operands) for library in (rs, torch))
            yield Race(name, ours, theirs, 1.5 if terms >= 10**6 else None, 1)


class _GraphNetwork(torch.nn.Module):
    """Two layers of PyG's GCN, with its edge weights cached, in plain torch."""

    def __init__(self, nodes: int, edges: int, features: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(features, features) for _ in range(2))
        self.x, self.labels = torch.randn(nodes, features), torch.randint(features, (nodes,))
        self.edges, self.weights = torch.randint(nodes, (2, edges)), torch.rand(edges, 1) / 10
        for name in "x", "labels", "edges", "weights":
            self.register_buffer(name, vars(self).pop(name))
        self.to(DEVICE, dtype)
        self.optimiser = torch.optim.AdamW(self.parameters(), capturable=True)

    def step(self) -> None:
        self.optimiser.zero_grad()
        x = self.x
        for layer in self.layers:
            messages = layer(x).index_select(0, self.edges[0]) * self.weights
            x = torch.zeros_like(x).scatter_add_(
                0, self.edges[1, :, None].expand_as(messages), messages
            )
            x = x.relu() if layer is self.layers[0] else x
        functional.cross_entropy(x, self.labels).backward()
        self.optimiser.step()


def _replay_of(step: Call) -> Call:
    with torch.cuda.stream(torch.cuda.Stream()):  # torch warms up off the default stream
        step()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph.replay


def training(dtype: torch.dtype) -> Iterator[Race]:
    for edges in TERMS >> 13, TERMS >> 7:
        ours, theirs = (_GraphNetwork(edges // 10, edges, 64, dtype).step for _ in range(2))
        yield Race(f"GCN step, {edges} edges", rt.reproducible()(ours), theirs, 2.5)
        with rt.reproducible():
            replay = _replay_of(ours)
        name = f"GCN step, {edges} edges, in a CUDA graph"
        yield Race(name, replay, _replay_of(theirs), 2.5, is_replay=True)


def reductions(dtype: torch.dtype) -> Iterator[Race]:
    x, y = torch.randn(2, 2 * TERMS, dtype=dtype, device=DEVICE)
    matrix = x.view(-1, 4096)
    for name, function, operands, target in (
        ("sum", "sum", (x,), 1.3),
        ("sum over axis 0", "sum", (matrix, 0), None),
        ("sum over axis 1", "sum", (matrix, 1), None),
        ("dot", "dot", (x, y), None),
        ("var", "var", (x,), None),
        ("cumsum", "cumsum", (x, 0), None),
    ):
        ours, theirs = (partial(getattr(library, function), *operands) for library in (rs, torch))
        yield Race(name, ours, theirs, target)


_ROUTES = {"float64": math.inf, "int8": 0}


def _multiplying_by(route: str) -> contextlib.AbstractContextManager[Any]:
    """Take this route whatever the card is."""
    return mock.patch("reprosum.cuda.matmul.levels.SLOW_FLOAT64", _ROUTES[route])


def products(dtype: torch.dtype) -> Iterator[Race]:
    for rows, length, columns in (2048,) * 3, (10240,) * 3, (1 << 18, 512, 512):
        a = torch.randn(rows, length, dtype=dtype, device=DEVICE)
        b = torch.randn(length, columns, dtype=dtype, device=DEVICE)
        target = 3 if dtype == torch.float32 and rows * columns >= 1e8 else None
        name = f"matmul {rows} x {length} x {columns}"
        for x, y in [(a, b), (a.bfloat16(), b.bfloat16())][: 1 + (dtype == torch.float32)]:
            for route in _ROUTES if dtype == torch.float32 else ["float64"]:
                label = f"{name}{' of bfloat16' * (x is not a)}, by {route}"
                with _multiplying_by(route):
                    calls = partial(rs.matmul, x, y), partial(torch.matmul, x, y)
                    yield Race(label, *calls, target if x is a else None)


def device_time(call: Call) -> float:
    """Return the median of up to 15 calls, each from an idle GPU: the host's share counts."""
    times: list[float] = []
    call()
    while len(times) < 15 and sum(times) < 1:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda.synchronize()
        start.record()
        call()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1000)
    return statistics.median(times)


def deterministic_time(call: Call) -> float | None:
    torch.use_deterministic_algorithms(True)
    try:
        return device_time(call)
    except RuntimeError:  # it has no such mode
        return None
    finally:
        torch.use_deterministic_algorithms(False)


def compared(ours: float, theirs: float | None, target: float | None) -> str:
    if theirs is None:
        return "none | "
    verdict = f" ({target:.2f}{'' if ours <= target * theirs else ', MISSED'})" if target else ""
    return f"{show(theirs)} | {ours / theirs:.2f}{verdict}"


def check(ours: Call) -> None:
    """Compare with the CPU's bits: for a product, those of its first rows."""
    if not isinstance(ours, partial):  # training, which the tests compare
        return
    operands = [x.cpu() if isinstance(x, torch.Tensor) else x for x in ours.args]
    got = ours()
    if ours.func is rs.matmul:
        operands[0], got = operands[0][:64], got[:64]
    require_same_bits(got.cpu(), ours.func(*operands))


def main(pattern: str = "") -> None:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # for the deterministic mode
    warnings.filterwarnings("ignore", ".*capturable=True")
    torch.set_float32_matmul_precision("highest")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    print("| Case | reprosum | torch | Ratio (target) | Deterministic | Ratio (target) |")
    print("|---|---|---|---|---|---|")
    for dtype in torch.float32, torch.float64:
        for group in scatters, reductions, products, training:
            for race in group(dtype):
                name = f"{race.name}, {str(dtype).removeprefix('torch.')}"
                if re.search(pattern, name):
                    check(race.ours)
                    ours = device_time(race.ours)
                    plain = compared(ours, device_time(race.theirs), race.target)
                    in_order = None if race.is_replay else deterministic_time(race.theirs)
                    fixed = compared(ours, in_order, race.deterministic_target)
                    print(f"| {name} | {show(ours)} | {plain} | {fixed} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
