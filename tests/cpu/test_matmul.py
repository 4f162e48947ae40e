"""dot, matmul and linear against the oracle, through every way of multiplying."""

import itertools
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import reprosum as rs
from reprosum.cpu.matmul import fused, gemm, ladder
from tests import oracle
from tests.cases import (
    MIXED_FACTORS,
    REPROBLAS,
    draw_factors,
    from_hex,
    stored_as,
)
from tests.helpers import (
    KINDS,
    assert_same_bits,
    hard,
    kinds,
    layouts,
    rngs,
    run_python,
    tensor,
    thread_counts,
)
from tests.routes import patched

forced = pytest.mark.usefixtures("eager_threads", "multiplier")


@forced
@pytest.mark.parametrize("dtype", oracle.FLOATS + oracle.COMPLEX, ids=str)
@given(rngs, kinds, layouts, layouts, thread_counts)
def test_matmul(dtype, rng, kind, layout, other_layout, threads):
    a, b = draw_factors(rng, kind, dtype, dtype)
    wanted, order = oracle.matmul(a, b, dtype), rng.permutation(a.shape[-1])
    rs.set_num_threads(threads)
    assert_same_bits(rs.matmul(layout(a[..., order]), other_layout(b[..., order, :])), wanted)


@forced
@pytest.mark.parametrize("dtypes", MIXED_FACTORS, ids=str)
@settings(max_examples=30)
@given(rngs, kinds)
def test_mixed_dtypes(dtypes, rng, kind):
    left, right, result = dtypes
    a, b = draw_factors(rng, kind, stored_as(left), stored_as(right))
    a, b = a.view(left), b.view(right)
    assert_same_bits(
        rs.matmul(a, b, dtype=result), oracle.matmul(a, b, result or np.result_type(a, b))
    )


@forced
@pytest.mark.parametrize(
    ("dtype", "of_bias"), [("f4", "f4"), ("f8", "f8"), ("f4", "f8"), ("c16", "c8")]
)
@settings(max_examples=30)
@given(rngs, kinds, kinds)
def test_linear(dtype, of_bias, rng, kind, bias_kind):
    x, b = draw_factors(rng, kind, dtype, dtype)
    weight = hard(rng, kind, b.shape[:-3:-1], dtype)
    bias = hard(rng, bias_kind, weight.shape[: rng.integers(2)], of_bias)
    assert_same_bits(
        rs.linear(x, weight, bias), oracle.matmul(x, weight.T, np.result_type(x, bias), bias)
    )


@pytest.mark.usefixtures("eager_threads")
@given(rngs, kinds, st.sampled_from([None, 2, 3, 5]), st.sampled_from(["f4", "f8"]), layouts)
def test_dot(rng, kind, fold, dtype, layout):
    x, y = hard(rng, kind, (2, rng.choice([0, 1, 30, 1500])), dtype)
    if fold:
        with np.errstate(all="ignore"):
            wanted = oracle.reduce(x.astype("f8") * y.astype("f8"), None, dtype, fold=fold)
    else:
        wanted = oracle.matmul(x[None], y[:, None], dtype)[0, 0]
    assert_same_bits(rs.dot(layout(x), y, fold=fold), wanted)


@pytest.mark.parametrize("fold", [2, 3, 4])
def test_reproblas_answers(fold):
    for case in REPROBLAS:
        wanted = np.float64(float.fromhex(case["dot"][str(fold)]))
        assert_same_bits(rs.dot(from_hex(case["x"]), from_hex(case["y"]), fold=fold), wanted)


@pytest.mark.parametrize(
    "shapes", [((3,), (3,)), ((3,), (2, 3, 4)), ((2, 5, 3), (3,)), ((2, 1, 5, 3), (4, 3, 2))]
)
@pytest.mark.parametrize("dtypes", [("f8", "f8"), ("i1", "i1"), ("i4", "f4"), ("u1", "i2")])
def test_shapes_and_integers_follow_the_library(shapes, dtypes):
    rng = np.random.default_rng(0)
    a, b = (
        rng.integers(0, 100, shape).astype(dtype)
        for shape, dtype in zip(shapes, dtypes, strict=True)
    )
    assert type(rs.matmul(a, b)) is type(a @ b)
    assert_same_bits(rs.matmul(a, b), a @ b)
    a, b = tensor(a), tensor(b)
    common = torch.promote_types(a.dtype, b.dtype)
    assert_same_bits(rs.matmul(a, b), a.to(common) @ b.to(common))


def test_an_integer_beside_a_float_is_converted_first():
    assert rs.dot([2**53 + 1, -(2**53)], [1.0, 1.0]) == 0
    assert rs.dot([2**53 + 1, -(2**53)], [1, 1], dtype="f8") == 1


def test_linear_with_a_vector_of_weights():
    x, weight, bias = torch.arange(6.0).view(2, 3), torch.ones(3), torch.tensor([1.0, 2])
    assert rs.linear(x, weight, bias).tolist() == [4, 14]


@pytest.mark.usefixtures("multiplier")
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_specials_affect_only_their_own_entries(dtype):
    a, b = np.ones((6, 9), dtype), np.ones((9, 7), dtype)
    a[0, 0], a[1, 1], b[2, 2], b[0, 3], b[0, 4] = np.inf, np.nan, -np.inf, 0, -1
    wanted = oracle.matmul(a, b, dtype)
    assert np.isfinite(wanted[2:, 3:]).all() and np.isnan(wanted[0, 2:4]).all()
    assert_same_bits(rs.matmul(a, b), wanted)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_a_row_is_the_same_alone_or_in_any_batch(dtype):
    rng = np.random.default_rng(0)
    a, b = hard(rng, "normal", (300, 700), dtype), hard(rng, "normal", (700, 130), dtype)
    whole = rs.matmul(a, b)
    assert_same_bits(whole[:1], oracle.matmul(a[:1], b, dtype))
    assert_same_bits(np.stack([rs.matmul(row, b) for row in a]), whole)
    assert_same_bits(rs.matmul(a.reshape(60, 5, -1), np.stack([b] * 60)).reshape(300, -1), whole)
    assert not np.array_equal(np.stack([row @ b for row in a]), a @ b)


def check_our_own_product(*dtypes):
    """Cross the edges of strips, panels, stretches, blocks and tiles, against the direct kernel."""
    rng = np.random.default_rng(0)
    shapes = (fused.TILE_ROWS + 7, 9, 45), (101, 2 * gemm.DEPTH + 3, 27), (13, 140, 48)
    for (rows, length, columns), dtype in itertools.product(shapes, dtypes):
        a = hard(rng, "normal", (rows, length), dtype)
        b = hard(rng, "ties", (length, columns), dtype)
        wanted = np.stack([rs.matmul(row, b) for row in a])
        for left, right in itertools.product("CF", repeat=2):
            with patched((ladder, "RIVALS_BLAS", 1)):
                assert_same_bits(rs.matmul(a.copy(left), b.copy(right)), wanted)


def test_our_own_product():
    rs.set_num_threads(1)
    check_our_own_product("f4", "f8")


def test_blas_takes_over_when_threads_leave_too_little_scratch_to_slice(monkeypatch):
    a, b = hard(np.random.default_rng(0), "normal", (2, 120, 120), "f8")
    wanted = np.stack([rs.matmul(row, b) for row in a])
    monkeypatch.setattr(ladder.RIVALS_BLAS, "value", 1)
    for threads, needs_blas in (6, False), (7, True):
        rs.set_num_threads(threads)
        with mock.patch.object(np, "matmul", wraps=np.matmul) as blas:
            assert_same_bits(rs.matmul(a, b), wanted)
        assert blas.called == needs_blas


def test_the_wider_strips_of_avx_512(tmp_path):
    """LLVM splits their vectors to suit this CPU."""
    code = """
from unittest import mock
with mock.patch("numba.core.codegen.get_host_cpu_features", lambda: "+avx512f"):
    from reprosum.cpu.matmul import gemm
from tests.cpu.test_matmul import check_our_own_product
check_our_own_product("f4")
print(gemm.WIDTH)
"""
    assert run_python(code, NUMBA_CACHE_DIR=str(tmp_path)) == "16"


def test_another_blas_kernel_gives_the_same_bits():
    code = """
import hashlib, numpy as np, reprosum as rs
rs.cpu.matmul.ladder.RIVALS_BLAS.value = 0
a, b = np.random.default_rng(0).standard_normal((2, 300, 300))
for multiply in np.matmul, rs.matmul:
    both = [multiply(a.astype(d), b.astype(d)).tobytes() for d in ("f4", "f8")]
    print(hashlib.sha256(b"".join(both)).hexdigest())
"""
    here = run_python(code, OPENBLAS_CORETYPE="").split()
    there = run_python(code, OPENBLAS_CORETYPE="Nehalem", OPENBLAS_NUM_THREADS="1").split()
    assert here[1] == there[1]
    if here[0] == there[0]:
        pytest.skip("this BLAS gave the same bits under both settings, so there is no control")


@pytest.mark.parametrize("dtype", [*oracle.FLOATS, np.dtype("c8")], ids=str)
def test_the_gradient_of_a_broadcast_operand_is_one_sum(dtype):
    rng = np.random.default_rng(0)
    x, weight, bias, upstream = (
        hard(rng, "normal", s, dtype) for s in ((7, 9, 5), (4, 5), 4, (7, 9, 4))
    )
    leaves = [tensor(v).requires_grad_() for v in (x, weight, bias)]
    rs.linear(*leaves).backward(tensor(upstream))
    conjugate = np.conj if dtype.kind == "c" else np.asarray
    assert_same_bits(leaves[0].grad, oracle.matmul(upstream, conjugate(weight), dtype))
    wanted = oracle.matmul(upstream.reshape(63, 4).T, conjugate(x).reshape(63, 5), dtype)
    assert_same_bits(leaves[1].grad, wanted)
    assert_same_bits(leaves[2].grad, oracle.reduce(upstream, (0, 1)))
    assert rs.sum(rs.matmul(upstream.mT, conjugate(x)), 0).tobytes() != wanted.tobytes()


@pytest.mark.parametrize("multiplier", ["small", "own"], indirect=True)
@pytest.mark.parametrize("kind", KINDS)
def test_lines_that_are_mostly_zeros(kind, multiplier):
    rng = np.random.default_rng(0)
    for rows, length, columns in (7, 5, 9), (9, 64, 16), (5, 601, 19):
        a, b = hard(rng, kind, (rows, length), "f4"), hard(rng, kind, (length, columns), "f4")
        a[:-1][rng.random((rows - 1, length)) < 0.96] = 0  # the last line is not in the sample
        assert_same_bits(rs.matmul(a, b), oracle.matmul(a, b, a.dtype))
        b[:], b[0, 0], a[0] = 1, np.inf, 0
        assert_same_bits(rs.matmul(np.asfortranarray(a), b), oracle.matmul(a, b, a.dtype))
