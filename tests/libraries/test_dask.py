"""Dask arrays give the in-memory call's bits, for any chunking and on a cluster."""

import os
import signal
import tracemalloc

import dask
import dask.array as da
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import reprosum as rs
from tests import oracle
from tests.cases import (
    FUNCTIONS,
    draw_scatter,
    pick,
    some_axes,
)
from tests.helpers import KINDS, assert_same_bits, hard, kinds, rngs, shapes

pytestmark = pytest.mark.slow

few = settings(max_examples=25)
each_dtype = pytest.mark.parametrize(
    "dtype", ["f2", oracle.BFLOAT16, "f4", "f8", "c16", "i8"], ids=str
)


def refuse(*_, **__):
    raise AssertionError("something was computed")


def chunked(rng, x):
    """Cut each axis anywhere, into chunks that may be empty."""
    cuts = [np.sort([0, n, *rng.integers(0, n + 1, rng.integers(12 // x.ndim))]) for n in x.shape]
    return da.from_array(x, [tuple(np.diff(each).tolist()) for each in cuts])


def assert_lazily_the_same(rng, function, *arguments, **options):
    given = [chunked(rng, x) if isinstance(x, np.ndarray) else x for x in arguments]
    with dask.config.set(scheduler=refuse):
        lazy = function(*given, **options)
    wanted = function(*arguments, **options)
    assert isinstance(lazy, da.Array) and lazy.dtype == wanted.dtype
    assert function is rs.bincount or lazy.shape == wanted.shape
    assert_same_bits(lazy.compute(scheduler="sync"), wanted)


def draw(rng, kind, shape, dtype):
    return hard(rng, kind, shape, "f8" if dtype == "i8" else dtype).view(dtype)


@each_dtype
@few
@given(rngs, kinds, st.sampled_from(list(FUNCTIONS)), st.booleans())
def test_reductions(dtype, rng, kind, function, keep):
    x = draw(rng, kind, shapes(rng, 600), dtype)
    if "nan" in function.__name__ and dtype != "i8":
        x[rng.random(x.shape) < 0.3] = np.nan
    options = pick(rng, [{}, {}, {"dtype": "c8"}])
    if "sum" in function.__name__ and dtype in ("f4", "f8"):
        options = pick(rng, [options, {"fold": 3}])
    assert_lazily_the_same(rng, function, x, some_axes(rng, x.ndim), keepdims=keep, **options)


@each_dtype
@few
@given(rngs, kinds, st.sampled_from([0, 1, 50]))
def test_dot(dtype, rng, kind, length):
    x, y = (draw(rng, kind, length, each) for each in (dtype, pick(rng, [dtype, dtype, "f4"])))
    fold = pick(rng, [None, 3]) if dtype in ("f4", "f8") else None
    assert_lazily_the_same(rng, rs.dot, x, y, fold=fold)
    assert_same_bits(rs.dot(y, chunked(rng, x)).compute(), rs.dot(y, x))


@each_dtype
@few
@given(rngs, kinds, st.sampled_from(["sum", "mean"]))
def test_scatter(dtype, rng, kind, reduce):
    base, dim, index, src = draw_scatter(rng, kind, "f8" if dtype == "i8" else dtype)
    src, cells = src.view(dtype), base.shape[dim]
    fold = pick(rng, [None, 3]) if dtype in ("f4", "f8") and reduce == "sum" else None
    assert_lazily_the_same(rng, rs.scatter, src, index, dim, cells, reduce, fold=fold)
    assert_lazily_the_same(rng, rs.scatter, src, index.tolist(), dim, cells)


@few
@given(rngs, kinds, st.sampled_from([0, 3, 50]))
def test_bincount(rng, kind, minlength):
    x = np.sort(rng.integers(0, 30, rng.integers(100)))
    assert_lazily_the_same(rng, rs.bincount, x, None, minlength)
    assert_lazily_the_same(rng, rs.bincount, x, hard(rng, kind, len(x), "f4"), minlength)


def test_chunks_of_unknown_size():
    x = hard(np.random.default_rng(0), "normal", (100, 3), "f4")
    lazy, kept = da.from_array(x, 7), x[x[:, 0] > 0]
    lazy = lazy[lazy[:, 0] > 0]
    assert_same_bits(rs.mean(lazy, 0, keepdims=True).compute(), rs.mean(kept, 0, keepdims=True))
    assert_same_bits(rs.sum(lazy, 1, keepdims=True).compute(), rs.sum(kept, 1, keepdims=True))
    assert rs.dot(lazy[:, 0], lazy[:, 1]).compute() == rs.dot(kept[:, 0], kept[:, 1])
    wanted = rs.scatter(kept, (kept[:, 1] > 0) * 1, dim_size=2)
    assert_same_bits(rs.scatter(lazy, (lazy[:, 1] > 0) * 1, dim_size=2).compute(), wanted)


def test_errors():
    x = da.ones(4, chunks=2)
    with pytest.raises(ValueError, match="dim_size is None"):
        rs.scatter(x, [0, 1, 2, 3])
    with pytest.raises(IndexError, match=r"in one chunk, index\[1\] is 3, but dim_size is 3"):
        rs.scatter(x, [0, 1, 2, 3], dim_size=3).compute()
    with pytest.raises(TypeError, match="MaskedArray"):
        rs.sum(da.ma.masked_less(x, 0))
    for call in rs.cumsum, rs.nanvar, rs.Accumulator().add, lambda y: rs.linear(y, y):
        with pytest.raises(TypeError, match="Dask array"):
            call(x)


def test_dasks_own_sum_depends_on_the_chunks():
    x = hard(np.random.default_rng(0), "normal", 10_000, "f4")
    arrays = [da.from_array(x, size) for size in (100, 333, 1000, 4096)]
    assert len({lazy.sum().compute() for lazy in arrays}) > 1
    assert {rs.sum(lazy).compute() for lazy in arrays} == {oracle.reduce(x)[()]}


def kill_worker_once(chunk, marker, block_id=None):
    if block_id == (25,) and not marker.exists():
        marker.touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return chunk


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_a_cluster_that_loses_a_worker(tmp_path):
    from distributed import Client, LocalCluster

    rng, marker = np.random.default_rng(0), tmp_path / "killed"
    x, index = hard(rng, "lognormal", 4000, "f8"), rng.integers(0, 9, 4000)
    lazy = da.from_array(x, 100).map_blocks(kill_worker_once, marker, meta=x[:0])
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "local_directory": tmp_path}
    with LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster, Client(cluster):
        total, cells = dask.compute(rs.sum(lazy), rs.scatter(lazy, index, dim_size=9))
    assert marker.exists()
    assert_same_bits(total, oracle.reduce(x))
    assert_same_bits(cells, oracle.scatter(np.zeros(9), 0, index, x))


@pytest.mark.parametrize("dtypes", [("f8", "f8"), ("f4", "i8"), ("c16", "c8"), ("i4", "i2")])
@pytest.mark.parametrize("few_entries", [0, 8])
def test_a_product_along_a_long_axis(dtypes, few_entries, monkeypatch):
    monkeypatch.setattr("reprosum._engine.block_products._FEW_ENTRIES", few_entries)
    rng = np.random.default_rng(0)
    for kind in KINDS:
        a, b = (
            rng.integers(-99, 99, shape).astype(x) if x[0] == "i" else hard(rng, kind, shape, x)
            for shape, x in zip([(2, 3, 90), (90, 2)], dtypes, strict=True)
        )
        lazy = rs.matmul(da.from_array(a, (1, 2, 40)), da.from_array(b, (50, 2)))
        assert not any("reprosum-product" in name for name in lazy.dask.layers)
        assert_same_bits(lazy.compute(), rs.matmul(a, b))


def test_slices_that_fill_their_bits_multiply_exactly(monkeypatch):
    monkeypatch.setattr("reprosum._engine.block_products._FEW_ENTRIES", 0)
    monkeypatch.setattr("reprosum._engine.block_products._STRETCH", 511)
    a = np.random.default_rng(0).uniform(0.99, 1, (1, 2, 1022))
    b = np.concatenate([a[0, :, :511], -a[0, :, :511]], 1)
    a[..., 511:] = a[..., :511] + 2.0**-50
    got = rs.matmul(da.from_array(a[:, :1], (1, 1, 511)), da.from_array(b[:1].T, (511, 1)))
    assert_same_bits(got.compute(), rs.matmul(a[:, :1], b[:1].T))


def test_a_products_memory_follows_the_chunks():
    tall = da.random.default_rng(0).standard_normal((400_000, 5), chunks=(10_000, 5))
    rs.matmul(tall[:20_000].T, tall[:20_000]).compute()
    tracemalloc.start()
    rs.matmul(tall.T, tall).compute(scheduler="synchronous")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < tall.nbytes / 4
