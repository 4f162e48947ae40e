"""Repeated calls on tensors, which are replayed from a recording."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad

import reprosum as rs
import reprosum.torch as rt
from reprosum._libraries.torch import planned
from tests import oracle, replays
from tests.helpers import KINDS, assert_same_bits


def recorded(function, *arguments, **options):
    for _ in range(planned.CALLS_BEFORE_PLANNING + 1):
        function(*arguments, **options)
    assert any(entry.plan for entry in planned.entries.values())


@pytest.fixture(autouse=True)
def torch_on_two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("family", replays.FAMILIES)
def test_a_plan_from_tame_data_on_hard_data(family, dtype, threads, eager_threads):
    rs.set_num_threads(threads)
    rng = np.random.default_rng(threads)
    verdicts = [x for _ in range(8) for x in replays.check(rng, family, dtype, KINDS)]
    assert verdicts.count(True) > 10 and False in verdicts


@pytest.mark.parametrize("multiplier", ["small", "own"], indirect=True)
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.slow
def test_planned_slices(multiplier, dtype, eager_threads):
    rng = np.random.default_rng(0)
    assert True in [x for _ in range(6) for x in replays.check(rng, "linear", dtype, KINDS)]


@pytest.mark.parametrize("columns", [1, 16])
def test_a_bad_index_is_still_named(columns):
    base, src, index = torch.zeros(50, columns), torch.randn(900, columns), torch.arange(900) % 50
    recorded(rs.index_add, base, 0, index, src)
    for index[7] in 50, -51, 2**40:
        with pytest.raises(IndexError, match=str(int(index[7]))):
            rs.index_add(base, 0, index, src)


def test_a_size_that_follows_from_the_index_is_never_reused():
    for top in [3] * 6 + [9, 1]:
        assert rs.scatter(torch.ones(2), torch.tensor([0, top])).shape == (top + 1,)


def test_the_lazy_negative_bit_and_gradients_are_seen():
    x = torch.ones(4, dtype=torch.complex64) * 1j
    recorded(rs.sum, x.imag)
    assert rs.sum(x.conj().imag) == -4
    assert rs.sum(x.requires_grad_().imag).requires_grad


def test_threads_share_plans_but_not_scratch():
    operands = [(torch.randn(20, 30), torch.randn(30, 20)) for _ in range(4)]
    recorded(rs.matmul, *operands[0])

    def work(pair):
        wanted = oracle.matmul(*(x.numpy() for x in pair), np.dtype("f4"))
        for _ in range(300):
            assert_same_bits(rs.matmul(*pair).numpy(), wanted)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, operands))


@pytest.mark.filterwarnings("ignore")
def test_a_repeated_product_in_the_mode_keeps_its_tangent():
    x, weight = torch.ones(2, 3), torch.ones(4, 3)
    with rt.reproducible():
        recorded(torch.nn.functional.linear, x, weight)
        with forward_ad.dual_level():
            out = torch.nn.functional.linear(forward_ad.make_dual(x, 2 * x), weight)
            assert forward_ad.unpack_dual(out).tangent.tolist() == [[6] * 4] * 2
