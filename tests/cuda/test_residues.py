"""Products by int8."""

import math
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
import torch

import reprosum as rs
from reprosum.cuda.matmul import residues
from tests import oracle
from tests.backends import BY_INT8, forced, on_hardware, open_backend, without_terms
from tests.gpu_emulator import emulated_gpu
from tests.helpers import KINDS, assert_same_bits, hard, tensor

GAMING, DATA_CENTRE = (8, 9), (9, 0)


def test_the_moduli_are_coprime():
    assert math.lcm(*residues.MODULI) == math.prod(residues.MODULI) and max(residues.MODULI) <= 256


@pytest.mark.parametrize("dtype", ["f4", "f2", ml_dtypes.bfloat16, "i2"])
def test_hard_data_against_the_oracle(dtype):
    rng = np.random.default_rng(0)
    chunked = BY_INT8 | {"matmul.residues": {"CHUNK": 32}}
    for seed, kind in enumerate(KINDS):
        shapes = (2, 3, k := int(rng.integers(1, 100))), (2, 5, k)
        if dtype == "i2":
            a, b = rng.integers(-30000, 30000, shapes[0], "i2"), hard(rng, kind, shapes[1], "f4")
        else:
            a, b = (hard(rng, kind, shape, dtype) for shape in shapes)
        with emulated_gpu(seed) as gpu, forced(chunked if seed % 2 else BY_INT8):
            got = gpu.to_host(rs.matmul(gpu.to_device(a), gpu.to_device(b.mT)))
            assert gpu.counts["gemms"] >= 16
        assert_same_bits(got, oracle.matmul(a, b.mT, dtype=got.dtype))


@pytest.mark.parametrize("name", on_hardware("cupy-4"))
def test_on_a_real_gpu(name):
    rng = np.random.default_rng(0)
    with open_backend(name) as gpu, forced(BY_INT8):
        for kind in KINDS:
            a, b = hard(rng, kind, (2, 40, 70), "f4"), hard(rng, kind, (2, 70, 9), "f4")
            wanted = oracle.matmul(a, b, "f4")
            assert_same_bits(gpu(rs.matmul, a, b), wanted)
            assert_same_bits(rs.matmul(tensor(a).cuda(), tensor(b).cuda()).cpu(), wanted)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_lines_that_are_parallel_reach_the_edge_of_the_moduli(dtype):
    """Their product is that of their norms, which here run through a whole binade."""
    lines = np.linspace(1, 2, 400).astype(dtype)[:, None] * np.ones(3, dtype)
    a, b = lines[:, None].repeat(2, 1), np.stack([lines, -lines], -1)
    with emulated_gpu() as gpu, forced(BY_INT8):
        assert_same_bits(
            gpu.to_host(rs.matmul(*map(gpu.to_device, (a, b)))), oracle.matmul(a, b, dtype)
        )


def test_what_the_scaling_cuts_off_is_bounded():
    """Each entry is a tie, but for a term that no integer holds."""
    a = np.array([[1, 2**-24, 2**-70], [1, 3 * 2**-24, -(2**-70)]], "f4")
    with emulated_gpu() as gpu, forced(BY_INT8):
        for x, y in (a, np.ones((3, 2), "f4")), (np.ones((2, 3), "f4"), a.T):
            assert (gpu.to_host(rs.matmul(*map(gpu.to_device, (x, y)))) == 1 + 2**-23).all()


@pytest.mark.parametrize(("dtype", "most"), [("f4", 12), (ml_dtypes.bfloat16, 8)])
def test_a_gaming_card_takes_few_gemms_and_leaves_few_entries_open(dtype, most):
    """The kernel is shown no terms, so an entry that it must take directly comes out as zero."""
    rng = np.random.default_rng(0)
    a, b = (tensor(rng.standard_normal((n, 2048)).astype(dtype)) for n in (90, 100))
    wanted = rs.matmul(a, b.T)
    with emulated_gpu(capability=DATA_CENTRE) as gpu, gpu.tensors():
        with mock.patch("torch.bmm", wraps=torch.bmm) as in_float64:
            rs.matmul(a, b.T)
        assert in_float64.call_count == 1 and not gpu.counts["gemms"]
    with emulated_gpu(capability=GAMING) as gpu, gpu.tensors():
        got = rs.matmul(a, b.T)
        assert gpu.counts["gemms"] == most and torch.equal(got, wanted)
    with emulated_gpu(capability=GAMING) as gpu, gpu.tensors(), without_terms():
        assert (rs.matmul(a, b.T) != wanted).double().mean() < 1e-3
