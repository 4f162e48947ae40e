"""Times a GPU with device events. Usage: python -m benchmarks.gpu [REGEX]"""

import os
import re
import statistics
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch

import reprosum as rs
from benchmarks.harness import Call, require_same_bits, show

TERMS = 1 << 27


@dataclass
class Race:
    name: str
    ours: Call
    theirs: Call
    target: float | None = None  # the most for our time over torch's default
    deterministic_target: float | None = None  # and over its deterministic mode


def scatters(dtype: torch.dtype) -> Iterator[Race]:
    src = torch.randn(TERMS, dtype=dtype, device="cuda")
    for width, cells, hub in (1, 10**3, 0), (1, 10**6, 0), (1, 10**6, 0.5), (64, 10**5, 0):
        rows = src.view(-1, width)
        index = torch.randint(cells, (len(rows), 1), device="cuda")
        index[: int(hub * len(rows))] = 0
        index = index[torch.randperm(len(rows), device="cuda")].expand(rows.shape)
        operands = rows.new_zeros(cells, width), 0, index, rows
        name = f"scatter, {width} wide, into {cells}{', half on a hub' if hub else ''}"
        ours, theirs = (partial(library.scatter_add, *operands) for library in (rs, torch))
        yield Race(name, ours, theirs, 2.5, 1 / 3)


def reductions(dtype: torch.dtype) -> Iterator[Race]:
    x, y = torch.randn(2, 2 * TERMS, dtype=dtype, device="cuda")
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


def products(dtype: torch.dtype) -> Iterator[Race]:
    for rows, length, columns in (2048,) * 3, (10240,) * 3, (1 << 18, 512, 512):
        a = torch.randn(rows, length, dtype=dtype, device="cuda")
        b = torch.randn(length, columns, dtype=dtype, device="cuda")
        target = 3 if dtype == torch.float32 and rows * columns >= 1e8 else None
        name = f"matmul {rows} x {length} x {columns}"
        yield Race(name, partial(rs.matmul, a, b), partial(torch.matmul, a, b), target)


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
        return "raises | "
    verdict = f" ({target:.2f}{'' if ours <= target * theirs else ', MISSED'})" if target else ""
    return f"{show(theirs)} | {ours / theirs:.2f}{verdict}"


def check(ours: partial) -> None:
    """Compare with the CPU's bits: for a product, those of its first rows."""
    operands = [x.cpu() if isinstance(x, torch.Tensor) else x for x in ours.args]
    got = ours()
    if ours.func is rs.matmul:
        operands[0], got = operands[0][:64], got[:64]
    require_same_bits(got.cpu(), ours.func(*operands))


def main(pattern: str = "") -> None:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # for the deterministic mode
    torch.set_float32_matmul_precision("highest")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    print("| Case | reprosum | torch | Ratio (target) | Deterministic | Ratio (target) |")
    print("|---|---|---|---|---|---|")
    for group in scatters, reductions, products:
        for dtype in torch.float32, torch.float64:
            for race in group(dtype):
                name = f"{race.name}, {str(dtype).removeprefix('torch.')}"
                if re.search(pattern, name):
                    check(race.ours)
                    ours = device_time(race.ours)
                    plain = compared(ours, device_time(race.theirs), race.target)
                    fixed = compared(
                        ours, deterministic_time(race.theirs), race.deterministic_target
                    )
                    print(f"| {name} | {show(ours)} | {plain} | {fixed} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
