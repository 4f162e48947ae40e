"""Ops on integers whose result is not uniquely defined, since floats or saturation hide inside."""

from typing import Any

import torch
from torch import Tensor

from reprosum._libraries.torch import compat
from reprosum.torch._ops.common import DOUBLE
from reprosum.torch._ops.table import always, exact, require

# These only move or pick a quantised tensor's integers.
KEEP_LEVELS = {
    *("clone", "index", "index_select", "flip", "channel_shuffle", "equal", "int_repr", "qscheme"),
    *("q_scale", "q_zero_point", "q_per_channel_axis", "q_per_channel_zero_points"),
    *("empty", "empty_like", "empty_strided", "empty_quantized", "resize", "set"),
    *("_empty_affine_quantized", "_empty_per_channel_affine_quantized"),
    *("reflection_pad1d", "reflection_pad2d", "relu", "copy", "_to_copy"),
    *(f"quantized_max_pool{count}d" for count in (1, 2, 3)),
}


def is_quantised(*arguments: Any) -> bool:
    """Say whether an op's first tensor is quantised."""
    first = arguments[0] if arguments else None
    first = first[0] if type(first) is list and first else first
    return getattr(first, "is_quantized", False)


def may_hide_floats(op: compat.Op, arguments: compat.Arguments, options: compat.Options) -> bool:
    """Say whether an op with no rule and no tensor of floats may still compute in floats."""
    if op.namespace != "aten":  # its kernel is out of sight
        return any(isinstance(x, Tensor) for x in compat.tree_leaves((arguments, options)))
    for x in (*arguments, *options.values()):
        if isinstance(x, float) or (type(x) is list and any(isinstance(y, float) for y in x)):
            return True
    return "upsample" in op.name()


def truncates(source: torch.dtype | None, target: torch.dtype | None) -> bool:
    """Say whether this conversion takes floats to integers."""
    is_integer = target is not None and not (target.is_floating_point or target.is_complex)
    return is_integer and target != torch.bool and getattr(source, "is_floating_point", False)


def truncated(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Prepare floats for a conversion to integers that is the same on every machine.

    C leaves a float that does not fit undefined. It gets x86's result, by 32 or 64 bits.
    """
    if x.layout is not torch.strided or x.is_nested:
        return x
    if dtype == torch.uint64:
        return x.where((x > -1) & (x.double() < 2.0**64), 0)
    through = torch.int64 if dtype in (torch.int64, torch.uint8, torch.uint32) else torch.int32
    x, least = x if x.dtype == DOUBLE else x.float(), float(torch.iinfo(through).min)
    return torch.where(x.abs() < -least, x, least).to(through)


@exact("_int_mm", when=always)
def integer_product(a: Tensor, b: Tensor) -> Tensor:
    """Multiply 8-bit matrices in float64, where every partial sum is exact.

    Some CPUs' 8-bit products saturate.
    """
    require(
        a.ndim == b.ndim == 2 and a.dtype in (torch.int8, torch.uint8) and b.dtype == torch.int8
    )
    return (a.to(DOUBLE) @ b.to(DOUBLE)).long().int()
