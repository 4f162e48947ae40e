"""Forks, Python threads, our pool and torch's threads."""

import multiprocessing
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from numba.core.compiler_lock import global_compiler_lock

import reprosum as rs
from reprosum.cpu.runtime import openmp, pool, room, teams
from reprosum.cpu.runtime.jit import kernel
from reprosum.cpu.runtime.room import ASK
from reprosum.cpu.runtime.shared import callback
from reprosum.cpu.runtime.words import invoke
from tests import oracle, tensor_calls
from tests.helpers import KINDS, assert_same_bits, run_python
from tests.routes import patched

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


on_linux = pytest.mark.skipif(sys.platform != "linux", reason="torch shares its threads on Linux")


@pytest.fixture
def torchs_threads(monkeypatch):
    """A sandbox may hide whether this process is a fork, and it is not one."""
    rs.sum(torch.ones(2))
    monkeypatch.setattr(openmp, "_is_surely_not_a_fork", lambda: True)
    pool.share_threads_with(torch._C.__file__)
    assert pool._pool.shared is not None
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


@on_linux
@pytest.mark.usefixtures("torchs_threads")
def test_torchs_threads_help_only_the_main_thread_and_within_our_limit():
    assert helper_of() == "torch's"
    assert helper_of(may_share=False) == "ours"
    with ThreadPoolExecutor(1) as threads:
        assert threads.submit(helper_of).result() == "ours"
    torch.set_num_threads(3)
    assert helper_of() == "ours"


@on_linux
@pytest.mark.usefixtures("torchs_threads")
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


_INTERRUPTED_LOOP = """
import os, random, signal, sys, threading, {library}, reprosum as rs
signal.signal(signal.SIGINT, signal.default_int_handler)
a, caught = {library}.ones((300, 300)), 0
sys.unraisablehook = lambda _: os._exit(3)
for _ in range(60):
    try:
        threading.Timer(random.uniform(0.002, 0.01), os.kill, (os.getpid(), signal.SIGINT)).start()
        for _ in range(20_000):
            rs.matmul(a, a)
    except KeyboardInterrupt:
        caught += 1
print(caught, int(rs.matmul(a, a).min()))
"""


@pytest.mark.parametrize("library", ["torch", "numpy"])
def test_ctrl_c_is_never_swallowed(library):
    """The first ones arrive while kernels are loaded or compiled."""
    code = _INTERRUPTED_LOOP.format(library=library)
    assert run_python(code, OMP_NUM_THREADS="2") == "60 300"


def test_ctrl_c_inside_a_callback_of_llvms_stops_the_program():
    code = """
import signal
from numba.core import codegen
signal.signal(signal.SIGINT, signal.default_int_handler)
hook = codegen.JITCodeLibrary._object_getbuffer_hook
times = [1]
def interrupted(module):
    if "reduce" in module.name and times and times.pop():
        signal.raise_signal(signal.SIGINT)
    return hook(module)
codegen.JITCodeLibrary._object_getbuffer_hook = interrupted
import reprosum
try:
    reprosum.sum([1.0])
except KeyboardInterrupt:
    print("stopped")
print(reprosum.sum([1.0]))
"""
    assert run_python(code).split() == ["stopped", "1.0"]


@pytest.mark.parametrize("make", [np.asarray, torch.from_numpy])
def test_eight_threads_multiply_one_shape_some_with_nan(make):
    pairs = RNG.standard_normal((8, 2, 40, 40), "f4")
    pairs[::2, 0, 3, 5] = np.nan

    def work(pair):
        wanted = oracle.matmul(*pair, np.dtype("f4"))
        for _ in range(300):
            assert_same_bits(rs.matmul(*map(make, pair)), wanted)

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(work, pairs))


@callback
def _refuse(start):
    if start:
        raise ZeroDivisionError(start)
    return 0


@kernel()
def _asking(start: int, stop: int) -> int:
    return invoke(ASK.value, (_refuse.value, 1, start)) + stop - start


@pytest.mark.parametrize("is_native", [pytest.param(True, marks=on_linux), False])
def test_an_error_in_any_threads_callback_reaches_the_caller(is_native, request):
    if is_native:
        request.getfixturevalue("torchs_threads")
    with patched(*[(pool, "PARALLEL", 0)] * (not is_native)):
        assert pool.has_native_threads() == is_native
        for _ in range(50):
            with pytest.raises(ZeroDivisionError, match="5"):
                teams.launch(_asking[()], [(0, 5), (5, 9)])
            assert teams.launch(_asking[()], [(0, 5), (0, 9)]) == 14


def test_a_lack_of_scratch_raises_and_the_next_call_works():
    def refuse(*_):
        raise MemoryError

    wanted = rs.scatter(SRC, INDEX)
    with patched((room, "USABLE_WORDS", 0)):
        assert_same_bits(rs.scatter(SRC, INDEX), wanted)
        with patched((room, "aligned", refuse)), pytest.raises(MemoryError):
            rs.scatter(SRC, INDEX)
    assert_same_bits(rs.scatter(SRC, INDEX), wanted)


@on_linux
@pytest.mark.usefixtures("torchs_threads", "eager_threads")
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("family", tensor_calls.FAMILIES)
def test_hard_data_on_torchs_threads(family, dtype):
    rng = np.random.default_rng(0)
    assert pool.has_native_threads()
    for _ in range(8):
        tensor_calls.check(rng, family, dtype, KINDS)
