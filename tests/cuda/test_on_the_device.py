"""Calls whose terms must not leave the GPU, against the CPU's bits."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import reprosum as rs
import reprosum.torch as rt
from reprosum._core.summation import limbs
from reprosum._engine.totals import ExactTotals
from reprosum._libraries.cupy import view_of
from reprosum.cuda.backend import DeviceArray
from tests.backends import forced
from tests.gpu_emulator import emulated_gpu
from tests.helpers import KINDS, assert_same_bits, hard, tensor


def outcome(call, *arguments):
    try:
        return call(*arguments)
    except (ZeroDivisionError, ValueError) as error:
        return type(error)


CALLS = {
    "average": lambda x, w: [rs.average(x, 1, w), rs.average(x, None, w, dtype="float32")],
    "histogram": lambda x, w: [
        *rs.histogram(x, 5, (-2, 1.5), w),
        *rs.histogram(x, [-1, 0, 0, 3]),
        *rs.histogram(x, 4),
    ],
    "add_products": lambda x, w: [
        rs.Accumulator(x.shape[1:], like=x).add_products(x, w[0]).result()
    ],
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("dtype", ["f8", "f4", "i4", "i8"])
def test_no_terms_go_to_the_host(gpu, name, dtype):
    rng = np.random.default_rng(0)
    for kind in KINDS:
        shape = (3, int(rng.choice([1, 2, 40, 900])))
        is_float = dtype.startswith("f")
        weights = hard(rng, kind, shape, dtype if is_float else "f8")
        x = hard(rng, kind, shape, dtype) if is_float else rng.integers(-9, 9, shape, dtype)
        gpu.counts.clear()
        got = outcome(CALLS[name], gpu.to_device(x), gpu.to_device(weights))
        assert gpu.counts["bytes_to_host"] <= 700 * gpu.counts["host_reads"]
        if isinstance(wanted := outcome(CALLS[name], x, weights), type):
            assert got is wanted
            continue
        for ours, theirs in zip(got, wanted, strict=True):
            assert_same_bits(gpu.to_host(ours), theirs)


@pytest.mark.parametrize("weight", [1, -1, 1 << 32, 1 << 62])
def test_an_infinity_times_a_long_integer(gpu, weight):
    x, weights = gpu.to_device(np.array([np.inf, 1])), gpu.to_device(np.array([weight, 2]))
    total = rs.Accumulator(like=x).add_products(x, weights).result()
    for got in total, rs.average(x, weights=weights):
        assert gpu.to_host(got) == np.inf * weight


@pytest.mark.parametrize("dtypes", [("i8", "i8"), ("u8", "i8"), ("u8", "f8"), ("?", "f2")])
def test_products_of_integers_have_the_bytes_of_the_cpu(gpu, dtypes):
    rng = np.random.default_rng(0)
    x, y = (rng.bytes(8 * 120) for _ in dtypes)
    x = np.frombuffer(x, "u8").astype(dtypes[0]).reshape(40, 3)
    y = np.frombuffer(y, dtypes[1], 120).reshape(40, 3)
    with forced({"scatter.table": {"HUBS_FROM": 0}}):
        got = rs.Accumulator(3, like=(on := gpu.to_device(x))).add_products(on, gpu.to_device(y))
    assert gpu.counts["bytes_to_host"] < 200
    assert got.to_bytes() == rs.Accumulator(3).add_products(x, y).to_bytes()


def test_the_load_of_added_products_bounds_their_words(gpu):
    """A product of long integers puts more than one digit in a bin."""
    x = gpu.to_device(np.random.default_rng(0).integers(2**64, size=(1, 500), dtype="u8"))
    totals = ExactTotals(DeviceArray.empty((view := view_of(x)).gpu, (0, 500), "i8"))
    for _ in range(4):
        totals.add_products_on_gpu(view, view, False)
    assert 4 << limbs.WIDTH < abs(totals.words.to_host()).max() <= totals.load << limbs.WIDTH


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize("shape", [(5,), (6, 5), (3, 5, 2, 4)])
def test_nll_loss_and_its_gradient(shape, reduction):
    def run():
        x = values.clone().requires_grad_()
        with rt.reproducible():
            out = functional.nll_loss(x, targets, weights, ignore_index=2, reduction=reduction)
            return rt.fingerprint([out, torch.autograd.grad(out, x, out)])

    rng = np.random.default_rng(0)
    for seed, kind in enumerate(KINDS):
        dtype = ["f2", "f4", "f8"][seed % 3]
        values = tensor(hard(rng, kind, shape, dtype))
        weights = tensor(hard(rng, kind, (10,), dtype))[::2] if seed % 2 else None
        targets = torch.tensor(rng.integers(0, 5, shape[:1] + shape[2:] if shape[1:] else ()))
        wanted = run()
        with emulated_gpu(seed) as gpu, gpu.tensors():
            assert run() == wanted


def bags(mode, is_weighted=False, **options):
    indices, offsets = torch.tensor([1, 4, 4, 0, 2, 4, 1, 3]), torch.tensor([0, 3, 3, 7])
    return lambda x: functional.embedding_bag(
        indices,
        x[0, 0],
        offsets,
        mode=mode,
        per_sample_weights=x[0, 1, 0] if is_weighted else None,
        **options,
    )


OPS = {
    "sum": bags("sum", True, padding_idx=4, include_last_offset=True),
    "mean": bags("mean", padding_idx=1, scale_grad_by_freq=True),
    "max": bags("max", padding_idx=4),
    "max_norm": lambda x: functional.embedding(torch.tensor([1, 1, 3]), x[0, 0] * 1, max_norm=0.5),
    "grid": lambda x: functional.grid_sample(
        x, x[..., :2].nan_to_num().clamp(-2, 2), align_corners=True
    ),
    "ctc": lambda x: functional.ctc_loss(
        x[0].transpose(0, 1), torch.tensor([1, 1, 2]), [5, 4], [2, 1]
    ),
}


@pytest.mark.parametrize("name", OPS)
def test_an_op_and_its_gradient(name):
    def run(values):
        x = tensor(values.copy()).requires_grad_()
        with rt.reproducible():
            out = OPS[name](x)
            return rt.fingerprint([out, torch.autograd.grad(out, x, out)])

    rng = np.random.default_rng(0)
    for seed, kind in enumerate(KINDS):
        values = hard(rng, kind, (1, 2, 5, 8), ["f4", "f8"][seed % 2])
        wanted = run(values)
        with emulated_gpu(seed) as gpu, gpu.tensors():
            assert run(values) == wanted
            assert not gpu.counts["host_reads"]
