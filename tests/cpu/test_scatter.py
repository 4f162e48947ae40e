"""The scatters against the oracle, through every strategy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import reprosum as rs
from reprosum.cpu.scatter import grouping, indices
from tests import oracle
from tests.cases import (
    draw_alpha,
    draw_element_index,
    draw_scatter,
    writable,
)
from tests.helpers import (
    KINDS,
    assert_same_bits,
    hard,
    kinds,
    layouts,
    rngs,
    thread_counts,
)

each_dtype = pytest.mark.parametrize("dtype", oracle.FLOATS + oracle.COMPLEX, ids=str)
forced = pytest.mark.usefixtures("eager_threads", "strategy")


@forced
@each_dtype
@given(rngs, kinds, layouts, thread_counts)
def test_index_add(dtype, rng, kind, layout, threads):
    base, dim, index, src = draw_scatter(rng, kind, dtype)
    alpha = draw_alpha(rng, dtype)
    wanted = oracle.scatter(base, dim, index, src, alpha)
    order = rng.permutation(len(index))
    rs.set_num_threads(threads)
    assert_same_bits(
        rs.index_add(layout(base), dim, layout(index), layout(src), alpha=alpha), wanted
    )
    target = writable(layout, base)
    assert rs.index_add_(target, dim, index[order], src.take(order, dim), alpha=alpha) is target
    assert_same_bits(target, wanted)


@forced
@each_dtype
@given(rngs, kinds, layouts, thread_counts)
def test_scatter_add(dtype, rng, kind, layout, threads):
    base, dim, _, src = draw_scatter(rng, kind, dtype)
    index = draw_element_index(rng, src.shape, base.shape[dim], layout)
    wanted = oracle.scatter(base, dim, index, src)
    rs.set_num_threads(threads)
    assert_same_bits(rs.scatter_add(layout(base), dim - src.ndim, index, layout(src)), wanted)
    assert rs.scatter_add_(base, dim, index, src) is base
    assert_same_bits(base, wanted)


@forced
@pytest.mark.parametrize(
    ("source", "result"),
    [
        ("f4", "f4"),
        ("f8", "f8"),
        ("f4", "f8"),
        ("f8", "f2"),
        ("c8", "c16"),
        ("f4", "c8"),
        ("i8", "f8"),
    ],
)
@given(rngs, kinds, st.sampled_from(["sum", "mean"]), thread_counts)
def test_scatter_and_segment_csr(source, result, rng, kind, reduce, threads):
    base, dim, index, src = draw_scatter(rng, kind, "f8" if source == "i8" else source)
    src = src.view(source)
    wanted = oracle.scatter(np.zeros(base.shape, result), dim, index, src, mean=reduce == "mean")
    cells = base.shape[dim]
    rs.set_num_threads(threads)
    assert_same_bits(rs.scatter(src, index, dim, cells, reduce, dtype=result), wanted)
    # The segments leave out a row at each end.
    order = np.argsort(index)
    padded = np.pad(
        src.take(order, dim),
        [(axis == dim,) * 2 for axis in range(src.ndim)] * np.array(1),
        constant_values=1,
    )
    indptr = 1 + np.searchsorted(index[order], np.arange(cells + 1))
    assert_same_bits(rs.segment_csr(padded, indptr, dim, reduce, dtype=result), wanted)


@pytest.mark.parametrize(
    ("strategy", "step"),
    [
        ("chosen", "scatter_into_tables"),
        ("tables", "scatter_into_tables"),
        ("sorted", "group_rows"),
        ("sparse", "_update_named_cells"),
    ],
    indirect=["strategy"],
)
def test_forcing_a_strategy_runs_it(strategy, step, ran):
    rows = 300 if strategy == "tables" else 3  # too many for the tables to be chosen
    rs.index_add(np.zeros((3, 9)), 0, np.arange(rows) % 2, np.ones((rows, 9)))
    assert ran.names() - {"estimate_sums"} == {step}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("dtype", "width"), [("f4", 1), ("f8", 1), ("f4", 20)])
def test_sizes_that_are_threaded_unprompted(kind, dtype, width):
    rng = np.random.default_rng(1)
    src = hard(rng, kind, (140_000 // width, width), dtype)
    index = np.where(rng.random(len(src)) < 0.6, 7, rng.integers(0, 50, len(src)))
    wanted = np.stack([oracle.reduce(src[index == cell], 0) for cell in range(50)])
    for threads in 1, 3:
        rs.set_num_threads(threads)
        assert_same_bits(rs.scatter(src, index), wanted)


def test_the_ordinary_scatter_depends_on_order_and_ours_does_not():
    rng = np.random.default_rng(0)
    src, index = rng.standard_normal(5000).astype("f4"), rng.integers(0, 10, 5000)
    theirs, ours = set(), set()
    for _ in range(5):
        order, out = rng.permutation(5000), np.zeros(10, "f4")
        ours.add(rs.scatter_add(out, 0, index[order], src[order]).tobytes())
        np.add.at(out, index[order], src[order])
        theirs.add(out.tobytes())
    assert len(theirs) > 1
    assert ours == {oracle.scatter(np.zeros(10, "f4"), 0, index, src).tobytes()}


@pytest.mark.parametrize("fold", [None, 3])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_untouched_cells_keep_their_bits(strategy, dtype, fold):
    words = np.dtype(dtype).str.replace("f", "i")
    base = np.array([-0.0, -0.0, np.nan, np.nan, np.nan, np.inf], dtype)
    base.view(words)[2:5] = -1, -12345, base.view(words)[5] + 1  # the last is a signalling NaN
    wanted = base.copy()
    wanted[1] = 0.0
    assert_same_bits(rs.index_add(base, 0, [1], np.array([-0.0], dtype), fold=fold), wanted)
    assert_same_bits(rs.index_add(base, 0, [1], np.zeros(1, dtype), alpha=-2, fold=fold), wanted)


@pytest.mark.parametrize("dtype", ["?", "u1", "i2", "i8", "u8"])
@given(rngs, st.integers(-3, 3))
def test_integers_wrap_as_in_numpy(dtype, rng, alpha):
    base, dim, index, src = draw_scatter(rng, "normal", "f8")
    base, src = ((x > 1 if dtype == "?" else x.view("i8")).astype(dtype) for x in (base, src))
    rows = (*[slice(None)] * dim, index)
    wanted, plain = base.copy(), np.zeros_like(base)
    np.add.at(wanted, rows, src * np.array(alpha).astype(dtype))
    np.add.at(plain, rows, src)
    assert_same_bits(rs.index_add(base, dim, index, src, alpha=alpha), wanted)
    assert_same_bits(rs.scatter(src, index, dim, base.shape[dim]), plain)
    full = np.broadcast_to(
        np.expand_dims(index, [a for a in range(src.ndim) if a != dim]), src.shape
    )
    assert_same_bits(rs.scatter_add_(np.zeros_like(base), dim, full.copy(), src), plain)
    order = np.argsort(index)
    indptr = np.searchsorted(index[order], np.arange(base.shape[dim] + 1))
    assert_same_bits(rs.segment_csr(src.take(order, dim), indptr, dim), plain)


@pytest.mark.usefixtures("eager_threads")
@given(rngs, kinds, st.sampled_from([0, 3, 100, 50_000]))
def test_bincount(rng, kind, minlength):
    x = rng.integers(0, 30, rng.integers(300))
    assert_same_bits(rs.bincount(x, minlength=minlength), np.bincount(x, minlength=minlength))
    weights = hard(rng, kind, len(x), "f4")
    zeros = np.zeros(max(minlength, x.max(initial=-1) + 1))
    assert_same_bits(rs.bincount(x, weights, minlength), oracle.scatter(zeros, 0, x, weights))


def test_bincount_of_bools_and_of_large_integer_weights():
    assert rs.bincount(np.array([True, False, True])).tolist() == [1, 2]
    assert rs.bincount([0, 0], [2**53 + 1, -(2**53)]).tolist() == [1.0]


def test_default_sizes():
    assert rs.scatter(np.ones((3, 2)), [4, 0, 4]).shape == (5, 2)
    assert rs.scatter(np.ones((2, 0)), [], axis=1).shape == (2, 0)
    assert rs.segment_csr(np.ones(4), [2]).shape == (0,)
    assert rs.scatter([1, 2], [0, 0], reduce="mean").tolist() == [1.5]


def test_zero_dimensions():
    assert_same_bits(rs.scatter_add(np.array(1.0), -1, [0, 0], [2.0, 4.0]), np.array(7.0))
    target = np.array(1.0)
    assert rs.index_add_(target, 0, 0, 2.0) is target
    assert target == 3


def test_positions_of_64_bits(monkeypatch, strategy):
    monkeypatch.setattr(grouping.LONG_POSITIONS_FROM, "value", 0)
    rng = np.random.default_rng(0)
    src, index = hard(rng, "near overflow", (400, 9), "f8"), rng.integers(0, 5, 400)
    assert_same_bits(rs.scatter(src, index), oracle.scatter(np.zeros((5, 9)), 0, index, src))


def test_sorting_cells_too_large_to_pack():
    cells, offsets, order = indices.sort_by_cell(np.array([2**62, 5, 2**62]), 2**62 + 1)
    assert (cells.tolist(), offsets.tolist(), order[0]) == ([5, 2**62], [0, 1, 3], 1)


@pytest.mark.slow
def test_more_than_2_to_the_31_terms_in_one_cell():
    count = 2**31 + 5
    src, index = np.broadcast_to(np.float32(0.1), count), np.broadcast_to(np.int64(1), count)
    wanted = oracle.rounded(oracle.exact_sum([float(src[0])]) * count, "f4")
    assert rs.scatter(src, index, dim_size=2).tolist() == [0, wanted]
