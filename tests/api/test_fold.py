"""fold=K against ReproBLAS's stored answers and the definition."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import reprosum as rs
from reprosum._core.summation import fold as core
from tests import oracle
from tests.cases import (
    REPROBLAS,
    draw_index,
    draw_scatter,
    from_hex,
    some_axes,
)
from tests.helpers import assert_same_bits, hard, kinds, layouts, rngs, shapes, thread_counts

folds = st.sampled_from([2, 3, 3, 4, 7, 9, 30, 52])


@pytest.mark.parametrize("fold", [2, 3, 4])
def test_reproblas_answers(fold, strategy):
    differs = False
    for case in REPROBLAS:
        x, wanted = from_hex(case["x"]), np.float64(float.fromhex(case["sum"][str(fold)]))
        assert_same_bits(rs.sum(x, fold=fold), wanted)
        assert_same_bits(rs.scatter(x[::-1], np.ones(len(x), int), fold=fold)[1], wanted)
        differs |= wanted != oracle.reduce(x)
    assert differs, "the cases must tell the K-fold sum from the exact one"


@pytest.mark.usefixtures("eager_threads")
@pytest.mark.parametrize("dtype", oracle.FLOATS, ids=str)
@given(rngs, kinds, folds, layouts, thread_counts)
def test_sum(dtype, rng, kind, fold, layout, threads):
    x = hard(rng, kind, shapes(rng, 1500), dtype)
    axes = some_axes(rng, x.ndim) or None
    rs.set_num_threads(threads)
    assert_same_bits(rs.sum(layout(x), axes, fold=fold), oracle.reduce(x, axes, fold=fold))


@pytest.mark.parametrize("kind", ["bin edges", "lognormal", "specials", "subnormal", "zeros"])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_a_long_run_whose_top_bin_stays_or_keeps_rising(kind, dtype):
    x = hard(np.random.default_rng(0), kind, 9001, dtype)
    for fold in 2, 3:
        wanted = oracle.reduce(x, fold=fold)
        for order in np.argsort(abs(x)), np.argsort(-abs(x)), slice(None):
            assert_same_bits(rs.sum(x[order], fold=fold), wanted)


def test_nansum():
    x = np.array([np.nan, 1e30, 1.0, -1e30, 3e10])
    assert_same_bits(rs.nansum(x, fold=2), oracle.reduce(x[1:], fold=2))


@pytest.mark.usefixtures("eager_threads", "strategy")
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@given(rngs, kinds, folds, st.sampled_from([1, 1, 0.1, 1e300, 0]), thread_counts)
@pytest.mark.slow
def test_scatters(dtype, rng, kind, fold, alpha, threads):
    base, dim, index, src = draw_scatter(rng, kind, dtype)
    rs.set_num_threads(threads)
    wanted = oracle.scatter(base, dim, index, src, alpha, fold=fold)
    assert_same_bits(rs.index_add(base, dim, index, src, alpha=alpha, fold=fold), wanted)
    index = draw_index(rng, src.shape, base.shape[dim])
    wanted = oracle.scatter(base, dim, index, src, fold=fold)
    assert_same_bits(rs.scatter_add_(base, dim, index, src, fold=fold), wanted)


@pytest.mark.parametrize("threads", [1, 2])
def test_totals_beyond_int64(threads):
    count, term = 2 * core.MAX_DEPOSITS + 2**14, 2.0**24 - 2.0**-15  # a digit of 2**39 - 1
    assert count * (2**39 - 1) > 2**64
    src = np.broadcast_to(term, count)
    rs.set_num_threads(threads)
    wanted = float(oracle.exact_sum([term]) * count)
    assert rs.sum(src, fold=3) == wanted
    assert rs.scatter(src, np.broadcast_to(0, count), fold=3)[0] == wanted


def test_an_infinity_beats_an_overflow_in_any_order():
    for x in [1e308, 1e308, -np.inf], [-np.inf, 1e308, 1e308]:
        assert rs.sum(x, fold=3) == -np.inf
