"""Products that keep their power of two apart."""

import torch
from torch import Tensor

from reprosum.torch._ops.common import DOUBLE

# A float64 in [0.5, 1), or zero or not finite, and the power of two that scales it. Products of
# these round as float64 does, but no order of factors can overflow them.
Scaled = tuple[Tensor, Tensor]


def split(x: Tensor) -> Scaled:
    fractions, exponents = torch.frexp(x)
    return fractions, exponents.long().masked_fill(~x.isfinite(), 0)


def times(a: Scaled, b: Scaled) -> Scaled:
    fractions, exponents = split(a[0] * b[0])
    return fractions, exponents + a[1] + b[1]


def joined(x: Scaled) -> Tensor:
    """Return x as one float64. Only the last of three steps can round, unless the result is 0."""
    out, exponents = x[0], x[1].clamp(-1100, 1100)
    third = exponents // 3
    for step in third, third, exponents - 2 * third:
        out = out * ((step + 1023) << 52).view(DOUBLE)
    return out


def in_pairs(x: Tensor) -> Scaled:
    """Multiply neighbours along the first axis, and then their products."""
    size = 1 << max(len(x) - 1, 0).bit_length()
    parts = split(torch.cat([x, x.new_ones(size - len(x), *x.shape[1:])]))
    while len(parts[0]) > 1:
        parts = times((parts[0][::2], parts[1][::2]), (parts[0][1::2], parts[1][1::2]))
    return parts[0][0], parts[1][0]
