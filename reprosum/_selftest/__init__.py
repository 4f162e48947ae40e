"""Checks this machine against stored hashes. A hash, once stored, must never change."""

import importlib.metadata
import importlib.util
import json
import platform
from collections.abc import Iterator
from pathlib import Path

import llvmlite.binding

from reprosum._selftest import core


def stored_hashes() -> dict[str, str]:
    return dict(json.loads(Path(__file__).with_name("hashes.json").read_text()))


def _version(package: str) -> str:
    try:
        return f"{package} {importlib.metadata.version(package)}"
    except importlib.metadata.PackageNotFoundError:
        return f"{package} not installed"


def _parts() -> Iterator[tuple[str, dict[str, str]]]:
    yield "NumPy", core.hashes()
    if importlib.util.find_spec("torch") is not None:
        import torch

        from reprosum._selftest import recipes

        yield "torch", recipes.hashes("cpu")
        if torch.cuda.is_available() and importlib.util.find_spec("numba_cuda") is not None:
            yield f"torch on {torch.cuda.get_device_name()}", recipes.hashes("cuda")


def main() -> int:
    """Print a report, and return the exit status."""
    packages = ", ".join(map(_version, ("reprosum", "numpy", "numba", "torch")))
    print(f"Python {platform.python_version()}, {packages}")
    print(f"CPU: {platform.machine()}, {llvmlite.binding.get_host_cpu_name()}", flush=True)
    stored, faults = stored_hashes(), 0
    for part, found in _parts():
        wrong = [name for name, digest in found.items() if stored.get(name) != digest]
        named = f"; these differ: {', '.join(wrong)}" if wrong else ""
        print(f"{part}: {len(found) - len(wrong)} of {len(found)} hashes match{named}", flush=True)
        faults += len(wrong)
    print(
        "FAIL: this machine gives other bits"
        if faults
        else "PASS: this machine gives the stored bits"
    )
    return int(faults > 0)
