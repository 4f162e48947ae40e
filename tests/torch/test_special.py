"""The gamma family, the rarer functions and the windows, against mpmath and beside torch."""

import math

import mpmath
import numpy as np
import pytest
import torch
from torch import special

import reprosum as rs
import reprosum.torch as rt
from tests.core.test_elementwise import SPECIALS

RANDOM = np.random.default_rng(0)
ANY = np.concatenate(
    [RANDOM.standard_normal(60) * scale for scale in (1e-20, 1e-4, 1, 9, 1e5, 1e12)]
)
POSITIVE = np.concatenate([abs(ANY), RANDOM.uniform(0, 14, 200), 1 + ANY[60:120], 2 + ANY[60:120]])
# Away from the zeros of lgamma and digamma, where they are ill conditioned.
NEGATIVE = -RANDOM.integers(5, 90, 100) - RANDOM.uniform(0.1, 0.5, 100)
# name: torch's function, the true one, the operands, and the most error in ulps.
FUNCTIONS = {
    "hypot": (torch.hypot, mpmath.hypot, [ANY, RANDOM.permutation(ANY)], 0.6),
    "sinc": (torch.sinc, mpmath.sincpi, [ANY], 0.7),
    "asinh": (torch.asinh, mpmath.asinh, [ANY], 0.7),
    "acosh": (torch.acosh, mpmath.acosh, [1 + POSITIVE], 0.7),
    "lgamma": (
        torch.lgamma,
        lambda x: mpmath.loggamma(x).real,
        [np.append(POSITIVE, NEGATIVE)],
        0.8,
    ),
    "digamma": (torch.digamma, mpmath.digamma, [np.append(POSITIVE, NEGATIVE)], 2),
    "trigamma": (lambda x: x.polygamma(1), lambda x: mpmath.psi(1, x), [POSITIVE[60::4]], 0.7),
    "below zero": (lambda x: x.polygamma(3), lambda x: mpmath.psi(3, x), [NEGATIVE[:20]], 2),
    "zeta": (
        special.zeta,
        mpmath.zeta,
        [1 + RANDOM.uniform(0, 9, 40), RANDOM.uniform(0, 30, 40)],
        0.7,
    ),
    "entr": (special.entr, lambda x: -x * mpmath.log(x), [POSITIVE], 1.5),
    "xlog1py": (special.xlog1py, lambda x, y: x * mpmath.log1p(y), [ANY, abs(ANY)], 1.5),
    "ldexp": (torch.ldexp, lambda x, y: x * 2**y, [ANY, RANDOM.uniform(-40, 40, len(ANY))], 1.5),
}


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_error_in_ulps(name, dtype):
    function, reference, operands, most = FUNCTIONS[name]
    operands, errors = [x.astype(dtype) for x in operands], []
    with rt.reproducible():
        found = function(*map(torch.from_numpy, operands)).tolist()
    with mpmath.workprec(200):
        for got, *given in zip(found, *(x.tolist() for x in operands), strict=True):
            true = reference(*map(mpmath.mpf, given))
            errors.append(abs(got - true) / float(np.spacing(abs(dtype(float(true))))))
    assert 0.3 < max(errors) < (most if dtype is np.float64 else 0.501)


@pytest.mark.parametrize(
    "name",
    "hypot sinc asinh acosh lgamma digamma angle entr xlog1py logaddexp2".split(),  # noqa: SIM905
)
def test_special_values_are_torchs(name):
    x = torch.tensor([*SPECIALS, 1e-310, 1.7e308], dtype=torch.float64)
    x = x[~x.isfinite() | (x.abs() < 1e308)] if name == "sinc" else x  # torch's pi * x overflows
    function = getattr(torch, name, None) or getattr(special, name)
    operands = (x[:, None], x) if name in ("hypot", "xlog1py", "logaddexp2") else (x,)
    with rt.reproducible():
        got = function(*operands)
    torch.testing.assert_close(got, function(*operands), rtol=1e-14, atol=1e-16, equal_nan=True)


def test_ldexp_rounds_once_over_the_whole_range():
    x = torch.tensor([5e-324, 1.5e-323, 1.0000000000000002, -1.7e308, 0.0], dtype=torch.float64)
    exponents = torch.tensor([-5000, -2097, -1075, -1074, -1030, -2, -1, 0, 1023, 2097, 5000])
    with rt.reproducible(), np.errstate(over="ignore"):
        assert (
            x[:, None].ldexp(exponents).numpy() == np.ldexp(x.numpy()[:, None], exponents.numpy())
        ).all()


def test_a_narrow_modulus_is_the_exact_norm():
    torch.manual_seed(0)
    parts = torch.randn(50_000, 2) * torch.logspace(-40, 37, 50_000)[:, None]
    # The root of 16,777,215 squared and 8,192 squared is the midpoint 16,777,217.
    parts[:3] = torch.tensor([[2.0**24 - 1, 8192], [2**24 - 1, 8192.001], [math.inf, 1]])
    with rt.reproducible():
        assert torch.equal(torch.view_as_complex(parts).abs(), rs.norm(parts, dim=1))


@pytest.mark.parametrize("name", ["exp", "log", "sqrt", "reciprocal"])
def test_complex_functions(name):
    torch.manual_seed(0)
    z = torch.randn(200, dtype=torch.complex128) * torch.logspace(-3, 2, 200)
    z[:50] /= z[:50].abs()
    reference = getattr(mpmath, name, lambda x: 1 / x)
    with rt.reproducible():
        found = getattr(z, name)()
    with mpmath.workprec(150):
        true = [reference(mpmath.mpc(x)) for x in z.tolist()]
        assert max(abs(x / y - 1) for x, y in zip(found.tolist(), true, strict=True)) < 2**-51


@pytest.mark.parametrize("name", ["hann", "hamming", "blackman", "bartlett", "kaiser"])
def test_windows_are_symmetric_and_agree_with_torch(name):
    window = getattr(torch, f"{name}_window")
    for length in 0, 1, 2, 7, 400:
        for is_periodic in False, True:
            with rt.reproducible():
                ours = window(length, is_periodic, dtype=torch.float64)
            theirs = window(length, is_periodic, dtype=torch.float64)
            torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-14)
            assert torch.equal(ours[is_periodic:], ours[is_periodic:].flip(0))


def test_rounding_to_decimals_has_the_cpus_bits():
    x = torch.randn(999, generator=torch.Generator().manual_seed(0)) * 300
    for given in x, x.double(), x.bfloat16():
        for decimals in -2, 1, 4:
            with rt.reproducible():
                ours = given.round(decimals=decimals)
            assert torch.equal(ours, given.round(decimals=decimals))


def test_a_histograms_weights_add_exactly():
    x, weights = torch.tensor([0.1, 0.2, 0.3, 0.9]), torch.tensor([1e8, 1, -1e8, 2])
    assert x.histogram(2, weight=weights).hist.tolist() == [0, 2]
    with rt.reproducible():
        assert x.histogram(2, weight=weights).hist.tolist() == [1, 2]


def test_the_places_of_a_mode_and_a_median():
    x = torch.tensor([3, 2, math.nan, 3, 2, 1, math.nan, math.nan]).repeat(20)
    with rt.reproducible():
        assert [y.item() for y in (*x.mode(), *x.nanmedian(0))] == [2, 156, 2, 116]
