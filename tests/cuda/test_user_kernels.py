"""Cells in a user's CUDA kernel, compiled by numba-cuda and run on the emulator."""

import functools
import itertools
import struct

import numba
import numpy as np
import pytest
import torch
from numba import cuda, njit, types
from numba.core.errors import TypingError
from numba.cuda.dispatcher import _Kernel

import reprosum.numba as rn
from benchmarks import gpu_code
from reprosum.cuda.runtime import driver, jit
from reprosum.cuda.runtime.primitives import load, load_float
from tests import oracle
from tests.backends import on_hardware
from tests.gpu_emulator import emulated_gpu
from tests.helpers import KINDS, assert_same_bits, hard


def add(cells, index, x, y, count):
    at = cuda.grid(1)
    if at < count:
        rn.add(cells, (load(index + 8 * at), -1), load_float(x + 8 * at))


def add_product(cells, index, x, y, count):
    at = cuda.grid(1)
    if at < count:
        rn.add_product(
            cells, (load(index + 8 * at), 1), load_float(x + 8 * at), load_float(y + 8 * at)
        )


class UsersKernel(jit.Kernel):
    """It gets the cells as Numba's launch would give them, and is compiled with no care for FMA."""

    def __init__(self, function, kind):
        self.function, self.name = (
            function,
            f"user.{function.__name__}.{kind.instance_class.__name__}",
        )
        self.signature = types.void(kind, *[types.int64] * 4)

    def pack(self, buffer, *words):
        struct.pack_into("9q", buffer, jit.SIZE_OFFSET, 64, *words)

    @functools.cache  # noqa: B019
    def ptx(self, capability):
        vars(np).setdefault("row_stack", np.vstack)
        options = {"device": False, "abi": "numba", "cc": jit.PTX_CAPABILITY, "output": "ltoir"}
        code, _ = cuda.compile(self.function, self.signature, **options)
        return jit.lower(bytes(code), jit.PTX_CAPABILITY)


kernel_for = functools.cache(UsersKernel)


def launch(gpu, function, cells, index, x, y=None):
    arrays = [
        gpu.to_device(z) for z in (index, x.astype("f8"), (x if y is None else y).astype("f8"))
    ]
    given = cells.address, *cells.shape, cells.size, *(z.data.ptr for z in arrays), len(index)
    cells.view().gpu.launch(kernel_for(function, numba.typeof(cells)), len(index), *given)


def new_cells(gpu, dtype, size=5):
    return rn.zeros((size, 2), dtype, gpu.to_device(np.zeros(1)))


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_sums_and_products_of_hard_data(gpu, dtype):
    rng, cells = np.random.default_rng(0), new_cells(gpu, dtype)
    for kind in KINDS:
        index, (x, y) = rng.integers(5, size=300), hard(rng, kind, (2, 300), dtype)
        launch(gpu, add, cells, index, x)
        wanted = np.stack([np.zeros(5, dtype), oracle.scatter(np.zeros(5, dtype), 0, index, x)], 1)
        assert_same_bits(gpu.to_host(rn.result(cells)), wanted)
        assert_same_bits(gpu.to_host(rn.accumulator(cells).result()), wanted)
        rn.clear(cells)
        launch(gpu, add_product, cells, np.zeros_like(index), x, y)
        wanted = oracle.matmul(x[None], y[:, None], np.dtype(dtype))[0, 0]
        assert_same_bits(gpu.to_host(rn.result(cells))[0, 1], wanted)
        rn.clear(cells)


def test_python_adds_beside_a_kernel(gpu):
    launch(gpu, add, cells := new_cells(gpu, "f8", 1), np.zeros(2, int), np.array([1e30, 1.0]))
    rn.add(cells, (0, 1), -1e30)
    assert gpu.to_host(rn.result(cells)).tolist() == [[0, 1]]


def test_cells_like_a_tensor(gpu):
    with gpu.tensors():
        rn.add(cells := rn.zeros(2, like=torch.zeros(1)), 1, 3)
        assert rn.result(cells).is_cuda and rn.result(cells).tolist() == [0, 3]


@pytest.mark.parametrize("size", [0, 5])
def test_a_bad_index_is_reported(gpu, size):
    """The emulator would fault at a write outside the cells."""
    launch(gpu, add, cells := new_cells(gpu, "f8", size), np.array([-(10**9)]), np.ones(1))
    with pytest.raises(IndexError, match="is -1000000000, but axis 0"):
        rn.result(cells)


def test_cells_on_the_other_device_are_refused(gpu):
    with pytest.raises(TypingError, match="on a GPU, but this kernel is for the CPU"):
        njit(lambda cells: rn.add(cells, (0, 0), 1.0))(new_cells(gpu, "f8"))
    with driver.context_of(0), pytest.raises(Exception, match="on the CPU, but this kernel"):
        UsersKernel(add, numba.typeof(rn.zeros((5, 2)))).ptx((9, 0))


@pytest.mark.parametrize(("dtype", "atomics"), [("f4", 2), ("f8", 3)])
def test_the_machine_code_has_few_atomics_and_no_loop(dtype, atomics):
    with emulated_gpu() as gpu:
        kernel = kernel_for(add, numba.typeof(new_cells(gpu, dtype)))
    assert gpu_code.atomics_and_loops(kernel) == (atomics, 0)


def test_numbas_launch_passes_the_cells_as_words(gpu):
    cells, words = new_cells(gpu, "f4"), []
    launcher = type("Launcher", (), {"extensions": [], "_prepare_args": _Kernel._prepare_args})()
    launcher._prepare_args(cuda.jit(add).typeof_pyval(cells), cells, 0, [], words)
    assert [getattr(x, "value", x) for x in words] == [cells.address, 5, 2, 10]


@pytest.mark.parametrize("name", on_hardware("cupy"))
def test_a_real_launch(name):
    @cuda.jit
    def scatter(cells, index, values):
        at = cuda.grid(1)
        if at < len(values):
            rn.add(cells, index[at], values[at])

    cupy, rng = pytest.importorskip(name), np.random.default_rng(0)
    for dtype, kind in itertools.product(["f4", "f8"], KINDS):
        index, x = rng.integers(5, size=3000), hard(rng, kind, (3000,), dtype)
        cells = rn.zeros(5, dtype, cupy.empty(0))
        scatter[24, 128](cells, cupy.asarray(index), cupy.asarray(x))
        assert_same_bits(rn.result(cells).get(), oracle.scatter(np.zeros(5, dtype), 0, index, x))
