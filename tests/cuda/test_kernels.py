"""What the CUDA back end compiles to, what a call costs, and where it runs."""

import importlib
import pkgutil
import re
import threading

import numpy as np
import pytest

import reprosum as rs
import reprosum.cuda
from benchmarks import gpu_costs
from reprosum._core.elementwise import (
    activations,  # noqa: F401
    arithmetic,  # noqa: F401
    functions,  # noqa: F401
    layers,  # noqa: F401
    philox,  # noqa: F401
)
from reprosum._core.elementwise.formula import FORMULAS
from reprosum.cuda import elementwise
from reprosum.cuda.runtime import driver, jit
from tests import oracle
from tests.gpu_emulator import emulated_gpu
from tests.helpers import ROOT, assert_same_bits, hard, run_python

KERNELS = {
    kernel.name: kernel
    for module in pkgutil.walk_packages(reprosum.cuda.__path__, "reprosum.cuda.")
    for kernel in vars(importlib.import_module(module.name)).values()
    if isinstance(kernel, jit.Kernel)
}
KERNELS |= {kernel.name: kernel for kernel in map(elementwise.kernel_of, FORMULAS.values())}
FUSABLE = r"\b(mul|add|sub)\.f(32|64)\b"


@pytest.fixture
def gpu():
    with emulated_gpu(seed=1) as gpu:
        yield gpu


def ran(gpu, name):
    return any(name in entry for entry in gpu.machine.kernels_run)


def test_every_kernel_in_the_source_is_checked_under_a_name_of_its_own():
    declared = [x.read_text().count("\n@Kernel\n") for x in (ROOT / "reprosum/cuda").rglob("*.py")]
    assert len(KERNELS) == sum(declared) + len(FORMULAS) > len(FORMULAS) + 20


@pytest.mark.parametrize("name", KERNELS)
def test_what_a_kernel_compiles_to(gpu, name):
    with driver.context_of(0):
        (ptx,) = {KERNELS[name].ptx(capability) for capability in ((8, 0), (9, 0))}
    for capability in (8, 0), (9, 0):
        cubin, log = jit.link(ptx, True, capability, "-Xptxas=-v", "-verbose")
        assert cubin.startswith(b"\x7fELF")
        assert set(re.findall(r"(\d+) bytes spill", log)) == {"0"}
        if name.startswith(
            ("sums.estimates.", "scatter.table_adds.")
        ):  # their loops stay in registers
            assert " 0 bytes stack frame" in log
    text = ptx.decode()
    assert not re.search(rf"\.ftz|\.approx|\.func|{FUSABLE}", text)
    assert {kind[1:] for kind in re.findall(r"\b(?:atom|red)\.\S+\.(\w+)\s", text)} <= {"64"}
    assert not re.search(r"\b(atom|red)\.\S*(f64|shared)", text)
    assert not re.search(r"\batom\.(?!\S*cas)", text)  # nothing waits for a result that it drops
    assert text.count(".param .") * 8 == KERNELS[name].parameters.size


@pytest.mark.parametrize("name", gpu_costs.CALLS)
def test_ordinary_data_costs_at_most_two_small_reads(name):
    counts = gpu_costs.measure(name, 1 << 14)
    assert counts["host_reads"] <= 2 and counts["bytes_to_host"] < 5000


def test_the_documented_costs_are_the_emulators():
    assert gpu_costs.table() in (ROOT / "docs" / "cuda.md").read_text()


def test_rung_3_stays_on_the_device(gpu):
    x = hard(np.random.default_rng(0), "near overflow", (100, 100), "f8")
    index = np.arange(100) % 7
    for call in (
        rs.sum,
        rs.var,
        rs.cumsum,
        lambda y: rs.scatter(y, index),
        lambda y: rs.matmul(y, y),
    ):
        gpu.counts.clear()
        assert_same_bits(gpu.to_host(call(gpu.to_device(x))), call(x))
        assert gpu.counts["bytes_to_host"] < 5000
    assert ran(gpu, "finish_exactly") and ran(gpu, "scan_exactly")


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_estimates_settle_ordinary_data(gpu, dtype, monkeypatch):
    monkeypatch.setattr("reprosum.cuda.sums.ladder.resolve", lambda work: None)
    x = hard(np.random.default_rng(0), "normal", (150, 150), dtype)
    for call in rs.sum, lambda y: rs.sum(y[:10], 0), rs.var, rs.cumsum, lambda y: rs.matmul(y, y):
        assert_same_bits(gpu.to_host(call(gpu.to_device(x))), call(x))
    assert not ran(gpu, "exactly")


@pytest.mark.parametrize("cells", [1000, 10**6])
@pytest.mark.parametrize("fold", [None, 3])
def test_a_hub_does_not_queue_the_atomics(gpu, cells, fold, monkeypatch):
    rng, rows = np.random.default_rng(0), 50_000
    index = gpu.to_device(np.where(rng.random(rows) < 0.9, 123, rng.integers(0, cells, rows)))
    src, hottest = gpu.to_device(hard(rng, "normal", rows, "f4")), []
    for hubs_from in 0, rows + 1:
        monkeypatch.setattr("reprosum.cuda.scatter.indices.HUBS_FROM", hubs_from)
        gpu.counts.clear()
        rs.scatter(src, index, dim_size=cells, fold=fold)
        hottest.append(gpu.counts["most_on_one_word"])
    assert hottest[0] <= 1024 and hottest[1] > 0.8 * rows


def test_an_update_costs_the_same_in_any_target(gpu):
    src, moved = gpu.to_device(np.ones(100)), set()
    for cells in 10**5, 10**7:
        target = gpu.to_device(np.zeros(cells))
        gpu.counts.clear()
        rs.index_add_(target, 0, np.arange(100) * 997, src)
        moved.add(gpu.counts["bytes_written"])
    assert len(moved) == 1


def test_offsets_beyond_32_bits(gpu):
    stride = 2**32 + 8
    memory = np.empty(stride + 8, np.uint8)  # of which only two pages are touched
    gpu.machine.register(memory, memory.ctypes.data, memory.size, 0)
    values = np.ndarray(2, "f8", memory, strides=stride)
    values[:] = 1, 2
    x = gpu.cupy.ndarray.over(values, gpu.cupy.cuda.Device(0))
    rs.index_add_(x, 0, [1], gpu.to_device(np.array([4.0])))
    assert gpu.to_host(rs.sum(x)) == 7


def test_the_arrays_own_device_and_its_current_stream(gpu):
    """The emulated driver refuses any other."""
    x = hard(np.random.default_rng(0), "normal", (60, 60), "f4")
    results = []
    for gpu.streams[2] in 0, 0xABCD:
        on_gpu = gpu.to_device(x, 2)
        thread = threading.Thread(target=lambda y: results.append(rs.matmul(y, y)), args=[on_gpu])
        thread.start()
        thread.join()
    assert [out.device.id for out in results] == [2, 2] and not driver.api.contexts
    assert_same_bits(gpu.to_host(results[1]), oracle.matmul(x, x, "f4"))


def test_an_accumulator_leaves_the_memory_of_another_stream(gpu):
    total = rs.Accumulator(like=gpu.to_device(np.ones(1))).add(gpu.to_device(np.array([1e16, 1])))
    before = total._sums.like
    total.add(gpu.to_device(np.zeros(1)))
    assert total._sums.like is before and not gpu.counts["device_waits"]
    gpu.streams[0] = 0xABCD
    total.add(gpu.to_device(np.zeros(1)))
    assert total._sums.like.address != before.address and gpu.counts["device_waits"] == 2
    assert gpu.to_host(total.add(gpu.to_device(np.array(-1e16))).result()) == 1


def test_emulated_float64_products_are_refused(gpu, monkeypatch):
    monkeypatch.setenv("CUBLAS_EMULATE_DOUBLE_PRECISION", "1")
    x = gpu.to_device(np.ones((200, 200), "f4"))
    with pytest.raises(RuntimeError, match="CUBLAS_EMULATE_DOUBLE_PRECISION"):
        rs.matmul(x, x)


def test_a_gpu_that_the_linker_does_not_know_gets_the_ptx(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    ptx = b".version 8.0\n.target sm_75\n.address_size 64\n.visible .entry f() { ret; }\n\0"
    assert jit.assemble("f", ptx, (9, 0)).startswith(b"\x7fELF")
    assert jit.assemble("f", ptx, (99, 0)) == ptx


def test_mixed_devices(gpu):
    host = np.ones(3)
    first, second = gpu.to_device(host), gpu.to_device(host, 1)
    with pytest.raises(ValueError, match="x is on GPU 0, but y is on GPU 1"):
        rs.dot(first, second)
    with pytest.raises(ValueError, match="y is on GPU 0, but another operand is on the CPU"):
        rs.dot(host, first)
    with pytest.raises(
        ValueError, match="source has type ndarray, but another operand is on a GPU"
    ):
        rs.index_add(first, 0, [0, 1, 2], host)
    with pytest.raises(MemoryError):
        rs.scatter(first, [0, 1, 2**61])
    assert gpu.counts["launches"] == 1


def test_without_numba_cuda_the_error_names_the_extra():
    code = """
import sys, types, reprosum
sys.modules["numba_cuda"] = None
sys.modules["cupy"] = cupy = types.SimpleNamespace(ndarray=type("ndarray", (), {}))
try:
    reprosum.sum(cupy.ndarray())
except ImportError as error:
    print(error)
"""
    assert "reprosum[cu12] or reprosum[cu13]" in run_python(code)


def test_the_cache_survives_damage_and_a_folder_that_cannot_be_written(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    assert jit.cached("name", b"key", lambda: b"first") == b"first"
    assert jit.cached("name", b"key", lambda: b"second") == b"first"
    assert jit.cached("name", b"new key", lambda: b"third") == b"third"
    path = tmp_path / "reprosum" / "name"
    path.write_bytes(path.read_bytes()[:-1])
    assert jit.cached("name", b"new key", lambda: b"fourth") == b"fourth"
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(path))
    assert jit.cached("name", b"new key", lambda: b"fifth") == b"fifth"
