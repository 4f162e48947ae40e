"""Formulas for arithmetic that torch's kernels may fuse, reorder or approximate."""

import math

from reprosum._core.elementwise.formula import formula
from reprosum._core.elementwise.pairs import Pair
from reprosum._core.formats import is_finite
from reprosum._core.machine import fma
from reprosum._core.summation.estimate import two_sum


@formula
def add_multiple(x: float, y: float, factor: float) -> Pair:
    """Return x + y * factor and, with the right sign, its error (Boldo and Muller)."""
    total, product = fma(y, factor, x), y * factor
    first, first_error = two_sum(x, fma(y, factor, -product))
    second, second_error = two_sum(product, first)
    return total, ((second - total) + second_error) + first_error


@formula
def times(x: float, y: float, z: float) -> float:
    return x * y * z


@formula
def product_error(x: float, y: float) -> float:
    return fma(x, y, -(x * y))


@formula
def special_product(x: float, y: float) -> float:
    """Return x * y if either is not finite, or else 0."""
    return 0.0 if is_finite(x) & is_finite(y) else x * y


@formula
def scaled_within(x: float, least: float, limit: float, root: float) -> float:
    """Return x * root**2 if its magnitude is in this range, or else 0."""
    return x * root * root if (least <= abs(x)) & (abs(x) < limit) else 0.0


@formula
def add_product(x: float, y: float, z: float, factor: float) -> float:
    return fma(y * factor, z, x)


@formula
def add_quotient(x: float, y: float, z: float, factor: float) -> float:
    return x + y * factor / z


@formula
def sum_of_products(a: float, b: float, c: float, d: float, sign: float) -> float:
    return a * b + sign * (c * d)


@formula
def scaled_difference(x: float, y: float, factor: float, divisor: float) -> float:
    return (x - y) * factor / divisor


@formula
def squared_difference(x: float, y: float) -> float:
    return (x - y) * (x - y)


@formula
def greater(x: float, y: float) -> float:
    """Return the maximum. A NaN wins, and +0 is above -0."""
    return x if x > y else y if y > x else x if (x == y) & (x != 0) else x + y


@formula
def lesser(x: float, y: float) -> float:
    return x if x < y else y if y < x else x if (x == y) & (x != 0) else -(-x - y)


@formula
def lerp(start: float, end: float, weight: float) -> float:
    step = end - start
    return fma(weight, step, start) if abs(weight) < 0.5 else fma(weight - 1, step, end)


@formula
def sqrt(x: float) -> float:
    """Return the root. A second rounding is harmless if it keeps under half the bits."""
    return math.sqrt(x)


@formula
def rsqrt(x: float) -> float:
    return 1 / math.sqrt(x)


@formula
def evenly_spaced(start: float, end: float, place: float, last: float) -> float:
    """Return a point of a linspace, stepping from the nearer end so that both are met."""
    step = (end - start) / last if last else 0.0
    return fma(step, place, start) if 2 * place <= last else fma(step, place - last, end)
