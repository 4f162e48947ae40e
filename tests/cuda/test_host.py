"""The host's side of a call on a GPU: its short checks, its views and its launches."""

import itertools
import threading

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import reprosum as rs
from reprosum.cuda.common import walks
from reprosum.cuda.common.arrays import DeviceArray
from reprosum.cuda.runtime import driver
from tests.backends import on_hardware
from tests.gpu_emulator import emulated_gpu
from tests.helpers import assert_same_bits, hard, tensor

CALLS = {
    "sum": lambda x, y, index: rs.sum(x),
    "mean over an axis": lambda x, y, index: rs.mean(x[1:], 0),
    "var": lambda x, y, index: rs.var(x, 1),
    "cumsum": lambda x, y, index: rs.cumsum(x, 0),
    "matmul": lambda x, y, index: rs.matmul(x, y),
    "matrix times vector": lambda x, y, index: rs.matmul(x, y[0]),
    "linear": lambda x, y, index: rs.linear(x.reshape(3, 20, 60), y, y[:, 1]),
    "bincount": lambda x, y, index: rs.bincount(index, x[3]),
    "index_add": lambda x, y, index: rs.index_add(x, 0, index, y, alpha=3),
    "index_add_": lambda x, y, index: rs.index_add_(x, 0, index, y),
    "scatter_add_": lambda x, y, index: rs.scatter_add_(x[:, 1], 0, index, y[2]),
    "scatter": lambda x, y, index: rs.scatter(x[:, :2], index, 0, 60, "mean"),
    "segment_csr": lambda x, y, index: rs.segment_csr(x, index[:9]),
}


@pytest.fixture(params=["emulator", *on_hardware("cuda")])
def on_gpu(request):
    """Return a function that makes a call with its tensors on the GPU, and fetches the result."""
    if request.param == "cuda":
        if not torch.cuda.is_available():
            pytest.skip("there is no GPU")
        yield lambda call, *given: call(*[x.cuda() for x in given]).cpu()
        return
    with emulated_gpu(seed=1) as gpu:

        def run(call, *given):
            with gpu.tensors():
                return call(*[x.clone() for x in given])

        yield run


def operands(seed, kind="normal"):
    rng = np.random.default_rng(seed)
    index = rng.integers(0, 60, 60)
    index[:9].sort()
    return *hard(rng, kind, (2, 60, 60), "f4"), index


@pytest.mark.parametrize("name", CALLS)
def test_a_usual_call_has_the_bits_of_the_cpu(on_gpu, name):
    for seed, kind in enumerate(["whole range", "specials"]):
        given = [tensor(x) for x in operands(seed, kind)]
        assert_same_bits(on_gpu(CALLS[name], *given), CALLS[name](*given))


@pytest.mark.parametrize("name", [name for name in CALLS if not name.endswith("_")])
def test_so_has_its_gradient(on_gpu, name):
    def slopes(x, y, index):
        x = x.clone().requires_grad_()
        out = CALLS[name](x, y, index)
        assert out._base is None or name == "matrix times vector"
        return torch.autograd.grad(out, x, out.detach())[0]

    given = [tensor(x) for x in operands(0)]
    assert_same_bits(on_gpu(slopes, *given), slopes(*given))


@pytest.mark.parametrize("change", [torch._neg_view, lambda x: torch._efficientzerotensor(x.shape)])
def test_a_tensor_whose_memory_does_not_hold_its_values(on_gpu, change):
    x, y, _ = map(tensor, operands(0))
    got = on_gpu(lambda x, y: rs.matmul(x, change(y)), x, y)
    assert_same_bits(got, rs.matmul(x, change(y)))


def test_an_update_checks_its_operands(on_gpu):
    def update(memory, src, index):
        target, version = memory[4:8], memory._version
        rs.index_add_(target, 0, index, src)
        rs.index_add_(target, 0, index, memory[8:12])
        rs.index_add_(target, 0, index, memory[:4])
        assert memory._version > version
        before, version = memory.clone(), memory._version
        with pytest.raises(IndexError, match=r"index\[0\] is 4"):
            rs.index_add_(target, 0, index + 4, src)
        for shared in memory[1:5], memory[7:11], memory[::3], memory[7].expand(4):
            with pytest.raises(ValueError, match="input shares memory with source"):
                rs.index_add_(target, 0, index, shared)
        with pytest.raises(ValueError, match="input overlaps itself"):
            rs.index_add_(memory[0].expand(4), 0, index, src)
        with pytest.raises(RuntimeError, match="leaf"):
            rs.index_add_(target.detach().requires_grad_(), 0, index, src)
        assert torch.equal(memory, before) and memory._version == version
        return target

    got = on_gpu(update, torch.ones(12), torch.ones(4), torch.tensor([0, 0, 1, 3]))
    assert got.tolist() == [7, 4, 1, 4]


@pytest.mark.parametrize("width", [1, 16])
def test_a_scatter_clears_all_its_scratch_at_once(gpu, width):
    src, index = gpu.to_device(np.ones((50, width))), gpu.to_device(np.arange(50) % 5)
    assert (gpu.to_host(rs.scatter(src, index, 0, 5)) == 10).all()
    assert gpu.counts["fills"] == 1


@given(st.lists(st.integers(0, 3), max_size=4), st.randoms(), st.booleans())
def test_joined_axes_reach_the_same_pairs_of_elements(shape, random, reorder):
    def laid_out():
        order = sorted(range(len(shape)), key=lambda axis: -axis + 2 * random.random())
        strides, step = [0] * len(shape), 4
        for axis in order:
            strides[axis] = step * random.choice([1, 1, 1, 1, 0, -1, 2])
            step = strides[axis] * shape[axis] or step
        return DeviceArray(None, None, 0, np.dtype("f4"), tuple(shape), tuple(strides))

    def offsets(sizes, *strides):
        places = itertools.product(*map(range, sizes))
        return [tuple(int(np.dot(at, each)) for each in strides) for at in places]

    arrays = laid_out(), laid_out()
    axes = walks.join(arrays, reorder)
    joined, *views = walks.describe(axes, arrays)
    sizes = [size for size, _ in axes[::-1]]
    got = offsets(sizes, *(view[2 : 2 + len(axes)][::-1] for view in views))
    wanted = offsets(shape, *(x.strides for x in arrays))
    assert joined.size == len(wanted)
    assert (sorted(got) == sorted(wanted)) if reorder else (got == wanted)


def test_threads_launch_at_once(gpu):
    arrays, got = [gpu.to_device(np.full(100, float(n))) for n in range(3)], {}

    def work(n):
        got[n] = {float(gpu.to_host(rs.sum(arrays[n]))) for _ in range(30)}

    threads = [threading.Thread(target=work, args=[n]) for n in range(3)]
    work(0)
    for action in threading.Thread.start, threading.Thread.join:
        list(map(action, threads))
    assert got == {0: {0}, 1: {100}, 2: {200}}


def test_a_call_that_interrupts_a_launch_leaves_its_parameters_alone(gpu, monkeypatch):
    outer, inner = (gpu.to_device(np.full(10, x)) for x in (1.0, 2.0))
    launch, results = driver.api.cuLaunchKernel, []

    def interrupted(*arguments):
        monkeypatch.undo()
        results.append(rs.sum(inner))
        return launch(*arguments)

    monkeypatch.setattr(driver.api, "cuLaunchKernel", interrupted)
    results.append(rs.sum(outer))
    assert [gpu.to_host(x) for x in results] == [20, 10]
