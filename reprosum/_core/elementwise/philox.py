"""Philox4x32-10 (Salmon, Moraes, Dror and Shaw), and formulas that draw from it.

An element's counter is its index, start + place, and the number of an attempt. Its key is two
32-bit words.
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
    """Return the four random words of a counter. Also serves NumPy's int64 arrays."""
    a, b, c, d = counter
    for _ in range(10):
        left, right = _MULTIPLIERS[0] * (a & WORD), _MULTIPLIERS[1] * (c & WORD)
        a, b, c, d = (right >> 32) ^ b ^ first_key, right, (left >> 32) ^ d ^ second_key, left
        first_key, second_key = first_key + _KEY_STEPS[0], second_key + _KEY_STEPS[1]
    return a & WORD, b & WORD, c & WORD, d & WORD


@portable
def draw(start: float, place: float, key: float, other_key: float, attempt: int) -> Words:
    index = nearest_integer(start + place)
    return philox(
        (index, index >> 32, 0, attempt), nearest_integer(key), nearest_integer(other_key)
    )


@portable
def fraction(high: int, low: int) -> float:
    """Return 53 bits as a number in [0, 1)."""
    return as_float(high) * _HIGH_UNIT + as_float(low >> 11) * _LOW_UNIT


@formula
def word(start: float, place: float, key: float, other_key: float, second: float) -> float:
    words = draw(start, place, key, other_key, 0)
    return as_float(words[1] if second else words[0])


@formula
def uniform(
    start: float, place: float, key: float, other_key: float, low: float, high: float
) -> float:
    words = draw(start, place, key, other_key, 0)
    return fma(fraction(words[0], words[1]), high - low, low)


@formula
def bernoulli(start: float, place: float, key: float, other_key: float, p: float) -> float:
    words = draw(start, place, key, other_key, 0)
    return 1.0 if fraction(words[0], words[1]) < p else 0.0


@formula
def exponential(start: float, place: float, key: float, other_key: float, rate: float) -> float:
    """Return an exponential draw, which is never zero."""
    words = draw(start, place, key, other_key, 0)
    return -log(fraction(words[0], words[1] | 1 << 11))[0] / rate


@portable
def standard_normal(words: Words) -> float:
    """Turn four random words into a normal draw, by Box and Muller's transform."""
    radius = math.sqrt(-2 * log(1 - fraction(words[0], words[1]))[0])
    quarters = 4 * fraction(words[2], words[3])
    whole = nearest_integer(quarters)
    angle = pairs.multiply((quarters - as_float(whole), 0.0), (HALF_PI[0], HALF_PI[1]))
    return radius * circular.sine_of(whole, angle)[0]


@formula
def normal(
    start: float, place: float, key: float, other_key: float, mean: float, scale: float
) -> float:
    return fma(standard_normal(draw(start, place, key, other_key, 0)), scale, mean)
