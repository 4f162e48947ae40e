"""The bounds of the fused layers, and of a batch's pending sums."""

from fractions import Fraction

import numpy as np
import pytest
import torch
from torch.nn import functional

import reprosum.torch as rt
from reprosum._core.elementwise import brackets, functions
from reprosum._core.elementwise.brackets import BRACKETS
from reprosum.torch._exact import cells
from reprosum.torch._exact.pending import PendingSum
from reprosum.torch._exact.summands import DEPTH, Matmuls, TableRows
from tests.bounds.test_sums import GAPS, TOTAL, spread
from tests.fusions import fusing
from tests.gpu_emulator import emulated_gpu


@pytest.fixture(params=GAPS[:2])
def trap(request):
    with rt.reproducible(), fusing(True):
        yield torch.from_numpy(spread(request.param))


def gradient_of_bias(normalise, grad, width):
    bias = torch.zeros(width, requires_grad=True)
    x = torch.arange(grad.numel()).float().view(grad.shape).sin()
    return torch.autograd.grad(normalise(x, torch.ones(width), bias), bias, grad)[0]


def test_a_norms_sums_down_its_columns(trap):
    grad = trap[:, None].repeat(1, 16)
    found = gradient_of_bias(lambda x, *p: functional.layer_norm(x, [16], *p), grad, 16)
    assert (found == TOTAL).all()


def test_a_norms_sums_along_its_rows(trap):
    grad = functional.pad(trap, (0, 128 - len(trap))).repeat(1, 2, 1)
    found = gradient_of_bias(lambda x, *p: functional.batch_norm(x, None, None, *p, True), grad, 2)
    assert (found == TOTAL).all()


def test_the_sum_in_the_gradient_of_softmax(trap):
    x = torch.zeros(1, 128, requires_grad=True)
    (found,) = torch.autograd.grad(
        x.softmax(1), x, functional.pad(trap, (0, 128 - len(trap)))[None]
    )
    assert found[0, -1] == -TOTAL / 128**2


def test_those_three_on_the_emulator(trap):
    with emulated_gpu() as gpu, gpu.tensors():
        test_a_norms_sums_down_its_columns(trap)
        test_a_norms_sums_along_its_rows(trap)
        test_the_sum_in_the_gradient_of_softmax(trap)


@pytest.mark.parametrize("is_weighted", [False, True])
def test_the_sum_of_a_bag(trap, is_weighted):
    table, rows = trap[:, None].repeat(1, 16), torch.arange(len(trap))[None]
    weights = torch.ones(rows.shape) if is_weighted else None
    bags = functional.embedding_bag(rows, table, mode="sum", per_sample_weights=weights)
    assert (bags == TOTAL).all()


def test_a_distance_that_its_lost_squares_take_past_a_tie():
    point = torch.tensor([[1, 2.0**-12, 2.0**-12, *[2.0**-27] * 70]])
    with rt.reproducible(), fusing(True):
        assert torch.cdist(point, torch.zeros_like(point)) == 1 + 2.0**-23


def assert_holds(summand, terms):
    pending = PendingSum((1, 1), torch.float32, torch.device("cpu"))
    pending.kept[summand] = summand
    total, bound = map(Fraction, pending.estimate(0).view(2).tolist())
    error = abs(sum(map(Fraction, terms.double().tolist())) - total)
    assert 0.9 * bound < error <= bound


def test_a_pending_sum_of_rows_that_loses_the_most_at_every_addition():
    terms = torch.tensor([1, *[2.0**-53] * 20_000])
    assert_holds(TableRows(torch.zeros(len(terms), dtype=torch.int64), terms[:, None]), terms)


def test_a_pending_sum_of_products_under_a_gemm_that_loses_the_most(monkeypatch):
    def in_order(x, y, out):
        return out.copy_((x[..., None] * y[:, None]).cumsum(2)[:, :, -1])

    monkeypatch.setattr(torch, "bmm", in_order)
    line = torch.tensor([[1, *[2**-26.5 * 0.9999] * (DEPTH - 1)]])
    assert_holds(Matmuls(cells.whole((1, 1)), [(line, line)], 0, 1), line[0].double() ** 2)


def test_a_gradient_that_its_lost_terms_take_past_a_tie():
    """In any order, some of the small terms meet the first before they meet each other."""
    x = torch.tensor([1, 2.0**-12, 2.0**-12, *[2.0**-27] * 200])
    grad = torch.tensor([1, 2.0**-12, -(2.0**-38), *[2.0**-27] * 200])
    layer = torch.nn.Linear(8, 8, bias=False)
    for count in range(17, 24):  # from 17 on they outweigh the third
        with rt.reproducible(), rt.global_batch(layer) as batch:
            out = layer(x[: 3 + count, None].repeat(1, 8))
            batch.backward(out * grad[: 3 + count, None], 1)
        assert (layer.weight.grad == 1 + 2.0**-23).all()


def test_a_depthwise_convolution_and_its_filters_gradient(trap):
    x, scale = trap[None, None], torch.ones(1, 1, 1, requires_grad=True)
    torch.conv1d(x, scale).sum().backward()
    assert torch.conv1d(x, torch.ones_like(x)).item() == scale.grad.item() == TOTAL


@pytest.mark.parametrize("error", [0, 0.001, 0.01, 0.05])
def test_the_bracket_of_erfinv_from_a_poor_start(error, monkeypatch):
    monkeypatch.setattr(brackets, "first_erfinv", lambda y: functions.first_erfinv(y) * (1 + error))
    found = {y: BRACKETS[functions.erfinv]([y]) for y in 1 - np.geomspace(2.0**-53, 0.9, 40)}
    known = {y: ends for y, ends in found.items() if ends[0] == ends[0]}
    assert known or error > 0.01
    assert all(low <= functions.erfinv.function(y) <= high for y, (low, high) in known.items())
