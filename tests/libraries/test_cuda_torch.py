"""CUDA tensors give the CPU's values and gradients, on the emulator and on a real GPU."""

import contextlib

import pytest
import torch
from torch.autograd import grad

import reprosum as rs
from tests.backends import on_hardware
from tests.gpu_emulator import emulated_gpu
from tests.helpers import assert_same_bits
from tests.libraries import test_torch
from tests.libraries.test_torch import CALLS, CASES, Recorder, operands


@pytest.fixture(params=["emulator", *on_hardware("cuda")])
def on_gpu(request):
    """Return a context manager in which new tensors, and the calls' indices, are on the GPU."""
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no GPU")

    @contextlib.contextmanager
    def real():
        with pytest.MonkeyPatch.context() as patch, torch.cuda.stream(torch.cuda.Stream()):
            for name in "ROWS", "ELEMENTS", "NAN_MASK", "OFFSETS":
                patch.setattr(test_torch, name, getattr(test_torch, name).cuda())
            yield lambda x: x.detach().cuda().requires_grad_(x.requires_grad)
            torch.cuda.synchronize()

    @contextlib.contextmanager
    def emulated():
        with emulated_gpu(seed=1) as gpu, gpu.tensors(ordinal=1):
            gpu.streams[1] = 0x5EED
            yield lambda x: x
            assert gpu.launches

    return real if request.param == "cuda" else emulated


def value_and_gradients(call, inputs):
    """The second order too."""
    out = call(*inputs)
    upstream = out.detach().clone().requires_grad_()
    first = grad(out, inputs, upstream, create_graph=True, materialize_grads=True)
    return [x.cpu() for x in (out, *first, *grad(first[1], upstream, inputs[1]))]


@pytest.mark.parametrize(
    ("call", "dtype"),
    [*CASES, *(pytest.param(call, torch.bfloat16, id=name) for name, call in CALLS.items())],
)
def test_values_and_gradients(on_gpu, call, dtype):
    wanted = value_and_gradients(call, operands(dtype))
    with on_gpu() as move:
        got = value_and_gradients(call, [move(x) for x in operands(dtype)])
    for ours, theirs in zip(got, wanted, strict=True):
        assert_same_bits(ours, theirs)


def test_slices_integers_and_the_registered_ops(on_gpu):
    a, b = torch.randn(2, 70, 70, generator=torch.Generator().manual_seed(0))
    wanted = rs.matmul(a, b), rs.linear(a.long(), b.long(), a[0].int()), rs.sum(a[:0], 1)
    with on_gpu() as move, Recorder() as recorder:
        a, b = move(a), move(b)
        got = rs.matmul(a, b), rs.linear(a.long(), b.long(), a[0].int()), rs.sum(a[:0], 1)
        assert not got[0]._is_view() and got[0].device == a.device
        got = [x.cpu() for x in got]
    assert len(recorder.calls) == 3
    for ours, theirs in zip(got, wanted, strict=True):
        assert_same_bits(ours, theirs)


def test_a_bad_index_changes_nothing(on_gpu):
    with on_gpu() as move:
        target = move(torch.ones(3))
        with pytest.raises(IndexError, match=r"index\[1\] is 3"):
            rs.index_add_(target, 0, [0, 3], move(torch.ones(2)))
        with pytest.raises(ValueError, match="input shares memory with source"):
            rs.index_add_(target, 0, [0, 1], target[1:])
        assert rs.sum(target).item() == 3
