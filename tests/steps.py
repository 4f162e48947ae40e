"""Softmax and the norms as separate elementwise steps and sums: the oracle for their kernels."""

import math

import torch

from reprosum._core.elementwise import arithmetic, functions, layers, pooled
from reprosum._jobs.kinds import Reduce
from reprosum._libraries.torch import statistics
from reprosum.torch._ops.common import DOUBLE, apply, axes_of, rounded, total
from reprosum.torch._ops.nn.normalisation import mean_of, saved_dtype

_OUTER = (0, 2)


def along(formula, dim, x, y=None):
    axes = axes_of(x, dim)
    if formula is pooled.SLOPES:
        mean = total(apply(arithmetic.times, x, y, 1, dtype=DOUBLE), axes, DOUBLE)
        return apply(arithmetic.scaled_difference, x, mean, y, 1, dtype=y.dtype).contiguous()
    if formula is pooled.LOG_SLOPES:
        return apply(layers.log_softmax_slope, x, y, total(x, axes, DOUBLE)).contiguous()
    peaks = x.amax(axes, keepdim=True)
    terms = apply(layers.exp_of_difference, x, peaks, dtype=DOUBLE)
    sums = total(terms, axes, DOUBLE)
    if formula is pooled.LOG_SOFTMAX:
        return apply(layers.less_both, x, peaks, apply(functions.log, sums)).contiguous()
    out = apply(arithmetic.scaled_difference, terms, 0, 1, sums, dtype=x.dtype).contiguous()
    return out.masked_fill(peaks == -math.inf, 0) if formula is pooled.SAFE_SOFTMAX else out


def _grouped(x, sharing):
    return x.as_strided((x.numel(),), (1,)).view(-1, sharing.period, sharing.repeats)


def _spread(values, sharing, x, default=None):
    """Give each element of x its value."""
    if values is None:
        return default
    flat = values.reshape(1, -1, 1).expand_as(_grouped(x, sharing)).contiguous()
    return flat.as_strided(x.shape, x.stride())


def forward(norm, shape, x, weight, bias, epsilon, *running):
    ours, theirs, _ = norm
    groups = _grouped(x, ours)
    mean = mean_of(groups, _OUTER).view(-1)
    variance = statistics.moment(groups, _OUTER, DOUBLE, Reduce.VARIANCE, 0.0)
    inverse, count = apply(layers.inverse_deviation, variance, epsilon), x.numel() // ours.period
    given = _spread(mean, ours, x), _spread(inverse, ours, x)
    out = apply(
        layers.normalise, x, *given, _spread(weight, theirs, x, 1), _spread(bias, theirs, x, 0)
    )
    unbiased = apply(arithmetic.scaled_difference, variance, 0, count, count - 1)
    for each, new in zip(running, (mean, unbiased), strict=False):
        if each is not None:
            each.copy_(apply(arithmetic.lerp, each, new, running[2]))
    return out, *(rounded(each, saved_dtype(x)).view(shape) for each in (mean, inverse))


def backward(norm, shape, wanted, grad, x, mean, inverse, weight, *means):
    (ours, theirs, _), grad = norm, torch.empty_like(x).copy_(grad)
    mean = mean_of(_grouped(x, ours), _OUTER) if mean is None else mean
    inverse, dtype = _spread(inverse, ours, x), (x if weight is None else weight).dtype
    unit = apply(layers.normalise, x, _spread(mean, ours, x), inverse, 1, 0, dtype=DOUBLE)
    scaled = apply(arithmetic.times, grad, _spread(weight, theirs, x, 1), 1, dtype=DOUBLE)
    if means[0] is None:
        means = [mean_of(_grouped(each, ours), _OUTER) for each in (scaled, scaled * unit)]
    means = [_spread(each, ours, x) for each in means]
    found = [apply(layers.normalise_slope, scaled, unit, *means, inverse, dtype=x.dtype)]
    for terms in apply(arithmetic.times, unit, grad, 1), grad:
        found.append(total(_grouped(terms, theirs), _OUTER, dtype).view(shape))
    return tuple(each if is_wanted else None for each, is_wanted in zip(found, wanted, strict=True))
