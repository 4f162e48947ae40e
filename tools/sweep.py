"""Checks exp, log, tanh and erf at every float32. Usage: python -m tools.sweep [NAME...]

torch's float64 function decides each input whose result is not near a rounding boundary, and
mpmath the rest. The nearest of those are written to tests/hard_cases.json.
"""

import json
import sys
from pathlib import Path

import mpmath
import numpy as np
import torch

from reprosum._core.elementwise import functions
from reprosum.cpu import backend as cpu
from tests import oracle

NAMES = "exp", "log", "tanh", "erf"
HARD_CASES = Path(__file__).parent.parent / "tests" / "hard_cases.json"

_CHUNK, _KEPT = 1 << 20, 24
# Hundreds of times the error of torch's float64 functions.
_DOUBT = 2.0**-44


def correctly_rounded(name: str, x: float, dtype: str = "f4") -> tuple[float, float]:
    """Return the result, and its relative distance from the nearest rounding boundary."""
    with mpmath.workprec(400):
        true = getattr(mpmath, name)(mpmath.mpf(x))
        value = oracle.Fraction(*mpmath.libmp.to_rational(true._mpf_))
    nearest = oracle.rounded(value, dtype)
    if not np.isfinite(nearest) or value == 0:
        return nearest, 1.0
    other = float(
        np.nextafter(
            np.dtype(dtype).type(nearest),
            np.dtype(dtype).type(np.inf if value > nearest else -np.inf),
        )
    )
    middle = (oracle.Fraction(nearest) + oracle.Fraction(other)) / 2 if np.isfinite(other) else 0
    return nearest, abs(float(middle / value - 1))


def sweep(name: str) -> tuple[int, list[tuple[float, float]]]:
    """Return how many results are wrong, and the hard inputs with their distances."""
    wrong, hard, ours = 0, [], np.empty(_CHUNK, np.float32)
    for start in range(0, 1 << 32, _CHUNK):
        x = (np.arange(_CHUNK, dtype=np.uint32) + np.uint32(start)).view(np.float32)
        cpu.evaluate(getattr(functions, name), ours, [x])
        reference = getattr(torch, name)(torch.from_numpy(x).double())
        below, above = ((reference * (1 + side * _DOUBT)).float().numpy() for side in (-1, 1))
        suspects = (ours.view(np.int32) != below.view(np.int32)) | (below != above)
        for at in np.flatnonzero(suspects & ~(np.isnan(ours) & np.isnan(below))):
            if below[at] == above[at] or np.isnan(below[at]):
                wrong += 1
                continue
            nearest, distance = correctly_rounded(name, float(x[at]))
            wrong += nearest != float(ours[at])
            hard.append((distance, float(x[at])))
    return wrong, sorted(hard)


def main(*names: str) -> int:
    cases, faults = json.loads(HARD_CASES.read_text()) if HARD_CASES.exists() else {}, 0
    torch.set_num_threads(1)  # its idle threads would spin against ours
    for name in names or NAMES:
        wrong, hard = sweep(name)
        nearest = f"2**{np.log2(hard[0][0]):.1f}"
        print(
            f"{name}: {wrong} wrong; mpmath decided {len(hard)}, the nearest at {nearest}",
            flush=True,
        )
        cases[name], faults = [x.hex() for _, x in hard[:_KEPT]], faults + wrong
        HARD_CASES.write_text(json.dumps(cases, indent=1) + "\n")
    return int(faults > 0)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
