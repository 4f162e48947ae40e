"""Philox4x32-10 (Salmon, Moraes, Dror and Shaw), and formulas that draw from it.

An element's counter is its index, start + place. Its key is two 32-bit words.
"""

import math

from reprosum._core.elementwise import circular, pairs
from reprosum._core.elementwise.coefficients import HALF_PI
from reprosum._core.elementwise.elementary import log
from reprosum._core.elementwise.formula import formula
from reprosum._core.elementwise.pairs import as_float, nearest_integer
from reprosum._core.formats import power_of_two
from reprosum._core.machine import fma, portable

Words = tuple[int, int, int, int]

WORD = (1 << 32) - 1
_MULTIPLIERS, _KEY_STEPS = (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85)
_HIGH_UNIT, _LOW_UNIT = power_of_two(-32), power_of_two(-53)


@portable
def philox(counter: Words, first_key: int, second_key: int) -> Words:
    """Also serves NumPy's int64 arrays."""
    a, b, c, d = counter
    for _ in range(10):
        left, right = _MULTIPLIERS[0] * (a & WORD), _MULTIPLIERS[1] * (c & WORD)
        a, b, c, d = (right >> 32) ^ b ^ first_key, right, (left >> 32) ^ d ^ second_key, left
        first_key, second_key = first_key + _KEY_STEPS[0], second_key + _KEY_STEPS[1]
    return a & WORD, b & WORD, c & WORD, d & WORD


@portable
def _draw(start: float, place: float, first_key: float, second_key: float) -> Words:
    index = nearest_integer(start + place)
    return philox(
        (index, index >> 32, 0, 0), nearest_integer(first_key), nearest_integer(second_key)
    )


@portable
def _fraction(high: int, low: int) -> float:
    """Return 53 bits as a number in [0, 1)."""
    return as_float(high) * _HIGH_UNIT + as_float(low >> 11) * _LOW_UNIT


@formula
def word(start: float, place: float, key: float, other_key: float, second: float) -> float:
    words = _draw(start, place, key, other_key)
    return as_float(words[1] if second else words[0])


@formula
def uniform(
    start: float, place: float, key: float, other_key: float, low: float, high: float
) -> float:
    words = _draw(start, place, key, other_key)
    return fma(_fraction(words[0], words[1]), high - low, low)


@formula
def bernoulli(start: float, place: float, key: float, other_key: float, p: float) -> float:
    words = _draw(start, place, key, other_key)
    return 1.0 if _fraction(words[0], words[1]) < p else 0.0


@formula
def exponential(start: float, place: float, key: float, other_key: float, rate: float) -> float:
    """It is never zero."""
    words = _draw(start, place, key, other_key)
    return -log(_fraction(words[0], words[1] | 1 << 11))[0] / rate


@formula
def normal(
    start: float, place: float, key: float, other_key: float, mean: float, scale: float
) -> float:
    """Box and Muller's transform."""
    words = _draw(start, place, key, other_key)
    radius = math.sqrt(-2 * log(1 - _fraction(words[0], words[1]))[0])
    quarters = 4 * _fraction(words[2], words[3])
    whole = nearest_integer(quarters)
    angle = pairs.multiply((quarters - as_float(whole), 0.0), (HALF_PI[0], HALF_PI[1]))
    return fma(radius * circular.sine_of(whole, angle)[0], scale, mean)
