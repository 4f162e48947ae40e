"""Draws that take several attempts. An element's are numbered, so they depend on no other's."""

import math

from reprosum._core.elementwise.elementary import exp, expm1, log, log1p
from reprosum._core.elementwise.formula import formula
from reprosum._core.elementwise.pairs import whole_part
from reprosum._core.elementwise.philox import draw, fraction, standard_normal
from reprosum._core.machine import portable

# An element's start, place and key.
Site = tuple[float, float, float, float]

# An attempt fails less than once in 20. A split leaves about the root of what there was.
_MOST_ATTEMPTS, _MOST_SPLITS = 64, 128
# The attempts that one gamma draw may use. A turn is the number of such a run.
_RUN = 256
_SMALL_RATE, _MOST_COUNT = 16, 128


@portable
def _uniform(site: Site, attempt: int) -> float:
    """Return a uniform draw in (0, 1]."""
    words = draw(site[0], site[1], site[2], site[3], attempt)
    return 1 - fraction(words[0], words[1])


@portable
def _excess(site: Site, turn: int, shape: float) -> float:
    """Return log(g / (shape - 1/3)) for a gamma draw g, shape >= 1 (Marsaglia and Tsang)."""
    centre = shape - 1 / 3
    for attempt in range(turn * _RUN + 1, turn * _RUN + 2 * _MOST_ATTEMPTS, 2):
        x = standard_normal(draw(site[0], site[1], site[2], site[3], attempt))
        excess = 3 * log1p(x / (3 * math.sqrt(centre)))[0]
        if log(_uniform(site, attempt + 1))[0] < x * x / 2 + centre * (excess - expm1(excess)[0]):
            return excess
    return 0.0


@portable
def _gamma(site: Site, turn: int, shape: float) -> float:
    return (shape - 1 / 3) * exp(_excess(site, turn, shape))[0]


@formula
def log_gamma_draw(start: float, place: float, key: float, other_key: float, shape: float) -> float:
    """Return the log of a gamma draw, since a small shape's draws are below any float."""
    site, raised = (start, place, key, other_key), shape + 1 if shape < 1 else shape
    found = log(raised - 1 / 3)[0] + _excess(site, 0, raised)
    return found + log(_uniform(site, 0))[0] / shape if shape < 1 else found


@portable
def _binomial(site: Site, first_turn: int, trials: float, p: float) -> float:
    """Draw a count of successes.

    It draws the order statistic that is expected at p, and goes on among the trials on p's side.
    """
    count = 0.0
    for turn in range(first_turn, first_turn + 2 * _MOST_SPLITS, 2):
        if not (trials >= 1 and 0 < p < 1):
            break
        rank = min(whole_part(trials * p) + 1, trials)
        below, above = _gamma(site, turn, rank), _gamma(site, turn + 1, trials - rank + 1)
        pivot = below / (below + above)
        if pivot < p:
            count, trials, p = count + rank, trials - rank, (p - pivot) / (1 - pivot)
        else:
            trials, p = rank - 1, p / pivot
    return count + trials if p >= 1 else count


@formula
def binomial(
    start: float, place: float, key: float, other_key: float, trials: float, p: float
) -> float:
    count = _binomial((start, place, key, other_key), 0, whole_part(max(trials, 0.0)), p)
    return count if trials == trials and p == p else math.nan


@formula
def poisson(start: float, place: float, key: float, other_key: float, rate: float) -> float:
    """Draw a Poisson count.

    It draws the time of the arrival that is expected at the rate. A small rate is inverted.
    """
    site, count = (start, place, key, other_key), 0.0
    for turn in range(_MOST_SPLITS):
        if not _SMALL_RATE <= rate < math.inf:
            break
        arrivals = whole_part(rate)
        time = _gamma(site, turn, arrivals)
        if time > rate:
            return count + _binomial(site, turn + 1, arrivals - 1, rate / time)
        count, rate = count + arrivals, rate - time
    left, chance = 1 - _uniform(site, 0), exp(-rate)[0]
    for k in range(1, _MOST_COUNT):
        if not left >= chance > 0:
            break
        left, chance, count = left - chance, chance * rate / k, count + 1
    return count if rate < math.inf else rate
