"""Where the mode is on: blocks that overlap, decorators, the process, its workers and scripts."""

import asyncio
import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import reprosum.torch as rt
from tests.helpers import ROOT

TERMS = torch.tensor([1e8, 1.0, -1e8])


def is_on():
    """Ask both below autograd and above it."""
    below, above = TERMS.sum(), torch.nn.functional.linear(TERMS[:2], torch.ones(1, 2), TERMS[2:])
    assert below == above
    return bool(below)


def torchs_state():
    flags = torch.utils._python_dispatch.is_in_torch_dispatch_mode()
    keys = torch._C._dispatch_tls_local_include_set()
    return flags, repr(keys), torch._C._len_torch_dispatch_stack(), torch.ScriptFunction.__call__


@pytest.fixture(autouse=True)
def leaves_torch_as_it_was():
    before = torchs_state()
    yield
    rt.disable()
    assert torchs_state() == before and not is_on()


def overlap(first, second, during=lambda: None):
    """Two tasks enter in turn, and leave in the same order. Return what each then sees."""

    async def task(block, steps):
        with block:
            seen = []
            for _ in range(steps):
                await asyncio.sleep(0)
                seen.append(during())
            return is_on(), seen

    async def both():
        return await asyncio.gather(task(first, 2), task(second, 4))

    return asyncio.run(both())


def test_overlapping_tasks():
    shared = rt.reproducible()
    for blocks in (rt.reproducible(), rt.reproducible()), (shared, shared):
        assert [stayed for stayed, _ in overlap(*blocks)] == [True, True]


def is_i0_allowed():
    try:
        return TERMS.i0() is not None
    except NotImplementedError:
        return False


def test_each_task_keeps_its_own_policy():
    found = overlap(rt.reproducible(), rt.reproducible(allow=["aten.i0"]), is_i0_allowed)
    assert found == [(True, [False] * 2), (True, [True] * 4)]


def test_each_task_keeps_its_own_samples():
    def draw():
        return torch.rand(1, 3).tolist()

    def alone(sample, steps):
        with rt.samples([sample], step=sample):
            return True, [draw() for _ in range(steps)]

    with rt.reproducible():
        before = torch.get_rng_state()
        together = overlap(rt.samples([5], step=5), rt.samples([6], step=6), draw)
        assert together == [alone(5, 2), alone(6, 4)]
        assert torch.equal(torch.get_rng_state(), before)


def test_one_block_in_two_threads():
    block, entered, left = rt.reproducible(), threading.Event(), threading.Event()

    def second():
        with block:
            entered.set()
            assert left.wait(60)
            inside = is_on(), torch.backends.mha.get_fastpath_enabled()
        return inside, is_on()

    with ThreadPoolExecutor(1) as threads:
        with block:
            future = threads.submit(second)
            assert entered.wait(60) and is_on()
        assert not is_on()
        left.set()
        assert future.result() == ((True, False), False)
    assert block.report()["replaced"]["aten.sum"] == 2


def test_an_inference_mode_that_ends_inside_the_block_is_reported():
    inference = torch.inference_mode()
    inference.__enter__()
    with pytest.raises(RuntimeError, match="inside inference_mode"):
        rt.enable()
    with pytest.raises(RuntimeError, match="ran plain torch"), rt.reproducible():
        inference.__exit__(None, None, None)


def test_decorators():
    block = rt.reproducible()

    @block
    def generator():
        yield (yield is_on()), is_on()

    @block
    async def coroutine():
        await asyncio.sleep(0)
        return is_on()

    async def stream():
        yield

    running = generator()
    assert next(running) and not is_on() and running.send(7) == (7, True)
    assert block(is_on)() and asyncio.run(coroutine()) and block(is_on).__name__ == "is_on"
    with pytest.raises(TypeError, match="asynchronous generator"):
        block(stream)


def test_allow():
    with rt.reproducible(allow=["aten.i0", "aten.sum"]) as mode:
        assert is_i0_allowed() and is_on()
        with pytest.raises(NotImplementedError, match=r"allow=\['aten.special_i1'\]"):
            torch.special.i1(TERMS)
        with rt.reproducible():
            assert not is_i0_allowed()
    assert mode.report()["unsupported"] == {"aten.special_i1": 1, "aten.i0": 2}
    for error, allow in (ValueError, ["i0"]), (TypeError, [torch.i0]), (TypeError, None):
        with pytest.raises(error, match=r"^allow "):
            rt.enable(allow=allow)


def test_enable_and_disable_reach_threads():
    with ThreadPoolExecutor(1) as earlier, ThreadPoolExecutor(1) as later:

        def where():
            return [is_on(), earlier.submit(is_on).result(), later.submit(is_on).result()]

        earlier.submit(is_on).result()
        mode = rt.enable()
        assert where() == [True, False, True] and not is_i0_allowed()
        rt.disable()
        assert where() == [False] * 3
        assert mode.report()["replaced"]["aten.sum"] == 2
        rt.enable()
        rt.enable(allow=["aten.i0"])
        assert where() == [True, False, True] and later.submit(is_i0_allowed).result()
        earlier.submit(rt.disable).result()
        assert where() == [False] * 3


def test_enable_and_blocks_in_any_order():
    with rt.reproducible():
        rt.enable(allow=["aten.i0"])
        assert not is_i0_allowed()
    assert is_on() and is_i0_allowed()
    with rt.reproducible():
        rt.disable()
        assert is_on()


SCRIPT = """
import json, sys, threading, torch
import helper

def total():
    return torch.tensor([1e8, 1.0, -1e8]).sum().item()

AT_THE_TOP = total()

class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 1
    def __getitem__(self, _):
        return min(total(), AT_THE_TOP, torch.ones(()).i0().item())

if __name__ == "__main__":
    found = [total()]
    thread = threading.Thread(target=lambda: found.append(total()))
    thread.start(), thread.join()
    for method in sys.argv[2:]:
        loader = torch.utils.data.DataLoader(Data(), num_workers=1, multiprocessing_context=method)
        found += [x.item() for x in loader]
    print(json.dumps([found, sys.argv[1]]))
    sys.exit(7)
"""


def python(*arguments, cwd=ROOT):
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=600
    )


@pytest.mark.slow
def test_run_covers_a_script_its_threads_and_its_workers(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    (tmp_path / "helper.py").touch()
    run = "-m", "reprosum", "run", "--allow", "aten.i0"
    done = python(*run, tmp_path / "script.py", "--trace", "fork", "spawn", "forkserver")
    assert (done.returncode, json.loads(done.stdout)) == (7, [[1] * 5, "--trace"]), done.stderr
    done = python(*run, "-m", "script", "-m", cwd=tmp_path)
    assert (done.returncode, json.loads(done.stdout)) == (7, [[1] * 2, "-m"]), done.stderr
    done = python(*run, "--plain", tmp_path / "script.py", "-h", "fork")
    assert json.loads(done.stdout) == [[0] * 3, "-h"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name a script"),
        (["missing.py"], "there is no file missing.py"),
        (["-m", "torch.distributed.run", "x.py"], "ranks would run plain torch"),
    ],
)
def test_run_refuses(arguments, message):
    done = python("-m", "reprosum", "run", *arguments)
    assert done.returncode == 2 and message in done.stderr


@pytest.mark.slow
def test_run_under_torchrun(tmp_path):
    (tmp_path / "script.py").write_text(
        "import os, torch\n"
        "assert torch.tensor([1e8, 1.0, -1e8]).sum() == 1\n"
        "torch.ones(2) * int(os.environ['RANK'])\n"
    )
    launcher = "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"
    loopback = "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    run = "-m", "reprosum", "run", "--trace", "trace", "script.py"
    done = python(*launcher, *loopback, *run, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    done = python("-m", "reprosum", "diff", "trace.0", "trace.1", cwd=tmp_path)
    assert done.returncode == 1 and "script.py:3" in done.stdout
