"""The scalar core's steps, each on input for which nothing but one part of its bound suffices."""

import math
from fractions import Fraction

import pytest

from reprosum._core.formats import FLOAT32, FLOAT64
from reprosum._core.summation import bins, drift, estimate, limbs, moments, slices
from tests.core.test_summation import assert_encloses
from tests.helpers import ROOT
from tools.weaken import WEAKENINGS

THIRD, TINY = 1 / 3, 5e-324


def ends(value):
    high, low, slack = map(Fraction, value)
    return [high + low + side * 2 * slack for side in (-1, 1)]


def test_an_addition_keeps_what_the_low_part_drops():
    state = 2.0**100, 2.0**40, 0.0
    exact = ends(state)[0] + Fraction(1, 2**20)
    assert_encloses(estimate.absorb(*state, 2.0**-20), exact)
    assert_encloses(estimate.merge(*state, (0.0, 2.0**-20, 0.0)), exact)
    for other in ends((1.0, 0.0, 0.25)):
        assert_encloses(estimate.merge(1.0, 0.0, 0.0, (1.0, 0.0, 0.25)), 1 + other)


@pytest.mark.parametrize(
    ("state", "factor"),
    [
        ((1.0, 0.0, 0.25), 3.0),
        ((0.0, THIRD, 0.0), THIRD),
        ((THIRD, 2.0**10, 0.0), THIRD),
        ((2.0**-600, 0.0, 0.0), 2.0**-600),
        ((0.0, 2.0**-600, 0.0), 2.0**-600),
        ((1.0, 0.0, 2.0**-600), 2.0**-600),
    ],
)
def test_a_scaling(state, factor):
    for exact in ends(state):
        assert_encloses(estimate.scale(*state, factor), exact * Fraction(factor))


@pytest.mark.parametrize(
    "state", [(1.0, 0.0, 0.0), (1.0, 3 * 2.0**10, 0.0), (3.0, 0.0, 0.75), (3.0, 0.0, TINY)]
)
def test_a_division(state):
    for exact in ends(state):
        assert_encloses(estimate.divide(*state, 3.0), exact / 3)


@pytest.mark.parametrize(("fmt", "half"), [(FLOAT32, 2.0**-24), (FLOAT64, 2.0**-53)])
def test_nothing_is_settled_that_could_reach_a_tie(fmt, half):
    high, low = estimate.two_sum(1.0, half / 2)
    assert estimate.settle(high, low, half / 8, fmt)[1]
    assert not estimate.settle(high, low, 1.001 * half / 4, fmt)[1]
    # So small a slack is lost when it is added to the rest.
    assert not estimate.settle(*estimate.two_sum(1.0, half), 2.0**-200, fmt)[1]


def test_the_drift_of_a_sum_that_loses_half_a_place_at_each_step():
    state, exact = (1.0, 0.0, 0.0), Fraction(1)
    for _ in range(1000):
        state = drift.absorb_short_quickly(*state, 2.0**-26, 2.0**-27)
        exact += Fraction(1, 2**53)
    assert_encloses((*state[:2], drift.slack_of(state[2])), exact)


def test_the_drift_of_a_product_that_underflows():
    *value, doubt = drift.absorb(0.0, 0.0, 0.0, 2.0**-600, 2.0**-600)
    assert_encloses((*value, drift.slack_of(doubt)), Fraction(1, 2**1200))
    *value, doubt = drift.absorb_quickly(0.0, 0.0, TINY, 2.0**-600, 2.0**-600)
    assert_encloses((*value, drift.slack_of(doubt)), Fraction(1, 2**1200))
    assert_encloses(drift.exactly(2.0**-600, 2.0**-600), Fraction(1, 2**1200))


@pytest.mark.parametrize("state", [(1.0, 0.0, 2.0**-10), (0.0, 0.0, 1.0), (0.0, 0.0, 2.0**-600)])
def test_a_square(state):
    for exact in ends(state):
        assert_encloses(moments.minus_square(*state), -exact * exact)


@pytest.mark.parametrize("state", [(2.0, 0.0, 0.0), (4.0, 0.0, 2.0**-60), (4.0, 0.0, 1.99)])
def test_a_root(state):
    *value, slack = moments.square_root(*state)
    if slack < math.inf:
        least, most = ends((*value, slack))
        assert all(least**2 <= exact <= most**2 for exact in ends(state))
    assert (slack < math.inf) == (state[2] < 1)


def test_the_least_variance_of_unequal_terms_is_not_taken_for_zero():
    terms = [Fraction(1), 1 - Fraction(1, 2**24)]
    squares = sum(x * x for x in terms)
    variance = float(squares / 2 - (sum(terms) / 2) ** 2)
    moment = moments.Moment(1, 0, 2, 2, 0)
    assert not moments.must_be_zero(moment, (variance, 0.0, 0.0), float(squares), 2.0**-24)
    assert not moments.must_be_zero(moment, (0.0, 0.0, variance / 2), float(squares), 2.0**-24)
    assert moments.must_be_zero(moment, (variance / 4, 0.0, 0.0), float(squares), 2.0**-24)


def test_remainders_that_round_the_same_way_at_every_addition():
    unit, total, exact = 2.0 ** (1 - bins.BIN_BITS), 0.0, Fraction(0)
    for _ in range(1 << bins.BLOCK_BITS):
        term = unit * 0.4990234375 + math.ulp(total + unit / 2) * 0.49
        total, exact = total + term, exact + Fraction(term)
    assert bins.low_bin_error(1023) / 16 < abs(exact - Fraction(total)) <= bins.low_bin_error(1023)


def test_a_bin_beyond_the_range_of_float64_is_never_settled():
    assert limbs.absorb(0.0, 0.0, 0.0, 1, -1200)[2] == math.inf


def test_a_norm_whose_squares_were_lost():
    total = 1.0
    for _ in range(1000):
        total += 2.0**-53
    # A line may be 2**24 long, and lose as much all the way.
    assert total == 1 and Fraction(slices.norm_bound(total)) ** 2 >= 1 + Fraction(2**24, 2**53)


def test_what_a_line_dropped_and_what_unscaling_loses():
    clean, lossy = (1.0, 1.0, 0.0), (1.0, 1.0, slices.dropped_norm(1, 0))
    for lines in (clean, lossy), (lossy, clean):
        assert_encloses(slices.finish_sliced((1.0, 0.0, 0.0), *lines), 1 + Fraction(1, 2**401))
    for state in (2.0**-600, 0.0, 0.0), (0.0, 2.0**-600, 0.0), (0.0, 0.0, 2.0**-600):
        assert_encloses(slices.unscale(*state, 2.0**-600), ends(state)[1] / 2**600)


def test_each_weakening_finds_its_bound_in_the_source():
    for name, rows in WEAKENINGS.items():
        source = (ROOT / "reprosum" / name).read_text()
        assert [row[0] for row in rows if source.count(row[0]) != 1] == [], name
