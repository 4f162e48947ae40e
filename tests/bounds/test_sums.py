"""Each kernel must carry its slack all the way to where it settles a sum."""

from fractions import Fraction

import numpy as np
import pytest
import scipy.sparse

import reprosum as rs

# Two float64 parts lose the third term, and then the large ones cancel.
TRAP = [2.0**100, 2.0**40, 2.0**-20, -(2.0**100), -(2.0**40), 1.0]
TOTAL = 1 + 2.0**-20
# The terms meet in one lane of a vector, or when lanes or blocks are merged.
GAPS = 1, 16, 2048


def spread(gap, dtype="f4"):
    x = np.zeros((len(TRAP), gap), dtype)
    x[:, 0] = TRAP
    return x.reshape(-1)


def columns(x, count=16):
    return np.repeat(x[:, None], count, 1)


def zeros(x):
    return np.zeros(len(x), int)


SUMS = {
    "along": rs.sum,
    "across": lambda x: rs.sum(columns(x), 0),
    "running": lambda x: rs.cumsum(x)[-1],
    "running across": lambda x: rs.cumsum(columns(x), 0)[-1],
    "dot": lambda x: rs.dot(x, np.ones_like(x)),
    "dots across": lambda x: rs.matmul(np.ones_like(x), columns(x)),
    "matmul": lambda x: rs.matmul(columns(x, 40).T, columns(np.ones_like(x), 40)),
    "scatter": lambda x: rs.scatter(x, zeros(x)),
    "scatter of rows": lambda x: rs.scatter(columns(x), zeros(x)),
    "scatter in place": lambda x: rs.index_add_(np.zeros(1, x.dtype), 0, zeros(x), x),
    "accumulator": lambda x: rs.Accumulator((), x.dtype).add(x).result(),
    "sparse": lambda x: rs.matmul(scipy.sparse.csr_array(x[None]), np.ones_like(x)),
}


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("name", SUMS)
def test_a_term_that_the_estimate_loses(name, dtype):
    for gap in GAPS:
        assert set(np.ravel(SUMS[name](spread(gap, dtype))).tolist()) == {TOTAL}


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_each_way_of_scattering(strategy, dtype):
    for x in (spread(gap, dtype) for gap in GAPS):
        assert rs.scatter(x, zeros(x)).tolist() == [TOTAL]


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_each_way_of_multiplying(multiplier, dtype):
    for x in (spread(gap, dtype) for gap in GAPS[:2]):
        assert (rs.matmul(columns(x, 20).T, columns(np.ones_like(x), 20)) == TOTAL).all()


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_each_back_end(backend, dtype):
    for gap in 1, 16, 256:
        x = np.roll(spread(gap, dtype), gap // 2)  # out of a team's first thread
        assert backend(rs.sum, x) == backend(rs.scatter, x, zeros(x)) == TOTAL
    x = np.tile(spread(8, dtype), (48, 1))
    if dtype == "f8":  # these take up the slices
        x[:, 1:5] = 2.0**220, -(2.0**220), 2.0**160, -(2.0**160)
    assert (backend(rs.matmul, backend.rng.permuted(x, axis=1), np.ones_like(x)) == TOTAL).all()


def test_a_stray_term_that_breaks_a_tie_on_each_back_end(backend):
    x, index = np.ones(5000, "f4"), np.ones(5000, int)
    x[1001:1004], index[1001:1004] = [1, 2.0**-24, 2.0**-140], 0
    assert backend(rs.scatter, x, index)[0] == 1 + 2.0**-23


def test_a_bias_that_hides_the_error_of_a_product():
    """The product is exact but for 2**-80, which breaks the tie that the bias makes."""
    a, b = np.zeros((40, 40), "f4"), np.ones((40, 40), "f4")
    a[:, :2] = 2.0**-24, 2.0**-80
    assert (rs.linear(a, b, np.ones(40, "f4")) == 1 + 2.0**-23).all()


def test_an_average_just_beyond_a_tie():
    x, weights = np.array([1.0, 2.0**-53, 2.0**-200]), np.array([3.0, 3.0, 3.0])
    x, weights = np.append(x, 0), np.append(weights, -6)
    exact = sum(map(Fraction, x))
    assert rs.average(x, weights=weights) == float(exact) == 1 + 2.0**-52
