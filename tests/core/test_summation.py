"""The scalar core, run as plain Python: each bound against exact arithmetic."""

import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from reprosum._core import formats
from reprosum._core.summation import bins, estimate, fold, wide
from tests import oracle
from tests.helpers import hard, kinds, rngs

FORMATS = [formats.FLOAT16, formats.BFLOAT16, formats.FLOAT32, formats.FLOAT64]
each_format = pytest.mark.parametrize(
    ("fmt", "dtype"), list(zip(FORMATS, oracle.FLOATS, strict=True))
)
finite = st.floats(allow_nan=False, allow_infinity=False)


def assert_rounds(bits, value, dtype):
    wanted = oracle.as_array(oracle.rounded(value, dtype), (), dtype)
    assert bits % 2 ** (8 * dtype.itemsize) == wanted.view(f"u{dtype.itemsize}")


@each_format
def test_round_float_at_and_beside_every_kind_of_tie(fmt, dtype):
    lowest = formats.min_exponent(fmt)
    for exponent in [*range(lowest - fmt.precision - 2, lowest + 2), 0, -lowest, 1 - lowest]:
        for steps in 0, 1, 2, 3, 2**fmt.precision - 1:
            middle = math.ldexp(1 + min(steps * 2.0**-fmt.precision, 1 - 2**-52), exponent)
            for x in math.nextafter(middle, 0), middle, math.nextafter(middle, math.inf):
                if x != 0:
                    assert_rounds(formats.round_float(x, fmt), x, dtype)
                    assert_rounds(formats.round_float(-x, fmt), -x, dtype)


@each_format
@given(
    st.lists(st.tuples(finite, finite), max_size=6), st.sampled_from([1, 3, 2**31 + 1, 2**53 - 1])
)
@example([(5e-324, 5e-324)], 3)
@example([(-1.7e308, 1.7e308)] * 6, 1)
def test_wide_accumulator_holds_any_products(fmt, dtype, pairs, divisor):
    first, second = [0] * wide.WORDS, [0] * wide.WORDS
    for x, y in pairs:
        wide.add_product(first, x, y)
        wide.add(second, x)
    wide.merge(first, second)
    exact = sum(Fraction(x) * Fraction(y) + Fraction(x) for x, y in pairs)
    assert_rounds(wide.result(first, divisor, fmt), Fraction(exact) / divisor, dtype)


def assert_encloses(value, exact):
    high, low, slack = map(Fraction, value)
    assert abs(exact - high - low) <= 2 * slack


@given(
    rngs, kinds, st.sampled_from([0.1, -3.0, 1e-300, 2.0**-1022]), st.sampled_from([2, 3, 10**15])
)
def test_every_step_keeps_the_sum_within_the_slack(rng, kind, factor, count):
    terms = (np.nan_to_num(hard(rng, kind, 12, "f8")) / 64).tolist()
    halves = [(0.0, 0.0, 0.0)] * 2
    for i, term in enumerate(terms):
        halves[i % 2] = estimate.absorb(*halves[i % 2], term)
    value, exact = estimate.merge(*halves[0], halves[1]), oracle.exact_sum(terms)
    assert_encloses(value, exact)
    assert_encloses(estimate.scale(*value, factor), exact * Fraction(factor))
    assert_encloses(estimate.divide(*value, float(count)), exact / count)


@each_format
def test_a_tie_is_settled_only_when_nothing_is_in_doubt(fmt, dtype):
    half = 2.0**-fmt.precision
    for high, low in (1.0, half), (1 + 2 * half, half), (-1.0, -half):
        bits, proved = estimate.settle(high, low, 0.0, fmt)
        assert proved
        assert_rounds(bits, Fraction(high) + Fraction(low), dtype)
        assert not estimate.settle(high, low, 1e-300, fmt)[1]
        # The sum may be twice the slack away, which here is the tie.
        assert not estimate.settle(high, low / 2, half / 4, fmt)[1]
        assert estimate.settle(high, low / 2, half / 64, fmt)[1]


@each_format
def test_the_sign_of_a_zero_must_be_proved(fmt, dtype):
    assert not estimate.settle(0.0, 0.0, 5e-324, fmt)[1]
    assert estimate.settle(-0.0, 0.0, 0.0, fmt) == (0, True)


@given(rngs, st.integers(0, bins.LAST_FIELD - 1), st.integers(0, 70))
def test_a_block_fits_its_bins_or_their_bound(rng, top, span):
    bottom = max(top - span, 0)
    fields = rng.choice([top, top, top, bottom], bins.BLOCK)
    terms = ((fields << 52) | rng.integers(0, 2**52, bins.BLOCK)).view("f8").tolist()
    high = low = 0.0
    for term in terms:
        on_grid, rest = bins.split(term, bins.block_anchor(top))
        high, low = high + on_grid, low + rest
    error = abs(oracle.exact_sum(terms) - Fraction(high) - Fraction(low))
    assert error <= (0 if bins.fits(top, bottom, 53, 2) else bins.low_bin_error(top))


def test_top_bin_of_every_exponent():
    assert [fold.top_bin(f) for f in range(2048)] == [(2046 - f) // 40 for f in range(2048)]
