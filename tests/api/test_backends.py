"""Every function against the oracle, on the CPU, the emulator and a real GPU."""

import itertools

import numpy as np
import pytest

import reprosum as rs
from tests import oracle
from tests.backends import on_hardware
from tests.cases import (
    FUNCTIONS,
    MIXED_FACTORS,
    OTHER_RESULTS,
    REPROBLAS,
    cases,
    draw_alpha,
    draw_element_index,
    draw_factors,
    draw_index,
    draw_scatter,
    from_hex,
    pick,
    some_axes,
    stored_as,
    writable,
)
from tests.helpers import KINDS, LAYOUTS, assert_same_bits, hard, shapes

each_dtype = pytest.mark.parametrize("dtype", oracle.FLOATS + oracle.COMPLEX, ids=str)
each_pair = pytest.mark.parametrize(("source", "result"), OTHER_RESULTS)
each_integer = pytest.mark.parametrize("dtype", ["?", "i1", "u2", "i8", "u8"])


def integers(x, dtype):
    return x > 1 if dtype == "?" else x.view("i8").astype(dtype)


@each_dtype
def test_sums_and_means(backend, dtype):
    for (rng, kind, layout), function in zip(cases(backend), itertools.cycle(FUNCTIONS)):
        x = hard(rng, kind, shapes(rng), dtype)
        if "nan" in function.__name__:
            (x.imag if dtype.kind == "c" else x)[rng.random(x.shape) < 0.3] = np.nan
        for axes in some_axes(rng, x.ndim), None:
            wanted = oracle.reduce(x, axes, **FUNCTIONS[function])
            assert_same_bits(backend(function, layout(x), axes), wanted)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((20_000,), "f4"), ((2, 9000), "f8"), ((3000, 3), "f4"), ((3, 2, 3000), "f8")],
)
def test_long_sums_are_cut_into_pieces(backend, shape, dtype):
    axes = (0, 2) if len(shape) == 3 else int(np.argmax(shape))
    for kind in "normal", "ties", "cancelling", "specials", "near overflow":
        x = hard(backend.rng, kind, shape, dtype)
        assert_same_bits(backend(rs.sum, x, axes), oracle.reduce(x, axes))
    for kind in "bin edges", "specials":
        x = hard(backend.rng, kind, shape, dtype)
        assert_same_bits(backend(rs.sum, x, axes, fold=3), oracle.reduce(x, axes, fold=3))
    for x in hard(backend.rng, "specials", shape, dtype), np.full(shape, 0.1, dtype):
        assert_same_bits(backend(rs.var, x, axes), oracle.moment(x, axes, dtype, 0))


@pytest.mark.parametrize("dtype", ["f4", "c16"])
def test_more_axes_than_a_kernel_takes(backend, dtype):
    x = hard(backend.rng, "specials", (2, 3, 2, 2, 3, 2), dtype)
    sliced = LAYOUTS["sliced"](x)
    for axes in (), (2,), (0, 1, 2, 3, 4), None:
        wanted = oracle.reduce(x, axes, mean=True, skip_nan=True)
        assert_same_bits(backend(rs.nanmean, sliced, axes), wanted)
        assert_same_bits(backend(rs.var, sliced, axes), oracle.moment(x, axes, x.real.dtype, 0))
    index = draw_index(backend.rng, x.shape, 2)
    wanted = oracle.scatter(x, 2, index, x)
    assert_same_bits(backend(rs.scatter_add_, sliced, 2, LAYOUTS["sliced"](index), x), wanted)


@each_pair
def test_a_result_of_another_dtype(backend, source, result):
    for rng, kind, layout in cases(backend):
        base, dim, index, x = draw_scatter(rng, kind, stored_as(source))
        x, cells, reduce = x.view(source), base.shape[dim], pick(rng, ["sum", "mean"])
        function = rs.mean if x.size else rs.sum
        wanted = oracle.reduce(x, dim, result, **FUNCTIONS[function])
        assert_same_bits(backend(function, layout(x), dim, dtype=result), wanted)
        assert_same_bits(backend(rs.cumsum, x, dim, dtype=result), oracle.cumsum(x, dim, result))
        wanted = oracle.scatter(np.zeros(base.shape, result), dim, index, x, mean=reduce == "mean")
        assert_same_bits(backend(rs.scatter, x, index, dim, cells, reduce, dtype=result), wanted)
        order = np.argsort(index)
        padded = np.concatenate([x.take(order, dim)] * 3, dim)
        indptr = len(index) + np.searchsorted(index[order], np.arange(cells + 1))
        assert_same_bits(backend(rs.segment_csr, padded, indptr, dim, reduce, dtype=result), wanted)


@pytest.mark.parametrize("dtype", oracle.FLOATS[:2], ids=str)
def test_every_16_bit_value(backend, dtype):
    x = np.arange(2**16, dtype=np.uint16).view(dtype)
    assert_same_bits(backend(rs.sum, x, (), dtype="f8"), oracle.reduce(x, (), "f8"))
    assert_same_bits(backend(rs.sum, x, ()), oracle.reduce(x, ()))


@each_dtype
def test_index_add(backend, dtype):
    for rng, kind, layout in cases(backend):
        (base, dim, index, src), alpha = draw_scatter(rng, kind, dtype), draw_alpha(rng, dtype)
        index = layout(index.astype(pick(rng, ["i8", "u1"])))
        wanted = oracle.scatter(base, dim, index, src, alpha)
        assert_same_bits(backend(rs.index_add, layout(base), dim, index, src, alpha=alpha), wanted)
        target = writable(layout, base)
        assert_same_bits(
            backend(rs.index_add_, target, dim, index, layout(src), alpha=alpha), wanted
        )


@each_dtype
def test_scatter_add(backend, dtype):
    for rng, kind, layout in cases(backend):
        base, dim, _, src = draw_scatter(rng, kind, dtype)
        index = draw_element_index(rng, src.shape, base.shape[dim], layout)
        wanted = oracle.scatter(base, dim, index, src)
        assert_same_bits(backend(rs.scatter_add, layout(base), dim, index, layout(src)), wanted)
        assert_same_bits(backend(rs.scatter_add_, writable(layout, base), dim, index, src), wanted)


@pytest.mark.parametrize("cells", [50, 70_000])
@pytest.mark.parametrize("width", [1, 3])
def test_hubs_in_a_dense_or_a_sparse_target(backend, cells, width):
    rng, rows = backend.rng, 3000
    index = np.where(rng.random(rows) < 0.7, rng.choice([7, 8], rows), rng.integers(0, cells, rows))
    for kind, options in ("lognormal", {"reduce": "mean"}), ("specials", {}), ("ties", {"fold": 3}):
        src = hard(rng, kind, (rows, width), "f8")
        named, slots = np.unique(index, return_inverse=True)
        wanted, how = (
            np.zeros((cells, width)),
            {"mean": "reduce" in options, "fold": options.get("fold")},
        )
        wanted[named] = oracle.scatter(wanted[named], 0, slots, src, **how)
        assert_same_bits(backend(rs.scatter, src, index, dim_size=cells, **options), wanted)
    assert_same_bits(backend(rs.bincount, index), np.bincount(index))


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("rows", [1023, 1024])
def test_the_largest_terms_in_one_cell_overflow_no_bin(backend, dtype, rows):
    src = np.full(rows, -np.nextafter(2, 0, dtype=dtype))
    assert_same_bits(backend(rs.scatter, src, np.zeros(rows, int))[0], oracle.reduce(src))


@pytest.mark.parametrize("fold", [None, 3])
def test_untouched_cells_keep_their_bits(backend, fold):
    base = np.array([-0.0, -0.0, np.nan, np.nan, np.nan, np.inf], "f4")
    base.view("i4")[2:5] = -1, -12345, 0x7F800001
    wanted = base.copy()
    wanted[1] = 0.0
    assert_same_bits(backend(rs.index_add, base, 0, [1], base[:1], fold=fold), wanted)


@pytest.mark.parametrize("dtype", oracle.FLOATS, ids=str)
def test_fold(backend, dtype):
    for rng, kind, layout in cases(backend):
        (base, dim, index, x), fold = draw_scatter(rng, kind, dtype), pick(rng, [2, 3, 3, 9, 52])
        for axes in dim, None:
            wanted = oracle.reduce(x, axes, fold=fold)
            assert_same_bits(backend(rs.sum, layout(x), axes, fold=fold), wanted)
        alpha = pick(rng, [1, 1, 0.1, 1e300, 0])
        wanted = oracle.scatter(base, dim, index, x, alpha, fold=fold)
        assert_same_bits(backend(rs.index_add, base, dim, index, x, alpha=alpha, fold=fold), wanted)


def test_reproblas_answers(backend):
    for case, fold in zip(REPROBLAS, itertools.cycle("234")):
        x, y = from_hex(case["x"]), from_hex(case["y"])
        total, product = (np.float64(float.fromhex(case[name][fold])) for name in ("sum", "dot"))
        assert_same_bits(backend(rs.sum, x, fold=int(fold)), total)
        assert_same_bits(backend(rs.scatter, x, np.ones(len(x), int), fold=int(fold))[1], total)
        assert_same_bits(backend(rs.dot, x, y, fold=int(fold)), product)


@each_dtype
def test_matmul_and_linear(backend, dtype):
    for rng, kind, layout in cases(backend):
        a, b = draw_factors(rng, kind, dtype, dtype)
        assert_same_bits(backend(rs.matmul, layout(a), b), oracle.matmul(a, b, dtype))
        weight = hard(rng, kind, b.shape[:-3:-1], dtype)
        bias = hard(rng, pick(rng, list(KINDS)), len(weight), dtype)
        wanted = oracle.matmul(a, weight.T, dtype, bias)
        assert_same_bits(backend(rs.linear, a, layout(weight), bias), wanted)


@pytest.mark.parametrize("dtypes", MIXED_FACTORS, ids=str)
def test_matmul_of_mixed_dtypes(backend, dtypes):
    left, right, result = dtypes
    for rng, kind, _ in cases(backend):
        a, b = draw_factors(rng, kind, stored_as(left), stored_as(right))
        a, b = a.view(left), b.view(right)
        wanted = oracle.matmul(a, b, result or np.result_type(a, b))
        assert_same_bits(backend(rs.matmul, a, b, dtype=result), wanted)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_products_that_are_sliced_unprompted(backend, dtype):
    a, b = hard(backend.rng, "normal", (2, 60, 60), dtype)
    tall = hard(backend.rng, "lognormal", (2100, 7), dtype)
    for x, y in (a, b), (a, np.linalg.inv(a)), (np.round(a), np.round(b)), (tall.T, tall):
        assert_same_bits(backend(rs.matmul, x, y), oracle.matmul(x, y, dtype))


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_dot(backend, dtype):
    for rng, kind, layout in cases(backend):
        x, y = hard(rng, kind, (2, pick(rng, [0, 1, 30, 1500, 9000])), dtype)
        wanted = oracle.matmul(x[None], y[:, None], dtype)[0, 0]
        assert_same_bits(backend(rs.dot, layout(x), y), wanted)


@each_dtype
def test_cumsum_var_and_norm(backend, dtype):
    for rng, kind, layout in cases(backend):
        x = hard(rng, kind, shapes(rng, 2200), dtype)
        axis, axes, ddof = int(rng.integers(x.ndim)), some_axes(rng, x.ndim), pick(rng, [0, 1, 1.5])
        assert_same_bits(backend(rs.cumsum, layout(x), axis), oracle.cumsum(x, axis, dtype))
        real = oracle.part_dtype(dtype)
        wanted = oracle.moment(x, axes, real, ddof)
        assert_same_bits(backend(rs.var, layout(x), axes, ddof=ddof), wanted)
        assert_same_bits(backend(rs.norm, x, axis=axes), oracle.moment(x, axes, real))


@each_integer
def test_integers_wrap_as_in_numpy(backend, dtype):
    for rng, _, layout in cases(backend):
        base, dim, index, x = draw_scatter(rng, "normal", "f8")
        base, x, alpha = integers(base, dtype), integers(x, dtype), int(rng.integers(-3, 4))
        assert_same_bits(backend(rs.sum, layout(x), dim), np.sum(x, dim))
        assert_same_bits(backend(rs.sum, x, dtype=dtype), np.sum(x, dtype=dtype))
        assert_same_bits(backend(rs.cumsum, layout(x), dim), np.cumsum(x, dim))
        assert_same_bits(backend(rs.cumsum, x, dtype=dtype), np.cumsum(x, dtype=dtype))
        assert_same_bits(backend(rs.var, x, dim), oracle.moment(x, dim, "f8", 0))
        wanted = base.copy()
        np.add.at(wanted, (*[slice(None)] * dim, index), x * np.array(alpha).astype(dtype))
        assert_same_bits(backend(rs.index_add, base, dim, index, x, alpha=alpha), wanted)
        a, b = (integers(y, dtype) for y in draw_factors(rng, "normal", "f8", "f8"))
        assert_same_bits(backend(rs.matmul, a, layout(b)), a @ b)
    x = integers(hard(backend.rng, "normal", 20_000, "f8"), dtype)
    assert_same_bits(backend(rs.dot, x, x), x @ x)
    y = x.astype("f4")
    converted = x.astype(np.result_type(x, y))
    wanted = oracle.matmul(converted[None], y[:, None], converted.dtype)[0, 0]
    assert_same_bits(backend(rs.dot, x, y), wanted)


def test_bincount(backend):
    for rng, kind, layout in cases(backend):
        x, minlength = rng.integers(0, 30, rng.integers(300)), pick(rng, [0, 3, 100, 70_000])
        assert_same_bits(backend(rs.bincount, x, None, minlength), np.bincount(x, None, minlength))
        weights = hard(rng, kind, len(x), "f4")
        zeros = np.zeros(len(np.bincount(x, None, minlength)))
        wanted = oracle.scatter(zeros, 0, x, weights)
        assert_same_bits(backend(rs.bincount, layout(x), weights, minlength), wanted)
    assert backend(rs.bincount, np.array([True, False, True])).tolist() == [1, 2]


def test_zero_dimensions(backend):
    one = np.array(3, "f4")
    for function in rs.sum, rs.mean, rs.norm:
        assert_same_bits(backend(function, one), one)
    assert_same_bits(backend(rs.cumsum, one), one[None])
    assert_same_bits(backend(rs.scatter_add, one, -1, [0, 0], np.ones(2, "f4")), one + 2)
    assert_same_bits(backend(rs.index_add_, one.copy(), 0, np.array(0), one), one * 2)


@pytest.mark.parametrize(
    ("index", "message"),
    [
        (np.array([0, 9, 5, 1]), r"index\[1\] is 9, but dimension 0 of input has size 5"),
        (np.array([0, 1, 2, -1], "i1"), r"index\[3\] is -1, but an index cannot be negative"),
        (np.array([0, 1, 2**63, 0], "u8"), rf"index\[2\] is {2**63}, but dimension 0"),
        (np.array([2**63 - 1, 1, 2, 0]), rf"index\[0\] is {2**63 - 1}, but dimension 0"),
    ],
)
def test_a_bad_index_changes_nothing(backend, index, message):
    target, index, src = map(backend.to_device, (np.arange(5.0), index, np.ones(4)))
    for function in rs.scatter_add_, rs.index_add_, rs.scatter_add:
        with pytest.raises(IndexError, match=message):
            function(target, 0, index, src)
    assert backend.to_host(rs.cumsum(target)).tolist() == [0, 1, 3, 6, 10]


def test_other_errors(backend):
    x = backend.to_device(np.ones(6))
    with pytest.raises(ValueError, match=r"indptr\[2\] is 1 after 3"):
        backend(rs.segment_csr, x, np.array([0, 3, 1, 0]))
    with pytest.raises(IndexError, match=r"indptr\[1\] is 7, but dimension 0 of src has size 6"):
        backend(rs.segment_csr, x, np.array([0, 7]))
    with pytest.raises(IndexError, match=r"x\[1\] is -2"):
        backend(rs.bincount, np.array([0, -2]))
    with pytest.raises(ValueError, match="input shares memory with source"):
        rs.index_add_(x[:4], 0, [0, 1, 2], x[3:])
    with pytest.raises(TypeError, match="index must hold integers"):
        rs.scatter(x, x)
    assert backend.to_host(rs.index_add_(x[::2], 0, [0, 0, 2], x[1::2])).tolist() == [3, 1, 2]


@pytest.mark.parametrize("backend", on_hardware("cupy-6"), indirect=True)
def test_sizes_that_only_hardware_can_run(backend):
    rng = backend.rng
    for dtype, kind in itertools.product(["f4", "f8"], ["normal", "lognormal", "cancelling"]):
        x, index = hard(rng, kind, (2000, 3000), dtype), draw_index(rng, 6_000_000, 100_000)
        for function in rs.sum, rs.var, rs.cumsum:
            for axis in None, 0, 1:
                assert_same_bits(backend(function, x, axis), function(x, axis))
        assert_same_bits(backend(rs.scatter, x.ravel(), index), rs.scatter(x.ravel(), index))
        assert_same_bits(backend(rs.matmul, x[:500], x.T), rs.matmul(x[:500], x.T))
    src, index = (np.broadcast_to(one, 2**31 + 5) for one in (np.float32(0.1), np.int64(0)))
    wanted = oracle.scalar(oracle.exact_sum([float(src[0])]) * len(src), "f4")
    assert_same_bits(backend(rs.sum, src), wanted)
    assert_same_bits(backend(rs.scatter, src, index)[0], wanted)
