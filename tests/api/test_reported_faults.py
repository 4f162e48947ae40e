"""Faults that people reported in other libraries, cut down."""

import itertools

import numpy as np
import pytest
import torch

import reprosum as rs
from tests.helpers import assert_same_bits


def test_runs_differ():  # PyG 446
    for order in itertools.permutations([1e8, 1, -1e8]):
        assert rs.scatter(torch.tensor(order), [0, 0, 0]).tolist() == [1]


def test_expert_outputs():  # vLLM 53430
    for order in itertools.permutations([256, 1, 1]):
        src = torch.tensor(order, dtype=torch.bfloat16)
        assert rs.index_add(src.new_zeros(1), 0, [0, 0, 0], src).tolist() == [258]


@pytest.mark.parametrize(("dtype", "wanted"), [(torch.float16, 5000), (torch.bfloat16, 4992)])
def test_hub_node(dtype, wanted):  # DGL 4674
    assert rs.scatter(torch.ones(5000, dtype=dtype), [0] * 5000).tolist() == [wanted]


def test_sum_stops_growing():  # PyTorch 124783
    assert rs.scatter_add(torch.tensor([2.0**24]), 0, [0, 0], torch.ones(2)).tolist() == [16777218]


def test_axis_0():  # NumPy 30543
    assert rs.sum(np.full((3_000_000, 2), 1999, "f4"), axis=0).tolist() == [5997000192] * 2


@pytest.mark.parametrize("order", "CF")
def test_layout(order):  # NumPy 25909
    x = np.array([[1] * 1000, [1e-7] * 1000, [-1] * 1000], "f4", order=order)
    assert_same_bits(rs.sum(x), np.float32(0.000100000005))


def test_lost_digits():  # pandas 38903
    assert rs.sum([1e16, 99, -5e15, -5e15]) == 99


def test_infinity_in_a_group():  # pandas 43292
    out = rs.segment_csr([np.inf, 10, np.inf, -np.inf, 1, 2], [0, 2, 4, 6])
    assert_same_bits(out, np.array([np.inf, np.nan, 3]))


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32])
def test_expanded_index(dtype):  # FlagGems 6448
    index = torch.tensor([1, 0, 1], dtype=dtype)[:, None].expand(3, 16)
    src = torch.ones(3, 16, requires_grad=True)
    out = rs.scatter_add(torch.zeros(2, 16), 0, index, src)
    assert out.tolist() == [[1] * 16, [2] * 16]
    (out * out).sum().backward()
    assert src.grad.tolist() == [[4] * 16, [2] * 16, [4] * 16]


@pytest.mark.parametrize("index", [-1, 3])
def test_wrapped_index(index):  # PyTorch 131321
    with pytest.raises(IndexError):
        rs.index_add(torch.zeros(3), 0, [index], torch.ones(1))


def test_short_index():  # PyTorch 27614
    src = torch.ones(3, requires_grad=True)
    rs.scatter_add(torch.zeros(2), 0, [0, 1], src).sum().backward()
    assert src.grad.tolist() == [1, 1, 0]


def test_aliasing():  # PyTorch 3176
    a = torch.ones(3)
    assert rs.index_add(a, 0, [1, 1, 1], a).tolist() == [1, 4, 1]
    with pytest.raises(ValueError, match="shares memory with source"):
        rs.index_add_(a, 0, [1, 1, 1], a)
