"""The ladder: estimates prove what they can, and the wide accumulator takes what is left."""

from typing import NamedTuple

import numpy as np

from reprosum._core.formats import FLOAT64
from reprosum._core.summation.estimate import OPEN, can_scale
from reprosum._jobs.dtypes import Array, as_words
from reprosum.cpu.common.layout import Factors, Target, Terms
from reprosum.cpu.sums import passes

# Sums of this many products try the quick estimate first. Shorter ones are too often ties.
QUICK_FROM = 64
# Rung 3 costs tens of times as much as an estimate, so above this share of open outputs another
# round of estimates is cheaper.
RESOLVE_SHARE = 0.03


class Divisors(NamedTuple):
    """Whole numbers in float64. Output i is divided by values[i // repeats % len(values)]."""

    values: Array
    repeats: int


def make_target(
    out: Array,
    base: Array | None = None,
    alpha: complex = 1.0,
    divisors: Divisors | None = None,
    fold: int = 0,
) -> Target:
    values, repeats, period = (
        (None, 1, 1) if divisors is None else (*divisors, divisors.values.size)
    )
    is_complex = isinstance(alpha, complex)
    return Target(out, base, alpha.real, alpha.imag, is_complex, values, repeats, period, fold)


def open_outputs(out: Array) -> Array:
    return np.asarray(as_words(out) == OPEN)


def _estimate(
    terms: Terms, target: Target, encodings: passes.Encodings, factors: Factors | None
) -> int:
    """Return how many outputs rungs 1 and 2 leave open."""
    source, result, factor = encodings
    if factor is not None and terms.layout.positions >= QUICK_FROM:
        is_short = source.precision + factor.precision <= FLOAT64.precision
        if not is_short or result.precision < FLOAT64.precision:
            left_open = passes.estimate_sums(terms, target, encodings, factors, True)
            if left_open <= RESOLVE_SHARE * target.out.size:
                return left_open
    return passes.estimate_sums(terms, target, encodings, factors)


def climb(
    terms: Terms, target: Target, encodings: passes.Encodings, factors: Factors | None = None
) -> None:
    """Write every output."""
    if target.fold:
        passes.fold_sums(terms, target, encodings, factors)
    elif target.complex_alpha or not can_scale(target.alpha):
        as_words(target.out).fill(OPEN)
        passes.resolve_open(terms, target, encodings, factors)
    elif _estimate(terms, target, encodings, factors):
        passes.resolve_open(terms, target, encodings, factors)
