"""Times new processes: one with an empty kernel cache, and one after it."""

import os
import subprocess
import sys
import tempfile
import time

_SCRIPTS = {
    "1-D scatter": "rs.scatter_add(np.zeros(1000), 0, np.arange(10**6) % 1000, np.ones(10**6))",
    "scatter of rows": "rs.scatter(np.ones((10**4, 64), 'f4'), np.arange(10**4) % 1000)",
    "sum": "rs.sum(np.ones(10**6))",
}


def _seconds(script: str, cache: str) -> float:
    command = [sys.executable, "-c", f"import numpy as np, reprosum as rs; {script}"]
    start = time.perf_counter()
    subprocess.run(command, env={**os.environ, "NUMBA_CACHE_DIR": cache}, check=True)
    return time.perf_counter() - start


def run() -> None:
    print("\n| From start to result | First process (15 s) | Later process (2 s) |\n|---|---|---|")
    for name, script in _SCRIPTS.items():
        with tempfile.TemporaryDirectory() as cache:
            print(f"| {name} | {_seconds(script, cache):.1f} s | {_seconds(script, cache):.1f} s |")
