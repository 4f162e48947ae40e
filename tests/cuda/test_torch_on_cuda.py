"""What torch does differently on a GPU, as far as that shows without one."""

import json
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

import reprosum.torch as rt
from reprosum._core.elementwise.chains import CHAINS
from reprosum.cuda import chains
from reprosum.cuda.runtime import driver
from reprosum.torch._collectives import gather
from tests import fusions
from tests.backends import TIGHT, forced
from tests.fusions import fusing
from tests.gpu_emulator import emulated_gpu
from tests.helpers import KINDS, assert_same_bits, run_python


def test_a_training_step_on_fake_cuda_tensors_reaches_no_op_of_its_own():
    printed = run_python("from tests import fake_cuda; fake_cuda.print_differences()")
    in_the_mode, outside = json.loads(printed.splitlines()[-1])
    assert in_the_mode == {name: [] for name in in_the_mode} and "LSTM" in in_the_mode
    assert "aten.native_dropout.default" in outside


def test_recurrent_weights_are_not_laid_out_for_cudnn():
    layer = torch.nn.LSTM(2, 2)
    with (
        emulated_gpu() as gpu,
        gpu.tensors(),
        mock.patch("torch.backends.cudnn.is_acceptable", side_effect=AssertionError("asked")),
    ):
        with rt.reproducible():
            layer.float()  # as .cuda() does, this ends by flattening
        with pytest.raises(AssertionError, match="asked"):
            layer.float()


def test_messages_go_by_the_tensors_own_gpu():
    with (
        mock.patch.multiple(dist, get_world_size=lambda _: 1, all_gather_object=mock.DEFAULT),
        mock.patch("torch.cuda.device") as chosen,
    ):
        gather("", None, torch.device("cuda", 3))
    assert chosen.call_args.args == (torch.device("cuda", 3),)


def test_taking_gradients_waits_once_however_many_parameters():
    generator = torch.Generator().manual_seed(0)
    parts = [torch.randn(3, size, generator=generator) for size in (5, 70, 1, 300, 12)]

    def accumulated(after_each_add):
        parameters = [torch.zeros(x.shape[1], requires_grad=True) for x in parts]
        grads = rt.GradAccumulator(parameters)
        for turn in range(3):
            for parameter, x in zip(parameters, parts, strict=True):
                parameter.grad = x[turn] * 1000**turn
            grads.add()
            after_each_add()
        grads.finish()
        return torch.cat([x.grad for x in parameters])

    waits = []
    with emulated_gpu(seed=1) as gpu, gpu.tensors():
        got = accumulated(
            lambda: waits.append(gpu.counts["host_reads"] + gpu.counts["device_waits"])
        )
    assert waits == [1, 2, 3]
    assert_same_bits(got, accumulated(lambda: None))


@pytest.mark.parametrize(
    ("dtype", "refuser"), [(torch.float32, "add_roughly"), (torch.float64, "add_matmul")]
)
def test_a_whole_batch_refuses_emulated_float64_products(dtype, refuser, monkeypatch):
    """The layer is too small for a gemm of its own, so only its summed gradient needs one."""
    layer, x = torch.nn.Linear(3, 2, bias=False, dtype=dtype), torch.ones(4, 3, dtype=dtype)

    def step():
        with rt.reproducible(), rt.global_batch(layer) as batch:
            for part in x.split(2):
                batch.backward(layer(part).sum(1))

    monkeypatch.setenv("CUBLAS_EMULATE_DOUBLE_PRECISION", "1")
    step()  # the CPU is not concerned
    with (
        emulated_gpu() as gpu,
        gpu.tensors(),
        pytest.raises(RuntimeError, match="CUBLAS_EMULATE") as raised,
    ):
        step()
    assert refuser in {entry.name for entry in raised.traceback}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_adam_and_an_lstm_cell_are_one_kernel_each(dtype):
    def trained():
        torch.manual_seed(0)
        cell, x = torch.nn.LSTMCell(3, 5, dtype=dtype), torch.randn(4, 3, dtype=dtype)
        optimiser = torch.optim.Adam(cell.parameters(), weight_decay=0.1)
        with rt.reproducible():
            for _ in range(2):
                cell(x, cell(x))[0].sum().backward()
                optimiser.step()
        return rt.fingerprint([y.detach() for y in cell.parameters()])

    with fusing(False), mock.patch("reprosum.torch._mode.adam._fits", lambda _: False):
        wanted = trained()
    watched = mock.patch.object(chains, "kernel_of", wraps=chains.kernel_of)
    with emulated_gpu(seed=1) as gpu, gpu.tensors(), watched as kernel_of:
        assert trained() == wanted
    assert {call.args[0] for call in kernel_of.call_args_list} == set(CHAINS)


@pytest.mark.parametrize("family", ["softmax", "layer_norm", "batch_norm", "group_norm"])
def test_a_layers_kernels_give_the_bits_of_the_separate_steps(family):
    for seed, dtype in enumerate(["f4", "f8", "f4", "f2", "f4", "f8"]):
        rng, settings = np.random.default_rng(seed), TIGHT if seed % 3 else {}
        with emulated_gpu(seed, multiprocessors=2) as gpu, forced(settings):
            fusions.check(rng, family, dtype, list(KINDS)[seed::3], gpu.tensors)
            assert any(name.startswith("layers.") for name in driver.context_of(0).functions)


@pytest.mark.parametrize(
    "layer", [torch.nn.Softmax(1), torch.nn.LayerNorm(9), torch.nn.BatchNorm1d(9)]
)
def test_a_layers_forward_pass_is_one_launch(layer):
    x = torch.randn(5, 9)
    with emulated_gpu() as gpu, gpu.tensors(), rt.reproducible():
        layer(x)
        assert gpu.counts["launches"] == 1
