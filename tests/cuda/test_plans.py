"""A repeated call on a GPU runs from a plan, which must not remember anything but its form."""

import collections
import threading

import numpy as np
import pytest
import torch

import reprosum as rs
import reprosum.torch as rt
from reprosum._libraries.torch import gpu_route
from reprosum.cuda.runtime import plans
from tests.backends import on_hardware
from tests.gpu_emulator import emulated_gpu
from tests.helpers import assert_same_bits, hard, tensor

CALLS = {
    "sum": lambda x, y, index: rs.sum(x),
    "mean over an axis": lambda x, y, index: rs.mean(x[1:], 0),
    "var": lambda x, y, index: rs.var(x, 1),
    "cumsum": lambda x, y, index: rs.cumsum(x, 0),
    "matmul": lambda x, y, index: rs.matmul(x, y),
    "index_add": lambda x, y, index: rs.index_add(x, 0, index, y, alpha=3),
    "index_add_": lambda x, y, index: rs.index_add_(x, 0, index, y),
    "scatter_add_": lambda x, y, index: rs.scatter_add_(x[:, 1], 0, index, y[2]),
    "scatter": lambda x, y, index: rs.scatter(x[:, :2], index, 0, 60, "mean"),
    "segment_csr": lambda x, y, index: rs.segment_csr(x, index[:9]),
}


@pytest.fixture
def runs(monkeypatch):
    """Count the runs of plans, by whether they finished the call."""
    counts, run = collections.Counter(), plans.Plan.run

    def counted(*arguments):
        counts[is_done := run(*arguments)] += 1
        return is_done

    monkeypatch.setattr(plans.Plan, "run", counted)
    return counts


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
def test_other_data_at_other_addresses(on_gpu, runs, name):
    for seed, kind in enumerate(["zeros", "normal", "whole range", "specials", "cancelling"]):
        given = [tensor(x) for x in operands(seed, kind)]
        assert_same_bits(on_gpu(CALLS[name], *given), CALLS[name](*given))
    assert runs[True] >= 4 and not runs[False]


@pytest.mark.parametrize("name", CALLS)
def test_likewise_for_cupy(gpu, runs, name):
    for seed, kind in enumerate(["zeros", "normal", "whole range"]):
        given = operands(seed, kind)
        got = CALLS[name](*map(gpu.to_device, given))
        assert_same_bits(gpu.to_host(got), CALLS[name](*given))
    assert runs[True] >= 2


def test_operands_that_were_one_when_the_plan_was_made(on_gpu, runs):
    x, y, _ = map(tensor, operands(0))
    on_gpu(lambda z: [rs.matmul(z, z) for _ in range(3)].pop(), x)
    assert_same_bits(on_gpu(rs.matmul, x, y), rs.matmul(x, y))
    assert runs[True] >= 3


def test_the_numbers_of_an_op_in_the_mode(on_gpu, runs):
    x, y, _ = map(tensor, operands(0))
    for weight in 0.25, 0.3, 0.7, 0.1:
        call = rt.reproducible()(lambda a, b, weight=weight: torch.lerp(a, b, weight))
        assert_same_bits(on_gpu(call, x, y), call(x, y))
    assert runs[True]


def test_a_planned_update_still_checks_its_operands(on_gpu, runs):
    def update(target, src, index):
        for _ in range(3):
            version = target._version
            rs.index_add_(target, 0, index, src)
            assert target._version > version
        before, version = target.clone(), target._version
        with pytest.raises(IndexError, match=r"index\[0\] is 4"):
            rs.index_add_(target, 0, index + 4, src)
        with pytest.raises(ValueError, match="input shares memory with source"):
            rs.index_add_(target, 0, index, target.view(4))
        with pytest.raises(RuntimeError, match="leaf"):
            rs.index_add_(target.detach().requires_grad_(), 0, index, src)
        assert torch.equal(target, before) and target._version == version
        return target

    got = on_gpu(update, torch.zeros(4), torch.ones(4), torch.tensor([0, 0, 1, 3]))
    assert got.tolist() == [6, 3, 0, 3] and runs[True] and runs[False]


def test_a_function_that_computes_with_torch_gets_no_plan(on_gpu):
    def doubled(x):
        return rs.sum(x * 2, 0)

    for value in range(4):
        got = on_gpu(lambda x: gpu_route.run(doubled, (x,), ()), torch.full((3, 2), float(value)))
        assert got.tolist() == [6 * value] * 2


@pytest.mark.parametrize("width", [3, 20, 50])
def test_a_temporary_does_not_lend_its_address_to_the_result(on_gpu, runs, width):
    @rt.reproducible()
    def slopes(grad, out):
        """Its products in float64 are freed before its result, of half their size, is made."""
        return torch._softmax_backward_data(grad, out, 1, out.dtype)

    for seed in range(4):
        runs.clear()
        given = [tensor(x[:, :width]) for x in operands(seed)[:2]]
        assert_same_bits(on_gpu(slopes, *given), slopes(*given))
    assert runs == {True: 1}  # all three steps are in one plan


def test_threads_share_a_plan(gpu, runs):
    arrays, got = [gpu.to_device(np.full(100, float(n))) for n in range(3)], {}

    def work(n):
        got[n] = {float(gpu.to_host(rs.sum(arrays[n]))) for _ in range(30)}

    threads = [threading.Thread(target=work, args=[n]) for n in range(3)]
    work(0)
    for action in threading.Thread.start, threading.Thread.join:
        list(map(action, threads))
    assert got == {0: {0}, 1: {100}, 2: {200}} and runs[True] > 90
