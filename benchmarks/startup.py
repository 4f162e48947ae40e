"""Times new processes: one with an empty kernel cache, and one after it."""

import os
import subprocess
import sys
import tempfile
import time

from reprosum.cpu.runtime.notice import SILENCER

_SCRIPTS = {
    "1-D scatter": "rs.scatter_add(np.zeros(1000), 0, np.arange(10**6) % 1000, np.ones(10**6))",
    "scatter of rows": "rs.scatter(np.ones((10**4, 64), 'f4'), np.arange(10**4) % 1000)",
    "sum": "rs.sum(np.ones(10**6))",
    "Importing torch and building an optimiser, without us": """
import torch
torch.optim.AdamW(torch.nn.Linear(1, 1).parameters())
""",
    "MLP step, with importing torch": """
import torch, reprosum.torch as rt
from torch import nn
with rt.reproducible():
    layers = nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 10)
    model = nn.Sequential(*layers)
    optimiser = torch.optim.AdamW(model.parameters())
    nn.functional.cross_entropy(model(torch.randn(128, 784)), torch.randint(10, (128,))).backward()
    optimiser.step()
""",
}


def _seconds(script: str, cache: str) -> float:
    imports = "import numpy as np, reprosum as rs\n" * ("rs." in script)
    command = [sys.executable, "-c", imports + script]
    start = time.perf_counter()
    subprocess.run(command, env={**os.environ, "NUMBA_CACHE_DIR": cache, SILENCER: "1"}, check=True)
    return time.perf_counter() - start


def run() -> None:
    print("\n| From start to result | First process | Later process |\n|---|---|---|")
    for name, script in _SCRIPTS.items():
        with tempfile.TemporaryDirectory() as cache:
            print(f"| {name} | {_seconds(script, cache):.1f} s | {_seconds(script, cache):.1f} s |")
