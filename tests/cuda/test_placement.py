"""Where a call runs: its device, its stream and its thread."""

import threading

import numpy as np
import pytest

import reprosum as rs
from reprosum.cuda.runtime import driver
from tests import oracle
from tests.gpu_emulator import emulated_gpu
from tests.helpers import assert_same_bits, hard, run_python


def test_offsets_beyond_32_bits(gpu):
    stride = 2**32 + 8
    memory = np.empty(stride + 8, np.uint8)  # of which only two pages are touched
    gpu.machine.register(memory, memory.ctypes.data, memory.size, 0)
    values = np.ndarray(2, "f8", memory, strides=stride)
    values[:] = 1, 2
    x = gpu.cupy.ndarray.over(values, gpu.cupy.cuda.Device(0))
    rs.index_add_(x, 0, [1], gpu.to_device(np.array([4.0])))
    assert gpu.to_host(rs.sum(x)) == 7


def check_devices_streams_and_threads(**options):
    """The emulated driver refuses any but the arrays' own device and its current stream."""
    x, index = hard(np.random.default_rng(0), "normal", (60, 60), "f4"), np.arange(60) % 7
    wanted = oracle.matmul(x, x, "f4"), oracle.scatter(x, 0, index, x), oracle.reduce(x, 0)
    totals = {}

    def work(y, entries, got):
        got += rs.matmul(y, y), rs.index_add(y, 0, entries, y)
        got.append(totals.setdefault(y.device, rs.Accumulator(60, "f4", like=y)).add(y))

    with emulated_gpu(seed=1, **options) as gpu:
        for ordinal, gpu.streams[ordinal] in (0, 0), (2, 0), (2, 0xABCD), (0, 0xF00D):
            given, got = (gpu.to_device(x, ordinal), gpu.to_device(index, ordinal)), []

            thread = threading.Thread(target=work, args=[*given, got])
            thread.start()
            thread.join()
            got[2] = got[2].result(divide_by=2 if gpu.streams[ordinal] else 1)
            for ours, theirs in zip(got, wanted, strict=True):
                assert ours.device.id == ordinal
                assert_same_bits(gpu.to_host(ours), theirs)
        assert {(0, 0xABCD), (0, 0xF00D)} <= set(gpu.machine.orders)
        with pytest.raises(IndexError, match="is 6, but dim_size is 6"):
            rs.scatter(*given, dim_size=6)
        return driver.api.cuCtxGetCurrent()[1]


def test_a_second_gpu_a_second_stream_and_a_fresh_thread():
    assert not check_devices_streams_and_threads()


def test_the_same_through_cuda_bindings_and_a_stub_of_the_driver():
    code = f"""
from {__name__} import *
current = check_devices_streams_and_threads(stub="working")
print(driver.api.__name__, int(current))
"""
    assert run_python(code) == "cuda.bindings.driver 0"


def test_an_accumulator_leaves_the_memory_of_another_stream(gpu):
    total = rs.Accumulator(like=gpu.to_device(np.ones(1))).add(gpu.to_device(np.array([1e16, 1])))
    before = total._sums.like
    total.add(gpu.to_device(np.zeros(1)))
    assert total._sums.like is before and not gpu.machine.orders
    gpu.streams[0] = 0xABCD
    total.add(gpu.to_device(np.zeros(1)))
    assert total._sums.like.address != before.address and not gpu.counts["device_waits"]
    # The new stream waits for the old one's sums, and the old one may not reuse them meanwhile.
    assert gpu.machine.orders == [(0, 0xABCD), (0xABCD, 0)]
    assert gpu.to_host(total.add(gpu.to_device(np.array(-1e16))).result()) == 1


def test_emulated_float64_products_are_refused(gpu, monkeypatch):
    monkeypatch.setenv("CUBLAS_EMULATE_DOUBLE_PRECISION", "1")
    x = gpu.to_device(np.ones((200, 200), "f4"))
    with pytest.raises(RuntimeError, match="CUBLAS_EMULATE_DOUBLE_PRECISION"):
        rs.matmul(x, x)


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
