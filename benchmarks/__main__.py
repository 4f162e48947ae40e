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
    layouts,
    mode,
    moving,
    products,
    scatters,
    startup,
    strategies,
    sums,
)


def main(pattern: str = "") -> None:
    torch.set_num_threads(2)
    rs.set_num_threads(2)
    print("| Case | reprosum | Fastest peer | Ratio | Target |\n|---|---|---|---|---|")
    modules = everyday, scatters, sums, products, algebra, moving
    cases = [case for each in modules for case in each.CASES if re.search(pattern, case.name)]
    for case in cases:
        harness.run(case)
    runs = everyday.RUNS | distributed.RUNS | mode.RUNS | batches.RUNS | layouts.RUNS
    runs |= strategies.RUNS
    for name, run in runs.items():
        if re.search(pattern, name):
            run()
    print(f"\n{harness.met.count(False)} of {len(harness.met)} rows missed their target")
    if re.search(pattern, "GPU counts"):
        gpu_costs.main()
    if re.search(pattern, "startup"):
        startup.run()


main(*sys.argv[1:])
