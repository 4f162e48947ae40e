"""Input as people bring it gives the bits of a clean copy."""

import numpy as np
import pandas as pd
import pytest
import torch

import reprosum as rs
from tests import oracle
from tests.helpers import assert_same_bits, fenced, hard, tensor

RNG = np.random.default_rng(0)
SRC, INDEX = hard(RNG, "lognormal", (300, 9), "f8"), RNG.integers(0, 7, 300)
SCATTERED = oracle.scatter(np.zeros((7, 9)), 0, INDEX, SRC)


def swapped(x):
    return x.astype(x.dtype.newbyteorder())


@pytest.mark.parametrize("dtype", ["f2", "f8", "c8"])
def test_other_byte_order(dtype):
    src = hard(RNG, "whole range", (300, 9), dtype)
    base = src[:7].copy()
    for axis in None, 0:
        assert_same_bits(rs.sum(swapped(src), axis), oracle.reduce(src, axis))
    wanted = oracle.scatter(base, 0, INDEX, src)
    assert_same_bits(rs.index_add(swapped(base), 0, swapped(INDEX), src), wanted)
    target = swapped(base)
    rs.index_add_(target, 0, INDEX, swapped(src))
    assert_same_bits(target.astype(dtype), wanted)


@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "u2", "i4", "u4", "u8"])
def test_any_index_dtype(dtype, strategy):
    index = INDEX.astype(dtype)
    assert_same_bits(rs.scatter(SRC, index), SCATTERED)
    assert_same_bits(rs.scatter(tensor(SRC), tensor(index)), SCATTERED)
    full = np.repeat(index[:, None], 9, 1)
    assert_same_bits(rs.scatter_add(np.zeros((300, 9)), 0, full, SRC)[:7], SCATTERED)
    assert rs.bincount(index, minlength=10**5)[:7].tolist() == np.bincount(INDEX).tolist()
    assert rs.segment_csr([1.0, 2, 4], np.array([0, 1, 3], dtype)).tolist() == [1, 6]


def test_lists_series_and_subclasses():
    assert_same_bits(rs.scatter(SRC.tolist(), INDEX.tolist()), SCATTERED)
    assert_same_bits(rs.scatter(pd.Series(SRC[:, 0]), pd.Series(INDEX)), SCATTERED[:, 0])
    assert_same_bits(rs.sum(pd.DataFrame(SRC), 0), oracle.reduce(SRC, 0))
    assert np.isnan(rs.sum(pd.Series([1, np.nan])))
    assert_same_bits(rs.scatter(SRC, tensor(INDEX)), SCATTERED)


def test_memory_map(tmp_path):
    SRC.tofile(tmp_path / "src")
    mapped = np.memmap(tmp_path / "src", "f8", "r", shape=SRC.shape)
    assert_same_bits(rs.sum(mapped), oracle.reduce(SRC))
    target = np.memmap(tmp_path / "out", "f8", "w+", shape=(7, 9))
    assert rs.index_add_(target, 0, INDEX, mapped) is target
    assert_same_bits(target, SCATTERED)


def test_zero_strides():
    x = np.broadcast_to(SRC[:, None, :1], (300, 5, 9))
    for axis in None, 0, 1, (0, 2):
        assert_same_bits(rs.sum(x, axis), oracle.reduce(x, axis))
    assert_same_bits(rs.scatter(x[:, 0], INDEX), np.repeat(SCATTERED[:, :1], 9, 1))


def test_a_field_of_a_packed_record():
    records = np.zeros(300, [("flag", "u1"), ("x", "f8")])
    records["x"] = SRC[:, 0]
    assert_same_bits(rs.sum(records["x"]), oracle.reduce(SRC[:, 0]))
    assert_same_bits(rs.scatter(records["x"], INDEX), SCATTERED[:, 0])


@pytest.mark.parametrize("empty", [[], np.empty(0, "f4"), np.empty(0, "U1"), torch.empty(0)])
def test_an_empty_index_of_any_dtype(empty):
    assert rs.index_add(torch.ones(2), 0, empty, torch.empty(0)).tolist() == [1, 1]
    assert rs.scatter_add(np.ones((1, 2)), 1, empty, np.ones((5, 5))).tolist() == [[1, 1]]


def test_an_awkward_numpy_index_beside_a_tensor():
    index = swapped(INDEX[::-1])[::-1]
    index.flags.writeable = False
    assert_same_bits(rs.scatter(tensor(SRC), index), SCATTERED)


def test_lazy_conjugate_and_negative_bits():
    z = hard(RNG, "normal", 300, "c16")
    conjugate, negative = tensor(z).conj(), tensor(z).conj().imag
    assert conjugate.is_conj() and negative.is_neg()
    assert_same_bits(rs.sum(conjugate), oracle.reduce(z.conj()))
    assert_same_bits(rs.scatter(negative, INDEX), oracle.scatter(np.zeros(7), 0, INDEX, -z.imag))
    assert_same_bits(rs.scatter(torch._neg_view(tensor(SRC)), INDEX), -SCATTERED)
    target = tensor(z[:7]).conj()
    rs.index_add_(target, 0, INDEX, conjugate)
    assert_same_bits(target, oracle.scatter(z[:7].conj(), 0, INDEX, z.conj()))


@pytest.mark.usefixtures("eager_threads", "strategy")
@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_nothing_is_read_outside_an_array(at_end, dtype):
    for shape in (1, 1), (7, 1), (41, 1), (1031, 1), (37, 3), (5, 13), (70, 9):
        for kind, fold in ("normal", None), ("ties", None), ("normal", 3):
            x, index = hard(RNG, kind, shape, dtype), RNG.integers(0, 3, shape[0])
            base = hard(RNG, kind, (3, shape[1]), dtype)
            for axis in None, 0, 1:
                assert_same_bits(
                    rs.sum(fenced(x, at_end), axis, fold=fold), rs.sum(x, axis, fold=fold)
                )
            got = rs.index_add(
                fenced(base, at_end), 0, fenced(index, at_end), fenced(x, at_end), fold=fold
            )
            assert_same_bits(got, rs.index_add(base, 0, index, x, fold=fold))


BIG = 2**53 + 1


def test_pandas_integers_with_gaps_count_at_their_exact_value():
    x = pd.Series([BIG, None, -(2**53)], dtype="Int64")
    assert_same_bits(rs.nansum(x), np.float64(1))
    assert rs.nanmean(x) == 0.5 and rs.nansum(x, where=[True, True, False]) == 2**53
    assert rs.nanvar(pd.Series([BIG, None, BIG + 2], dtype="UInt64")) == 1
    assert np.isnan(rs.sum(x)) and np.isnan(rs.mean(x))


@pytest.mark.parametrize(
    "x",
    [[BIG, 0.5], [[0.5], [BIG]], [2**63 + 1, -1], pd.DataFrame({"a": [BIG], "b": [0.5]})],
    ids=["list", "nested", "no integer dtype", "table"],
)
def test_an_integer_that_its_container_would_round_is_refused(x):
    with pytest.raises(ValueError, match="a float64 cannot hold"):
        rs.sum(x)
    assert rs.sum([2**60, 0.5, -(2**60)]) == 0.5


@pytest.mark.parametrize("dtype", ["int64", "Int64", "category"])
def test_add_at_takes_pandas_columns(dtype):
    table = pd.DataFrame({"g": [1, -1, 1], "v": [1e16, 1, -1e16]}).astype({"g": dtype})
    a, b = np.zeros(2), torch.zeros(2, 2, dtype=torch.float64)
    rs.add_at(a, table.g, table.v)
    rs.add_at(b, (table.g, table.g), table.v)
    assert a.tolist() == b[1].tolist() == [0, 1]


@pytest.mark.parametrize("array", [np.array, torch.tensor])
def test_integer_terms_beside_a_float_are_not_rounded(array):
    terms, a = array([BIG, -(2**53), 2**24 + 1, -(2**24)]), array([0.5])
    rs.add_at(a, [0] * 4, terms)
    assert a.tolist() == [2.5] and rs.sum(terms, initial=0.5, dtype=a.dtype) == 2.5


def test_an_initial_value_that_would_wrap_is_refused():
    for x, initial, dtype in [([1], 300, "i1"), (np.ones(1, "u1"), -1, None), ([1], 2**63, None)]:
        with pytest.raises(OverflowError, match=f"initial is {initial}"):
            rs.sum(x, initial=initial, dtype=dtype)
    assert rs.sum(np.array([2**63 - 1], "u8"), initial=-1, dtype="i8") == 2**63 - 2


@pytest.mark.parametrize(
    "call",
    [
        lambda x: rs.sum([x, x]),
        lambda x: rs.sum([[1.0, np.ma.masked]]),
        lambda x: rs.sum(np.ones((2, 2), int), 0, out=x),
        lambda x: rs.histogram([0.5], x),
        lambda x: rs.histogram([0.5], 2, x),
        lambda x: rs.add_at(np.zeros(2), x, 1),
        lambda x: rs.add_at(np.zeros(2), x > 0, 1),
        lambda x: rs.add_at(np.zeros((2, 2)), (x, 0), 1),
        lambda x: rs.index_add(np.zeros(1), 0, [0], np.ones(1), alpha=x[1]),
    ],
)
def test_no_mask_is_dropped(call):
    with pytest.raises(TypeError, match="masked array"):
        call(np.ma.array([0, 1], mask=[False, True]))
