"""Formulas for the elementwise steps of softmax, normalisation and losses."""

import math

from reprosum._core.elementwise.activations import log_one_plus_exp, logistic
from reprosum._core.elementwise.elementary import exp, exp_of_pair, log, log1p
from reprosum._core.elementwise.formula import formula
from reprosum._core.machine import fma, portable
from reprosum._core.summation.estimate import two_sum

# torch's floors on a probability's logarithm, and on p (1 - p).
_LEAST_LOG, _LEAST_VARIANCE = -100.0, 1e-12


@formula
def exp_of_difference(x: float, y: float) -> float:
    return exp_of_pair(two_sum(x, -y))[0]


@formula
def share(x: float, peak: float, total: float) -> float:
    """One element of a softmax."""
    return exp_of_pair(two_sum(x, -peak))[0] / total


@formula
def less_both(x: float, y: float, z: float) -> float:
    return (x - y) - z


@formula
def log_softmax_slope(grad: float, out: float, total: float) -> float:
    return fma(-exp(out)[0], total, grad)


@formula
def inverse_deviation(variance: float, epsilon: float) -> float:
    return 1 / math.sqrt(variance + epsilon)


@formula
def normalise(x: float, mean: float, inverse: float, weight: float, bias: float) -> float:
    return fma((x - mean) * inverse, weight, bias)


@formula
def normalise_slope(grad: float, unit: float, mean: float, along: float, inverse: float) -> float:
    """Return the gradient of a norm's input.

    unit is the normalised input; mean and along are the means of grad and of grad * unit.
    """
    return fma(-unit, along, grad - mean) * inverse


@portable
def _floored(x: float, least: float) -> float:
    return least if x < least else x


@formula
def class_slope(weight: float, grad: float, divisor: float, counts: float) -> float:
    return (0 - weight) * grad / divisor if counts else 0.0


@formula
def binary_entropy(p: float, target: float, weight: float) -> float:
    against, towards = _floored(log1p(-p)[0], _LEAST_LOG), _floored(log(p)[0], _LEAST_LOG)
    return ((target - 1) * against - target * towards) * weight


@formula
def binary_entropy_slope(
    p: float, target: float, weight: float, grad: float, count: float
) -> float:
    return grad * (p - target) / _floored((1 - p) * p, _LEAST_VARIANCE) * weight / count


@formula
def logit_entropy(x: float, target: float, weight: float, positive: float) -> float:
    return ((1 - target) * x + fma(positive - 1, target, 1.0) * log_one_plus_exp(-x)) * weight


@formula
def huber(x: float, target: float, delta: float, divisor: float) -> float:
    distance = abs(x - target)
    if delta == 0:
        return distance
    return (
        distance * distance / 2 if distance < delta else delta * (distance - delta / 2)
    ) / divisor


@formula
def huber_slope(
    x: float, target: float, delta: float, scale: float, grad: float, count: float
) -> float:
    """Return the gradient of a Huber loss. scale is the slope far from the target."""
    excess = x - target
    within = excess / delta if delta else 0.0 * excess
    return grad * scale * (1.0 if excess > delta else -1.0 if excess < -delta else within) / count


@formula
def soft_margin(x: float, target: float) -> float:
    return log_one_plus_exp(-target * x)


@formula
def soft_margin_slope(x: float, target: float, grad: float, count: float) -> float:
    return -target * logistic(-target * x) * grad / count
