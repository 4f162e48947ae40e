"""The public functions' work on tensors, and torch's rules for result dtypes.

torch.compile traces all of this, down to the registered ops.
"""

from typing import Any

import torch
from torch import Tensor

from reprosum._arrays import ndarrays, tensors
from reprosum._autograd import in_place, reductions, scatters
from reprosum._engine.forms import Form

operand, kind_of, named_dtype = tensors.operand, tensors.kind_of, tensors.named_dtype
index = tensors.index

NO_AXES_MEANS_ALL = True
INTEGER_MEAN = torch.float32


def dtype_of(x: Tensor) -> torch.dtype:
    return x.dtype


def integer_sum_dtype(x: Tensor) -> torch.dtype:
    return torch.int64


def target(x: Any) -> Tensor:
    return operand(x, "input")


def _require_one_device(**operands: Tensor | None) -> None:
    given = [(name, x.device) for name, x in operands.items() if x is not None]
    first, device = given[0]
    for name, other in given[1:]:
        if other != device:
            raise ValueError(f"{first} is on {device}, but {name} is on {other}")
    if device.type not in ("cpu", "meta"):
        raise TypeError(f"{first} is on {device}, but only the CPU is supported")


def reduce(
    x: Tensor,
    axes: tuple[int, ...],
    shape: list[int] | None,
    dtype: torch.dtype,
    mean: bool,
    skip_nan: bool,
    fold: int,
) -> Tensor:
    if not x.is_cpu:
        _require_one_device(x=x)
    out = reductions.reduce(x, None, axes, dtype, mean, skip_nan, fold)
    return out if shape is None else out.view(shape)


def scatter(
    input: Tensor | None, src: Tensor, index: Tensor, dtype: torch.dtype, form: Form
) -> Tensor:
    if not (src.is_cpu and index.is_cpu and (input is None or input.is_cpu)):
        _require_one_device(input=input, src=src, index=index)
    return scatters.scatter(input, src, index, dtype, *form)


def update(input: Tensor, src: Tensor, index: Tensor, form: Form, src_name: str) -> None:
    if not (input.is_cpu and src.is_cpu and index.is_cpu):
        _require_one_device(input=input, index=index, **{src_name: src})
    in_place.update(input, src, index, form, src_name)


def bincount_operands(x: Any, weights: Any) -> tuple[Tensor, Tensor | None]:
    if weights is None:
        return index(x, "x", x), None
    if not isinstance(weights, Tensor):
        weights = tensors.from_host(ndarrays.operand(weights, "weights"), x.device)
    return index(x, "x", weights), operand(weights, "weights")


def bincount_dtype(weights: Tensor) -> torch.dtype:
    return torch.float32 if weights.dtype == torch.float32 else torch.float64


def count(x: Tensor, minlength: int) -> Tensor:
    _require_one_device(x=x)
    return scatters.count(x, minlength)
