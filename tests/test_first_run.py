"""What someone with an empty kernel cache sees, and filling it ahead of time."""

import subprocess
import sys

import pytest

from tests.helpers import ROOT, run_python

pytestmark = pytest.mark.slow

_IMPATIENT = """
import sys, reprosum
from reprosum.cpu.runtime import notice
notice.PATIENCE, sys.stderr = 0, sys.stdout
reprosum.sum([1.0])
"""
_TIERS = """
import reprosum
from reprosum.cpu.runtime import tiers
from reprosum.cpu.sums.along_terms import sum_runs
for calls in 1, tiers.CALLS:
    assert {reprosum.sum([1e16, 1.0, -1e16]) for _ in range(calls)} == {1}
    print(bool(sum_runs), end=" ")
"""
_NOT_LISTED = """
import torch, reprosum.torch as rt
from reprosum.cpu import variants
from tests import models
for build in models.MODELS.values():
    with rt.reproducible():
        model, loss = build()
        optimiser = torch.optim.AdamW(model.parameters())
        for _ in range(4):
            models.step(model, loss, optimiser)
used = {(name, key) for name, kernel in variants.kernels().items() for key in kernel}
print(len(used) > 10, used - set(variants.jobs()))
"""


def test_the_notice_comes_once_and_only_while_compiling(tmp_path):
    loud, quiet = ({"NUMBA_CACHE_DIR": str(tmp_path / name)} for name in "ab")
    assert run_python(_IMPATIENT, **loud).count("python -m reprosum compile") == 1
    assert run_python(_IMPATIENT, **loud) == ""
    assert run_python(_IMPATIENT, **quiet, REPROSUM_QUIET="1") == ""


def test_compile_covers_what_training_needs():
    command = [sys.executable, "-m", "reprosum", "compile"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    assert "100%" in done.stderr
    assert run_python(_NOT_LISTED) == "True set()"


def test_a_special_kernel_waits_for_many_calls_unless_it_is_cached(tmp_path):
    assert run_python(_TIERS, NUMBA_CACHE_DIR=str(tmp_path)) == "False True"
    assert run_python(_TIERS, NUMBA_CACHE_DIR=str(tmp_path)) == "True True"
