"""Times a pair of calls briefly, and prints such pairs with the worst first."""

import contextlib
import math
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import reprosum.torch as rt
from benchmarks.harness import Call, show
from reprosum.cpu.runtime import tiers

tiers.TERMS = 0  # a few calls must already show what the thousandth costs


class Row(NamedTuple):
    name: str
    ours: float
    theirs: float
    target: float | None = None
    notes: Sequence[str] = ()


def least_time(call: Call, seconds: float) -> float:
    least, deadline = math.inf, time.perf_counter() + seconds
    while (start := time.perf_counter()) < deadline:
        call()
        least = min(least, time.perf_counter() - start)
    return least


def race(ours: Call, theirs: Call, seconds: float, in_mode: bool = True) -> tuple[float, float]:
    """They take turns, so that a busy moment falls on both."""
    block: Callable = rt.reproducible if in_mode else contextlib.nullcontext
    times = []
    for _ in range(3):
        with block():
            ours()
            own = least_time(ours, seconds)
        times.append((own, least_time(theirs, seconds)))
    return min(x for x, _ in times), min(x for _, x in times)


def print_table(heads: Sequence[str], rows: Sequence[Row]) -> None:
    if rows:
        print(f"\n| {' | '.join(heads)} |\n{'|---' * len(heads)}|")
    for name, ours, theirs, target, notes in sorted(rows, key=lambda row: -row.ours / row.theirs):
        cells = [name, show(ours), show(theirs), f"{ours / theirs:.2f}", *notes]
        if heads[-1] == "Target":
            cells.append(f"{target or ''}{' MISSED' * (ours / theirs > (target or math.inf))}")
        print(f"| {' | '.join(cells)} |", flush=True)
