"""Gives a verdict on a real GPU within ten minutes, most important first.

Usage: python -m tools.gpu_check [REPORT]. Each line reaches the report as soon as it is known.
"""

import contextlib
import multiprocessing
import os
import re
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

SECONDS = 570
_WORKERS = min(os.cpu_count() or 1, 8)
_PYTEST = f"-m pytest -q -m gpu -n {_WORKERS} --tb=short -rsf --continue-on-collection-errors"


class Step(NamedTuple):
    name: str
    arguments: list[str]  # Python's
    seconds: float  # at most
    success: str = ""  # a pattern that its last line must hold, so that skipping all is no pass
    is_background: bool = False  # it runs on the CPU alone, and ends before the next that is timed
    is_timed: bool = False


def _call(function: str) -> list[str]:
    return ["-c", f"from tools import gpu_check; gpu_check.{function}()"]


def _tests(name: str, seconds: float, files: str) -> Step:
    paths = [f"tests/{file}.py" for file in files.split()]
    return Step(name, [*_PYTEST.split(), *paths], seconds, r"\d+ passed")


def _timings(name: str, seconds: float, pattern: str) -> Step:
    return Step(name, ["-m", "benchmarks.gpu", pattern], seconds, r"\| *$", is_timed=True)


STEPS = [
    Step("selftest on the CPU", ["-m", "reprosum", "selftest"], 330, "PASS", is_background=True),
    Step("every kernel compiles and loads", _call("load_kernels"), 90, "kernels"),
    Step("selftest on the GPU: each recipe of the mode", _call("compare_hashes"), 120, "match"),
    _tests(
        "sums, scatters and products",
        120,
        "api/test_backends cuda/test_scatter_routes cuda/test_residues bounds/test_sums",
    ),
    _tests("training, CUDA graphs and threads", 90, "cuda/test_graphs cuda/test_host"),
    _tests(
        "accumulators, gradients and the rest",
        90,
        "engine/test_accumulator libraries/test_cuda_torch api/test_built cuda/test_user_kernels",
    ),
    _timings("times that have a target", 120, "^(scatter|sum,|GCN).*float32"),
    _timings("other times", SECONDS, "^(?!(scatter|sum,|GCN).*float32)"),
]


def _load(name: str) -> None:
    from reprosum.cuda.runtime import driver
    from tests.cuda_kernels import KERNELS

    KERNELS[name].loaded_in(driver.context_of(0))


def load_kernels() -> None:
    from tests.cuda_kernels import KERNELS

    with ProcessPoolExecutor(_WORKERS, multiprocessing.get_context("spawn")) as pool:
        print(len(list(pool.map(_load, KERNELS))), "kernels")


def compare_hashes() -> None:
    from reprosum._selftest import recipes, stored_hashes

    stored, found = stored_hashes(), recipes.hashes("cuda")
    if wrong := [name for name in found if found[name] != stored[name]]:
        sys.exit(f"{len(wrong)} of {len(found)} differ: {', '.join(wrong)}")
    print(f"all {len(found)} hashes match")


def run_step(step: Step, seconds: float, say: Callable[[str], None]) -> str:
    """Return the verdict."""
    if seconds <= 0:
        return "OUT OF TIME"
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if step.is_background else {}
    process = subprocess.Popen(
        [sys.executable, "-u", *step.arguments],
        env=os.environ | hidden | {"REPROSUM_QUIET": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,  # so that its workers can be stopped with it
    )

    def stop() -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)

    timer, start, last = threading.Timer(seconds, stop), time.monotonic(), ""
    with process:
        timer.start()
        try:
            for line in process.stdout:
                say(line.rstrip())
                last = line.strip() or last
            process.wait()
        finally:
            timer.cancel()
            stop()
    if process.returncode and time.monotonic() - start >= seconds:
        return "OUT OF TIME"
    return "FAIL" if process.returncode or not re.search(step.success, last) else "PASS"


def run(steps: list[Step], report: Path, seconds: float = SECONDS) -> bool:
    """Say whether every step passed. A failure does not stop the steps after it."""
    deadline, verdicts = time.monotonic() + seconds, {}
    waiting: list[tuple[threading.Thread, list[str]]] = []

    def say(line: str) -> None:
        print(line, flush=True)
        with report.open("a") as file:
            print(line, file=file)

    def take(step: Step, say: Callable[[str], None]) -> None:
        say(f"\n## {step.name}\n")
        start = time.monotonic()
        verdict = run_step(step, min(step.seconds, deadline - start), say)
        verdicts[step.name] = verdict
        say(f"\n{verdict}, in {time.monotonic() - start:.0f} s")

    def collect() -> None:
        while waiting:
            thread, lines = waiting.pop()
            thread.join()
            say("\n".join(lines))

    for step in steps:
        if step.is_timed:
            collect()
        if step.is_background:
            lines: list[str] = []
            waiting.append((threading.Thread(target=take, args=(step, lines.append)), lines))
            waiting[-1][0].start()
        else:
            take(step, say)
    collect()
    say("\n## Verdict\n")
    for step in steps:
        say(f"- {verdicts[step.name]}: {step.name}")
    return set(verdicts.values()) == {"PASS"}


def main(path: str = "build/gpu-report.md") -> int:
    import torch

    if not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} finds no GPU")
    report = Path(path)
    report.parent.mkdir(parents=True, exist_ok=True)
    report.write_text(f"# {torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    return int(not run(STEPS, report))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
