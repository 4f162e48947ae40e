"""Turns the planes that users' kernels add to into an accumulator's totals."""

import math

import numpy as np

from reprosum._core.elementwise import arithmetic
from reprosum._core.summation import limbs, planes
from reprosum._engine.backends import backend_of
from reprosum._engine.products import evaluated
from reprosum._engine.totals import WORD, ExactTotals
from reprosum._jobs.dtypes import AnyArray


def _totals_of(terms: AnyArray, bins: int) -> ExactTotals:
    totals = ExactTotals(backend_of(terms).empty(terms, (0, terms.size), WORD))
    totals.ready_to_add(terms[None], None)()
    totals.shift(bins)
    totals.trim()
    return totals


def totals_of_planes(
    like: AnyArray, cells: int, used: dict[int, AnyArray], lowest: int
) -> ExactTotals:
    """Return the sums in these planes, given by their numbers, on the device of `like`."""
    totals = ExactTotals(backend_of(like).empty(like, (0, cells), WORD))
    for number, words in used.items():
        if number < planes.FIRST_FINITE:
            infinite = evaluated(arithmetic.scaled_within, words, 1.0, math.inf, math.inf)
            totals.merge(_totals_of(-infinite if number else infinite, 0))
            continue
        halves = words.view(np.uint32)[::2], words.view(np.int32)[1::2]  # float64 holds each
        for plane, half in enumerate(halves, number - planes.FIRST_FINITE):
            bins, bits = divmod(lowest + plane * planes.WIDTH, limbs.WIDTH)
            totals.merge(_totals_of(evaluated(arithmetic.times, half, 2.0**bits, 1.0), bins))
    return totals
