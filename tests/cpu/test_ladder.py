"""Each rung settles what it should, and only that."""

import numpy as np
import pytest

import reprosum as rs
from tests import oracle
from tests.helpers import assert_same_bits, hard


def by_table(x):
    return rs.scatter(np.repeat(x, 2), np.tile([0, 1], len(x)), dim_size=2000)[0]


def by_sorted_rows(x):
    return rs.scatter(np.tile(x[:, None], 4000), np.arange(len(x)) % 1)[0, -1]


def by_elements(x):
    return rs.scatter_add(
        np.zeros((2, 600), x.dtype), 0, np.ones((len(x), 600), int), np.tile(x[:, None], 600)
    )[1, 5]


def in_one_block(x):
    return rs.sum(np.pad(x, 40))


ROUTES = [rs.sum, in_one_block, by_table, by_sorted_rows, by_elements]
each_route = pytest.mark.parametrize("route", ROUTES)
each_dtype = pytest.mark.parametrize("dtype", ["f4", "f8"])


@each_route
@each_dtype
def test_rung_1_settles_a_tie(route, dtype, ran):
    # No bound could: any doubt at all straddles the tie.
    x = np.array([1 + np.finfo(dtype).eps, -2, 2.5], dtype)
    x[2] += 2
    assert_same_bits(route(x), oracle.reduce(x))
    assert oracle.exact_sum(x.tolist()) != float(oracle.reduce(x))
    assert not ran["sum_exactly"]


@each_route
@each_dtype
def test_rung_2_settles_a_range_too_wide_to_hold(route, dtype, ran):
    x = np.array([1.1e30, 1.3e-35, 0.7, -1.7e-20], dtype)
    assert_same_bits(route(x), oracle.reduce(x))
    assert not ran["sum_exactly"]


@each_route
@each_dtype
@pytest.mark.parametrize("sign", [1, -1])
def test_rung_3_takes_a_tie_broken_from_far_below(route, dtype, sign, ran):
    x = np.array([1, np.finfo(dtype).eps / 2, sign * 2.0**-140], dtype)
    assert route(x) == (1 + np.finfo(dtype).eps if sign > 0 else 1)
    assert ran["sum_exactly"]


@each_route
def test_rung_3_takes_an_overflow_that_cancels(route, ran):
    assert route(np.array([1e308, 1e308, -1e308])) == 1e308
    assert ran["sum_exactly"]


@each_dtype
@pytest.mark.parametrize("width", [1, 16])
def test_ordinary_data_never_reaches_rung_3(dtype, width, ran):
    rng = np.random.default_rng(0)
    src, index = hard(rng, "normal", (20_000, width), dtype), rng.integers(0, 2000, 20_000)
    rs.scatter(src, index, reduce="mean")
    rs.index_add(src[:2000], 0, index, src, alpha=np.pi)
    rs.mean(src, 0)
    assert ran["estimate_sums"]
    assert not ran["sum_exactly"]


@pytest.mark.parametrize("dtype", oracle.FLOATS, ids=str)
@pytest.mark.parametrize("count", [32, 1024])
def test_plain_sums_are_trusted_only_while_they_are_exact(dtype, count):
    """Large terms pile up over a small one with all its bits set, then cancel, at every gap."""
    info = oracle.ml_dtypes.finfo(dtype)
    full = 2 - 2.0**-info.nmant
    gaps = np.arange(min(100, info.maxexp - info.minexp - 2))
    large = np.full((count, len(gaps)), full * 2.0 ** min(info.maxexp - 2, 20))
    small = large[0] * 2.0**-gaps
    x = np.concatenate([small[None], large[1:], -large[1:]]).astype(dtype)
    wanted = small.astype(dtype)
    assert_same_bits(rs.sum(x, 0), wanted)
    assert_same_bits(rs.sum(x.T.copy(), 1), wanted)
    assert_same_bits(rs.sum(x[:, :12], 0), wanted[:12])
    for start in range(0, len(gaps) - 8, 8):  # narrow rows go in the longest batches
        assert_same_bits(rs.sum(x[:, start : start + 8], 0), wanted[start : start + 8])


@pytest.mark.parametrize("dtype", ["f4", oracle.ml_dtypes.bfloat16])
@pytest.mark.parametrize("small", [2.0**-60, 2.0**-130])
def test_the_extremes_of_a_block_are_found_wherever_they_lie(dtype, small):
    """In each place: one small term among large ones that cancel, and two large among small."""
    places = np.eye(75, dtype=bool)
    large = np.stack([np.insert(np.resize([1.0, -1], 74), at, small) for at in range(75)])
    few = np.where(places, 1, np.where(np.roll(places, 1, 1), -1, small))
    for x in large.astype(dtype), few.astype(dtype):
        assert_same_bits(rs.sum(x, 1), oracle.reduce(x, 1))


@pytest.mark.parametrize("length", [70, 1024])
def test_a_block_keeps_the_last_grid_only_if_it_suits(length, ran):
    """Rows rise and fall by every step. In each, large terms cancel and leave a full small one."""
    rng = np.random.default_rng(0)
    scales = 2.0 ** np.array([[-200, 0, step] for step in range(-45, 45)]).reshape(-1, 1)
    x = rng.uniform(1.9, 2, (len(scales), length))
    x[:, 3::2] = -rng.permuted(x[:, 2::2], axis=1)
    x[:, :2] *= [2.0**-25, 0]
    x *= scales
    assert_same_bits(rs.sum(x, 1), x[:, 0].copy())
    assert not ran["sum_exactly"]


def test_the_slack_of_a_block_is_that_of_the_grid_it_used():
    """The second block's remainders lose a bit on the first's grid, but not on its own."""
    x = np.zeros((3, 1024))
    x[:, :2] = [[8, -8], [1, -1], [1, -1]]
    x[1:, 2:] = np.array([[1], [-1]]) * (2.0**-33 + 0.875 * 2.0**-40)
    x[1, 2] += 2.0**-85
    assert rs.sum(x) == 2.0**-85


@pytest.mark.parametrize("sign", [1, -1])
def test_rung_3_takes_long_runs_of_full_terms_at_any_exponent(sign, ran):
    """Each row overflows and cancels, around 600 terms that fill one bucket as far as it goes."""
    exponents = np.r_[-1074:-1000, -40:40, 980:1014]
    x = np.repeat(np.ldexp(sign * (2 - 2.0**-52), exponents)[:, None], 604, axis=1)
    x[:, :4] = np.finfo("f8").max * np.array([1, 1, -1, -1])
    assert_same_bits(rs.sum(x, 1), 600 * x[:, -1])
    assert ran["sum_exactly"]
    x[::2, 300] = -np.inf
    assert_same_bits(rs.sum(x, 1), np.where(np.isinf(x[:, 300]), -np.inf, 600 * x[:, -1]))
