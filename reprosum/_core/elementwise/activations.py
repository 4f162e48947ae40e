"""Formulas for activations. Each slope is already multiplied by the gradient, which comes first."""

import math

from reprosum._core.elementwise.coefficients import LN2, LOG2_E, ROUGH_EXP, ROUGH_TAIL
from reprosum._core.elementwise.elementary import clamped, erfc, exp, expm1, log1p, tanh
from reprosum._core.elementwise.formula import formula
from reprosum._core.elementwise.pairs import as_float, nearest_integer, series
from reprosum._core.formats import power_of_two
from reprosum._core.machine import fma, portable

_rough_exp, _rough_tail = series(ROUGH_EXP), series(ROUGH_TAIL)
_ROOT_HALF, _NORMAL_PEAK = math.sqrt(0.5), 1 / math.sqrt(2 * math.pi)
TANH_SCALE, TANH_CUBIC = 4 * _NORMAL_PEAK, 0.044715


@portable
def logistic(x: float) -> float:
    return 1 / (1 + exp(-x)[0])


@portable
def log_one_plus_exp(x: float) -> float:
    return (x if x > 0 else 0.0) + log1p(exp(-abs(x))[0])[0]


@formula
def sigmoid(x: float, factor: float) -> float:
    """Return sigmoid(x) times a factor, which makes it SiLU or GLU."""
    return factor / (1 + exp(-x)[0])


@formula
def sigmoid_slope(grad: float, out: float) -> float:
    return grad * (1 - out) * out


@formula
def tanh_slope(grad: float, out: float) -> float:
    return grad * fma(-out, out, 1.0)


@formula
def silu_slope(grad: float, x: float) -> float:
    s = logistic(x)
    return grad * s * fma(x, 1 - s, 1.0)


@formula
def gelu(x: float) -> float:
    return 0.5 * x * erfc(-x * _ROOT_HALF)[0]


@formula
def gelu_slope(grad: float, x: float) -> float:
    return grad * fma(x * _NORMAL_PEAK, exp(-0.5 * x * x)[0], 0.5 * erfc(-x * _ROOT_HALF)[0])


@portable
def _rough_normal(x: float) -> tuple[float, float]:
    """Return the normal distribution function and density, to about 2**-40."""
    size = abs(clamped(x, 37.0))
    half_square = 0.5 * size * size
    k = nearest_integer(half_square * LOG2_E[0])
    bell = _rough_exp((fma(as_float(k), LN2[0], -half_square), 0.0))[0] * power_of_two(-k)
    bell = bell if size != 37 else 0.0
    tail = bell * _rough_tail(((size - 4) / (size + 4), 0.0))[0]
    return tail if x < 0 else 1 - tail, bell * _NORMAL_PEAK


@formula
def narrow_gelu(x: float) -> float:
    """Return GELU for float32 and narrower, at a quarter of the cost."""
    return x * _rough_normal(x)[0]


@formula
def narrow_gelu_slope(grad: float, x: float) -> float:
    below, density = _rough_normal(x)
    return grad * fma(x, density, below)


@formula
def tanh_gelu(x: float) -> float:
    return x * logistic(TANH_SCALE * x * fma(TANH_CUBIC * x, x, 1.0))


@formula
def tanh_gelu_slope(grad: float, x: float) -> float:
    s = logistic(TANH_SCALE * x * fma(TANH_CUBIC * x, x, 1.0))
    return grad * s * fma(x * (1 - s), TANH_SCALE * fma(3 * TANH_CUBIC * x, x, 1.0), 1.0)


@formula
def elu(x: float, alpha: float, scale: float, rate: float) -> float:
    return x * scale if x > 0 else expm1(x * rate)[0] * (alpha * scale)


@formula
def elu_slope(
    grad: float, x: float, alpha: float, scale: float, rate: float, is_out: float
) -> float:
    below = x + alpha * scale if is_out else exp(x * rate)[0] * (alpha * scale)
    return grad * (scale if x > 0 else below * rate)


@formula
def softplus(x: float, beta: float, threshold: float) -> float:
    return x if x * beta > threshold else log_one_plus_exp(x * beta) / beta


@formula
def softplus_slope(grad: float, x: float, beta: float, threshold: float) -> float:
    return grad if x * beta > threshold else grad * logistic(x * beta)


@formula
def mish(x: float) -> float:
    return x * tanh(log_one_plus_exp(x))[0]


@formula
def mish_slope(grad: float, x: float) -> float:
    t = tanh(log_one_plus_exp(x))[0]
    return grad * fma(x * logistic(x), fma(-t, t, 1.0), t)


@formula
def leaky(value: float, x: float, slope: float) -> float:
    return value if x > 0 else value * slope


@formula
def hard_sigmoid(x: float, factor: float) -> float:
    return factor * (0.0 if x <= -3 else 6.0 if x >= 3 else x + 3) / 6


@formula
def hard_slope(grad: float, x: float, is_swish: float) -> float:
    within = x / 3 + 0.5 if is_swish else 1 / 6
    return grad * (0.0 if x <= -3 else is_swish if x >= 3 else within)
