"""Data with zeros, infinities or a wide range in a pattern is settled exactly, and early."""

import numpy as np
import pytest

import reprosum as rs
from reprosum.cpu.matmul import levels, strategy
from reprosum.cpu.matmul.ladder import Step
from tests import oracle
from tests.cases import STRUCTURES
from tests.helpers import assert_same_bits, hard


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("structure", [name for name in STRUCTURES if name != "peaked"])
def test_zeros_and_infinities_need_no_arithmetic(structure, dtype):
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((2, 70, 70)).astype(dtype)
    for x in a, b:
        STRUCTURES[structure](rng, x)
    bias = hard(rng, "specials", (70,), dtype)
    assert_same_bits(rs.matmul(a, b), oracle.matmul(a, b, dtype))
    assert_same_bits(rs.linear(a, b, bias), oracle.matmul(a, b.T, dtype, bias))
    assert open_after_one_attempt(a, b) + open_after_one_attempt(a, b.T, bias) < 300


def open_after_one_attempt(a, b, bias=None):
    given = levels.Operands.of(a, b, bias, np.empty((len(a), b.shape[1]), a.dtype)).laid_out()
    return given.run(Step(given.first_level(), may_retry=False))


SHORT_MANTISSAS = {
    "float32": lambda x: x.astype("f4"),
    "uniform float32": lambda x: np.round(x % 1 * 2**24) / 2**24,
    "bfloat16": lambda x: x.astype(oracle.BFLOAT16),
    "small integers": lambda x: np.round(4 * x),
    "two decimals": lambda x: np.round(x, 2),
}


@pytest.mark.parametrize("shorten", SHORT_MANTISSAS)
def test_short_mantissas_and_their_ties_stay_off_rung_3(shorten, ran):
    a, b = SHORT_MANTISSAS[shorten](np.random.default_rng(0).standard_normal((2, 64, 64))).astype(
        "f8"
    )
    wanted = oracle.matmul(a, b, "f8")
    assert open_after_one_attempt(a, b) < 10
    assert_same_bits(rs.matmul(a, b), wanted)
    assert_same_bits(np.stack([rs.matmul(row, b) for row in a]), wanted)
    assert_same_bits(np.stack([rs.matmul(a, column) for column in b.T], 1), wanted)
    assert not ran["sum_exactly"]


@pytest.mark.parametrize("order", "CF")
def test_large_elements_that_do_not_meet_get_the_closer_bound(order, ran, monkeypatch):
    points = np.linspace(0, 24, 90)
    kernel = np.exp(-((points[:, None] - points) ** 2) / 3.5).astype("f4", order)
    chosen, cheapest = [], levels._cheapest
    monkeypatch.setattr(levels, "_cheapest", lambda *x: chosen.append(cheapest(*x)) or chosen[-1])
    assert_same_bits(rs.matmul(kernel, kernel), oracle.matmul(kernel, kernel, "f4"))
    assert set(chosen) == {levels.MAGNITUDES} and not ran["sum_exactly"]


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_a_product_that_cancels_skips_its_first_level(dtype, ran, monkeypatch):
    q = np.linalg.qr(np.random.default_rng(0).standard_normal((60, 60)))[0].astype(dtype)
    wanted = oracle.matmul(q.T, q, dtype)
    for least in 2**62, 0:
        ran.clear()
        monkeypatch.setattr(levels, "LOOK_AHEAD_FROM", least)
        assert_same_bits(rs.matmul(q.T, q), wanted)
        assert bool(ran["_level_for_sample"]) == bool(least)


@pytest.mark.parametrize("dtype", [*oracle.FLOATS, ">f4", "i2", "i8", "?"], ids=str)
@pytest.mark.parametrize("kind", ["normal", "zeros", "specials"])
def test_the_look_ahead_reads_any_dtype(dtype, kind, monkeypatch):
    monkeypatch.setattr(levels, "LOOK_AHEAD_FROM", 0)
    with np.errstate(all="ignore"):
        x = hard(np.random.default_rng(0), kind, (2, 50, 6), "f4").astype(dtype)
    assert_same_bits(rs.matmul(x, x.mT, dtype="f4"), oracle.matmul(x, x.mT, "f4"))


@pytest.mark.parametrize("dtype", oracle.FLOATS, ids=str)
@pytest.mark.parametrize("axis", [0, 1])
def test_constant_and_infinite_rows_of_a_variance(dtype, axis, ran):
    rows = np.repeat(np.random.default_rng(0).standard_normal((12, 1)), 700, 1).astype(dtype)
    rows[9:, 5] = -np.inf, np.inf, np.nan

    def check():
        x = rows if axis else rows.T.copy()
        assert_same_bits(rs.var(x, axis), oracle.moment(x, axis, dtype, 0))

    check()
    assert not ran["resolve_moments"]
    rows.view(f"i{rows.itemsize}")[:9, 77] += 1  # the least by which a row can vary
    check()


@pytest.mark.parametrize("kind", ["normal", "specials"])
def test_a_sparse_right_factor_is_turned_to_the_left(kind, monkeypatch):
    rng, turned = np.random.default_rng(0), []
    a, bias = hard(rng, kind, (5, 1100), "f4"), hard(rng, kind, (40,), "f4")
    b = hard(rng, "normal", (1100, 40), "f4") * (rng.random((1100, 40)) < 0.01)
    multiply = strategy.multiply
    monkeypatch.setattr(strategy, "SPARSE_FROM", 0)
    monkeypatch.setattr(strategy, "multiply", lambda *x: turned.append(x[3]) or multiply(*x))
    assert_same_bits(rs.linear(a, b.T, bias), oracle.matmul(a, b, "f4", bias))
    assert turned == [(40, 5)]
