"""Runs the cases in batches: on the CPU, there with bounds checking, and on the GPU emulator."""

import faulthandler
import functools
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any
from unittest import mock

import numpy as np
import torch

import reprosum as rs
from reprosum.cpu.common import finish
from reprosum.cpu.runtime.elements import NATIVE_FLOAT64
from reprosum.cpu.sums import ladder
from tests import fusions, oracle, routes, tensor_calls
from tests.backends import GPU_ROUTES, open_backend
from tests.cases import pick, writable
from tests.helpers import KINDS, LAYOUTS, ROOT, assert_same_bits, fenced
from tests.sweep import runs as sweeps
from tools.soak import built, calls, fences

BATCH = 500
# The oracle's time grows with the terms, so most cases are small.
_SIZES = [12] * 10 + [40] * 16 + [200] * 5 + [2500]
_CHECKING = {"NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": str(ROOT / "build" / "soak")}
_SPAWN = multiprocessing.get_context("spawn")


def run_case(seed: int, number: int, backend: Any, fence: Callable[[Any], Any] | None) -> bool:
    """Say whether the result was right, and if not, print why."""
    rng = np.random.default_rng([seed, number])
    families = calls.FAMILIES + built.FAMILIES + built.ON_THE_HOST * (backend.to_host is np.asarray)
    family, kind = pick(rng, families), pick(rng, list(KINDS))
    function, arguments, wanted = family(calls.Draw(rng, kind, pick(rng, _SIZES)))
    placed = list(arguments)
    for at, x in enumerate(arguments):
        if isinstance(x, np.ndarray) and x.size and (fence or x.flags.writeable):
            layout = pick(rng, list(LAYOUTS.values()))
            placed[at] = fence(x) if fence else writable(layout, x) if at == 0 else layout(x)
    rs.set_num_threads(pick(rng, [1, 1, 2, 3, 7]))
    try:
        assert_same_bits(backend(function, *placed), wanted)
    except Exception as error:
        print(f"case {number} of seed {seed}, {family.__name__} of {kind}: {error!r}", flush=True)
        return False
    return True


def on_cpu(seed: int, fence: Callable[[Any], Any] | None = None) -> int:
    """Each batch takes one way of scattering and one of multiplying, or leaves the choice open."""
    rng = np.random.default_rng(seed)
    choices = [[], routes.EAGER_THREADS], routes.STRATEGIES.values()
    choices += ([[], *routes.MULTIPLIERS.values()],)
    patches = [patch for each in choices for patch in pick(rng, list(each))]
    with routes.patched(*patches), open_backend("cpu") as backend:
        return sum(run_case(seed, number, backend, fence) for number in range(BATCH))


def with_bounds_checking(seed: int) -> int:
    fences.at_end = seed % 3 != 0
    return on_cpu(seed, functools.partial(fenced, at_end=fences.at_end))


def on_emulator(seed: int) -> int:
    """Each batch forces one way of scattering, or makes all limits tight, or does neither."""
    routes = ["", "", "-tight", "-tight", "-tight", *(f"-{name}" for name in GPU_ROUTES)]
    with open_backend(f"emulator-{1 + seed % 3}{routes[seed % len(routes)]}") as backend:
        return sum(run_case(seed, number, backend, None) for number in range(BATCH))


def _by_tens(checks: Any, dtypes: list[Any], seed: int) -> int:
    """Each drawn call serves ten cases."""
    right = 0
    for number in range(BATCH // 10):
        rng = np.random.default_rng([seed, number])
        family, dtype = pick(rng, list(checks.FAMILIES)), pick(rng, dtypes)
        try:
            checks.check(rng, family, dtype, [pick(rng, list(KINDS)) for _ in range(10)])
            right += 10
        except Exception as error:
            print(f"call {number} of seed {seed}, {family}: {error!r}", flush=True)
    return right


def on_tensors(seed: int) -> int:
    """Only these calls get torch's threads."""
    torch.set_num_threads(2)
    rs.set_num_threads(2)
    with routes.patched(*routes.EAGER_THREADS * (seed % 2)):
        return _by_tens(tensor_calls, ["f2", "f4", "f8"], seed)


def when_fused(seed: int) -> int:
    return _by_tens(fusions, [*oracle.FLOATS, "f4", "f4"], seed)


def _start_worker(is_checked: bool) -> None:
    faulthandler.enable()
    if is_checked:
        fences.install()


def _run_batches(run: Callable[[int], int], seeds: range) -> int:
    """Return how many cases were right."""
    right = 0
    is_checked = run is with_bounds_checking
    with (
        mock.patch.dict(os.environ, _CHECKING if is_checked else {}, OMP_NUM_THREADS="1"),
        ProcessPoolExecutor(None, _SPAWN, _start_worker, (is_checked,)) as pool,
    ):
        try:
            for done, count in enumerate(pool.map(run, seeds), 1):
                right += count
                print(f"{done} of {len(seeds)} batches", end="\r", file=sys.stderr)
        finally:
            pool.shutdown(cancel_futures=True)
    return right


def _overrun(on_stack: bool) -> None:
    """Tell a kernel that a buffer is longer than it is."""
    fences.install()
    tile, out = np.zeros(4 * finish.PLANE), ladder.np.empty(2 * finish.TILE if on_stack else 8)
    target = ladder.make_target(out)._replace(base=np.ones(2 * finish.TILE))
    count = finish.TILE + 1 if on_stack else len(out) + 1
    finish.finish_tile[NATIVE_FLOAT64].run((target, 0, count, tile, False))


def _require_fences() -> None:
    for on_stack in False, True:
        child = _SPAWN.Process(target=_overrun, args=(on_stack,))
        with mock.patch.dict(os.environ, _CHECKING):
            child.start()
        child.join()
        assert child.exitcode in (-signal.SIGSEGV, -signal.SIGBUS), "an overrun went unnoticed"


def beyond_32_bits() -> None:
    """The last element, whose position needs over 31 bits, decides a tie in float32."""
    x = np.ones(2**31 + 2**23, np.float16)
    x[-1] = 129.5
    assert_same_bits(rs.sum(x, dtype="f4"), np.float32(len(x) + 256))
    assert_same_bits(rs.sum(x, dtype="f8", fold=3), np.float64(len(x) + 128.5))
    assert_same_bits(rs.dot(x, x, dtype="f8"), np.float64(len(x) - 1 + 129.5**2))
    halves = np.array([len(x) // 2, len(x) // 2 + 128.5])
    assert_same_bits(rs.sum(x.reshape(-1, 2), 0, dtype="f8"), halves)
    assert_same_bits(rs.segment_csr(x, [0, len(x) // 2, len(x)], dtype="f8"), halves)
    index = np.zeros(len(x), np.uint8)
    index[1::2] = 1
    assert_same_bits(rs.scatter(x, index, dtype="f8"), halves)


def sweep_the_mode() -> int:
    """Return how many faults all of torch's samples show. Each process takes a share of the ops."""
    with ProcessPoolExecutor(None, _SPAWN) as pool:
        elsewhere = pool.submit(sweeps.on_another_cpu, None)
        parts = list(pool.map(sweeps.sweep, [[name] for name in sweeps.NAMES]))
        emulated = list(pool.map(sweeps.on_the_emulator, sweeps.NAMES))
        compared, faults, _ = elsewhere.result()
    faults += [fault for _, found in emulated for fault in found]
    compared += sum(count for count, _ in emulated)
    faults += [fault for part in parts for fault in part.faults]
    compared += sum(sum(part.comparisons.values()) for part in parts)
    print(*faults, f"{len(faults)} faults in {compared:,} comparisons of the mode's ops", sep="\n")
    return len(faults)


def main(cases: int = 1_000_000, first_seed: int = 0) -> int:
    _require_fences()
    wrong = 0
    percents = {with_bounds_checking: 10, on_emulator: 4, on_tensors: 6, when_fused: 4, on_cpu: 76}
    for run, percent in percents.items():
        seeds = range(first_seed, first_seed - -cases * percent // (100 * BATCH))
        right, count = _run_batches(run, seeds), len(seeds) * BATCH
        print(f"{right:,} of {count:,} cases right {run.__name__.replace('_', ' ')}", flush=True)
        first_seed, wrong = seeds.stop, wrong + count - right
    beyond_32_bits()
    print("one array of over 2**31 elements right")
    return 1 if wrong + sweep_the_mode() else 0
