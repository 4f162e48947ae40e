"""cumsum, var and norm against the oracle."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import reprosum as rs
from reprosum.cpu.statistics import prefixes
from reprosum.cpu.statistics import strategy as statistics
from tests import oracle
from tests.cases import (
    some_axes,
)
from tests.helpers import (
    assert_same_bits,
    hard,
    kinds,
    layouts,
    rngs,
    shapes,
    tensor,
    thread_counts,
)

each_pair = pytest.mark.parametrize(
    ("source", "result"),
    [
        *((d, None) for d in oracle.FLOATS + oracle.COMPLEX),
        ("f4", "f8"),
        ("f8", "f4"),
        ("i8", "f8"),
    ],
    ids=str,
)


def draw(rng, kind, source, most):
    return hard(rng, kind, shapes(rng, most), "f8" if source == "i8" else source).view(source)


@pytest.mark.usefixtures("eager_threads")
@each_pair
@given(rngs, kinds, layouts, thread_counts)
def test_cumsum(source, result, rng, kind, layout, threads):
    x = draw(rng, kind, source, 2200)
    axis = int(rng.integers(x.ndim))
    rs.set_num_threads(threads)
    assert_same_bits(
        rs.cumsum(layout(x), axis, dtype=result), oracle.cumsum(x, axis, result or source)
    )


@pytest.mark.usefixtures("eager_threads")
@pytest.mark.parametrize("shape", [(5, 2100), (9, 600), (2, 700, 3), (3, 40, 9)])
def test_cumsum_across_tiles_and_shares_of_lanes(shape, monkeypatch):
    monkeypatch.setattr(prefixes.MIN_COLUMNS, "value", 4)
    x = hard(np.random.default_rng(0), "ties", shape, "f8")
    for threads in 1, 7:
        rs.set_num_threads(threads)
        assert_same_bits(rs.cumsum(x, -2), oracle.cumsum(x, -2, "f8"))


@pytest.mark.usefixtures("eager_threads")
@each_pair
@given(
    rngs, kinds, layouts, thread_counts, st.sampled_from([None, None, 0, 1, 1.5, -2]), st.booleans()
)
def test_var_and_norm(source, result, rng, kind, layout, threads, ddof, is_offset):
    x = draw(rng, kind, source, 1200)
    if is_offset and kind == "normal":
        x = x + x.dtype.type(1000)
    axes = some_axes(rng, x.ndim)
    wanted = oracle.moment(x, axes, result or oracle.part_dtype(source), ddof)
    rs.set_num_threads(threads)
    if ddof is None:
        assert_same_bits(rs.norm(layout(x), axis=axes, dtype=result), wanted)
    else:
        assert_same_bits(rs.var(layout(x), axes, ddof=ddof, dtype=result), wanted)


def test_many_outputs_are_done_in_parts(monkeypatch):
    monkeypatch.setattr(statistics, "MAX_OUTPUTS", 5)
    x = hard(np.random.default_rng(0), "normal", (3, 4, 11), "f8")
    assert_same_bits(rs.var(x, 1), oracle.moment(x, 1, "f8", 0))


def test_rung_3_runs_only_when_it_is_needed(ran):
    x = np.random.default_rng(0).standard_normal((50, 500))
    rs.cumsum(x), rs.var(x, 1), rs.norm(x, axis=0)
    assert not ran["resolve_moments"] and not ran["resolve_prefixes"]
    assert rs.cumsum([1e308, 1e308, -1e308]).tolist() == [1e308, np.inf, 1e308]
    assert rs.norm([3 * 2.0**600, 4 * 2.0**600]) == 5 * 2.0**600
    assert rs.var([0.1] * 77) == 0
    assert rs.var([2.0**-520, 3 * 2.0**-520]) == 2.0**-1040
    assert ran["resolve_moments"] == 2 and ran["resolve_prefixes"] == 1


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_a_norm_that_is_a_tie_or_just_beyond_one(dtype):
    eps = float(np.finfo(dtype).eps)
    leg = eps**0.5 if dtype == "f8" else (eps / 2) ** 0.5
    tie = [1, *[leg] * round(eps / leg**2), eps / 2]  # the squares add up to (1 + eps / 2)**2
    assert rs.norm(np.array(tie, dtype)) == 1
    assert rs.norm(np.array([*tie, 1e-40], dtype)) == 1 + eps


def test_the_ordinary_routines_depend_on_order_and_ours_do_not():
    rng = np.random.default_rng(0)
    # Beside the 1, a square is under half an ulp: it is lost if it comes later.
    x = np.float32([1, *rng.uniform(0.8, 1, 3000) * 2**-12])
    orders = [rng.permutation(x) for _ in range(30)]
    for theirs, ours in (np.var, rs.var), (np.linalg.norm, rs.norm), (np.cumsum, rs.cumsum):
        # With an axis, NumPy's norm does not use BLAS, which adds in float64 on some CPUs.
        assert len({theirs(order, axis=0).flat[-1] for order in orders}) > 1
        assert len({ours(order).flat[-1] for order in orders}) == 1


def test_defaults_follow_the_library():
    x = np.array([[1, 2], [3, 6]], "i1")
    for ours, theirs in (rs.cumsum, np.cumsum), (rs.var, np.var):
        assert_same_bits(ours(x), theirs(x))
    assert_same_bits(rs.cumsum(np.float64(2), 0), np.cumsum(np.float64(2), 0))
    assert_same_bits(rs.cumsum(torch.tensor(2.0), -1), torch.tensor(2.0))
    assert_same_bits(rs.var(tensor(x), dim=0, keepdim=True), tensor(x).float().var(0, keepdim=True))
    assert rs.var(tensor(x), correction=0) == 3.5
    assert rs.norm(np.eye(4, dtype=int)) == 2


def test_the_gradient_of_cumsum_is_exact():
    upstream = hard(np.random.default_rng(0), "cancelling", 50, "f4")
    x = torch.zeros(50, requires_grad=True)
    rs.cumsum(x).backward(tensor(upstream))
    assert_same_bits(x.grad, oracle.cumsum(upstream[::-1], 0, "f4")[::-1])


def test_the_gradient_of_a_zero_norm_is_zero():
    x = torch.tensor([[0.0, 0], [3, 4]], requires_grad=True)
    rs.norm(x, dim=1).sum().backward()
    assert_same_bits(x.grad, torch.tensor([[0, 0], [0.6, 0.8]]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    ("ours", "theirs"), [(rs.var, torch.var), (rs.norm, torch.linalg.vector_norm)]
)
def test_recipes_are_accurate_and_ignore_order(ours, theirs, dtype):
    def gradient(function, x):
        x = x.clone().requires_grad_()
        return torch.autograd.grad(function(x), x)[0]

    generator = torch.Generator().manual_seed(0)
    x = (torch.randn(1000, generator=generator) + 30).to(dtype)
    assert_same_bits(gradient(ours, x.flip(0)).flip(0), gradient(ours, x))
    reference = gradient(theirs, x.double())
    assert (
        (gradient(ours, x) - reference).abs() <= reference.abs() * torch.finfo(dtype).eps / 2
    ).all()
