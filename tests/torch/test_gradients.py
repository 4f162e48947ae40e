"""fan_out and GradAccumulator in one process."""

import itertools

import numpy as np
import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

import reprosum.torch as rt
from tests import oracle
from tests.gpu_emulator import emulated_gpu
from tests.helpers import assert_same_bits, hard, tensor


@pytest.mark.parametrize("dtype", [oracle.BFLOAT16, "f4", "c8"], ids=str)
def test_fan_out_does_not_mind_which_branch_ends_first(dtype):
    terms, theirs = hard(np.random.default_rng(0), "normal", (4, 50), dtype), set()
    for order in itertools.permutations(range(4)):
        x, y = (torch.zeros_like(tensor(terms[0])).requires_grad_() for _ in range(2))
        copies = rt.fan_out(x, ["cpu"] * 5)  # the last is not used
        branches = [z for i in order for z in (copies[i].mul_(1), y * 1)]
        torch.autograd.backward(branches, [tensor(terms[i]) for i in order for _ in range(2)])
        assert_same_bits(x.grad, oracle.reduce(terms, 0))
        theirs.add(y.grad.view(torch.uint8).numpy().tobytes())
    assert len(theirs) > 1


def test_fan_out_to_any_order_and_compiled():
    def product(x):
        a, b, c = rt.fan_out(x, 3)
        return a * b * c

    x = torch.tensor([2.0, -3], dtype=torch.float64, requires_grad=True)
    assert gradcheck(product, x) and gradgradcheck(product, x)
    torch.compile(product, fullgraph=True, backend="aot_eager")(x).sum().backward()
    assert x.grad.tolist() == [12, 27]
    with pytest.raises(ValueError, match="n_or_devices is 0"):
        rt.fan_out(x, 0)


def accumulate(terms):
    weight = torch.zeros_like(tensor(terms[0]).T.contiguous().T).requires_grad_()
    unused = torch.zeros(2, requires_grad=True)
    grads = rt.GradAccumulator([weight, unused, weight])
    for _ in range(2):  # finish() starts afresh
        weight.grad = None
        for term in terms:
            (weight * 1).backward(tensor(term))
            grads.add()
            assert weight.grad is None
        grads.finish(divide_by=len(terms))
    assert unused.grad is None and weight.grad.stride() == weight.stride()
    return weight.grad


@pytest.mark.parametrize("dtype", oracle.FLOATS + oracle.COMPLEX, ids=str)
@pytest.mark.parametrize("kind", ["normal", "cancelling", "specials"])
def test_micro_batches(dtype, kind):
    terms = hard(np.random.default_rng(0), kind, (7, 4, 9), dtype)
    terms = np.nan_to_num(terms) if dtype.kind == "c" else terms  # (weight * 1) mixes the parts
    assert_same_bits(accumulate(terms), oracle.reduce(terms, 0, mean=True))
    with emulated_gpu(seed=1) as gpu, gpu.tensors():
        assert_same_bits(accumulate(terms), oracle.reduce(terms, 0, mean=True))
        assert gpu.launches


def test_errors_lose_no_gradient():
    dense, table = torch.ones(2, requires_grad=True), torch.nn.Embedding(3, 2, sparse=True)
    grads = rt.GradAccumulator([dense, table.weight])
    (dense * table(torch.tensor(0))).sum().backward()
    with pytest.raises(TypeError, match=r"parameters\[1\] has layout torch.sparse_coo"):
        grads.add()
    assert dense.grad is not None
    with pytest.raises(ValueError, match="divide_by"):
        grads.finish(0)
    with pytest.raises(ValueError, match="parameters is empty"):
        rt.GradAccumulator(iter([]))
