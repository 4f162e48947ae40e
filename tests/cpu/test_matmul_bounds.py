"""Inputs built to fool the bounds of a matrix product. Weakening a bound fails a test here."""

import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import reprosum as rs
from reprosum._core.summation import bins, drift, moments, slices
from reprosum._jobs.dtypes import encoding_of
from reprosum.cpu.common.layout import Axes
from reprosum.cpu.matmul import gemm, ladder, packing
from reprosum.cpu.matmul import levels as tiling
from reprosum.cpu.matmul.product import Lines
from tests import oracle
from tests.core.test_summation import assert_encloses
from tests.helpers import assert_same_bits, hard, kinds, rngs
from tests.routes import foreseeing, patched

N = 24


def inverse(rng, info):
    a = rng.standard_normal((N, N)).astype(info.dtype)
    return a, np.linalg.inv(a)


def orthogonal(rng, info):
    q = np.linalg.qr(rng.standard_normal((3 * N, N)))[0]
    return q.T, q


def broken_ties(rng, info):
    """Each entry is a tie, but for one product far below the rest, or zero."""
    depths = np.linspace(2, -info.minexp - info.nmant - 1, N).astype(int)
    tiny = np.ldexp(rng.choice([-1.0, 0, 1], (2, N)), -info.nmant // 2 - depths)
    ones, zeros = np.ones(N), np.zeros((N, 7))
    a = np.column_stack([1 + info.eps * rng.integers(0, 4, N), ones * info.eps / 2, tiny[0], zeros])
    return a, np.column_stack([ones, ones, tiny[1], zeros]).T


def out_of_range(rng, info):
    """Products that overflow and cancel, beside products that underflow and add up."""
    big = np.ldexp(rng.standard_normal((2, N, 4)), info.maxexp - 8)
    small = np.ldexp(rng.standard_normal((2, N, 9)), (info.minexp - info.nmant) // 2)
    big[0, ::2] = 0
    return np.hstack([big[0], big[0], small[0]]), np.hstack([big[1], -big[1], small[1]]).T


def badly_scaled(rng, info):
    rows, inner, columns = 2.0 ** rng.integers(-info.maxexp // 3, info.maxexp // 3, (3, N))
    a, b = rng.standard_normal((2, N, N))
    return a * rows[:, None] * inner, b * columns / inner[:, None]


def sparse_integers(rng, info):
    return np.trunc(rng.standard_normal((2, N, N)) * 0.7)


def nearly_exact(rng, info):
    """Integers whose partial sums pass 2**53 by a little in some rows, and then cancel."""
    odd = 2 * rng.integers(2**22, 2**23, (2, N, 64)) + 1.0
    odd[0, :, 1:] *= 2.0 ** rng.integers(0, 3, (N, 1))
    return np.hstack([odd[0], -odd[0, :, ::-1]]), np.hstack([odd[1], odd[1, :, ::-1]]).T


def remainders_nearly_exact(rng, info):
    """The same of what one slice leaves, which is all but the top bit."""
    bits = rng.integers(35, 38, (2, N, 1))
    odd = 2.0**bits + (rng.integers(2 ** (bits - 25), 2 ** (bits - 24), (2, N, 64)) | 1)
    return np.hstack([odd[0], -odd[0, :, ::-1]]), np.hstack([odd[1], odd[1, :, ::-1]]).T


def absorbed(rng, info):
    """Small terms of one sign that each vanish beside a large one, which then cancels.

    A float64 sum in any order that starts with the large one is off by nearly all its bound, and
    the last term sweeps the result across a rounding boundary.
    """
    a, b = np.full((N, 200), 2.0**-27), np.full((200, N), 2.0**-26 * 0.99)
    a[:, :8], b[:8] = 1, 1
    a[:, -9:-1], b[-9:-1] = -1, 1
    a[:, -1], b[-1] = (
        rng.uniform(1, 2, N),
        np.ldexp(rng.uniform(1, 2, N), rng.integers(-26, -14, N)),
    )
    return a, b


def only_the_tiny_survive(rng, info):
    """Small integers cancel, and leave an element of either matrix that is too small to slice."""
    a, b = np.tile([1.0, -1, 0, 1], (N, 1)), np.tile([1.0, 1, 1, 0], (N, 1))
    a[::2, 2] = b[::3, 3] = 2.0 ** (info.minexp // 2)
    return a, b.T


TRAPS = [
    only_the_tiny_survive,
    inverse,
    orthogonal,
    broken_ties,
    out_of_range,
    badly_scaled,
    sparse_integers,
    nearly_exact,
    remainders_nearly_exact,
    absorbed,
]


def build(trap, dtype):
    return [x.astype(dtype) for x in trap(np.random.default_rng(0), np.finfo(dtype))]


@pytest.mark.usefixtures("multiplier")
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("trap", TRAPS)
def test_traps(trap, dtype):
    a, b = build(trap, dtype)
    assert_same_bits(rs.matmul(a, b), oracle.matmul(a, b, dtype))


@pytest.mark.usefixtures("multiplier")
@pytest.mark.parametrize("scale", [2.0**-538, 2.0**-600])
def test_a_product_that_underflows_to_minus_zero_is_not_taken_for_an_empty_sum(scale):
    x, weight = np.random.default_rng(0).standard_normal((2, 8, 9)) * scale
    for bias in np.arange(8.0) % 2, np.arange(8) * 5e-324:
        assert_same_bits(rs.linear(x, weight, bias), oracle.matmul(x, weight.T, "f8", bias))


@pytest.mark.parametrize("multiplier", ["small", "blas"], indirect=True)
@pytest.mark.parametrize("level", range(1, tiling.MAX_LEVEL + 1))
def test_every_level(multiplier, level, ran):
    for trap in inverse, badly_scaled, broken_ties:
        a, b = build(trap, "f8")
        with patched(*foreseeing(lambda _: level)):
            assert_same_bits(rs.matmul(a, b), oracle.matmul(a, b, "f8"))
    assert ran["attempt"] >= 3


@pytest.mark.parametrize("multiplier", ["small", "blas", "own"], indirect=True)
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize(
    ("trap", "steps"),
    [
        (sparse_integers, set()),
        (inverse, {"attempt"}),
        (broken_ties, {"retry_lines", "sum_exactly"}),
    ],
)
def test_the_steps_that_each_kind_of_data_needs(multiplier, dtype, trap, steps, ran):
    a, b = build(trap, dtype)
    rs.matmul(a, b)
    assert steps <= ran.names() if steps else not ran.names()


def test_a_sample_is_tried_under_the_bound_that_its_tile_will_have(monkeypatch, ran):
    monkeypatch.setattr(ladder.RIVALS_BLAS, "value", 0)
    a = np.random.default_rng(0).standard_normal((1000, 1000))
    rs.matmul(a[:100], np.linalg.inv(a)[:, :100])
    assert ran["attempt"] == 1


@pytest.mark.parametrize("multiplier", ["small", "blas"], indirect=True)
def test_a_tile_climbs_further_when_its_sample_misled(multiplier, monkeypatch, ran):
    too_low, sample = [1], tiling._level_for_sample
    monkeypatch.setattr(
        tiling, "_level_for_sample", lambda *tile: too_low.pop() if too_low else sample(*tile)
    )
    a, b = build(inverse, "f8")
    assert_same_bits(rs.matmul(a, b), oracle.matmul(a, b, "f8"))
    assert ran["attempt"] == 2


@pytest.mark.parametrize(("dtype", "exact_products"), [("f4", 0), ("f8", 1)])
def test_a_blas_with_nearly_the_worst_error_that_the_bound_allows(
    dtype, exact_products, monkeypatch
):
    rng, length = np.random.default_rng(0), 1000
    lines = rng.choice([-1, 1], (2, 400, length)) * rng.uniform(1, 1.1, (2, 400, length))
    a, b = lines[0].astype(dtype), lines[1].astype(dtype).T
    wanted, calls = np.stack([rs.matmul(row, b) for row in a]), []

    def worst(x, y, out):
        out[...] = x @ y
        if len(calls) >= exact_products:
            out += 0.95 * length * 2.0**-53 * (abs(x) @ abs(y))
        calls.append(out.copy())

    monkeypatch.setattr(np, "matmul", worst)
    monkeypatch.setattr(ladder.RIVALS_BLAS, "value", 0)
    assert_same_bits(rs.matmul(a, b), wanted)
    assert len(calls) == 1 + 2 * exact_products
    if dtype == "f4":
        assert (calls[0].astype(dtype) != wanted).any(), "the error must be enough to matter"


@pytest.mark.parametrize("stretches", [1, 100])
def test_our_own_product_nearly_reaches_its_bound(stretches):
    """Every term of the first stretch, and then every stretch's sum, vanishes beside the first."""
    line = np.zeros(stretches * gemm.DEPTH)
    line[: gemm.DEPTH] = line[:: gemm.DEPTH] = 2.0**-26.5 * 0.999
    line[0], out, scratch = 1, np.empty(1), np.empty((gemm.DEPTH + 1) * gemm.WIDTH)
    right = Lines(line, Axes(1, 0, None), 0, 1, line.nbytes, len(line), line.itemsize)
    paneller = packing.pack_panels[encoding_of(line.dtype)].address
    arguments = (line, len(line)), right, paneller, out, 1, 1, scratch
    packing.multiply_planes[()].run(arguments)
    slack = slices.slack_per_norm(gemm.roundings(len(line)))
    error = oracle.exact_dot(line.tolist(), line.tolist()) - Fraction(out[0])
    assert 0.98 * 2 * slack < error <= 2 * slack


@pytest.mark.parametrize("multiplier", ["own"], indirect=True)
@pytest.mark.parametrize("layout", [np.copy, np.asfortranarray])
def test_terms_that_vanish_in_every_stretch_of_a_long_line(multiplier, layout):
    """As in absorbed(), but the bound needs the later stretches' norms, or their roundings."""
    rng, depth = np.random.default_rng(0), gemm.DEPTH
    a, b = np.zeros((2, 16, 3 * depth + 9), "f4")
    a[:, depth:-2], b[:, depth:-2] = 2.0**-27, 2.0**-26 * 0.99
    a[:, depth], b[:, depth], a[:, -2], b[:, -2] = 1, 1, -1, 1
    a[:, -1], b[:, -1] = rng.uniform(1, 2, 16), np.ldexp(1.3, rng.integers(-26, -14, 16))
    assert_same_bits(rs.matmul(layout(a), layout(b.T)), oracle.matmul(a, b.T, "f4"))


def test_underflow_is_allowed_for_when_it_is_not_looked_for():
    x, y = [2.0**-500] + [2.0**-538] * 5000, [2.0**-515] + [2.0**-538] * 5000
    assert rs.dot(x, y) == oracle.rounded(oracle.exact_dot(x, y), "f8") != x[0] * y[0]


@pytest.mark.parametrize("length", [2, 64, 1000])
def test_the_bound_on_a_float64_product_covers_the_worst_sum(length):
    """A classical product can lose nearly half an ulp of its first term at every step."""
    x = [1.0] + [math.sqrt(2.0**-53) * 0.9999] * (length - 1)
    total = 0.0
    for value in x:
        total += value * value
    norm = slices.norm_bound(total)
    assert Fraction(norm) ** 2 >= oracle.exact_dot(x, x)
    assert_encloses(
        (total, 0.0, slices.slack_per_norm(length) * norm * norm), oracle.exact_dot(x, x)
    )


def test_a_product_is_called_exact_only_below_2_to_the_53_units():
    assert slices.is_exact(2.0**53 - 1, 1.0)
    assert not slices.is_exact(float(2**53 + 1), 1.0)


@given(rngs, st.floats(0.5, 1))
def test_the_square_of_a_slice_is_under_2_to_the_53_units(rng, size):
    line = rng.uniform(size / 2, size, 100)
    anchor = slices.slice_anchor(slices.norm_bound(float(line @ line)))
    units = [int(bins.split(x, anchor)[0] / math.ulp(anchor)) for x in line.tolist()]
    assert 2**50 < sum(unit * unit for unit in units) <= 2**53


@pytest.mark.parametrize("absorb", [drift.absorb, drift.absorb_short, drift.absorb_short_quickly])
@given(rngs, kinds)
def test_drift_covers_a_direct_sum_and_its_square_and_root(absorb, rng, kind):
    is_long = absorb is drift.absorb
    x, y = np.clip(
        np.nan_to_num(hard(rng, kind, (2, 9), "f8" if is_long else "f4")).astype("f8"), -1e70, 1e70
    ).tolist()
    for other in y, x:
        state = 0.0, 0.0, 0.0
        for pair in zip(x, other, strict=True):
            state = absorb(*state, *pair)
        value, exact = (*state[:2], drift.slack_of(state[2])), oracle.exact_dot(x, other)
        assert_encloses(value, exact)
        assert_encloses(moments.minus_square(*value), -exact * exact)
    high, low, slack = moments.square_root(*value)
    if slack < math.inf:
        middle, doubt = Fraction(high) + Fraction(low), 2 * Fraction(slack)
        assert (middle - doubt) ** 2 <= exact <= (middle + doubt) ** 2
