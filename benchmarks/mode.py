"""reproducible() against plain torch. Each prints its own rows."""

import contextlib
import functools
import math
import statistics
import tempfile
import time
import timeit
from collections.abc import Callable

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

import reprosum as rs
import reprosum.torch as rt
from benchmarks import harness
from benchmarks.harness import Call, best_time, peak_bytes, print_row
from tests import models
from tests.launcher import launch

_GRAPH = {"nodes": 10**5, "edges": 10**6, "features": 64}
BUILDERS = {
    "GCN": functools.partial(models.graph, **_GRAPH, dropout=0.0),
    "GAT": functools.partial(models.graph, "GAT", **_GRAPH, heads=4),
    "BERT": functools.partial(models.bert, 16, 128, width=256, layers=4, vocabulary=30522),
    "small BERT": models.bert,
}


def training_step(build: Call) -> Call:
    torch.manual_seed(0)
    model, loss = build()
    return functools.partial(models.step, model, loss, torch.optim.AdamW(model.parameters()))


def race(name: str, call: Call, target: float, steps: int = 1, seconds: float = 0.7) -> None:
    def ours() -> None:
        with rt.reproducible():
            call()

    ours(), call()
    times = [[best_time(runner, seconds) for runner in (ours, call)] for _ in range(2)]
    ours_time, their_time = map(min, zip(*times, strict=True))
    print_row(name, ours_time / steps, "torch", their_time / steps, target)


def race_training(name: str, build: Call, target: float) -> None:
    race(name, training_step(build), target)


def convolution() -> None:
    layer = torch.nn.Conv2d(64, 64, 3, padding=1)
    x = torch.randn(32, 64, 56, 56, requires_grad=True)
    upstream = torch.randn(x.shape)
    name = "3x3 convolution of (32, 64, 56, 56), forward and backward"
    race(name, lambda: torch.autograd.grad(layer(x), [x, *layer.parameters()], upstream), 8)


def _bert_memory(block: Callable[[], contextlib.AbstractContextManager]) -> float:
    """Return how far training raises the peak, in MB, once a small model has loaded the code."""
    torch.set_num_threads(2)
    rs.set_num_threads(2)
    with block():
        model, loss = models.bert()
        models.step(model, loss, torch.optim.AdamW(model.parameters()))
        before, step = peak_bytes(), training_step(BUILDERS["BERT"])
        for _ in range(3):
            step()
    return (peak_bytes() - before) / 1e6


our_memory = functools.partial(_bert_memory, rt.reproducible)
their_memory = functools.partial(_bert_memory, contextlib.nullcontext)


def bert() -> None:
    race_training("BERT step, 4 layers, 256 wide, batch 16 x 128", BUILDERS["BERT"], 2)
    ours, theirs = (launch(f"benchmarks.mode:{whose}_memory", 1)[0] for whose in ("our", "their"))
    harness.met.append(ours <= 2 * theirs)
    print(f"| Its peak memory | {ours:.0f} MB | torch {theirs:.0f} MB | {ours / theirs:.2f} | 2 |")


def traces() -> None:
    """The peer is the same step, untraced."""
    for name in "BERT", "small BERT":
        step = training_step(BUILDERS[name])
        for label, block in ("in the mode", rt.reproducible), ("in torch", contextlib.nullcontext):
            with tempfile.TemporaryDirectory() as folder, block():
                step()
                untraced = best_time(step, 2)
                with rt.trace(f"{folder}/trace"):
                    traced = best_time(step, 2)
            print_row(f"{name} step {label}, traced", traced, "untraced", untraced, 2)


def traces_of_steps() -> None:
    """The cost is less than the noise between runs, so a hook on each side of ours times it."""
    for name in "BERT", "small BERT":
        step, marks = training_step(BUILDERS[name]), []

        def mark(*_: object, marks: list[float] = marks) -> None:
            marks.append(time.perf_counter())

        with (
            tempfile.TemporaryDirectory() as folder,
            rt.reproducible(),
            register_optimizer_step_post_hook(mark),
            rt.trace(f"{folder}/trace", every="step"),
            register_optimizer_step_post_hook(mark),
        ):
            whole = best_time(step, 4)
        cost = statistics.median(b - a for a, b in zip(marks[::2], marks[1::2], strict=True))
        print_row(f"{name} step with a trace of steps", whole, "less its cost", whole - cost, 1.02)


def safe_ops() -> None:
    x = torch.ones(4)
    for name, call in ("neg", x.neg), ("add", functools.partial(x.add, x)):
        plain = inside = math.inf
        for _ in range(200):  # short turns, so that a busy moment falls on both
            plain = min(plain, timeit.timeit(call, number=500) / 500)
            with rt.reproducible():
                inside = min(inside, timeit.timeit(call, number=500) / 500)
        print_row(
            f"a safe op, {name} (at most 10 µs more)",
            inside,
            "torch",
            plain,
            round(1 + 1e-5 / plain, 1),
        )


RUNS = {
    "GCN": lambda: race_training(
        "GCN step, 1e5 nodes, 1e6 edges, 64 features", BUILDERS["GCN"], 1.5
    ),
    "GAT": lambda: race_training("GAT step, the same with 4 heads and dropout", BUILDERS["GAT"], 2),
    "convolution": convolution,
    "BERT": bert,
    "safe op": safe_ops,
    "trace of ops": traces,
    "trace of steps": traces_of_steps,
}
