"""Processes that flush to zero, cannot cache, or run on an old CPU."""

import pkgutil
import shutil

import numpy as np
import pytest
import torch

import reprosum as rs
from reprosum._jobs import sources
from tests import oracle
from tests.helpers import ROOT, assert_same_bits, hard, run_python, tensor

RNG = np.random.default_rng(0)


@pytest.mark.parametrize("dtype", oracle.FLOATS, ids=str)
def test_flush_to_zero(dtype):
    x, index = hard(RNG, "subnormal", (300, 9), dtype), RNG.integers(0, 4, 300)
    base, others = x[:4].copy(), hard(RNG, "normal", (300, 14), dtype)
    calls = [
        (lambda: rs.sum(x), oracle.reduce(x)),
        (lambda: rs.matmul(x.T, others), oracle.matmul(x.T, others, dtype)),
        (lambda: rs.cumsum(x, 0), oracle.cumsum(x, 0, dtype)),
        (lambda: rs.norm(x, axis=0), oracle.moment(x, 0, dtype)),
        (lambda: rs.sum(x, fold=3), oracle.reduce(x, fold=3)),
        (lambda: rs.mean(x, 0), oracle.reduce(x, 0, mean=True)),
        (lambda: rs.index_add(base, 0, index, x), oracle.scatter(base, 0, index, x)),
        (
            lambda: rs.index_add(base, 0, index, x, alpha=0.3),
            oracle.scatter(base, 0, index, x, 0.3),
        ),
    ]
    smallest = np.array([1, 1], "u4").view("f4")
    leaf, upstream = tensor(x[0]).requires_grad_(), tensor(x[0, :1])
    gradient = oracle.as_array([oracle.total(oracle.numbers(x[0, :1]), dtype, 9)] * 9, 9, dtype)
    if not torch.set_flush_denormal(True):
        pytest.skip("this CPU cannot flush to zero")
    try:
        results = [call() for call, _ in calls]
        rs.mean(leaf, keepdim=True).backward(upstream)
        assert rs.sum(smallest).view("u4") == 2
        assert np.sum(smallest).view("u4") == 0, "the caller's mode must be back, and it flushes"
    finally:
        torch.set_flush_denormal(False)
    for got, (_, wanted) in zip(results, calls, strict=True):
        assert_same_bits(got, wanted)
    assert_same_bits(leaf.grad, gradient)


def test_flush_to_zero_before_import_and_in_the_workers():
    code = """
import numpy as np, torch
torch.set_flush_denormal(True)
import reprosum as rs
rs.set_num_threads(2)
x = np.ones(10**6, "u8").view("f8")
tiny = np.array(3, "u8").view("f8").item()
print(rs.sum(x).view("u8"), rs.index_add(np.zeros(1), 0, [0], [2.0], alpha=tiny).view("u8")[0])
"""
    assert run_python(code) == "1000000 6"


SUM = "import reprosum; print(reprosum.sum([1e16, 1.0, -1e16]), reprosum.__file__)"


@pytest.fixture
def install(tmp_path):
    ignore = shutil.ignore_patterns("__pycache__")
    return shutil.copytree(ROOT / "reprosum", tmp_path / "reprosum", ignore=ignore)


def test_an_install_with_nowhere_to_cache(install, tmp_path):
    # A file where each directory would go stops even root from writing.
    for blocked in install / "cpu/runtime/__pycache__", tmp_path / "home":
        blocked.touch()
    nowhere = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(tmp_path / "home"))
    assert run_python(SUM, cwd=tmp_path, **nowhere) == f"1.0 {install / '__init__.py'}"
    assert not list(tmp_path.rglob("*.nbc"))


def test_the_cache_is_used_until_a_source_changes_or_it_is_damaged(install, tmp_path):
    code = """
from reprosum.cpu.runtime.teams import _close
print(len(_close[()].dispatcher.stats.cache_hits))
"""

    def hits():
        return int(run_python(code, cwd=tmp_path, NUMBA_CACHE_DIR=str(tmp_path / "cache")))

    assert [hits(), hits()] == [0, 1]
    with (install / "_core/summation/estimate.py").open("a") as source:
        source.write("EDITED = 1\n")
    assert hits() == 0
    for pattern, length in ("*.nbc", 100), ("*.nbi", 100), ("*.nbi", 0):
        for cached in tmp_path.rglob(pattern):
            cached.write_bytes(cached.read_bytes()[:length])
        assert [hits(), hits()] == [0, 1]


@pytest.mark.parametrize(
    ("kernel", "reached", "beyond"),
    [
        (
            "cpu.sums.strategy:reduce",
            ["cpu/sums/exact", "cpu/runtime/linking", "cpu/runtime/pool", "_core/summation/wide"],
            ["cpu/matmul/gemm", "cpu/layers/norms", "_core/elementwise/gamma", "cuda/layers"],
        ),
        (
            "cuda.sums.exact:sum_exactly",
            ["cuda/runtime/jit", "cuda/runtime/teams", "_core/machine"],
            ["cuda/scatter/table", "cpu/sums/exact"],
        ),
    ],
)
def test_a_kernels_cache_key_follows_the_code_that_it_reaches(
    install, kernel, reached, beyond, monkeypatch
):
    function = pkgutil.resolve_name(f"reprosum.{kernel}").function
    compiler = f"reprosum.{kernel.partition('.')[0]}.runtime.jit"
    monkeypatch.setattr(sources, "_ROOT", install.parent)
    monkeypatch.setattr(sources, "_digest", sources._digest.__wrapped__)
    monkeypatch.setattr(sources, "_read", sources._read.__wrapped__)

    def is_changed_by(name, line, function=function):
        before, path = sources.source_digest(function, compiler), install / f"{name}.py"
        path.write_text(f"{path.read_text()}{line}\n")
        return sources.source_digest(function, compiler) != before

    assert all(is_changed_by(name, "EDITED = 1") for name in reached)
    assert not any(is_changed_by(name, "EDITED = 1") for name in beyond)
    assert not any(is_changed_by(name, "# a comment") for name in reached)
    assert is_changed_by("_core/elementwise/gamma", "AGAIN = 1", lambda: kernel)  # a closure


def test_a_cpu_without_avx_or_fma_gives_the_same_bits():
    code = """
import numpy as np, reprosum as rs
from tests.helpers import hard
rng = np.random.default_rng(0)
x, index = hard(rng, "whole range", (3000, 9), "f2"), rng.integers(0, 9, 3000)
print(rs.scatter(x, index, reduce="mean").tobytes().hex(), rs.mean(x).tobytes().hex())
"""
    assert run_python(code, NUMBA_CPU_NAME="generic") == run_python(code)


def test_the_kernels_target_is_llvms_and_not_the_hosts():
    """x64 Python on an Arm laptop is told that the machine is ARM64."""
    code = "import platform; platform.machine = lambda: {!r}; " + SUM
    assert [run_python(code.format(name))[:3] for name in ("ARM64", "AMD64")] == ["1.0"] * 2
