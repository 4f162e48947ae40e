"""Counts what each call costs a GPU, on the emulator. Usage: python -m benchmarks.gpu_costs"""

import collections
import math
import subprocess
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

import reprosum as rs
from benchmarks import gpu_code, gpu_steps
from tests.gpu_emulator import emulated_gpu

TERMS = 1 << 18
# Each takes the terms, as a square matrix, and a maker of indices that give each cell 100 rows.
CALLS: dict[str, tuple[str, Callable[[Any, Any], Any]]] = {
    "sum, float32": ("f4", lambda x, index: rs.sum(x)),
    "sum, float64": ("f8", lambda x, index: rs.sum(x)),
    "sum over axis 0": ("f4", lambda x, index: rs.sum(x, 0)),
    "sum, fold=3": ("f4", lambda x, index: rs.sum(x, fold=3)),
    "dot": ("f4", lambda x, index: rs.dot(x.reshape(-1), x.reshape(-1))),
    "var": ("f4", lambda x, index: rs.var(x)),
    "cumsum": ("f4", lambda x, index: rs.cumsum(x)),
    "scatter, float32": ("f4", lambda x, index: _scatter(x.reshape(-1), index)),
    "scatter, float64": ("f8", lambda x, index: _scatter(x.reshape(-1), index)),
    "scatter, fold=3": ("f4", lambda x, index: _scatter(x.reshape(-1), index, fold=3)),
    "scatter, rows of 64": ("f4", lambda x, index: _scatter(x.reshape(-1, 64), index)),
    "scatter mean": ("f4", lambda x, index: _scatter(x.reshape(-1, 64), index, reduce="mean")),
    "bincount": ("f4", lambda x, index: rs.bincount(index(x.size))),
    "segment_csr": ("f4", lambda x, index: rs.segment_csr(x.reshape(-1), range(0, x.size, 100))),
    "matmul, float32": ("f4", lambda x, index: rs.matmul(x, x.T)),
    "matmul, float64": ("f8", lambda x, index: rs.matmul(x, x.T)),
}


def _scatter(src: Any, index: Any, **options: Any) -> Any:
    return rs.scatter(src, index(len(src)), dim_size=len(src) // 100, **options)


def measure(name: str, terms: int) -> collections.Counter[str]:
    (dtype, call), rng, side = CALLS[name], np.random.default_rng(0), math.isqrt(terms)
    with emulated_gpu(seed=0) as gpu:
        x = gpu.to_device(rng.standard_normal((side, side)).astype(dtype))
        call(x, lambda rows: gpu.to_device(rng.integers(0, rows // 100, rows)))
        return gpu.counts


def table() -> str:
    lines = [
        "| Call | Launches | Waits | Atomics a term | Bytes a term |",
        "|---|---|---|---|---|",
    ]
    for name in CALLS:
        counts = measure(name, TERMS)
        gemms = f" + {counts['gemms']} gemm" if counts["gemms"] else ""
        moved = (counts["bytes_read"] + counts["bytes_written"]) / TERMS
        lines.append(
            f"| {name} | {counts['launches']}{gemms} | {counts['host_reads']} "
            f"| {counts['atomics'] / TERMS:.2f} | {moved:.0f} |"
        )
    return "\n".join(lines)


def waits_to_take_gradients(parameters: int) -> int:
    import torch

    import reprosum.torch as rt

    leaves = [torch.zeros(100, requires_grad=True) for _ in range(parameters)]
    for leaf in leaves:
        leaf.grad = torch.randn(100)
    with emulated_gpu() as gpu, gpu.tensors():
        rt.GradAccumulator(leaves).add()
        return gpu.counts["host_reads"] + gpu.counts["device_waits"]


def main() -> None:
    print(f"\nCounted without a GPU, on the emulator and in the machine code:\n\n{table()}\n")
    print("| Counted | Count | Target |\n|---|---|---|")
    for name, form, target in (
        ("1-D", (True, False), 50),
        ("1-D mean", (True, True), ""),
        ("rows of 2 to 15", (False, False), ""),
    ):
        count = gpu_code.instructions_a_term(*form)
        print(f"| sm_90 instructions a term, float32 scatter, {name} | {count:.1f} | {target} |")
    print(f"| Waits in `GradAccumulator.add`, 20 parameters | {waits_to_take_gradients(20)} | 1 |")
    gpu_steps.main()
    print("\n| Case | reprosum | Peer | Ratio | Target |\n|---|---|---|---|---|", flush=True)
    subprocess.run([sys.executable, "-m", "benchmarks.gpu_host"], check=True)  # it stubs the driver


if __name__ == "__main__":
    main()
