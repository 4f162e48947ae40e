"""Forks, Python threads, flush-to-zero, and installs that cannot cache."""

import multiprocessing
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from numba.core.compiler_lock import global_compiler_lock

import reprosum as rs
from reprosum.cpu import pool
from tests import oracle
from tests.helpers import ROOT, assert_same_bits, hard, run_python, tensor

forks = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
RNG = np.random.default_rng(0)
SRC, INDEX = RNG.standard_normal(400_000, "f4"), RNG.integers(0, 100, 400_000)


class Scatters(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, item):
        out = rs.scatter(SRC, INDEX)
        return out, sum(thread.name == "reprosum" for thread in threading.enumerate())


@forks
def test_a_dataloader_worker_gets_the_same_bits_and_its_own_threads():
    wanted = rs.scatter(SRC, INDEX)
    loader = torch.utils.data.DataLoader(
        Scatters(), None, num_workers=1, multiprocessing_context="fork", timeout=120
    )
    for out, workers in loader:
        assert_same_bits(out, wanted)
        assert workers == 1


def _use_the_compiler():
    with global_compiler_lock:
        assert rs.sum([1.0, 2.0]) == 3


@forks
def test_fork_while_another_thread_compiles():
    holding = threading.Event()

    def compile_slowly():
        with global_compiler_lock:
            holding.set()
            threading.Event().wait(0.5)

    thread = threading.Thread(target=compile_slowly)
    thread.start()
    holding.wait()
    child = multiprocessing.get_context("fork").Process(target=_use_the_compiler, daemon=True)
    child.start()
    child.join(120)
    thread.join()
    assert child.exitcode == 0


def test_many_python_threads():
    wanted = oracle.reduce(SRC), rs.scatter(SRC, INDEX)

    def work(seed):
        rs.set_num_threads(1 + seed % 4)
        order = np.random.default_rng(seed).permutation(len(SRC))
        return rs.sum(SRC[order]), rs.scatter(SRC[order], INDEX[order])

    with ThreadPoolExecutor(8) as threads:
        for results in threads.map(work, range(32)):
            for got, expected in zip(results, wanted, strict=True):
                assert_same_bits(got, expected)


def test_the_pool_passes_on_an_error_and_goes_on():
    with pytest.raises(ZeroDivisionError):
        pool.run_all(lambda n: 1 / n, [1, 0, 2])
    assert pool.run_all(abs, [-1, -2, -3]) == [1, 2, 3]


@pytest.fixture
def torchs_team():
    rs.sum(torch.ones(2))
    if pool._pool.team is None:
        pytest.skip("torch has no OpenMP team that we can use here")
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def helper_of(**options):
    """Return the thread that helps with two tasks, each of which waits for the other."""
    barrier = threading.Barrier(2, timeout=60)
    found = pool.run_all(lambda _: (barrier.wait(), threading.get_ident())[1], [0, 1], **options)
    (helper,) = set(found) - {threading.get_ident()}
    return (
        "ours"
        if helper in {t.ident for t in threading.enumerate() if t.name == "reprosum"}
        else "torch's"
    )


@pytest.mark.usefixtures("torchs_team")
def test_torchs_threads_help_only_the_main_thread_and_within_our_limit():
    assert helper_of() == "torch's"
    assert helper_of(may_share=False) == "ours"
    with ThreadPoolExecutor(1) as threads:
        assert threads.submit(helper_of).result() == "ours"
    torch.set_num_threads(3)
    assert helper_of() == "ours"


@pytest.mark.usefixtures("torchs_team")
def test_an_interrupt_gets_out_of_torchs_threads():
    def interrupt(_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        pool.run_all(interrupt, [0, 1, 2])
    assert helper_of() == "torch's"


@pytest.mark.parametrize("in_the_parent", ["", "import reprosum; reprosum.sum(x)"])
def test_a_forked_child_does_not_wait_for_torchs_threads(in_the_parent):
    code = f"""
import os, signal, torch
x = torch.ones(10**6)
{in_the_parent}
if os.fork() == 0:
    signal.alarm(200)
    import reprosum
    print(int(reprosum.sum(x)), flush=True)
    os._exit(0)
os.wait()
"""
    assert run_python(code, OMP_NUM_THREADS="2") == "1000000"


def test_torchs_thread_count_is_left_alone():
    before = torch.get_num_threads()
    rs.set_num_threads(before + 3)
    rs.sum(SRC)
    assert torch.get_num_threads() == before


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
    for blocked in install / "cpu" / "__pycache__", tmp_path / "home":
        blocked.touch()
    nowhere = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(tmp_path / "home"))
    assert run_python(SUM, cwd=tmp_path, **nowhere) == f"1.0 {install / '__init__.py'}"
    assert not list(tmp_path.rglob("*.nbc"))


def test_the_cache_is_used_until_a_source_changes_or_it_is_damaged(install, tmp_path):
    code = """
import numpy as np
from reprosum.cpu.grouping import _make_cursors
print(len(_make_cursors[np.dtype("u4")].dispatcher.stats.cache_hits))
"""

    def hits():
        return int(run_python(code, cwd=tmp_path, NUMBA_CACHE_DIR=str(tmp_path / "cache")))

    assert [hits(), hits()] == [0, 1]
    with (install / "_core" / "estimate.py").open("a") as source:
        source.write("# an edit\n")
    assert hits() == 0
    for cached in tmp_path.rglob("*.nbc"):
        cached.write_bytes(cached.read_bytes()[:100])
    assert hits() == 0


def test_a_cpu_without_avx_or_fma_gives_the_same_bits():
    code = """
import numpy as np, reprosum as rs
from tests.helpers import hard
rng = np.random.default_rng(0)
x, index = hard(rng, "whole range", (3000, 9), "f2"), rng.integers(0, 9, 3000)
print(rs.scatter(x, index, reduce="mean").tobytes().hex(), rs.mean(x).tobytes().hex())
"""
    assert run_python(code, NUMBA_CPU_NAME="generic") == run_python(code)
