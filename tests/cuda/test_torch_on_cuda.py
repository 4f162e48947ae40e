"""What torch does differently on a GPU, as far as that shows without one."""

import json
import re
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional

import reprosum as rs
import reprosum.torch as rt
from reprosum._core.elementwise.chains import CHAINS
from reprosum.cuda import chains
from reprosum.cuda.runtime import driver
from reprosum.torch._batch import sharding
from reprosum.torch._batch.sharding import Sharding
from reprosum.torch._exact import merging
from reprosum.torch._mode import above_autograd
from reprosum.torch._ops import keys
from tests import fusions
from tests.backends import TIGHT, forced
from tests.fusions import fusing
from tests.gpu_emulator import emulated_gpu
from tests.gpu_emulator.torch_graphs import thresholds_as_on_cuda
from tests.helpers import KINDS, assert_same_bits, hard, run_python, tensor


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


@pytest.fixture
def nccl():
    """A group that is bound to GPU 2, and carries nothing else."""
    group = SimpleNamespace(bound_device_id=torch.device("cuda", 2))
    calls = dict.fromkeys(["all_gather_object", "all_reduce"], mock.DEFAULT)
    answers = {"get_world_size": lambda _: 2, "get_rank": lambda _: 0}
    with mock.patch.multiple(dist, **calls, **answers, get_backend_config=lambda _: "cuda:nccl"):
        dist.all_gather_object.side_effect = lambda said, x, _: said.__setitem__(slice(2), [x, x])
        yield group


@pytest.mark.parametrize(("device", "wanted"), [("cuda:3", "cuda:3"), ("cpu", "cuda:2")])
def test_a_batchs_messages_go_by_the_ranks_own_gpu(nccl, device, wanted):
    with FakeTensorMode(), mock.patch("torch.cuda.device") as chosen:
        Sharding([torch.empty(1, device=device)], ["x"], nccl).ranks.gather("a test", None)
    assert chosen.call_args.args == (torch.device(wanted),)


def test_sums_that_were_offloaded_to_the_cpu_travel_by_the_gpu(nccl):
    with FakeTensorMode():
        merging.add_across_ranks([torch.zeros(3, dtype=torch.int64)], nccl)
    assert dist.all_reduce.call_args.args[0].device == nccl.bound_device_id


def test_a_private_group_is_not_split_from_a_bound_one():
    world = SimpleNamespace(bound_device_id="a GPU")
    changes = {
        "group": SimpleNamespace(WORLD=world),
        "new_group": lambda *_, **__: vars(world).copy(),
    }
    with mock.patch.multiple(dist, **changes):
        assert sharding._new_group([0, 1], None) == {"bound_device_id": None}
    assert world.bound_device_id == "a GPU"


class GpuGenerator:
    device, offset = torch.device("cuda"), 0

    def initial_seed(self):
        return 2**40 + 5

    def get_offset(self):
        return self.offset

    def set_offset(self, offset):
        self.offset = offset


def test_a_gpus_generator_gives_the_keys_of_the_cpus():
    ours, theirs = GpuGenerator(), torch.Generator().manual_seed(2**40 + 5)
    wanted = [keys._next_key(theirs, None) for _ in range(60)]
    for start in 0, 50, 1:  # as after set_state
        ours.offset = 4 * start
        assert [keys._next_key(ours, None) for _ in range(5)] == wanted[start : start + 5]


@pytest.mark.parametrize("name", ["manual_seed", "manual_seed_all"])
def test_seeding_the_gpu_seeds_the_mode(name):
    def drawn(seed_with):
        seed_with(7)
        return torch.rand(3).tolist()

    assert drawn(getattr(torch.cuda, name)) != drawn(getattr(torch.cuda, name))
    with rt.reproducible():
        assert drawn(getattr(torch.cuda, name)) == drawn(torch.manual_seed)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("limit", [0.1, -0.1, 0.3, 1e-9, 1e6, 0.5])
def test_a_threshold_in_16_bits_is_the_cpus(dtype, limit):
    x = torch.arange(-(2**15), 2**15).short().view(dtype)
    wanted = torch.threshold(x, limit, 7), torch.ops.aten.threshold_backward(x, x, limit)
    with emulated_gpu() as gpu, gpu.tensors(), rt.reproducible(), thresholds_as_on_cuda():
        got = torch.threshold(x, limit, 7), torch.ops.aten.threshold_backward(x, x, limit)
    assert rt.fingerprint(got) == rt.fingerprint(wanted)
    with thresholds_as_on_cuda():
        is_same = rt.fingerprint(torch.threshold(x, limit, 7)) == rt.fingerprint(wanted[0])
    assert is_same == (float(torch.tensor(limit).to(dtype)) <= limit)


def test_no_op_that_cuda_only_promotes_is_cast_otherwise_than_on_the_cpu():
    header = (Path(torch.__file__).parent / "include/ATen/autocast_mode.h").read_text()
    promoted = re.findall(r" _\((\w+)", header.partition("define AT_FORALL_PROMOTE")[2])
    assert "grid_sampler" in promoted
    assert all(
        above_autograd._is_cast_differently(getattr(torch.ops.aten, x).default) for x in promoted
    )


@pytest.mark.parametrize("dtype", ["f4", "f8", "f2"])
def test_many_norms_share_their_launches(dtype):
    rng = np.random.default_rng(0)
    tensors = [tensor(hard(rng, kind, int(rng.integers(1, 9000)), dtype)) for kind in KINDS]
    tensors += [tensors[0][::2], tensors[0][:0], torch.tensor([3.0, 4.0])]
    wanted = [rs.norm(x) for x in tensors]
    with emulated_gpu(seed=1) as gpu, gpu.tensors(), rt.reproducible():
        got = torch._foreach_norm(tensors)
        assert gpu.launches < len(tensors)
    assert rt.fingerprint(got) == rt.fingerprint(wanted)


BAD_VALUES = {
    "index was 7": lambda x, bad: x.index_add(0, bad, x[:2]),
    "target was 7": lambda x, bad: functional.nll_loss(x[:2], bad),
    "7|refuses": lambda x, bad: functional.embedding_bag(bad[None], x),
    "refuses": lambda x, bad: functional.ctc_loss(x[:, None], bad[None], [5], [2]),
}


@pytest.mark.parametrize("text", BAD_VALUES)
@pytest.mark.parametrize("ending", ["fetch", "backward", "block"])
def test_the_mode_reports_a_bad_value_without_waiting_at_the_op(text, ending):
    """The emulator runs a kernel at once, so its fault is held back until the host waits."""
    x, bad, reached = torch.ones(5, 3, requires_grad=True), torch.tensor([1, 7]), []
    raises = pytest.raises((IndexError, ValueError), match=text)
    with emulated_gpu() as gpu, gpu.tensors(), raises:  # noqa: SIM117
        with rt.reproducible():
            with (
                mock.patch("reprosum.cuda.runtime.gpu.raise_posted_fault"),
                mock.patch("reprosum.cuda.backend.raise_posted_fault"),
            ):
                out = BAD_VALUES[text](x, bad).sum()
            assert not gpu.counts["host_reads"] + gpu.counts["device_waits"]
            if ending != "block":
                out.item() if ending == "fetch" else out.backward()
                reached.append(True)
    assert not reached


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
        assert gpu.ran("kernel_for_lists")
    assert len({call.args[0] for call in kernel_of.call_args_list}) == len(CHAINS) - 1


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
