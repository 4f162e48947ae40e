"""sum, mean, nansum and nanmean against the oracle."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import reprosum as rs
from tests import oracle
from tests.cases import (
    FUNCTIONS,
    some_axes,
)
from tests.helpers import KINDS, assert_same_bits, hard, kinds, layouts, rngs, shapes, thread_counts


@pytest.mark.usefixtures("eager_threads")
@pytest.mark.parametrize("dtype", oracle.FLOATS + oracle.COMPLEX, ids=str)
@pytest.mark.parametrize("function", [rs.sum, rs.mean])
@given(rngs, kinds, layouts, thread_counts)
def test_any_order_layout_and_thread_count(dtype, function, rng, kind, layout, threads):
    x = hard(rng, kind, shapes(rng), dtype)
    axes = some_axes(rng, x.ndim)
    wanted = oracle.reduce(x, axes, **FUNCTIONS[function])
    for axis in axes:
        x = x.take(rng.permutation(x.shape[axis]), axis)
    rs.set_num_threads(threads)
    assert_same_bits(function(layout(x), axes), wanted)


@pytest.mark.usefixtures("eager_threads")
@pytest.mark.parametrize("dtype", ["f4", "c16"])
@pytest.mark.parametrize("function", [rs.nansum, rs.nanmean])
@given(rngs, kinds, layouts, thread_counts)
def test_nan_is_skipped(dtype, function, rng, kind, layout, threads):
    x = hard(rng, kind, shapes(rng), dtype)
    for part in (x.real, x.imag) if dtype == "c16" else (x,):
        part[rng.random(x.shape) < 0.3] = np.nan
    axes = some_axes(rng, x.ndim)
    rs.set_num_threads(threads)
    assert_same_bits(function(layout(x), axes), oracle.reduce(x, axes, **FUNCTIONS[function]))


@pytest.mark.parametrize(
    ("source", "result"), list(itertools.permutations(oracle.FLOATS, 2)), ids=str
)
@given(rngs, kinds)
def test_dtype_names_only_the_result(source, result, rng, kind):
    x = hard(rng, kind, shapes(rng, 600), source)
    axes = some_axes(rng, x.ndim)
    assert_same_bits(rs.sum(x, axes, dtype=result), oracle.reduce(x, axes, result))


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("kind", KINDS)
def test_sizes_that_are_threaded_unprompted(dtype, kind):
    x = hard(np.random.default_rng(0), kind, (450, 311), dtype)
    for axis in None, 0, 1:
        wanted = oracle.reduce(x, axis)
        for threads in 1, 3:
            rs.set_num_threads(threads)
            assert_same_bits(rs.sum(x, axis), wanted)


def test_the_ordinary_sum_depends_on_order_and_ours_does_not():
    rng = np.random.default_rng(0)
    x = rng.standard_normal(10_000).astype("f4")
    orders = [rng.permutation(x) for _ in range(10)]
    assert len({np.sum(order) for order in orders}) > 1
    assert {rs.sum(order) for order in orders} == {oracle.reduce(x)[()]}


@pytest.mark.parametrize("dtype", oracle.FLOATS[:2], ids=str)
def test_every_16_bit_value_is_read_and_written(dtype):
    x = np.arange(2**16, dtype=np.uint16).view(dtype)
    with np.errstate(invalid="ignore"):
        wide = x.astype("f8") + 0.0
    wide[np.isnan(wide)] = np.nan
    assert_same_bits(rs.sum(x, (), dtype="f8"), wide)
    assert_same_bits(rs.sum(x, ()), wide.astype(dtype))


@pytest.mark.parametrize("dtype", ["?", "i1", "u2", "i4", "i8", "u8"])
@given(rngs, layouts)
def test_integers(dtype, rng, layout):
    shape = shapes(rng, 600)
    x = rng.integers(0, 2**64, shape, np.uint64) >> np.uint64(rng.integers(64))
    x = (
        x & np.uint64(1) if dtype == "?" else x * rng.choice(np.uint64([1, 2**64 - 1]), shape)
    ).astype(dtype)
    axes = some_axes(rng, x.ndim)
    assert_same_bits(rs.sum(layout(x), axes), np.sum(x, axes))
    assert_same_bits(rs.nansum(x, axes, dtype="i2"), np.sum(x, axes, "i2"))
    assert_same_bits(rs.mean(layout(x), axes), oracle.reduce(x, axes, "f8", mean=True))
    assert_same_bits(rs.sum(x, axes, dtype="f4"), oracle.reduce(x, axes, "f4"))


@pytest.mark.parametrize(
    ("terms", "wanted"),
    [
        ([1e308, 1e308, -1e308], 1e308),
        ([1e308, 1e308], np.inf),
        ([1.7976931348623157e308, 2.0**970], np.inf),
        ([1.7976931348623157e308, 2.0**970, -5e-324], 1.7976931348623157e308),
        ([-np.inf, 1e308, 1e308], -np.inf),
        ([np.inf, -np.inf], np.nan),
        ([-np.nan, 1], np.nan),
        ([-0.0, -0.0], 0.0),
        ([], 0.0),
        ([1, 2.0**-53], 1),
        ([1, 2.0**-53, 5e-324], 1 + 2.0**-52),
    ],
)
def test_edges(terms, wanted):
    for order in itertools.permutations(terms):
        assert_same_bits(rs.sum(np.array(order, "f8")), np.float64(wanted))


def test_a_result_that_rounds_to_zero_keeps_its_sign():
    assert_same_bits(rs.mean([-5e-324, 0, 0]), np.float64(-0.0))
    assert_same_bits(rs.sum([-1e-300], dtype="f2"), np.float16(-0.0))


def test_no_double_rounding():
    assert float(rs.sum([1, 2.0**-8, 2.0**-40], dtype=oracle.BFLOAT16)) == 1 + 2.0**-7
    assert float(rs.sum([1, 2.0**-24, 2.0**-80], dtype="f4")) == 1 + 2.0**-23


@given(st.sampled_from([None, 0, -1, (), (0, 2), [1]]), st.booleans())
def test_axes_and_shapes_as_in_numpy(axis, keep):
    x = np.arange(24.0).reshape(2, 3, 4)
    wanted = np.sum(x, tuple(axis) if isinstance(axis, list) else axis, keepdims=keep)
    assert type(rs.sum(x, axis, keepdims=keep)) is type(wanted)
    assert_same_bits(rs.sum(x, axis, keepdims=keep), wanted)
    assert_same_bits(rs.sum(x, dim=axis, keepdim=keep), wanted)


@pytest.mark.parametrize("axis", [None, 0, -1, ()])
def test_zero_dimensions(axis):
    assert_same_bits(rs.mean(np.float32(3), axis, keepdims=True), np.float32(3))


def test_real_terms_in_a_complex_result():
    assert_same_bits(rs.sum([1e16, 1, -1e16], dtype="c8"), np.complex64(1))
    assert_same_bits(rs.mean([], dtype="c8"), np.complex64(complex(np.nan, 0)))


def test_more_than_2_to_the_31_terms():
    row = np.random.default_rng(0).standard_normal(2**12 + 1).astype("f4")
    x = np.broadcast_to(row, (2**19, len(row)))
    assert x.size > 2**31
    assert_same_bits(rs.mean(x), oracle.reduce(row, mean=True))
