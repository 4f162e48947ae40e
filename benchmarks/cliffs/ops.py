"""Each replaced op against torch's own, with its gradient, at two sizes."""

import os
import re
import tracemalloc
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

import reprosum.torch as rt
from benchmarks.cliffs.calls import CALLS, operands
from benchmarks.cliffs.rows import Row, print_table, race
from benchmarks.harness import Call

SMALL, LARGE = 50_000, 500_000
os.environ["KINETO_LOG_LEVEL"] = "6"  # or the profiler announces every start and stop


def with_gradient(function: Callable[..., Any], size: int) -> Call:
    given = operands(function, size)
    leaves = [x.requires_grad_() for x in given if x.layout is torch.strided and _is_inexact(x)]
    first = tree_leaves(function(*given))[0]
    if not first.requires_grad or first.layout is not torch.strided or _has_no_formula(first):
        return lambda: function(*given)
    upstream = torch.randn_like(first)
    return lambda: torch.autograd.grad(
        tree_leaves(function(*given))[0], leaves, upstream, allow_unused=True
    )


def _is_inexact(x: Tensor) -> bool:
    return x.is_floating_point() or x.is_complex()


def _has_no_formula(out: Tensor) -> bool:
    return "NotImplemented" in out.grad_fn.name()


def peak_bytes(call: Call) -> int:
    """Return the most that torch held, plus the most that NumPy did."""
    tracemalloc.start()
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    _, from_numpy = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    changes = [event.nbytes() for event in events if event.name() == "[memory]"]
    return max(accumulate(changes, initial=1)) + from_numpy


def _measure(function: Callable[..., Any], size: int) -> tuple[float, float, int, int]:
    call = with_gradient(function, size)
    times = race(call, call, 0.02)
    with rt.reproducible():
        ours = peak_bytes(call)
    return *times, ours, peak_bytes(call)


def _row(name: str) -> Row:
    small, large = (_measure(CALLS[name], size) for size in (SMALL, LARGE))
    memory = [f"{ours / 1e6:.1f} / {theirs / 1e6:.1f}" for *_, ours, theirs in (small, large)]
    return Row(name, *large[:2], None, [f"{small[0] / small[1]:.2f}", *memory])


def run(pattern: str) -> None:
    heads = "Op", "reprosum", "torch", "Ratio", "At a tenth the size", "MB, small", "MB, large"
    print_table(heads, [_row(name) for name in CALLS if re.search(pattern, f"op {name}")])
