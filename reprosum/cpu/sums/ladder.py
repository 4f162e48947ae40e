"""The ladder: estimates prove what they can, and the wide accumulator takes what is left."""

from typing import NamedTuple

import numpy as np

from reprosum._core.machine import portable
from reprosum._core.summation.estimate import OPEN, is_normal
from reprosum._jobs.dtypes import Array, as_words
from reprosum.cpu.common.layout import Result, Target, Work
from reprosum.cpu.runtime.elements import item_size, write_bits
from reprosum.cpu.runtime.jit import find, kernel
from reprosum.cpu.runtime.words import invoke
from reprosum.cpu.sums import passes


class Divisors(NamedTuple):
    """Whole numbers in float64. Output i is divided by values[i // repeats % len(values)]."""

    values: Array
    repeats: int


def make_target(out: Array, divisors: Divisors | None = None, fold: int = 0) -> Target:
    values, repeats, period = (
        (None, 1, 1) if divisors is None else (*divisors, divisors.values.size)
    )
    return Target(out, None, 1.0, 0.0, 0, values, repeats, period, fold)


def open_outputs(out: Array) -> Array:
    return np.asarray(as_words(out) == OPEN)


@kernel("result")
def mark_open(out: Result, count: int) -> int:
    for i in range(count):
        write_bits(out, i * item_size(out), OPEN)
    return count


@portable
def can_estimate(target: Target) -> bool:
    return (target.complex_alpha == 0) & is_normal(target.alpha)


@portable
def climb(work: Work) -> int:
    """Write every output of a sum without factors."""
    left_open = 1
    if not work.target.fold:
        if can_estimate(work.target):
            left_open = invoke(find(passes.estimate_sums, 0, 0), (work,))
        else:
            invoke(find(mark_open, work.codes.result, 0), (work.target.out, work.outputs))
    return invoke(find(passes.resolve, 0, 0), (work,)) if left_open else 0
