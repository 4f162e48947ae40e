"""Times a race: every runner in the same process, on the same data."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import torch

Call = Callable[[], Any]

met: list[bool] = []


@dataclass
class Race:
    ours: Call
    peers: dict[str, Call]
    check: Callable[[Any], None]  # raises if our result is wrong
    beside: dict[str, Call] = field(default_factory=dict)  # shown, but not raced
    calls: int = 1  # that each runner makes


@dataclass
class Case:
    name: str
    target: float | None  # the most that our time over the fastest peer's should be
    build: Callable[[], Race]


def tensor(x: np.ndarray) -> torch.Tensor:
    if x.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(x.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(x)


def array(x: Any) -> np.ndarray:
    if isinstance(x, torch.Tensor) and x.dtype == torch.bfloat16:
        return x.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return np.asarray(x)


def require_same_bits(got: Any, wanted: Any) -> None:
    if array(got).tobytes() != array(wanted).tobytes():
        raise AssertionError(f"wrong result: {got!r}, not {wanted!r}")


def draw(kind: str, shape: Any, dtype: Any, seed: int = 0) -> np.ndarray:
    """Return "normal" or "lognormal" data, or data whose exponents cover the "whole range"."""
    rng = np.random.default_rng(seed)
    if kind == "whole range":
        info = ml_dtypes.finfo(dtype)
        exponents = rng.integers(info.minexp - info.nmant, info.maxexp, shape, np.int16)
        return np.ldexp(rng.uniform(-1, 1, shape), exponents).astype(dtype)
    x = rng.standard_normal(shape)
    if kind == "lognormal":
        x *= np.exp(8 * rng.standard_normal(shape))
    return x.astype(dtype)


def best_time(call: Call, seconds: float = 0.35) -> float:
    """Return the least time of a call, over at least three batches of at least a millisecond."""
    time.sleep(0.15)  # lets the last runner's spinning threads go to sleep
    times: list[float] = []
    repeats, deadline = 1, time.perf_counter() + seconds
    while len(times) < 3 or time.perf_counter() < deadline:
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        elapsed = time.perf_counter() - start
        times.append(elapsed / repeats)
        if elapsed > 3 * seconds:
            break
        if elapsed < 1e-3:
            repeats *= 4
    return min(times)


def peak_bytes() -> int:
    """Return this process's greatest resident size, on Linux. getrusage counts its parent's."""
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return 1024 * int(status["VmHWM"].split()[0])


def show(seconds: float) -> str:
    return f"{seconds * 1e6:.1f} µs" if seconds < 1e-3 else f"{seconds * 1e3:.1f} ms"


def print_row(
    name: str, ours: float, peer: str, theirs: float, target: float | None, others: str = ""
) -> None:
    """Print a row of a Markdown table, and note in `met` whether it met its target."""
    met.append(target is None or ours / theirs <= target)
    print(
        f"| {name} | {show(ours)} | {peer} {show(theirs)}{others} | {ours / theirs:.2f} "
        f"| {target or ''}{'' if met[-1] else ' MISSED'} |",
        flush=True,
    )


def run(case: Case) -> None:
    race = case.build()
    race.check(race.ours())
    with np.errstate(all="ignore"):
        peers = {name: best_time(call) for name, call in race.peers.items()}
        peer = min(peers, key=peers.__getitem__)
        # Alternating the finalists keeps a busy moment from favouring either.
        ours, theirs = best_time(race.ours), min(peers[peer], best_time(race.peers[peer]))
        ours = min(ours, best_time(race.ours))
    others = "".join(f"; {name} {show(best_time(call))}" for name, call in race.beside.items())
    print_row(case.name, ours / race.calls, peer, theirs / race.calls, case.target, others)
