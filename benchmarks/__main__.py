"""Usage: python -m benchmarks [REGEX], to run the cases whose names match."""

import re
import sys

import torch

import reprosum as rs
from benchmarks import (
    algebra,
    batches,
    distributed,
    everyday,
    gpu_costs,
    harness,
    kernels,
    layouts,
    mode,
    moving,
    ops,
    products,
    scatters,
    startup,
    steps,
    strategies,
    sums,
)
from reprosum.cpu.runtime import tiers


def print_races(pattern: str) -> None:
    modules = everyday, scatters, sums, products, algebra, moving, kernels
    cases = [case for each in modules for case in each.CASES if re.search(pattern, case.name)]
    runs = steps.RUNS | ops.RUNS | distributed.RUNS | mode.RUNS | batches.RUNS | layouts.RUNS
    runs = {name: run for name, run in (runs | strategies.RUNS).items() if re.search(pattern, name)}
    if not cases and not runs:
        return
    print("| Case | reprosum | Fastest peer | Ratio | Target |\n|---|---|---|---|---|")
    for case in cases:
        harness.run(case)
    for run in runs.values():
        run()
    print(f"\n{harness.met.count(False)} of {len(harness.met)} rows missed their target")


def main(pattern: str = "") -> None:
    tiers.TERMS = 0  # a few calls must already show what the thousandth costs
    torch.set_num_threads(2)
    rs.set_num_threads(2)
    print_races(pattern)
    if re.search(pattern, "GPU counts"):
        gpu_costs.main()
    if re.search(pattern, "startup"):
        startup.run()


main(*sys.argv[1:])
