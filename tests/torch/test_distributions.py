"""Gamma, beta, Poisson and binomial draws: their distributions, their keys and their slopes."""

import math

import mpmath
import pytest
import torch
from torch import distributions, special
from torch.nn import functional

import reprosum.torch as rt

COUNT = 100_000
# Kolmogorov's bound, which a right distribution passes 9,999 times in 10,000.
BOUND = 2.23 / COUNT**0.5


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def many(value):
    return torch.full((COUNT,), value, dtype=torch.float64)


def distance(sample, cdf):
    values, counts = sample.double().unique(return_counts=True)
    return (counts.cumsum(0) / COUNT - cdf(values)).abs().max()


def by_masses(distribution):
    def cdf(values):
        support = torch.arange(values[0], values[-1] + 1, dtype=torch.float64)
        return distribution.log_prob(support).exp().cumsum(0)[(values - values[0]).long()]

    return cdf


@pytest.mark.parametrize("shape", [0.02, 0.5, 1.0, 3.7, 1e4])
def test_gamma(shape):
    with rt.reproducible():
        sample = torch._standard_gamma(many(shape))
    assert distance(sample, lambda x: special.gammainc(torch.tensor(shape).double(), x)) < BOUND
    assert (
        distance(sample, lambda x: special.gammainc(torch.tensor(shape * 1.1).double(), x)) > BOUND
    )


@pytest.mark.parametrize(
    ("make", "parameters"),
    [
        *((distributions.Poisson, [rate]) for rate in (0.0, 0.3, 15.9, 16.0, 41.5, 3e6)),
        *(
            (distributions.Binomial, each)
            for each in ([1, 0.3], [9, 0.5], [500, 0.01], [40, 0.97], [1e7, 0.4])
        ),
    ],
)
def test_counts(make, parameters):
    with rt.reproducible():
        sample = make(*map(many, parameters)).sample()
    assert distance(sample, by_masses(make(*torch.tensor(parameters, dtype=torch.float64)))) < BOUND


@pytest.mark.parametrize(
    ("draw", "cdf"),
    [
        (
            lambda: distributions.Beta(many(0.5), many(0.5)).sample(),
            lambda x: x.sqrt().asin() * 2 / math.pi,
        ),
        (
            lambda: distributions.Dirichlet(torch.tensor([1, 0.5, 2.5])).sample([COUNT])[:, 0],
            lambda x: 1 - (1 - x) ** 3,
        ),
        (lambda: torch.empty(COUNT).cauchy_(1, 2), lambda x: ((x - 1) / 2).atan() / math.pi + 0.5),
        (lambda: torch.empty(COUNT, dtype=torch.int32).geometric_(0.2), lambda x: 1 - 0.8**x),
        (lambda: -functional.rrelu(-torch.ones(COUNT), 0.1, 0.5, True), lambda x: (x - 0.1) / 0.4),
    ],
)
def test_other_distributions(draw, cdf):
    with rt.reproducible():
        sample = draw()
    assert distance(sample, cdf) < BOUND


def test_tiny_concentrations_pick_a_corner():
    with rt.reproducible():
        sample = distributions.Beta(1e-4, 1e-4).sample([2000])
    assert (
        ((sample > 0) & (sample < 1)).all() and 0.45 < sample.mean() < 0.55 and sample.std() > 0.49
    )


@pytest.mark.parametrize(
    "draw",
    [
        torch._standard_gamma,
        torch._sample_dirichlet,
        torch.poisson,
        lambda x: torch.binomial(x.round(), x / 99),
    ],
)
def test_a_samples_draws_do_not_depend_on_its_batch(draw):
    parameters = torch.rand(5, 30) * 50

    def agree():
        with rt.samples([0, 1, 2, 3, 4], step=1):
            whole = draw(parameters)
        with rt.samples([3, 1], step=1):
            return torch.equal(draw(parameters[[3, 1]]), whole[[3, 1]])

    with rt.reproducible():
        assert agree()
    torch.manual_seed(0)
    whole = draw(parameters)
    torch.manual_seed(0)
    assert not torch.equal(draw(parameters[[3, 1]]), whole[[3, 1]])


def assert_close(got, true):
    assert abs(got.item() - true) < 1e-12 * abs(true)


@pytest.mark.parametrize("shape", [0.01, 0.6, 1.0, 4.0, 250.0])
def test_the_slope_of_a_gamma_draw(shape):
    for x in 1e-9, shape / 2, shape + 0.99, shape + 1.01, 2 * shape + 30:
        with mpmath.workprec(200):
            ends, sign = ((0, x), -1) if x < shape else ((x, mpmath.inf), 1)
            rise = mpmath.diff(
                lambda a, ends=ends: mpmath.gammainc(a, *ends, regularized=True), shape
            )
            true = sign * rise * mpmath.gamma(shape) * mpmath.exp(x) / mpmath.mpf(x) ** (shape - 1)
        with rt.reproducible():
            assert_close(
                torch._standard_gamma_grad(*torch.tensor([shape, x], dtype=torch.float64)), true
            )


@pytest.mark.parametrize(("a", "b"), [(0.25, 0.25), (1, 1), (2.5, 0.125), (0.5, 300), (80, 120)])
def test_the_slope_of_a_beta_draw(a, b):
    for x in 2**-20, 2**-8, 0.375, 0.5, 0.875:
        with mpmath.workprec(1200):
            rise = mpmath.diff(lambda p, x=x: mpmath.betainc(p, b, 0, x, regularized=True), a)
            true = -rise * mpmath.beta(a, b) / (mpmath.mpf(x) ** (a - 1) * mpmath.mpf(1 - x) ** b)
        with rt.reproducible():
            assert_close(
                torch._dirichlet_grad(*torch.tensor([x, a, a + b], dtype=torch.float64)), true
            )


def test_reparametrised_gradients_have_the_right_mean():
    shapes = torch.tensor([0.7, 2.0, 3e6], dtype=torch.float64, requires_grad=True)
    with rt.reproducible():
        distributions.Gamma(shapes, 1).rsample([COUNT]).mean(0).sum().backward()
    torch.testing.assert_close(shapes.grad, torch.ones(3).double(), rtol=0.01, atol=0)
